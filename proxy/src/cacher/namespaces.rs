//! The namespaces that derived labels come from, in step with the objects of a reply.
//!
//! A relabelled namespace changes its objects' labels but not their versions, so no event can
//! tell a watcher of it. The watch is ended with 410 instead. For that to reach a client that was
//! disconnected too, no reply carries a version until all namespace changes before it are known.

use std::sync::Arc;
use std::time::Duration;

use kubeveil_cache::selector::{NAME_FIELD, Operator, Selector, Term};
use kubeveil_cache::wire::Encoding;
use kubeveil_cache::{Ingest, Notice, Object, Snapshot, Watcher};
use kubeveil_filters::Plan;

use self::NamespacesError::{Relabelled, Unavailable};
use super::{CachedResource, Cacher, Form, StoreEntry, StoreKey, WaitPolicy};
use crate::base::request::Resource;
use crate::client::{ClientError, UpstreamRequest};

type Result<T, E = NamespacesError> = std::result::Result<T, E>;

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
    pub async fn fetch_namespace(&self, name: &str) -> Result<Option<Arc<Object>>, ClientError> {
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

async fn store(cacher: &Arc<Cacher>) -> Result<Arc<CachedResource>> {
    let entry = cacher.namespaces();
    let serving = entry.serving_within(Duration::from_secs(10)).await;
    serving.map_err(|reason| Unavailable(reason.name().into()))
}

/// The namespaces for one reply.
#[derive(Clone, Default)]
pub struct Namespaces(Arc<Snapshot>);

impl Namespaces {
    pub fn of(&self, object: &Object) -> Option<&Object> {
        self.named(object.namespace())
    }

    pub fn version(&self) -> u64 {
        self.0.version()
    }

    pub fn named(&self, name: &str) -> Option<&Object> {
        self.0.get("", name).map(|namespace| &**namespace)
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
                true => cacher.prove(&cached, WaitPolicy::EtcdOnly).await,
                false => Some(cached.store.snapshot()),
            };
            if let Some(known) = known.filter(|it| it.get("", namespace).is_some()) {
                return Ok(Self(known));
            }
        }
        let found = cacher.fetch_namespace(namespace).await;
        let mut only = Snapshot::default();
        if let Some(found) = found.map_err(|error| Unavailable(error.to_string()))? {
            only.insert(found);
        }
        Ok(Self(Arc::new(only)))
    }

    /// With every change up to `version` or, for `None`, up to now. Empty if `plan` needs none.
    pub async fn reaching(cacher: &Arc<Cacher>, plan: &Plan, version: Option<u64>) -> Result<Self> {
        if !plan.overlay().reads_namespaces() {
            return Ok(Self::default());
        }
        reach(cacher, &store(cacher).await?, version)
            .await
            .map(Self)
    }
}

async fn reach(
    cacher: &Arc<Cacher>,
    cached: &Arc<CachedResource>,
    version: Option<u64>,
) -> Result<Arc<Snapshot>> {
    // A version above any of the namespaces' is from a resource in another etcd: then a proof of
    // the present is all there is.
    let known = version.and_then(|version| cached.known_at(version));
    match known {
        Some(known) => Ok(known),
        None => (Box::pin(cacher.prove(cached, WaitPolicy::Full)).await)
            .ok_or_else(|| Unavailable("unproven".into())),
    }
}

/// Follows the namespaces for one watch, and fails with 410 when its objects change labels.
pub struct NamespaceWatch {
    cacher: Arc<Cacher>,
    cached: Arc<CachedResource>,
    plan: Plan,
    watcher: Watcher,
    /// Deleted namespaces stay: the events of their objects may still be to come.
    namespaces: Namespaces,
    /// Whether it began after the watch did, and so may have missed a namespace that came and went.
    began_late: bool,
}

impl NamespaceWatch {
    /// For a client that has seen the objects in `scope` (`None` for all) up to `version`.
    pub async fn start(
        cacher: &Arc<Cacher>,
        plan: &Plan,
        scope: Option<&[String]>,
        version: u64,
    ) -> Result<Option<Box<Self>>> {
        if !plan.overlay().reads_namespaces() {
            return Ok(None);
        }
        let cached = store(cacher).await?;
        let reached = reach(cacher, &cached, Some(version)).await?;
        let selector = Selector {
            fields: Vec::from_iter(scope.map(|names| Term {
                key: NAME_FIELD.to_owned(),
                operator: Operator::In(names.to_vec()),
            })),
            ..Selector::default()
        };
        let (then, from) = match cached.store.snapshot_at(version) {
            Some(then) => (then, version),
            // Outside the history, only a namespace that has not changed since is known.
            None if reached
                .iter()
                .any(|it| it.version() > version && selector.matches(it)) =>
            {
                return Err(Relabelled);
            }
            None => (reached.clone(), reached.version()),
        };
        let watcher = cached.store.watch(selector, from).map_err(|_| Relabelled)?;
        let mut watch = Box::new(Self {
            cacher: cacher.clone(),
            cached,
            plan: plan.clone(),
            watcher,
            namespaces: Namespaces(then),
            began_late: from > version,
        });
        watch.drain()?;
        Ok(Some(watch))
    }

    pub fn namespaces(&self) -> &Namespaces {
        &self.namespaces
    }

    fn take(&mut self, notice: &Notice) -> Result<()> {
        let Some(after) = &notice.event.after else {
            return Ok(());
        };
        let plan = &self.plan;
        if let Some(before) = self.namespaces.named(after.name())
            && plan.overlay().differs(before, after)
            && (plan.admits(Some(before)) || plan.admits(Some(after)))
        {
            return Err(Relabelled);
        }
        Arc::make_mut(&mut self.namespaces.0).insert(after.clone());
        Ok(())
    }

    fn drain(&mut self) -> Result<()> {
        while let Some(notice) = self.watcher.try_next() {
            self.take(&notice)?;
        }
        match self.watcher.has_ended() {
            true => Err(Relabelled),
            false => Ok(()),
        }
    }

    /// Must succeed before the client is sent anything at `version`.
    pub async fn reach(&mut self, version: u64) -> Result<()> {
        reach(&self.cacher, &self.cached, Some(version)).await?;
        self.drain()
    }

    /// Whether the watch shows `object`, as far as its namespace decides.
    pub fn admits(&self, object: &Object) -> Result<bool> {
        match self.namespaces.of(object) {
            None if self.began_late && !object.namespace().is_empty() => Err(Relabelled),
            namespace => Ok(self.plan.admits(namespace)),
        }
    }

    /// Returns when the watch must end. Cancelling it loses nothing.
    pub async fn broken(watch: Option<&mut Self>) -> NamespacesError {
        let Some(watch) = watch else {
            return std::future::pending().await;
        };
        loop {
            let next = watch.watcher.next().await.map_err(|_| Relabelled);
            if let Err(error) = next.and_then(|notice| watch.take(&notice)) {
                return error;
            }
        }
    }
}
