//! Watches that resume on a proxy which has just started, from before its stores' history.

use futures::future::join_all;

use crate::support::*;

const WATCHES: usize = 200;
const PAST_LIST: &str = "resourceVersionMatch=Exact";

/// Relabels `w0` so often, and returns the version before each change.
async fn change_often(widgets: &Widgets, count: usize) -> Vec<String> {
    let mut versions = Vec::new();
    for step in 0..count {
        versions.push(widgets.write_elsewhere().await);
        let patch = json!({})
            .labelled("parity", (step % 2).to_string())
            .with("spec.parity", step % 2);
        widgets.patch("w0", patch).await;
    }
    versions
}

/// `w0` enters the selector at each even step from `first` on, and leaves it at each odd one.
async fn expect_steps(events: &mut Events, first: usize, end: usize) {
    for step in first..end {
        events.expect(["ADDED", "DELETED"][step % 2], "w0").await;
    }
}

#[tokio::test]
async fn many_share_their_catching_up_and_then_move_onto_the_store() {
    const STEPS: usize = 10;
    for selector in ["parity=0", "field.kubeveil.io/spec.parity=0"] {
        let widgets = Widgets::create(2, 10).await;
        let versions = change_often(&widgets, STEPS).await;
        widgets.write_elsewhere().await;
        let (tap, proxy) = widgets.cold_proxy(json!({})).await;
        let resume = async |watch: usize| {
            let request = widgets.list().labels(selector).at(&versions[watch % STEPS]);
            let mut events = proxy.watch(request).await;
            expect_steps(&mut events, watch % STEPS, STEPS).await;
            events
        };
        let mut open = join_all((0..WATCHES).map(resume)).await;
        eventually("few upstream watches", async || {
            same(tap.open_watches() <= 5, true)
        })
        .await;
        assert!(tap.requests(PAST_LIST).len() <= 3, "{selector}");
        assert!(tap.requests("watch=").len() <= WATCHES / 4, "{selector}");

        change_often(&widgets, 2).await;
        join_all(open.iter_mut().map(|it| expect_steps(it, 0, 2))).await;
        eventually("the feed alone", async || same(tap.open_watches(), 1)).await;
        change_often(&widgets, 2).await;
        join_all(open.iter_mut().map(|it| expect_steps(it, 0, 2))).await;
    }
}

#[tokio::test]
async fn a_lone_one_is_forwarded_until_the_store_can_take_it_over() {
    for accept in [JSON, TABLE] {
        let widgets = Widgets::create(1, 10).await;
        let versions = change_often(&widgets, 2).await;
        let (tap, proxy) = widgets.cold_proxy(json!({})).await;
        let request = widgets
            .list()
            .labels("parity=0")
            .accept(accept)
            .at(&versions[0]);
        let mut proxied = proxy.watch(&request).await.served(Forwarded);
        let mut direct = widgets.cluster.watch(&request).await;
        proxy.warm(widgets.list().accept(accept).at("0")).await;
        change_often(&widgets, 2).await;
        eventually("the feed alone", async || same(tap.open_watches(), 1)).await;
        change_often(&widgets, 2).await;
        for _ in 0..6 {
            let [proxied, direct] = [proxied.next().await, direct.next().await].map(|event| {
                let Event { kind, object } = event.unwrap();
                (
                    kind,
                    object.version().to_owned(),
                    object["columnDefinitions"].clone(),
                )
            });
            assert_eq!(proxied, direct);
        }
        assert_eq!(tap.requests(PAST_LIST), []);
    }
}

