//! Nothing is stranded: time-outs, failures and deletions.

use super::*;

const HOLD: &str = "example.com/hold";

fn timed(crd: &Crd, first: &str, second: &str) -> Value {
    json!({"initializers": [
        {"name": A, "resources": [crd.resource], "timeout": first, "onTimeout": "Ignore"},
        {"name": B, "resources": [crd.resource], "timeout": second, "objectSelector": "strict"},
    ]})
}

async fn timeouts(proxy: &Veil<'_>) -> u32 {
    let metrics = proxy
        .admin_port()
        .send("/metrics")
        .await
        .text()
        .into_owned();
    let lines = metrics
        .lines()
        .filter(|it| it.starts_with("kubeveil_initializer_timeouts_total{"));
    lines
        .map(|line| line.rsplit(' ').next().unwrap().parse::<u32>().unwrap())
        .sum()
}

#[tokio::test]
async fn a_slow_initializer_is_skipped_or_fails_the_object_once_among_replicas() {
    let cluster = cluster().await;
    let (ns, crd) = (cluster.namespace().await, cluster.crd().await);
    let config = timed(&crd, "200ms", "200ms");
    let (one, two) = tokio::join!(cluster.proxy(&config), cluster.proxy(&config));
    let post = |object: Value| Request::post(crd.within(&ns), &object);
    let strict = post(crd.object("strict").labelled("strict", "yes"));
    let why = "the initializer b.example.com did not finish within 200ms";
    let (lenient, ()) = tokio::join!(
        expect(&one, post(crd.object("lenient")), 201),
        refused(&two, strict, 504, why)
    );
    assert_eq!(waits_for(&lenient), None);
    assert_eq!(cluster.names(crd.within(&ns)).await, ["lenient"]);
    eventually("three time-outs", async || {
        same(timeouts(&one).await + timeouts(&two).await, 3)
    })
    .await;
}

#[tokio::test]
async fn time_outs_hold_across_a_restart_and_follow_a_reload() {
    let cluster = cluster().await;
    let (ns, crd) = (cluster.namespace().await, cluster.crd().await);
    let first = cluster.proxy(timed(&crd, "1h", "1h")).await;
    let path = create_pending(
        &first,
        crd.within(&ns),
        crd.object("x").labelled("strict", "yes"),
    )
    .await;
    let gauge = format!("kubeveil_pending_objects{{resource=\"{}\"}}", crd.resource);
    reports(&first, &format!("{gauge} 1")).await;
    first.server.kill();

    let second = cluster.proxy(timed(&crd, "100ms", "1h")).await;
    eventually("A to be skipped", async || {
        same(waits_for(&cluster.json(&path).await), Some(B))
    })
    .await;
    let shorter = timed(&crd, "100ms", "100ms").to_string();
    std::fs::write(second.server.config_file().unwrap(), shorter).unwrap();
    cluster.answers(&path, 404).await;
    reports(&second, &format!("{gauge} 0")).await;
}

#[tokio::test]
async fn writes_that_bypass_the_proxy_are_reconciled() {
    let (cluster, proxy, ns) = setup().await;
    let done = create_pending(proxy, ns.pods(), pod("done")).await;
    let failed = create_pending(proxy, ns.pods(), pod("failed")).await;
    let held = create_pending(
        proxy,
        ns.pods(),
        pod("held").with("metadata.finalizers", [HOLD]),
    )
    .await;
    cluster.patch(&done, list("")).await;
    cluster
        .patch(&failed, json!({}).annotated(FAILURE, "no"))
        .await;
    cluster.delete(&held).await;

    cluster.answers(&failed, 404).await;
    proxy.lists(ns.pods(), Either, &["done", "held"]).await;
    assert_eq!(waits_for(&cluster.json(&done).await), None);
}

#[tokio::test]
async fn a_refused_object_is_shown_to_the_holders_of_its_finalizers() {
    let (_, proxy, ns) = setup().await;
    let (path, object) = (
        ns.path("configmaps/x"),
        config_map("x").with("metadata.finalizers", [HOLD]),
    );
    let create = blocked(proxy, Request::post(ns.config_maps(), &object), &path).await;
    proxy
        .patch(&path, json!({}).annotated(FAILURE, "nope"))
        .await;
    assert_eq!(create.await.unwrap().status, 403);

    let shown = items(&proxy.lists(ns.config_maps(), Either, &["x"]).await).remove(0);
    assert!(shown["metadata"]["deletionTimestamp"].is_string());
    assert_eq!(shown.annotation(FAILURE), Some("nope"));
    proxy
        .json(Request::put(
            &path,
            &shown.with("metadata.finalizers", json!([])),
        ))
        .await;
    expect(proxy, &path, 404).await;
}

#[tokio::test]
async fn deleting_a_collection_takes_hidden_objects_and_at_once_shows_what_remains() {
    let (cluster, proxy, ns) = setup().await;
    for flag in ["", "false", "1"] {
        create_pending(proxy, ns.config_maps(), config_map("x")).await;
        let delete = Request::delete(ns.config_maps()).query("includeUninitialized", flag);
        assert_eq!(proxy.names(delete).await, ["x"]);
        assert!(cluster.names(ns.config_maps()).await.is_empty());
    }
    create_pending(
        proxy,
        ns.config_maps(),
        config_map("held").with("metadata.finalizers", [HOLD]),
    )
    .await;
    proxy.delete(ns.config_maps()).await;
    assert_eq!(proxy.names(ns.config_maps()).await, ["held"]);
}

