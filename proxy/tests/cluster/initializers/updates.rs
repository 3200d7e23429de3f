//! How initializers work on a pending object, and what is left of that afterwards.

use super::*;

const ANNOTATION: &str = "/metadata/annotations/kubeveil.io~1pending-initializers";

/// The request by which an initializer, having read `object`, leaves only `rest` in its list.
type Step = fn(&str, Value, &[&str]) -> Request;

fn worked_on(object: Value, rest: &[&str]) -> Value {
    object.with("data.left", rest.len().to_string())
}

fn applied(marks: Value, rest: &[&str]) -> Value {
    worked_on(
        marks.with("apiVersion", "v1").with("kind", "ConfigMap"),
        rest,
    )
}

const STEPS: [Step; 13] = [
    |path, it, rest| {
        Request::put(
            path,
            &worked_on(it.annotated(PENDING, rest.join(",")), rest),
        )
    },
    |path, it, rest| {
        let object = it.with("metadata.initializers.pending", entries(rest));
        Request::put(path, &worked_on(object, rest))
    },
    |path, mut it, rest| {
        it["metadata"]
            .as_object_mut()
            .unwrap()
            .remove("initializers");
        match rest {
            [] => it["metadata"]["annotations"] = json!({}),
            _ => it = it.annotated(PENDING, rest.join(",")),
        }
        Request::put(path, &worked_on(it, rest))
    },
    |path, _, rest| Request::merge_patch(path, &worked_on(list(&rest.join(",")), rest)),
    |path, _, rest| Request::merge_patch(path, &worked_on(field(rest), rest)),
    |path, _, rest| {
        let patch = match rest {
            [] => json!({}).with("metadata.initializers", Value::Null),
            _ => field(rest),
        };
        Request::merge_patch(path, &worked_on(patch, rest))
    },
    |path, _, rest| {
        let list = Some(rest.join(",")).filter(|it| !it.is_empty());
        strategic(path, &worked_on(json!({}).annotated(PENDING, list), rest))
    },
    |path, _, rest| strategic(path, &worked_on(field(rest), rest)),
    |path, it, rest| {
        let first = &it["metadata"]["initializers"]["pending"][0]["name"];
        let deletion = json!([{"name": first, "$patch": "delete"}]);
        strategic(
            path,
            &worked_on(
                json!({}).with("metadata.initializers.pending", deletion),
                rest,
            ),
        )
    },
    |path, _, rest| {
        json_patch(
            path,
            json!([
                {"op": "remove", "path": "/metadata/initializers/pending/0"},
                {"op": "add", "path": "/data/left", "value": rest.len().to_string()},
            ]),
        )
    },
    |path, it, rest| {
        json_patch(
            path,
            json!([
                {"op": "test", "path": ANNOTATION, "value": it.annotation(PENDING)},
                match rest {
                    [] => json!({"op": "remove", "path": ANNOTATION}),
                    _ => json!({"op": "replace", "path": ANNOTATION, "value": rest.join(",")}),
                },
                {"op": "add", "path": "/data/left", "value": rest.len().to_string()},
            ]),
        )
    },
    |path, _, rest| Request::apply(path, "initializer", &applied(list(&rest.join(",")), rest)),
    |path, _, rest| {
        Request::apply(path, "initializer", &applied(field(rest), rest)).query("force", "true")
    },
];

#[tokio::test]
async fn initializers_work_by_annotation_and_by_field_with_every_kind_of_write() {
    let (cluster, plain, ns) = setup().await;
    let mut config = rules();
    config["derivedLabels"] =
        json!([{"resources": ["configmaps"], "key": "example.com/key", "field": "data.key"}]);
    let deriving = cluster.proxy(config).await;
    for (proxy, step) in [plain, &deriving]
        .into_iter()
        .flat_map(|it| STEPS.map(|step| (it, step)))
    {
        let path = create_pending(proxy, ns.config_maps(), config_map(&unique("x"))).await;
        for (rest, expected) in [(&[B][..], Some(B)), (&[], None)] {
            let request =
                step(&path, proxy.json(&path).await, rest).query("fieldValidation", "Strict");
            let reply = expect(proxy, &request, 200).await;
            let stored = cluster.json(&path).await;
            assert_eq!(
                [waits_for(&reply), waits_for(&stored)],
                [expected; 2],
                "{request:?}"
            );
            assert_eq!(
                stored["data"],
                json!({"key": "value", "left": rest.len().to_string()})
            );
            assert_eq!(stored.label("example.com/key"), None);
        }
    }

    // This patch is rewritten twice, since it reaches the labels too.
    let path = create_pending(&deriving, ns.config_maps(), config_map("both")).await;
    let patch = json_patch(
        &path,
        json!([
            {"op": "add", "path": "/metadata/labels/app", "value": "web"},
            {"op": "remove", "path": "/metadata/initializers/pending/0"},
        ]),
    );
    let patched = deriving.json(patch).await;
    assert_eq!(
        (waits_for(&patched), patched.label("app")),
        (Some(B), Some("web"))
    );
}

