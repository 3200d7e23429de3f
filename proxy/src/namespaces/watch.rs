//! Following the namespaces for one watch whose objects get labels from them.
//!
//! A relabelled namespace changes its objects' labels but not their versions, so no event can tell
//! a watcher of it. The watch is ended with 410 instead, if it has an object there. A watch that
//! resumes is checked against the relabels after the version up to which its client knew them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use kubeveil_cache::selector::{NAME_FIELD, Operator, Selector, Term};
use kubeveil_cache::{Notice, Object, Snapshot, Store, Watcher};
use kubeveil_filters::Plan;
use tokio::time::timeout;

use super::NamespacesError::Relabelled;
use super::{Client, Namespaces, Relabels, Result, reach, read};
use crate::request::Resource;
use crate::resource::{Description, Need, StoreEntry, View};
use crate::upstream::Form;

/// Without etcd, a proof for each event would cost the apiserver more than the watch saves. An
/// event waits this long instead, for a relabel just before it that travels on another connection.
const FEED_SKEW: Duration = Duration::from_millis(20);
const MAX_DELETED: usize = 256;
/// How many earlier versions of Namespaces one watch may have read from the apiserver.
const MAX_PAST_VERSIONS: usize = 256;

/// What a client has when a watch begins.
#[derive(Clone, Copy)]
pub enum Seen {
    Nothing,
    /// It is about to get the state at this version.
    State(u64),
    /// It got this version earlier, from any replica.
    Resumed(u64),
}

pub struct NamespaceWatch {
    relabels: Arc<Relabels>,
    entry: Arc<StoreEntry>,
    store: Arc<Store>,
    plan: Plan,
    client: Client,
    /// Whether the watched resource lies in the same etcd as the namespaces.
    shares_versions: bool,
    /// The last version that the client was sent, and that of the namespaces at the time.
    told: Option<(u64, u64)>,
    watcher: Watcher,
    /// The store's own snapshot, so that no watch has a copy.
    namespaces: Namespaces,
    /// Whether it began after the watch did, and so may have missed a namespace that came and went.
    began_late: bool,
    /// The version of the last change that has been taken.
    taken: u64,
    /// The namespaces whose objects look different now, until [`check`](Self::check) has judged them.
    relabelled: Vec<String>,
}

impl Drop for NamespaceWatch {
    fn drop(&mut self) {
        if let Some((version, known)) = self.told {
            self.relabels.note_told(self.client, version, known);
        }
    }
}

impl NamespaceWatch {
    /// For a `client` of the objects of `resource` in `scope` (`None` for all).
    pub async fn start(
        relabels: &Arc<Relabels>,
        plan: &Plan,
        (client, resource): (Client, &Resource),
        scope: Option<Vec<String>>,
        seen: Seen,
    ) -> Result<Box<Self>> {
        let served = read(&relabels.registry, Need::AtLeast(0)).await?;
        let store = served.store;
        let selector = Selector {
            fields: Vec::from_iter(scope.map(|names| Term {
                key: NAME_FIELD.to_owned(),
                operator: Operator::In(names),
            })),
            ..Selector::default()
        };
        let shares_versions = relabels.shares_versions(resource).await;
        let current = store.snapshot();
        let known = match seen {
            Seen::State(version) if shares_versions => version,
            Seen::State(_) | Seen::Nothing => current.version(),
            Seen::Resumed(version) => {
                relabels.known_through(&store, (client, version), shares_versions)
            }
        };
        let known = known.min(current.version());
        // Where the client is among the versions of the namespaces, if that can be said.
        let at = match seen {
            Seen::State(version) | Seen::Resumed(version) if shares_versions => Some(version),
            _ => None,
        };
        let mut earliest = [known.max(store.oldest())].into_iter().chain(at);
        let then = earliest.find_map(|it| store.snapshot_at(it));
        let then = then.unwrap_or(current);
        let watcher = store.watch(selector.clone(), then.version());
        let mut watch = Box::new(Self {
            relabels: relabels.clone(),
            entry: served.entry,
            began_late: then.version() > at.unwrap_or(known),
            store,
            plan: plan.clone(),
            client,
            shares_versions,
            told: None,
            watcher: watcher.map_err(|_| Relabelled)?,
            namespaces: then.into(),
            taken: 0,
            relabelled: Vec::new(),
        });
        if watch.namespaces.version() > known {
            let (scope, at) = ((&*served.description, &selector), at.unwrap_or(u64::MAX));
            Box::pin(watch.compare_with_past(scope, known, at)).await;
        }
        if let Seen::State(version) | Seen::Resumed(version) = seen {
            watch.advance(version, None, false).await?;
        } else {
            watch.drain()?;
        }
        Ok(watch)
    }

    /// Finds the relabels between `known`, which is before the store's history, and the start of that.
    async fn compare_with_past(
        &mut self,
        (description, selector): (&Description, &Selector),
        known: u64,
        at: u64,
    ) {
        let all = self.namespaces.state.select(selector, None, None).objects;
        let mut changed: BTreeMap<_, _> = all.into_iter().map(|it| (it.version(), it)).collect();
        let mut unknown_since = known;
        for _ in 0..MAX_PAST_VERSIONS {
            let Some(after) = changed.last_entry().filter(|it| *it.key() > known) else {
                return;
            };
            let before = match self.relabels.previous(description, after.get()).await {
                Ok(before) => before,
                // What etcd has compacted is minutes old, and no replica lags by that much.
                Err(error) if error.code() == Some(410) => {
                    unknown_since = at;
                    break;
                }
                Err(_) => break,
            };
            let after = after.remove();
            if let Some(before) = before.filter(|it| it.version() < after.version()) {
                self.note_change(&before, &after);
                changed.insert(before.version(), before);
            }
        }
        let unknown = changed
            .into_values()
            .filter(|it| it.version() > unknown_since);
        self.relabelled
            .extend(unknown.map(|it| it.name().to_owned()));
    }