#[tokio::test]
async fn kubectl_delete_all_takes_hidden_objects() {
    let (cluster, proxy, ns) = setup().await;
    create_pending(proxy, ns.config_maps(), config_map("x")).await;
    proxy
        .kubectl()
        .run(format!("delete configmaps --all -n {}", ns.name))
        .await
        .ok();
    assert_eq!(cluster.names(ns.config_maps()).await, [""; 0]);
}

#[tokio::test]
async fn a_pending_namespace_is_hidden_but_usable() {
    let cluster = cluster().await;
    let proxy = cluster
        .proxy(json!({"initializers": [{"name": A, "resources": ["namespaces"]}]}))
        .await;
    let ns = Namespace::named(&unique("pending"));
    create_pending(&proxy, "/api/v1/namespaces".to_owned(), named(&ns.name)).await;
    assert_eq!(proxy.json(ns.itself()).await["status"]["phase"], "Active");
    assert!(!proxy.names("/api/v1/namespaces").await.contains(&ns.name));
    expect(&proxy, Request::post(ns.path("secrets"), &named("x")), 201).await;
    assert_eq!(proxy.names(ns.path("secrets")).await, ["x"]);
    assert_eq!(
        proxy.delete(ns.itself()).await["status"]["phase"],
        "Terminating"
    );
    assert!(proxy.names("/api/v1/namespaces").await.contains(&ns.name));
}

#[tokio::test]
async fn a_right_to_patch_deletes_nothing_that_was_not_born_pending() {
    let cluster = cluster().await;
    let (crd, ns) = (cluster.crd().await, cluster.namespace().await);
    let _proxy = cluster
        .proxy(json!({"initializers": [
            {"name": A, "resources": [crd.resource], "timeout": "1s"},
            {"name": B, "resources": [crd.resource], "timeout": "1h"},
        ]}))
        .await;
    let hide = |marks: Value| marks.labelled(MARK, "true");
    let fail = json!({}).annotated(FAILURE, "no");
    for (name, patches) in [
        ("at-once", vec![hide(fail.clone())]),
        (
            "in-steps",
            vec![hide(list(B)), json!({}).labelled("step", "2"), fail.clone()],
        ),
        ("by-time-out", vec![hide(list(A))]),
    ] {
        cluster.create(crd.within(&ns), crd.object(name)).await;
        let path = format!("{}/{name}", crd.within(&ns));
        for patch in patches {
            cluster.patch(&path, patch).await;
        }
        eventually(name, async || {
            same(cluster.json(&path).await.label(MARK), None)
        })
        .await;
    }

    cluster
        .create(
            crd.within(&ns),
            hide(crd.object("born")).annotated(PENDING, B),
        )
        .await;
    let path = format!("{}/born", crd.within(&ns));
    cluster.patch(&path, json!({}).labelled("step", "2")).await;
    cluster.patch(&path, fail).await;
    cluster.answers(path, 404).await;
    assert_eq!(cluster.names(crd.within(&ns)).await.len(), 3);
}

#[tokio::test]
async fn an_object_with_no_owner_gets_an_event_when_a_time_out_deletes_it() {
    let cluster = cluster().await;
    let (crd, ns) = (cluster.crd().await, cluster.namespace().await);
    let _proxy = cluster.proxy(timed(&crd, "1h", "100ms")).await;
    let object = crd
        .object("slow")
        .labelled(MARK, "true")
        .annotated(PENDING, B);
    cluster.create(crd.within(&ns), object).await;
    cluster
        .has_event(
            ns.path("events"),
            "slow",
            "b.example.com did not finish within 100ms",
        )
        .await;
    assert_eq!(cluster.names(crd.within(&ns)).await, [""; 0]);
}

#[tokio::test]
async fn nothing_is_deleted_or_released_whose_history_has_been_compacted() {
    let cluster = Cluster::private(&["--watch-cache=false"]).await;
    let ns = cluster.namespace().await;
    for (name, marks) in [
        ("timed-out", list(A)),
        ("refused", list(A).annotated(FAILURE, "no")),
    ] {
        cluster.create(ns.config_maps(), config_map(name)).await;
        cluster
            .patch(
                format!("{}/{name}", ns.config_maps()),
                marks.labelled(MARK, "true"),
            )
            .await;
    }
    cluster.compact().await;

    let rule = json!({"name": A, "resources": ["configmaps"], "timeout": "100ms"});
    let proxy = cluster.proxy(json!({"initializers": [rule]})).await;
    for name in ["timed-out", "refused"] {
        cluster
            .has_event(ns.path("events"), name, "does not delete it")
            .await;
    }
    assert_eq!(
        cluster.names(ns.config_maps()).await,
        ["refused", "timed-out"]
    );
    assert_eq!(proxy.names(ns.config_maps()).await, [""; 0]);
    // Its initializer can still finish.
    let waiting = ns.path("configmaps/timed-out");
    assert_eq!(waits_for(&cluster.json(&waiting).await), Some(A));
    proxy.patch(&waiting, list("")).await;
    proxy.lists(ns.config_maps(), Either, &["timed-out"]).await;
}
