//! What one user or address may hold at once.

use super::{assert_refusal, connect, head, limited};
use crate::support::*;

const CREATE: &str = "POST /api/v1/namespaces/default/configmaps";

#[tokio::test]
async fn a_user_at_the_limit_on_watches_holds_up_nobody_else() {
    let cluster = cluster().await;
    let (proxy, ns) = (
        limited(json!({"watchesPerUser": 2})).await,
        cluster.namespace().await,
    );
    let noisy = cluster
        .user_with(Some(&ns), &[rule("list watch", "pods secrets")])
        .await;
    let (caller, list) = (
        proxy.called_by(&noisy.credential),
        Request::get(ns.pods()).at("0"),
    );
    let cached = caller.watch(&list).await;
    let _forwarded = caller.watch(Request::get(ns.path("secrets")).at("0")).await;

    let watch = list.clone().watching().query("timeoutSeconds", "1");
    let refusal = caller.send(&watch).await;
    assert_refusal(&refusal, 429, "watchesPerUser is 2");
    assert_eq!(refusal.header("retry-after"), "1");
    // Nor does another spelling of the header make another user.
    let respelled = format!("bEARER {} x", cluster.plane.token(&noisy.name));
    let respelled = watch.clone().header("authorization", respelled);
    let refusal = proxy
        .called_by(&Credential::Anonymous)
        .send(respelled)
        .await;
    assert_refusal(&refusal, 429, "watchesPerUser");

    caller.json(&list).await;
    proxy.watch(&list).await;
    drop(cached);
    caller.answers(watch, 200).await;
}

#[tokio::test]
async fn a_users_open_requests_are_limited_in_number_and_size() {
    let cluster = cluster().await;
    let limits = json!({"requestsPerUser": 2, "requestBytesPerUser": "1Mi", "clientTimeout": "5m"});
    let proxy = limited(limits).await;
    for (sizes, limit) in [
        (&[10, 10][..], "requestsPerUser is 2"),
        (&[2 << 20], "requestBytesPerUser"),
    ] {
        let noisy = cluster.user();
        let (caller, token) = (
            proxy.called_by(&noisy.credential),
            cluster.plane.token(&noisy.name),
        );
        caller.json("/version").await;
        let mut unfinished = Vec::new();
        // One of these may itself be refused, while the probe has a slot.
        let refusal = eventually(limit, async || {
            for size in sizes {
                unfinished.push(connect(&proxy, &head(CREATE, &token, *size)).await);
            }
            let reply = caller.send("/version").await;
            same(reply.status, 429).map(|()| reply)
        });
        assert_refusal(&refusal.await, 429, limit);
        proxy.json("/version").await;
        drop(unfinished);
        caller.answers("/version", 200).await;
    }
}

#[tokio::test]
async fn made_up_tokens_share_one_limit_and_spare_known_users() {
    let proxy = limited(json!({"requestsPerUser": 3, "clientTimeout": "5m"})).await;
    proxy.json("/version").await;
    let mut unfinished = Vec::new();
    let refusal = eventually("the address's limit", async || {
        unfinished.push(connect(&proxy, &head(CREATE, &unique("made-up"), 10)).await);
        let unauthenticated = proxy.called_by(&Credential::Token(unique("made-up")));
        let reply = unauthenticated.send("/version").await;
        same(reply.status, 429).map(|()| reply)
    });
    assert_refusal(&refusal.await, 429, "requestsPerUser is 3");
    proxy.json("/version").await;
}

#[tokio::test]
async fn a_connection_past_a_limit_is_told_which() {
    let cluster = cluster().await;
    for limit in ["connections", "connectionsPerAddress"] {
        let proxy = limited(json!({limit: 2, "clientTimeout": "5m"})).await;
        proxy.json("/version").await;
        let second = connect(&proxy, "").await;
        let new_client = Api::speaking(Protocol::Http1, proxy.endpoint(), &cluster.plane.admin());
        assert_refusal(
            &new_client.send("/version").await,
            429,
            &format!("{limit} is 2"),
        );
        proxy.json("/version").await;
        drop(second);
        new_client.answers("/version", 200).await;
    }
}
