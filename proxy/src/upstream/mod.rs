//! The apiserver. Every request to it leaves through here, with exactly one identity.

mod collection;
mod dial;
mod discovery;
mod error;
mod events;
mod exec;
mod headers;
pub mod high_water;
mod items;
mod kube;
mod kubeconfig;
mod kubeconfig_file;
mod lending;
mod multiplexed;
mod oidc;
mod outage;
mod pages;
mod queue;
mod refusals;
mod renewal;
mod reply;
mod request;
mod send;
mod servers;
mod shown;
mod socket;
mod tls;
mod transport;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use http::{HeaderMap, Method};
use percent_encoding::percent_decode_str;
use tokio::sync::watch;

pub use collection::{Collection, Form};
pub use discovery::Discovered;
pub use error::{Result, UpstreamError, with_causes};
pub use events::Events;
pub use items::Items;
pub use kube::{api_resource, refusal_code};
pub use kubeconfig::KubeconfigArgs;
pub use kubeconfig_file::read_kubeconfig;
pub use lending::Unauthenticated;
pub use outage::{Availability, Outage};
pub use pages::{EndOfPage, Part};
pub use queue::{Flow, Seats};
pub use refusals::AUTHORIZER_LAG;
pub use reply::{Reply, encoding_of};
pub use request::{Credentials, JSON, MERGE_PATCH, UpstreamRequest, is_impersonation};
pub use send::{ACCESS_REVIEWS, RULES_REVIEWS, SUBJECT_REVIEWS, USER_REVIEWS};
pub use shown::version_of;
pub use transport::FeedConnection;

use crate::memory::Charge;
use crate::upstream::high_water::HighWaterMarks;
use renewal::Renewal;
use shown::PendingWrite;

/// By default the apiserver gives up on a request after 60 s, so it has had its say by then.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(65);

pub struct Upstream {
    /// The namespace of the kubeconfig's context.
    pub default_namespace: String,
    /// Every write is recorded in them as it passes.
    pub marks: HighWaterMarks,
    pub queue: queue::Queue,
    pub outage: Outage,
    refusals: refusals::Refusals,
    servers: servers::Servers,
    renewal: Arc<Renewal>,
    /// Of Kubernetes; 0 until the apiserver has answered.
    minor_version: AtomicU32,
    /// Each version that an apiserver has had. During an upgrade, two answer by turns.
    versions: watch::Sender<BTreeSet<String>>,
}

impl Upstream {
    /// Reads the kubeconfig. Nothing is sent yet.
    pub async fn new(args: &KubeconfigArgs) -> anyhow::Result<Self> {
        let (renewal, default_namespace) = Renewal::new(args).await?;
        let servers = servers::Servers::new(&renewal.transport.load().bases);
        Ok(Self {
            default_namespace,
            marks: HighWaterMarks::default(),
            queue: queue::Queue::default(),
            outage: Outage::default(),
            refusals: refusals::Refusals::default(),
            servers,
            renewal,
            minor_version: AtomicU32::new(0),
            versions: watch::Sender::default(),
        })
    }

    /// The URLs of the apiservers, joined by commas.
    pub fn server(&self) -> String {
        self.renewal.transport.load().bases.join(",")
    }

    /// The kubeconfig's CAs, in PEM.
    pub fn authority(&self) -> Option<Vec<u8>> {
        self.renewal.transport.load().authority.clone()
    }

    /// The headers that state the proxy's own identity.
    pub fn own_headers(&self) -> HeaderMap {
        self.renewal.transport.load().own_headers.clone()
    }

    pub fn minor_version(&self) -> u32 {
        self.minor_version.load(Ordering::Relaxed)
    }

    pub async fn refresh_version(&self) -> anyhow::Result<()> {
        let reply = self.fetch_own(UpstreamRequest::get("/version")).await?;
        let version: serde_json::Value = reply.success()?.json()?;
        let minor = version["minor"]
            .as_str()
            .unwrap_or("")
            .trim_end_matches('+')
            .parse()?;
        self.minor_version.store(minor, Ordering::Relaxed);
        let name = format!("{} {}", version["gitVersion"], version["emulationMinor"]);
        self.versions
            .send_if_modified(|seen| seen.insert(name) && seen.len() > 1);
        Ok(())
    }

    /// Returns when an apiserver answers with a version that none had before.
    pub async fn version_changed(&self) {
        drop(self.versions.subscribe().changed().await);
    }

    /// Whether a gateway might resolve `path` to something outside the server's URL, such as
    /// another cluster, where the proxy's own credentials may hold too.
    pub fn could_leave_prefix(&self, path: &str) -> bool {
        self.renewal.transport.load().has_prefix
            && (percent_decode_str(path).decode_utf8_lossy())
                .split(['/', '\\', ';'])
                .any(|segment| matches!(segment, "." | ".."))
    }

    /// The files that the connection's settings come from.
    pub fn files(&self) -> Vec<PathBuf> {
        self.renewal.files.load().paths().to_vec()
    }

    /// Makes the next requests connect anew.
    pub fn drop_idle_connections(&self) {
        self.renewal.transport.load().drop_idle_connections();
    }

    /// Keeps the proxy's own credentials current. Runs for ever.
    pub async fn follow_rotation(self: Arc<Self>) {
        self.renewal.clone().run().await;
    }

    /// Sends `outgoing`, and reads the whole reply.
    pub async fn fetch(
        &self,
        credentials: &Credentials,
        outgoing: UpstreamRequest,
    ) -> Result<Reply> {
        let write = PendingWrite::of(&self.marks, credentials, &outgoing);
        let is_read = outgoing.method == Method::GET;
        let response = self.open(credentials, outgoing).await?;
        let charge = Charge::of(credentials.share.as_ref());
        let reply = Reply::collect_for(response, charge, is_read).await?;
        write.answered(&reply);
        Ok(reply)
    }

    /// As [`fetch`](Self::fetch), with the proxy's own identity.
    pub async fn fetch_own(&self, outgoing: UpstreamRequest) -> Result<Reply> {
        match outgoing.method {
            Method::GET => in_time(Reply::collect(self.open_own(outgoing).await?)).await,
            _ => in_time(self.fetch(Credentials::OWN, outgoing)).await,
        }
    }
}

/// For the proxy's own requests. A client's has only the limits of its client and of the apiserver.
async fn in_time<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let result = tokio::time::timeout(REQUEST_TIMEOUT, work).await;
    result.unwrap_or(Err(UpstreamError::TIMEOUT))
}
