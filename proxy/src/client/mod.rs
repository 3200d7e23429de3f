//! The apiserver. Every request to it leaves through here, with exactly one identity.

mod discovery;
mod error;
mod events;
mod heard;
mod kube;
mod kubeconfig;
mod refusals;
mod reply;
mod request;
mod shown;
mod transport;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use anyhow::{Context, ensure};
use arc_swap::ArcSwap;
use http::header::{
    AUTHORIZATION, CONNECTION, CONTENT_LENGTH, EXPECT, HOST, PROXY_AUTHORIZATION, TE,
    TRANSFER_ENCODING, UPGRADE,
};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode};
use hyper::body::Body as _;
use percent_encoding::percent_decode_str;
use tokio::sync::Notify;

pub use discovery::Discovered;
pub use error::{ClientError, Result};
pub use events::Events;
pub use heard::LastHeard;
pub use kube::{api_resource, refusal_code};
pub use kubeconfig::KubeconfigArgs;
pub use refusals::AUTHORIZER_LAG;
pub use reply::{Reply, encoding_of};
pub use request::{Credentials, JSON, MERGE_PATCH, UpstreamRequest, is_impersonation};
pub use shown::version_of;
pub use transport::Pings;

use crate::base::body::{self, Body, BoxError};
use crate::base::files::FileWatch;
use crate::base::high_water::HighWaterMarks;
use shown::PendingWrite;
use transport::Transport;

/// The apiserver gives up on a request after 60 s, so it has had its say by then.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(65);

pub struct Upstream {
    /// The namespace of the kubeconfig's context.
    pub default_namespace: String,
    /// Every write is recorded in them as it passes.
    pub marks: HighWaterMarks,
    refusals: refusals::Refusals,
    transport: ArcSwap<Transport>,
    source: KubeconfigArgs,
    files: ArcSwap<Vec<PathBuf>>,
    /// The apiserver refused the proxy's own credentials.
    refused: Notify,
    /// Of Kubernetes; 0 until the apiserver has answered.
    minor_version: AtomicU32,
}

async fn connect(args: &KubeconfigArgs) -> anyhow::Result<(Transport, kubeconfig::Loaded)> {
    let loaded = args.load().await?;
    let build = move || {
        let transport = Transport::new(&loaded).map_err(kubeconfig::without_secrets);
        Ok((transport.context(loaded.origin.clone())?, loaded))
    };
    tokio::task::spawn_blocking(build).await?
}

impl Upstream {
    /// Reads the kubeconfig. Nothing is sent yet.
    pub async fn new(args: &KubeconfigArgs) -> anyhow::Result<Self> {
        let (transport, loaded) = connect(args).await?;
        Ok(Self {
            default_namespace: loaded.config.default_namespace,
            marks: HighWaterMarks::default(),
            refusals: refusals::Refusals::default(),
            transport: ArcSwap::from_pointee(transport),
            source: loaded.source,
            files: ArcSwap::from_pointee(loaded.files),
            refused: Notify::new(),
            minor_version: AtomicU32::new(0),
        })
    }

    pub fn server(&self) -> String {
        self.transport.load().base.clone()
    }

    pub fn minor_version(&self) -> u32 {
        self.minor_version.load(Ordering::Relaxed)
    }

    pub async fn refresh_version(&self) -> anyhow::Result<()> {
        let reply = self.fetch_own(UpstreamRequest::get("/version")).await?;
        let version: k8s_openapi::apimachinery::pkg::version::Info = reply.success()?.json()?;
        let minor = version.minor.trim_end_matches('+').parse()?;
        self.minor_version.store(minor, Ordering::Relaxed);
        Ok(())
    }

    /// Whether a gateway might resolve `path` to something outside the server's URL, such as
    /// another cluster, where the proxy's own credentials may hold too.
    pub fn could_leave_prefix(&self, path: &str) -> bool {
        self.transport.load().has_prefix
            && (percent_decode_str(path).decode_utf8_lossy())
                .split(['/', '\\', ';'])
                .any(|segment| matches!(segment, "." | ".."))
    }

