//! The objects of one resource: their current state, recent history and watchers.
//!
//! One feed writes. Lists and gets take the published snapshot and no lock. Only a watch that
//! starts or ends, and a read of the past, briefly take the writer's lock.

mod history;
mod index;
mod query;
mod snapshot;
mod watcher;
mod watcher_index;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::Instant;

use arc_swap::ArcSwap;
use parking_lot::Mutex;

pub use history::Event;
pub use query::Page;
pub use snapshot::{Digest, Snapshot, Watermark};
pub use watcher::{Ending, Notice, Watcher};

use crate::object::MAX_INDEXED;
use crate::selector::Selector;
use crate::{Computed, Object};
use history::History;
use snapshot::ComputedIndex;
use watcher::Subscriber;
use watcher_index::WatcherIndex;

/// How many past snapshots are held for paged lists. Each keeps replaced objects alive.
const MAX_HELD: usize = 8;

/// What a feed tells its store.
#[derive(Debug)]
pub enum Change {
    /// An object was added or modified.
    Put(Object),
    /// An object was deleted, at the version that this last form of it carries.
    Delete(Object),
    /// Nothing else has changed up to this version.
    Progress(u64),
}

impl Change {
    /// The position that it leads to.
    pub fn version(&self) -> u64 {
        match self {
            Self::Put(object) | Self::Delete(object) => object.version(),
            Self::Progress(version) => *version,
        }
    }
}

/// A change that does not follow from the store's state. The store must be rebuilt.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the event at resourceVersion {event} does not follow the store at {position}")]
pub struct Inconsistent {
    event: u64,
    position: u64,
}

/// The history no longer reaches back to the version asked for.
#[derive(Debug, PartialEq, Eq)]
pub struct TooOld {
    /// The oldest version from which a watch can start.
    pub oldest: u64,
}

/// A store's size.
#[derive(Clone, Copy, Debug, Default)]
pub struct StoreStats {
    /// Objects held.
    pub objects: usize,
    /// Estimated memory of objects, indexes and history.
    pub bytes: usize,
    /// Open watches.
    pub watchers: usize,
}

#[derive(Debug)]
struct Writer {
    state: Snapshot,
    history: History,
    watchers: WatcherIndex,
    next_id: u64,
    ending: Option<Ending>,
}

/// The cache of one resource in one representation.
#[derive(Debug)]
pub struct Store {
    writer: Mutex<Writer>,
    published: ArcSwap<Snapshot>,
    last_change: AtomicU64,
    replaced_bytes: AtomicUsize,
    held: Mutex<VecDeque<(Instant, Arc<Snapshot>)>>,
    index_uses: Mutex<HashMap<Arc<str>, Instant>>,
}

impl Store {
    /// A store that starts from a complete list.
    pub fn new(listed: Snapshot) -> Arc<Self> {
        let newest = listed.iter().map(|object| object.version()).max();
        Arc::new(Self {
            published: ArcSwap::from_pointee(listed.clone()),
            last_change: AtomicU64::new(newest.unwrap_or(0)),
            replaced_bytes: AtomicUsize::new(0),
            held: Mutex::default(),
            index_uses: Mutex::default(),
            writer: Mutex::new(Writer {
                history: History::new(listed.version),
                state: listed,
                watchers: WatcherIndex::default(),
                next_id: 0,
                ending: None,
            }),
        })
    }

    /// Applies changes in order, and publishes one snapshot for all of them.
    pub fn apply(&self, changes: impl IntoIterator<Item = Change>) -> Result<(), Inconsistent> {
        self.apply_each(changes, |_| ())
    }

