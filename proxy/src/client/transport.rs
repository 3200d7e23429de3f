//! Connections to the apiserver, with and without the proxy's own credentials.
//!
//! Forwarded requests use HTTP/1.1, one connection each while they last. So no number of watches
//! can use up a stream limit, no GOAWAY can strand a write, and a client that stops reading holds
//! up nobody else. A feed has an HTTP/2 connection to itself, whose pings notice a silent peer.

use std::future::{Ready, ready};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use arc_swap::ArcSwap;
use futures::future::BoxFuture;
use http::{HeaderMap, Request, Response, Uri};
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::ResponseFuture;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use kube_client::client::ConfigExt;
use kube_client::client::middleware::{AuthLayer, ExtraHeadersLayer};
use kube_client::config::AuthInfo;
use tokio::net::TcpStream;
use tower::util::BoxCloneSyncService;
use tower::{Layer, ServiceExt};

use super::heard::{Heard, LastHeard};
use super::kubeconfig::Loaded;
use crate::base::body::{Body, BoxError};

type Tcp = BoxCloneSyncService<Uri, TokioIo<TcpStream>, BoxError>;
type Client = hyper_util::client::legacy::Client<HttpsConnector<Tcp>, Body>;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Below the idle time-outs of the apiserver (90 s) and of common balancers (60 s), so that a
/// write is not sent into a connection that the other side is closing.
const IDLE_TIMEOUT: Duration = Duration::from_secs(45);
const PING_INTERVAL: Duration = Duration::from_secs(5);
const PING_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Transport {
    /// The server's URL, with its path prefix and without a closing slash.
    pub base: String,
    pub has_prefix: bool,
    /// Presents no certificate, so it can carry a caller's credentials or none.
    pub bare: Pool,
    pub own: Pool,
    for_feeds: HttpsConnector<Tcp>,
    auth: Option<AuthLayer>,
    extra_headers: ExtraHeadersLayer,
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

/// Kept connections with one TLS identity.
pub struct Pool {
    connector: HttpsConnector<Tcp>,
    client: ArcSwap<Client>,
}

impl Pool {
    fn new(connector: HttpsConnector<Tcp>) -> Self {
        let client = ArcSwap::from_pointee(pool().build(connector.clone()));
        Self { connector, client }
    }

    pub fn request(&self, request: Request<Body>) -> ResponseFuture {
        self.client.load().request(request)
    }

    /// Requests in flight go on.
    pub fn drop_idle(&self) {
        (self.client).store(pool().build(self.connector.clone()).into());
    }
}

fn pool() -> hyper_util::client::legacy::Builder {
    let mut builder = hyper_util::client::legacy::Client::builder(TokioExecutor::new());
    builder
        .timer(TokioTimer::new())
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(IDLE_TIMEOUT)
        .pool_max_idle_per_host(128);
    builder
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
        let config = &loaded.config;
        let server = &config.cluster_url;
        if !matches!(server.scheme_str(), Some("https" | "http")) {
            bail!("the server {server} must begin with https://");
        }
        let tcp = tcp(server, loaded.proxy_url.as_deref())?;
        let name = config.tls_server_name.clone().map(TryInto::try_into);
        let name: Option<rustls::pki_types::ServerName<'_>> =
            name.transpose().context("tls-server-name")?;
        let https = |tls: rustls::ClientConfig| {
            let builder = HttpsConnectorBuilder::new().with_tls_config(tls);
            match name.clone().map(FixedServerNameResolver::new) {
                Some(name) => builder.https_or_http().with_server_name_resolver(name),
                None => builder.https_or_http(),
            }
        };
        let mut anonymous = config.clone();
        anonymous.auth_info = AuthInfo::default();
        let bare = https(anonymous.rustls_client_config()?).enable_http1();
        let own = config.rustls_client_config()?;
        let for_feeds = https(own.clone()).enable_all_versions();
        Ok(Self {
            base: server.to_string().trim_end_matches('/').to_owned(),
            has_prefix: !server.path().trim_matches('/').is_empty(),
            bare: Pool::new(bare.wrap_connector(tcp.clone())),
            own: Pool::new(https(own).enable_http1().wrap_connector(tcp.clone())),
            for_feeds: for_feeds.wrap_connector(tcp),
            auth: config.auth_layer()?,
            extra_headers: config.extra_headers_layer()?,
        })
    }

    /// Sends `request` with the proxy's own certificate, on a connection of its own.
    pub fn request_alone(&self, request: Request<Body>, pings: &Pings) -> ResponseFuture {
        let heard = pings.last_heard.clone();
        let connector = (self.for_feeds.clone()).map_response(move |io| Heard(io, heard));
        pool()
            .pool_max_idle_per_host(0)
            .http2_keep_alive_interval(pings.interval.min(PING_INTERVAL))
            .http2_keep_alive_timeout(PING_TIMEOUT)
            // hyper counts a connection as idle once its client is dropped, open stream or not.
            .http2_keep_alive_while_idle(true)
            .build(connector)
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
