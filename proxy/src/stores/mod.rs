//! The registry of stores, and the feeds that fill them and keep them current.

mod cached;
mod describe;
mod feed;
mod fill;
mod upkeep;
mod verify;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use dashmap::DashMap;
use kubeveil_cache::wire::Encoding;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

pub use cached::{CachedResource, Health};
pub use describe::{
    PROBE_NAME, current_version, definitions, is_absent, is_namespaced, of_kind, preferred, probe,
};
pub use feed::watch_from;
pub use fill::list_pages;
pub use upkeep::{keep_up, unready};
pub use verify::{Verdict, verify};

use crate::proxy::Proxy;
use crate::read::Bypass;
use crate::request::{Offer, Resource, View};

/// One resource in one representation.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct StoreKey {
    pub resource: Resource,
    pub encoding: Encoding,
    pub is_metadata_only: bool,
}

impl StoreKey {
    /// Whole objects in JSON.
    pub fn json(resource: Resource) -> Self {
        Self {
            resource,
            encoding: Encoding::Json,
            is_metadata_only: false,
        }
    }

    /// Metadata in JSON.
    pub fn metadata(resource: Resource) -> Self {
        Self {
            is_metadata_only: true,
            ..Self::json(resource)
        }
    }

    /// The `Accept` of a list, or else of a watch, in this representation.
    pub fn accept(&self, is_list: bool) -> String {
        let view = match (self.is_metadata_only, is_list) {
            (false, _) => View::Whole,
            (true, true) => View::MetadataList,
            (true, false) => View::Metadata,
        };
        Offer::new(self.encoding.into(), view).header()
    }

    pub fn representation(&self) -> &'static str {
        match (self.encoding, self.is_metadata_only) {
            (Encoding::Json, false) => "json",
            (Encoding::Json, true) => "json-metadata",
            (Encoding::Protobuf, false) => "protobuf",
            (Encoding::Protobuf, true) => "protobuf-metadata",
        }
    }
}

impl std::fmt::Display for StoreKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (name, version) = (self.resource.name(), self.resource.version());
        write!(f, "{name}/{version} ({})", self.representation())
    }
}

#[derive(Clone)]
pub enum State {
    Filling,
    Serving(Arc<CachedResource>),
    /// With the cause in words.
    Unavailable(Bypass, Arc<str>),
}

/// A store's place in the registry, through its fills and failures.
pub struct Slot {
    pub key: StoreKey,
    state: watch::Sender<State>,
    last_used: Mutex<Instant>,
    /// The proxy's own work reads it, so it is never evicted.
    is_pinned: AtomicBool,
    evicted: CancellationToken,
}

impl Slot {
    pub fn state(&self) -> State {
        self.state.borrow().clone()
    }

    pub fn serving(&self) -> Result<Arc<CachedResource>, Bypass> {
        match &*self.state.borrow() {
            State::Serving(cached) => Ok(cached.clone()),
            State::Filling => Err(Bypass::Filling),
            State::Unavailable(reason, _) => Err(*reason),
        }
    }

    /// As [`serving`](Self::serving), but gives a fill up to `patience` to finish.
    pub async fn serving_within(&self, patience: Duration) -> Result<Arc<CachedResource>, Bypass> {
        match self.serving() {
            Err(Bypass::Filling) if !patience.is_zero() => {
                let mut states = self.state.subscribe();
                let settled = states.wait_for(|state| !matches!(state, State::Filling));
                drop(Box::pin(tokio::time::timeout(patience, settled)).await);
                self.serving()
            }
            settled => settled,
        }
    }

    /// Waits until it serves, however long that takes.
    pub async fn filled(&self) -> Arc<CachedResource> {
        let mut states = self.state.subscribe();
        loop {
            if let Ok(cached) = self.serving() {
                return cached;
            }
            // The sender is `self`'s, so waiting cannot fail.
            let _ = states.changed().await;
        }
    }

    fn is_pinned(&self) -> bool {
        self.is_pinned.load(Ordering::Relaxed)
    }

    fn idle_for(&self) -> Duration {
        self.last_used.lock().elapsed()
    }