    /// As [`apply`](Self::apply), and shows `passed` the state after each change of an object.
    pub fn apply_each(
        &self,
        changes: impl IntoIterator<Item = Change>,
        mut passed: impl FnMut(Watermark),
    ) -> Result<(), Inconsistent> {
        let now = Instant::now();
        let mut writer = self.writer.lock();
        let result = changes.into_iter().try_for_each(|change| {
            if let Some(event) = writer.apply(change)? {
                self.last_change.store(event.version, Ordering::Release);
                self.note_replaced(event.before.as_deref().map_or(0, Object::size));
                writer.watchers.offer(&event);
                writer.history.push(event, now);
                passed(writer.state.watermark());
            }
            Ok(())
        });
        let bytes = writer.state.bytes();
        writer.history.trim(bytes, now);
        self.publish(&writer);
        drop(writer);
        let mut held = self.held.lock();
        held.retain(|(since, _)| now.duration_since(*since) < history::MAX_AGE);
        result
    }

    /// Puts each of `objects` in place of another form of the same version. That is no change, so
    /// no watcher is told.
    pub fn replace(&self, objects: impl IntoIterator<Item = Object>) {
        let mut writer = self.writer.lock();
        for object in objects {
            let held = writer.state.by_key(object.key());
            if let Some(held) = held.filter(|it| it.version() == object.version()) {
                self.note_replaced(held.size());
                writer.state.insert(Arc::new(object));
            }
        }
        writer.state.replacements += 1;
        self.publish(&writer);
        // An exact version must now have the new form.
        self.held.lock().clear();
    }

    /// Puts the history of `past` before its own, and returns whether that leaves no gap. A store
    /// that has seen no change goes back to the position of `past`, which has the same objects.
    pub fn extend_history(&self, past: &Self) -> bool {
        let (mut writer, past) = (self.writer.lock(), past.writer.lock());
        if past.state.version < writer.history.floor {
            if !writer.history.is_empty() || past.state.digest() != writer.state.digest() {
                return false;
            }
            writer.state.version = past.state.version;
            self.publish(&writer);
        }
        let bytes = writer.state.bytes();
        writer.history.prepend(&past.history);
        writer.history.trim(bytes, Instant::now());
        true
    }

    /// Goes on from a later list, when the events up to it are lost. A watcher that began ahead of
    /// the store is retired, since it may have seen an object that came and went in between. Any
    /// other expires if an object that it selects differs, and else goes on.
    pub fn relist(&self, listed: Snapshot) -> Result<(), Inconsistent> {
        let mut writer = self.writer.lock();
        let (old, version) = (&writer.state, listed.version);
        if version <= old.version && (version < old.version || old.digest() != listed.digest()) {
            let (event, position) = (version, old.version);
            return Err(Inconsistent { event, position });
        }
        let changed = listed.iter().filter_map(|new| {
            let old = old.by_key(new.key());
            // A restored cluster gives the same version to other objects.
            let is_same = old.is_some_and(|old| old.document().bytes == new.document().bytes);
            (!is_same).then(|| Event::inferred(version, old.cloned(), Some(new.clone())))
        });
        let gone = old.iter().filter(|it| listed.by_key(it.key()).is_none());
        let gone = gone.map(|it| Event::inferred(version, Some(it.clone()), None));
        let (events, position): (Vec<_>, _) = (changed.chain(gone).collect(), old.version);
        for subscriber in writer.watchers.everyone.values() {
            if subscriber.offered() > position && !subscriber.is_in_step() {
                subscriber.end(Ending::Retired);
            } else if subscriber.would_miss(&events) {
                subscriber.end(Ending::Expired);
            }
        }
        let now = Instant::now();
        for event in events {
            self.note_replaced(event.before.as_deref().map_or(0, Object::size));
            writer.history.push(event, now);
        }
        writer.history.gaps.push(position + 1..version);
        writer.history.trim(listed.bytes(), now);
        let newest = listed.iter().map(|object| object.version()).max();
        (self.last_change).store(newest.unwrap_or(0), Ordering::Release);
        self.index_uses.lock().clear();
        writer.state = listed;
        self.publish(&writer);
        Ok(())
    }

    /// Ends the watches that began after `version`, which the cluster has not reached.
    pub fn expire_ahead_of(&self, version: u64) {
        let writer = self.writer.lock();
        let ahead = (writer.watchers.everyone.values()).filter(|it| it.offered() > version);
        ahead.for_each(|it| it.end(Ending::Expired));
    }

    fn note_replaced(&self, bytes: usize) {
        self.replaced_bytes.fetch_add(bytes, Ordering::Relaxed);
    }

