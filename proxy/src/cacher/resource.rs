//! A filled store, with what is needed to answer from it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;
use http::HeaderValue;
use kubeveil_cache::wire::{Malformed, Shape};
use kubeveil_cache::{Ingest, Object, Snapshot, Store};
use kubeveil_filters::ResourceRules;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::catch_up::CatchUp;
use super::describe::Description;
use super::fill::{Size, object_of_item};
use super::freshness::Proofs;
use super::segments::Segments;
use super::{StoreKey, Table};
use crate::tasks::Tasks;
use crate::upstream::high_water::{HighWaterMark, Shown};
use crate::upstream::{LastHeard, Upstream};

/// For this long, a store without a feed still answers those who accept any age.
const MAX_TIME_WITHOUT_FEED: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    Live,
    /// The feed has been down since then.
    Broken(Instant),
    /// The feed came back then. The cluster may have been restored from a backup meanwhile, so no
    /// fresh read is served until the store has been compared with it.
    Unverified(Instant),
}

pub struct CachedResource {
    pub(super) upstream: Arc<Upstream>,
    pub(super) tasks: Tasks,
    pub key: StoreKey,
    pub store: Arc<Store>,
    pub shape: Arc<Shape>,
    pub(super) ingest: Ingest,
    /// If its objects have rows.
    pub table: Option<Arc<Table>>,
    pub segments: Segments,
    pub description: Description,
    /// The rules that its objects were derived under.
    pub rules: Arc<ResourceRules>,
    /// What the apiserver says with every read of it, such as that the API is deprecated.
    pub warnings: Vec<HeaderValue>,
    pub(super) proofs: Proofs,
    pub(super) catch_up: CatchUp,
    /// Set while `cache.maxStaleness` is.
    pub(super) mark: ArcSwapOption<HighWaterMark>,
    /// The store has every write that finished before this time.
    pub(super) confirmed_at: Mutex<Instant>,
    /// When the feed's connection last carried anything, be it the answer to a ping.
    pub(super) connection_heard: LastHeard,
    /// The lowest version, ahead of the position, from which a watch has begun since the feed was
    /// last heard, and when the last such watch began.
    pub(super) ahead: Mutex<Option<(u64, Instant)>>,
    /// When the feed was last heard before it broke.
    pub(super) heard_before_break: Mutex<Instant>,
    pub(super) verified: Notify,
    /// Held while an index is built.
    pub indexing: Arc<tokio::sync::Mutex<()>>,
    pub(super) health: Mutex<Health>,
    /// What the last comparison showed, while that is ahead of the store's position.
    pub(super) compared: ArcSwapOption<Snapshot>,
    /// When the feed last delivered a change, or else when the store was filled.
    pub(super) changed_at: Mutex<Instant>,
    /// When the feed last delivered anything.
    pub(super) last_heard: Mutex<Instant>,
    /// A version that the store is known to lack, and since when.
    pub(super) missing: Mutex<Option<(u64, Instant)>>,
    pub(super) feed_broke: Notify,
    pub(super) should_verify: Notify,
    pub(super) should_reconnect: Notify,
}

impl CachedResource {
    /// The memory that it counts for in `cache.maxMemory`.
    pub fn bytes(&self) -> usize {
        self.store.stats().bytes + self.segments.bytes()
    }

    pub(super) fn size(&self) -> Size {
        let snapshot = self.store.snapshot();
        Size {
            objects: snapshot.len(),
            bytes: snapshot.bytes(),
        }
    }

    /// An item of a list in the store's representation.
    pub fn object(&self, item: &[u8]) -> Result<Object, Malformed> {
        object_of_item(&self.ingest, self.table.as_deref(), item)
    }

    pub fn health(&self) -> Health {
        *self.health.lock()
    }

    /// Whether a proof of freshness can be built on it.
    pub fn is_live(&self) -> bool {
        self.health() == Health::Live
    }

    /// Waits until it is live, which an unverified store is once it has been compared.
    pub async fn until_live(&self) {
        loop {
            let verified = self.verified.notified();
            if self.is_live() {
                return;
            }
            verified.await;
        }
    }

    /// A comparison that began in the state `health` found no difference.
    pub(super) fn mark_verified(&self, health: Health) {
        let mut now = self.health.lock();
        if *now == health {
            *now = Health::Live;
            self.verified.notify_waiters();
        }
    }

    /// Records that `proven` has every write that finished before `began`.
    pub(super) fn confirm(&self, proven: &Snapshot, began: Instant) {
        if let Some(mark) = &*self.mark.load() {
            mark.confirm(proven, began);
        }
        let mut confirmed_at = self.confirmed_at.lock();
        *confirmed_at = began.max(*confirmed_at);
    }

