//! Accepting clients: TLS, HTTP/2 and HTTP/1.1, and dropping those who stall.

mod gathered;
mod peer;
mod self_signed;
mod tls;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use http::Request;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use kubeveil_filters::Status;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::task::TaskTracker;

pub use peer::{ClientCertificate, Peer, Tracked};
pub use self_signed::write_private;
pub use tls::{Tls, TlsArgs, crypto_provider};

use crate::body;
use crate::error::Refusal;
use crate::limits::{Kind, Seat};
use crate::proxy::Proxy;
use crate::request::Accept;
use crate::route;

/// hyper reads somewhat past the limits on a request's head, so that a Status can name them.
const READ_HEAD_BYTES: u32 = route::MAX_HEAD_BYTES as u32 + (256 << 10);
const READ_HEADERS: usize = 2 * route::MAX_HEADERS;
/// Clients open another connection when one is full, so this bounds no user.
const MAX_STREAMS: u32 = 1000;
/// Past the limit on connections, this many more are accepted just to be told so.
const REFUSED_CONNECTIONS: usize = 64;

/// Listens with a backlog that takes a herd.
pub fn bind(address: SocketAddr) -> anyhow::Result<TcpListener> {
    let listen = || {
        let socket = match address {
            SocketAddr::V4(_) => TcpSocket::new_v4(),
            SocketAddr::V6(_) => TcpSocket::new_v6(),
        }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(4096)
    };
    listen().with_context(|| format!("cannot listen on {address}"))
}

/// The next connection. Failures pass, such as running out of descriptors.
pub async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            Ok(accepted) => return accepted,
            Err(error) => tracing::warn!("cannot accept a connection: {error}"),
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

/// Serves until the proxy drains and its requests have ended, or their grace period has.
pub async fn serve(proxy: Arc<Proxy>, tls: Arc<Tls>, listener: TcpListener) {
    let connections = TaskTracker::new();
    let refusals = Arc::new(Semaphore::new(REFUSED_CONNECTIONS));
    while let Some((stream, from)) = proxy.draining.run_until_cancelled(accept(&listener)).await {
        let admission = match admit(&proxy, from, connections.len()) {
            Ok(seat) => Admission::Seated { _seat: seat },
            Err(refusal) => match refusals.clone().try_acquire_owned() {
                Ok(_turn) => Admission::Refused {
                    status: Box::new(refusal.status()),
                    _turn,
                },
                Err(_) => continue,
            },
        };
        let served = connection(proxy.clone(), tls.clone(), stream, from, admission);
        connections.spawn(served);
    }
    drop(listener);
    connections.close();
    if (tokio::time::timeout(proxy.grace, connections.wait()).await).is_err() {
        tracing::warn!(
            "cutting {} connections after the grace period",
            connections.len()
        );
    }
}

enum Admission {
    Seated {
        _seat: Seat,
    },
    /// The connection's first request gets `status`, and then it is closed.
    Refused {
        status: Box<Status>,
        _turn: OwnedSemaphorePermit,
    },
}

fn admit(proxy: &Arc<Proxy>, from: SocketAddr, open: usize) -> Result<Seat, Refusal> {
    let rules = proxy.rules();
    let limits = &rules.config().limits;
    if open >= limits.connections.get() {
        return Err(Refusal::Limit("connections", limits.connections.get()));
    }
    Seat::take(proxy, limits, peer::account_of(from), Kind::Connection, 0)
}

async fn connection(
    proxy: Arc<Proxy>,
    tls: Arc<Tls>,
    stream: TcpStream,
    from: SocketAddr,
    admission: Admission,
) {
    let over_limit = match &admission {
        Admission::Seated { .. } => None,
        Admission::Refused { status, .. } => Some(status),
    };
    let patience = *proxy.rules().config().limits.client_timeout;
    // Without it, small events would wait for the acknowledgement of earlier ones.
    let _ = stream.set_nodelay(true);
    let handshake = Box::pin(tokio::time::timeout(
        patience,
        tls.acceptor().accept(stream),
    ));
    let stream = match proxy.draining.run_until_cancelled(handshake).await {
        Some(Ok(Ok(stream))) => stream,
        Some(Ok(Err(error))) => return tracing::debug!(%from, "TLS handshake failed: {error}"),
        _ => return,
    };
    let chain = stream.get_ref().1.peer_certificates().unwrap_or_default();
    let peer = Arc::new(Peer::new(from, tls, chain.to_vec()));
    let owed = gathered::Owed::default();
    let stream = Box::new(gathered::Gathered::new(stream, owed.clone()));

    let service = service_fn(|request: Request<Incoming>| {
        let (proxy, peer, over_limit) = (proxy.clone(), peer.clone(), over_limit.cloned());
        // Boxed, so that a watch keeps none of the memory that starting it took.
        Box::pin(async move {
            Ok::<_, Infallible>(match over_limit {
                None => route::handle(proxy, peer, request.map(body::boxed)).await,
                Some(status) => Refusal::from(*status)
                    .into_response(&Accept::of(request.headers()))
                    .map(|body| Tracked::new(body, peer.begin_request(), None)),
            })
        })
    });
    let mut builder = auto::Builder::new(TokioExecutor::new());
    (builder.http1())
        .max_buf_size(READ_HEAD_BYTES as usize)
        .max_headers(READ_HEADERS);
    (builder.http2().timer(TokioTimer::new()))
        .max_concurrent_streams(MAX_STREAMS)
        .max_header_list_size(READ_HEAD_BYTES)
        .max_send_buf_size(2 * body::CHUNK)
        .keep_alive_interval(Duration::from_secs(60));
    let mut served =
        Box::pin(builder.serve_connection_with_upgrades(TokioIo::new(stream), service));

    let finish = async {
        tokio::select! {
            () = proxy.draining.cancelled() => {}
            () = peer.idle(patience), if over_limit.is_none() => {}
            () = peer.has_asked(), if over_limit.is_some() => {}
        }
    };
    let mut finish = std::pin::pin!(futures::FutureExt::fuse(finish));
    let mut stalled = std::pin::pin!(peer.stalled(patience));
    loop {
        tokio::select! {
            biased;
            _ = std::future::poll_fn(|cx| owed.settle(served.as_mut(), cx)) => return,
            () = &mut finish => served.as_mut().graceful_shutdown(),
            () = &mut stalled => {
                proxy.metrics.dropped_clients.inc();
                return tracing::debug!(%from, "dropping a client that has stalled");
            }
        }
    }
}
