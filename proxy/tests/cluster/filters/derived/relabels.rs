//! Watches on labels that come from the namespace, which change without an event.

use crate::filters::{on_both_paths, proxy_for};
use crate::support::*;

on_both_paths!(
    a_relabel_ends_the_watches_that_it_affects_even_resumed_ones,
    a_watch_follows_an_on_demand_label_in_and_out,
    a_resumed_metadata_watch_gets_only_metadata,
);

pub(super) async fn expect_gone(mut events: Events) {
    let event = events.next_change().await;
    assert_eq!(
        (&*event.kind, &event.object["code"]),
        ("ERROR", &json!(410)),
        "{event:?}"
    );
    assert_eq!(events.rest().await, []);
}

async fn a_relabel_ends_the_watches_that_it_affects_even_resumed_ones(source: Source) {
    let cluster = cluster().await;
    let crd = cluster.crd().await;
    let team = unique("team");
    let inside = cluster
        .namespace_from(named(&unique("in")).labelled("team", &*team))
        .await;
    let outside = cluster.namespace().await;
    cluster.create(crd.within(&inside), crd.object("a")).await;
    cluster.create(crd.within(&outside), crd.object("b")).await;
    let rules = json!({"derivedLabels": [{"resources": [crd.resource], "key": "team", "namespaceLabel": "team"}]});
    let proxy = proxy_for(source, &crd.resource, rules.clone()).await;
    let list = Request::get(crd.everywhere()).labels(format!("team={team}"));
    // The first list may predate the proxy's history of namespaces, and its watch then gets 410.
    proxy.lists(&list, source, &["a"]).await;
    let before = decode(&proxy.lists(&list, source, &["a"]).await);
    let mut events = proxy
        .watch(list.clone().at(before.version()))
        .await
        .served(source);

    // Neither another key, nor a namespace that stays outside the selector, is a reason to end it.
    cluster
        .patch(inside.itself(), json!({}).labelled("other", "x"))
        .await;
    cluster
        .patch(outside.itself(), json!({}).labelled("team", "elsewhere"))
        .await;
    cluster
        .create(crd.within(&outside), crd.object("unseen"))
        .await;
    cluster.create(crd.within(&inside), crd.object("c")).await;
    let last = events.expect("ADDED", "c").await;
    assert_eq!(last.label("team"), Some(&*team));

    cluster
        .patch(outside.itself(), json!({}).labelled("team", &*team))
        .await;
    assert_eq!(
        proxy.names(&list).await,
        ["a", "c", "b", "unseen"],
        "a fresh list shows it at once"
    );
    expect_gone(events).await;
    let other_replica = proxy_for(source, &crd.resource, rules).await;
    for replica in [&proxy, &other_replica] {
        expect_gone(replica.watch(list.clone().at(last.version())).await).await;
    }

    // How client-go lists again once it has had pages. The old state would make it loop.
    let paged = list.clone().query("limit", "500");
    assert_eq!(
        proxy.send(paged.clone().at(last.version())).await.status,
        410
    );
    let any_age = list.clone().at("0").query("limit", "1");
    proxy
        .lists(any_age, Either, &["a", "c", "b", "unseen"])
        .await;

    // No object has changed since, and yet a list gives a version from which its watch is accepted.
    let relisted = proxy
        .lists(list.clone().at("0"), Either, &["a", "c", "b", "unseen"])
        .await;
    let mut events = proxy.watch(list.at(decode(&relisted).version())).await;
    cluster.delete(format!("{}/b", crd.within(&outside))).await;
    events.expect("DELETED", "b").await;
}

