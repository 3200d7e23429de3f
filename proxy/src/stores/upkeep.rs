//! Preloading stores, and evicting those that are idle or do not fit.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use kubeveil_cache::wire::Encoding;
use kubeveil_filters::Rules;
use kubeveil_filters::config::PreloadEncoding;
use parking_lot::Mutex;

use super::fill::FillError;
use super::{State, StoreKey, preferred};
use crate::proxy::Proxy;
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
        .preload_encodings
        .iter()
        .map(key)
        .collect()
}

fn preloaded(rules: &Rules) -> impl Iterator<Item = &str> {
    let names = rules.config().cache.preload.iter().map(|it| it.as_str());
    names.filter(|name| rules.may_cache(name))
}

/// Why the proxy is not ready yet. Once ready it stays so: it forwards what it cannot serve.
pub fn unready(proxy: &Proxy) -> Option<String> {
    let preload = &proxy.stores.preload;
    if preload.is_done.get().is_some() {
        return None;
    }
    let rules = proxy.rules();
    for name in preloaded(&rules) {
        let resource = match preload.resolved.lock().get(name).cloned() {
            Some(Ok(resource)) => resource,
            Some(Err(cause)) => return Some(format!("cannot preload {name}: {cause}")),
            None => return Some(format!("preloading {name}")),
        };
        for key in preload_keys(&rules, &resource) {
            match proxy.stores.slots.get(&key).map(|slot| slot.state()) {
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

/// Runs for ever.
pub async fn keep_up(proxy: Arc<Proxy>) {
    loop {
        let rules = proxy.rules();
        preload(&proxy, &rules).await;
        evict(&proxy, &rules);
        if let Some(etcd) = &proxy.etcd {
            let filled = proxy.stores.slots().into_iter().flat_map(|it| it.serving());
            filled.for_each(|cached| etcd.note_lag(&cached));
        }
        // The allocator gives memory back only as it is used, so an idle proxy would keep its peak.
        mimalloc::collect(true);
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

async fn preload(proxy: &Arc<Proxy>, rules: &Rules) {
    let resolved = &proxy.stores.preload.resolved;
    for name in preloaded(rules) {
        let known = resolved.lock().get(name).cloned();
        let resource = match known {
            Some(Ok(resource)) => Ok(resource),
            _ => (preferred(&proxy.upstream, name).await).map_err(|it| it.status().message),
        };
        for key in resource.iter().flat_map(|it| preload_keys(rules, it)) {
            // Opening it counts as a use, so it never goes idle. Refusals show in `unready`.
            let _ = proxy.stores.open(proxy, &key);
        }
        resolved.lock().insert(name.to_owned(), resource);
    }
}

fn evict(proxy: &Proxy, rules: &Rules) {
    let (stores, cache) = (&proxy.stores, &rules.config().cache);
    let mut candidates = Vec::new();
    for slot in stores.slots().into_iter().filter(|slot| !slot.is_pinned()) {
        let stats = slot
            .serving()
            .map(|it| it.store.stats())
            .unwrap_or_default();
        if stats.watchers > 0 {
            slot.touch();
        }
        let idle = match rules.may_cache(slot.key.resource.name()) {
            true => *cache.idle_timeout,
            false => Duration::ZERO,
        };
        if !stores.evict_if_idle(&slot, idle) && stats.bytes > 0 {
            candidates.push((slot, stats.bytes));
        }
    }
    // The largest goes first: that costs the fewest resources their cache.
    candidates.sort_by_key(|(_, bytes)| *bytes);
    while stores.bytes() > *cache.max_memory
        && let Some((slot, _)) = candidates.pop()
    {
        let error = FillError::OverMemory;
        (slot.state).send_replace(State::Unavailable(error.reason(), error.to_string().into()));
    }
}