    /// Tells the size of the objects that have been replaced since this call, up to `most`. A
    /// reader of the present state keeps no more than that alive.
    pub fn replaced_since_now(
        self: &Arc<Self>,
        most: usize,
    ) -> impl Fn() -> usize + Send + Sync + use<> {
        let read = |store: &Self| store.replaced_bytes.load(Ordering::Relaxed);
        let (store, before) = (Arc::downgrade(self), read(self));
        move || (store.upgrade()).map_or(most, |it| most.min(read(&it).wrapping_sub(before)))
    }

    /// Gives up the oldest snapshot that is [held](Self::hold), and returns whether there was one.
    pub fn release_oldest(&self) -> bool {
        self.held.lock().pop_back().is_some()
    }

    /// Forgets its oldest changes, until so many `bytes` of them or all are gone.
    pub fn shorten_history(&self, bytes: usize) {
        let history = &mut self.writer.lock().history;
        history.trim_to(history.bytes.saturating_sub(bytes), Instant::now());
    }

    /// Whether its history has what a watch after `version` needs.
    pub fn remembers(&self, version: u64) -> bool {
        self.writer.lock().history.after(version).is_some()
    }

    /// The version at which the history begins.
    pub fn oldest(&self) -> u64 {
        self.writer.lock().history.floor
    }

    fn publish(&self, writer: &Writer) {
        self.published.store(Arc::new(writer.state.clone()));
    }

    /// Records a proof that nothing else has changed up to `version`.
    pub fn advance(&self, version: u64) {
        if version > self.position() {
            // Progress is never inconsistent.
            let _ = self.apply([Change::Progress(version)]);
        }
    }

    /// The version up to which every change is applied.
    pub fn position(&self) -> u64 {
        self.published.load().version
    }

    /// The version of the newest change that the store knows.
    pub fn last_change(&self) -> u64 {
        self.last_change.load(Ordering::Acquire)
    }

