//! An apiserver with other gates gives the same stored object other defaults.

use crate::support::*;

#[tokio::test]
async fn a_store_does_not_outlive_the_gates_that_it_was_filled_under() {
    let gate = |is_on: bool| format!("--feature-gates=MaxUnavailableStatefulSet={is_on}");
    let cluster = Cluster::private(&[&gate(false)]).await;
    let sets = cluster.namespace().await.path_in("apps/v1", "statefulsets");
    cluster
        .create(&sets, deployment("a", 1).with("kind", "StatefulSet"))
        .await;
    // This one remembers the store's position, and so sends no 410.
    let early = cluster.plane.start_apiserver(&[gate(true)]).await.unwrap();
    let mut proxies = Vec::new();
    for _ in 0..2 {
        let relay = Relay::to(cluster.plane.apiserver().endpoint()).await;
        let options = ProxyOptions {
            etcd: cfg!(feature = "etcd"),
            ..ProxyOptions::default()
        };
        let proxy = cluster.proxy_via(relay.endpoint(), options).await;
        assert!(
            !proxy
                .warm(Request::get(&sets).at("0"))
                .await
                .text()
                .contains("maxUnavailable")
        );
        proxies.push((relay, proxy));
    }
    cluster.namespace().await;
    let late = cluster.plane.start_apiserver(&[gate(true)]).await.unwrap();

    for ((relay, proxy), server) in proxies.iter().zip([&early, &late]) {
        relay.redirect(server.endpoint());
        relay.cut();
        eventually("the new default from the cache", async || {
            let reply = proxy.send(Request::get(&sets).at("0")).await;
            Hit.check(reply.header("cache-status"))?;
            same(reply.text().contains("maxUnavailable"), true)
        })
        .await;
    }
}
