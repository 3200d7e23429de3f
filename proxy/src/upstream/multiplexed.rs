//! HTTP/2 connections that watches share. Another is opened when all are at the server's limit.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use http::uri::Authority;
use http::{Request, Response, Uri};

use hyper::client::conn::http2::{self, SendRequest};
use hyper_util::client::legacy::connect::Connection as _;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tower::ServiceExt;

use super::transport::Connector;
use crate::body::{self, Body, BoxError};

const MAX_STREAMS: usize = 1000;
/// What the apiserver may send ahead to a watch whose client does not read.
const STREAM_WINDOW: u32 = 128 << 10;
/// More than all streams together can use, so a stalled one holds up no other.
const CONNECTION_WINDOW: u32 = 1 << 30;
/// A silent server is noticed within twice this.
const PING: Duration = Duration::from_secs(15);
/// A connection stays open this long for later watches, and then for as long as it has one.
const KEEP: Duration = Duration::from_secs(30);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(15);
/// A watch that has been refused for this long gets a connection that nobody else can end.
const REFUSED_FOR: Duration = Duration::from_secs(2);
pub const MAX_HEADER_LIST: u32 = 1 << 20;

struct Connection {
    sender: SendRequest<Body>,
    max_streams: usize,
    /// Each open stream holds a clone.
    streams: Arc<()>,
}

/// One stream's place on a connection.
struct Slot(
    Arc<Connection>,
    #[expect(dead_code, reason = "only counted")] Arc<()>,
);

#[derive(Default)]
struct Server {
    connections: Mutex<Vec<Weak<Connection>>>,
    /// Held while one is opened. True if the server does not speak HTTP/2.
    lacks_http2: tokio::sync::Mutex<bool>,
}

pub struct Multiplexed {
    connector: Connector,
    servers: Mutex<HashMap<Option<Authority>, Arc<Server>>>,
}

/// Whether the server has not looked at the stream, or was never sent it.
fn was_refused(error: &hyper::Error) -> bool {
    let mut causes = anyhow::Chain::new(error).filter_map(|it| it.downcast_ref::<h2::Error>());
    error.is_canceled()
        || error.is_closed()
        || causes.any(|it| it.is_go_away() || it.reason() == Some(h2::Reason::REFUSED_STREAM))
}

impl Server {
    fn free_slot(&self) -> Option<Slot> {
        let mut connections = self.connections.lock();
        connections.retain(|it| it.upgrade().is_some_and(|it| !it.sender.is_closed()));
        let mut open = connections.iter().filter_map(Weak::upgrade);
        let free = open.find(|it| Arc::strong_count(&it.streams) <= it.max_streams)?;
        Some(Slot(free.clone(), free.streams.clone()))
    }
}

impl Multiplexed {
    pub fn new(connector: Connector) -> Self {
        let servers = Mutex::default();
        Self { connector, servers }
    }

    /// Makes the next watches connect anew. Those that are open go on.
    pub fn forget_connections(&self) {
        self.servers.lock().clear();
    }

    /// Sends a request with no body. `None` if it must go by HTTP/1.1.
    ///
    /// Any caller's 401 makes the apiserver take no more streams on that connection. So a stream
    /// that it has not looked at is sent again, however often.
    pub async fn request(&self, request: &Request<()>) -> Result<Option<Response<Body>>, BoxError> {
        let authority = request.uri().authority().cloned();
        let server = self.servers.lock().entry(authority).or_default().clone();
        let deadline = Instant::now() + REFUSED_FOR;
        while Instant::now() < deadline
            && let Some(slot) = self.slot(&server, request.uri()).await?
        {
            let outgoing = request.clone().map(|()| body::full(""));
            let error = match slot.0.sender.clone().send_request(outgoing).await {
                Ok(reply) => return Ok(Some(reply.map(|it| body::holding(body::boxed(it), slot)))),
                Err(error) => error,
            };
            (server.connections.lock()).retain(|it| it.as_ptr() != Arc::as_ptr(&slot.0));
            if !was_refused(&error) {
                return Err(error.into());
            }
        }
        Ok(None)
    }

    async fn slot(&self, server: &Server, uri: &Uri) -> Result<Option<Slot>, BoxError> {
        if let Some(slot) = server.free_slot() {
            return Ok(Some(slot));
        }
        // The time counts from here, or those who queue behind a dead server would each wait anew.
        let connect = async {
            let mut lacks_http2 = server.lacks_http2.lock().await;
            let free = server.free_slot();
            if free.is_some() || *lacks_http2 {
                return Ok(free);
            }
            let Some(connection) = self.connect(uri).await? else {
                *lacks_http2 = true;
                return Ok(None);
            };
            let slot = Slot(connection.clone(), connection.streams.clone());
            server.connections.lock().push(Arc::downgrade(&connection));
            tokio::spawn(async move {
                sleep(KEEP).await;
                drop(connection);
            });
            Ok(Some(slot))
        };
        timeout(HANDSHAKE_TIMEOUT, connect).await?
    }

    async fn connect(&self, uri: &Uri) -> Result<Option<Arc<Connection>>, BoxError> {
        if uri.scheme_str() != Some("https") {
            return Ok(None);
        }
        let socket = self.connector.clone().oneshot(uri.clone()).await?;
        if !socket.connected().is_negotiated_h2() {
            return Ok(None);
        }
        let (sender, mut connection) = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .initial_max_send_streams(0)
            .max_header_list_size(MAX_HEADER_LIST)
            .keep_alive_interval(PING)
            .keep_alive_timeout(PING)
            .keep_alive_while_idle(true)
            .handshake(socket)
            .await?;
        // hyper has no notice for the server's settings, which follow the handshake at once.
        while connection.current_max_send_streams() == 0 {
            if let Ok(ended) = timeout(Duration::from_millis(1), &mut connection).await {
                ended?;
                return Err("the server closed a new connection".into());
            }
        }
        let max_streams = connection.current_max_send_streams().min(MAX_STREAMS);
        tokio::spawn(connection);
        Ok(Some(Arc::new(Connection {
            sender,
            max_streams,
            streams: Arc::default(),
        })))
    }
}
