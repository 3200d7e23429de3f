//! A small HTTP client that adds nothing to a request but the credential. It sends a request again
//! only if the server has said that it did not look at it.

use std::borrow::Cow;
use std::fmt;
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http::header::AUTHORIZATION;
use http::{HeaderMap, Response, StatusCode, Version};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::{self, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;
use serde_json::Value;
use tokio::runtime::{self, Runtime};
use tokio_util::task::AbortOnDropHandle;

use crate::{Credential, Endpoint, Request, Watch};

/// Connections live here, so that a client outlasts the runtime of whichever test used it first.
static CONNECTIONS: LazyLock<Runtime> = LazyLock::new(|| {
    let runtime = runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .enable_all()
        .build();
    runtime.expect("a runtime starts")
});

/// The HTTP version that a client speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// HTTP/1.1, with a connection for each request in flight.
    Http1,
    /// HTTP/2, on one connection.
    Http2,
}

/// One caller's connections to one server. Clones share them. It works from any tokio runtime.
#[derive(Clone)]
pub struct Client {
    url: String,
    authorization: Option<String>,
    pool: legacy::Client<HttpsConnector<HttpConnector>, Full<Bytes>>,
}

impl Client {
    /// A client that connects on first use.
    pub fn new(endpoint: &Endpoint, credential: &Credential, protocol: Protocol) -> Result<Self> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        let tls = HttpsConnectorBuilder::new()
            .with_tls_config(endpoint.tls_config(credential)?)
            .https_or_http();
        let connector = match protocol {
            Protocol::Http1 => tls.enable_http1().wrap_connector(tcp),
            Protocol::Http2 => tls.enable_http2().wrap_connector(tcp),
        };
        let pool = legacy::Client::builder(TokioExecutor::new())
            .http2_only(protocol == Protocol::Http2)
            .build(connector);
        let authorization = match credential {
            Credential::Token(token) => Some(format!("Bearer {token}")),
            Credential::Anonymous | Credential::Certificate(_) => None,
        };
        Ok(Self {
            url: endpoint.url(),
            authorization,
            pool,
        })
    }

    /// Sends a request and returns once the headers are in.
    pub async fn open(&self, request: impl Into<Request>) -> Result<Response<Incoming>> {
        let Request {
            method,
            target,
            headers,
            body,
        } = request.into();
        let url = format!("{}{target}", self.url);
        let mut builder = http::Request::builder().method(&method).uri(&url);
        if let Some(authorization) = &self.authorization {
            builder = builder.header(AUTHORIZATION, authorization);
        }
        for (name, value) in headers {
            builder = builder.header(name, value);
        }
        let request = builder.body(Full::new(body))?;
        let mut attempts = 0;
        loop {
            let response = self.pool.request(request.clone());
            attempts += 1;
            match AbortOnDropHandle::new(CONNECTIONS.spawn(response)).await? {
                Err(error) if attempts < 5 && was_turned_away(&error) => {}
                response => return response.with_context(|| format!("{method} {url}")),
            }
        }
    }

    /// Sends a request and reads the whole reply, whatever its status.
    pub async fn send(&self, request: impl Into<Request>) -> Result<Reply> {
        let (head, body) = self.open(request).await?.into_parts();
        let body = body
            .collect()
            .await
            .context("the reply was cut short")?
            .to_bytes();
        Ok(Reply {
            status: head.status,
            version: head.version,
            headers: head.headers,
            body,
        })
    }

    /// Sends a request that must succeed, and parses the JSON that comes back.
    pub(crate) async fn json(&self, request: impl Into<Request>) -> Result<Value> {
        let request = request.into();
        let reply = self.send(&request).await?;
        ensure!(reply.status.is_success(), "{request}: {reply:?}");
        reply.json()
    }

    /// Sends a request that already asks for a watch, and streams its events.
    pub async fn watch(&self, request: impl Into<Request>) -> Result<Watch> {
        Ok(Watch::new(self.open(request).await?))
    }
}

/// A whole reply.
#[derive(Clone)]
pub struct Reply {
    /// The status.
    pub status: StatusCode,
    /// The HTTP version that it came in.
    pub version: Version,
    /// The headers.
    pub headers: HeaderMap,
    /// The body as sent, not decompressed.
    pub body: Bytes,
}

impl Reply {
    /// A header's first value, or the empty string.
    pub fn header(&self, name: &str) -> &str {
        header(&self.headers, name)
    }

    /// The body as text.
    pub fn text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.body)
    }

    /// The body as JSON.
    pub fn json(&self) -> Result<Value> {
        serde_json::from_slice(&self.body).with_context(|| format!("not JSON: {self:?}"))
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (content_type, source) = (self.header("content-type"), self.header("cache-status"));
        write!(
            f,
            "{} [{content_type}] [{source}] {:.2000}",
            self.status,
            self.text()
        )
    }
}

pub(crate) fn header<'a>(headers: &'a HeaderMap, name: &str) -> &'a str {
    headers
        .get(name)
        .and_then(|value| value.to_str().ok())
        .unwrap_or("")
}

/// Whether a GOAWAY overtook the request, which the server then has not looked at. The apiserver
/// sends one after each request that is not authenticated, and client-go tries again too.
fn was_turned_away(error: &legacy::Error) -> bool {
    let first: &dyn std::error::Error = error;
    std::iter::successors(Some(first), |error| error.source())
        .filter_map(|error| error.downcast_ref::<h2::Error>())
        .any(|error| error.is_go_away() && error.reason() == Some(h2::Reason::NO_ERROR))
}
