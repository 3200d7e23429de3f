//! The feed is cut, refused, expired or silent.

use std::time::{Duration, Instant};

use futures::future::join_all;

use crate::support::*;

/// What only the JSON and protobuf feeds of ConfigMaps send.
const FEED: &str = "GET /api/v1/configmaps?watch=1&allowWatchBookmarks=1&resourceVersion=";

async fn tapped() -> (&'static Cluster, Tap, Veil<'static>) {
    let cluster = cluster().await;
    let tap = Tap::on("configmaps", cluster.plane.apiserver().endpoint()).await;
    let proxy = cluster
        .proxy_via(tap.endpoint(), ProxyOptions::default())
        .await;
    (cluster, tap, proxy)
}

#[tokio::test]
async fn a_cut_or_silent_connection_ends_no_watch() {
    let cluster = cluster().await;
    let relay = Relay::to(cluster.plane.apiserver().endpoint()).await;
    let proxy = cluster
        .proxy_via(relay.endpoint(), ProxyOptions::default())
        .await;
    let traffic = Traffic::start(cluster, &proxy).await;
    traffic.flows().await;
    for _ in 0..3 {
        // Writes arrive but their replies are under way, so sending one again would double it.
        relay.delay(Duration::from_millis(150));
        traffic.until("events", 10, |it| it.events).await;
        relay.cut();
        relay.heal();
        traffic.flows().await;
    }
    relay.black_hole();
    let tally = traffic.finish().await;
    assert_eq!((tally.resumes, tally.relists), (0, 0));
    assert_eq!(proxy.counted("store_losses_total", &[]).await, 0);
}

#[tokio::test]
async fn a_refused_feed_backs_off_and_ends_no_watch() {
    let (cluster, tap, proxy) = tapped().await;
    let traffic = Traffic::start(cluster, &proxy).await;
    traffic.flows().await;
    // Of two feeds, one has made half of the attempts. Its pauses are at least 50 ms, doubling,
    // and come on top of the 1 s that a 429 asks for.
    for (status, attempts, at_least) in [(403, 10, 750), (429, 5, 2000)] {
        let before = tap.requests(FEED).len();
        tap.refuse(Some(status));
        tap.cut();
        let took = eventually("retries", async || {
            let times = tap.requests(FEED);
            let last = times.get(before + attempts - 1).ok_or(times.len());
            last.map(|last| *last - times[before])
        })
        .await;
        assert!(
            took >= Duration::from_millis(at_least),
            "{status}: {took:?}"
        );
        let fresh = proxy.send("/api/v1/namespaces/default/configmaps").await;
        assert_eq!(
            fresh.header("cache-status"),
            "kubeveil; fwd=bypass; detail=feed-down"
        );
        tap.refuse(None);
        traffic.flows().await;
    }
    let tally = traffic.finish().await;
    assert_eq!((tally.resumes, tally.relists), (0, 0));
}

#[tokio::test]
async fn after_a_410_watchers_list_again_but_not_all_at_once() {
    let (cluster, tap, proxy) = tapped().await;
    let traffic = Traffic::start(cluster, &proxy).await;
    traffic.flows().await;
    let ns = cluster.namespace().await;
    let quiet = Request::get(ns.config_maps()).at("0");
    let mut unaffected = proxy.watch_from(quiet.clone().labels("later"), Hit).await;
    let mut idle = join_all((0..600).map(|_| proxy.watch_from(&quiet, Hit))).await;

    tap.refuse(Some(503));
    tap.cut();
    eventually("the cut", async || same(tap.open_watches(), 0)).await;
    let missed = cluster.create(ns.config_maps(), config_map("missed")).await;
    tap.forget_before(missed.version());
    tap.refuse(None);

    let told = join_all(idle.iter_mut().map(async |events| {
        assert_eq!(events.next_change().await.object["code"], 410);
        Instant::now()
    }));
    let told = told.await;
    let spread = *told.iter().max().unwrap() - *told.iter().min().unwrap();
    assert!(spread > Duration::from_millis(500), "{spread:?}");
    // The new store is ready before they are told, so they do not fall on the apiserver.
    let relisted = proxy.send(&quiet).await;
    Hit.check(relisted.header("cache-status")).unwrap();
    assert_eq!(names(&relisted), ["missed"]);
    cluster
        .create(ns.config_maps(), config_map("later").labelled("later", ""))
        .await;
    unaffected.expect("ADDED", "later").await;
    assert!(traffic.finish().await.relists >= 2);
    assert_eq!(
        proxy
            .counted("store_losses_total", &["reason=expired"])
            .await,
        2
    );
}

#[tokio::test]
async fn a_gateway_that_ends_the_feed_of_a_custom_resource_costs_no_list() {
    let widgets = Widgets::create(1, 10).await;
    let (tap, proxy) = widgets.warm_proxy(json!({})).await;
    let mut events = proxy.watch_from(widgets.list().at("0"), Hit).await;
    events.expect("ADDED", "w0").await;
    let lists = tap.requests("limit=").len();
    for round in 1..=2 {
        // A watch that ends as it begins counts as broken.
        tokio::time::sleep(Duration::from_secs(1)).await;
        tap.end();
        let feeds = async || same(tap.requests(Tap::FEED).len(), round + 1);
        eventually("the next watch", feeds).await;
        let label = json!({}).labelled("round", round.to_string());
        widgets.patch("w0", label).await;
        events.expect("MODIFIED", "w0").await;
    }
    assert_eq!(tap.requests("limit=").len(), lists);
    assert_eq!(proxy.counted("store_losses_total", &[]).await, 0);
}
