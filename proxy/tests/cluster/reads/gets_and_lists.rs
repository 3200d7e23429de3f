//! Gets, lists and their selectors.

use super::sample_pods;
use crate::support::*;

const ALL: &[&str] = &["db", "plain", "web-1", "web-2"];

/// Asserts that in both encodings the cache gives these names, and the apiserver's very answer.
async fn assert_selects(proxy: &Pair, request: Request, expected: &[&str]) {
    for encoding in [JSON, PROTOBUF] {
        let request = request.clone().at("0").accept(encoding);
        proxy.lists(&request, Hit, expected).await;
        proxy.agree(&request, Hit).await;
    }
}

#[tokio::test]
async fn a_get_is_a_hit_in_both_encodings() {
    let (cluster, proxy) = shared().await;
    let ns = sample_pods(cluster).await;
    for encoding in [JSON, PROTOBUF] {
        for name in ALL {
            let get = Request::get(ns.path(&format!("pods/{name}")))
                .at("0")
                .accept(encoding);
            proxy.answers(&get, 200).await;
            assert_eq!(decode(&proxy.agree(get, Hit).await).name(), *name);
        }
    }
}

#[tokio::test]
async fn missing_things_get_the_apiservers_404() {
    let (cluster, proxy) = shared().await;
    let (ns, crd) = (cluster.namespace().await, cluster.crd().await);
    proxy.warm(Request::get(crd.everywhere()).at("0")).await;
    for encoding in [JSON, PROTOBUF] {
        proxy
            .warm(Request::get(ns.pods()).at("0").accept(encoding))
            .await;
        let paths = [
            ns.path("pods/absent"),
            ns.path("nonsense"),
            ns.path("nodes"),
            ns.path("namespaces"),
            ns.path_in("apps/v1", "deployments/absent"),
            "/api/v1/pods/absent".to_owned(),
            "/apis/apps/v9/deployments".to_owned(),
        ];
        for path in paths {
            let reply = proxy
                .agree(Request::get(&path).at("0").accept(encoding), Either)
                .await;
            assert_eq!(reply.status, 404, "{path}");
        }
    }
    let widget = Request::get(format!("{}/absent", crd.within(&ns))).at("0");
    assert_eq!(proxy.agree(widget, Either).await.status, 404);
}

#[tokio::test]
async fn label_selectors_pick_the_same_objects() {
    let (cluster, proxy) = shared().await;
    let ns = sample_pods(cluster).await;
    let cases: &[(&str, &[&str])] = &[
        ("", ALL),
        ("app=web", &["web-1", "web-2"]),
        (" app == db ", &["db"]),
        ("app!=web", &["db", "plain"]),
        ("app", &["db", "web-1", "web-2"]),
        ("!app", &["plain"]),
        ("app in (db, web),rank", &["db", "web-1"]),
        ("app in (db,db)", &["db"]),
        ("app notin (db)", &["plain", "web-1", "web-2"]),
        ("rank>3", &["web-1"]),
        ("rank<10", &["db"]),
        ("example.com/empty=", &["web-2"]),
        ("example.com/empty in ()", &["web-2"]),
        ("app=web,app=db", &[]),
        ("app=none", &[]),
    ];
    for (selector, expected) in cases {
        assert_selects(proxy, Request::get(ns.pods()).labels(selector), expected).await;
    }
}

#[tokio::test]
async fn field_selectors_pick_the_same_objects() {
    let (cluster, proxy) = shared().await;
    let ns = sample_pods(cluster).await;
    let cases: &[(&str, &[&str])] = &[
        ("metadata.name=db", &["db"]),
        ("metadata.name!=db", &["plain", "web-1", "web-2"]),
        ("metadata.namespace=elsewhere", &[]),
        ("spec.nodeName==n1", &["db", "web-1"]),
        ("spec.nodeName=", &["plain"]),
        (
            "spec.nodeName!=n1,status.phase=Pending",
            &["plain", "web-2"],
        ),
        (r"spec.nodeName=a\,b", &[]),
    ];
    for (selector, expected) in cases {
        assert_selects(proxy, Request::get(ns.pods()).fields(selector), expected).await;
    }
    let both = Request::get(ns.pods())
        .fields("spec.nodeName=n1")
        .labels("app=web");
    assert_selects(proxy, both, &["web-1"]).await;
}

#[tokio::test]
async fn a_list_across_namespaces_keeps_the_apiservers_order() {
    let (cluster, proxy) = shared().await;
    let stem = unique("order");
    for (suffix, name) in [("", "second"), ("-b", "first"), ("z", "third")] {
        let ns = cluster
            .namespace_from(named(&format!("{stem}{suffix}")))
            .await;
        cluster
            .create(ns.config_maps(), config_map(name).labelled("test", &*stem))
            .await;
    }
    let request = Request::get("/api/v1/configmaps").labels(format!("test={stem}"));
    assert_selects(proxy, request, &["first", "second", "third"]).await;
}

