//! What fresh reads of a quiet resource cost the apiserver, with no etcd to ask.

use futures::future::join_all;

use crate::support::*;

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
async fn a_resource_that_is_read_once_opens_no_store() {
    let widgets = Widgets::create(1, 10).await;
    let (tap, proxy) = widgets
        .cold_proxy(json!({"cache": {"maxStaleness": "5s"}}))
        .await;
    let all = Request::get(widgets.crd.everywhere());
    assert_eq!(proxy.names(&all).await, ["w0"]);
    assert_eq!(proxy.counted("reviews_total", &[]).await, 0);
    let status = proxy.admin_port().send("/status").await;
    let stores = status.json().unwrap()["stores"].to_string();
    assert!(!stores.contains("widgets"), "{stores}");
    assert_eq!(tap.requests("GET").len(), 1);

    let second = proxy.send(&all).await;
    assert!(
        second.header("cache-status").starts_with("kubeveil; hit"),
        "{second:?}"
    );
}

#[tokio::test]
async fn a_large_store_is_proven_whether_it_is_quiet_or_busy() {
    let widgets = Widgets::create(501, 10).await;
    let (_tap, proxy) = widgets.warm_proxy(json!({})).await;
    // Forwarding a derived selector would list everything, so it always gets a proof.
    let w0 = Request::get(widgets.crd.everywhere()).labels("field.kubeveil.io/metadata.name=w0");
    let sees_a_write = async || {
        let round = unique("round");
        widgets.patch("w0", json!({}).labelled("k", &*round)).await;
        widgets.write_elsewhere().await;
        let reply = proxy.send(&w0).await;
        Hit.check(reply.header("cache-status")).unwrap();
        assert_eq!(items(&reply)[0].label("k"), Some(&*round));
    };
    sees_a_write().await;

    let changes = async {
        loop {
            widgets
                .patch("w1", json!({}).labelled("k", unique("k")))
                .await;
        }
    };
    let probed = eventually("a proof by a probe", async || {
        let probes = async || {
            proxy
                .counted("proof_wait_seconds_count", &["proof=probe"])
                .await
        };
        let before = probes().await;
        sees_a_write().await;
        same(probes().await, before + 1)
    });
    tokio::select! {
        () = changes => {}
        () = probed => {}
    }
}
