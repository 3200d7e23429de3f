//! Two apiservers and three members of etcd, of which one at a time fails.

use std::time::Duration;

use futures::future::join_all;

use crate::support::*;

/// How many reads of Secrets, which are always forwarded, an apiserver has answered.
async fn forwarded_to(server: &Api) -> usize {
    let count = |line: &str| {
        let (series, value) = line
            .strip_prefix("apiserver_request_total{")?
            .rsplit_once(' ')?;
        (series.contains(r#"resource="secrets""#) && series.contains("GET"))
            .then(|| value.parse::<usize>().unwrap())
    };
    server
        .send("/metrics")
        .await
        .text()
        .lines()
        .filter_map(count)
        .sum()
}

/// The `second` apiserver keeps its watches open and answers pings, but has no etcd behind it.
async fn lose_etcd(cluster: &Cluster, second: &Endpoint, link: &Relay, with_both: &Veil<'_>) {
    let options = ProxyOptions {
        config: Some("cache: {maxStaleness: 1s}".to_owned()),
        ..ProxyOptions::default()
    };
    let with_second = cluster.proxy_via(second, options).await;
    let ns = cluster.namespace().await;
    let list = Request::get(ns.path("podtemplates"));
    for proxy in [with_both, &with_second] {
        proxy.warm(list.clone().at("0")).await;
    }
    link.hold();
    let template = named("new").with("template.spec", pod("a")["spec"].take());
    cluster.create(ns.path("podtemplates"), template).await;
    // The bound itself is what has to pass.
    tokio::time::sleep(Duration::from_secs(1)).await;
    let stale = with_second.send(list.clone().query("timeout", "2s")).await;
    assert!(stale.status.is_server_error(), "{stale:?}");

    for reply in join_all((0..4).map(|_| with_both.send(ns.path("secrets/absent")))).await {
        assert_eq!(reply.status, 404);
    }
    with_both.lists(list.at("0"), Hit, &["new"]).await;
    link.heal();
}

#[tokio::test]
async fn reads_and_feeds_move_off_a_server_that_fails_and_nothing_is_stale_lost_or_doubled() {
    let cluster = Cluster::private_with_members(Options::default(), 3).await;
    let (plane, admin) = (&cluster.plane, cluster.plane.admin());
    let link_to_etcd = Relay::to(plane.etcd().endpoint()).await;
    let flags = plane.etcd().flags_for(&link_to_etcd.endpoint().url());
    let second = plane.start_apiserver(&flags).await.unwrap();
    let servers = [plane.apiserver(), &second];
    let members = join_all(plane.etcd_members().map(|it| Relay::to(it.endpoint()))).await;
    let urls = |endpoints: Vec<&Endpoint>| {
        endpoints
            .iter()
            .map(|it| it.url())
            .collect::<Vec<_>>()
            .join(",")
    };
    let mut args = vec![format!(
        "--server={}",
        urls(servers.map(|it| it.endpoint()).into())
    )];
    if cfg!(feature = "etcd") {
        args.extend(
            plane
                .etcd()
                .flags_for(&urls(members.iter().map(Relay::endpoint).collect())),
        );
    }
    let proxy = cluster
        .proxy_with(ProxyOptions {
            args,
            ..ProxyOptions::default()
        })
        .await;
    let direct = servers.map(|it| Api::new(it.endpoint(), &admin));
    let secret = "/api/v1/namespaces/default/secrets/absent";
    for _ in 0..20 {
        assert_eq!(proxy.send(secret).await.status, 404);
    }
    for server in &direct {
        assert!(forwarded_to(server).await >= 5);
    }

    lose_etcd(&cluster, second.endpoint(), &link_to_etcd, &proxy).await;
    eventually("its turn again", async || {
        let before = forwarded_to(&direct[1]).await;
        proxy.send(secret).await;
        same(forwarded_to(&direct[1]).await > before, true)
    })
    .await;

    // Each has its turn, since the feeds are on either. The writers use the other.
    for (failing, other) in [(0, 1), (1, 0)] {
        let traffic = Traffic::start(&direct[other], &proxy).await;
        traffic.flows().await;
        servers[failing].freeze().unwrap();
        for reply in join_all((0..4).map(|_| proxy.send(secret))).await {
            assert_eq!(reply.status, 404);
        }
        traffic.flows().await;
        servers[failing].thaw().unwrap();
        let tally = traffic.finish().await;
        assert_eq!((tally.resumes, tally.relists), (0, 0));
    }

    let traffic = Traffic::start(&direct[0], &proxy).await;
    if cfg!(feature = "etcd") {
        // Slower than a proof's time limit, so a hit cannot have waited for that member.
        let proofs = async |proof| proxy.counted("proof_wait_seconds_count", &[proof]).await;
        for member in &members {
            traffic
                .until("gets proven by etcd", 5, |it| it.get_hits)
                .await;
            let unproven = proofs("proof=none").await;
            member.delay(Duration::from_secs(5));
            traffic
                .until("gets proven by etcd", 20, |it| it.get_hits)
                .await;
            assert_eq!(proofs("proof=none").await, unproven);
            let joined = "proving freshness from etcd at";
            let connected = || proxy.server.log().matches(joined).count();
            let (log, url) = (proxy.server.log(), member.endpoint().url());
            let is_followed =
                log.rfind(&format!("{joined} {url}")) > log.rfind(&format!("; etcd at {url}"));
            let goal = connected() + usize::from(is_followed);
            member.heal();
            member.cut();
            eventually("two members", async || same(connected() >= goal, true)).await;
        }
    }
    second.kill();
    for number in 0..10 {
        let create = Request::post(
            "/api/v1/namespaces/default/secrets",
            &named(&format!("s{number}")),
        );
        proxy.answers(create, 201).await;
    }
    let tally = traffic.finish().await;
    assert_eq!((tally.resumes, tally.relists), (0, 0));
}
