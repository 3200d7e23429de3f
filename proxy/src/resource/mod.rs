//! The cached resources. One task owns each, and a read is a pure function of what it publishes.
//!
//! `machine/` is the owner's logic and `driver.rs` its task. `plan.rs` decides what a read gets from
//! a [`View`], and `lookup.rs` waits until it does. This file is the registry of them all.

mod definition;
mod demand;
mod describe;
mod driver;
mod lookup;
mod machine;
mod maintenance;
mod plan;
mod requests;
#[cfg(test)]
mod tests;
mod view;

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use dashmap::DashMap;
use kubeveil_cache::Store;
use moka::policy::EvictionPolicy;
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};

pub use demand::InFlight;
pub use describe::Description;
pub use lookup::{Lookup, MAX_WAIT, Served};
pub use plan::{Forwarded, Need, PAGE};
pub use view::{Health, Serving, View};

use crate::freshness::Etcd;
use crate::services::Services;
use crate::telemetry::cache_status::Bypass;
use crate::upstream::high_water::HighWaterMark;
use crate::upstream::{Collection, Form};
use demand::Demand;
use driver::Published;
use machine::{ENCODINGS, FeedInput, Input, Loss, index};
use plan::Read;

/// A resource that is read once opens no store.
const READS_TO_OPEN: usize = 2;
/// About the requests of a fill. One that may well save nothing is tried only after as many reads.
const READS_IN_DOUBT: usize = 8;
/// For how many stores that are not open the reads are counted, and for how long after the last.
const MAX_DEMANDS: u64 = 16_384;
const KEEP_DEMAND: Duration = Duration::from_secs(600);

/// A store's place in the registry, through its fills and failures.
pub struct StoreEntry {
    pub key: Collection,
    published: Arc<Published>,
    owner: mpsc::UnboundedSender<Input>,
    demand: Arc<Demand>,
    /// The widest form that the proxy's own work reads. Such a store is never evicted.
    pinned: Mutex<Option<Form>>,
}

impl StoreEntry {
    pub fn view(&self) -> Arc<View> {
        self.views().borrow().clone()
    }

    fn views(&self) -> &watch::Sender<Arc<View>> {
        &self.published.views[index(self.key.encoding)]
    }

    /// The first view of which `holds` is true.
    pub async fn until(&self, holds: impl Fn(&View) -> bool) -> Arc<View> {
        let mut views = self.views().subscribe();
        let view = views.wait_for(|it| holds(it)).await.map(|it| it.clone());
        // The sender is `self`'s, so waiting cannot fail.
        view.unwrap_or_default()
    }

    /// Waits until it serves the form that is pinned, however long that takes.
    pub async fn filled(&self) -> Arc<Store> {
        loop {
            let form = self.pinned().unwrap_or(Form::Metadata);
            let view = self.until(|it| it.serving(form).is_some()).await;
            if let Some(it) = view.serving(form) {
                return it.store.clone();
            }
        }
    }

    /// Has its owner publish the store again, after its indexes have changed.
    pub fn republish(&self) {
        drop(self.owner.send(Input::Tick));
    }

    fn tell(&self, input: FeedInput) {
        // The owner outlives its senders.
        drop(self.owner.send(Input::Feed(self.key.encoding, input)));
    }

    pub fn pinned(&self) -> Option<Form> {
        *self.pinned.lock()
    }

    fn last_used(&self) -> Instant {
        self.demand.reads.lock().last
    }

    fn touch(&self) {
        self.demand.reads.lock().last = Instant::now();
    }
}

pub struct Registry {
    pub services: Arc<Services>,
    etcd: Option<Arc<Etcd>>,
    entries: DashMap<Collection, Arc<StoreEntry>>,
    /// Held while an entry is added or removed, so that a resource has one owner.
    changing: Mutex<()>,
    /// By a hash of the key, which a client chooses.
    demands: moka::sync::Cache<u64, Arc<Demand>>,
    hasher: RandomState,
    /// The objects of all stores, filled or not yet.
    object_bytes: AtomicUsize,
    preloaded: Mutex<maintenance::Preloaded>,
    was_ready: OnceLock<()>,
}

