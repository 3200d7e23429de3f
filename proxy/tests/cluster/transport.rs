//! Both HTTP versions, and an upstream that comes and goes.

use http::Version;

use crate::support::*;

#[tokio::test]
async fn both_http_versions_read_write_and_watch() {
    let (cluster, proxy) = shared().await;
    for (protocol, version) in [
        (Protocol::Http1, Version::HTTP_11),
        (Protocol::Http2, Version::HTTP_2),
    ] {
        let ns = cluster.namespace().await;
        let connect = |endpoint| Api::speaking(protocol, endpoint, &cluster.plane.admin());
        let pair = Pair {
            direct: connect(cluster.plane.apiserver().endpoint()),
            proxied: connect(proxy.endpoint()),
        };
        let (cached, forwarded) = (ns.config_maps(), ns.path("secrets"));
        for (collection, source) in [(cached, Hit), (forwarded, Forwarded)] {
            let list = Request::get(&collection).at("0");
            let mut events = pair.watch_from(&list, source).await;
            // Larger than a TLS record, an HTTP/2 frame and the default flow-control window.
            let large = named("large").with("data.key", "eHh4".repeat(100_000));
            let created = pair.create(&collection, large).await;
            assert_eq!(events.expect("ADDED", "large").await, created);
            let reply = pair.agree(&list, source).await;
            assert_eq!(
                (reply.version, names(&reply)),
                (version, vec!["large".to_owned()])
            );
        }
    }
}

#[tokio::test]
async fn an_unreachable_upstream_gives_503_until_it_is_back() {
    let cluster = cluster().await;
    let ns = cluster.namespace().await;
    let relay = Relay::to(cluster.plane.apiserver().endpoint()).await;
    let kubeconfig = cluster
        .plane
        .write_kubeconfig(relay.endpoint(), &cluster.plane.admin())
        .ok();
    relay.down();
    let proxy = cluster.spawn_proxy(ProxyOptions {
        kubeconfig,
        ..ProxyOptions::default()
    });

    let mut expected = Vec::new();
    for outage in ["at-the-start", "later"] {
        relay.down();
        proxy.admin_port().answers("/livez", 200).await;
        for request in [
            Request::get(ns.pods()),
            Request::get("/version"),
            Request::post(ns.pods(), &pod("lost")),
        ] {
            let status = decode(&proxy.answers(request, 503).await);
            assert_eq!(
                [&status["kind"], &status["reason"]],
                ["Status", "ServiceUnavailable"]
            );
        }
        cluster.create(ns.pods(), pod(outage)).await;
        expected.push(outage);

        relay.heal();
        proxy.answers(ns.pods(), 200).await;
        proxy
            .lists(Request::get(ns.pods()).at("0"), Hit, &expected)
            .await;
        proxy.admin_port().answers("/readyz", 200).await;
    }
}