#[tokio::test]
async fn a_typed_client_initializes_in_protobuf() {
    let (cluster, proxy, ns) = setup().await;
    let path = create_pending(proxy, ns.config_maps(), config_map("x")).await;
    let read = proxy.send(Request::get(&path).accept(PROTOBUF)).await.body;
    // Spaces keep every length in the message as it is.
    let at = memchr::memmem::find(&read, BOTH.as_bytes()).unwrap();
    let mut edited = read.to_vec();
    edited[at..at + BOTH.len()].fill(b' ');
    let put = Request::new(Method::PUT, &path).body(PROTOBUF, edited);
    expect(proxy, put, 200).await;
    assert_eq!(waits_for(&cluster.json(&path).await), None);
}

#[tokio::test]
async fn watchers_see_each_step_or_only_the_release() {
    let (cluster, proxy, ns) = setup().await;
    let watch = Request::get(ns.config_maps()).at(cluster.json(ns.config_maps()).await.version());
    let mut naive = proxy.watch(watch.clone().fields("metadata.name=x")).await;
    let mut informed = proxy.watch(aware(watch)).await;
    let path = create_pending(proxy, ns.config_maps(), config_map("x")).await;
    informed.expect("ADDED", "x").await;
    for names in [&[A][..], &[A, B, A], &[B, A]] {
        proxy.patch(&path, field(names)).await;
        let event = informed.expect("MODIFIED", "x").await;
        assert_eq!(event["metadata"]["initializers"]["pending"], entries(names));
    }
    proxy.patch(&path, field(&[])).await;
    assert_eq!(waits_for(&informed.expect("MODIFIED", "x").await), None);
    assert_eq!(waits_for(&naive.expect("ADDED", "x").await), None);
}

#[tokio::test]
async fn a_write_that_is_silent_about_the_list_releases_nothing() {
    let (cluster, proxy, ns) = setup().await;
    let (path, manifest) = (
        ns.path("configmaps/x"),
        config_map("x").labelled("app", "web"),
    );
    let apply = Request::apply(&path, "helm", &manifest);
    let mut shown = expect(proxy, aware(&apply), 202).await;
    shown["metadata"]
        .as_object_mut()
        .unwrap()
        .remove("initializers");
    let replace = json!({"$patch": "replace", "app": "web"});
    for write in [
        Request::put(&path, &shown),
        apply,
        Request::put(&path, &manifest),
        Request::merge_patch(&path, &json!({}).labelled(MARK, Value::Null)),
        strategic(
            &path,
            &json!({"metadata": {"labels": replace, "annotations": replace}}),
        ),
        json_patch(
            &path,
            json!([{"op": "add", "path": "/metadata/annotations", "value": {"a": "b"}}]),
        ),
        Request::merge_patch(
            &path,
            &json!({"metadata": {"labels": null, "annotations": null}}),
        ),
    ] {
        expect(proxy, &write, 200).await;
        assert_eq!(
            waits_for(&cluster.json(&path).await),
            Some(BOTH),
            "{write:?}"
        );
    }
    assert_eq!(
        cluster.json(&path).await["metadata"]["labels"],
        json!({MARK: "true"})
    );
}

