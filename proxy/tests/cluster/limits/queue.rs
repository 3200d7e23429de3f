//! The fair queue before the apiserver.

use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;

use super::assert_refusal;
use crate::support::*;

const FLOOD: &str = "labelSelector=flood";

#[tokio::test]
async fn a_user_has_few_costly_lists_in_flight_whatever_its_tokens_and_holds_up_nothing_else() {
    let cluster = cluster().await;
    let ns = cluster.namespace().await;
    let tap = Tap::on("secrets", cluster.plane.apiserver().endpoint()).await;
    let proxy = cluster
        .proxy_via(tap.endpoint(), ProxyOptions::default())
        .await;
    let agents = cluster.daemon_set(&ns, 6).await;
    let rights = [rule(
        "get list watch",
        "secrets configmaps leases.coordination.k8s.io",
    )];
    cluster
        .grant("User", &agents.user, Some(&ns), &rights)
        .await;
    let callers = Vec::from_iter(agents.pods.iter().map(|it| proxy.called_by(&it.1)));
    let secrets = ns.path("secrets");
    for name in ["a", "b"] {
        let large = named(name).with("stringData.key", "x".repeat(600_000));
        cluster.create(&secrets, large).await;
    }
    callers[0].json(&secrets).await;

    tap.hold_lists(&[FLOOD]);
    let list = Request::get(&secrets)
        .labels("flood")
        .query("timeout", "2s");
    let flood = || FuturesUnordered::from_iter(callers.iter().map(|it| it.send(&list)));
    // So many get 429, and the others are held on their way.
    let refused = async |count| {
        let mut flood = flood();
        for _ in 0..count {
            let reply = flood.next().await.unwrap();
            assert_refusal(&reply, 429, "queue");
            assert_eq!(reply.header("retry-after"), "1");
        }
        flood
    };
    let held = refused(4).await;
    assert_eq!(tap.requests(FLOOD).len(), 2);

    let leases = ns.path_in("coordination.k8s.io/v1", "leases");
    for path in [format!("{secrets}/a"), ns.config_maps(), leases] {
        callers[0].json(path).await;
    }
    callers[0].watch(Request::get(&secrets).at("0")).await;
    proxy.json(&secrets).await;

    // Their clients have timed out, so now one at a time is let through.
    drop(held);
    eventually("the proxy to see them go", async || {
        let top = proxy.admin_port().json("/top").await;
        let is_flood = |it: &&Value| {
            it["user"] == agents.user && it["verb"] == "list" && it["resource"] == "secrets"
        };
        let row = top["callers"]
            .as_array()
            .unwrap()
            .iter()
            .find(is_flood)
            .unwrap();
        same([&row["forwarded"], &row["throttled"]], [3, 4])
    })
    .await;
    let held = refused(5).await;
    assert_eq!(tap.requests(FLOOD).len(), 3);
    assert_eq!(
        proxy
            .counted("throttled_requests_total", &["limit=queue"])
            .await,
        9
    );

    // With time to wait, none is refused.
    tap.hold_lists(&[]);
    drop(held);
    join_all(callers.iter().map(|it| it.json(&secrets))).await;
}
