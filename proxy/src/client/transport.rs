//! Connections to the apiserver, with and without the proxy's own credentials.
//!
//! Watches share HTTP/2 connections. Other requests use HTTP/1.1, one connection each while they
//! last, so that no GOAWAY can strand a write. A feed has an HTTP/2 connection to itself.

use std::future::{Ready, ready};
use std::io;
use std::sync::Arc;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use arc_swap::ArcSwap;
use futures::FutureExt;
use futures::future::BoxFuture;
use http::{HeaderMap, Request, Response, Uri};
use hyper_rustls::{
    FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder, MaybeHttpsStream,
};
use hyper_util::client::legacy::ResponseFuture;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use kube_client::client::ConfigExt;
use kube_client::client::middleware::{AuthLayer, ExtraHeadersLayer};
use kube_client::config::AuthInfo;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tower::util::BoxCloneSyncService;
use tower::{Layer, ServiceExt};

use super::kubeconfig::Loaded;
use super::multiplexed::Multiplexed;
use super::socket::{LastHeard, Socket};
use crate::base::body::{Body, BoxError};
use crate::base::descriptors::DESCRIPTORS;

type Tcp = BoxCloneSyncService<Uri, TokioIo<TcpStream>, BoxError>;
pub type Connector =
    BoxCloneSyncService<Uri, Socket<MaybeHttpsStream<TokioIo<TcpStream>>>, BoxError>;
type Client = hyper_util::client::legacy::Client<Connector, Body>;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Below the idle time-outs of the apiserver (90 s) and of common balancers (60 s), so that a
/// write is not sent into a connection that the other side is closing.
const IDLE_TIMEOUT: Duration = Duration::from_secs(45);
const PING_INTERVAL: Duration = Duration::from_secs(5);
const PING_TIMEOUT: Duration = Duration::from_secs(10);
/// What is read ahead for a client that does not read. A reply's head must fit too.
const READ_BUFFER: usize = 128 << 10;

static FOR_CLIENTS: LazyLock<Arc<Semaphore>> =
    LazyLock::new(|| Semaphore::new(DESCRIPTORS.upstream).into());

pub struct Transport {
    /// The servers' URLs, each with its path prefix and without a closing slash.
    pub bases: Vec<String>,
    pub has_prefix: bool,
    /// Presents no certificate, so it can carry a caller's credentials or none.
    pub bare: Pools,
    pub own: Pools,
    /// For the proxy's own requests. Its sockets come from the reserve.
    pub reserved: Pool,
    for_feeds: HttpsConnector<Tcp>,
    auth: Option<AuthLayer>,
    extra_headers: ExtraHeadersLayer,
}

/// The connections with one TLS identity that serve clients.
pub struct Pools {
    pub requests: Pool,
    pub watches: Multiplexed,
}

/// How the connection of a feed shows that it is alive.
pub struct Pings {
    /// After so long in silence, or sooner, the peer is pinged.
    pub interval: Duration,
    pub last_heard: LastHeard,
}

impl Default for Pings {
    fn default() -> Self {
        Self {
            interval: PING_INTERVAL,
            last_heard: LastHeard::new(Instant::now().into()),
        }
    }
}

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
        .http1_max_buf_size(READ_BUFFER);
    builder
}

fn connector(
    https: HttpsConnector<Tcp>,
    is_for_clients: bool,
    last_heard: Option<LastHeard>,
) -> Connector {
    Connector::new(tower::service_fn(move |uri| {
        let (https, last_heard) = (https.clone(), last_heard.clone());
        let connect = async move {
            let mut _descriptor = None;
            if is_for_clients {
                let free = timeout(CONNECT_TIMEOUT, FOR_CLIENTS.clone().acquire_owned()).await;
                _descriptor = Some(
                    free.map_err(|_| io::Error::other("the limit on open files is reached"))??,
                );
            }
            let io = timeout(2 * CONNECT_TIMEOUT, https.oneshot(uri).boxed()).await??;
            Ok(Socket {
                io,
                last_heard,
                _descriptor,
            })
        };
        connect.boxed()
    }))
}

