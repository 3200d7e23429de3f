//! Nobody gains a right through the proxy, and no secret leaves it.

mod audit;
mod chains;
mod decisions;
mod differential;
mod impersonation;
mod leaks;
mod paths;
mod revocation;
mod rotation;
mod sharing;
mod webhooks;
mod widening;

use std::time::{Duration, Instant};

use crate::support::*;

/// What two servers must agree on: the status, and which objects a success shows.
async fn verdict(api: &Api, request: &Request) -> (u16, Vec<String>, bool) {
    let is_hit = |cache_status: &str| Hit.check(cache_status).is_ok();
    if request.target.contains("watch") {
        let watch = in_time(request, api.client.watch(request)).await.unwrap();
        let is_hit = is_hit(watch.header("cache-status"));
        return (watch.status.as_u16(), Vec::new(), is_hit);
    }
    let reply = api.send(request).await;
    let shown = match reply.json() {
        Ok(list) if list.get("items").is_some() => names(&reply),
        Ok(object) => vec![object.name().to_owned()],
        Err(_) => Vec::new(),
    };
    let is_hit = is_hit(reply.header("cache-status"));
    (reply.status.as_u16(), shown, is_hit)
}

/// Asserts that both routes decide alike. Returns the status, and whether the cache answered.
async fn same_verdict(who: &str, pair: &Pair, request: &Request) -> (u16, bool) {
    // The apiserver's own authorizers and cache may lag behind the test's writes.
    eventually(format!("{who}: {request}"), async || {
        let (status, shown, is_hit) = verdict(&pair.proxied, request).await;
        let direct = verdict(&pair.direct, request).await;
        // Rights only grow meanwhile. Waiting would let a wrongly kept decision expire unseen.
        assert!(
            status != 200 || !matches!(direct.0, 401 | 403),
            "{who} is refused {request} by the apiserver alone"
        );
        same((status, shown), (direct.0, direct.1)).map(|()| (status, is_hit))
    })
    .await
}

/// A proxy that accepts the control plane's client certificates.
fn with_certificates() -> ProxyOptions {
    ProxyOptions {
        client_certificates: true,
        ..ProxyOptions::default()
    }
}

fn only(name: &str, rule: Value) -> Value {
    rule.with("resourceNames", [name])
}

fn node_certificate(cluster: &Cluster, node: &str) -> Credential {
    let name = format!("system:node:{node}");
    cluster.plane.certificate(&name, &["system:nodes"]).unwrap()
}

/// Asserts that no read which begins `limit` from now, or later, is allowed.
async fn assert_denied_within(limit: Duration, caller: &Api, read: &Request) {
    let start = Instant::now();
    eventually("the denial", async || {
        let began = start.elapsed();
        let status = caller.send(read).await.status;
        assert!(status == 403 || began < limit, "{status} after {began:?}");
        same(status, 403)
    })
    .await;
}

/// The same, told the apiserver's chain of authorizers unless `modes` is empty.
fn with_modes(modes: &str) -> ProxyOptions {
    let flag = (!modes.is_empty()).then(|| format!("--authorization-mode={modes}"));
    ProxyOptions {
        args: flag.into_iter().collect(),
        ..with_certificates()
    }
}

/// More different reads than it takes for the proxy to review their whole scope.
const NAMES: [&str; 5] = ["a", "b", "c", "d", "e"];

/// A new namespace with a ConfigMap for each of `names`.
async fn namespace_with(cluster: &Cluster, names: &[impl AsRef<str>]) -> Namespace {
    let ns = cluster.namespace().await;
    for name in names {
        cluster
            .create(ns.config_maps(), config_map(name.as_ref()))
            .await;
    }
    ns
}

fn get(ns: &Namespace, name: &str) -> Request {
    Request::get(format!("{}/{name}", ns.config_maps())).at("0")
}

fn list(ns: &Namespace) -> Request {
    Request::get(ns.config_maps()).at("0")
}

/// The token in a credential, as a header has it.
fn bearer(credential: &Credential) -> String {
    let Credential::Token(token) = credential else {
        panic!("not a token");
    };
    format!("Bearer {token}")
}

/// Repeats `reads`, which must be hits, for longer than a decision is kept when in doubt.
async fn outlast_brief_decisions(caller: &Api, reads: &[Request]) {
    let start = Instant::now();
    eventually("brief decisions to end", async || {
        let have_ended = start.elapsed() > Duration::from_millis(600);
        for read in reads {
            caller.warm(read).await;
        }
        same(have_ended, true)
    })
    .await;
}

/// Waits until the proxy keeps decisions for their full time, which it does not as it starts.
async fn settle(proxy: &Veil<'_>, read: Request) {
    eventually("decisions to be kept", async || {
        proxy.warm(&read).await;
        let before = proxy.counted("reviews_total", &[]).await;
        outlast_brief_decisions(proxy, std::slice::from_ref(&read)).await;
        same(proxy.counted("reviews_total", &[]).await, before)
    })
    .await;
}

/// Waits until the proxy holds the present state of the object at `path`, or of its absence.
async fn arrival(proxy: &Veil<'_>, path: &str) {
    let (collection, name) = path.rsplit_once('/').unwrap();
    let list = Request::get(collection).fields(format!("metadata.name={name}"));
    let present = proxy.direct.json(&list).await["items"].take();
    eventually(format!("news of {path}"), async || {
        let held = proxy.warm(list.clone().at("0")).await;
        same(&held.json()?["items"], &present)
    })
    .await;
}

/// What `status` gives as the cause, or `None` if it says that decisions are shared.
async fn why_unshared(proxy: &Veil<'_>) -> Option<String> {
    let status = proxy.admin_port().json("/status").await;
    let cause = status["unsharedCause"].as_str().map(str::to_owned);
    assert_eq!(status["decisionsShared"], cause.is_none());
    cause
}

/// Whether a shared decision answers `read`, with no review of any kind.
async fn is_free(proxy: &Veil<'_>, caller: &Api, read: &Request) -> bool {
    let counts = async || {
        let shared = proxy.counted("shared_decisions_total", &[]).await;
        (shared, proxy.counted("reviews_total", &[]).await)
    };
    let (shared, reviews) = counts().await;
    assert_eq!(caller.send(read).await.status, 200);
    counts().await == (shared + 1, reviews)
}

/// Enough callers for sharing to last a minute. Each makes `read` once, whatever it gets.
async fn crowd(anonymous: &Api, signer: &Signer, account: &Value, read: &Request) {
    for _ in 0..70 {
        let token = format!("Bearer {}", signer.sign(&claims(account, &[])));
        anonymous
            .send(read.clone().header("authorization", token))
            .await;
    }
}

/// A review that anyone may create.
fn review() -> Request {
    let spec = json!({"spec": {"resourceAttributes": {"verb": "list", "resource": "pods"}}});
    Request::post(
        "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews",
        &spec,
    )
}

const SECOND: Duration = Duration::from_secs(1);
const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1";
