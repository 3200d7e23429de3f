//! What each resourceVersion means for a get, a list and a watch.

use crate::support::*;

/// ConfigMaps that were `a`, `b` and `c` at `then`, and are now a changed `a`, `c` and `d`.
async fn history(cluster: &Cluster, proxy: &Pair) -> (Namespace, String, String) {
    let ns = cluster.namespace().await;
    for encoding in [JSON, PROTOBUF] {
        proxy
            .warm(Request::get(ns.config_maps()).at("0").accept(encoding))
            .await;
    }
    let create = async |name| {
        let created = cluster.create(ns.config_maps(), config_map(name)).await;
        created.version().to_owned()
    };
    create("a").await;
    create("b").await;
    let then = create("c").await;
    cluster
        .patch(ns.path("configmaps/a"), json!({}).labelled("new", "yes"))
        .await;
    cluster.delete(ns.path("configmaps/b")).await;
    let now = create("d").await;
    (ns, then, now)
}

#[tokio::test]
async fn each_kind_of_version_picks_the_same_state() {
    let (cluster, proxy) = shared_with_etcd().await;
    let (ns, then, now) = history(cluster, proxy).await;
    let (old, new): (&[&str], &[&str]) = (&["a", "b", "c"], &["a", "c", "d"]);
    let (at_then, matching) = (format!("resourceVersion={then}"), "resourceVersionMatch");
    let lists = [
        (String::new(), FRESH, new),
        ("resourceVersion=".to_owned(), FRESH, new),
        ("limit=2".to_owned(), FRESH, &new[..2]),
        ("resourceVersion=0".to_owned(), Hit, new),
        ("resourceVersion=0&limit=1".to_owned(), Hit, new),
        (
            format!("resourceVersion=0&{matching}=NotOlderThan"),
            Hit,
            new,
        ),
        (format!("resourceVersion={now}"), Hit, new),
        (at_then.clone(), Hit, new),
        (format!("{at_then}&{matching}=NotOlderThan"), Hit, new),
        (
            format!("{at_then}&{matching}=NotOlderThan&limit=2"),
            Hit,
            &new[..2],
        ),
        (format!("{at_then}&{matching}=Exact"), Hit, old),
        (
            format!("{at_then}&{matching}=Exact&limit=2"),
            Hit,
            &old[..2],
        ),
        (format!("{at_then}&limit=5"), Hit, old),
    ];
    for encoding in [JSON, PROTOBUF] {
        for (query, source, expected) in &lists {
            let list = Request::get(format!("{}?{query}", ns.config_maps())).accept(encoding);
            proxy.lists(&list, *source, expected).await;
            let reply = proxy.agree(&list, *source).await;
            assert_eq!(
                decode(&reply).version() == then,
                expected.contains(&"b"),
                "{list}"
            );
        }
        for (version, source) in [("", FRESH), ("0", Hit), (&then, Hit), (&now, Hit)] {
            for (name, status) in [("a", 200), ("b", 404)] {
                let get = Request::get(format!("{}/{name}", ns.config_maps()));
                let reply = proxy.agree(get.at(version).accept(encoding), source).await;
                assert_eq!(reply.status, status);
            }
        }
        let watch = Request::get(ns.config_maps()).at(&then).accept(encoding);
        let events = proxy.agree_on_events(watch, Hit, 3).await;
        let kinds: Vec<_> = events.iter().map(|event| &*event.kind).collect();
        assert_eq!(kinds, ["MODIFIED", "DELETED", "ADDED"]);
    }
}

#[tokio::test]
async fn mixes_that_the_apiserver_refuses_get_its_status() {
    let (cluster, proxy) = shared_with_etcd().await;
    let (ns, then, _) = history(cluster, proxy).await;
    let page = proxy.json(format!("{}?limit=1", ns.config_maps())).await;
    let next = format!(
        "continue={}",
        page["metadata"]["continue"].as_str().unwrap()
    );
    let (at_then, matching) = (format!("resourceVersion={then}"), "resourceVersionMatch");
    for (query, status) in [
        (format!("{matching}=Exact"), 422),
        (format!("resourceVersion=0&{matching}=Exact"), 422),
        (format!("{next}&{at_then}&{matching}=Exact"), 422),
        (
            format!("{next}&resourceVersion=0&{matching}=NotOlderThan"),
            422,
        ),
        (format!("{next}&{at_then}"), 400),
        (format!("{next}&resourceVersion=0"), 200),
        ("continue=e30".to_owned(), 400),
        (format!("watch=1&{at_then}&{matching}=Exact"), 422),
        (format!("watch=1&{at_then}&{matching}=NotOlderThan"), 422),
        (format!("watch=1&{at_then}&sendInitialEvents=true"), 422),
    ] {
        let reply = proxy
            .agree(format!("{}?{query}", ns.config_maps()), Either)
            .await;
        assert_eq!(reply.status, status, "{query}");
    }
}

#[tokio::test]
async fn a_get_or_list_from_the_future_times_out_as_on_the_apiserver() {
    let (cluster, proxy) = shared_with_etcd().await;
    let (ns, ..) = history(cluster, proxy).await;
    let check = async |path: String| {
        let read = Request::get(path).at("4000000000");
        let (direct, proxied) = tokio::join!(cluster.send(&read), proxy.send(&read));
        // The message names the current version, which moves.
        let essence = |reply: &Reply| (reply.status, decode(reply)["details"].take());
        assert_eq!(essence(&proxied), essence(&direct));
        assert_eq!(
            (proxied.status.as_u16(), proxied.header("retry-after")),
            (504, "1")
        );
    };
    tokio::join!(check(ns.config_maps()), check(ns.path("configmaps/a")));
}

#[tokio::test]
async fn a_watch_from_ahead_of_the_cache_skips_what_its_client_has_seen() {
    let cluster = cluster().await;
    let relay = Tap::on("configmaps", cluster.plane.apiserver().endpoint()).await;
    let proxy = cluster
        .proxy_via(relay.endpoint(), ProxyOptions::default())
        .await;
    let ns = cluster.namespace().await;
    let list = Request::get(ns.config_maps());
    proxy.warm(list.clone().at("0")).await;

    relay.delay(std::time::Duration::from_secs(1));
    cluster.create(ns.config_maps(), config_map("seen")).await;
    let listed = cluster.json(&list).await;
    let mut events = proxy.watch(list.at(listed.version())).await.served(Hit);
    cluster.create(ns.config_maps(), config_map("next")).await;
    events.expect("ADDED", "next").await;
}

#[tokio::test]
async fn what_is_older_than_the_store_is_left_to_the_apiserver() {
    let (cluster, proxy) = shared_with_etcd().await;
    let (ns, crd) = (cluster.namespace().await, cluster.crd().await);
    let first = cluster.create(crd.within(&ns), crd.object("a")).await;
    cluster.create(crd.within(&ns), crd.object("b")).await;
    let list = Request::get(crd.within(&ns));
    proxy.lists(list.clone().at("0"), Hit, &["a", "b"]).await;

    let then = list.at(first.version());
    let exact = then.clone().query("resourceVersionMatch", "Exact");
    assert_eq!(names(&proxy.agree(exact, Forwarded).await), ["a"]);
    assert_eq!(
        proxy.agree_on_events(then, Forwarded, 1).await[0]
            .object
            .name(),
        "b"
    );
}
