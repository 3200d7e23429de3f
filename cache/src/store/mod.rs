//! The objects of one resource: their current state, recent history and watchers.
//!
//! One feed writes. Lists and gets take the published snapshot. Only a watch that starts or ends,
//! a new index and a read of the past briefly take the writer's lock.

mod history;
mod index;
mod indexing;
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
pub use index::IndexKey;
pub use query::{Page, Scan};
pub use snapshot::{Digest, Snapshot, Watermark};
pub use watcher::{Ending, Notice, Watcher};

use crate::Object;
use crate::memory::Counted;
use crate::selector::Selector;
use history::History;
use watcher::Subscriber;
use watcher_index::WatcherIndex;

/// How many past snapshots are held for paged lists. Each keeps replaced objects alive.
const MAX_HELD: usize = 8;

/// What a feed tells its store.
#[derive(Debug)]
pub enum Change {
    /// An object was added or modified.
    Put(Arc<Object>),
    /// An object was deleted, at the version that this last form of it carries.
    Delete(Arc<Object>),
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
    index_bytes: Counted,
}

/// The cache of one resource in one representation.
#[derive(Debug)]
pub struct Store {
    writer: Mutex<Writer>,
    published: ArcSwap<Snapshot>,
    last_change: AtomicU64,
    replaced_bytes: AtomicUsize,
    held: Mutex<VecDeque<(Instant, Arc<Snapshot>)>>,
    /// How many objects the terms on each key have turned down, for want of its index.
    rejected: Mutex<HashMap<IndexKey, usize>>,
}

impl Store {
    /// A store that starts from a complete list.
    pub fn new(listed: Snapshot) -> Arc<Self> {
        Arc::new(Self {
            published: ArcSwap::from_pointee(listed.clone()),
            last_change: AtomicU64::new(listed.newest),
            replaced_bytes: AtomicUsize::new(0),
            held: Mutex::default(),
            rejected: Mutex::default(),
            writer: Mutex::new(Writer {
                history: History::new(listed.version),
                state: listed,
                watchers: WatcherIndex::default(),
                next_id: 0,
                ending: None,
                index_bytes: Counted::default(),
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
                (writer.watchers).for_each_concerned(&event, |it| it.offer(&event));
                writer.history.push(event, now);
                passed(writer.state.watermark());
            }
            Ok(())
        });
        let bytes = writer.state.bytes();
        writer.history.trim(bytes, now);
        self.publish(&mut writer);
        drop(writer);
        let mut held = self.held.lock();
        held.retain(|(since, _)| now.duration_since(*since) < history::MAX_AGE);
        result
    }

    /// Puts each of `objects` in place of another form of the same version. That is no change, so
    /// no watcher is told.
    pub fn replace(&self, objects: Vec<Arc<Object>>) {
        let mut writer = self.writer.lock();
        for object in objects {
            let held = writer.state.by_key(object.key());
            if let Some(held) = held.filter(|it| it.version() == object.version()) {
                self.note_replaced(held.size());
                writer.state.insert(object);
            }
        }
        writer.state.replacements += 1;
        self.publish(&mut writer);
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
            self.publish(&mut writer);
        }
        let bytes = writer.state.bytes();
        writer.history.prepend(&past.history);
        writer.history.trim(bytes, Instant::now());
        true
    }

    /// Goes on from a later list, when the events up to it are lost. A watcher that began ahead of
    /// the store is retired, since it may have seen an object that came and went in between. Any
    /// other expires if an object that it selects differs, and else goes on. It fails if more
    /// differs than the history could hold.
    pub fn relist(&self, listed: Snapshot) -> Result<(), Inconsistent> {
        // Only the caller changes the objects, so they are compared without the lock.
        let (old, version) = (self.snapshot(), listed.version);
        let position = old.version;
        let inconsistent = Inconsistent {
            event: version,
            position,
        };
        if version < position || (version == position && old.digest() != listed.digest()) {
            return Err(inconsistent);
        }
        let (mut events, mut room) = (Vec::new(), History::budget(old.bytes()));
        for (before, after) in old.differences(&listed) {
            let event = Event::inferred(version, before.cloned(), after.cloned());
            let Some(left) = room.checked_sub(event.retained) else {
                return Err(inconsistent);
            };
            room = left;
            events.push(event);
        }
        let (mut writer, now) = (self.writer.lock(), Instant::now());
        let ahead = (writer.watchers.everyone.values()).filter(|it| it.offered() > position);
        (ahead.filter(|it| !it.is_in_step())).for_each(|it| it.end(Ending::Retired));
        for event in events {
            let mut expired = Vec::new();
            writer.watchers.for_each_concerned(&event, |it| {
                expired.extend(
                    it.would_miss(std::slice::from_ref(&event))
                        .then(|| it.clone()),
                );
            });
            // Taken out at once, so that no later difference is tested against them.
            for subscriber in expired {
                subscriber.end(Ending::Expired);
                writer.watchers.remove(&subscriber);
            }
            self.note_replaced(event.before.as_deref().map_or(0, Object::size));
            writer.history.push(event, now);
        }
        writer.history.gaps.push(position + 1..version);
        writer.history.trim(listed.bytes(), now);
        self.last_change.store(listed.newest, Ordering::Release);
        writer.state = listed;
        self.publish(&mut writer);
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

    fn publish(&self, writer: &mut Writer) {
        writer.index_bytes.set(writer.state.index_bytes());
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
        self.undone_to(version).map(Arc::new)
    }

    fn undone_to(&self, version: u64) -> Option<Snapshot> {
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
        Some(past)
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

    /// Its size now.
    pub fn stats(&self) -> StoreStats {
        let writer = self.writer.lock();
        StoreStats {
            objects: writer.state.len(),
            bytes: writer.state.bytes() + writer.index_bytes.get() + writer.history.bytes,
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
        let counted = self.state.bytes() + if deleted { 0 } else { object.size() };
        let sides = match deleted {
            true => [self.state.remove(object.key()), None],
            false => [self.state.insert(object.clone()), Some(object)],
        };
        let freed = counted.saturating_sub(self.state.bytes());
        Ok(Some(Arc::new(Event::new(event, sides, freed))))
    }

    fn events_after(&self, version: u64) -> Result<Vec<Arc<Event>>, TooOld> {
        let oldest = self.history.floor;
        let events = self.history.after(version).ok_or(TooOld { oldest })?;
        Ok(events.cloned().collect())
    }
}
