//! Which relabels of namespaces a client has been told of.
//!
//! A client that resumes states only a version of its own resource. If this replica gave it that
//! version, it remembers how far it knew the namespaces then. Otherwise it must estimate.

use std::sync::Arc;
use std::time::Duration;

use kubeveil_cache::{Object, Store};
use moka::future::Cache;

use crate::freshness::probe;
use crate::memory::expiring;
use crate::request::{Query, Resource, name_selector};
use crate::resource::{Description, Registry};
use crate::upstream::{Result, Upstream, UpstreamError};

/// Without etcd, another replica may have sent an event before it learned of a relabel just before
/// it. So the relabels of this many revisions before a version count too.
const LOOK_BACK: u64 = 1000;
const KEEP: Duration = Duration::from_secs(600);
const MAX_KEPT: u64 = 100_000;

/// Stands for one caller and what it selects, so that nothing it is told counts for another.
pub type Client = [u8; 32];

pub struct Relabels {
    pub(super) registry: Arc<Registry>,
    /// By a client and a version that it was sent, the version of the namespaces at that time.
    told: moka::sync::Cache<(Client, u64), u64>,
    shares_versions: Cache<Resource, bool>,
    /// By a version of a Namespace, the one before it, or the apiserver's 410.
    previous: Cache<u64, Result<Option<Arc<Object>>>>,
}

impl Relabels {
    pub fn new(registry: Arc<Registry>) -> Self {
        let told =
            moka::sync::Cache::builder().eviction_policy(moka::policy::EvictionPolicy::lru());
        Self {
            registry,
            told: told.max_capacity(MAX_KEPT).time_to_live(KEEP).build(),
            shares_versions: expiring(1024, KEEP),
            previous: expiring(4096, KEEP),
        }
    }

    /// Records that `client` has been sent `version`, with the labels of the namespaces at `known`.
    pub fn note_told(&self, client: Client, version: u64, known: u64) {
        self.told.insert((client, version), known);
    }

    /// The version of the `store` of Namespaces up to which `client`, which resumes at `version`, knows them.
    pub(super) fn known_through(
        &self,
        store: &Store,
        (client, version): (Client, u64),
        shares_versions: bool,
    ) -> u64 {
        if let Some(known) = self.told.get(&(client, version)) {
            return known;
        }
        match shares_versions {
            true if self.registry.is_etcd_connected().is_some() => version,
            true => version.saturating_sub(LOOK_BACK),
            // Nothing says when it was there, so every relabel that is remembered counts.
            false => (store.oldest()).min(store.position().saturating_sub(LOOK_BACK)),
        }
    }

    /// A stale answer must not wait for an apiserver that is frozen.
    fn upstream(&self) -> Result<&Upstream> {
        match self.registry.services.stale_now() {
            Some(_) => Err(UpstreamError::TIMEOUT),
            None => Ok(&self.registry.services.upstream),
        }
    }

    /// Whether versions of `resource` can be compared with those of Namespaces. They cannot if it
    /// lies in another etcd, which shows in that its version is not between two of theirs.
    pub async fn shares_versions(&self, resource: &Resource) -> bool {
        let compare = async {
            let (upstream, namespaces) = (self.upstream()?, Resource::namespaces());
            let before = probe(upstream, &namespaces, false, "").await?;
            let version = match probe(upstream, resource, true, "").await {
                Err(error) if matches!(error.code(), Some(403..=405)) => return Ok(false),
                version => version?,
            };
            let after = probe(upstream, &namespaces, false, "").await?;
            Ok::<_, UpstreamError>((before..=after).contains(&version))
        };
        let known = self.shares_versions.try_get_with_by_ref(resource, compare);
        Box::pin(known).await.unwrap_or(false)
    }

    /// `namespace` as it was before this version of it. `None` if it did not exist.
    pub(super) async fn previous(
        &self,
        namespaces: &Description,
        namespace: &Object,
    ) -> Result<Option<Arc<Object>>> {
        let query = Query::default()
            .with_field_term(&name_selector(namespace.name()))
            .at_exactly(namespace.version().saturating_sub(1));
        let read = async {
            let outgoing = namespaces.key.request(namespaces.form, &query);
            let reply = self.upstream()?.fetch_own(outgoing).await?;
            let reply = match reply.success() {
                Err(gone) if gone.code() == Some(410) => return Ok(Err(gone)),
                reply => reply?,
            };
            let found = reply.list()?.items.first().map(|it| namespaces.object(it));
            Ok::<_, UpstreamError>(Ok(found.transpose()?.map(Arc::new)))
        };
        let known = self.previous.try_get_with(namespace.version(), read);
        known.await.map_err(Arc::unwrap_or_clone)?
    }
}