async fn a_watch_follows_an_on_demand_label_in_and_out(source: Source) {
    let cluster = cluster().await;
    let ns = cluster.namespace().await;
    cluster.create(ns.pods(), pod("a")).await;
    let proxy = proxy_for(source, "pods", json!({})).await;
    let key = "field.kubeveil.io/status.phase";
    let list = Request::get(ns.pods()).labels(format!("{key} in (Pending,Failed)"));
    let metadata = "application/json;as=PartialObjectMetadata;v=v1;g=meta.k8s.io";
    proxy
        .lists(list.clone().accept(PROTOBUF), source, &["a"])
        .await;
    let listed = decode(&proxy.lists(&list, source, &["a"]).await);
    let mut watches = Vec::new();
    for accept in [JSON, PROTOBUF, metadata, TABLE] {
        watches.push((
            accept,
            proxy
                .watch(list.clone().at(listed.version()).accept(accept))
                .await,
        ));
    }
    let set_phase = |phase: &str| {
        cluster.patch(
            ns.path("pods/a/status"),
            json!({"status": {"phase": phase}}),
        )
    };
    let left = set_phase("Running").await;
    cluster
        .patch(ns.path("pods/a"), json!({}).labelled("unseen", "x"))
        .await;
    set_phase("Failed").await;
    for (accept, mut events) in watches {
        let departed = events.expect("DELETED", "a").await;
        assert_eq!(departed.version(), left.version(), "{accept}");
        if accept != TABLE {
            assert_eq!(
                departed.label(key),
                Some("Pending"),
                "{accept}: as it last matched"
            );
            assert!(departed["kind"].is_string(), "{accept}");
        }
        assert_eq!(
            events.expect("ADDED", "a").await.label(key),
            Some("Failed"),
            "{accept}"
        );
    }
}

async fn a_resumed_metadata_watch_gets_only_metadata(source: Source) {
    let cluster = cluster().await;
    let (crd, ns) = (cluster.crd().await, cluster.namespace().await);
    let proxy = proxy_for(source, &crd.resource, json!({})).await;
    let created = crd
        .object("a")
        .annotated("k", "v")
        .with("spec.secret", "hidden");
    cluster.create(crd.within(&ns), created).await;
    let list = Request::get(crd.within(&ns)).labels("field.kubeveil.io/metadata.annotations.k=v");
    let version = decode(&proxy.lists(&list, source, &["a"]).await)
        .version()
        .to_owned();
    cluster
        .patch(
            format!("{}/a", crd.within(&ns)),
            json!({}).annotated("k", "w"),
        )
        .await;
    for encoding in [JSON, PROTOBUF] {
        let accept = format!("{encoding};as=PartialObjectMetadata;v=v1;g=meta.k8s.io");
        let mut events = proxy.watch(list.clone().at(&version).accept(&accept)).await;
        let departed = events.expect("DELETED", "a").await;
        assert_eq!(departed["kind"], "PartialObjectMetadata");
        assert!(!departed.to_string().contains("hidden"), "{departed}");
    }
}

/// Widgets that get the label `team` from their namespace.
fn team_rule(widgets: &Widgets) -> Value {
    json!({"derivedLabels": [{"resources": [widgets.crd.resource], "key": "team", "namespaceLabel": "team"}]})
}

#[tokio::test]
async fn a_relabel_spares_the_watches_with_no_object_there_and_the_relists_are_hits() {
    let widgets = Widgets::create(2, 10).await;
    let (cluster, empty) = (widgets.cluster, widgets.cluster.namespace().await);
    let (_tap, proxy) = widgets.warm_proxy(team_rule(&widgets)).await;
    let all = Request::get(widgets.crd.everywhere());
    let start = decode(&proxy.warm(all.clone().at("0")).await)
        .version()
        .to_owned();
    let mut of_all = proxy.watch(all.clone().at(&start)).await.served(Hit);
    let mut of_none = proxy
        .watch(all.clone().labels("n=later").at(&start))
        .await
        .served(Hit);

    cluster
        .patch(empty.itself(), json!({}).labelled("team", "a"))
        .await;
    // A fresh list shows that the proxy has the relabel.
    proxy.send(&all).await;
    cluster
        .create(widgets.crd.within(&empty), widgets.crd.object("new"))
        .await;
    assert_eq!(of_all.expect("ADDED", "new").await.label("team"), Some("a"));

    cluster
        .patch(widgets.ns.itself(), json!({}).labelled("team", "b"))
        .await;
    expect_gone(of_all).await;
    for version in ["0", &start, ""] {
        let reply = proxy.send(all.clone().labels("n=0").at(version)).await;
        // A lone fresh list is cheaper to forward than to prove.
        let source = if version.is_empty() { Either } else { Hit };
        source.check(reply.header("cache-status")).unwrap();
        assert_eq!(items(&reply)[0].label("team"), Some("b"));
    }
    widgets.patch("w1", json!({}).labelled("n", "later")).await;
    assert_eq!(of_none.expect("ADDED", "w1").await.label("team"), Some("b"));
}

