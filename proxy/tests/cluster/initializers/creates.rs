//! What a creator waits for, and is told.

use super::*;

#[tokio::test]
async fn a_create_returns_the_final_object_though_another_replica_released_it() {
    let (cluster, proxy, ns) = setup().await;
    let other = cluster.proxy(rules()).await;
    let post = |name| Request::post(ns.config_maps(), &config_map(name));
    let metadata = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1";
    for (name, create) in [
        ("json", post("json")),
        ("protobuf", post("protobuf").accept(PROTOBUF)),
        ("metadata", post("metadata").accept(metadata)),
        (
            "applied",
            Request::apply(
                ns.path("configmaps/applied"),
                "helm",
                &config_map("applied"),
            ),
        ),
    ] {
        let path = ns.path(&format!("configmaps/{name}"));
        let accept = create
            .headers
            .iter()
            .find(|it| it.0 == "accept")
            .map_or(JSON, |it| &it.1);
        let read = Request::get(&path).accept(accept);
        let create = blocked(proxy, create, &path).await;
        other.patch(&path, list(B).with("data.a", "done")).await;
        assert!(!create.is_finished());
        let released = other.patch(&path, list("").with("data.b", "done")).await;
        assert_eq!(waits_for(&released), None);

        let reply = create.await.unwrap();
        assert_eq!(reply.status, 201, "{reply:?}");
        assert_eq!(decode(&reply), decode(&cluster.send(read).await));
    }
}

#[tokio::test]
async fn a_create_keeps_waiting_across_a_broken_connection() {
    let (cluster, other, ns) = setup().await;
    let relay = Relay::to(cluster.plane.apiserver().endpoint()).await;
    let kubeconfig = cluster
        .plane
        .write_kubeconfig(relay.endpoint(), &cluster.plane.admin());
    let proxy = cluster
        .proxy_with(ProxyOptions {
            config: Some(rules().to_string()),
            kubeconfig: Some(kubeconfig.unwrap()),
            ..ProxyOptions::default()
        })
        .await;
    let path = ns.path("configmaps/x");
    let create = blocked(
        &proxy,
        Request::post(ns.config_maps(), &config_map("x")),
        &path,
    )
    .await;
    reports(
        &proxy,
        r#"kubeveil_filter_actions_total{filter="initializers",action="marked"} 1"#,
    )
    .await;
    relay.down();
    let released = other.patch(&path, list("")).await;
    relay.heal();
    assert_eq!(create.await.unwrap().json().unwrap(), released);
    reports(
        &proxy,
        r#"kubeveil_initializer_wait_seconds_count{outcome="released"} 1"#,
    )
    .await;
}

#[tokio::test]
async fn after_a_time_out_or_a_hang_up_the_object_stays_pending() {
    let (_, proxy, ns) = setup().await;
    let post = |name| Request::post(ns.config_maps(), &config_map(name));
    let reply = proxy.send(post("late").query("timeout", "6s")).await;
    assert_eq!(
        (reply.status.as_u16(), reply.header("retry-after")),
        (504, "")
    );
    assert_eq!(decode(&reply)["reason"], "Timeout");
    assert!(
        reply
            .text()
            .contains("Timeout: request did not complete within"),
        "{reply:?}"
    );
    blocked(proxy, post("left"), &ns.path("configmaps/left"))
        .await
        .abort();

    for path in ["late", "left"].map(|name| ns.path(&format!("configmaps/{name}"))) {
        for flag in ["", "true", "1", "false"] {
            let get = Request::get(&path).query("includeUninitialized", flag);
            assert_eq!(
                waits_for(&proxy.answers(get, 200).await.json().unwrap()),
                Some(BOTH)
            );
        }
    }
    assert!(proxy.names(ns.config_maps()).await.is_empty());
    proxy.patch(ns.path("configmaps/late"), list("")).await;
    proxy.patch(ns.path("configmaps/left"), list("")).await;
    assert_eq!(proxy.names(ns.config_maps()).await, ["late", "left"]);
}