impl Registry {
    pub fn new(services: Arc<Services>, etcd: Option<Arc<Etcd>>) -> Arc<Self> {
        let demands = moka::sync::Cache::builder().eviction_policy(EvictionPolicy::lru());
        let demands = demands.time_to_idle(KEEP_DEMAND);
        Arc::new(Self {
            services,
            etcd,
            entries: DashMap::new(),
            changing: Mutex::default(),
            demands: demands.max_capacity(MAX_DEMANDS).build(),
            hasher: RandomState::new(),
            object_bytes: AtomicUsize::new(0),
            preloaded: Mutex::default(),
            was_ready: OnceLock::new(),
        })
    }

    /// `None` without `--etcd-servers`.
    pub fn is_etcd_connected(&self) -> Option<bool> {
        self.etcd.as_ref().map(|etcd| etcd.is_connected())
    }

    /// Whether a proof from etcd is to be expected. It shows changes by resource, so it can say
    /// nothing of the store of one namespace.
    fn has_etcd(&self, key: &Collection, entry: Option<&StoreEntry>) -> bool {
        let etcd = self.etcd.as_ref().filter(|_| key.namespace.is_empty());
        etcd.is_some_and(|etcd| match entry {
            Some(entry) => etcd.may_hold(&entry.published.location),
            None => etcd.is_connected(),
        })
    }

    /// Asking starts nothing, and is no use of it.
    pub fn entry(&self, key: &Collection) -> Option<Arc<StoreEntry>> {
        self.entries.get(key).map(|entry| entry.clone())
    }

    /// The entry that would answer a read of `namespace`, if there is one. It turns `key` into
    /// that of the namespace alone where the proxy may not read the whole cluster.
    pub fn find(&self, key: &mut Collection, namespace: &str) -> Option<Arc<StoreEntry>> {
        let entry = self.entry(key)?;
        if namespace == key.namespace || !entry.views().borrow().is_forbidden() {
            return Some(entry);
        }
        // So that the refusal is remembered for as long as it is of use.
        entry.touch();
        namespace.clone_into(&mut key.namespace);
        self.entry(key)
    }

    fn demand(&self, key: &Collection) -> Arc<Demand> {
        (self.demands).get_with(self.hasher.hash_one(key), Demand::new)
    }

    /// How many such reads must miss before `key`, whose store shows `view`, is opened.
    fn reads_to_open(&self, key: &Collection, view: Option<&View>, read: &Read<'_>) -> usize {
        match view {
            Some(view) if view.refusal(read.form).is_some() => READS_IN_DOUBT,
            Some(view) if view.wanted >= Some(read.form) => 0,
            _ if read.is_kept_for_outage && !self.is_full() => 1,
            None if !key.namespace.is_empty() || self.is_full() => READS_IN_DOUBT,
            _ if read.needs_own_request() => READS_IN_DOUBT,
            _ => READS_TO_OPEN,
        }
    }

    /// Counts a read that found no store, and opens one if there have been enough.
    fn count_miss(self: &Arc<Self>, key: &Collection, read: &Read<'_>, demand: &Demand) {
        let view = self.entry(key).map(|it| it.view());
        let needed = self.reads_to_open(key, view.as_deref(), read);
        let mut reads = demand.reads.lock();
        reads.count_miss(Instant::now());
        let is_enough = reads.misses.0 >= needed;
        drop(reads);
        if is_enough {
            let _ = self.open(key, read.form);
        }
        // The proxy may have been given the right to read the whole cluster since.
        let everywhere = Collection {
            namespace: String::new(),
            ..key.clone()
        };
        if let Some(entry) = self.entry(&everywhere).filter(|it| it.key != *key) {
            self.count_miss(&everywhere, read, &entry.demand);
        }
    }

    fn is_full(&self) -> bool {
        let limit = self.services.rules.get().config().cache.max_stores.get();
        let unpinned = self.entries.iter().filter(|it| it.pinned().is_none());
        self.entries.len() >= limit && unpinned.count() >= limit
    }

    /// Starts the fill of a store that a client wants, unless it has that form or has just failed.
    /// That counts as a use of it.
    pub fn open(self: &Arc<Self>, key: &Collection, form: Form) -> Result<(), Bypass> {
        let _changing = self.changing.lock();
        let entry = match self.entry(key) {
            Some(entry) => entry,
            None if self.is_full() && !self.displace(&self.demand(key)) => {
                return Err(Bypass::MaxStores);
            }
            None => self.insert(key),
        };
        entry.touch();
        entry.demand.reads.lock().misses.0 = 0;
        let is_pinned = false;
        entry.tell(FeedInput::Open { form, is_pinned });
        Ok(())
    }

