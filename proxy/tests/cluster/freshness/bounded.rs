//! `cache.maxStaleness`: reads with an earlier proof, that are no older than what this replica has shown.

use std::time::Duration;

use crate::support::*;

const NEVER: Duration = Duration::from_secs(3600);

fn config() -> Value {
    json!({"cache": {"maxStaleness": "1h"}})
}

async fn until_bounded(proxy: &Api, read: &Request) -> Reply {
    eventually(format!("a bounded {read}"), async || {
        let reply = proxy.send(read).await;
        same(reply.header("cache-status"), BOUNDED).map(|()| reply)
    })
    .await
}

/// A proxy that serves `read` within the bound, and whose feed of `plural` then delivers nothing.
async fn stalled(plural: &str, read: &Request) -> (Tap, Veil<'static>) {
    let cluster = cluster().await;
    let tap = Tap::on(plural, cluster.plane.apiserver().endpoint()).await;
    let options = ProxyOptions {
        config: Some(config().to_string()),
        ..ProxyOptions::default()
    };
    let proxy = cluster.proxy_via(tap.endpoint(), options).await;
    until_bounded(&proxy, read).await;
    tap.delay(NEVER);
    (tap, proxy)
}

#[tokio::test]
async fn a_bounded_read_costs_the_apiserver_nothing_and_no_cache_asks_for_a_proof() {
    let widgets = Widgets::create(1, 10).await;
    let (tap, proxy) = widgets.warm_proxy(config()).await;
    let (list, get) = (widgets.list(), Request::get(widgets.path() + "/w0"));
    until_bounded(&proxy, &list).await;
    tap.delay(NEVER);
    widgets.patch("w0", json!({}).labelled("new", "yes")).await;
    let before = tap.requests("GET").len();
    for read in [&list, &get] {
        let reply = proxy.send(read).await;
        assert_eq!(reply.header("cache-status"), BOUNDED);
        assert!(!reply.text().contains("yes"));
    }
    assert_eq!(tap.requests("GET").len(), before);

    let proven = proxy
        .send(get.header("cache-control", "max-age=5, No-Cache"))
        .await;
    assert_eq!(decode(&proven).label("new"), Some("yes"));
    // Nobody gets the older state after that.
    assert_eq!(items(&proxy.send(&list).await)[0].label("new"), Some("yes"));
}

#[tokio::test]
async fn leases_and_absent_objects_are_always_proven() {
    let widgets = Widgets::create(1, 10).await;
    let (_tap, proxy) = stalled("widgets", &widgets.list()).await;
    widgets
        .cluster
        .create(widgets.path(), widgets.crd.object("new"))
        .await;
    assert_eq!(proxy.send(widgets.path() + "/new").await.status, 200);

    let leases = Request::get(widgets.ns.path_in("coordination.k8s.io/v1", "leases"));
    proxy.warm(leases.clone().at("0")).await;
    for _ in 0..5 {
        assert_ne!(proxy.send(&leases).await.header("cache-status"), BOUNDED);
    }
}

#[tokio::test]
async fn a_read_sees_every_kind_of_write_that_the_proxy_has_acknowledged() {
    let cluster = cluster().await;
    let finalizers = |list: Value| json!({}).with("metadata.finalizers", list);
    let binding = named("a").with("target", json!({"kind": "Node", "name": "node"}));
    let eviction = named("a")
        .with("apiVersion", "policy/v1beta1")
        .with("kind", "Eviction");
    let writes = [
        ("pods", Request::post("pods", &pod("b"))),
        ("pods", Request::post("pods", &pod("b")).accept(TABLE)),
        (
            "pods",
            Request::merge_patch("pods/a", &json!({}).labelled("k", "v")).accept(PROTOBUF),
        ),
        ("pods", Request::delete("pods/a")),
        ("pods", Request::delete("pods")),
        ("pods", Request::post("pods/a/binding", &binding)),
        ("pods", Request::post("bindings", &binding)),
        ("pods", Request::post("pods/a/eviction", &eviction)),
        (
            "pods",
            Request::merge_patch("pods/held", &finalizers(Value::Null)),
        ),
        (
            "replicationcontrollers",
            Request::merge_patch(
                "replicationcontrollers/a/scale",
                &json!({"spec": {"replicas": 2}}),
            ),
        ),
    ];
    let check = async |(plural, mut write): (&str, Request)| {
        let ns = cluster.namespace().await;
        cluster.create(ns.pods(), pod("a")).await;
        cluster
            .create(
                ns.pods(),
                pod("held").with("metadata.finalizers", ["example.com/hold"]),
            )
            .await;
        cluster.delete(ns.path("pods/held")).await;
        let controller = named("a").with(
            "spec.template",
            deployment("a", 1)["spec"]["template"].take(),
        );
        cluster
            .create(ns.path("replicationcontrollers"), controller)
            .await;
        let list = Request::get(ns.path(plural));
        let (_tap, proxy) = stalled(plural, &list).await;
        let before = items(&proxy.send(&list).await);

        write.target = ns.path(&write.target);
        let reply = proxy.send(&write).await;
        assert!(reply.status.is_success(), "{write}: {reply:?}");
        let after = items(&proxy.send(&list).await);
        assert_ne!(after, before, "{write}");
        assert_eq!(after, items(&cluster.send(&list).await), "{write}");
    };
    futures::future::join_all(writes.map(check)).await;
}

