//! The namespaces that derived labels come from, in step with the objects of a reply.

mod relabels;
mod watch;

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use kubeveil_cache::wire::Encoding;
use kubeveil_cache::{Ingest, Object, Snapshot};
use kubeveil_filters::Plan;
use tokio::time::timeout;

pub use relabels::{Client, Relabels};
pub use watch::{NamespaceWatch, Seen};

use self::NamespacesError::Unavailable;
use crate::request::Resource;
use crate::resource::{Forwarded, Lookup, Need, Registry, Served, StoreEntry};
use crate::telemetry::cache_status::Bypass;
use crate::upstream::high_water::Shown;
use crate::upstream::{Collection, Form, UpstreamError, UpstreamRequest};

type Result<T, E = NamespacesError> = std::result::Result<T, E>;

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

/// The store of Namespaces that the filters read.
pub fn entry(registry: &Arc<Registry>) -> Arc<StoreEntry> {
    let resource = Resource::namespaces();
    let rules = registry.services.rules.get();
    let needs_whole = rules.of(resource.name()).needs_whole_object();
    registry.pin(&Collection::json(resource), Form::of(!needs_whole))
}

/// What that store holds now, if its feed is up.
pub fn if_live(entry: &StoreEntry) -> Option<Arc<Snapshot>> {
    Some(entry.view().live(entry.pinned()?)?.state.clone())
}

/// The namespace as the apiserver has it now, in JSON with its derived labels.
pub async fn fetch(registry: &Registry, name: &str) -> Result<Option<Arc<Object>>, UpstreamError> {
    let (resource, upstream) = (Resource::namespaces(), &registry.services.upstream);
    let outgoing = UpstreamRequest::get(resource.path("", name));
    let Some(reply) = upstream.fetch_own(outgoing).await?.found()? else {
        return Ok(None);
    };
    let rules = registry.services.rules.get().of(resource.name()).clone();
    let namespace = Ingest::new(Encoding::Json, Vec::new(), Some(rules)).object(&reply.body)?;
    (upstream.marks).record(resource.name(), "", Shown::Version(namespace.version()));
    Ok(Some(Arc::new(namespace)))
}

/// In an outage, the last state does for a read that takes any.
fn lookup<'a>(
    registry: &'a Arc<Registry>,
    entry: &StoreEntry,
    need: Need<'a>,
    otherwise: Forwarded,
) -> Lookup<'a> {
    let max_age = (registry.services.stale_now()).filter(|_| matches!(need, Need::AtLeast(0)));
    Lookup::own(registry, entry, need, otherwise).stale(max_age)
}

/// Reads the store for a reply that cannot do without. After a break, it waits for the feed.
async fn read(registry: &Arc<Registry>, need: Need<'_>) -> Result<Served> {
    let entry = entry(registry);
    let read = async |need| {
        let mut lookup = lookup(registry, &entry, need, Forwarded::Unfiltered);
        lookup.answer(WAIT).await
    };
    let served = match read(need).await {
        Err(Bypass::FeedDown) => {
            drop(timeout(WAIT, entry.until(|it| it.live(Form::Metadata).is_some())).await);
            read(need).await
        }
        // The store has been proven current, so no namespace has such a version yet.
        Err(Bypass::History) => read(Need::AtLeast(0)).await,
        served => served,
    };
    served.map_err(|reason| Unavailable(reason.name().into()))
}

/// The namespaces, of which `name` at least is as new as `need` says. That may be far cheaper to
/// learn from a get than from a proof of them all.
async fn read_one(registry: &Arc<Registry>, name: &str, need: Need<'_>) -> Result<Found> {
    let entry = entry(registry);
    let mut lookup = lookup(registry, &entry, need, Forwarded::Object);
    if (if_live(&entry).is_some() || registry.services.stale_now().is_some())
        && let Ok(served) = lookup.answer(WAIT).await
        && served.state.get("", name).is_some()
    {
        return Ok(Found::InStore(served.state));
    }
    lookup.count_forwarded();
    let fetched = fetch(registry, name).await.map(Found::Fetched);
    fetched.map_err(|error| Unavailable(error.to_string()))
}

enum Found {
    InStore(Arc<Snapshot>),
    Fetched(Option<Arc<Object>>),
}

/// The namespaces for one reply.
#[derive(Clone)]
pub struct Namespaces {
    state: Arc<Snapshot>,
    /// A watch keeps the last few that were deleted: the events of their objects may be still to come.
    deleted: Vec<Arc<Object>>,
}

/// Most replies need none, and share these.
impl Default for Namespaces {
    fn default() -> Self {
        static NONE: LazyLock<Arc<Snapshot>> = LazyLock::new(Arc::default);
        NONE.clone().into()
    }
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
        Some(self.state.get("", name).or_else(deleted)?)
    }

    /// For a reply about one `namespace` that no watch follows. Empty if `plan` needs none.
    pub async fn one(
        registry: &Arc<Registry>,
        plan: &Plan,
        namespace: &str,
        need: Need<'_>,
    ) -> Result<Self> {
        if !plan.overlay().reads_namespaces() || namespace.is_empty() {
            return Ok(Self::default());
        }
        Ok(match Box::pin(read_one(registry, namespace, need)).await? {
            Found::InStore(state) => state.into(),
            Found::Fetched(found) => {
                let mut only = Snapshot::default();
                found.map(|it| only.insert(it));
                Arc::new(only).into()
            }
        })
    }
}

/// A state of the store, for a reply about `namespace` (empty for all).
pub async fn reach(
    registry: &Arc<Registry>,
    namespace: &str,
    mut need: Need<'_>,
) -> Result<Namespaces> {
    if !namespace.is_empty() {
        match read_one(registry, namespace, need).await? {
            Found::InStore(state) => return Ok(state.into()),
            Found::Fetched(found) => need = Need::AtLeast(found.map_or(0, |it| it.version())),
        }
    }
    Ok(read(registry, need).await?.state.into())
}
