//! Filling a store from one consistent list.

use std::sync::Arc;
use std::time::Instant;

use http::header::WARNING;
use kubeveil_cache::wire::{List, Malformed, Shape};
use kubeveil_cache::{Ingest, Snapshot, Store};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::cached::Health;
use super::describe::{PROBE_NAME, describe};
use super::{Cached, StoreKey};
use crate::error::Refusal;
use crate::freshness::Proofs;
use crate::proxy::Proxy;
use crate::read::Bypass;
use crate::request::Query;
use crate::upstream::{Ask, Reply, Upstream, UpstreamError};

const MIN_PAGE: usize = 200;
/// Each page costs the apiserver a walk of all that is left, so a larger list gets no more pages
/// than this, but larger ones.
const PAGES: usize = 16;
/// Pages keep the memory that a fill takes, here and in the apiserver, near the store's own.
const MAX_PAGE_BYTES: usize = 16 << 20;

/// What the pages so far have shown of a list.
#[derive(Default)]
struct Seen {
    objects: usize,
    bytes: usize,
    /// The apiserver says this only of a list without a selector.
    remaining: usize,
}

impl Seen {
    fn next_page_size(&self) -> usize {
        let wanted = (self.objects.saturating_add(self.remaining) / PAGES).max(MIN_PAGE);
        let object_size = self.bytes.checked_div(self.objects).unwrap_or(0);
        wanted.min(MAX_PAGE_BYTES / object_size.clamp(1, MAX_PAGE_BYTES))
    }
}

#[derive(Debug, thiserror::Error)]
pub enum FillError {
    #[error("{0}")]
    Uncacheable(&'static str),
    #[error("it does not fit in cache.maxMemory")]
    OverMemory,
    /// The probe's name would send the reader looking for an object.
    #[error("{}", .0.status().to_string().replace(&format!(" {PROBE_NAME:?}"), ""))]
    Failed(#[from] Refusal),
}

impl FillError {
    /// Such a server may show each caller something else, and has versions of its own.
    pub(super) const AGGREGATED: Self = Self::Uncacheable("an aggregated API serves it");

    pub(super) fn reason(&self) -> Bypass {
        match self {
            Self::Uncacheable(_) => Bypass::Uncacheable,
            Self::OverMemory => Bypass::MaxMemory,
            Self::Failed(refusal) => match refusal.status().code {
                403 => Bypass::ProxyForbidden,
                404 => Bypass::Uncacheable,
                _ => Bypass::FeedDown,
            },
        }
    }
}

impl From<UpstreamError> for FillError {
    fn from(error: UpstreamError) -> Self {
        Self::Failed(error.into())
    }
}

impl From<Malformed> for FillError {
    fn from(error: Malformed) -> Self {
        Self::Failed(error.into())
    }
}

/// Lists `namespace` (empty for all) as the proxy, page by page, and returns the list's version.
pub async fn list_pages<E: From<Refusal>>(
    upstream: &Upstream,
    key: &StoreKey,
    namespace: &str,
    query: &Query,
    mut on_page: impl FnMut(&Reply, &List<'_>) -> Result<(), E>,
) -> Result<u64, E> {
    let path = key.resource.path(namespace, "");
    let (mut query, mut seen) = (query.clone(), Seen::default());
    loop {
        query = query.with("limit", &seen.next_page_size().to_string());
        let ask = Ask::get(query.on(&path)).accept(&key.accept(true));
        let reply = upstream
            .fetch_own(ask)
            .await
            .map_err(Refusal::from)?
            .success()?;
        let list = reply.list().map_err(Refusal::from)?;
        if reply.encoding() != Ok(key.encoding) || list.meta.version == 0 {
            return Err(Refusal::from(Malformed("list")).into());
        }
        on_page(&reply, &list)?;
        if list.meta.next.is_empty() {
            return Ok(list.meta.version);
        }
        seen.objects += list.items.len();
        seen.bytes += reply.body.len();
        seen.remaining = list.meta.remaining.unwrap_or(0) as usize;
        query = query.with("continue", &list.meta.next);
    }
}

pub(super) async fn fill(
    proxy: &Proxy,
    key: &StoreKey,
    may_overflow: bool,
) -> Result<Cached, FillError> {
    let all_rules = proxy.rules();
    let rules = all_rules.of(key.resource.name()).clone();
    let (description, bookmark) = describe(&proxy.upstream, key).await?;
    let ingest = Ingest::new(
        key.encoding,
        description.fields.clone(),
        Some(rules.clone()),
    );
    let budget = *all_rules.config().cache.max_memory;
    let is_known = key.resource.is_built_in() || description.definition.is_some();

    let (mut snapshot, mut shape, mut warnings) = (Snapshot::default(), None, Vec::new());
    let on_page = |reply: &Reply, list: &List<'_>| {
        let shape = shape.get_or_insert_with(|| Shape::of(list, &description.kind));
        // Without the right to read CRDs, the form of a list tells who served it.
        if !is_known && !shape.is_custom() {
            return Err(FillError::AGGREGATED);
        }
        warnings = reply.headers.get_all(WARNING).iter().cloned().collect();
        for item in &list.items {
            snapshot.insert(Arc::new(ingest.object(item)?));
        }
        match may_overflow || snapshot.bytes() + proxy.stores.bytes() <= budget {
            true => Ok(()),
            false => Err(FillError::OverMemory),
        }
    };
    let version = list_pages(&proxy.upstream, key, "", &Query::default(), on_page).await?;
    let mut shape = shape.ok_or(Malformed("list"))?;
    if let Some(bookmark) = bookmark {
        shape.learn_bookmark(&bookmark)?;
    }
    Ok(Cached {
        key: key.clone(),
        store: Store::new(snapshot.at_version(version)),
        shape: Arc::new(shape),
        ingest,
        description,
        rules,
        warnings,
        proofs: Proofs::default(),
        indexing: tokio::sync::Mutex::default(),
        health: Mutex::new(Health::Live),
        compared: Default::default(),
        last_heard: Mutex::new(Instant::now()),
        missing: Mutex::default(),
        feed_broke: Notify::new(),
        should_verify: Notify::new(),
        should_reconnect: Notify::new(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_grow_with_the_list_until_their_bytes_are_the_bound() {
        for (objects, object_size, remaining, expected) in [
            (0, 0, 0, 200),
            (200, 1000, 800, 200),
            (200, 1000, 99_800, 6250),
            (200, 1 << 20, 99_800, 16),
            (1, 64 << 20, 10, 1),
        ] {
            let seen = Seen {
                objects,
                bytes: objects * object_size,
                remaining,
            };
            assert_eq!(seen.next_page_size(), expected);
        }
    }
}
