//! The namespaces that derived labels come from, in step with the objects of a reply.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kubeveil_cache::wire::Encoding;
use kubeveil_cache::{Ingest, Object, Snapshot};
use kubeveil_filters::Plan;

use self::NamespacesError::Unavailable;
use super::{CachedResource, Cacher, Form, Selection, StoreEntry, StoreKey};
use crate::request::Resource;
use crate::telemetry::cache_status::Bypass;
use crate::upstream::{UpstreamError, UpstreamRequest};

pub(super) type Result<T, E = NamespacesError> = std::result::Result<T, E>;

/// How long a reply waits for the store of Namespaces to be filled or verified.
const WAIT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum NamespacesError {
    #[error(
        "kubeveil cannot answer now: labels are derived from namespaces, which it cannot follow ({0})"
    )]
    Unavailable(String),
    #[error("a namespace was relabelled, which changed derived labels; list again")]
    Relabelled,
}

impl Cacher {
    /// The store of Namespaces that the filters read.
    pub fn namespaces(self: &Arc<Self>) -> Arc<StoreEntry> {
        let resource = Resource::namespaces();
        self.pin(&StoreKey {
            form: Form::of(!self.rules.get().of(resource.name()).needs_whole_object()),
            ..StoreKey::json(resource)
        })
    }

    /// The namespace as the apiserver has it now, in JSON with its derived labels.
    pub async fn fetch_namespace(&self, name: &str) -> Result<Option<Arc<Object>>, UpstreamError> {
        let resource = Resource::namespaces();
        let outgoing = UpstreamRequest::get(resource.path("", name));
        let Some(reply) = self.upstream.fetch_own(outgoing).await?.found()? else {
            return Ok(None);
        };
        let rules = self.rules.get().of(resource.name()).clone();
        let ingest = Ingest::new(Encoding::Json, Vec::new(), Some(rules));
        Ok(Some(Arc::new(ingest.object(&reply.body)?)))
    }
}

pub(super) async fn store(cacher: &Arc<Cacher>) -> Result<Arc<CachedResource>> {
    let entry = cacher.namespaces();
    let serving = entry.serving_within(WAIT).await;
    serving.map_err(|reason| Unavailable(reason.name().into()))
}

/// After a break of its feed, the store is compared or filled again first.
pub(super) async fn live_store(cacher: &Arc<Cacher>) -> Result<Arc<CachedResource>> {
    let started = Instant::now();
    while started.elapsed() < WAIT {
        let cached = store(cacher).await?;
        if (tokio::time::timeout(WAIT / 50, cached.until_live()).await).is_ok() {
            return Ok(cached);
        }
    }
    Err(Unavailable(Bypass::FeedDown.name().into()))
}

/// The namespaces for one reply.
#[derive(Clone, Default)]
pub struct Namespaces {
    pub(super) state: Arc<Snapshot>,
    /// A watch keeps the last few that were deleted: the events of their objects may be still to come.
    pub(super) deleted: Vec<Arc<Object>>,
}

impl From<Arc<Snapshot>> for Namespaces {
    fn from(state: Arc<Snapshot>) -> Self {
        let deleted = Vec::new();
        Self { state, deleted }
    }
}

impl Namespaces {
    pub fn of(&self, object: &Object) -> Option<&Object> {
        self.named(object.namespace())
    }

    pub fn version(&self) -> u64 {
        self.state.version()
    }

    pub fn named(&self, name: &str) -> Option<&Object> {
        let deleted = || self.deleted.iter().rfind(|it| it.name() == name);
        self.state
            .get("", name)
            .or_else(deleted)
            .map(|namespace| &**namespace)
    }

    /// For a reply about one `namespace` that no watch follows. Empty if `plan` needs none.
    pub async fn one(
        cacher: &Arc<Cacher>,
        plan: &Plan,
        namespace: &str,
        is_fresh: bool,
    ) -> Result<Self> {
        if !plan.overlay().reads_namespaces() || namespace.is_empty() {
            return Ok(Self::default());
        }
        if let Ok(cached) = cacher.namespaces().serving() {
            let known = match is_fresh {
                true => cacher.prove_by_etcd(&cached).await,
                false => Some(cached.store.snapshot()),
            };
            if let Some(known) = known.filter(|it| it.get("", namespace).is_some()) {
                return Ok(known.into());
            }
        }
        let found = cacher.fetch_namespace(namespace).await;
        let mut only = Snapshot::default();
        if let Some(found) = found.map_err(|error| Unavailable(error.to_string()))? {
            only.insert(found);
        }
        Ok(Arc::new(only).into())
    }

    /// For a reply about `namespace` (empty for all), with every change up to `version` or, for
    /// `None`, up to now. Empty if `plan` needs none.
    pub async fn reaching(
        cacher: &Arc<Cacher>,
        plan: &Plan,
        namespace: &str,
        version: Option<u64>,
    ) -> Result<Self> {
        if !plan.overlay().reads_namespaces() {
            return Ok(Self::default());
        }
        let cached = store(cacher).await?;
        reach(cacher, &cached, namespace, version)
            .await
            .map(Self::from)
    }
}

pub(super) async fn reach(
    cacher: &Arc<Cacher>,
    cached: &Arc<CachedResource>,
    namespace: &str,
    version: Option<u64>,
) -> Result<Arc<Snapshot>> {
    if let Some(known) = version.and_then(|version| cached.known_at(version)) {
        return Ok(known);
    }
    let proven = async {
        (cacher.prove(
            &live_store(cacher).await.ok()?,
            &Selection::of("", namespace),
        ))
        .await
    };
    let proven = Box::pin(proven).await.map(|it| it.snapshot);
    proven.ok_or_else(|| Unavailable("unproven".into()))
}
