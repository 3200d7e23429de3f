//! A client that owns its connections, so that a scenario decides how many there are.

use std::{path::Path, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Request, Response, Uri, header};
use http_body_util::{BodyExt, Full};
use hyper::{
    body::Incoming,
    client::conn::{http1, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use kube_client::{
    Config,
    client::ConfigExt,
    config::{KubeConfigOptions, Kubeconfig},
};
use kubeveil_cache::wire::Encoding;
use rustls::pki_types::ServerName;
use serde_json::Value;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};
use tokio_rustls::TlsConnector;
use tower::{ServiceBuilder, ServiceExt};

/// No reply or event is awaited for longer, so a stuck server fails a scenario and not the run.
pub const TIMEOUT: Duration = Duration::from_secs(120);

// The flow-control windows of client-go.
const STREAM_WINDOW: u32 = 4 << 20;
const CONNECTION_WINDOW: u32 = 1 << 30;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Http1,
    Http2,
}

impl std::fmt::Display for Protocol {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(match self {
            Self::Http1 => "HTTP/1.1",
            Self::Http2 => "HTTP/2",
        })
    }
}

/// A server, a protocol and an identity.
#[derive(Clone)]
pub struct Endpoint {
    url: Uri,
    tls: Option<(Arc<rustls::ClientConfig>, ServerName<'static>)>,
    headers: HeaderMap,
    protocol: Protocol,
}

impl Endpoint {
    pub async fn from_kubeconfig(path: &Path, protocol: Protocol) -> Result<Self> {
        let read = async {
            let file = Kubeconfig::read_from(path)?;
            let config =
                Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?;
            let mut endpoint = Self::plain(config.cluster_url.clone());
            endpoint.headers = identity_headers(&config).await?;
            if endpoint.url.scheme_str() == Some("https") {
                let name = config.tls_server_name.as_deref().unwrap_or(endpoint.host());
                let name = ServerName::try_from(name.to_owned())?;
                endpoint.tls = Some((Arc::new(config.rustls_client_config()?), name));
            }
            anyhow::Ok(endpoint.with_protocol(protocol))
        };
        read.await
            .with_context(|| format!("using the kubeconfig {}", path.display()))
    }

    /// HTTP/1.1 without TLS or credentials.
    pub fn plain(url: Uri) -> Self {
        Self {
            url,
            tls: None,
            headers: HeaderMap::new(),
            protocol: Protocol::Http1,
        }
    }

    /// Without TLS it stays at HTTP/1.1.
    pub fn with_protocol(&self, protocol: Protocol) -> Self {
        let protocol = if self.tls.is_some() {
            protocol
        } else {
            Protocol::Http1
        };
        let alpn: &[u8] = match protocol {
            Protocol::Http1 => b"http/1.1",
            Protocol::Http2 => b"h2",
        };
        let tls = self.tls.as_ref().map(|(config, name)| {
            let mut config = rustls::ClientConfig::clone(config);
            config.alpn_protocols = vec![alpn.to_vec()];
            (Arc::new(config), name.clone())
        });
        Self {
            tls,
            protocol,
            ..self.clone()
        }
    }

    /// The same server for the holder of a bearer token.
    pub fn with_token(&self, token: &str) -> Result<Self> {
        let mut endpoint = self.clone();
        endpoint
            .headers
            .insert(header::AUTHORIZATION, format!("Bearer {token}").try_into()?);
        Ok(endpoint)
    }

    /// The same, for a client that accepts gzip. Replies are left as they come.
    pub fn with_gzip(&self) -> Self {
        let mut endpoint = self.clone();
        endpoint
            .headers
            .insert(header::ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
        endpoint
    }

    /// The same, for a client that asks for this media type in place of a plain encoding.
    pub fn with_accept(&self, media_type: &str) -> Result<Self> {
        let mut endpoint = self.clone();
        (endpoint.headers).insert(header::ACCEPT, media_type.try_into()?);
        Ok(endpoint)
    }

    fn host(&self) -> &str {
        self.url.host().unwrap_or_default().trim_matches(['[', ']'])
    }

    pub async fn connect(&self) -> Result<Connection> {
        let port = self
            .url
            .port_u16()
            .unwrap_or(if self.tls.is_some() { 443 } else { 80 });
        let tcp = TcpStream::connect((self.host(), port))
            .await
            .with_context(|| format!("connecting to {}", self.url))?;
        tcp.set_nodelay(true)?;
        let sender = match &self.tls {
            Some((config, name)) => {
                let tls = TlsConnector::from(config.clone())
                    .connect(name.clone(), tcp)
                    .await
                    .with_context(|| format!("the TLS handshake with {}", self.url))?;
                handshake(tls, self.protocol).await?
            }
            None => handshake(tcp, self.protocol).await?,
        };
        Ok(Connection {
            endpoint: self.clone(),
            sender,
        })
    }

    pub async fn connect_many(&self, count: usize) -> Result<Vec<Connection>> {
        futures::future::try_join_all((0..count).map(|_| self.connect())).await
    }
}

/// The headers that a kubeconfig puts on a request, whether from a token, a file or a plugin.
async fn identity_headers(config: &Config) -> Result<HeaderMap> {
    let echo =
        |request: Request<String>| async move { Ok::<_, tower::BoxError>(Response::new(request)) };
    let echoed = ServiceBuilder::new()
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .service(tower::service_fn(echo))
        .oneshot(Request::new(String::new()))
        .await
        .map_err(|error| anyhow!(error))?;
    Ok(echoed.body().headers().clone())
}

enum Sender {
    Http1(http1::SendRequest<Full<Bytes>>),
    Http2(http2::SendRequest<Full<Bytes>>),
}

async fn handshake<S>(stream: S, protocol: Protocol) -> Result<Sender>
where
    S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
{
    let io = TokioIo::new(stream);
    Ok(match protocol {
        Protocol::Http1 => {
            let (sender, driver) = http1::handshake(io).await?;
            tokio::spawn(driver);
            Sender::Http1(sender)
        }
        Protocol::Http2 => {
            let (sender, driver) = http2::Builder::new(TokioExecutor::new())
                .initial_stream_window_size(STREAM_WINDOW)
                .initial_connection_window_size(CONNECTION_WINDOW)
                .handshake(io)
                .await?;
            tokio::spawn(driver);
            Sender::Http2(sender)
        }
    })
}

/// One TCP connection.
pub struct Connection {
    endpoint: Endpoint,
    sender: Sender,
}

impl Connection {
    /// A second handle on the same connection, for requests that overlap.
    pub fn share(&self) -> Result<Self> {
        let Sender::Http2(sender) = &self.sender else {
            bail!("HTTP/1.1 carries one request at a time");
        };
        Ok(Self {
            endpoint: self.endpoint.clone(),
            sender: Sender::Http2(sender.clone()),
        })
    }

