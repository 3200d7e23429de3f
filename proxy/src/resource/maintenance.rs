//! Preloading stores, and evicting those that are idle or do not fit.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use kubeveil_cache::wire::Encoding;
use kubeveil_filters::Rules;
use kubeveil_filters::config::PreloadEncoding;

use super::machine::{FeedInput, Loss, Want};
use super::view::Method;
use super::{Registry, Serving, StoreEntry};
use crate::memory;
use crate::request::Resource;
use crate::upstream::{Collection, Form};

/// What the names in `cache.preload` stand for.
pub(super) type Preloaded = HashMap<String, Result<Resource, String>>;

fn preload_keys(rules: &Rules, resource: &Resource) -> Vec<Collection> {
    let json = Collection::json(resource.clone());
    let key = |encoding: &PreloadEncoding| match encoding {
        PreloadEncoding::Protobuf if resource.is_built_in() => json.encoded(Encoding::Protobuf),
        _ => json.clone(),
    };
    let encodings = rules.config().cache.preload_encodings();
    encodings.iter().map(key).collect()
}

fn preloaded(rules: &Rules) -> impl Iterator<Item = &str> {
    let names = rules.config().cache.preload.iter().map(|it| it.as_str());
    names.filter(|name| rules.may_cache(name))
}

impl Registry {
    /// Why the proxy is not ready yet. Once ready it stays so: it forwards what it cannot serve.
    pub fn unready(&self) -> Option<String> {
        if self.was_ready.get().is_some() {
            return None;
        }
        let rules = self.services.rules.get();
        for name in preloaded(&rules) {
            let resource = match self.preloaded.lock().get(name).cloned() {
                Some(Ok(resource)) => resource,
                Some(Err(cause)) => return Some(format!("cannot preload {name}: {cause}")),
                None => return Some(format!("preloading {name}")),
            };
            for key in preload_keys(&rules, &resource) {
                let view = self.entry(&key).map(|it| it.view()).unwrap_or_default();
                if view.serving(Form::Whole).is_none() {
                    return Some(match view.refusal(Form::Whole) {
                        Some(refusal) => format!("cannot preload {name}: {}", refusal.cause),
                        None => format!("preloading {name}"),
                    });
                }
            }
        }
        let _ = self.was_ready.set(());
        None
    }

    /// The resources in `cache.preload` that the apiserver has been found to serve.
    pub fn preloaded(&self) -> Vec<Resource> {
        let (rules, known) = (self.services.rules.get(), self.preloaded.lock());
        (preloaded(&rules).filter_map(|it| known.get(it)?.clone().ok())).collect()
    }

    fn serving(&self) -> Vec<(Arc<StoreEntry>, Serving)> {
        let with_store =
            |entry: Arc<StoreEntry>| Some((entry.clone(), entry.view().serving.clone()?));
        self.entries().into_iter().filter_map(with_store).collect()
    }

    /// Frees memory whenever it is short. Runs for ever.
    pub async fn reclaim(self: Arc<Self>) {
        let on_cut = || {
            self.services.metrics.memory_cuts.inc();
        };
        memory::reclaim(|| self.shrink_caches(), on_cut).await;
    }

    /// Gives up something that only saves work, and returns whether there was any. The next page of
    /// a list whose state is gone comes from history or from the apiserver.
    fn shrink_caches(&self) -> bool {
        self.fit(*self.services.rules.get().config().cache.max_memory);
        let stores = self.serving();
        let released = stores.iter().filter(|it| it.1.store.release_oldest());
        let segments = stores.iter().map(|it| &it.1.description.segments);
        let compressed = segments.filter(|it| it.bytes() > 0);
        released.count() > 0 || compressed.map(|it| it.trim(None)).count() > 0
    }

