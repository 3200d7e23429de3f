//! Connections to the apiserver, with and without the proxy's own credentials.
//!
//! Watches share HTTP/2 connections. Other requests use HTTP/1.1, one connection each while they
//! last, so that no GOAWAY can strand a write. A feed has an HTTP/2 connection to itself.

use std::sync::{Arc, LazyLock, Weak};
use std::time::Duration;

use anyhow::Context;
use arc_swap::ArcSwap;
use futures::FutureExt;
use http::{HeaderMap, Request, Uri};
use hyper_rustls::{
    FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder, MaybeHttpsStream,
};
use hyper_util::client::legacy::ResponseFuture;

use hyper_util::rt::{TokioExecutor, TokioTimer};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tower::ServiceExt;
use tower::util::BoxCloneSyncService;

use super::dial::{self, CONNECT_TIMEOUT, Dialer, dialer};
use super::headers;
use super::kubeconfig::Loaded;
use super::multiplexed::{MAX_HEADER_LIST, Multiplexed};
use super::socket::Socket;
use super::tls::ServerTrust;
use crate::body::{Body, BoxError};
use crate::memory::descriptors::DESCRIPTORS;
use crate::tls::{certificates, with_key};

pub type Connector = BoxCloneSyncService<Uri, Socket<MaybeHttpsStream<dial::Stream>>, BoxError>;
type Client = hyper_util::client::legacy::Client<Connector, Body>;

/// Below the idle time-outs of the apiserver (90 s) and of common balancers (60 s), so that a
/// write is not sent into a connection that the other side is closing.
const IDLE_TIMEOUT: Duration = Duration::from_secs(45);
const PING_INTERVAL: Duration = Duration::from_secs(5);
const PING_TIMEOUT: Duration = Duration::from_secs(10);
/// What is read ahead for a client that does not read. A reply's head must fit too.
const READ_BUFFER: usize = 128 << 10;
/// The apiserver sends up to 4,096 characters of warnings, each in a header of its own.
const MAX_HEADERS: usize = 4096 + 100;

static FOR_CLIENTS: LazyLock<Arc<Semaphore>> =
    LazyLock::new(|| Semaphore::new(DESCRIPTORS.upstream).into());

pub struct Transport {
    /// The servers' URLs, each with its path prefix and without a closing slash.
    pub bases: Vec<String>,
    pub has_prefix: bool,
    /// The kubeconfig's CAs, in PEM.
    pub authority: Option<Vec<u8>>,
    /// Presents no certificate, so it can carry a caller's credentials or none.
    pub bare: Pools,
    pub own: Pools,
    /// For the proxy's own requests. Its sockets come from the reserve.
    pub reserved: Pool,
    /// When the proxy's own credential expires, if a new one can be had.
    pub expires: Option<jiff::Timestamp>,
    /// Those that state the proxy's own identity.
    pub own_headers: HeaderMap,
    for_feeds: HttpsConnector<Dialer>,
}

/// The connections with one TLS identity that serve clients.
pub struct Pools {
    pub requests: Pool,
    pub watches: Multiplexed,
}

/// The connection of one feed, which its watches use one after another. Pings end it if its peer
/// is silent. It is made anew when the proxy's credentials change.
#[derive(Default)]
pub struct FeedConnection(Mutex<Option<(Weak<Transport>, Client)>>);

/// Kept HTTP/1.1 connections.
pub struct Pool {
    connector: Connector,
    client: ArcSwap<Client>,
}

impl Pool {
    fn new(connector: Connector) -> Self {
        let client = ArcSwap::from_pointee(pool().build(connector.clone()));
        Self { connector, client }
    }

    pub fn request(&self, request: Request<Body>) -> ResponseFuture {
        self.client.load().request(request)
    }

    fn drop_idle(&self) {
        (self.client).store(pool().build(self.connector.clone()).into());
    }
}

fn pool() -> hyper_util::client::legacy::Builder {
    let mut builder = hyper_util::client::legacy::Client::builder(TokioExecutor::new());
    builder
        .timer(TokioTimer::new())
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(IDLE_TIMEOUT)
        .pool_max_idle_per_host((DESCRIPTORS.upstream / 8).clamp(1, 128))
        .http1_max_buf_size(READ_BUFFER)
        .http1_max_headers(MAX_HEADERS)
        .http2_max_header_list_size(MAX_HEADER_LIST);
    builder
}