    /// Notes that the client gets `version`, after [`check`](Self::check) has succeeded.
    pub fn note_sent(&mut self, version: u64) {
        if !self.has_relabels() {
            self.told = Some((version, self.namespaces.version()));
        }
    }

    /// A version of the watched resource as one that the namespaces must reach.
    fn comparable(&self, version: u64) -> u64 {
        match self.shares_versions {
            true => version,
            false => u64::MAX,
        }
    }

    pub fn namespaces(&self) -> &Namespaces {
        &self.namespaces
    }

    fn note_change(&mut self, before: &Object, after: &Object) {
        let plan = &self.plan;
        if plan.overlay().differs(before, after)
            && (plan.admits(Some(before)) || plan.admits(Some(after)))
        {
            self.relabelled.push(after.name().to_owned());
        }
    }

    fn take(&mut self, notice: &Notice) {
        match (&notice.event.before, &notice.event.after) {
            (Some(before), Some(after)) => self.note_change(before, after),
            (Some(before), None) => {
                let deleted = &mut self.namespaces.deleted;
                deleted.drain(..deleted.len().saturating_sub(MAX_DELETED - 1));
                deleted.push(before.clone());
            }
            _ => {}
        }
        self.taken = notice.event.version;
    }

    /// Moves to a state that has exactly the changes which have been taken.
    fn drain(&mut self) -> Result<()> {
        loop {
            // The store queues a change before it publishes it.
            self.namespaces.state = self.store.snapshot();
            while let Some(notice) = self.watcher.try_next() {
                self.take(&notice);
            }
            if self.taken <= self.namespaces.version() || self.watcher.has_ended() {
                break;
            }
            std::thread::yield_now();
        }
        match self.watcher.has_ended() {
            true => Err(Relabelled),
            false => Ok(()),
        }
    }

    /// Must succeed, and then [`check`](Self::check) too, before the client is sent anything at
    /// `version`, such as `object`. An event `is_new` if the watch was waiting for it.
    pub async fn advance(
        &mut self,
        version: u64,
        object: Option<&Object>,
        is_new: bool,
    ) -> Result<()> {
        self.catch_up(version, is_new).await?;
        // The namespace of an object can be newer than the store of them.
        if let Some(object) = object
            && !object.namespace().is_empty()
            && self.namespaces.of(object).is_none()
        {
            let need = Need::AtLeast(self.comparable(object.version()));
            reach(&self.relabels.registry, object.namespace(), need).await?;
            self.drain()?;
        }
        Ok(())
    }

    async fn catch_up(&mut self, version: u64, is_new: bool) -> Result<()> {
        let version = self.comparable(version);
        let has_version = |view: &View| view.serving.iter().any(|it| it.state.version() >= version);
        let (registry, view) = (&self.relabels.registry, self.entry.view());
        // In an outage no relabel can be learned of. One that shows afterwards still ends the watch.
        if has_version(&view) || registry.services.upstream.outage.is_on() {
            return self.drain();
        }
        if view.live(Form::Metadata).is_none() {
            let served = read(registry, Need::LINEARIZABLE).await?;
            if !Arc::ptr_eq(&served.store, &self.store) {
                return Err(Relabelled);
            }
        } else if registry.prove_by_etcd(&self.entry).await.is_none() && is_new {
            // A relabel that comes later still ends the watch.
            drop(timeout(FEED_SKEW, self.entry.until(has_version)).await);
        }
        self.drain()
    }

    pub fn has_relabels(&self) -> bool {
        !self.relabelled.is_empty()
    }

    /// Fails if the client has an object of a relabelled namespace. It has what the selector picks
    /// from the state, and may have any if that is not known.
    pub fn check(&mut self, view: Option<(&Snapshot, &Selector)>) -> Result<()> {
        if !self.has_relabels() {
            return Ok(());
        }
        let (state, selector) = view.ok_or(Relabelled)?;
        let mut names = std::mem::take(&mut self.relabelled);
        names.sort_unstable();
        names.retain(|name| (selector.namespaces.as_ref()).is_none_or(|it| it.contains(name)));
        let selector = Selector {
            namespaces: Some(names),
            ..selector.clone()
        };
        match state.select(&selector, None, Some(1)).objects.is_empty() {
            true => Ok(()),
            false => Err(Relabelled),
        }
    }

    /// Whether the watch shows `object`, as far as its namespace decides.
    pub fn admits(&self, object: &Object) -> Result<bool> {
        match self.namespaces.of(object) {
            None if self.began_late && !object.namespace().is_empty() => Err(Relabelled),
            namespace => Ok(self.plan.admits(namespace)),
        }
    }

    /// Returns when there is a relabel to [`check`](Self::check). Cancelling it loses nothing.
    pub async fn relabel(watch: Option<&mut Self>) -> Result<()> {
        let Some(watch) = watch else {
            return std::future::pending().await;
        };
        while !watch.has_relabels() {
            let notice = watch.watcher.next().await.map_err(|_| Relabelled)?;
            watch.take(&notice);
            watch.drain()?;
        }
        Ok(())
    }
}