#[tokio::test]
async fn a_read_sees_the_delete_of_an_object_that_is_new_to_the_store_and_has_a_finalizer() {
    let widgets = Widgets::create(1, 10).await;
    let (_tap, proxy) = stalled("widgets", &widgets.list()).await;
    let held = widgets
        .crd
        .object("held")
        .with("metadata.finalizers", ["example.com/hold"]);
    widgets.cluster.create(widgets.path(), held).await;
    proxy.delete(widgets.path() + "/held").await;
    assert_eq!(proxy.names(widgets.list()).await, ["held", "w0"]);
}

#[tokio::test]
async fn a_write_whose_client_gave_up_is_seen_whenever_it_lands() {
    let widgets = Widgets::create(1, 10).await;
    let (tap, proxy) = stalled("widgets", &widgets.list()).await;
    tap.hold_writes(true);
    let create = Request::post(widgets.path(), &widgets.crd.object("late"));
    tokio::select! {
        reply = proxy.send(&create) => panic!("{reply:?}"),
        () = eventually("the write", async || same(tap.requests("POST").len(), 1)) => {}
    }
    eventually("proofs", async || {
        let reply = proxy.send(widgets.list()).await;
        same(reply.header("cache-status") == BOUNDED, false)
    })
    .await;
    // Those proofs came before it landed, and must not cover it.
    widgets.cluster.json(create).await;
    assert_eq!(proxy.names(widgets.list()).await, ["late", "w0"]);
}

#[tokio::test]
async fn a_write_that_times_out_changes_nobody_elses_reads() {
    let widgets = Widgets::create(1, 10).await;
    let (cluster, path) = (widgets.cluster, widgets.path() + "/w0");
    let (_tap, proxy) = stalled("widgets", &widgets.list()).await;
    let writer = cluster
        .user_with(
            Some(&widgets.ns),
            &[rule("patch list", &widgets.crd.resource)],
        )
        .await;
    let hasty = Request::merge_patch(path, &json!({})).query("timeout", "1ns");
    for caller in [&Credential::Anonymous, &writer.credential] {
        proxy.called_by(caller).answers(&hasty, 504).await;
        assert_eq!(
            proxy.send(widgets.list()).await.header("cache-status"),
            BOUNDED
        );
    }
    let own = proxy
        .called_by(&writer.credential)
        .send(widgets.list())
        .await;
    assert!(
        own.status == 200 && own.header("cache-status") != BOUNDED,
        "{own:?}"
    );
}

#[tokio::test]
async fn a_feed_that_is_open_and_silent_feeds_no_hit_past_the_bound() {
    let widgets = Widgets::create(1, 10).await;
    let config = json!({"cache": {"maxStaleness": "1s"}});
    let (tap, proxy) = widgets.warm_proxy(config).await;
    until_bounded(&proxy, &widgets.list()).await;
    tap.delay(NEVER);
    let new = widgets.crd.object("new");
    widgets.cluster.create(widgets.path(), new).await;
    // The bound itself is what has to pass.
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert_eq!(proxy.names(widgets.list()).await, ["new", "w0"]);

    let status = proxy.admin_port().json("/status").await;
    let mut stores = status["stores"].as_array().unwrap().iter();
    let store = stores.find(|it| it["resource"] == *widgets.crd.resource);
    for figure in ["proofAgeSeconds", "lagSeconds"] {
        assert!(store.unwrap()[figure].as_f64() > Some(1.0), "{store:?}");
    }
}

#[tokio::test]
async fn a_read_is_no_older_than_an_event_of_a_watch_that_stays_forwarded() {
    let widgets = Widgets::create(1, 10).await;
    let (tap, proxy) = widgets.warm_proxy(config()).await;
    let unknown = widgets.list().at("0").query("unknown", "parameter");
    let mut events = proxy.watch(unknown).await.served(Forwarded);
    events.expect("ADDED", "w0").await;
    let get = Request::get(widgets.path() + "/w0");
    until_bounded(&proxy, &get).await;
    tap.delay_feeds(NEVER);
    widgets.patch("w0", json!({}).labelled("new", "yes")).await;
    events.expect("MODIFIED", "w0").await;
    assert_eq!(proxy.json(&get).await.label("new"), Some("yes"));
}

#[tokio::test]
async fn a_reload_switches_it_on_and_off() {
    let widgets = Widgets::create(1, 10).await;
    let (_tap, proxy) = widgets.warm_proxy(json!({})).await;
    let file = proxy.server.config_file().unwrap();
    std::fs::write(file, config().to_string()).unwrap();
    until_bounded(&proxy, &widgets.list()).await;
    std::fs::write(file, "cache: {maxStaleness: 0s}").unwrap();
    eventually("the reload", async || {
        same(
            proxy.admin_port().json("/status").await["maxStalenessSeconds"].as_f64(),
            Some(0.0),
        )
    })
    .await;
    assert_ne!(
        proxy.send(widgets.list()).await.header("cache-status"),
        BOUNDED
    );
}
