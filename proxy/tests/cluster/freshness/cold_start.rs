//! Reads that find their store empty. A tap holds the fill for as long as a test needs.

use futures::future::join_all;

use crate::support::*;

/// Only a fill's first page has it.
const FILL: &str = "v1/widgets?limit=200";
const FILLING: &str = "kubeveil; fwd=bypass; detail=filling";

#[tokio::test]
async fn a_crowd_waits_for_one_fill() {
    const READERS: usize = 60;
    let widgets = Widgets::create(3, 10).await;
    let everywhere = Request::get(widgets.crd.everywhere());
    let narrow = |reader: usize| {
        widgets
            .list()
            .labels(format!("n={},!x{reader}", reader % 3))
    };
    let crowds: [(Vec<_>, _); 3] = [
        (vec![everywhere; READERS], 3),
        ((0..READERS).map(narrow).collect(), 1),
        ((0..READERS).map(|it| narrow(it).at("0")).collect(), 1),
    ];
    for (crowd, objects) in crowds {
        let (tap, proxy) = widgets.cold_proxy(json!({})).await;
        tap.hold_lists(&["widgets?l"]);
        let admin = widgets.cluster.plane.admin();
        let mut connection = OrderedConnection::to(proxy.endpoint(), &admin).await;
        let reads: Vec<_> = crowd.iter().map(|it| connection.send(it)).collect();
        eventually("the fill", async || same(tap.requests(FILL).len(), 1)).await;
        connection.send(&Request::get("/version")).await;
        tap.hold_lists(&[]);
        let replies = join_all(reads).await;
        assert!(replies.iter().all(|it| names(it).len() == objects));
        let forwarded = replies
            .iter()
            .filter(|it| Hit.check(it.header("cache-status")).is_err());
        assert!(forwarded.count() * 20 <= READERS);
        assert_eq!(tap.requests(FILL).len(), 1);
        // Besides the fill: its description, its feed, one comparison or two, and the first read.
        assert!(
            tap.requests("GET").len() <= 7,
            "{}",
            tap.requests("GET").len()
        );
    }
}

#[tokio::test]
async fn a_lone_client_does_not_wait_and_a_crowd_waits_no_longer_than_it_asks() {
    let widgets = Widgets::create(1, 10).await;
    let (tap, proxy) = widgets.cold_proxy(json!({})).await;
    tap.hold_lists(&[FILL]);
    for _ in 0..10 {
        let reply = proxy.send(widgets.list()).await;
        assert_eq!(
            (reply.status.as_u16(), reply.header("cache-status")),
            (200, "kubeveil; fwd=bypass; detail=unproven")
        );
    }
    eventually("the fill", async || same(tap.requests(FILL).len(), 1)).await;

    let impatient = Request::get(widgets.crd.everywhere()).query("timeout", "2s");
    for reply in join_all((0..5).map(|_| proxy.send(&impatient))).await {
        assert_eq!(
            (reply.status.as_u16(), reply.header("cache-status")),
            (200, FILLING)
        );
    }
    tap.hold_lists(&[]);
    proxy.warm(widgets.list().at("0")).await;
}

#[tokio::test]
async fn a_caller_who_is_refused_starts_no_fill() {
    let widgets = Widgets::create(1, 10).await;
    let (tap, proxy) = widgets.cold_proxy(json!({})).await;
    let stranger = proxy.called_by(&widgets.cluster.user().credential);
    for read in [widgets.list(), Request::get(widgets.crd.everywhere())] {
        let replies = join_all((0..10).map(|_| stranger.send(&read))).await;
        assert!(replies.iter().all(|it| it.status == 403));
    }
    let stores = proxy.admin_port().json("/status").await["stores"].to_string();
    assert!(
        !stores.contains("widgets") && tap.requests(FILL).is_empty(),
        "{stores}"
    );
}