fn tcp(server: &Uri, proxy_url: Option<&str>) -> anyhow::Result<Tcp> {
    let mut direct = HttpConnector::new();
    direct.enforce_http(false);
    direct.set_nodelay(true);
    direct.set_connect_timeout(Some(CONNECT_TIMEOUT));
    direct.set_keepalive(Some(Duration::from_secs(30)));
    let host = server.host().unwrap_or("").trim_matches(['[', ']']);
    let is_local = host == "localhost"
        || host
            .parse()
            .is_ok_and(|ip: std::net::IpAddr| ip.is_loopback());
    let proxy = match proxy_url.filter(|url| !url.is_empty()) {
        Some(url) => Matcher::builder().all(url).build().intercept(server),
        None if is_local => None,
        None => Matcher::from_env().intercept(server),
    };
    let Some(proxy) = proxy else {
        return Ok(Tcp::new(direct.map_err(BoxError::from)));
    };
    if proxy.uri().scheme_str() != Some("http") {
        bail!(
            "the proxy {} is not supported: only http:// is",
            proxy.uri()
        );
    }
    let mut tunnel = Tunnel::new(proxy.uri().clone(), direct);
    if let Some(auth) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(auth.clone());
    }
    Ok(Tcp::new(tunnel.map_err(BoxError::from)))
}

impl Transport {
    /// May run an exec plugin, so call it where blocking is allowed.
    pub fn new(loaded: &Loaded) -> anyhow::Result<Self> {
        let (config, servers) = (&loaded.config, loaded.servers());
        let is_odd = |it: &&Uri| !matches!(it.scheme_str(), Some("https" | "http"));
        if let Some(server) = servers.iter().find(is_odd) {
            bail!("the server {server} must begin with https://");
        }
        let tcp = tcp(&config.cluster_url, loaded.proxy_url.as_deref())?;
        let name = config.tls_server_name.clone().map(TryInto::try_into);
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
            requests: Pool::new(connector(https(tls, false), true, None)),
            watches: Multiplexed::new(connector(https(tls, true), true, None)),
        };
        let mut anonymous = config.clone();
        anonymous.auth_info = AuthInfo::default();
        let own = config.rustls_client_config()?;
        let base = |server: &Uri| server.to_string().trim_end_matches('/').to_owned();
        Ok(Self {
            bases: servers.iter().map(base).collect(),
            has_prefix: (servers.iter()).any(|it| !it.path().trim_matches('/').is_empty()),
            bare: pools(&anonymous.rustls_client_config()?),
            own: pools(&own),
            reserved: Pool::new(connector(https(&own, false), false, None)),
            for_feeds: https(&own, true),
            auth: config.auth_layer()?,
            extra_headers: config.extra_headers_layer()?,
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

    /// Sends `request` with the proxy's own certificate, on a connection of its own.
    pub fn request_alone(&self, request: Request<Body>, pings: &Pings) -> ResponseFuture {
        let heard = Some(pings.last_heard.clone());
        pool()
            .pool_max_idle_per_host(0)
            .http2_keep_alive_interval(pings.interval.min(PING_INTERVAL))
            .http2_keep_alive_timeout(PING_TIMEOUT)
            // hyper counts a connection as idle once its client is dropped, open stream or not.
            .http2_keep_alive_while_idle(true)
            .build(connector(self.for_feeds.clone(), false, heard))
            .request(request)
    }

    /// The headers of the proxy's own identity, with a token that is refreshed as needed.
    pub fn own_headers(&self) -> BoxFuture<'static, Result<Response<HeaderMap>, BoxError>> {
        fn echo(request: Request<String>) -> Ready<Result<Response<HeaderMap>, BoxError>> {
            ready(Ok(Response::new(request.into_parts().0.headers)))
        }
        let echo = self.extra_headers.layer(tower::service_fn(echo));
        match &self.auth {
            Some(auth) => Box::pin(auth.layer(echo).oneshot(Request::new(String::new()))),
            None => Box::pin(echo.oneshot(Request::new(String::new()))),
        }
    }
}
