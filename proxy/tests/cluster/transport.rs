//! Both HTTP versions, and an upstream connection that fails.

use futures::StreamExt;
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

#[tokio::test]
async fn a_reply_with_hundreds_of_warnings_arrives() {
    let (cluster, proxy) = shared().await;
    let ns = cluster.namespace().await;
    let object = (0..150).fold(config_map("a"), |object, it| {
        object.with(&format!("x{it}"), 1)
    });
    let create = Request::post(ns.config_maps(), &object);
    let connect = |endpoint| Api::speaking(Protocol::Http2, endpoint, &cluster.plane.admin());
    let direct = connect(cluster.plane.apiserver().endpoint())
        .send(create.clone().query("dryRun", "All"))
        .await;
    let proxied = connect(proxy.endpoint()).send(create).await;
    let warnings = |reply: &Reply| reply.headers.get_all("warning").iter().count();
    assert_eq!(
        (proxied.status.as_u16(), warnings(&proxied)),
        (201, warnings(&direct))
    );
    assert!(warnings(&direct) >= 100);
}

#[tokio::test]
async fn a_write_whose_reply_is_lost_is_not_sent_again_whatever_its_query_says() {
    let cluster = cluster().await;
    let ns = cluster.namespace().await;
    let apiserver = cluster.plane.apiserver().endpoint();
    let cutting = Stub::changing_replies(apiserver, "fieldManager", |_| anyhow::bail!("cut")).await;
    let proxy = cluster
        .proxy_via(&cutting.endpoint, ProxyOptions::default())
        .await;
    let path = ns.config_maps() + "?fieldManager=a.k8s.io/v1/selfsubject";
    let create = Request::post(path, &json!({"metadata": {"generateName": "once-"}}));
    assert_eq!(proxy.send(create).await.status, 503);
    assert_eq!(cluster.names(ns.config_maps()).await.len(), 1);
}

#[tokio::test]
async fn watches_open_although_the_401s_of_others_close_their_upstream_connections() {
    let cluster = cluster().await;
    let ns = cluster.namespace().await;
    let relay = Relay::to(cluster.plane.apiserver().endpoint()).await;
    let proxy = cluster
        .proxy_via(relay.endpoint(), ProxyOptions::default())
        .await;
    relay.delay(std::time::Duration::from_millis(5));
    let watch = Request::get(ns.path("secrets")).at("0").watching();
    let callers = [
        (cluster.plane.admin(), 200),
        (Credential::Token("expired".into()), 401),
    ];
    let open = async |(credential, expected): &(Credential, u16)| {
        let client = Api::speaking(Protocol::Http2, proxy.endpoint(), credential).client;
        let status = async |_| client.watch(&watch).await.unwrap().status;
        let statuses = futures::stream::iter(0..300)
            .map(status)
            .buffer_unordered(20);
        let mut others: Vec<_> = in_time("the watches", statuses.collect()).await;
        others.retain(|it| it != expected);
        assert_eq!(others, [0; 0]);
    };
    tokio::join!(open(&callers[0]), open(&callers[1]));
}
