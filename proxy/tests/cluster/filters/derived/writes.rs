//! No write stores a derived label, or erases a stored one of the same key.

use crate::filters::{on_both_paths, proxy_for};
use crate::support::*;

const KEY: &str = "example.com/colour";
const BUILT_IN: &str = "field.kubeveil.io/data.key";

on_both_paths!(no_update_changes_what_is_stored_under_a_derived_key);

fn rules() -> Value {
    json!({"derivedLabels": [
        {"resources": ["configmaps"], "key": KEY, "field": "data.key"},
        {"resources": ["pods"], "key": KEY, "field": "spec.restartPolicy"},
    ]})
}

fn patch(path: &str, kind: &str, patch: Value) -> Request {
    Request::new(Method::PATCH, path)
        .body(&format!("application/{kind}-patch+json"), patch.to_string())
}

async fn count(proxy: &Veil<'_>, action: &str) -> u32 {
    let metrics = proxy.admin_port().send("/metrics").await;
    let name =
        format!("kubeveil_filter_actions_total{{filter=\"derived-labels\",action=\"{action}\"}} ");
    let found = metrics
        .text()
        .lines()
        .find_map(|line| line.strip_prefix(&name)?.parse().ok());
    found.unwrap_or(0)
}

async fn no_update_changes_what_is_stored_under_a_derived_key(source: Source) {
    let cluster = cluster().await;
    let ns = cluster.namespace().await;
    let proxy = proxy_for(source, "configmaps", rules()).await;
    let pointer = "/metadata/labels/example.com~1colour";
    for (name, stored) in [("bare", None), ("shadowed", Some("mine"))] {
        let object = stored.map_or(config_map(name), |it| config_map(name).labelled(KEY, it));
        cluster.create(ns.config_maps(), object).await;
        let path = ns.path(&format!("configmaps/{name}"));
        let check = async |request: Request, warns: bool| {
            let reply = proxy.send(&request).await;
            assert!(reply.status.is_success(), "{request}: {reply:?}");
            assert_eq!(decode(&reply).label(KEY), Some("value"), "{request}");
            assert_eq!(
                reply.header("warning").contains(KEY),
                warns,
                "{request}: {reply:?}"
            );
            let in_etcd = cluster.json(&path).await;
            assert_eq!(
                (in_etcd.label(KEY), in_etcd.label(BUILT_IN)),
                (stored, None),
                "{request}"
            );
            in_etcd
        };
        let named = Request::get(ns.config_maps())
            .labels(BUILT_IN)
            .fields(format!("metadata.name={name}"));
        let shown = items(&proxy.lists(named, source, &[name]).await).remove(0);
        let unchanged = check(Request::put(&path, &shown), false).await;
        assert_eq!(
            unchanged.version(),
            shown.version(),
            "writing back what was read changes nothing"
        );
        let get = Request::get(&path).accept(PROTOBUF);
        check(
            Request::new(Method::PUT, &path).body(PROTOBUF, proxy.send(get).await.body),
            false,
        )
        .await;

        let add = json!([{"op": "test", "path": pointer, "value": "value"}, {"op": "add", "path": "/metadata/labels/x", "value": "1"}]);
        assert_eq!(
            check(patch(&path, "json", add), false).await.label("x"),
            Some("1")
        );
        check(
            patch(
                &path,
                "json",
                json!([{"op": "replace", "path": pointer, "value": "other"}]),
            ),
            true,
        )
        .await;
        check(
            patch(&path, "json", json!([{"op": "remove", "path": pointer}])),
            false,
        )
        .await;
        check(
            Request::put(&path, &proxy.json(&path).await.labelled(KEY, "other")),
            true,
        )
        .await;
        let yaml =
            format!("metadata:\n  name: {name}\n  labels:\n    {KEY}: other\ndata: {{key: value}}");
        check(
            Request::new(Method::PUT, &path).body("application/yaml", yaml),
            true,
        )
        .await;
        check(Request::put(&path, &config_map(name)), false).await;
        for kind in ["merge", "strategic-merge"] {
            check(
                patch(
                    &path,
                    kind,
                    json!({}).labelled(KEY, "other").labelled("x", "2"),
                ),
                true,
            )
            .await;
            let kept = check(
                patch(&path, kind, json!({}).labelled(KEY, Value::Null)),
                false,
            )
            .await;
            assert_eq!(kept.label("x"), Some("2"));
            let cleared = check(
                patch(&path, kind, json!({"metadata": {"labels": null}})),
                false,
            )
            .await;
            assert_eq!(cleared.label("x"), None);
        }
        check(
            patch(
                &path,
                "strategic-merge",
                json!({}).labelled("$patch", "replace").labelled("y", "1"),
            ),
            false,
        )
        .await;
        check(
            Request::apply(&path, "m", &config_map(name).labelled(KEY, "other")),
            true,
        )
        .await;
        let failing = json!([{"op": "test", "path": pointer, "value": "mine"}]);
        assert_eq!(proxy.send(patch(&path, "json", failing)).await.status, 422);
    }
    assert_eq!(count(&proxy, "warned").await, 12);
}