    pub fn is_closed(&self) -> bool {
        match &self.sender {
            Sender::Http1(sender) => sender.is_closed(),
            Sender::Http2(sender) => sender.is_closed(),
        }
    }

    /// Starts a request with a body of JSON text, and leaves the reply's body to the caller.
    pub async fn send(
        &mut self,
        method: Method,
        path: &str,
        accept: Encoding,
        body: Option<Bytes>,
    ) -> Result<Response<Incoming>> {
        let Endpoint {
            url,
            headers,
            protocol,
            ..
        } = &self.endpoint;
        let content_type = match method {
            Method::PATCH => "application/merge-patch+json",
            _ => "application/json",
        };
        let mut request = Request::new(Full::new(body.clone().unwrap_or_default()));
        *request.method_mut() = method;
        let prefix = match protocol {
            Protocol::Http1 => url.path().to_owned(),
            Protocol::Http2 => url.to_string(),
        };
        *request.uri_mut() = format!("{}{path}", prefix.trim_end_matches('/')).parse()?;
        let out = request.headers_mut();
        out.clone_from(headers);
        (out.entry(header::ACCEPT)).or_insert(HeaderValue::from_static(accept.media_type()));
        out.insert(
            header::USER_AGENT,
            HeaderValue::from_static("kubeveil-bench"),
        );
        if body.is_some() {
            out.insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
        }
        if let (Protocol::Http1, Some(authority)) = (protocol, url.authority()) {
            out.insert(header::HOST, authority.as_str().try_into()?);
        }
        self.dispatch(request).await
    }

    /// Passes on another client's request over HTTP/2, with that client's headers.
    pub async fn relay(&mut self, mut request: Request<Full<Bytes>>) -> Result<Response<Incoming>> {
        let mut url = self.endpoint.url.clone().into_parts();
        url.path_and_query = request.uri().path_and_query().cloned();
        *request.uri_mut() = url.try_into()?;
        self.dispatch(request).await
    }

    async fn dispatch(&mut self, request: Request<Full<Bytes>>) -> Result<Response<Incoming>> {
        let url = request.uri().clone();
        let reply = async {
            match &mut self.sender {
                Sender::Http1(sender) => {
                    sender.ready().await?;
                    sender.send_request(request).await
                }
                Sender::Http2(sender) => sender.send_request(request).await,
            }
        };
        let reply = tokio::time::timeout(TIMEOUT, reply).await;
        Ok(reply.with_context(|| format!("no reply to {url}"))??)
    }

    /// Starts a read and leaves its body to the caller.
    pub async fn get(&mut self, path: &str, accept: Encoding) -> Result<Response<Incoming>> {
        self.send(Method::GET, path, accept, None).await
    }

    /// Makes a request and reads its whole reply, whatever the status.
    pub async fn exchange(
        &mut self,
        method: Method,
        path: &str,
        accept: Encoding,
        body: Option<&Value>,
    ) -> Result<Response<Bytes>> {
        let body = body.map(|json| json.to_string().into());
        let (head, body) = self.send(method, path, accept, body).await?.into_parts();
        let body = tokio::time::timeout(TIMEOUT, body.collect()).await??;
        Ok(Response::from_parts(head, body.to_bytes()))
    }

    /// Reads a whole reply, which must be a success.
    pub async fn fetch(&mut self, path: &str, accept: Encoding) -> Result<Response<Bytes>> {
        succeeded(path, self.exchange(Method::GET, path, accept, None).await?)
    }

    /// Makes a JSON request, which must succeed. A PATCH is a merge patch.
    pub async fn call(
        &mut self,
        method: Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<Value> {
        let reply = succeeded(
            path,
            self.exchange(method, path, Encoding::Json, body).await?,
        )?;
        Ok(serde_json::from_slice(reply.body())?)
    }
}

pub fn succeeded(path: &str, reply: Response<Bytes>) -> Result<Response<Bytes>> {
    let status = reply.status();
    ensure!(
        status.is_success(),
        "{path}: {status}: {}",
        String::from_utf8_lossy(reply.body())
    );
    Ok(reply)
}

/// The next piece of a body, or `None` at its end.
pub async fn next_chunk(body: &mut Incoming) -> Result<Option<Bytes>> {
    let frame = tokio::time::timeout(TIMEOUT, body.frame())
        .await
        .context("the reply stalled")?;
    Ok(frame
        .transpose()?
        .map(|frame| frame.into_data().unwrap_or_default()))
}