#[tokio::test]
async fn some_creates_are_answered_at_once() {
    let (_, proxy, ns) = setup().await;
    let post = |object: Value| Request::post(ns.config_maps(), &object);
    for flag in ["1", "true"] {
        let create = post(config_map(flag)).query("includeUninitialized", flag);
        assert_eq!(waits_for(&expect(proxy, create, 202).await), Some(BOTH));
    }
    refused(
        proxy,
        post(config_map("true")),
        409,
        r#"configmaps "true" already exists"#,
    )
    .await;
    refused(proxy, post(config_map("In valid")), 422, "metadata.name").await;
    let owner =
        json!([{"apiVersion": "v1", "kind": "Pod", "name": "o", "uid": "1", "controller": true}]);
    let owned = config_map("owned").with("metadata.ownerReferences", owner);
    assert_eq!(
        waits_for(&expect(proxy, post(owned), 201).await),
        Some(BOTH)
    );

    proxy.patch(ns.path("configmaps/true"), list("")).await;
    assert_eq!(
        proxy
            .names(Request::get(ns.config_maps()).query("limit", "1"))
            .await,
        ["true"]
    );
}

#[tokio::test]
async fn a_failure_deletes_the_object_and_reaches_its_creator() {
    let (cluster, proxy, ns) = setup().await;
    let start = cluster.json(ns.config_maps()).await;
    let watch = Request::get(ns.config_maps()).at(start.version());
    let (mut naive, mut informed) = (proxy.watch(&watch).await, proxy.watch(aware(watch)).await);
    let status = json!({"status": "Failure", "code": 409, "reason": "Conflict", "message": "nope"});
    let result = "metadata.initializers.result";
    let path = ns.path("configmaps/x");
    for (failure, code) in [
        (json!({}).with(result, status.clone()), 409),
        (field(&[]).with(result, status.clone()), 409),
        (
            json!({}).with(result, json!({"status": "Failure", "message": "nope"})),
            500,
        ),
        (json!({}).annotated(FAILURE, status.to_string()), 409),
        (json!({}).annotated(FAILURE, "nope"), 403),
    ] {
        let create = blocked(
            proxy,
            Request::post(ns.config_maps(), &config_map("x")),
            &path,
        )
        .await;
        proxy.patch(&path, failure).await;
        let reply = create.await.unwrap();
        assert_eq!(
            (reply.status.as_u16(), &decode(&reply)["message"]),
            (code, &json!("nope"))
        );
        expect(cluster, &path, 404).await;

        informed.expect("ADDED", "x").await;
        let failed = informed.expect("MODIFIED", "x").await;
        assert_eq!(failed["metadata"]["initializers"]["result"], decode(&reply));
        informed.expect("DELETED", "x").await;
    }
    cluster
        .create(ns.config_maps(), config_map("visible"))
        .await;
    naive.expect("ADDED", "visible").await;
}

#[tokio::test]
async fn a_creator_learns_that_its_object_was_deleted() {
    let (_, proxy, ns) = setup().await;
    for (name, finalizers) in [("plain", json!([])), ("held", json!(["example.com/hold"]))] {
        let path = ns.path(&format!("configmaps/{name}"));
        let object = config_map(name).with("metadata.finalizers", finalizers);
        let create = blocked(proxy, Request::post(ns.config_maps(), &object), &path).await;
        proxy.delete(&path).await;
        let reply = create.await.unwrap();
        assert_eq!(reply.status, 500);
        let message = "Internal error occurred: object deleted while waiting for creation";
        assert_eq!(decode(&reply)["message"], message);
    }
    assert_eq!(proxy.names(aware(ns.config_maps())).await, ["held"]);
}

#[tokio::test]
async fn a_proxy_that_may_not_watch_says_so_and_does_not_block() {
    let (cluster, _, ns) = setup().await;
    let own = cluster.user();
    let proxy = cluster
        .proxy_with(ProxyOptions {
            config: Some(rules().to_string()),
            kubeconfig: Some(cluster.kubeconfig(&own.credential)),
            ..ProxyOptions::default()
        })
        .await;
    let reply = proxy
        .send(Request::post(ns.config_maps(), &config_map("x")))
        .await;
    assert_eq!(reply.status, 202, "{reply:?}");
    assert!(
        reply.header("warning").contains("cannot watch"),
        "{reply:?}"
    );
}