#[tokio::test]
async fn a_json_patch_that_kubeveil_applies_means_what_it_does_to_the_apiserver() {
    let cluster = cluster().await;
    let (ns, proxy) = (cluster.namespace().await, cluster.proxy(rules()).await);
    let object = config_map("a").labelled("app", "web");
    let object = object.with("metadata.finalizers", ["a.io/a", "a.io/b"]);
    cluster.create(ns.config_maps(), object).await;
    let label = json!({"op": "add", "path": "/metadata/labels/x", "value": "1"});
    let (first, last) = ("/metadata/finalizers/0", "/metadata/finalizers/-1");
    for (operation, status) in [
        (
            json!({"op": "replace", "path": "/data/new", "value": "v"}),
            200,
        ),
        (
            json!({"op": "test", "path": "/data/new", "value": null}),
            200,
        ),
        (json!({"op": "add", "path": last, "value": "a.io/c"}), 200),
        (
            json!({"op": "replace", "path": last, "value": "a.io/c"}),
            200,
        ),
        (
            json!({"op": "copy", "from": last, "path": "/data/new"}),
            200,
        ),
        (json!({"op": "remove", "path": last}), 200),
        (json!({"op": "move", "from": first, "path": last}), 200),
        (
            json!({"op": "move", "from": first, "path": "/metadata/finalizers/-2"}),
            200,
        ),
        (json!({"op": "move", "from": last, "path": first}), 200),
        (
            json!({"op": "move", "from": "/data/none", "path": "/data/new"}),
            422,
        ),
        (
            json!({"op": "remove", "path": "/metadata/finalizers/-3"}),
            422,
        ),
        (json!({"op": "remove", "path": "/data/new"}), 422),
        (
            json!({"op": "replace", "path": "/none/new", "value": "v"}),
            422,
        ),
        (
            json!({"op": "test", "path": "/data/key", "value": null}),
            422,
        ),
    ] {
        let request = patch(&ns.path("configmaps/a"), "json", json!([label, operation]));
        let request = request.query("dryRun", "All");
        let outcomes = [cluster.send(&request).await, proxy.send(&request).await].map(|reply| {
            let object = decode(&reply);
            json!([
                reply.status.as_u16(),
                object["data"],
                object["metadata"]["finalizers"]
            ])
        });
        assert_eq!(outcomes[0][0], status, "{operation}");
        assert_eq!(outcomes[1], outcomes[0], "{operation}");
    }
}

#[tokio::test]
async fn patches_that_race_all_succeed_and_a_stale_one_does_not() {
    let cluster = cluster().await;
    let (ns, proxy) = (cluster.namespace().await, cluster.proxy(rules()).await);
    let first = cluster.create(ns.config_maps(), config_map("a")).await;
    let path = ns.path("configmaps/a");
    let label = |n| json!({"op": "add", "path": format!("/metadata/labels/l{n}"), "value": ""});
    let patches = (0..20).map(|n| proxy.json(patch(&path, "json", json!([label(n)]))));
    futures::future::join_all(patches).await;
    let stored = cluster.json(&path).await;
    assert_eq!(stored["metadata"]["labels"].as_object().unwrap().len(), 20);

    let precondition =
        json!({"op": "replace", "path": "/metadata/resourceVersion", "value": first.version()});
    let stale = patch(&path, "json", json!([precondition, label(20)]));
    assert_eq!(proxy.send(stale).await.status, 409);
}

#[tokio::test]
async fn kubectl_stores_nothing_derived_and_shows_no_diff() {
    let cluster = cluster().await;
    let (ns, proxy) = (cluster.namespace().await, cluster.proxy(rules()).await);
    let kubectl = proxy.kubectl();
    let line = |rest: &str| format!("-n {} {rest}", ns.name);
    let manifest = config_map("a")
        .labelled(KEY, "value")
        .labelled("app", "web");
    for mode in ["", "--server-side --force-conflicts"] {
        kubectl
            .pipe(line(&format!("apply {mode} -f -")), &manifest)
            .await
            .ok();
        assert_eq!(
            kubectl
                .pipe(line(&format!("diff {mode} -f -")), &manifest)
                .await
                .ok(),
            ""
        );
    }
    let shown = kubectl.run(line("get configmap a -o yaml")).await.ok();
    kubectl.pipe(line("replace -f -"), shown).await.ok();
    let mut edit = kubectl.command(line("edit configmap a"));
    run(edit.env("KUBE_EDITOR", "sed -i s/web$/db/"), "")
        .await
        .ok();
    let labelled = kubectl
        .run(line(&format!("label --overwrite configmap a {KEY}=other")))
        .await;
    assert!(
        labelled.stderr.contains("is derived by kubeveil"),
        "{labelled:?}"
    );
    assert_eq!(
        cluster.json(ns.path("configmaps/a")).await["metadata"]["labels"],
        json!({"app": "db"})
    );

    // A caller who may only write the status.
    cluster
        .create(ns.pods(), pod("p").labelled(KEY, "mine"))
        .await;
    let user = cluster
        .user_with(Some(&ns), &[rule("update", "pods/status")])
        .await;
    let shown = proxy
        .json(ns.path("pods/p"))
        .await
        .with("status.message", "hello");
    proxy
        .called_by(&user.credential)
        .json(Request::put(ns.path("pods/p/status"), &shown))
        .await;
    let stored = cluster.json(ns.path("pods/p")).await;
    assert_eq!(
        (stored.label(KEY), &stored["status"]["message"]),
        (Some("mine"), &json!("hello"))
    );
}