#[tokio::test]
async fn a_released_object_cannot_become_pending_again() {
    let (cluster, proxy, ns) = setup().await;
    let path = create_pending(proxy, ns.config_maps(), config_map("x")).await;
    let stale = proxy.json(&path).await;
    let released = proxy
        .patch(&path, list("").with("data", json!({"mark": "true"})))
        .await;
    let label = "/metadata/labels";
    for write in [
        Request::merge_patch(&path, &field(&[A])),
        Request::merge_patch(&path, &list(A)),
        Request::merge_patch(&path, &json!({}).annotated(FAILURE, "late")),
        strategic(&path, &json!({}).labelled(MARK, "")),
        Request::put(&path, &released.clone().labelled(MARK, "true")),
        Request::apply(&path, "m", &config_map("x").annotated(PENDING, A)),
        json_patch(
            &path,
            json!([{"op": "add", "path": label, "value": {MARK: "true"}}]),
        ),
        json_patch(
            &path,
            json!([
                {"op": "add", "path": label, "value": {}},
                {"op": "copy", "from": "/data/mark", "path": "/metadata/labels/kubeveil.io~1uninitialized"},
            ]),
        ),
    ] {
        let why = r#"metadata.initializers: Invalid value: "null": field is immutable once initialization has completed"#;
        refused(proxy, write, 422, why).await;
    }
    refused(proxy, Request::put(&path, &stale), 409, "has been modified").await;
    for patch in [field(&[]), list("")] {
        assert_eq!(proxy.patch(&path, patch).await, released);
    }
    proxy
        .json(Request::put(
            &path,
            &released.clone().labelled(MARK, Value::Null),
        ))
        .await;
    assert_eq!(cluster.json(&path).await, released);
}

#[tokio::test]
async fn writes_that_cannot_succeed_fail_as_at_the_apiserver() {
    let (cluster, proxy, ns) = setup().await;
    let path = create_pending(proxy, ns.config_maps(), config_map("x")).await;
    let stale = proxy.json(&path).await;
    proxy.patch(&path, list(B)).await;
    let missing = ns.path("configmaps/missing");
    for write in [
        Request::put(&path, &stale),
        Request::merge_patch(&missing, &json!({})),
        Request::put(&missing, &config_map("missing")),
    ] {
        assert_eq!(
            decode(&proxy.send(&write).await),
            decode(&cluster.send(&write).await)
        );
    }
    let test = json!([{"op": "test", "path": ANNOTATION, "value": BOTH}]);
    expect(proxy, json_patch(&path, test), 422).await;
    let doubling =
        (0..40).map(|n| json!({"op": "copy", "from": "/data", "path": format!("/data/{n}")}));
    refused(
        proxy,
        json_patch(&path, doubling.collect()),
        400,
        "bytes that a JSON patch copies",
    )
    .await;
}

#[tokio::test]
async fn kubectl_applies_and_initializes_a_custom_resource() {
    let cluster = cluster().await;
    let (ns, crd) = (cluster.namespace().await, cluster.crd().await);
    let proxy = cluster
        .proxy(json!({"initializers": [{"name": A, "resources": [crd.resource]}]}))
        .await;
    let (kubectl, path) = (proxy.kubectl(), crd.within(&ns) + "/x");
    let apply = format!("apply -n {} --server-side --validate=false -f -", ns.name);
    let initialize = async {
        cluster.answers(&path, 200).await;
        let line = format!("annotate -n {} {} x {PENDING}-", ns.name, crd.resource);
        kubectl.run(line).await.ok();
    };
    tokio::join!(kubectl.pipe(&apply, crd.object("x")), initialize)
        .0
        .ok();
    kubectl
        .pipe(&apply, crd.object("x").with("spec.size", 2))
        .await
        .ok();
    let stored = cluster.json(&path).await;
    assert_eq!(
        (waits_for(&stored), &stored["spec"]["size"]),
        (None, &json!(2))
    );
}

#[tokio::test]
async fn the_field_is_understood_in_writes_that_other_filters_judge_by_a_dry_run() {
    let cluster = cluster().await;
    let ns = cluster.namespace().await;
    let resources = ["deployments.apps", "pods"];
    let config = json!({
        "initializers": [{"name": A, "resources": ["deployments.apps"]}],
        "derivedLabels": [{"resources": resources, "key": "name", "field": "metadata.name"}],
    });
    let proxy = cluster.proxy(config).await;
    let path = ns.path_in("apps/v1", "deployments/x");
    let object = deployment("x", 1).labelled("name", "x");
    let object = object.with("metadata.initializers.pending", entries(&[B]));
    let created = expect(&proxy, aware(Request::apply(&path, "m", &object)), 202).await;
    assert_eq!(waits_for(&created), Some(B));

    let operations = json!([
        {"op": "add", "path": "/spec/template/metadata/labels/injected", "value": "yes"},
        {"op": "remove", "path": "/metadata/initializers/pending/0"},
    ]);
    let released = proxy.json(json_patch(&path, operations)).await;
    assert_eq!(waits_for(&released), None);
    assert_eq!(released["spec"]["template"].label("injected"), Some("yes"));
}
