//! The state that a reply shows: the objects that a read asks for, and the namespaces in step with them.

use std::sync::Arc;

use kubeveil_cache::Snapshot;

use super::CachedRead;
use crate::handlers::read::Miss;
use crate::handlers::read::options::Version;
use crate::namespaces::{NamespaceWatch, Namespaces, Seen};
use crate::request::Verb;
use crate::resource::{Forwarded, Lookup, MAX_WAIT, Need};
use crate::telemetry::cache_status::Bypass;

pub(super) struct ReplyState {
    /// Empty for a watch that resumes.
    pub snapshot: Arc<Snapshot>,
    /// Empty unless labels derive from them.
    pub namespaces: Namespaces,
    pub namespace_watch: Option<Box<NamespaceWatch>>,
}

impl ReplyState {
    pub fn mean_size(&self) -> usize {
        self.snapshot.bytes() / self.snapshot.len().max(1)
    }

    fn of(snapshot: Arc<Snapshot>, namespace_watch: Option<Box<NamespaceWatch>>) -> Self {
        let namespaces = namespace_watch.as_ref().map(|it| it.namespaces().clone());
        Self {
            snapshot,
            namespaces: namespaces.unwrap_or_default(),
            namespace_watch,
        }
    }
}

impl CachedRead<'_> {
    pub(super) async fn state(&mut self) -> Result<ReplyState, Miss> {
        let (read, verb) = (self.read, self.read.request.info.verb);
        let mut snapshot = self.served.state.clone();
        let exact = match self.parsed.paging.version {
            Version::Exactly(version) if verb == Verb::Watch => {
                return Box::pin(self.resume(version)).await;
            }
            Version::Exactly(version) => Some(version),
            _ => None,
        };
        if let Some(version) = exact.filter(|it| *it != snapshot.version()) {
            snapshot = (self.served.store.snapshot_at(version)).ok_or(Bypass::History)?;
        }
        if verb == Verb::List {
            (read.check_relist(Some((&snapshot, &self.parsed.selector)))).await?;
            if exact.is_none() && read.check_rules_since(snapshot.version()).is_err() {
                return Err(Bypass::Relabelled.into());
            }
        }
        let state = match read.plan.overlay().reads_namespaces() {
            true => Box::pin(self.with_namespaces(snapshot)).await?,
            false => ReplyState::of(snapshot, None),
        };
        if verb == Verb::List && read.plan.overlay().reads_namespaces() {
            read.on_listed(&state.namespaces)(state.snapshot.version());
        }
        read.registry().record_shown(&self.served);
        Ok(state)
    }

    async fn with_namespaces(&mut self, snapshot: Arc<Snapshot>) -> Result<ReplyState, Miss> {
        let (read, info) = (self.read, &self.read.request.info);
        let namespaces = match (info.verb, self.parsed.paging.version) {
            (Verb::Get, _) => {
                let object = snapshot.get(&info.namespace, &info.name);
                read.namespace(object.map_or("", |it| it.namespace()))
                    .await?
            }
            (_, Version::Exactly(version)) => read.namespaces(Some(version)).await?,
            (_, asked) => {
                if asked == Version::Fresh {
                    read.namespaces(None).await?;
                }
                return self.past_relabels().await;
            }
        };
        Ok(ReplyState {
            namespaces,
            ..ReplyState::of(snapshot, None)
        })
    }

    /// A state from whose version a watch is accepted. With an older one, the client would list and
    /// watch for ever. One proof serves all who list again after a relabel.
    async fn past_relabels(&mut self) -> Result<ReplyState, Miss> {
        let (read, selector) = (self.read, &self.parsed.selector);
        let needs = [Need::AtLeast(0), Need::LINEARIZABLE].into_iter();
        let mut needs = needs.filter(|_| !read.is_stale());
        loop {
            let state = &self.served.state;
            let mut watch = read.watch_namespaces(Seen::State(state.version())).await?;
            if (watch.as_mut()).is_none_or(|it| it.check(Some((state, selector))).is_ok()) {
                return Ok(ReplyState::of(state.clone(), watch));
            }
            let (need, version) = (needs.next().ok_or(Bypass::Relabelled)?, state.version());
            let store = (self.served.entry.key.clone(), self.parsed.form);
            let mut lookup = Lookup::new(read.registry(), store, "", need, Forwarded::Unfiltered);
            let later = lookup.answer(MAX_WAIT).await.or(Err(Bypass::Relabelled))?;
            if later.state.version() > version && Arc::ptr_eq(&later.store, &self.served.store) {
                self.served = later;
            }
        }
    }

    async fn resume(&self, version: u64) -> Result<ReplyState, Miss> {
        let (read, served, selector) = (self.read, &self.served, &self.parsed.selector);
        read.check_rules_since(version)?;
        if !served.store.remembers(version) {
            return Err(Bypass::History.into());
        }
        let mut watch = read.watch_namespaces(Seen::Resumed(version)).await?;
        if let Some(watch) = watch.as_mut().filter(|it| it.has_relabels()) {
            let store = (&served.entry.key, &served.store);
            let state = read.registry().state_at(store, version).await;
            watch.check(state.as_deref().map(|it| (it, selector)))?;
        }
        let empty = Snapshot::default().at_version(version);
        Ok(ReplyState::of(empty.into(), watch))
    }
}
