//! Fresh reads while the feed lags and breaks, under each proof.

use std::time::Duration;

use crate::support::*;

const MAX_STALENESS: &str = "cache: {maxStaleness: 5s}";

async fn tapped(etcd: bool, config: &str) -> (&'static Cluster, Tap, Veil<'static>) {
    let cluster = cluster().await;
    let tap = Tap::on("configmaps", cluster.plane.apiserver().endpoint()).await;
    let options = ProxyOptions {
        etcd,
        config: Some(config.to_owned()),
        ..ProxyOptions::default()
    };
    let proxy = cluster.proxy_via(tap.endpoint(), options).await;
    (cluster, tap, proxy)
}

/// Waits for hits at each delay, since a forwarded read would pass the check with no proof at all.
async fn run_with_a_slow_and_broken_feed(tap: &Tap, traffic: Traffic) -> Traffic {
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
    let (cluster, tap, proxy) = tapped(false, "{}").await;
    let traffic = Traffic::start(cluster, &proxy).await;
    let traffic = run_with_a_slow_and_broken_feed(&tap, traffic).await;
    traffic.finish().await;
}

#[cfg(feature = "etcd")]
#[tokio::test]
async fn reads_proven_from_etcd_are_linearizable() {
    let (cluster, tap, proxy) = tapped(true, "{}").await;
    let traffic =
        run_with_a_slow_and_broken_feed(&tap, Traffic::start(cluster, &proxy).await).await;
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
async fn bounded_reads_see_all_that_the_proxy_has_acknowledged_or_shown() {
    let (cluster, tap, proxy) = tapped(false, MAX_STALENESS).await;
    let traffic = Traffic::writing_through(cluster, &proxy).await;
    let traffic = run_with_a_slow_and_broken_feed(&tap, traffic).await;
    tap.delay(Duration::from_millis(15));
    traffic.until("bounded reads", 100, |it| it.bounded).await;
    tap.refuse(Some(503));
    tap.cut();
    traffic
        .until("forwarded lists", 20, |it| it.lists - it.list_hits)
        .await;
    tap.refuse(None);
    traffic.until("bounded reads", 100, |it| it.bounded).await;
    traffic.finish().await;
}

#[tokio::test]
async fn the_same_check_fails_for_bounded_reads_of_writes_that_bypass_the_proxy() {
    let (cluster, tap, proxy) = tapped(false, MAX_STALENESS).await;
    let traffic = Traffic::start(cluster, &proxy).await;
    tap.delay(Duration::from_millis(100));
    eventually("a stale read", async || {
        let violations = traffic.tally().violations;
        let is_stale = |it: &String| it.starts_with("stale:") && it.contains(BOUNDED);
        same(violations.iter().any(is_stale), true)
    })
    .await;
}

#[tokio::test]
async fn the_same_check_fails_for_reads_that_need_no_proof() {
    let (cluster, tap, proxy) = tapped(false, "{}").await;
    let traffic = Traffic::start_with(cluster, cluster, &proxy, "0").await;
    tap.delay(Duration::from_millis(100));
    eventually("a stale list", async || {
        let violations = traffic.tally().violations;
        let is_stale = |it: &String| it.starts_with("stale: a list [kubeveil; hit]");
        same(violations.iter().any(is_stale), true)
    })
    .await;
}