    /// The files that the connection's settings come from.
    pub fn files(&self) -> Arc<Vec<PathBuf>> {
        self.files.load_full()
    }

    /// Makes the next requests connect anew.
    pub fn drop_idle_connections(&self) {
        let transport = self.transport.load();
        transport.own.drop_idle();
        transport.bare.drop_idle();
    }

    /// Takes up rotated certificates, CAs and tokens. Runs for ever.
    pub async fn follow_rotation(self: Arc<Self>) {
        let mut watch = FileWatch::new(self.files().to_vec()).await;
        loop {
            let was_refused = tokio::select! {
                () = watch.changed() => false,
                // What an exec plugin issued is in no file, and is renewed by running it again.
                () = self.refused.notified() => true,
            };
            match self.reconnect().await {
                Ok(()) => tracing::info!("read the upstream credentials again"),
                Err(error) => tracing::warn!("keeping the old upstream credentials: {error:#}"),
            }
            watch.set_paths(self.files().to_vec());
            if was_refused {
                tokio::time::sleep(Duration::from_secs(5)).await;
            }
        }
    }

    async fn reconnect(&self) -> anyhow::Result<()> {
        let (transport, loaded) = connect(&self.source).await?;
        // The stores hold one cluster's objects.
        ensure!(
            transport.base == self.server(),
            "a new server needs a restart"
        );
        self.transport.store(Arc::new(transport));
        self.files.store(Arc::new(loaded.files));
        Ok(())
    }

    /// Sends a request once, and returns when the head of the reply is in. Whatever identity
    /// `headers` claim is replaced by `credentials`.
    pub async fn send(
        &self,
        credentials: &Credentials,
        (method, path, mut headers): (Method, &str, HeaderMap),
        body: Body,
    ) -> Result<Response<Body>> {
        // Callers share connections, so none may say where a request ends.
        if headers.remove(CONTENT_LENGTH).is_some()
            && let Some(length) = body.size_hint().exact()
        {
            headers.insert(CONTENT_LENGTH, length.into());
        }
        let transport = self.transport.load_full();
        let client = match credentials.is_own {
            true => &transport.own,
            false => &transport.bare,
        };
        let request = address(&transport, credentials, method, path, headers).await?;
        // A kept connection may turn out dead. Only a plain read is safe to send again.
        let is_plain = request.method() == Method::GET && !request.headers().contains_key(UPGRADE);
        let again = (is_plain && body.is_end_stream()).then(|| request.clone());
        let mut response = client.request(request.map(|()| body)).await;
        if let (Err(error), Some(again)) = (&response, again)
            && !error.is_connect()
        {
            response = client.request(again.map(|()| body::full(""))).await;
        }
        self.received(credentials, response)
    }