#[tokio::test]
async fn other_groups_and_cluster_scoped_resources_are_cached() {
    let (cluster, proxy) = shared().await;
    let mark = unique("scope");
    let ns = cluster
        .namespace_from(named(&mark).labelled("test", &*mark))
        .await;
    let deployments = ns.path_in("apps/v1", "deployments");
    cluster.create(&deployments, deployment("web", 1)).await;

    assert_selects(proxy, Request::get(deployments), &["web"]).await;
    assert_selects(
        proxy,
        Request::get("/api/v1/namespaces").labels(format!("test={mark}")),
        &[&mark],
    )
    .await;
    assert_eq!(
        proxy
            .agree(Request::get(ns.itself()).at("0"), Hit)
            .await
            .status,
        200
    );
}

#[tokio::test]
async fn custom_resources_are_cached_with_every_field() {
    let (cluster, proxy) = shared().await;
    let (ns, crd) = (cluster.namespace().await, cluster.crd().await);
    let spec = json!({"big": i64::MAX, "ratio": 0.1, "metadata": {"labels": {"size": "decoy"}}, "list": [null, {}]});
    cluster
        .create(
            crd.within(&ns),
            crd.object("a").labelled("size", "s").with("data", spec),
        )
        .await;
    cluster.create(crd.within(&ns), crd.object("b")).await;

    let list = Request::get(crd.within(&ns)).at("0");
    proxy.lists(&list, Hit, &["a", "b"]).await;
    let reads = [
        list.clone(),
        list.clone().labels("size=s"),
        list.clone().labels("size=decoy"),
        list.clone().fields("metadata.name=b"),
        Request::get(crd.everywhere()).at("0"),
        Request::get(format!("{}/a", crd.within(&ns))).at("0"),
    ];
    for read in reads {
        assert_eq!(proxy.agree(read, Hit).await.status, 200);
    }
    proxy
        .agree(list.clone().accept(&format!("{PROTOBUF}, {JSON}")), Either)
        .await;
    assert_eq!(proxy.agree(list.accept(PROTOBUF), Either).await.status, 406);
}

#[tokio::test]
async fn the_cache_follows_updates_and_deletes() {
    let (cluster, proxy) = shared().await;
    let ns = sample_pods(cluster).await;
    let web = Request::get(ns.pods()).labels("app=web");
    assert_selects(proxy, web.clone(), &["web-1", "web-2"]).await;

    cluster
        .patch(ns.path("pods/db"), json!({}).labelled("app", "web"))
        .await;
    cluster
        .patch(
            ns.path("pods/web-1"),
            json!({}).labelled("app", Value::Null),
        )
        .await;
    cluster.delete(ns.path("pods/web-2")).await;
    assert_selects(proxy, web, &["db"]).await;
}

#[tokio::test]
async fn a_read_with_no_resource_version_sees_the_write_before_it() {
    let (cluster, proxy) = shared().await;
    let ns = cluster.namespace().await;
    proxy.warm(Request::get(ns.config_maps()).at("0")).await;
    for round in 0..10 {
        let name = format!("map-{round}");
        let created = cluster.create(ns.config_maps(), config_map(&name)).await;
        assert_eq!(items(&proxy.send(ns.config_maps()).await).len(), round + 1);
        assert_eq!(
            proxy.json(ns.path(&format!("configmaps/{name}"))).await,
            created
        );
    }
}

#[tokio::test]
async fn what_the_cache_does_not_hold_is_forwarded() {
    let (cluster, proxy) = shared().await;
    let ns = sample_pods(cluster).await;
    cluster.create(ns.path("secrets"), named("key")).await;
    cluster
        .create(ns.path_in("apps/v1", "deployments"), deployment("web", 1))
        .await;
    let pods = Request::get(ns.pods()).at("0");
    proxy.warm(&pods).await;

    let reads = [
        Request::get(ns.path("secrets")).at("0"),
        Request::get(ns.path("events")).at("0"),
        pods.query("fromTheFuture", "1"),
    ];
    for read in reads {
        assert_eq!(proxy.agree(read, Forwarded).await.status, 200);
    }
    let scale = Request::get(ns.path_in("apps/v1", "deployments/web/scale")).at("0");
    proxy.answers(&scale, 200).await;
    assert_eq!(decode(&proxy.agree(scale, Either).await)["kind"], "Scale");
    for path in ["/version", "/api/v1", "/apis/apps/v1"] {
        assert_eq!(proxy.agree(path, Either).await.status, 200);
    }
}