#[tokio::test]
async fn a_create_may_repeat_the_derived_value_but_not_contradict_it() {
    let cluster = cluster().await;
    let (ns, proxy) = (cluster.namespace().await, cluster.proxy(rules()).await);
    // `Always` is only the default of the field.
    let created = proxy
        .create(ns.pods(), pod("a").labelled(KEY, "Always"))
        .await;
    assert_eq!(created.label(KEY), Some("Always"));
    assert_eq!(cluster.json(ns.path("pods/a")).await.label(KEY), None);
    let wrong = pod("b").labelled(KEY, "Never");
    let forged = pod("b").labelled("owner.kubeveil.io/name", "nightly");
    for request in [
        Request::post(ns.pods(), &wrong),
        Request::apply(ns.path("pods/b"), "m", &wrong),
        Request::post(ns.pods(), &forged),
    ] {
        let refused = decode(&proxy.send(&request).await);
        assert_eq!(
            (&refused["code"], &refused["details"]["kind"]),
            (&json!(422), &json!("Pod")),
            "{refused}"
        );
        assert_eq!(refused["details"]["causes"][0]["field"], "metadata.labels");
    }
    assert_eq!(cluster.names(ns.pods()).await, ["a"]);
    assert_eq!(count(&proxy, "refused").await, 3);
}

#[tokio::test]
async fn a_deletecollection_deletes_what_the_list_shows_with_the_callers_rights() {
    let cluster = cluster().await;
    let ns = cluster.namespace().await;
    let initializers = json!([{"name": "a.example.com", "resources": ["configmaps"], "namespaceSelector": "never"}]);
    let proxy = cluster
        .proxy(rules().with("initializers", initializers))
        .await;
    let other = |name: &str| config_map(name).with("data.key", "other");
    let hidden = other("hidden").labelled("kubeveil.io/uninitialized", "true");
    let hidden = hidden.annotated("kubeveil.io/pending-initializers", "a.example.com");
    for object in [
        other("a"),
        hidden,
        other("kept").labelled("keep", ""),
        config_map("posing").labelled(KEY, "other"),
    ] {
        cluster.create(ns.config_maps(), object).await;
    }
    let selector = format!("{KEY}!=value,!keep");
    let delete = Request::delete(ns.config_maps()).labels(&selector);
    let reader = cluster
        .user_with(Some(&ns), &[rule("list delete", "configmaps")])
        .await;
    assert_eq!(
        proxy
            .called_by(&reader.credential)
            .send(&delete)
            .await
            .status,
        403
    );
    let user = cluster
        .user_with(Some(&ns), &[rule("deletecollection", "configmaps")])
        .await;
    let caller = proxy.called_by(&user.credential);

    let listed = Request::get(ns.config_maps())
        .labels(&selector)
        .query("includeUninitialized", "true");
    assert_eq!(proxy.names(listed).await, ["a", "hidden"]);
    assert_eq!(
        caller.names(delete.clone().query("dryRun", "All")).await,
        ["a", "hidden"]
    );
    assert_eq!(
        caller
            .names(delete.clone().body(JSON, r#"{"dryRun":["All"]}"#))
            .await,
        ["a", "hidden"]
    );
    let none = Request::delete(ns.config_maps()).labels(format!("{KEY}=none"));
    assert_eq!(caller.names(none).await, [""; 0]);
    assert_eq!(
        cluster.names(ns.config_maps()).await,
        ["a", "hidden", "kept", "posing"]
    );

    let only_a = delete.clone().fields("metadata.name=a");
    assert_eq!(
        caller
            .names(only_a.body(JSON, r#"{"propagationPolicy":"Orphan"}"#))
            .await,
        ["a"]
    );
    assert_eq!(
        cluster.json(ns.path("configmaps/a")).await["metadata"]["finalizers"],
        json!(["orphan"])
    );
    caller.json(delete).await;
    assert_eq!(
        cluster.names(ns.config_maps()).await,
        ["a", "kept", "posing"]
    );
}
