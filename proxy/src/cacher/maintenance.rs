//! Preloading stores, and evicting those that are idle or do not fit.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use kubeveil_cache::wire::Encoding;
use kubeveil_filters::Rules;
use kubeveil_filters::config::PreloadEncoding;
use parking_lot::Mutex;

use super::fill::FillError;
use super::{Cacher, State, StoreKey};
use crate::memory;
use crate::request::Resource;

/// What the names in `cache.preload` stand for, and whether they have ever all been filled.
#[derive(Default)]
pub(super) struct Preload {
    resolved: Mutex<HashMap<String, Result<Resource, String>>>,
    is_done: std::sync::OnceLock<()>,
}

fn preload_keys(rules: &Rules, resource: &Resource) -> Vec<StoreKey> {
    let key = |encoding: &PreloadEncoding| StoreKey {
        encoding: match encoding {
            PreloadEncoding::Protobuf if resource.is_built_in() => Encoding::Protobuf,
            _ => Encoding::Json,
        },
        ..StoreKey::json(resource.clone())
    };
    rules
        .config()
        .cache
        .preload_encodings()
        .iter()
        .map(key)
        .collect()
}

fn preloaded(rules: &Rules) -> impl Iterator<Item = &str> {
    let names = rules.config().cache.preload.iter().map(|it| it.as_str());
    names.filter(|name| rules.may_cache(name))
}

impl Cacher {
    /// Why the proxy is not ready yet. Once ready it stays so: it forwards what it cannot serve.
    pub fn unready(&self) -> Option<String> {
        let preload = &self.preload;
        if preload.is_done.get().is_some() {
            return None;
        }
        let rules = self.rules.get();
        for name in preloaded(&rules) {
            let resource = match preload.resolved.lock().get(name).cloned() {
                Some(Ok(resource)) => resource,
                Some(Err(cause)) => return Some(format!("cannot preload {name}: {cause}")),
                None => return Some(format!("preloading {name}")),
            };
            for key in preload_keys(&rules, &resource) {
                match self.entries.get(&key).map(|entry| entry.state()) {
                    Some(State::Serving(_)) => {}
                    Some(State::Unavailable(_, cause)) => {
                        return Some(format!("cannot preload {name}: {cause}"));
                    }
                    _ => return Some(format!("preloading {name}")),
                }
            }
        }
        let _ = preload.is_done.set(());
        None
    }

    /// Frees memory whenever it is short. Runs for ever.
    pub async fn reclaim(self: Arc<Self>) {
        let on_cut = || {
            self.metrics.memory_cuts.inc();
        };
        memory::reclaim(|| self.shrink_caches(), on_cut).await;
    }

    /// Gives up something that only saves work, and returns whether there was any. The next page of
    /// a list whose state is gone comes from history or from the apiserver.
    fn shrink_caches(&self) -> bool {
        let rules = self.rules.get();
        self.evict(&rules);
        if self.filled().filter(|it| it.release_held()).count() > 0 {
            return true;
        }
        let compressed = self.filled().filter(|it| it.segments.bytes() > 0);
        compressed.map(|it| it.segments.trim(None)).count() > 0
    }

    /// Runs for ever.
    pub async fn maintain(self: Arc<Self>) {
        loop {
            let rules = self.rules.get();
            self.evict(&rules);
            self.preload(&rules).await;
            if let Some(etcd) = &self.etcd {
                self.filled().for_each(|cached| etcd.note_lag(&cached));
            }
            // The allocator gives memory back only as it is used, so an idle proxy would keep its peak.
            mimalloc::collect(true);
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    async fn preload(self: &Arc<Self>, rules: &Rules) {
        let resolved = &self.preload.resolved;
        for name in preloaded(rules) {
            let known = resolved.lock().get(name).cloned();
            let resource = match known {
                Some(Ok(resource)) => Ok(resource),
                _ => (self.upstream.preferred(name).await).map_err(|it| it.to_string()),
            };
            for key in resource.iter().flat_map(|it| preload_keys(rules, it)) {
                // Opening it counts as a use, so it never goes idle. Refusals show in `unready`.
                let _ = self.open(&key);
            }
            resolved.lock().insert(name.to_owned(), resource);
        }
    }

    /// Whether a store of so many bytes would fit now, with a tenth to spare so that it stays.
    pub(super) fn has_room(&self, bytes: usize) -> bool {
        self.object_bytes() + bytes + bytes / 10 <= *self.rules.get().config().cache.max_memory
    }

    /// Compressed segments may have the room that objects leave, and give way first.
    fn limit_segments(&self, max_memory: usize) {
        // Not what requests hold either, or segments would grow back as soon as they gave way.
        let room = max_memory.checked_sub(self.bytes().max(memory::used()));
        self.filled().for_each(|cached| cached.segments.trim(room));
    }

    fn evict(&self, rules: &Rules) {
        let cache = &rules.config().cache;
        let mut candidates = Vec::new();
        for entry in self
            .entries()
            .into_iter()
            .filter(|entry| !entry.is_pinned())
        {
            let cached = entry.serving().ok();
            if cached.iter().any(|it| it.store.stats().watchers > 0) {
                entry.touch();
            }
            let idle = match rules.may_cache(entry.key.resource.name()) {
                true => *cache.idle_timeout,
                false => Duration::ZERO,
            };
            if !self.evict_if_idle(&entry, idle)
                && let Some(cached) = cached
            {
                candidates.push((cached.size(), entry, cached));
            }
        }
        let max_memory = *cache.max_memory;
        self.limit_segments(max_memory);
        // The largest goes first: that costs the fewest resources their cache.
        candidates.retain(|(size, ..)| size.bytes > 0);
        candidates.sort_by_key(|(size, ..)| size.bytes);
        while self.filled().map(|it| it.size().bytes).sum::<usize>() > max_memory
            && let Some((size, entry, _)) = candidates.pop()
        {
            let error = FillError::OverMemory(size);
            entry.set_state(State::Unavailable(error.reason(), error.to_string().into()));
        }
        // A burst of writes costs history, and no store whose objects fit.
        while let Some(excess) = self.bytes().checked_sub(max_memory)
            && let Some((.., cached)) = candidates.pop()
        {
            cached.store.shorten_history(excess);
        }
        memory::set_limit(*cache.max_memory, self.object_bytes());
    }
}