    fn received(
        &self,
        credentials: &Credentials,
        response: Result<Response<hyper::body::Incoming>, hyper_util::client::legacy::Error>,
    ) -> Result<Response<Body>> {
        let mut response = response.map_err(|error| ClientError::unreachable(&error))?;
        if credentials.is_own && response.status() == StatusCode::UNAUTHORIZED {
            self.refused.notify_one();
        }
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            remove_hop_headers(response.headers_mut());
        }
        Ok(response.map(body::boxed))
    }

    /// Sends `outgoing`, and returns when the head of the reply is in.
    pub async fn open(
        &self,
        credentials: &Credentials,
        outgoing: UpstreamRequest,
    ) -> Result<Response<Body>> {
        let head = (outgoing.method, outgoing.path.as_str(), outgoing.headers);
        in_time(self.send(credentials, head, body::full(outgoing.body))).await
    }

    /// Sends `outgoing`, and reads the whole reply.
    pub async fn fetch(
        &self,
        credentials: &Credentials,
        outgoing: UpstreamRequest,
    ) -> Result<Reply> {
        let write = PendingWrite::of(&self.marks, &outgoing);
        let reply = in_time(Reply::collect(self.open(credentials, outgoing).await?)).await?;
        write.answered(&reply);
        Ok(reply)
    }

    /// As [`fetch`](Self::fetch), with the proxy's own identity.
    pub async fn fetch_own(&self, outgoing: UpstreamRequest) -> Result<Reply> {
        match outgoing.method {
            Method::GET => in_time(Reply::collect(self.open_own(outgoing).await?)).await,
            _ => self.fetch(Credentials::OWN, outgoing).await,
        }
    }

    /// Opens a watch of the proxy's own, on a connection that notices a silent peer.
    pub async fn open_feed(
        &self,
        outgoing: UpstreamRequest,
        pings: &Pings,
    ) -> Result<Response<Body>> {
        let transport = self.transport.load_full();
        let own = Credentials::OWN;
        let request = address(
            &transport,
            own,
            outgoing.method,
            &outgoing.path,
            outgoing.headers,
        )
        .await?;
        let response = transport.request_alone(request.map(|()| body::full(outgoing.body)), pings);
        let response = tokio::time::timeout(Duration::from_secs(15), response).await;
        self.received(own, response.map_err(|_| ClientError::TIMEOUT)?)
    }
}

pub async fn in_time<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let result = tokio::time::timeout(REQUEST_TIMEOUT, work).await;
    result.unwrap_or(Err(ClientError::TIMEOUT))
}

async fn address(
    transport: &Transport,
    credentials: &Credentials,
    method: Method,
    path: &str,
    mut headers: HeaderMap,
) -> Result<Request<()>> {
    let upgrade: Vec<_> = headers.get_all(UPGRADE).iter().cloned().collect();
    remove_hop_headers(&mut headers);
    for protocol in upgrade {
        headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.append(UPGRADE, protocol);
    }
    // With a front proxy's certificate, the apiserver would believe X-Remote-*.
    remove_headers(&mut headers, |name| {
        [AUTHORIZATION, HOST, EXPECT].contains(name)
            || is_impersonation(name)
            || name.as_str().starts_with("x-remote-")
    });
    if credentials.is_own {
        let own = transport.own_headers().await;
        let unusable = |error: BoxError| {
            let cause = kubeconfig::without_secrets(anyhow::Error::from_boxed(error));
            tracing::warn!("the upstream credentials are unusable: {cause:#}");
            ClientError::Unreachable("its own credentials are unusable".into())
        };
        let mut own = own.map_err(unusable)?.into_body();
        if !credentials.headers.is_empty() {
            remove_headers(&mut own, is_impersonation);
        }
        headers.extend(own);
    }
    for (name, value) in &credentials.headers {
        headers.append(name, value.clone());
    }
    let uri = [&transport.base, "/", path.strip_prefix('/').unwrap_or(path)].concat();
    let request = Request::builder().method(method).uri(uri).body(());
    let mut request = request.map_err(|error| ClientError::unreachable(&error))?;
    *request.headers_mut() = headers;
    Ok(request)
}

fn remove_headers(headers: &mut HeaderMap, unwanted: impl Fn(&HeaderName) -> bool) {
    let names: Vec<_> = headers
        .keys()
        .filter(|name| unwanted(name))
        .cloned()
        .collect();
    for name in names {
        headers.remove(name);
    }
}

/// Removes the headers that concern one connection only.
fn remove_hop_headers(headers: &mut HeaderMap) {
    remove_headers(headers, |name| {
        [
            CONNECTION,
            UPGRADE,
            TE,
            TRANSFER_ENCODING,
            PROXY_AUTHORIZATION,
        ]
        .contains(name)
            || matches!(name.as_str(), "keep-alive" | "proxy-connection")
    });
}
