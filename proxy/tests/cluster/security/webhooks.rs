//! Webhooks that deny single names, and faults that fail reviews but not reads.

use std::net::Ipv4Addr;

use tokio::net::TcpSocket;

use super::widening::assert_exact;
use super::*;

const WEBHOOKS: &str = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";
/// The authorizing webhook lets this user get every ConfigMap but one.
const GETTER: &str = "getter";
const DENIED: &str = "denied";

fn authorize(review: Value) -> Value {
    let asked = &review["spec"]["resourceAttributes"];
    let is_ours = review["spec"]["user"] == GETTER && asked["verb"] == "get";
    let is_denied = asked["name"] == DENIED;
    let status = json!({"allowed": is_ours && !is_denied, "denied": is_ours && is_denied});
    review.with("status", status)
}

#[tokio::test]
async fn reads_agree_with_an_apiserver_that_has_webhooks() {
    let webhook = Stub::webhook(authorize).await;
    let kubeconfig = webhook.endpoint.kubeconfig(&Credential::Anonymous);
    let file = cluster().await.file("webhook", kubeconfig.to_string());
    let cluster = Cluster::private_with(Options {
        users: vec![User::new(GETTER, &[])],
        apiserver_flags: vec![
            // The flag adds to the control plane's own Node and RBAC.
            "--authorization-mode=Webhook".to_owned(),
            "--authorization-webhook-version=v1".to_owned(),
            format!("--authorization-webhook-config-file={}", file.display()),
        ],
        ..Options::default()
    })
    .await;
    a_denied_name_stays_denied(&cluster).await;
    lists_work_while_reviews_fail(&cluster).await;
}

async fn a_denied_name_stays_denied(cluster: &Cluster) {
    let ns = namespace_with(cluster, &[&NAMES[..], &[DENIED]].concat()).await;
    let (allowed, denied) = (
        NAMES.map(|name| get(&ns, name)),
        [get(&ns, DENIED), list(&ns)],
    );
    for modes in ["", "Node,RBAC,Webhook", "Node,RBAC"] {
        let proxy = cluster.proxy_with(with_modes(modes)).await;
        let caller = proxy.called_by(&cluster.plane.user(GETTER));
        assert_exact(modes, &caller, &allowed, &denied).await;
        let is_ignored = proxy
            .server
            .log()
            .contains("--authorization-mode is ignored");
        assert_eq!(is_ignored, modes == "Node,RBAC");
        let cause = why_unshared(&proxy).await.unwrap();
        let asks_for_binding = cause.contains("kubeveil-authorizer-order in the namespace default");
        assert_eq!(asks_for_binding, modes != "Node,RBAC,Webhook", "{cause}");
    }
}

/// Sends everything to `socket` for validation, and returns the configuration's path.
async fn catch_all(cluster: &Cluster, socket: &TcpSocket, failure_policy: &str) -> String {
    let all = ["*"];
    let webhook = json!({
        "name": "all.example.com",
        "clientConfig": {"url": format!("https://{}", socket.local_addr().unwrap())},
        "rules": [{"operations": all, "apiGroups": all, "apiVersions": all, "resources": all}],
        "failurePolicy": failure_policy, "timeoutSeconds": 30,
        "sideEffects": "None", "admissionReviewVersions": ["v1"],
    });
    let name = unique("webhook");
    cluster
        .create(WEBHOOKS, named(&name).with("webhooks", [webhook]))
        .await;
    format!("{WEBHOOKS}/{name}")
}

async fn lists_work_while_reviews_fail(cluster: &Cluster) {
    let ns = namespace_with(cluster, &["shown"]).await;
    let pending = pod("hidden")
        .labelled("kubeveil.io/uninitialized", "true")
        .annotated("kubeveil.io/pending-initializers", "a.example.com");
    cluster.create(ns.pods(), pending).await;
    cluster.create(ns.pods(), pod("shown")).await;
    let rules = [json!({"name": "a.example.com", "resources": ["pods"], "timeout": "1h"})];
    let proxy = cluster.proxy(json!({"initializers": rules})).await;
    let lists = [list(&ns), Request::get(ns.pods()).at("0")];
    let are_hits = async |caller: &Pair| {
        for list in &lists {
            caller.lists(list, Hit, &["shown"]).await;
        }
    };
    are_hits(&proxy).await;
    // If each of these waited for its review, they would not end in time.
    let are_forwarded = async |caller: &Pair| {
        let rounds = async {
            for (round, list) in lists.iter().cycle().take(10).enumerate() {
                assert_eq!(caller.direct.send(list).await.status, 200);
                let reply = caller.send(list).await;
                assert_eq!(reply.status, 200, "{reply:?}");
                assert_eq!(names(&reply), ["shown"]);
                // A forwarded list is an access decision, so later ones need no review.
                let source = if round < lists.len() {
                    Forwarded
                } else {
                    Either
                };
                source.check(reply.header("cache-status")).unwrap();
            }
        };
        in_time("lists without reviews", rounds).await;
    };
    // Each fault meets a caller about whom the proxy knows nothing.
    let new_caller = async || {
        let user = cluster
            .user_with(Some(&ns), &[rule("list", "pods configmaps")])
            .await;
        proxy.called_by(&user.credential)
    };
    // Only a review can make a caller's first list a hit.
    let reviews_are_used = async || {
        eventually("a hit for a new caller", async || {
            let reply = new_caller().await.send(&lists[1]).await;
            Hit.check(reply.header("cache-status"))
        })
        .await;
    };

    // A socket that is bound and does not listen refuses connections.
    let (caller, socket) = (new_caller().await, TcpSocket::new_v4().unwrap());
    socket.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
    let dead = catch_all(cluster, &socket, "Fail").await;
    caller.direct.answers(review(), 500).await;
    are_forwarded(&caller).await;
    cluster.delete(dead).await;
    caller.direct.answers(review(), 201).await;
    are_hits(&caller).await;
    reviews_are_used().await;

    let caller = new_caller().await;
    let hanging = catch_all(cluster, &socket, "Ignore").await;
    let listener = socket.listen(1024).unwrap();
    let _held = eventually("a call of the webhook", async || {
        tokio::select! {
            accepted = listener.accept() => Ok(accepted.unwrap()),
            reply = caller.direct.send(review()) => Err(reply),
        }
    })
    .await;
    are_forwarded(&caller).await;
    cluster.delete(hanging).await;
    are_hits(&caller).await;
    reviews_are_used().await;

    let (caller, bindings) = (new_caller().await, format!("{RBAC}/clusterrolebindings"));
    let path = format!("{bindings}/system:basic-user");
    let binding = cluster.json(&*path).await;
    cluster.delete(path).await;
    caller.direct.answers(review(), 403).await;
    are_forwarded(&caller).await;
    cluster
        .create(bindings, binding.with("metadata.resourceVersion", ""))
        .await;
    are_hits(&caller).await;
    reviews_are_used().await;
}
