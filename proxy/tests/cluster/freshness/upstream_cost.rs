//! What fresh reads of a quiet resource cost the apiserver, with no etcd to ask.

use std::time::Duration;

use futures::future::join_all;
use futures::{StreamExt, stream};

use crate::support::*;

const UNPROVEN: &str = "kubeveil; fwd=bypass; detail=unproven";

/// Requests for widgets, and reviews.
async fn upstream(tap: &Tap, proxy: &Veil<'_>) -> usize {
    tap.requests("GET").len() + proxy.counted("reviews_total", &[]).await as usize
}

async fn reader(widgets: &Widgets, proxy: &Veil<'_>) -> Pair {
    let rules = [rule("list get watch", &widgets.crd.resource)];
    let user = widgets.cluster.user_with(Some(&widgets.ns), &rules).await;
    proxy.called_by(&user.credential)
}

#[tokio::test]
async fn a_poller_costs_little_more_than_its_own_requests() {
    const POLLS: usize = 60;
    let widgets = Widgets::create(3, 10).await;
    let (tap, proxy) = widgets.warm_proxy(json!({})).await;
    let poller = reader(&widgets, &proxy).await;
    let before = upstream(&tap, &proxy).await;
    for _ in 0..POLLS {
        let written = widgets.write_elsewhere().await;
        let reply = poller.send(widgets.list()).await;
        assert_eq!(names(&reply), ["w0", "w1", "w2"]);
        assert!(decode(&reply).version().parse::<u64>().unwrap() >= written.parse().unwrap());
    }
    let requests = upstream(&tap, &proxy).await - before;
    assert!(
        requests * 100 <= POLLS * 115,
        "{requests} for {POLLS} polls"
    );
}

#[tokio::test]
async fn a_denied_caller_is_reviewed_once() {
    let widgets = Widgets::create(1, 10).await;
    let (_tap, proxy) = widgets.warm_proxy(json!({})).await;
    let user = widgets.cluster.user();
    let (caller, list) = (proxy.called_by(&user.credential), widgets.list().at("0"));
    let before = proxy.counted("reviews_total", &[]).await;
    for _ in 0..10 {
        assert_eq!(caller.send(&list).await.status, 403);
    }
    // The other is for its name, in the report of who is forwarded.
    assert!(proxy.counted("reviews_total", &[]).await - before <= 2);
    let rules = [rule("list", &widgets.crd.resource)];
    widgets
        .cluster
        .grant("User", &user.name, None, &rules)
        .await;
    assert_eq!(caller.send(&list).await.status, 200);
    caller.warm(&list).await;
}

#[tokio::test]
async fn a_crowd_shares_its_proofs_whether_or_not_it_asks_for_the_same() {
    const READERS: usize = 100;
    let widgets = Widgets::create(3, 10).await;
    let (tap, proxy) = widgets.warm_proxy(json!({})).await;
    let admin = widgets.cluster.plane.admin();
    let mut connection = OrderedConnection::to(proxy.endpoint(), &admin).await;
    for differs in [false, true] {
        let written: u64 = widgets.write_elsewhere().await.parse().unwrap();
        let before = tap.requests("GET").len();
        tap.hold_lists(&["widgets"]);
        let selector = |reader| format!("n=0,!x{}", if differs { reader } else { 0 });
        let reads: Vec<_> = (0..READERS)
            .map(|it| connection.send(&widgets.list().labels(selector(it))))
            .collect();
        // The proxy starts a connection's requests in order, so all have arrived once this has.
        connection.send(&widgets.list().at("0")).await;
        tap.hold_lists(&[]);
        for reply in join_all(reads).await {
            assert_eq!(names(&reply), ["w0"]);
            assert!(decode(&reply).version().parse::<u64>().unwrap() >= written);
        }
        let requests = tap.requests("GET").len() - before;
        assert!(requests <= READERS / 4, "{requests} upstream requests");
    }
}