#[tokio::test]
async fn if_the_apiserver_has_restarted_too_only_those_that_missed_a_change_get_410() {
    let widgets = Widgets::create(2, 10).await;
    let before = widgets.write_elsewhere().await;
    let changed = widgets
        .patch("w1", json!({}).labelled("missed", "yes"))
        .await;
    let (tap, proxy) = widgets.warm_proxy(json!({})).await;
    tap.forget_before(changed.version());
    let resume = |number| {
        proxy.watch(
            widgets
                .list()
                .labels(format!("field.kubeveil.io/metadata.name=w{number}"))
                .at(&before),
        )
    };
    let mut open = Vec::new();
    // The second pair is sure to come after the apiserver has refused the catching up.
    for _ in 0..2 {
        let (unaffected, mut affected) = tokio::join!(resume(0), resume(1));
        assert_eq!(affected.next_change().await.object["code"], 410);
        open.push(unaffected);
    }
    widgets
        .patch("w0", json!({}).labelled("later", "yes"))
        .await;
    join_all(open.iter_mut().map(|it| it.expect("MODIFIED", "w0"))).await;
}

#[tokio::test]
async fn one_that_is_too_old_costs_the_others_no_410() {
    let widgets = Widgets::create(1, 10).await;
    let versions = change_often(&widgets, 3).await;
    let (tap, proxy) = widgets.warm_proxy(json!({})).await;
    tap.forget_before(&versions[1]);
    let from = |step: usize| {
        widgets
            .list()
            .labels("field.kubeveil.io/spec.parity=0")
            .at(&versions[step])
    };
    // The second pair is sure to come after the apiserver has refused the catching up.
    for _ in 0..2 {
        let (mut old, mut recent) = tokio::join!(proxy.watch(from(0)), proxy.watch(from(2)));
        assert_eq!(old.next_change().await.object["code"], 410);
        // It may be ended cleanly once, and then resumes.
        let event = match recent.next().await {
            Some(event) => event,
            None => proxy.watch(from(2)).await.next_change().await,
        };
        assert_eq!((&*event.kind, event.object.name()), ("ADDED", "w0"));
    }
}

#[tokio::test]
async fn a_watcher_that_is_ahead_of_a_silent_feed_does_not_outlast_a_new_fill() {
    let widgets = Widgets::create(1, 10).await;
    let cluster = widgets.cluster;
    let tap = Tap::on("widgets", cluster.plane.apiserver().endpoint()).await;
    let proxy = cluster
        .proxy_via(tap.endpoint(), ProxyOptions::default())
        .await;
    proxy.warm(widgets.list().at("0")).await;
    eventually("the feed", async || same(tap.open_watches(), 1)).await;
    widgets.patch("w0", json!({}).labelled("heard", "")).await;
    proxy
        .lists(widgets.list().labels("heard").at("0"), Hit, &["w0"])
        .await;

    tap.delay(std::time::Duration::from_secs(3600));
    let seen = cluster
        .create(widgets.path(), widgets.crd.object("brief"))
        .await;
    let mut events = proxy
        .watch(widgets.list().at(seen.version()))
        .await
        .served(Hit);
    cluster.delete(widgets.path() + "/brief").await;
    tap.forget_before(&widgets.write_elsewhere().await);
    // A comparison finds the feed behind, and the proxy gives up its connection.
    widgets.patch("w0", json!({}).labelled("missed", "")).await;
    proxy
        .send(widgets.list().labels("field.kubeveil.io/metadata.name=w0"))
        .await;
    // It is ended cleanly, so that the apiserver decides. Others would get 410 for that change.
    assert_eq!(events.rest().await, []);
}

#[tokio::test]
async fn a_store_that_does_not_fit_is_filled_again_when_there_is_room() {
    let widgets = Widgets::create(8, 1 << 20).await;
    let (tap, proxy) = widgets
        .cold_proxy(json!({"cache": {"maxMemory": "6Mi"}}))
        .await;
    let read = widgets.list().labels("n=0").at("0");
    eventually("max-memory", async || {
        same(
            proxy.send(&read).await.header("cache-status"),
            "kubeveil; fwd=bypass; detail=max-memory",
        )
    })
    .await;
    assert_eq!(tap.requests("v1/widgets?limit=").len(), 1);
    std::fs::write(
        proxy.server.config_file().unwrap(),
        "cache: {maxMemory: 1Gi}",
    )
    .unwrap();
    proxy.warm(&read).await;
}
