//! The connections that forwarded watches take, and the limit on open files.

use futures::future::join_all;

use crate::support::*;

#[tokio::test]
async fn forwarded_watches_share_connections_up_to_the_servers_limit_and_end_when_it_is_silent() {
    const WATCHES: usize = 100;
    let cluster = Cluster::private(&["--http2-max-streams-per-connection=20"]).await;
    let ns = cluster.namespace().await;
    let relay = Relay::to(cluster.plane.apiserver().endpoint()).await;
    let proxy = cluster
        .proxy_via(relay.endpoint(), ProxyOptions::default())
        .await;
    let secrets = Request::get(ns.path("secrets")).at("0");
    eventually("the proxy's own stores", async || {
        same(proxy.counted("store_state", &["state=live"]).await, 4)
    })
    .await;

    // Its client never reads, and is sent more than the window of a stream.
    let unread = secrets.clone().watching().labels("large");
    let _unread =
        super::stalls::unread_stream(&proxy, &cluster.plane.token("admin"), &unread.target).await;
    let before = relay.connections();
    let small = secrets.labels("!large");
    let mut watches = join_all((0..WATCHES).map(|_| proxy.watch(&small))).await;
    let made = relay.connections() - before;
    assert!(
        (WATCHES / 20..WATCHES / 5).contains(&made),
        "{made} connections"
    );

    // The apiserver ends a connection that has carried a bad token.
    let stranger = proxy.called_by(&Credential::Token("unknown".into()));
    assert_eq!(stranger.send(small.clone().watching()).await.status, 401);
    watches.push(proxy.watch(&small).await);
    for number in 0..4 {
        let large = named(&format!("large-{number}")).labelled("large", "");
        cluster
            .create(
                ns.path("secrets"),
                large.with("data.key", "eHh4".repeat(200_000)),
            )
            .await;
    }
    cluster.create(ns.path("secrets"), named("small")).await;
    join_all(watches.iter_mut().map(|it| it.expect("ADDED", "small"))).await;

    relay.hold();
    for events in &mut watches {
        let ended = in_time("the watch to end", events.watch.next_frame()).await;
        assert!(!matches!(ended, Ok(Some(_))), "{ended:?}");
    }
}

async fn with_few_open_files(
    cluster: &Cluster,
    options: impl Fn() -> ProxyOptions,
) -> kubeveil_local::Proxy {
    let script = format!("#!/bin/sh\nulimit -n 200\nexec {KUBEVEIL} \"$@\"\n");
    let wrapper = cluster.file(&unique("limited"), script);
    std::fs::set_permissions(
        &wrapper,
        std::os::unix::fs::PermissionsExt::from_mode(0o755),
    )
    .unwrap();
    let proxy = eventually("the start", async || {
        cluster.plane.spawn_proxy(&wrapper, options())
    })
    .await;
    proxy.ready().await.unwrap();
    proxy
}

#[tokio::test]
async fn running_out_of_open_files_cuts_no_request_to_a_healthy_apiserver() {
    let widgets = Widgets::create(1, 1).await;
    let (cluster, apiserver) = (
        widgets.cluster,
        widgets.cluster.plane.apiserver().endpoint(),
    );
    let taps = [
        Tap::on("widgets", apiserver).await,
        Tap::on("widgets", apiserver).await,
    ];
    let options = || ProxyOptions {
        config: Some("cache: {never: ['*']}".into()),
        args: vec![format!(
            "--server={},{}",
            taps[0].endpoint().url(),
            taps[1].endpoint().url()
        )],
        kubeconfig: cluster
            .plane
            .write_kubeconfig(taps[0].endpoint(), &cluster.plane.admin())
            .ok(),
        ..ProxyOptions::default()
    };
    let proxy = with_few_open_files(cluster, options).await;
    let client = Api::new(proxy.endpoint(), &cluster.plane.admin());
    // Over HTTP/1.1 each takes a socket.
    let mut watches = Vec::new();
    let mut refusal = loop {
        assert!(watches.len() < 50, "earlier watches were cut to make room");
        let watch = client
            .client
            .watch(&widgets.list().at("0").watching())
            .await
            .unwrap();
        match watch.status.is_success() {
            true => watches.push(watch),
            false => break watch,
        }
    };
    let refusal = format!("{:?}", refusal.next_frame().await);
    assert!(refusal.contains("open files"), "{refusal}");
    widgets.patch("w0", json!({}).labelled("a", "b")).await;
    for watch in &mut watches {
        for _ in ["ADDED", "MODIFIED"] {
            in_time("an event", watch.next_frame())
                .await
                .unwrap()
                .unwrap();
        }
    }
}

#[tokio::test]
async fn at_the_limit_on_open_files_clients_are_refused_and_probes_and_fills_work() {
    let cluster = cluster().await;
    let proxy = with_few_open_files(cluster, ProxyOptions::default).await;
    let client = Api::new(proxy.endpoint(), &cluster.plane.admin());
    client.json("/version").await;

    let connect = |_| tokio::net::TcpStream::connect(proxy.endpoint().address);
    let _idle = join_all((0..400).map(connect)).await;
    let admin = Api::new(proxy.admin_endpoint(), &Credential::Anonymous);
    assert_eq!(admin.send("/livez").await.status, 200);
    client
        .warm(Request::get("/api/v1/podtemplates").at("0"))
        .await;
    assert!(
        !proxy.log().contains("cannot accept"),
        "{}",
        proxy.log_tail()
    );
}