    fn touch(&self) {
        *self.last_used.lock() = Instant::now();
    }
}

#[derive(Default)]
pub struct Stores {
    slots: DashMap<StoreKey, Arc<Slot>>,
    preload: upkeep::Preload,
}

impl Stores {
    /// The slot of a store that a client wants, whose fill starts now if it has not.
    pub fn open(&self, proxy: &Arc<Proxy>, key: &StoreKey) -> Result<Arc<Slot>, Bypass> {
        if let Some(slot) = self.slots.get(key) {
            slot.touch();
            return Ok(slot.clone());
        }
        let limit = proxy.rules().config().cache.max_stores.get();
        let is_full = self.slots.iter().filter(|slot| !slot.is_pinned()).count() >= limit;
        match is_full && !self.evict_uncacheable() {
            true => Err(Bypass::MaxStores),
            false => Ok(self.start(proxy, key)),
        }
    }

    /// RBAC allows any version of a resource, so a user can ask for many that do not exist. They
    /// must not keep out one that does.
    fn evict_uncacheable(&self) -> bool {
        let mut slots = self.slots();
        slots
            .retain(|slot| !slot.is_pinned() && matches!(slot.serving(), Err(Bypass::Uncacheable)));
        let idlest = slots.iter().max_by_key(|slot| slot.idle_for());
        idlest.is_some_and(|slot| self.evict_if_idle(slot, Duration::ZERO))
    }

    /// The slot of a store that the proxy itself needs from now on, whatever `cache.never` says.
    pub fn pin(&self, proxy: &Arc<Proxy>, key: &StoreKey) -> Arc<Slot> {
        let slot = self.start(proxy, key);
        slot.is_pinned.store(true, Ordering::Relaxed);
        slot
    }

    fn start(&self, proxy: &Arc<Proxy>, key: &StoreKey) -> Arc<Slot> {
        let slot = self.slots.entry(key.clone()).or_insert_with(|| {
            let slot = Arc::new(Slot {
                key: key.clone(),
                state: watch::Sender::new(State::Filling),
                last_used: Mutex::new(Instant::now()),
                is_pinned: AtomicBool::new(false),
                evicted: CancellationToken::new(),
            });
            tokio::spawn(feed::run(proxy.clone(), slot.clone()));
            slot
        });
        // Under the map's lock, so that `evict_if_idle` cannot take it before its new user has it.
        slot.touch();
        slot.clone()
    }

    /// A store that is filled already. Asking starts nothing, and is no use of it.
    pub fn serving(&self, key: &StoreKey) -> Option<Arc<CachedResource>> {
        self.slots.get(key)?.serving().ok()
    }

    /// Every filled representation of `resource`.
    pub fn representations(
        &self,
        resource: &Resource,
    ) -> impl Iterator<Item = Arc<CachedResource>> {
        let forms = [Encoding::Protobuf, Encoding::Json].map(|it| [(it, false), (it, true)]);
        (forms.into_iter().flatten()).filter_map(|(encoding, is_metadata_only)| {
            self.serving(&StoreKey {
                resource: resource.clone(),
                encoding,
                is_metadata_only,
            })
        })
    }

    /// Every slot, by key.
    pub fn slots(&self) -> Vec<Arc<Slot>> {
        let mut slots: Vec<_> = self.slots.iter().map(|slot| slot.clone()).collect();
        slots.sort_by(|a, b| a.key.cmp(&b.key));
        slots
    }

    /// Removes `slot` and stops its feed, unless it was used within `idle` or is pinned.
    fn evict_if_idle(&self, slot: &Arc<Slot>, idle: Duration) -> bool {
        let is_idle = |_: &_, it: &Arc<Slot>| {
            Arc::ptr_eq(it, slot) && !it.is_pinned() && it.idle_for() >= idle
        };
        let removed = self.slots.remove_if(&slot.key, is_idle);
        removed.map(|(_, slot)| slot.evicted.cancel()).is_some()
    }

    fn bytes(&self) -> usize {
        let serving = self.slots().into_iter().filter_map(|it| it.serving().ok());
        serving.map(|cached| cached.store.stats().bytes).sum()
    }
}