#[tokio::test]
async fn a_large_list_costs_one_list_of_metadata_which_also_authorizes_it() {
    let widgets = Widgets::create(20, 20_000).await;
    let (tap, proxy) = widgets.warm_proxy(json!({})).await;
    let caller = reader(&widgets, &proxy).await;
    let (before, reviews) = (
        tap.requests("GET").len(),
        proxy.counted("reviews_total", &[]).await,
    );
    widgets.write_elsewhere().await;
    let reply = caller.send(widgets.list()).await;
    Hit.check(reply.header("cache-status")).unwrap();
    assert_eq!(
        items(&reply),
        items(&widgets.cluster.send(widgets.list()).await)
    );
    assert_eq!(tap.requests("GET").len() - before, 1);
    assert_eq!(proxy.counted("reviews_total", &[]).await, reviews);

    // Its token is known, so its list is measured too. It is refused all the same.
    let stranger = proxy.called_by(&widgets.cluster.user().credential);
    stranger.json("/version").await;
    assert_eq!(stranger.agree(widgets.list(), Forwarded).await.status, 403);
}

/// Such a watch would get no bookmark, and every later read would then list all the metadata.
#[tokio::test]
async fn no_bookmark_is_asked_for_when_the_store_has_the_latest_version() {
    // Other tests' writes would keep the cluster's version ahead of the store's.
    let cluster = Cluster::private(&[]).await;
    let maps = cluster.namespace().await.config_maps();
    let create = |name: String| {
        let map = config_map(&name).with("data.text", "x".repeat(1500));
        cluster.create(maps.clone(), map)
    };
    // So many that a bookmark is chosen over a comparison.
    let many = stream::iter(0..3100).map(|number| create(format!("m{number}")));
    many.buffered(8).count().await;
    let tap = Tap::on("configmaps", cluster.plane.apiserver().endpoint()).await;
    let proxy = (cluster.proxy_via(tap.endpoint(), ProxyOptions::default())).await;
    let list = Request::get(maps.clone()).labels("field.kubeveil.io/metadata.name=m0");
    proxy.warm(list.clone().at("0")).await;
    eventually("the feed", async || same(tap.requests(Tap::FEED).len(), 1)).await;
    let read = async || {
        let before = tap.requests(Tap::FEED).len();
        let reply = proxy.send(&list).await;
        assert_eq!(names(&reply), ["m0"]);
        (decode(&reply), tap.requests(Tap::FEED).len() - before)
    };

    let watches = eventually("a read with no other write before it", async || {
        let written = create(unique("map")).await;
        let by_name = format!("metadata.name={}", written.name());
        let stored = Request::get(maps.clone()).fields(by_name).at("0");
        proxy.lists(stored, Hit, &[written.name()]).await;
        let (list, watches) = read().await;
        same(list.version(), written.version()).map(|()| watches)
    });
    assert_eq!(watches.await, 0);

    eventually("a bookmark after a write elsewhere", async || {
        cluster.namespace().await;
        same(read().await.1 > 0, true)
    })
    .await;
}

#[tokio::test]
async fn a_proof_for_one_scope_serves_its_later_pages_and_no_other_scope() {
    let widgets = Widgets::create(501, 3000).await;
    let (tap, proxy) = widgets.warm_proxy(json!({})).await;
    tap.delay(Duration::from_secs(3600));
    let elsewhere = widgets.crd.within(&widgets.cluster.namespace().await);
    widgets
        .cluster
        .create(&elsewhere, widgets.crd.object("unseen"))
        .await;

    let paged = widgets.list().query("limit", "500");
    let first = proxy.send(&paged).await;
    let list = decode(&first);
    let second = proxy
        .send(paged.query("continue", list["metadata"]["continue"].as_str().unwrap()))
        .await;
    for (page, count) in [(first, 500), (second, 1)] {
        Hit.check(page.header("cache-status")).unwrap();
        assert_eq!(names(&page).len(), count);
    }
    let exact = Request::get(elsewhere)
        .at(list.version())
        .query("resourceVersionMatch", "Exact");
    let reply = proxy.send(exact).await;
    assert_eq!(
        (names(&reply), reply.header("cache-status")),
        (vec!["unseen".to_owned()], UNPROVEN)
    );
}