    /// Raises the resource's high-water mark by what a client is about to be shown.
    pub fn record_shown(&self, shown: Shown<'_>) {
        if self.mark.load().is_some() {
            let (key, marks) = (&self.key, &self.upstream.marks);
            marks.record(key.resource.name(), &key.namespace, shown);
        }
    }

    /// The newest state at hand, which may be that of the last comparison.
    pub fn newest(&self) -> Arc<Snapshot> {
        let (compared, current) = (self.compared.load_full(), self.store.snapshot());
        (compared.filter(|it| it.version() > current.version())).unwrap_or(current)
    }

    /// A state with every write that finished before `time`, if a proof has begun since.
    pub fn proven_since(&self, time: Instant) -> Option<Arc<Snapshot>> {
        let is_proven = *self.confirmed_at.lock() > time && self.is_live();
        is_proven.then(|| self.newest())
    }

    /// A state no older than `version`, if one is at hand without a new proof.
    pub fn known_at(&self, version: u64) -> Option<Arc<Snapshot>> {
        // In this order, since it is dropped once the position has passed it.
        let compared = self.compared.load_full();
        let mut states = std::iter::once(self.store.snapshot()).chain(compared);
        states.find(|state| state.version() >= version)
    }

    /// Frees the compared state once the feed has passed it: it keeps replaced objects alive.
    pub(super) fn drop_compared_if_passed(&self) {
        let position = self.store.position();
        if (self.compared.load().as_ref()).is_some_and(|it| it.version() <= position) {
            self.compared.store(None);
        }
        self.drop_held_if_passed(position);
    }

    /// Whether it is too far behind even for `resourceVersion=0`.
    pub fn is_stale(&self) -> bool {
        matches!(self.health(), Health::Broken(since) if since.elapsed() > MAX_TIME_WITHOUT_FEED)
    }

    /// Something suggests that the store is wrong: it serves no fresh read until it is compared.
    pub fn mark_unverified(&self) {
        let mut health = self.health.lock();
        if *health == Health::Live {
            *health = Health::Unverified(Instant::now());
            self.should_verify.notify_one();
        }
    }

    /// Notes that the resource changed at `version`. Until that arrives, it counts as lag.
    pub fn expect_change(&self, version: u64) {
        let (mut missing, position) = (self.missing.lock(), self.store.position());
        if missing.is_none_or(|(earlier, _)| earlier <= position) {
            *missing = (version > position).then(|| (version, Instant::now()));
        }
    }

    /// How long it has been known to lack a change, or has been without a trusted feed.
    pub fn lag(&self) -> Duration {
        let missing = *self.missing.lock();
        let missing = missing.filter(|(version, _)| *version > self.store.position());
        let behind = missing.map_or(Duration::ZERO, |(_, since)| since.elapsed());
        match self.health() {
            Health::Live => behind,
            Health::Broken(since) | Health::Unverified(since) => behind.max(since.elapsed()),
        }
    }

    /// Gives `work` up when the feed breaks: its connection may be as dead, with nothing to say so.
    pub async fn unless_feed_breaks<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.feed_broke.notified() => None,
            done = work => Some(done),
        }
    }

    /// Notes a watch that begins after `version`. If that is ahead of a feed which has gone silent,
    /// its client may have an object that the store never gets.
    pub fn note_watch(&self, version: u64) {
        if version > self.store.position() {
            let (heard, mut ahead) = (*self.connection_heard.lock(), self.ahead.lock());
            let lowest = ahead
                .filter(|(_, at)| *at > heard)
                .map_or(version, |it| it.0.min(version));
            *ahead = Some((lowest, Instant::now()));
        }
    }

    /// Watchers that began up to this version have nothing that the broken feed did not deliver.
    pub(super) fn known_through(&self) -> u64 {
        let heard = *self.heard_before_break.lock();
        let unheard = self.ahead.lock().filter(|(_, at)| *at > heard);
        unheard.map_or(u64::MAX, |(version, _)| version - 1)
    }

    /// Records that the feed is down, and returns for how long it has been.
    pub(super) fn mark_broken(&self) -> Duration {
        let mut health = self.health.lock();
        let since = match *health {
            Health::Broken(since) => since,
            Health::Unverified(_) => Instant::now(),
            Health::Live => {
                *self.heard_before_break.lock() = *self.connection_heard.lock();
                Instant::now()
            }
        };
        *health = Health::Broken(since);
        self.feed_broke.notify_waiters();
        // What answers next may be a restored cluster, where that version means another state.
        self.compared.store(None);
        self.drop_held_if_passed(u64::MAX);
        since.elapsed()
    }

    /// The feed is known to have missed a change for some time.
    pub fn report_lag(&self) {
        self.expect_change(self.store.position() + 1);
        if self.last_heard.lock().elapsed() > Duration::from_secs(2) {
            self.should_reconnect.notify_waiters();
        }
    }
}
