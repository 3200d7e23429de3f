//! Following the namespaces for one watch whose objects get labels from them.
//!
//! A relabelled namespace changes its objects' labels but not their versions, so no event can tell
//! a watcher of it. The watch is ended with 410 instead, if it has an object there. A watch that
//! resumes is checked against the relabels after the version up to which its client knew them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use kubeveil_cache::selector::{NAME_FIELD, Operator, Selector, Term};
use kubeveil_cache::{Notice, Object, Snapshot, Watcher};
use kubeveil_filters::Plan;
use parking_lot::Mutex;
use tokio::time::timeout;

use super::NamespacesError::Relabelled;
use super::namespaces::{Result, live_store, reach, store};
use super::{CachedResource, Cacher, Namespaces};

/// Without etcd, a proof for each event would cost the apiserver more than the watch saves. An
/// event waits this long instead, for a relabel just before it that travels on another connection.
const FEED_SKEW: Duration = Duration::from_millis(20);
const MAX_DELETED: usize = 256;
const MAX_SENT_AHEAD: usize = 4096;

/// Pairs of a position of the namespaces, and the newest version that was sent while they had it.
#[derive(Default)]
pub(super) struct SentAhead(Mutex<VecDeque<(u64, u64)>>);

impl SentAhead {
    fn record(&self, position: u64, version: u64) {
        let mut pairs = self.0.lock();
        match pairs.back_mut() {
            Some((last, sent)) if *last == position => *sent = version.max(*sent),
            _ => pairs.push_back((position, version)),
        }
        if pairs.len() > MAX_SENT_AHEAD {
            pairs.pop_front();
        }
    }

    /// A client at `version` has been told of every relabel up to the result.
    fn known_through(&self, version: u64) -> u64 {
        let pairs = self.0.lock();
        let ahead = pairs.iter().filter(|(_, sent)| *sent >= version);
        ahead.map(|(position, _)| *position).fold(version, u64::min)
    }
}

impl Cacher {
    /// Records that a list at `version` has the newest labels. On an idle cluster it cannot get a
    /// later version than an event that went out with the old ones, and its watch must be accepted.
    pub fn note_relisted(&self, version: u64) {
        for (_, sent) in self.sent_ahead.0.lock().iter_mut() {
            if *sent == version {
                *sent = version.saturating_sub(1);
            }
        }
    }
}

pub struct NamespaceWatch {
    cacher: Arc<Cacher>,
    cached: Arc<CachedResource>,
    plan: Plan,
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
        let selector = Selector {
            fields: Vec::from_iter(scope.map(|names| Term {
                key: NAME_FIELD.to_owned(),
                operator: Operator::In(names.to_vec()),
            })),
            ..Selector::default()
        };
        let current = cached.store.snapshot();
        let known = (cacher.sent_ahead.known_through(version)).min(current.version());
        let then = cached.store.snapshot_at(known).unwrap_or(current);
        let watcher = cached.store.watch(selector.clone(), then.version());
        let mut watch = Box::new(Self {
            cacher: cacher.clone(),
            cached,
            plan: plan.clone(),
            watcher: watcher.map_err(|_| Relabelled)?,
            began_late: then.version() > known,
            namespaces: then.into(),
            taken: 0,
            relabelled: Vec::new(),
        });
        if watch.began_late {
            Box::pin(watch.compare_with_past(&selector, known)).await;
        }
        watch.advance(version, false).await?;
        Ok(Some(watch))
    }

    /// Finds the relabels between `version`, which is before the store's history, and now.
    async fn compare_with_past(&mut self, selector: &Selector, version: u64) {
        let mut changed = self.namespaces.state.select(selector, None, None).objects;
        changed.retain(|it| it.version() > version);
        if changed.is_empty() {
            return;
        }
        // One that has not reached that version yet shows too many relabels, but misses none.
        let past = self.cached.catch_up(version, true).await;
        let past = past.and_then(|it| it.snapshot_at(version.min(it.position())));
        for after in changed {
            let before = past.as_ref().map(|it| it.get("", after.name()));
            match before {
                Some(Some(before)) => self.note_change(before, &after),
                Some(None) if past.as_ref().is_some_and(|it| it.version() == version) => {}
                _ => self.relabelled.push(after.name().to_owned()),
            }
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
            self.namespaces.state = self.cached.store.snapshot();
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
    /// `version`. An event `is_new` if the watch was waiting for it.
    pub async fn advance(&mut self, version: u64, is_new: bool) -> Result<()> {
        if !self.cached.is_live() && self.cached.known_at(version).is_none() {
            let live = live_store(&self.cacher).await?;
            if !Arc::ptr_eq(&live.store, &self.cached.store) {
                return Err(Relabelled);
            }
            self.cached = live;
        }
        let (cacher, cached) = (&self.cacher, &self.cached);
        let mut is_known =
            cached.known_at(version).is_some() || cacher.prove_by_etcd(cached).await.is_some();
        if !is_known && is_new {
            is_known = timeout(FEED_SKEW, cached.store.reached(version))
                .await
                .is_ok();
        }
        if !is_known {
            cacher.sent_ahead.record(cached.store.position(), version);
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

    /// Waits for the namespace of `object`, which can be newer than the store of them.
    pub async fn await_namespace(&mut self, object: &Object) -> Result<()> {
        let name = object.namespace();
        if !name.is_empty() && self.namespaces.named(name).is_none() {
            reach(&self.cacher, &self.cached, name, Some(object.version())).await?;
            self.drain()?;
        }
        Ok(())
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_knows_the_relabels_up_to_the_position_at_which_its_version_went_out() {
        let sent = SentAhead::default();
        for (position, version) in [(10, 15), (10, 22), (20, 30)] {
            sent.record(position, version);
        }
        let known = [8, 22, 23, 31].map(|version| sent.known_through(version));
        assert_eq!(known, [8, 10, 20, 31]);
    }
}
