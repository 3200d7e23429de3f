//! What a caller can and cannot do without the verb `initialize`.

use super::*;

const ORDINARY: &str = "create get list watch update patch delete";
const DENIED: &str = r#""x" is forbidden: update to uninitialized resource denied: "#;

async fn ordinary_user(cluster: &Cluster, proxy: &Veil<'_>, ns: &Namespace) -> (Caller, Api) {
    let rights = [rule(ORDINARY, "configmaps pods pods/status pods/binding")];
    let user = cluster.user_with(Some(ns), &rights).await;
    let api = proxy.called_by(&user.credential).proxied;
    (user, api)
}

#[tokio::test]
async fn choosing_ones_own_list_needs_the_verb() {
    let (cluster, proxy, ns) = setup().await;
    let (_, user) = ordinary_user(cluster, proxy, &ns).await;
    for marks in [
        field(&[]),
        field(&[A]),
        list(""),
        list(A),
        json!({}).labelled(MARK, "true"),
    ] {
        let object = marks
            .with("metadata.name", "x")
            .with("apiVersion", "v1")
            .with("kind", "ConfigMap");
        let apply = Request::apply(ns.path("configmaps/x"), "m", &object);
        for create in [Request::post(ns.config_maps(), &object), apply] {
            let why = "configmaps is forbidden: create with initializers denied: ";
            refused(&user, aware(create), 403, why).await;
        }
    }
    assert!(cluster.names(ns.config_maps()).await.is_empty());

    let path = create_pending(&user, ns.config_maps(), config_map("x")).await;
    assert_eq!(waits_for(&user.json(&path).await), Some(BOTH));
    assert_eq!(user.names(aware(ns.config_maps())).await, ["x"]);
    user.delete(&path).await;
}

#[tokio::test]
async fn changing_a_pending_object_needs_the_verb() {
    let (cluster, proxy, ns) = setup().await;
    let (caller, user) = ordinary_user(cluster, proxy, &ns).await;
    let path = ns.path("configmaps/x");
    let apply = Request::apply(&path, "helm", &config_map("x"));
    let shown = expect(&user, aware(&apply), 202).await;
    let before = cluster.json(&path).await;
    let data = json!({"data": {"key": "other"}});
    for write in [
        Request::put(&path, &shown.clone().with("data.key", "other")),
        Request::put(&path, &shown.clone().annotated(PENDING, "")),
        Request::put(&path, &config_map("x")),
        Request::merge_patch(&path, &data),
        Request::merge_patch(&path, &field(&[])),
        Request::merge_patch(&path, &json!({}).labelled(MARK, Value::Null)),
        Request::merge_patch(&path, &json!({}).annotated(FAILURE, "no")),
        strategic(&path, &data),
        strategic(&path, &list(B)),
        json_patch(&path, json!([{"op": "remove", "path": "/metadata/labels"}])),
        json_patch(
            &path,
            json!([{"op": "remove", "path": "/metadata/initializers"}]),
        ),
        Request::apply(&path, "helm", &config_map("x").with("data.key", "other")),
        Request::apply(&path, "other", &config_map("x").annotated(PENDING, ""))
            .query("force", "true"),
    ] {
        refused(&user, write, 403, DENIED).await;
    }
    assert_eq!(cluster.json(&path).await, before);
    assert_eq!(waits_for(&user.json(&apply).await), Some(BOTH));

    let on_x = rule("initialize", "configmaps").with("resourceNames", ["x"]);
    cluster
        .grant("User", &caller.name, Some(&ns), &[on_x])
        .await;
    assert_eq!(waits_for(&user.patch(&path, list("")).await), None);
}

