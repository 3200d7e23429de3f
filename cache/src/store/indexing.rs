//! Which labels and fields a store indexes: those that are selected on often enough to repay it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::index::Index;
use super::{IndexKey, Snapshot, Store};
use crate::object::MAX_INDEXED;
use crate::selector::{NAME_FIELD, NAMESPACE_FIELD, Selector, Subject};

/// Building an index costs about as much as testing every object so many times.
const BUILD_COST: usize = 8;
/// Clients choose the keys, so the count of their scans starts again when there are this many.
const MAX_SCANNED_KEYS: usize = 1024;

impl Store {
    /// Counts a query of `state`, and returns the indexes that it lacks and that are worth having:
    /// that of each computed label, and at most one other, whose scans have cost as much as
    /// building it would. So queries on ever new keys cost little more than their scans.
    pub fn missing_indexes(&self, state: &Snapshot, selector: &Selector) -> Vec<IndexKey> {
        let (mut missing, mut stored) = (Vec::new(), None);
        for (subject, term) in selector.terms() {
            match (state.index(&subject, term), &subject, &*term.key) {
                (Some(index), ..) => *index.used_at.lock() = Instant::now(),
                (_, Subject::Computed(_), _) => missing.push(IndexKey::of(&subject, term)),
                (_, Subject::Field, NAME_FIELD | NAMESPACE_FIELD) => {}
                _ => {
                    let key = IndexKey::of(&subject, term);
                    let scanned = self.count_scan(&key, state.count_in_scope(selector));
                    stored = stored.or((scanned > BUILD_COST * state.len()).then_some(key));
                }
            }
        }
        missing.extend(stored);
        missing
    }

    fn count_scan(&self, key: &IndexKey, objects: usize) -> usize {
        let mut scanned = self.scanned.lock();
        if scanned.len() == MAX_SCANNED_KEYS {
            scanned.clear();
        }
        let sum = scanned.entry(key.clone()).or_default();
        *sum = sum.saturating_add(objects);
        *sum
    }

    /// Whether its present state has that index.
    pub fn has_index(&self, key: &IndexKey) -> bool {
        (self.published.load().indexes.iter()).any(|it| *it.key == *key)
    }

    /// Builds an index, in place of the least recently used if there are too many. It reads every
    /// object, so call it where blocking is allowed. It gives up once it is not wanted.
    pub fn index_while(&self, key: IndexKey, is_wanted: impl Fn() -> bool) {
        let (base, mut index) = (self.snapshot(), Index::new(key));
        for object in base.iter() {
            if !is_wanted() {
                return;
            }
            index.update([None, Some(object)]);
        }
        let mut writer = self.writer.lock();
        // If the feed has outrun the history or listed again meanwhile, queries scan for now.
        let Ok(missed) = writer.events_after(base.version) else {
            return;
        };
        if self.has_index(&index.key) || !writer.state.clones.are_with(&base.clones) {
            return;
        }
        for event in &missed {
            index.update([event.before.as_deref(), event.after.as_deref()]);
        }
        if writer.state.indexes.len() == MAX_INDEXED {
            self.remove_least_used(&mut writer.state, Duration::ZERO);
        }
        Arc::make_mut(&mut writer.state.indexes).push(index);
        self.publish(&mut writer);
    }

    /// `state`, which it had a moment ago, with the indexes that it has now.
    pub fn with_indexes(&self, state: &Arc<Snapshot>) -> Arc<Snapshot> {
        let same = (self.undone_to(state.version.min(self.position())))
            .filter(|it| it.clones.are_with(&state.clones) && it.replacements == state.replacements)
            .filter(|it| it.digest() == state.digest());
        same.map_or_else(|| state.clone(), |it| it.at_version(state.version).into())
    }

    /// Drops the least recently used index if it has been `unused` so long. Returns whether it did.
    pub fn drop_index(&self, unused: Duration) -> bool {
        let mut writer = self.writer.lock();
        let has_dropped = self.remove_least_used(&mut writer.state, unused);
        if has_dropped {
            self.publish(&mut writer);
        }
        has_dropped
    }

    fn remove_least_used(&self, state: &mut Snapshot, unused: Duration) -> bool {
        let uses = state.indexes.iter().map(|it| *it.used_at.lock()).zip(0..);
        let Some((_, position)) = uses.min().filter(|(at, _)| at.elapsed() >= unused) else {
            return false;
        };
        let index = Arc::make_mut(&mut state.indexes).remove(position);
        self.scanned.lock().remove(&index.key);
        true
    }
}
