//! Which labels and fields a store indexes: those that are selected on often enough to repay it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::index::Index;
use super::{IndexKey, Scan, Snapshot, Store, Writer};
use crate::memory;
use crate::object::MAX_INDEXED;
use crate::selector::{Selector, Subject};

/// Building an index costs about as much as testing every object so many times.
const BUILD_COST: usize = 8;
/// Stored labels and fields have room of their own, since any query builds a computed label's index.
const MAX_STORED: usize = 16;
/// Clients choose the keys. At this many, those that have cost least are forgotten.
const MAX_COUNTED_KEYS: usize = 1024;

impl Snapshot {
    /// The computed labels of `selector` that are not indexed. A scan would cost as much as that.
    pub fn unindexed_computed(&self, selector: &Selector) -> Vec<IndexKey> {
        let terms = (selector.terms()).filter(|it| matches!(it.0, Subject::Computed(_)));
        let unindexed = terms.filter(|(subject, term)| self.index(subject, term).is_none());
        (unindexed.map(|(subject, term)| IndexKey::of(&subject, term))).collect()
    }

    fn has_index(&self, key: &IndexKey) -> bool {
        self.indexes.iter().any(|it| *it.key == *key)
    }
}

impl Store {
    /// Returns the index that would have helped `scan`, once the lack of it has cost as much as
    /// building it would. So queries on ever new keys cost little more than their scans.
    pub fn count_scan(&self, scan: &Scan) -> Option<IndexKey> {
        let (key, objects) = scan.rejected.as_ref()?;
        let mut rejected = self.rejected.lock();
        if rejected.len() == MAX_COUNTED_KEYS {
            let mean = rejected.values().map(|it| it / MAX_COUNTED_KEYS + 1).sum();
            rejected.retain(|_, count| *count > mean);
        }
        let count = rejected.entry(key.clone()).or_default();
        *count = count.saturating_add(*objects);
        (*count >= BUILD_COST * self.published.load().len()).then(|| key.clone())
    }

    /// Whether its present state has that index.
    pub fn has_index(&self, key: &IndexKey) -> bool {
        self.published.load().has_index(key)
    }

    /// Builds an index, in place of the least recently used if there are too many. It reads every
    /// object, so call it where blocking is allowed. It gives up once it is not wanted.
    pub fn index_while(&self, key: IndexKey, is_wanted: impl Fn() -> bool) {
        let (base, mut index) = (self.snapshot(), Index::new(key));
        for object in base.iter() {
            if !is_wanted() {
                return forget_values(&base, &index);
            }
            index.update([None, Some(object)]);
        }
        let mut writer = self.writer.lock();
        // Otherwise the feed has outrun the history, listed again or gone back, and queries scan.
        let follows =
            writer.state.clones.is_same_tree(&base.clones) && writer.state.version >= base.version;
        let (Ok(missed), true) = (writer.events_after(base.version), follows) else {
            return forget_values(&base, &index);
        };
        if writer.state.has_index(&index.key) {
            return;
        }
        for event in &missed {
            index.update([event.before.as_deref(), event.after.as_deref()]);
        }
        let is_computed = index.key.is_computed();
        let is_alike = |it: &Index| it.key.is_computed() == is_computed;
        let most = if is_computed { MAX_INDEXED } else { MAX_STORED };
        if writer
            .state
            .indexes
            .iter()
            .filter(|it| is_alike(it))
            .count()
            == most
        {
            self.remove_least_used(&mut writer, is_alike);
        }
        *index.used_at.lock() = Instant::now();
        Arc::make_mut(&mut writer.state.indexes).push(index);
        self.publish(&mut writer);
    }

    /// `state`, which it has had, with an index that it has gained since. That is
    /// [held](Self::hold) for the others who read the same state.
    pub fn with_index(&self, state: &Snapshot, key: &IndexKey) -> Option<Arc<Snapshot>> {
        let is_same = |it: &Snapshot| {
            (it.watermark(), it.replacements) == (state.watermark(), state.replacements)
                && it.clones.is_same_tree(&state.clones)
                && it.has_index(key)
        };
        if let Some((_, held)) = self.held.lock().iter().find(|(_, it)| is_same(it)) {
            return Some(held.clone());
        }
        let undone = self.undone_to(state.version.min(self.position()))?;
        let indexed = Some(Arc::new(undone.at_version(state.version))).filter(|it| is_same(it))?;
        (self.held.lock()).retain(|(_, it)| it.version != state.version);
        self.hold(&indexed);
        Some(indexed)
    }

    /// Drops the least recently used index if it has been `unused` so long. Returns whether it did.
    pub fn drop_index(&self, unused: Duration) -> bool {
        let mut writer = self.writer.lock();
        let is_unused = |it: &Index| it.used_at.lock().elapsed() >= unused;
        let has_dropped = self.remove_least_used(&mut writer, is_unused);
        if has_dropped {
            self.publish(&mut writer);
        }
        has_dropped
    }

    fn remove_least_used(&self, writer: &mut Writer, may_go: impl Fn(&Index) -> bool) -> bool {
        let indexes = writer.state.indexes.iter().enumerate();
        let oldest =
            (indexes.filter(|(_, it)| may_go(it))).min_by_key(|(_, it)| *it.used_at.lock());
        let Some((position, _)) = oldest else {
            return false;
        };
        let index = Arc::make_mut(&mut writer.state.indexes).remove(position);
        self.rejected.lock().remove(&index.key);
        forget_values(&writer.state, &index);
        true
    }
}

/// The values of a computed label that objects remember are counted only with its index.
fn forget_values(state: &Snapshot, index: &Index) {
    if index.key.is_computed() {
        let (state, key) = (state.clone(), index.key.clone());
        memory::free(state.len(), move || {
            state.iter().for_each(|it| it.forget(&key.key))
        });
    }
}