#[tokio::test]
async fn status_finalizers_and_owners_are_open_but_no_way_to_the_marks() {
    let (cluster, proxy, ns) = setup().await;
    let (_, user) = ordinary_user(cluster, proxy, &ns).await;
    let path = create_pending(&user, ns.pods(), pod("x")).await;
    let status = format!("{path}/status");
    let owners = json!([{"apiVersion": "v1", "kind": "Pod", "name": "o", "uid": "1"}]);
    user.json(strategic(
        &path,
        &json!({}).with("metadata.finalizers", ["example.com/hold"]),
    ))
    .await;
    user.json(Request::put(
        &path,
        &user
            .json(&path)
            .await
            .with("metadata.ownerReferences", owners.clone()),
    ))
    .await;
    user.patch(&status, json!({}).with("status.message", "patched"))
        .await;
    user.json(Request::put(
        &status,
        &user.json(&path).await.with("status.reason", "Put"),
    ))
    .await;
    let before = cluster.json(&path).await;
    assert_eq!(
        before["metadata"]["finalizers"],
        json!(["example.com/hold"])
    );
    assert_eq!(before["metadata"]["ownerReferences"], owners);
    assert_eq!(
        [&before["status"]["message"], &before["status"]["reason"]],
        ["patched", "Put"]
    );

    for write in [
        Request::merge_patch(&status, &json!({}).labelled(MARK, Value::Null)),
        Request::merge_patch(&status, &json!({}).labelled("app", "web")),
        strategic(&status, &list("")),
        Request::put(&status, &before.clone().with("metadata.labels", json!({}))),
    ] {
        refused(&user, write, 403, DENIED).await;
    }
    user.patch(&path, json!({}).with("spec.schedulingGates", Value::Null))
        .await;
    let reply = proxy.send(Request::merge_patch(&status, &list(""))).await;
    assert!(reply.header("warning").contains("subresource"), "{reply:?}");
    assert_eq!(cluster.json(&path).await, before);

    proxy.patch(&path, list("")).await;
    user.patch(&path, json!({}).labelled("app", "web")).await;
    let forged = json!({}).labelled(MARK, "true");
    refused(
        &user,
        Request::merge_patch(&status, &forged),
        422,
        "immutable",
    )
    .await;
    let binding = forged
        .with("metadata.name", "x")
        .with("target.name", "node");
    refused(
        &user,
        Request::post(format!("{path}/binding"), &binding),
        422,
        "Binding",
    )
    .await;
}

#[tokio::test]
async fn a_key_that_occurs_twice_sets_no_mark() {
    let (cluster, proxy, ns) = setup().await;
    cluster.create(ns.config_maps(), config_map("x")).await;
    let path = ns.path("configmaps/x");
    let twice =
        format!(r#"{{"metadata":{{"labels":{{"{MARK}":"true"}}}},"metadata":{{"name":"x"}}}}"#);
    // The apiserver merges the two, so this asks for the label.
    expect(
        proxy,
        Request::new(Method::PUT, &path).body(JSON, twice),
        422,
    )
    .await;
    assert_eq!(waits_for(&cluster.json(&path).await), None);
}

#[tokio::test]
async fn only_a_write_to_a_pending_object_costs_a_dry_run() {
    let cluster = cluster().await;
    let (ns, crd) = (cluster.namespace().await, cluster.crd().await);
    let proxy = cluster
        .proxy(json!({"initializers": [{"name": A, "resources": [crd.resource]}]}))
        .await;
    let user = cluster
        .user_with(Some(&ns), &[rule("patch", &crd.resource)])
        .await;
    let user = proxy.called_by(&user.credential);
    let group = format!("group=\"{}\"", crd.api_version.trim_end_matches("/v1"));
    let requests = async |dry_run: &str| -> u32 {
        let marks = [&group, "verb=\"PATCH\"", dry_run];
        let metrics = cluster.send("/metrics").await.text().into_owned();
        let lines = metrics
            .lines()
            .filter(|it| it.starts_with("apiserver_request_total{"));
        let ours = lines.filter(|line| marks.iter().all(|it| line.contains(it)));
        ours.map(|line| line.rsplit(' ').next().unwrap().parse::<u32>().unwrap())
            .sum()
    };

    cluster
        .create(crd.within(&ns), crd.object("released"))
        .await;
    let path = crd.within(&ns) + "/released";
    user.patch(&path, json!({"spec": {"size": 1}})).await;
    user.json(json_patch(
        &path,
        json!([{"op": "copy", "from": "/spec", "path": "/other"}]),
    ))
    .await;
    user.json(Request::apply(
        &path,
        "m",
        &crd.object("released").labelled("a", "b"),
    ))
    .await;
    let path = create_pending(&proxy, crd.within(&ns), crd.object("pending")).await;
    user.patch(
        &path,
        json!({}).with("metadata.finalizers", ["example.com/hold"]),
    )
    .await;
    eventually("three patches", async || {
        same(requests("dry_run=\"\"").await >= 3, true)
    })
    .await;
    assert_eq!(requests("dry_run=\"All\"").await, 1);
}

#[tokio::test]
async fn scaling_a_pending_workload_needs_the_verb() {
    let cluster = cluster().await;
    let ns = cluster.namespace().await;
    let proxy = cluster
        .proxy(json!({"initializers": [{"name": A, "resources": ["deployments.apps"]}]}))
        .await;
    let rights =
        json!({"verbs": ["patch"], "apiGroups": ["apps"], "resources": ["deployments/scale"]});
    let user = proxy.called_by(&cluster.user_with(Some(&ns), &[rights]).await.credential);
    let path = create_pending(
        &proxy,
        ns.path_in("apps/v1", "deployments"),
        deployment("x", 1),
    )
    .await;
    let scale = Request::merge_patch(format!("{path}/scale"), &json!({"spec": {"replicas": 2}}));
    refused(&user, scale.clone(), 403, DENIED).await;
    proxy.patch(&path, list("")).await;
    assert_eq!(user.json(scale).await["spec"]["replicas"], 2);
}