#[tokio::test]
async fn an_event_waits_for_no_proof_and_a_late_relabel_still_reaches_a_client_that_left() {
    let widgets = Widgets::create(1, 10).await;
    let cluster = widgets.cluster;
    let tap = Tap::on("namespaces", cluster.plane.apiserver().endpoint()).await;
    let options = ProxyOptions {
        config: Some(team_rule(&widgets).to_string()),
        ..ProxyOptions::default()
    };
    let proxy = cluster.proxy_via(tap.endpoint(), options).await;
    let other_replica = cluster.proxy(team_rule(&widgets)).await;
    other_replica.warm(widgets.list().at("0")).await;
    let mut events = proxy.watch_from(widgets.list().at("0"), Hit).await;
    events.expect("ADDED", "w0").await;
    eventually("the feed", async || same(tap.open_watches(), 1)).await;

    tap.delay(std::time::Duration::from_secs(3600));
    let lists = tap.requests("limit=").len();
    cluster
        .patch(widgets.ns.itself(), json!({}).labelled("team", "late"))
        .await;
    widgets.patch("w0", json!({}).labelled("k", "v")).await;
    let seen = events.expect("MODIFIED", "w0").await;
    assert_eq!(
        (seen.label("team"), tap.requests("limit=").len()),
        (None, lists)
    );
    drop(events);

    tap.delay(std::time::Duration::ZERO);
    tap.cut();
    eventually("the relabel", async || {
        let get = Request::get(widgets.path() + "/w0").at("0");
        same(proxy.json(get).await.label("team"), Some("late"))
    })
    .await;
    for replica in [&proxy, &other_replica] {
        expect_gone(replica.watch(widgets.list().at(seen.version())).await).await;
    }
}

#[tokio::test]
async fn a_watch_from_a_version_that_does_not_exist_changes_nothing_for_others() {
    let widgets = Widgets::create(1, 10).await;
    let (_tap, proxy) = widgets.warm_proxy(team_rule(&widgets)).await;
    let (cluster, all) = (widgets.cluster, Request::get(widgets.crd.everywhere()));
    let stranger = cluster
        .user_with(Some(&widgets.ns), &[rule("watch", &widgets.crd.resource)])
        .await;
    let from_the_future = widgets.list().at("9000000000").watching();
    let _open = proxy
        .called_by(&stranger.credential)
        .client
        .watch(&from_the_future)
        .await
        .unwrap();

    cluster
        .patch(widgets.ns.itself(), json!({}).labelled("team", "a"))
        .await;
    for round in ["1", "2"] {
        widgets.write_elsewhere().await;
        let listed = proxy.json(&all).await;
        let mut events = proxy.watch(all.clone().at(listed.version())).await;
        widgets
            .patch("w0", json!({}).labelled("round", round))
            .await;
        assert_eq!(
            events.expect("MODIFIED", "w0").await.label("team"),
            Some("a")
        );
    }
}

#[tokio::test]
async fn a_watch_of_a_resource_in_another_etcd_stays_open_until_a_relabel() {
    let second = cluster().await.plane.start_etcd().await.unwrap();
    let flag = format!(
        "--etcd-servers-overrides=/podtemplates#{}",
        second.endpoint().url()
    );
    let cluster = Cluster::private(&[&flag, "--watch-cache=false"]).await;
    for (never, source) in [(json!([]), Hit), (json!(["podtemplates"]), Forwarded)] {
        let ns = cluster
            .namespace_from(named(&unique("test")).labelled("team", "a"))
            .await;
        cluster.compact().await;
        let rule = json!({"resources": ["podtemplates"], "key": "team", "namespaceLabel": "team"});
        let options = ProxyOptions {
            config: Some(json!({"derivedLabels": [rule], "cache": {"never": never}}).to_string()),
            ..ProxyOptions::default()
        };
        let proxy = cluster.proxy_with(options).await;
        let list = Request::get(ns.path("podtemplates")).labels("team=a");
        proxy.lists(list.clone().at("0"), source, &[]).await;
        let listed = proxy.json(&list).await;
        let mut events = proxy.watch(list.at(listed.version())).await.served(source);
        let template = named("a").with("template.spec", pod("a")["spec"].take());
        cluster.create(ns.path("podtemplates"), template).await;
        events.expect("ADDED", "a").await;
        cluster
            .patch(ns.itself(), json!({}).labelled("team", "b"))
            .await;
        expect_gone(events).await;
    }
}