    /// Runs for ever.
    pub async fn maintain(self: Arc<Self>) {
        loop {
            let rules = self.services.rules.get();
            self.evict_idle(&rules);
            self.fit(*rules.config().cache.max_memory);
            self.preload(&rules).await;
            self.renew_proofs();
            // The allocator gives memory back only as it is used, so an idle proxy would keep its peak.
            mimalloc::collect(true);
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    async fn preload(self: &Arc<Self>, rules: &Rules) {
        for name in preloaded(rules) {
            let known = self.preloaded.lock().get(name).cloned();
            let resource = match known {
                Some(Ok(resource)) => Ok(resource),
                _ => (self.services.upstream.preferred(name).await).map_err(|it| it.to_string()),
            };
            for key in resource.iter().flat_map(|it| preload_keys(rules, it)) {
                // Opening it counts as a use, so it never goes idle. Refusals show in `unready`.
                let _ = self.open(&key, Form::Whole);
            }
            self.preloaded.lock().insert(name.to_owned(), resource);
        }
    }

    /// Proves stores even if nobody reads them: all for `cache.staleIfError`, and one that lacks a
    /// change which etcd has shown, so that its lag shows and a stalled feed is opened again.
    fn renew_proofs(&self) {
        let (interval, now) = (self.services.renewal_interval(), Instant::now());
        for (entry, serving) in self.serving() {
            let last_change =
                (self.etcd.as_ref()).and_then(|it| it.last_change(&entry.published.location));
            let is_behind = last_change > Some(serving.state.version());
            let is_due = interval.is_some_and(|it| now - serving.proof.began > it);
            if is_behind || (is_due && serving.unproven_since.is_none()) {
                let has_etcd = is_behind || self.has_etcd(&entry.key, Some(&entry));
                entry.tell(FeedInput::Prove(Want {
                    since: now,
                    method: Method::for_store(serving.state.len(), has_etcd),
                    may_compare: false,
                }));
            }
        }
    }

    fn evict_idle(self: &Arc<Self>, rules: &Rules) {
        for entry in self.entries() {
            if let Some(form) = entry.pinned() {
                self.pin(&entry.key, form);
            } else if entry.view().has_watchers() || self.services.upstream.outage.is_on() {
                entry.touch();
            }
            let timeout = *rules.config().cache.idle_timeout;
            if (entry.view().serving.as_ref()).is_some_and(|it| it.store.drop_index(timeout)) {
                entry.republish();
            }
            let _changing = self.changing.lock();
            let is_idle = entry.last_used().elapsed() >= timeout;
            let is_unwanted = is_idle || !rules.may_cache(entry.key.resource.name());
            let is_current = (self.entry(&entry.key)).is_some_and(|it| Arc::ptr_eq(&it, &entry));
            if is_unwanted && is_current && entry.pinned().is_none() {
                self.remove(&entry);
            }
        }
    }

    /// Keeps the stores that serve within `max_memory`. A fill keeps to its room by itself.
    fn fit(&self, max_memory: usize) {
        let mut stores = self.serving();
        // The largest goes first: that costs the fewest resources their cache.
        stores.sort_by_key(|(_, it)| std::cmp::Reverse(it.state.bytes()));
        let objects: usize = stores.iter().map(|(_, it)| it.state.bytes()).sum();
        let mut excess = objects.saturating_sub(max_memory);
        stores.retain(|(entry, it)| {
            let stays =
                excess == 0 || it.state.is_empty() || entry.pinned() >= Some(it.description.form);
            if !stays {
                excess = excess.saturating_sub(it.state.bytes());
                entry.tell(FeedInput::Lose(Loss::OverMemory));
            }
            stays
        });
        // Compressed segments may have the room that is left, and give way first. That is not what
        // requests or fills hold either, or segments would grow back as soon as they gave way.
        let bytes = || stores.iter().map(|(_, it)| it.bytes()).sum::<usize>();
        let room = max_memory.checked_sub(bytes().max(memory::used()));
        (stores.iter()).for_each(|(_, it)| it.description.segments.trim(room));
        // A burst of writes costs history and then indexes, but no store whose objects fit.
        let mut excess = bytes().saturating_sub(max_memory);
        for (_, it) in stores.iter().filter(|(entry, _)| entry.pinned().is_none()) {
            let before = it.bytes();
            it.store.shorten_history(excess);
            excess = excess.saturating_sub(before.saturating_sub(it.bytes()));
        }
        for (entry, it) in &stores {
            while bytes() > max_memory && it.store.drop_index(Duration::ZERO) {
                entry.republish();
            }
        }
        memory::set_limit(max_memory, bytes().max(self.object_bytes.load(Relaxed)));
    }
}
