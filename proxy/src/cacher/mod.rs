//! The registry of stores, the feeds that keep them current, and the proofs that they are.

mod catch_up;
mod definition;
mod demand;
mod describe;
mod discovery;
mod feed;
mod fill;
mod freshness;
mod key;
mod maintenance;
mod namespace_watch;
mod namespaces;
mod pages;
mod relabels;
mod resource;
mod segments;
mod table;
mod verify;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use dashmap::DashMap;
use kubeveil_cache::wire::Encoding;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

pub use demand::{InFlight, Load};
pub use describe::{definitions, probe};
pub use discovery::{DiscoveryDocument, DiscoveryKey, Fetched};
pub use freshness::{CROWD_WORTH_REVIEWS, Etcd, EtcdArgs, FreshRead, Method};
pub use key::{Form, StoreKey};
pub use namespace_watch::{NamespaceWatch, Seen};
pub use namespaces::{Namespaces, NamespacesError};
pub use pages::{Pages, Part};
pub use relabels::Client;
pub use resource::{CachedResource, Health};
pub use segments::{Piece, Segment};
pub use table::{AgeText, Cells, Table};
pub use verify::{Proven, Scope, Selection};

use crate::config::rules::CurrentRules;
use crate::request::Resource;
use crate::tasks::Tasks;
use crate::telemetry::cache_status::Bypass;
use crate::telemetry::metrics::Metrics;
use crate::upstream::Upstream;

const MAX_PASSED_ON: usize = 2;

#[derive(Clone)]
pub enum State {
    Filling,
    Serving(Arc<CachedResource>),
    /// With the cause in words.
    Unavailable(Bypass, Arc<str>),
}

/// A store's place in the registry, through its fills and failures.
pub struct StoreEntry {
    pub key: StoreKey,
    state: watch::Sender<State>,
    last_used: Mutex<Instant>,
    /// The proxy's own work reads it, so it is never evicted.
    is_pinned: AtomicBool,
    evicted: CancellationToken,
    /// The first few clients whose reads did not wait for the fill that is under way.
    passed_on: Mutex<Vec<[u8; 32]>>,
}

impl StoreEntry {
    pub fn state(&self) -> State {
        self.state.borrow().clone()
    }

    fn set_state(&self, state: State) -> State {
        self.passed_on.lock().clear();
        self.state.send_replace(state)
    }

    /// Whether `client` is one of the first few to read during this fill. Many clients are a crowd
    /// even if their reads do not overlap.
    pub fn may_pass_on(&self, client: [u8; 32]) -> bool {
        let mut clients = self.passed_on.lock();
        if clients.len() < MAX_PASSED_ON && !clients.contains(&client) {
            clients.push(client);
        }
        clients.contains(&client)
    }

    pub fn serving(&self) -> Result<Arc<CachedResource>, Bypass> {
        match &*self.state.borrow() {
            State::Serving(cached) => Ok(cached.clone()),
            State::Filling => Err(Bypass::Filling),
            State::Unavailable(reason, _) => Err(*reason),
        }
    }