#[derive(Debug, thiserror::Error)]
#[error("the limit on open files is reached")]
pub struct NoDescriptor;

fn connector(https: HttpsConnector<Dialer>, is_for_clients: bool) -> Connector {
    Connector::new(tower::service_fn(move |uri| {
        let https = https.clone();
        let connect = async move {
            let mut _descriptor = None;
            if is_for_clients {
                let free = timeout(CONNECT_TIMEOUT, FOR_CLIENTS.clone().acquire_owned()).await;
                _descriptor = Some(free.map_err(|_| NoDescriptor)??);
            }
            let io = timeout(2 * CONNECT_TIMEOUT, https.oneshot(uri).boxed()).await??;
            Ok(Socket { io, _descriptor })
        };
        connect.boxed()
    }))
}

impl Transport {
    /// May read the machine's CAs, so call it where blocking is allowed.
    pub fn new(loaded: &Loaded, expires: Option<jiff::Timestamp>) -> anyhow::Result<Self> {
        let (cluster, servers) = (&loaded.cluster, &loaded.servers);
        let first = servers.first().context("there is no server")?;
        let trust = Arc::new(match cluster.insecure_skip_tls_verify {
            Some(true) => ServerTrust(None),
            _ => ServerTrust::of(loaded.authority.as_deref()).context("certificate-authority")?,
        });
        let certificate = loaded.certificate.as_ref().map(|(chain, key)| {
            with_key(certificates(chain).context("client-certificate")?, key).context("client-key")
        });
        let own = trust.config(certificate.transpose()?)?;
        let tcp = dialer(first, cluster.proxy_url.as_deref(), &own)?;
        let name = cluster.tls_server_name.clone().map(TryInto::try_into);
        let name: Option<rustls::pki_types::ServerName<'_>> =
            name.transpose().context("tls-server-name")?;
        let https = |tls: &rustls::ClientConfig, offers_http2: bool| {
            let builder = HttpsConnectorBuilder::new().with_tls_config(tls.clone());
            let builder = match name.clone().map(FixedServerNameResolver::new) {
                Some(name) => builder.https_or_http().with_server_name_resolver(name),
                None => builder.https_or_http(),
            };
            match offers_http2 {
                true => builder.enable_all_versions().wrap_connector(tcp.clone()),
                false => builder.enable_http1().wrap_connector(tcp.clone()),
            }
        };
        let pools = |tls: &rustls::ClientConfig| Pools {
            requests: Pool::new(connector(https(tls, false), true)),
            watches: Multiplexed::new(connector(https(tls, true), true)),
        };
        let base = |server: &Uri| server.to_string().trim_end_matches('/').to_owned();
        Ok(Self {
            bases: servers.iter().map(base).collect(),
            authority: loaded.authority.clone(),
            has_prefix: (servers.iter()).any(|it| !it.path().trim_matches('/').is_empty()),
            bare: pools(&trust.config(None)?),
            expires,
            own: pools(&own),
            reserved: Pool::new(connector(https(&own, false), false)),
            for_feeds: https(&own, true),
            own_headers: headers::of_user(&loaded.user)?,
        })
    }

    /// Makes the next requests connect anew. Those in flight go on.
    pub fn drop_idle_connections(&self) {
        self.reserved.drop_idle();
        for pools in [&self.bare, &self.own] {
            pools.requests.drop_idle();
            pools.watches.forget_connections();
        }
    }
}

impl FeedConnection {
    /// Sends `request` with the proxy's own certificate.
    pub(super) fn request(
        &self,
        transport: &Arc<Transport>,
        request: Request<Body>,
    ) -> ResponseFuture {
        let mut kept = self.0.lock();
        kept.take_if(|(made_by, _)| made_by.as_ptr() != Arc::as_ptr(transport));
        let connect = || {
            let client = pool()
                .pool_idle_timeout(None)
                .http2_keep_alive_interval(PING_INTERVAL)
                .http2_keep_alive_timeout(PING_TIMEOUT)
                .http2_keep_alive_while_idle(true)
                .build(connector(transport.for_feeds.clone(), false));
            (Arc::downgrade(transport), client)
        };
        kept.get_or_insert_with(connect).1.request(request)
    }
}