    /// Makes room for a store that is in such demand. RBAC allows any version of a resource, so a
    /// user can ask for many that do not exist: what cannot be filled goes first. Otherwise a store
    /// goes that nobody has used during all those reads, so that two never take turns.
    fn displace(&self, demand: &Demand) -> bool {
        let (misses, since) = demand.reads.lock().misses;
        let rank = |entry: &Arc<StoreEntry>| {
            let (view, last_used) = (entry.view(), entry.last_used());
            // The stores of single namespaces are found by way of that refusal.
            let is_forbidden = view.is_forbidden() && entry.key.namespace.is_empty();
            let is_useless = view.wanted.is_none() && view.refusal.is_some() && !is_forbidden;
            let is_idle = misses >= READS_IN_DOUBT && last_used < since && !view.has_watchers();
            (entry.pinned().is_none() && (is_useless || is_idle))
                .then_some((!is_useless, last_used))
        };
        let entries = self.entries();
        let ranked = entries.iter().filter_map(|it| Some((rank(it)?, it)));
        let idlest = ranked.min_by_key(|(rank, _)| *rank);
        if misses >= READS_IN_DOUBT {
            demand.reads.lock().misses.0 = 0;
        }
        idlest.map(|(_, entry)| self.remove(entry)).is_some()
    }

    /// The entry of a store that the proxy itself needs from now on, whatever `cache.never` says.
    pub fn pin(self: &Arc<Self>, key: &Collection, form: Form) -> Arc<StoreEntry> {
        // An owner that has panicked has forgotten what was wanted.
        let is_open = |it: &Arc<StoreEntry>| it.views().borrow().wanted.is_some();
        if let Some(entry) = (self.entry(key)).filter(|it| it.pinned() >= Some(form) && is_open(it))
        {
            return entry;
        }
        let _changing = self.changing.lock();
        let entry = self.entry(key).unwrap_or_else(|| self.insert(key));
        let pinned = entry.pinned().map_or(form, |it| it.max(form));
        *entry.pinned.lock() = Some(pinned);
        let (form, is_pinned) = (pinned, true);
        entry.tell(FeedInput::Open { form, is_pinned });
        entry
    }

    fn insert(self: &Arc<Self>, key: &Collection) -> Arc<StoreEntry> {
        let sibling = (ENCODINGS.into_iter()).find_map(|it| self.entry(&key.encoded(it)));
        let (published, owner) = match sibling {
            Some(it) => (it.published.clone(), it.owner.clone()),
            None => driver::spawn(self, key),
        };
        let entry = Arc::new(StoreEntry {
            key: key.clone(),
            published,
            owner,
            demand: self.demand(key),
            pinned: Mutex::default(),
        });
        // Before the fill, so that the fill is a proof that covers all that has been shown.
        self.mark(
            &entry,
            *self.services.rules.get().config().cache.max_staleness,
        );
        self.entries.insert(key.clone(), entry.clone());
        entry
    }

    fn remove(&self, entry: &StoreEntry) {
        self.entries.remove(&entry.key);
        entry.tell(FeedInput::Lose(Loss::Evicted));
    }

    /// Nothing is recorded of a resource until a read of it may be bounded.
    fn mark<'a>(
        &self,
        entry: &'a StoreEntry,
        max_staleness: Duration,
    ) -> Option<&'a HighWaterMark> {
        let (name, marks) = (entry.key.resource.name(), &self.services.upstream.marks);
        let track = || marks.track(name, &entry.key.namespace);
        (!max_staleness.is_zero()).then(|| &**entry.published.mark.get_or_init(track))
    }

    /// Every entry, by key.
    pub fn entries(&self) -> Vec<Arc<StoreEntry>> {
        let mut entries: Vec<_> = self.entries.iter().map(|entry| entry.clone()).collect();
        entries.sort_by(|a, b| a.key.cmp(&b.key));
        entries
    }

    /// What the objects of all stores leave of `cache.maxMemory`.
    pub fn room(&self) -> usize {
        let max_memory = *self.services.rules.get().config().cache.max_memory;
        max_memory.saturating_sub(self.object_bytes.load(Relaxed))
    }
}
