//! Each test is a way in which some proxy has broken real clients.

use std::io::Read;
use std::time::{Duration, Instant};

use futures::StreamExt;

use crate::support::*;

#[tokio::test]
async fn a_watch_list_ends_as_the_apiservers_does_also_when_nothing_matches() {
    let (cluster, proxy) = shared().await;
    let ns = cluster.namespace().await;
    cluster.create(ns.pods(), pod("a")).await;
    proxy
        .lists(Request::get(ns.pods()).at("0"), Hit, &["a"])
        .await;
    for (selector, count) in [("", 1), ("app=none", 0)] {
        let request = (Request::get(ns.pods()).labels(selector).watching())
            .query("sendInitialEvents", "true")
            .query("resourceVersionMatch", "NotOlderThan")
            .query("allowWatchBookmarks", "true");
        let mut watch = in_time(&request, proxy.client.watch(&request))
            .await
            .unwrap();
        let mut kinds = Vec::new();
        // An apiserver without WatchList says so, and informers then list.
        while watch.status == 200 && !kinds.contains(&json!("ERROR")) {
            let event = in_time(&request, watch.next()).await.unwrap().unwrap();
            if event["object"].annotation("k8s.io/initial-events-end") == Some("true") {
                assert_eq!(kinds, vec!["ADDED"; count]);
                break;
            }
            kinds.push(event["type"].clone());
        }
        if watch.status != 200 || kinds.contains(&json!("ERROR")) {
            let mut direct = in_time(&request, cluster.client.watch(&request))
                .await
                .unwrap();
            assert_eq!(direct.status, watch.status);
            let first = in_time(&request, direct.next()).await.unwrap().unwrap();
            assert_eq!(first["type"], *kinds.first().unwrap_or(&Value::Null));
        }
    }
}

#[tokio::test]
async fn a_quiet_watch_answers_at_once_and_outlasts_the_client_timeout() {
    let cluster = cluster().await;
    let proxy = cluster.proxy("limits: {clientTimeout: 1s}").await;
    let (proxy, ns) = (&proxy, &cluster.namespace().await);
    let quiet = |resource: &'static str, source, protocol| async move {
        let api = Api::speaking(protocol, proxy.endpoint(), &cluster.plane.admin());
        let name = unique("only");
        let list = Request::get(ns.path(resource))
            .at("0")
            .fields(format!("metadata.name={name}"));
        let open = async |request: Request| {
            let attempt = async || {
                let watch = api.client.watch(request.clone().watching()).await?;
                Source::check(source, watch.header("cache-status")).map(|()| watch)
            };
            eventually(&request, attempt).await
        };
        // Longer than the proxy keeps a connection that is idle.
        let started = Instant::now();
        let mut idle = open(list.clone().labels("never").query("timeoutSeconds", "8")).await;
        let mut woken = open(list).await;
        cluster.create(ns.path(resource), named(&name)).await;
        let event = in_time("the event", woken.next()).await.unwrap().unwrap();
        assert_eq!(event["object"].name(), name);
        drop(woken);
        assert_eq!(in_time("a clean end", idle.next()).await.unwrap(), None);
        assert!(started.elapsed() >= Duration::from_secs(8));
    };
    tokio::join!(
        quiet("configmaps", Hit, Protocol::Http1),
        quiet("configmaps", Hit, Protocol::Http2),
        quiet("secrets", Forwarded, Protocol::Http1),
        quiet("secrets", Forwarded, Protocol::Http2),
    );
}

#[tokio::test]
async fn no_create_is_lost_or_doubled_by_an_apiserver_that_sends_goaway() {
    const CREATES: usize = 1000;
    let cluster = cluster().await;
    let proxy = cluster.proxy_with(fussy().await.options()).await;
    // No other test caches this resource. A generated name would show a repeat.
    let (crd, ns) = (cluster.crd().await, cluster.namespace().await);
    let widgets = crd.within(&ns);
    proxy.answers(&widgets, 200).await;
    let widget = |n| {
        crd.object("")
            .with("metadata.generateName", format!("w{n}-"))
    };
    let creates = futures::stream::iter(0..CREATES).map(|n| proxy.create(&widgets, widget(n)));
    creates.buffer_unordered(8).count().await;
    assert_eq!(cluster.names(&widgets).await.len(), CREATES);
    cluster
        .delete(format!("{}/{}", Crd::DEFINITIONS, crd.resource))
        .await;
}