    /// The current state.
    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.published.load_full()
    }

    /// The state at `version`, if it is held or history can undo the changes since.
    pub fn snapshot_at(&self, version: u64) -> Option<Arc<Snapshot>> {
        if let Some((_, held)) = self.held.lock().iter().find(|(_, s)| s.version == version) {
            return Some(held.clone());
        }
        let writer = self.writer.lock();
        if version > writer.state.version {
            return None;
        }
        let later: Vec<_> = writer.history.after(version)?.cloned().collect();
        let mut past = writer.state.clone().at_version(version);
        drop(writer);
        for event in later.iter().rev() {
            match (&event.before, &event.after) {
                (Some(before), _) => past.insert(before.clone()),
                (None, after) => after.as_ref().and_then(|after| past.remove(after.key())),
            };
        }
        Some(Arc::new(past))
    }

    /// Keeps `snapshot` for the later pages of a list, unless objects have been
    /// [replaced](Self::replace) since.
    pub fn hold(&self, snapshot: &Arc<Snapshot>) {
        let mut held = self.held.lock();
        let is_current = snapshot.replacements == self.published.load().replacements;
        if is_current && held.iter().all(|(_, s)| s.version != snapshot.version) {
            held.truncate(MAX_HELD - 1);
            held.push_front((Instant::now(), snapshot.clone()));
        }
    }

    /// Whether a watch on `selector` would keep the work for each event within its bound.
    pub fn has_room_for(&self, selector: &Selector) -> bool {
        selector.computed.is_empty() || self.writer.lock().watchers.has_room_for(selector)
    }

    /// Watches the changes after `version`, which may lie ahead of the store.
    pub fn watch(self: &Arc<Self>, selector: Selector, version: u64) -> Result<Watcher, TooOld> {
        self.watch_hiding(selector, version, None)
    }

    /// As [`watch`](Self::watch). The selector's term on the label `hiding` is not the client's
    /// own, so [`Watcher::hid_event`] tells when that term alone kept an event back.
    pub fn watch_hiding(
        self: &Arc<Self>,
        selector: Selector,
        version: u64,
        hiding: Option<&'static str>,
    ) -> Result<Watcher, TooOld> {
        let mut writer = self.writer.lock();
        let missed = writer.events_after(version)?;
        writer.next_id += 1;
        let subscriber = Arc::new(Subscriber::new(writer.next_id, selector, version, hiding));
        if subscriber.would_miss(&missed) {
            let oldest = writer.history.gaps.last().map_or(version, |gap| gap.end);
            return Err(TooOld { oldest });
        }
        match writer.ending {
            Some(ending) => subscriber.end(ending),
            None => writer.watchers.add(&subscriber),
        }
        drop(writer);
        subscriber.replay(&missed);
        let store = Arc::downgrade(self);
        Ok(Watcher { store, subscriber })
    }

    /// Ends every watch, present and future, once it has taken what is queued.
    pub fn close(&self, ending: Ending) {
        let mut writer = self.writer.lock();
        self.note_replaced(writer.state.bytes());
        let ending = *writer.ending.get_or_insert(ending);
        (writer.watchers.everyone.values()).for_each(|subscriber| subscriber.end(ending));
    }

    /// Whether the computed label `key` is indexed. Asking counts as a use of the index.
    pub fn uses_index(&self, key: &str) -> bool {
        let mut uses = self.index_uses.lock();
        uses.get_mut(key).map(|at| *at = Instant::now()).is_some()
    }

    /// Indexes a computed label, in place of the least recently used if there are too many.
    /// It reads every object, so call it where blocking is allowed. It gives up once it is not wanted.
    pub fn index_while(&self, label: &Arc<dyn Computed>, is_wanted: impl Fn() -> bool) {
        let base = self.snapshot();
        let mut index = ComputedIndex {
            label: label.clone(),
            postings: index::Postings::default(),
            composites: 0,
        };
        for object in base.iter() {
            if !is_wanted() {
                return;
            }
            index.update(object.key(), None, Some(object));
        }
        let mut writer = self.writer.lock();
        let mut uses = self.index_uses.lock();
        // If the feed outran the history meanwhile, queries scan until the next one tries again.
        let Ok(missed) = writer.events_after(base.version) else {
            return;
        };
        if uses.insert(label.key().clone(), Instant::now()).is_some() {
            return;
        }
        for event in &missed {
            if let Some(object) = event.sides().next() {
                let (before, after) = (event.before.as_deref(), event.after.as_deref());
                index.update(object.key(), before, after);
            }
        }
        let indexes = &mut writer.state.computed;
        indexes.push(index);
        if indexes.len() > MAX_INDEXED {
            indexes.sort_by_key(|index| uses.get(index.label.key()).copied());
            uses.remove(indexes.remove(0).label.key());
        }
        self.publish(&writer);
    }

    /// Its size now.
    pub fn stats(&self) -> StoreStats {
        let writer = self.writer.lock();
        StoreStats {
            objects: writer.state.len(),
            bytes: writer.state.bytes() + writer.history.bytes,
            watchers: writer.watchers.everyone.len(),
        }
    }
}

impl Writer {
    fn apply(&mut self, change: Change) -> Result<Option<Arc<Event>>, Inconsistent> {
        let position = self.state.version;
        let (object, deleted) = match change {
            Change::Progress(version) => {
                self.state.version = position.max(version);
                return Ok(None);
            }
            Change::Put(object) => (object, false),
            Change::Delete(object) => (object, true),
        };
        let event = object.version();
        if event <= position || (deleted && self.state.by_key(object.key()).is_none()) {
            return Err(Inconsistent { event, position });
        }
        self.state.version = event;
        Ok(Some(Arc::new(if deleted {
            Event::new(event, self.state.remove(object.key()), None)
        } else {
            let object = Arc::new(object);
            Event::new(event, self.state.insert(object.clone()), Some(object))
        })))
    }

    fn events_after(&self, version: u64) -> Result<Vec<Arc<Event>>, TooOld> {
        let oldest = self.history.floor;
        let events = self.history.after(version).ok_or(TooOld { oldest })?;
        Ok(events.cloned().collect())
    }
}