    /// As [`serving`](Self::serving), but gives a fill up to `time_limit` to finish.
    pub async fn serving_within(
        &self,
        time_limit: Duration,
    ) -> Result<Arc<CachedResource>, Bypass> {
        match self.serving() {
            Err(Bypass::Filling) if !time_limit.is_zero() => {
                let mut states = self.state.subscribe();
                let settled = states.wait_for(|state| !matches!(state, State::Filling));
                drop(Box::pin(tokio::time::timeout(time_limit, settled)).await);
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

    pub fn touch(&self) {
        *self.last_used.lock() = Instant::now();
    }
}

pub struct Cacher {
    upstream: Arc<Upstream>,
    etcd: Option<Arc<Etcd>>,
    rules: Arc<CurrentRules>,
    metrics: Arc<Metrics>,
    tasks: Tasks,
    entries: DashMap<StoreKey, Arc<StoreEntry>>,
    preload: maintenance::Preload,
    documents: discovery::DiscoveryCache,
    /// The size of the stores that are being filled.
    filling: AtomicUsize,
    demand: Arc<demand::Demand>,
    relabels: relabels::Relabels,
}

impl Cacher {
    pub fn new(
        upstream: Arc<Upstream>,
        etcd: Option<Arc<Etcd>>,
        rules: Arc<CurrentRules>,
        metrics: Arc<Metrics>,
        tasks: Tasks,
    ) -> Arc<Self> {
        let (entries, preload, documents, demand, relabels) = Default::default();
        Arc::new(Self {
            upstream,
            etcd,
            rules,
            metrics,
            tasks,
            entries,
            preload,
            documents,
            filling: AtomicUsize::new(0),
            demand,
            relabels,
        })
    }

    /// `None` without `--etcd-servers`.
    pub fn is_etcd_connected(&self) -> Option<bool> {
        self.etcd.as_ref().map(|etcd| etcd.is_connected())
    }

    pub fn has_etcd(&self) -> bool {
        self.etcd.is_some()
    }

    /// The entry that would answer a read of `namespace`, if there is one. It turns `key` into
    /// that of the namespace alone where the proxy may not read the whole cluster.
    pub fn find(&self, key: &mut StoreKey, namespace: &str) -> Option<Arc<StoreEntry>> {
        let entry = self.entries.get(key)?.clone();
        let is_forbidden = matches!(
            &*entry.state.borrow(),
            State::Unavailable(Bypass::ProxyForbidden, _)
        );
        if !is_forbidden || namespace == key.namespace {
            return Some(entry);
        }
        // So that the refusal is remembered for as long as it is of use.
        entry.touch();
        namespace.clone_into(&mut key.namespace);
        self.entries.get(key).map(|entry| entry.clone())
    }

    /// Opens the store for a read of `namespace`, and gives it up to `time_limit` to be filled.
    pub async fn serving_within(
        self: &Arc<Self>,
        key: &StoreKey,
        namespace: &str,
        time_limit: Duration,
    ) -> Result<Arc<CachedResource>, Bypass> {
        let (mut key, started) = (key.clone(), Instant::now());
        loop {
            self.find(&mut key, namespace);
            let entry = self.open(&key)?;
            match entry
                .serving_within(time_limit.saturating_sub(started.elapsed()))
                .await
            {
                Err(Bypass::ProxyForbidden) if namespace != key.namespace => {}
                settled => return settled,
            }
        }
    }

    /// The entry of a store that a client wants, whose fill starts now if it has not.
    pub fn open(self: &Arc<Self>, key: &StoreKey) -> Result<Arc<StoreEntry>, Bypass> {
        if let Some(entry) = self.entries.get(key) {
            entry.touch();
            return Ok(entry.clone());
        }
        let limit = self.rules.get().config().cache.max_stores.get();
        let is_full = self
            .entries
            .iter()
            .filter(|entry| !entry.is_pinned())
            .count()
            >= limit;
        match is_full && !self.evict_uncacheable() {
            true => Err(Bypass::MaxStores),
            false => Ok(self.start(key)),
        }
    }

    /// RBAC allows any version of a resource, so a user can ask for many that do not exist, or for
    /// many namespaces that the proxy may not read. They must not keep out a store that works.
    fn evict_uncacheable(&self) -> bool {
        let mut entries = self.entries();
        entries.retain(|entry| {
            !entry.is_pinned()
                && matches!(
                    entry.serving(),
                    Err(Bypass::Uncacheable | Bypass::ProxyForbidden)
                )
        });
        let idlest = entries.iter().max_by_key(|entry| entry.idle_for());
        idlest.is_some_and(|entry| self.evict_if_idle(entry, Duration::ZERO))
    }

    /// The entry of a store that the proxy itself needs from now on, whatever `cache.never` says.
    pub fn pin(self: &Arc<Self>, key: &StoreKey) -> Arc<StoreEntry> {
        let entry = self.start(key);
        entry.is_pinned.store(true, Ordering::Relaxed);
        entry
    }

    fn start(self: &Arc<Self>, key: &StoreKey) -> Arc<StoreEntry> {
        let entry = self.entries.entry(key.clone()).or_insert_with(|| {
            let entry = Arc::new(StoreEntry {
                key: key.clone(),
                state: watch::Sender::new(State::Filling),
                last_used: Mutex::new(Instant::now()),
                is_pinned: AtomicBool::new(false),
                evicted: CancellationToken::new(),
                passed_on: Mutex::default(),
            });
            (self.tasks).run_to_end("feed", (self.clone(), entry.clone()), |it| {
                feed::run(it.0, it.1)
            });
            entry
        });
        // Under the map's lock, so that `evict_if_idle` cannot take it before its new user has it.
        entry.touch();
        entry.clone()
    }

    /// A store that is filled already. Asking starts nothing, and is no use of it.
    pub fn serving(&self, key: &StoreKey) -> Option<Arc<CachedResource>> {
        self.entries.get(key)?.serving().ok()
    }

    /// Every filled store of the objects or the metadata of `resource`.
    pub fn representations(
        &self,
        resource: &Resource,
    ) -> impl Iterator<Item = Arc<CachedResource>> {
        let forms = [Encoding::Protobuf, Encoding::Json].map(|it| [(it, false), (it, true)]);
        (forms.into_iter().flatten()).filter_map(|(encoding, is_metadata_only)| {
            self.serving(&StoreKey {
                encoding,
                form: Form::of(is_metadata_only),
                ..StoreKey::json(resource.clone())
            })
        })
    }

    /// Every entry, by key.
    pub fn entries(&self) -> Vec<Arc<StoreEntry>> {
        let mut entries: Vec<_> = self.entries.iter().map(|entry| entry.clone()).collect();
        entries.sort_by(|a, b| a.key.cmp(&b.key));
        entries
    }

    /// Removes `entry` and stops its feed, unless it was used within `idle` or is pinned.
    fn evict_if_idle(&self, entry: &Arc<StoreEntry>, idle: Duration) -> bool {
        let is_idle = |_: &_, it: &Arc<StoreEntry>| {
            Arc::ptr_eq(it, entry) && !it.is_pinned() && it.idle_for() >= idle
        };
        let removed = self.entries.remove_if(&entry.key, is_idle);
        removed.map(|(_, entry)| entry.evicted.cancel()).is_some()
    }

    fn filled(&self) -> impl Iterator<Item = Arc<CachedResource>> + use<> {
        self.entries().into_iter().flat_map(|it| it.serving())
    }

    /// The objects of all stores, filled or not yet.
    fn object_bytes(&self) -> usize {
        let filled: usize = self.filled().map(|it| it.store.stats().bytes).sum();
        filled + self.filling.load(Ordering::Relaxed)
    }

    fn bytes(&self) -> usize {
        self.filled().map(|cached| cached.bytes()).sum()
    }
}
