//! Passing a request and its reply through untouched, upgrades included.

use http::request::Parts;
use http::{Response, StatusCode};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;

use crate::body::Body;
use crate::error::Result;
use crate::identity::Caller;
use crate::limits::Seat;
use crate::proxy::Proxy;

/// Both ends of an upgraded request, to be joined once the reply has gone out.
#[derive(Clone)]
pub struct Tunnel {
    client: OnUpgrade,
    upstream: OnUpgrade,
}

impl Tunnel {
    pub async fn run(self, _seat: Seat) {
        if let Ok((client, upstream)) = tokio::try_join!(self.client, self.upstream) {
            let (mut client, mut upstream) = (TokioIo::new(client), TokioIo::new(upstream));
            // Either side may hang up in any way; there is nobody left to tell.
            let _ = tokio::io::copy_bidirectional(&mut client, &mut upstream).await;
        }
    }
}

/// Sends the request to `path` as its caller. The proxy sets no time limit of its own.
pub async fn forward_to(
    proxy: &Proxy,
    caller: &Caller,
    head: &Parts,
    path: &str,
    body: Body,
) -> Result<Response<Body>> {
    let sent = (head.method.clone(), path, head.headers.clone());
    let mut response = proxy.upstream.send(&caller.credentials, sent, body).await?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS
        && let Some(client) = head.extensions.get::<OnUpgrade>().cloned()
    {
        let upstream = hyper::upgrade::on(&mut response);
        response
            .extensions_mut()
            .insert(Tunnel { client, upstream });
    }
    Ok(response)
}

/// Sends the request as it came, as its caller.
pub async fn forward(
    proxy: &Proxy,
    caller: &Caller,
    head: &Parts,
    body: Body,
) -> Result<Response<Body>> {
    let path = head.uri.path_and_query().map_or("/", |path| path.as_str());
    forward_to(proxy, caller, head, path, body).await
}
