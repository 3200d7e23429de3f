//! The apiserver. Every request to it leaves through here, with exactly one identity.

mod discovery;
mod error;
mod events;
mod headers;
mod items;
mod kube;
mod kubeconfig;
mod multiplexed;
mod refusals;
mod reply;
mod request;
mod send;
mod servers;
mod shown;
mod socket;
mod transport;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use anyhow::{Context, ensure};
use arc_swap::ArcSwap;

use http::Method;

use percent_encoding::percent_decode_str;
use tokio::sync::Notify;

pub use discovery::Discovered;
pub use error::{ClientError, Result};
pub use events::Events;
pub use items::Items;
pub use kube::{api_resource, refusal_code};
pub use kubeconfig::KubeconfigArgs;
pub use refusals::AUTHORIZER_LAG;
pub use reply::{Reply, encoding_of};
pub use request::{Credentials, JSON, MERGE_PATCH, UpstreamRequest, is_impersonation};
pub use shown::version_of;
pub use socket::LastHeard;
pub use transport::Pings;

use crate::base::files::FileWatch;
use crate::base::high_water::HighWaterMarks;
use crate::base::memory::Charge;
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
    servers: servers::Servers,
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
            servers: servers::Servers::new(&transport.bases),
            transport: ArcSwap::from_pointee(transport),
            source: loaded.source,
            files: ArcSwap::from_pointee(loaded.files),
            refused: Notify::new(),
            minor_version: AtomicU32::new(0),
        })
    }

    /// The URLs of the apiservers, joined by commas.
    pub fn server(&self) -> String {
        self.transport.load().bases.join(",")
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
        self.transport.load().drop_idle_connections();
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
            transport.bases.join(",") == self.server(),
            "a new server needs a restart"
        );
        self.transport.store(Arc::new(transport));
        self.files.store(Arc::new(loaded.files));
        Ok(())
    }

    /// Sends `outgoing`, and reads the whole reply.
    pub async fn fetch(
        &self,
        credentials: &Credentials,
        outgoing: UpstreamRequest,
    ) -> Result<Reply> {
        let (write, is_read) = (
            PendingWrite::of(&self.marks, &outgoing),
            outgoing.method == Method::GET,
        );
        let (response, charge) = (
            self.open(credentials, outgoing).await?,
            Charge::of(credentials.share.as_ref()),
        );
        let reply = in_time(Reply::collect_for(response, charge, is_read)).await?;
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
}

pub async fn in_time<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let result = tokio::time::timeout(REQUEST_TIMEOUT, work).await;
    result.unwrap_or(Err(ClientError::TIMEOUT))
}
