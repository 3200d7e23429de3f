//! One client's connection: TLS, HTTP/2 or HTTP/1.1, and its end.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use http::Request;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use tokio::net::TcpStream;

use super::buffered::BufferedSocket;
use super::driver::{Driver, Executor};
use super::{Admission, Peer, Port, Router, Tls, TrackedBody, route};
use crate::body;
use crate::handlers::ApiError;
use crate::request::Accept;

/// hyper reads somewhat past the limits on a request's head, so that a Status can name them.
const READ_HEAD_BYTES: u32 = route::MAX_HEAD_BYTES as u32 + (256 << 10);
const READ_HEADERS: usize = 2 * route::MAX_HEADERS;
/// Clients open another connection when one is full, so this bounds no user.
const MAX_STREAMS: u32 = 1000;

/// Why the proxy ends a connection.
enum End {
    /// Its open requests may finish.
    Polite,
    Stalled,
    /// Its memory is needed.
    Cut,
}

fn http(executor: Executor) -> auto::Builder<Executor> {
    let mut builder = auto::Builder::new(executor);
    (builder.http1())
        .max_buf_size(READ_HEAD_BYTES as usize)
        .max_headers(READ_HEADERS);
    (builder.http2().timer(TokioTimer::new()))
        .max_concurrent_streams(MAX_STREAMS)
        .max_header_list_size(READ_HEAD_BYTES)
        .max_send_buf_size(2 * body::CHUNK)
        .keep_alive_interval(Duration::from_secs(60));
    builder
}

pub(super) async fn serve(
    router: Arc<Router>,
    tls: Arc<Tls>,
    (stream, from, port): (TcpStream, SocketAddr, Port),
    admission: Admission,
) {
    let draining = router.services.shutdown.draining.clone();
    let over_limit = match &admission {
        Admission::Seated { .. } => None,
        Admission::Refused { status, .. } => Some(status),
    };
    let time_limit = *router.services.rules.get().config().limits.client_timeout;
    // Without it, small events would wait for the acknowledgement of earlier ones.
    let _ = stream.set_nodelay(true);
    let handshake = Box::pin(tokio::time::timeout(
        time_limit,
        tls.acceptor().accept(stream),
    ));
    let stream = match draining.run_until_cancelled(handshake).await {
        Some(Ok(Ok(stream))) => stream,
        Some(Ok(Err(error))) => return tracing::debug!(%from, "TLS handshake failed: {error}"),
        _ => return,
    };
    let chain = stream.get_ref().1.peer_certificates().unwrap_or_default();
    let peer = Arc::new(Peer::new(from, tls, chain.to_vec()));
    let socket = BufferedSocket::new(stream);

    let (mut driver, executor) = Driver::new();
    let service = service_fn(|request: Request<Incoming>| {
        let abort =
            (request.version() == http::Version::HTTP_2).then(|| executor.abort_of_next_stream());
        let (router, peer, over_limit) = (router.clone(), peer.clone(), over_limit.cloned());
        // Boxed, so that a watch keeps none of the memory that starting it took.
        Box::pin(async move {
            Ok::<_, route::Unreachable>(match (over_limit, port) {
                (None, Port::Api) => router.handle(peer, abort, request.map(body::boxed)).await?,
                (None, Port::Webhooks) => {
                    Box::pin(router.review(peer, abort, request.map(body::boxed))).await
                }
                (Some(status), _) => ApiError::from(*status)
                    .into_response(&Accept::of(request.headers()))
                    .map(|body| TrackedBody::new(body, peer.begin_request(abort), None, None)),
            })
        })
    });
    let http = http(executor.clone());
    let mut served =
        Box::pin(http.serve_connection_with_upgrades(TokioIo::new(socket.clone()), service));

    let finished = async {
        tokio::select! {
            () = draining.cancelled() => End::Polite,
            () = peer.go_away.cancelled() => End::Polite,
            () = peer.idle(time_limit), if over_limit.is_none() => End::Polite,
            () = peer.has_sent_request(), if over_limit.is_some() => End::Polite,
        }
    };
    let count_stall = || {
        router.services.metrics.dropped_clients.inc();
    };
    let stalled = peer.stalled(time_limit, count_stall).map(|()| End::Stalled);
    let cut = peer.cut.cancelled().map(|()| End::Cut);
    // In such a set they are polled when they are due, and not for each reply and event.
    let mut ends = FuturesUnordered::from_iter([finished.boxed(), stalled.boxed(), cut.boxed()]);
    loop {
        let end = tokio::select! {
            // First, or a busy connection could leave them none of the task's budget.
            biased;
            Some(end) = ends.next() => end,
            () = poll_fn(|cx| driver.poll(cx, served.as_mut(), |cx| socket.send(cx))) => return,
        };
        match end {
            End::Polite => {
                served.as_mut().graceful_shutdown();
                driver.wake_connection();
            }
            End::Cut => return,
            End::Stalled => {
                count_stall();
                return tracing::debug!(%from, "dropping a client that has stalled");
            }
        }
    }
}
