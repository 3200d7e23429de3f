//! The state that a read asks for, proven fresh if it must be.

use std::sync::Arc;

use kubeveil_cache::wire::List;
use kubeveil_cache::{Object, Snapshot};

use super::CachedRead;
use crate::base::cache_status::{Bypass, Source};
use crate::base::request::{Query, Verb, name_selector};
use crate::cacher::{NamespaceWatch, Namespaces, NamespacesError, WaitPolicy, list_pages};
use crate::handlers::ApiError;
use crate::handlers::read::Miss;
use crate::handlers::read::options::Version;

pub(super) struct State {
    /// Empty for a watch that resumes.
    pub snapshot: Arc<Snapshot>,
    /// Empty unless labels derive from them.
    pub namespaces: Namespaces,
    pub namespace_watch: Option<Box<NamespaceWatch>>,
}

impl CachedRead<'_> {
    pub(super) async fn prove_fresh(&self, source: &mut Source) -> Result<State, Miss> {
        let (read, version) = (self.read, self.paging.version);
        let (info, mut namespaces) = (&read.request.info, Namespaces::default());
        if info.verb == Verb::Watch {
            return Box::pin(self.start_of_watch(source)).await;
        }
        let (snapshot, namespace_watch) = (self.snapshot().await?, None);
        if info.verb == Verb::List {
            read.check_relist().await?;
            let is_exact = matches!(version, Version::Exactly(_));
            if !is_exact && read.check_rules_since(snapshot.version()).is_err() {
                return Err(Bypass::Relabelled.into());
            }
        }
        if read.plan.overlay().reads_namespaces() {
            namespaces = Box::pin(self.namespaces_for(&snapshot)).await?;
        }
        Ok(State {
            snapshot,
            namespaces,
            namespace_watch,
        })
    }

    fn wait_policy(&self) -> WaitPolicy {
        let (info, query) = (&self.read.request.info, &self.read.request.query);
        let narrows = |key: &&str| !query.text(key).is_empty();
        let is_narrow = || {
            !info.namespace.is_empty()
                || ["labelSelector", "fieldSelector", "limit"]
                    .iter()
                    .any(narrows)
        };
        match info.verb {
            Verb::Get => WaitPolicy::EtcdOnly,
            _ if self.read.plan.has_derived_terms() => WaitPolicy::Full,
            Verb::List if self.paging.version == Version::Fresh && is_narrow() => {
                WaitPolicy::BriefUnlessFutile
            }
            _ => WaitPolicy::Brief,
        }
    }

    async fn snapshot(&self) -> Result<Arc<Snapshot>, Bypass> {
        let (cached, store) = (&self.cached, &self.cached.store);
        let prove = async || match self.read.cacher().prove(cached, self.wait_policy()).await {
            Some(proven) => Ok(proven),
            None if cached.is_live() => Err(Bypass::Unproven),
            None => Err(Bypass::FeedDown),
        };
        let (version, is_exact) = match self.paging.version {
            Version::Fresh => return prove().await,
            Version::AtLeast(version) => (version, false),
            Version::Exactly(version) => (version, true),
        };
        if is_exact && let Some(then) = store.snapshot_at(version) {
            return Ok(then);
        }
        let recent = match cached.known_at(version) {
            Some(recent) => recent,
            None => prove().await?,
        };
        match is_exact {
            _ if recent.version() == version => Ok(recent),
            false if recent.version() > version => Ok(recent),
            _ => store.snapshot_at(version).ok_or(Bypass::History),
        }
    }

    /// The namespaces for a get or a list of `snapshot`.
    async fn namespaces_for(&self, snapshot: &Snapshot) -> Result<Namespaces, Miss> {
        let (cacher, plan, info) = (self.read.cacher(), &self.read.plan, &self.read.request.info);
        let (asked, version) = (self.paging.version, snapshot.version());
        match (info.verb, asked) {
            (Verb::Get, _) => {
                let object = snapshot.get(&info.namespace, &info.name);
                let namespace = object.map_or("", |it| it.namespace());
                return Ok(
                    Namespaces::one(cacher, plan, namespace, asked == Version::Fresh).await?,
                );
            }
            (_, Version::Exactly(_)) => {
                return Ok(Namespaces::reaching(cacher, plan, Some(version)).await?);
            }
            (_, Version::Fresh) => drop(Namespaces::reaching(cacher, plan, None).await?),
            (_, Version::AtLeast(_)) => {}
        }
        // If a watch from this version would be refused, the client would list and watch for ever.
        match NamespaceWatch::start(cacher, plan, self.selector.namespaces.as_deref(), version)
            .await
        {
            Err(NamespacesError::Relabelled) => Err(Bypass::Relabelled.into()),
            namespace_watch => Ok(namespace_watch?
                .map(|it| it.namespaces().clone())
                .unwrap_or_default()),
        }
    }

    async fn start_of_watch(&self, source: &mut Source) -> Result<State, Miss> {
        let (read, scope) = (self.read, self.selector.namespaces.as_deref());
        let start_from = async |snapshot: Arc<Snapshot>| {
            let namespace_watch = read.watch_namespaces(scope, snapshot.version()).await?;
            let namespaces = namespace_watch
                .as_ref()
                .map(|it| it.namespaces().clone())
                .unwrap_or_default();
            Ok(State {
                snapshot,
                namespaces,
                namespace_watch,
            })
        };
        if let Version::Exactly(version) = self.paging.version {
            read.check_rules_since(version)?;
            return start_from(Snapshot::default().at_version(version).into()).await;
        }
        match self.snapshot().await {
            Ok(snapshot) => match start_from(snapshot).await {
                Err(Miss::Refuse(ApiError::Namespaces(NamespacesError::Relabelled))) => {}
                started => return started,
            },
            Err(Bypass::Unproven) if self.paging.version == Version::Fresh => {}
            Err(reason) => return Err(reason.into()),
        }
        *source = Source::Forwarded(Bypass::InitialState);
        let snapshot = self.list_upstream().await.map_err(|_| Bypass::Unproven)?;
        start_from(snapshot.into()).await
    }

    /// What the watch selects, from a consistent list. The store takes over after its version.
    async fn list_upstream(&self) -> Result<Snapshot, ApiError> {
        let (request, cached) = (self.read.request, &self.cached);
        let mut query = Query::default()
            .with("labelSelector", &self.read.plan.stored_selector())
            .with("fieldSelector", &request.query.text("fieldSelector"));
        if !request.info.name.is_empty() {
            query = query.with_field_term(&name_selector(&request.info.name));
        }
        let mut snapshot = Snapshot::default();
        let on_page = |_: &_, list: &List<'_>| {
            for item in &list.items {
                let object: Object = cached.object(item)?;
                if self.selector.matches(&object) {
                    snapshot.insert(Arc::new(object));
                }
            }
            Ok::<_, ApiError>(())
        };
        let (upstream, namespace) = (&request.upstream, &request.info.namespace);
        let version = list_pages(upstream, &cached.key, namespace, &query, on_page).await?;
        Ok(snapshot.at_version(version))
    }
}
