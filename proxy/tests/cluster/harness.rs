//! The support code does what other tests take for granted.

use std::time::{Duration, Instant};

use tokio::time::timeout;

use crate::support::*;

#[tokio::test]
async fn the_shared_apiserver_takes_pods_even_in_a_missing_namespace() {
    let missing = Namespace::named(&unique("missing"));
    cluster().await.create(missing.pods(), pod("a")).await;
}

#[tokio::test]
async fn a_user_has_the_granted_rights_and_no_others() {
    let cluster = cluster().await;
    let (ns, crd) = (cluster.namespace().await, cluster.crd().await);
    let user = cluster
        .user_with(Some(&ns), &[rule("list", &crd.resource)])
        .await;
    cluster.create(crd.within(&ns), crd.object("a")).await;

    let api = cluster.called_by(&user.credential);
    assert_eq!(api.names(crd.within(&ns)).await, ["a"]);
    assert_eq!(api.send(crd.everywhere()).await.status, 403);
    let kubectl = cluster.kubectl_with(cluster.kubeconfig(&user.credential));
    assert!(kubectl.run("get pods").await.failed().contains(&user.name));
}

#[tokio::test]
async fn replies_and_events_read_alike_in_every_encoding() {
    let cluster = cluster().await;
    let ns = cluster.namespace().await;
    cluster
        .create(ns.pods(), pod("a").labelled("app", "web"))
        .await;
    for encoding in [JSON, PROTOBUF, TABLE] {
        let request = Request::get(ns.pods()).at("0").accept(encoding);
        let listed = cluster.lists(&request, Either, &["a"]).await;
        assert_eq!(items(&listed)[0].label("app"), Some("web"));
        let added = cluster.watch(request).await.expect("ADDED", "a").await;
        assert_eq!(added.label("app"), Some("web"));
    }
}

#[tokio::test]
#[should_panic(expected = "the bodies differ")]
async fn the_differential_check_notices_a_different_body() {
    let cluster = cluster().await;
    let unprivileged = || cluster.called_by(&cluster.user().credential);
    let pair = Pair {
        direct: unprivileged(),
        proxied: unprivileged(),
    };
    pair.agree(Request::get("/api/v1/pods").accept(PROTOBUF), Either)
        .await;
}

#[tokio::test]
async fn the_relay_delays_holds_loses_and_cuts_traffic() {
    let cluster = cluster().await;
    let relay = Relay::to(cluster.plane.apiserver().endpoint()).await;
    let connect = || Api::new(relay.endpoint(), &cluster.plane.admin());
    let moment = Duration::from_millis(200);
    let api = connect();

    relay.delay(moment);
    let started = Instant::now();
    api.json("/version").await;
    assert!(started.elapsed() >= moment);

    relay.hold();
    let mut held = Box::pin(api.json("/version"));
    assert!(timeout(moment * 3, &mut held).await.is_err());
    relay.heal();
    held.await;

    relay.black_hole();
    assert!(timeout(moment, api.json("/version")).await.is_err());
    let mut events = connect()
        .watch(Request::get(cluster.namespace().await.pods()).at("0"))
        .await;

    relay.down();
    assert!(events.watch.next().await.is_err());
    assert!(connect().client.send("/version").await.is_err());
    relay.heal();
    connect().json("/version").await;
}

#[tokio::test]
async fn servers_can_be_frozen_restarted_and_doubled_without_losing_data() {
    let cluster = Cluster::private_with(Options {
        etcd_tls: true,
        ..Options::default()
    })
    .await;
    let (plane, ns) = (&cluster.plane, cluster.namespace().await);

    plane.apiserver().freeze().unwrap();
    assert!(
        timeout(Duration::from_millis(200), cluster.send(ns.itself()))
            .await
            .is_err()
    );
    plane.apiserver().thaw().unwrap();
    cluster.json(ns.itself()).await;

    plane.apiserver().kill();
    plane.etcd().terminate().unwrap();
    in_time("etcd to stop", plane.etcd().exited())
        .await
        .unwrap();
    plane.etcd().restart().await.unwrap();
    let second = plane.start_apiserver(&[]).await.unwrap();
    Api::new(second.endpoint(), &plane.admin())
        .json(ns.itself())
        .await;
}