#[tokio::test]
async fn a_new_proxy_sends_no_410_for_changes_of_namespaces_that_alter_no_label() {
    let widgets = Widgets::create(1, 10).await;
    drop(widgets.cold_proxy(team_rule(&widgets)).await);
    let (cluster, before) = (widgets.cluster, widgets.write_elsewhere().await);
    cluster
        .namespace_from(named(&unique("empty")).labelled("team", "a"))
        .await;
    cluster
        .patch(widgets.ns.itself(), json!({}).annotated("k", "v"))
        .await;
    let (_tap, proxy) = widgets.cold_proxy(team_rule(&widgets)).await;
    let mut events = proxy
        .watch(Request::get(widgets.crd.everywhere()).at(before))
        .await;
    widgets.patch("w0", json!({}).labelled("k", "v")).await;
    events.expect("MODIFIED", "w0").await;
}

#[tokio::test]
async fn a_resumed_watch_gets_the_deletes_of_a_namespace_that_has_gone_since() {
    let mut widgets = Widgets::create(0, 10).await;
    let cluster = widgets.cluster;
    widgets.ns = cluster
        .namespace_from(named(&unique("test")).labelled("team", "a"))
        .await;
    let ns = &widgets.ns;
    cluster
        .create(widgets.path(), widgets.crd.object("w0"))
        .await;
    let (_tap, proxy) = widgets.warm_proxy(team_rule(&widgets)).await;
    let list = Request::get(widgets.crd.everywhere()).labels("team=a");
    let version = widgets.write_elsewhere().await;
    cluster.delete(widgets.path()).await;
    let closing = cluster
        .delete(ns.itself())
        .await
        .with("spec.finalizers", json!([]));
    cluster
        .json(Request::put(ns.path("finalize"), &closing))
        .await;
    proxy.answers(Request::get(ns.itself()).at("0"), 404).await;
    proxy
        .watch(list.at(version))
        .await
        .expect("DELETED", "w0")
        .await;
}

#[tokio::test]
async fn a_watch_outlasts_a_new_fill_of_the_namespaces() {
    let widgets = Widgets::create(1, 10).await;
    let cluster = widgets.cluster;
    let tap = Tap::on("namespaces", cluster.plane.apiserver().endpoint()).await;
    let options = ProxyOptions {
        config: Some(team_rule(&widgets).to_string()),
        ..ProxyOptions::default()
    };
    let proxy = cluster.proxy_via(tap.endpoint(), options).await;
    let mut events = proxy.watch_from(widgets.list().at("0"), Hit).await;
    events.expect("ADDED", "w0").await;
    tap.refuse(Some(503));
    tap.cut();
    eventually("the cut", async || same(tap.open_watches(), 0)).await;
    tap.forget_before(&widgets.write_elsewhere().await);
    tap.refuse(None);
    eventually("the loss", async || {
        same(
            proxy
                .counted("store_losses_total", &["reason=expired"])
                .await,
            1,
        )
    })
    .await;
    widgets.patch("w0", json!({}).labelled("k", "v")).await;
    events.expect("MODIFIED", "w0").await;
}

#[tokio::test]
async fn the_staleness_bound_covers_namespaces_too() {
    let widgets = Widgets::create(1, 10).await;
    let (cluster, ns) = (widgets.cluster, &widgets.ns);
    cluster
        .patch(ns.itself(), json!({}).labelled("team", "a"))
        .await;
    let tap = Tap::on("", cluster.plane.apiserver().endpoint()).await;
    let options = ProxyOptions {
        config: Some(
            team_rule(&widgets)
                .with("cache.maxStaleness", "1h")
                .to_string(),
        ),
        ..ProxyOptions::default()
    };
    let proxy = cluster.proxy_via(tap.endpoint(), options).await;
    let (list, get) = (widgets.list(), Request::get(widgets.path() + "/w0"));
    proxy.warm(list.clone().at("0")).await;
    let of_namespaces = || tap.requests("GET /api/v1/namespaces").len();
    let before = of_namespaces();
    for read in [&list, &get].repeat(10) {
        let reply = proxy.send(read).await;
        assert!(reply.text().contains(r#""team":"a""#), "{reply:?}");
    }
    // The first reads may need a proof.
    assert!(
        of_namespaces() - before <= 3,
        "{}",
        of_namespaces() - before
    );
    // What this replica has acknowledged shows at once.
    proxy
        .patch(ns.itself(), json!({}).labelled("team", "b"))
        .await;
    assert_eq!(proxy.json(&get).await.label("team"), Some("b"));
    assert_eq!(items(&proxy.send(&list).await)[0].label("team"), Some("b"));
}
