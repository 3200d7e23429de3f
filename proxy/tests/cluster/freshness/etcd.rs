//! The proof from etcd, over TLS. A fresh get is a hit by that proof alone, so it tells which is used.

use etcd_client::{Certificate, ConnectOptions, Identity, TlsOptions};

use crate::support::*;

const QUIET: &str = "/api/v1/namespaces/default/serviceaccounts/quiet";
const ABSENT: &str = "/api/v1/namespaces/default/podtemplates/absent";

#[tokio::test]
async fn etcd_is_trusted_only_where_and_while_it_holds_the_resource() {
    let options = Options {
        etcd_tls: true,
        ..Options::default()
    };
    let cluster = Cluster::private_with(options).await;
    for name in ["quiet", "second"] {
        (cluster.create("/api/v1/namespaces/default/serviceaccounts", named(name))).await;
    }
    it_outlasts_a_lost_member_compaction_and_a_restart(&cluster).await;
    a_wrong_prefix_is_not_trusted(&cluster).await;
    a_wrong_cluster_is_not_trusted(&cluster).await;
    a_resource_that_is_kept_in_another_etcd_is_not_trusted(&cluster).await;
}

fn with_flags(args: Vec<String>) -> ProxyOptions {
    ProxyOptions {
        args,
        ..ProxyOptions::default()
    }
}

async fn etcd_client(cluster: &Cluster) -> etcd_client::Client {
    let authority = cluster.plane.authority();
    let own = authority.client("test", &[]).unwrap();
    let tls = TlsOptions::new()
        .ca_certificate(Certificate::from_pem(authority.pem()))
        .identity(Identity::from_pem(own.cert_pem, own.key_pem));
    let (url, options) = (cluster.plane.etcd().endpoint().url(), ConnectOptions::new());
    etcd_client::Client::connect([url], Some(options.with_tls(tls)))
        .await
        .unwrap()
}

async fn it_outlasts_a_lost_member_compaction_and_a_restart(cluster: &Cluster) {
    let etcd = cluster.plane.etcd();
    let mut members = Vec::new();
    for _ in 0..3 {
        members.push(Relay::to(etcd.endpoint()).await);
    }
    members[0].down();
    let urls: Vec<_> = members.iter().map(|it| it.endpoint().url()).collect();
    let proxy = (cluster.proxy_with(with_flags(etcd.flags_for(&urls.join(","))))).await;
    let traffic = Traffic::start(cluster, &proxy).await;
    let is_proven = async || {
        traffic
            .until("gets proven by etcd", 10, |it| it.get_hits)
            .await;
        assert_eq!(proxy.agree(QUIET, Hit).await.status, 200);
        assert_eq!(proxy.agree(ABSENT, Hit).await.status, 404);
    };
    is_proven().await;

    members[1].black_hole();
    members[1].hold();
    is_proven().await;

    members.iter().for_each(Relay::down);
    proxy.agree(QUIET, Forwarded).await;
    let page = cluster.json("/api/v1/serviceaccounts?limit=1").await;
    traffic.flows().await;
    let now = cluster.json("/api/v1/namespaces?limit=1").await;
    let revision = now.version().parse().unwrap();
    etcd_client(cluster)
        .await
        .compact(revision, None)
        .await
        .unwrap();
    members[2].heal();
    is_proven().await;
    what_was_compacted_gets_the_apiservers_410(&proxy, &page).await;

    etcd.restart().await.unwrap();
    is_proven().await;
    cluster
        .patch(QUIET, json!({}).labelled("after", "restart"))
        .await;
    assert_eq!(proxy.json(QUIET).await.label("after"), Some("restart"));
    traffic.finish().await;
}

/// In a representation whose store is younger than the page, and so cannot serve it.
async fn what_was_compacted_gets_the_apiservers_410(proxy: &Pair, page: &Value) {
    let accounts = Request::get("/api/v1/serviceaccounts").accept(PROTOBUF);
    proxy.warm(&accounts).await;
    let token = page["metadata"]["continue"].as_str().unwrap();
    let exact = (accounts.clone().at(page.version())).query("resourceVersionMatch", "Exact");
    for read in [exact, accounts.query("continue", token).at("0")] {
        // An apiserver that holds a snapshot of its own may still answer.
        let status = proxy.agree(&read, Forwarded).await.status;
        assert!(status == 410 || status == 200, "{read}: {status}");
    }
}

async fn assert_untrusted(proxy: &Veil<'_>, get: &str, why: &str) {
    let plural = get.rsplit('/').nth(1).unwrap();
    let verdict = format!("not trusting etcd for {plural}/v1: {why}");
    eventually(&verdict, async || {
        proxy.send(get).await;
        same(proxy.server.log().contains(&verdict), true)
    })
    .await;
    eventually("a forwarded read", async || {
        same(
            proxy.send(get).await.header("cache-status"),
            "kubeveil; fwd=bypass; detail=unproven",
        )
    })
    .await;
}

/// Even one that holds the very same keys, as another cluster's in this etcd would.
async fn a_wrong_prefix_is_not_trusted(cluster: &Cluster) {
    let mut client = etcd_client(cluster).await;
    for key in ["namespaces/default", "serviceaccounts/default/quiet"] {
        client
            .put(format!("/other/{key}"), "{}", None)
            .await
            .unwrap();
    }
    let mut flags = cluster.plane.etcd().flags();
    flags.push("--etcd-prefix=/other".into());
    let proxy = cluster.proxy_with(with_flags(flags)).await;
    assert_untrusted(&proxy, QUIET, "what etcd has under /other/serviceaccounts/").await;
    assert_untrusted(&proxy, ABSENT, "what etcd has under /other/namespaces/").await;
}

async fn a_wrong_cluster_is_not_trusted(cluster: &Cluster) {
    let other = crate::support::cluster().await;
    let proxy = other
        .proxy_with(with_flags(cluster.plane.etcd().flags()))
        .await;
    for get in ["/api/v1/namespaces/default", ABSENT] {
        assert_untrusted(&proxy, get, "").await;
    }
}

/// The ConfigMaps from before the move are still in the first etcd.
async fn a_resource_that_is_kept_in_another_etcd_is_not_trusted(cluster: &Cluster) {
    let second = cluster.plane.start_etcd().await.unwrap();
    let moved =
        ["configmaps", "podtemplates"].map(|it| format!("/{it}#{}", second.endpoint().url()));
    let flags = [format!("--etcd-servers-overrides={}", moved.join(","))];
    let apiserver = cluster.plane.start_apiserver(&flags).await.unwrap();
    let flags = with_flags(cluster.plane.etcd().flags());
    let proxy = cluster.proxy_via(apiserver.endpoint(), flags).await;

    let direct = Api::new(apiserver.endpoint(), &cluster.plane.admin());
    let traffic = Traffic::start(&direct, &proxy).await;
    proxy.agree(QUIET, Hit).await;
    // Only a lone get tells, since one among other reads may share their proof from the API.
    traffic.finish().await;
    for get in ["/api/v1/namespaces/default/configmaps/absent", ABSENT] {
        assert_untrusted(&proxy, get, "the apiserver keeps it in another etcd").await;
    }
}