#[tokio::test]
async fn more_forwarded_watches_than_the_upstream_has_streams_block_no_get() {
    let cluster = cluster().await;
    let proxy = cluster.proxy_with(fussy().await.options()).await;
    let secrets = cluster.namespace().await.path("secrets");
    let mut watches = Vec::new();
    for _ in 0..2 * FUSSY_STREAMS {
        watches.push(
            proxy
                .watch(Request::get(&secrets).at("0"))
                .await
                .served(Forwarded),
        );
    }
    proxy.create(&secrets, named("a")).await;
    assert_eq!(proxy.json(format!("{secrets}/a")).await.name(), "a");
    for watch in &mut watches {
        watch.expect("ADDED", "a").await;
    }
}

#[tokio::test]
async fn whoami_is_the_same_on_both_routes_with_the_documented_rights() {
    let cluster = cluster().await;
    let extras = [
        "uids",
        "userextras/authentication.kubernetes.io/credential-id",
    ];
    let rights = [
        rule("impersonate", "users groups serviceaccounts"),
        json!({"verbs": ["impersonate"], "apiGroups": ["authentication.k8s.io"], "resources": extras}),
    ];
    let own = cluster.user_with(None, &rights).await;
    let options = ProxyOptions {
        kubeconfig: Some(cluster.kubeconfig(&own.credential)),
        client_certificates: true,
        ..ProxyOptions::default()
    };
    let proxy = cluster.proxy_with(options).await;
    let (account, token) = cluster.service_account(&cluster.namespace().await).await;
    for credential in [
        Credential::Token(token),
        cluster
            .plane
            .certificate("Zoë O'Neil", &["one", "two words"])
            .unwrap(),
        cluster.plane.certificate(&account, &[]).unwrap(),
    ] {
        let whoami = "auth whoami -o jsonpath={.status.userInfo}";
        let direct = cluster
            .kubectl_with(cluster.kubeconfig(&credential))
            .run(whoami)
            .await;
        assert_eq!(
            proxy.kubectl_as(&credential).run(whoami).await.ok(),
            direct.ok()
        );
    }
}

#[tokio::test]
async fn a_large_list_is_filtered_for_a_client_that_accepts_gzip() {
    let cluster = cluster().await;
    let (crd, ns) = (cluster.crd().await, cluster.namespace().await);
    let derived =
        json!({"resources": [crd.resource], "key": "example.com/size", "field": "spec.size"});
    let rules = json!({"cache": {"never": [crd.resource]}, "derivedLabels": [derived]});
    let proxy = cluster.proxy(rules).await;
    for size in ["big", "small"] {
        let spec = json!({"size": size, "text": "x".repeat(200_000)});
        cluster
            .create(crd.within(&ns), crd.object(size).with("spec", spec))
            .await;
    }
    let list = Request::get(crd.within(&ns)).header("accept-encoding", "gzip");
    assert_eq!(cluster.send(&list).await.header("content-encoding"), "gzip");

    let (_, without_rules) = shared().await;
    let big = list.clone().labels("example.com/size=big");
    for (proxy, list, expected) in [
        (&proxy, big, &["big"][..]),
        (without_rules, list, &["big", "small"]),
    ] {
        let mut reply = proxy.send(list).await;
        if reply.header("content-encoding") == "gzip" {
            let mut plain = Vec::new();
            flate2::read::GzDecoder::new(&*reply.body)
                .read_to_end(&mut plain)
                .unwrap();
            reply.body = plain.into();
        }
        assert_eq!(names(&reply), expected);
    }
}

#[tokio::test]
async fn a_scale_is_not_answered_with_its_cached_parent() {
    let (cluster, proxy) = shared().await;
    let deployments = cluster.namespace().await.path_in("apps/v1", "deployments");
    cluster.create(&deployments, deployment("web", 2)).await;
    proxy
        .lists(Request::get(&deployments).at("0"), Hit, &["web"])
        .await;
    let scale = Request::get(format!("{deployments}/web/scale")).at("0");
    assert_eq!(
        decode(&proxy.agree(scale, Forwarded).await)["kind"],
        "Scale"
    );
}
