//! Fresh reads while the feed lags and breaks, under each proof.

use std::time::Duration;

use crate::support::*;

async fn tapped(etcd: bool) -> (&'static Cluster, Tap, Veil<'static>) {
    let cluster = cluster().await;
    let tap = Tap::on("configmaps", cluster.plane.apiserver().endpoint()).await;
    let options = ProxyOptions {
        etcd,
        ..ProxyOptions::default()
    };
    let proxy = cluster.proxy_via(tap.endpoint(), options).await;
    (cluster, tap, proxy)
}

/// Waits for hits at each delay, since a forwarded read would pass the check with no proof at all.
async fn run_with_a_slow_and_broken_feed(cluster: &Cluster, tap: &Tap, proxy: &Api) -> Traffic {
    let traffic = Traffic::start(cluster, proxy).await;
    for delay in [0, 15, 100] {
        tap.delay(Duration::from_millis(delay));
        traffic.until("hits", 120, |it| it.list_hits).await;
        tap.cut();
        traffic.flows().await;
    }
    traffic
}

#[tokio::test]
async fn reads_proven_from_the_api_are_linearizable() {
    let (cluster, tap, proxy) = tapped(false).await;
    let traffic = run_with_a_slow_and_broken_feed(cluster, &tap, &proxy).await;
    traffic.finish().await;
    assert!(
        proxy
            .counted("proof_wait_seconds_count", &["proof=probe"])
            .await
            > 0
    );
}

#[cfg(feature = "etcd")]
#[tokio::test]
async fn reads_proven_from_etcd_are_linearizable() {
    let (cluster, tap, proxy) = tapped(true).await;
    let traffic = run_with_a_slow_and_broken_feed(cluster, &tap, &proxy).await;
    traffic
        .until("gets from the cache", 10, |it| it.get_hits)
        .await;
    let tally = traffic.finish().await;
    let by_etcd = proxy
        .counted("proof_wait_seconds_count", &["proof=etcd"])
        .await;
    assert!(
        by_etcd as usize * 2 >= tally.list_hits,
        "{by_etcd}: {tally:?}"
    );
}

#[tokio::test]
async fn the_same_check_fails_for_reads_that_need_no_proof() {
    let (cluster, tap, proxy) = tapped(false).await;
    let traffic = Traffic::start_with(cluster, &proxy, "0").await;
    tap.delay(Duration::from_millis(100));
    eventually("a stale list", async || {
        let violations = traffic.tally().violations;
        let is_stale = |it: &String| it.starts_with("stale: a list [kubeveil; hit]");
        same(violations.iter().any(is_stale), true)
    })
    .await;
}
