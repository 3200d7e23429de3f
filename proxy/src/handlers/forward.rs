//! Passing a request and its reply through untouched, upgrades included.

use http::request::Parts;
use http::{Response, StatusCode};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio_util::io::InspectWriter;

use crate::auth::Caller;
use crate::body::Body;
use crate::handlers::error::Result;
use crate::handlers::limits::InFlight;
use crate::upstream::Upstream;

/// Both ends of an upgraded request, to be joined once the reply has gone out.
#[derive(Clone)]
pub struct Tunnel {
    client: OnUpgrade,
    upstream: OnUpgrade,
    pub(super) in_flight: Option<InFlight>,
}

impl Tunnel {
    /// `on_sent` sees what goes to the client.
    pub async fn run(self, on_sent: impl FnMut(&[u8])) {
        if let Ok((client, upstream)) = tokio::try_join!(self.client, self.upstream) {
            let mut client = InspectWriter::new(TokioIo::new(client), on_sent);
            let mut upstream = TokioIo::new(upstream);
            // Either side may hang up in any way; there is nobody left to tell.
            let _ = tokio::io::copy_bidirectional(&mut client, &mut upstream).await;
        }
    }
}

/// Sends the request as its caller, to `path` if that is given. The proxy sets no time limit of its own.
pub async fn forward(
    upstream: &Upstream,
    caller: &Caller,
    head: &Parts,
    path: Option<&str>,
    body: Body,
) -> Result<Response<Body>> {
    let path = path.unwrap_or_else(|| head.uri.path_and_query().map_or("/", |it| it.as_str()));
    let sent = (head.method.clone(), path, head.headers.clone());
    let mut response = upstream.send(&caller.credentials, sent, body).await?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS
        && let Some(client) = head.extensions.get::<OnUpgrade>().cloned()
    {
        let upstream = hyper::upgrade::on(&mut response);
        response.extensions_mut().insert(Tunnel {
            client,
            upstream,
            in_flight: None,
        });
    }
    Ok(response)
}
