//! Nobody gains a right through the proxy, and no secret leaves it.

mod audit;
mod decisions;
mod leaks;
mod paths;
mod rotation;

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
