//! Filling a store from one consistent list.

use std::sync::Arc;
use std::time::Instant;

use http::header::WARNING;
use kubeveil_cache::wire::{List, Malformed, Shape};
use kubeveil_cache::{Ingest, Object, Snapshot, Store};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::describe::{PROBE_NAME, describe};
use super::resource::Health;
use super::segments::Segments;
use super::{CachedResource, Cacher, Form, StoreKey, Table};
use crate::base::cache_status::Bypass;
use crate::base::request::Query;
use crate::cacher::freshness::Proofs;
use crate::client::{ClientError, Reply, Upstream};

const MIN_PAGE: usize = 200;
/// Each page costs the apiserver a walk of all that is left, so a larger list gets no more pages
/// than this, but larger ones.
const PAGES: usize = 16;
/// Pages keep the memory that a fill takes, here and in the apiserver, near the store's own.
const MAX_PAGE_BYTES: usize = 16 << 20;

/// The size of the page after one of `objects` in `bytes`, in a list of at least `total`.
fn next_page_size(objects: usize, bytes: usize, total: usize) -> usize {
    let object_size = bytes.checked_div(objects).unwrap_or(0);
    let fitting = MAX_PAGE_BYTES / object_size.clamp(1, MAX_PAGE_BYTES);
    (total / PAGES).max(MIN_PAGE).min(fitting)
}

#[derive(Debug, thiserror::Error)]
pub enum FillError {
    #[error("{0}")]
    Uncacheable(&'static str),
    #[error("its Table cannot be reproduced")]
    Table,
    #[error("it does not fit in cache.maxMemory")]
    OverMemory,
    /// The probe's name would send the reader looking for an object.
    #[error("{}", .0.to_string().replace(&format!(" {PROBE_NAME:?}"), ""))]
    Failed(#[from] ClientError),
}

impl FillError {
    /// Such a server may show each caller something else, and has versions of its own.
    pub(super) const AGGREGATED: Self = Self::Uncacheable("an aggregated API serves it");

    pub(super) fn reason(&self) -> Bypass {
        match self {
            Self::Uncacheable(_) => Bypass::Uncacheable,
            Self::Table => Bypass::Table,
            Self::OverMemory => Bypass::MaxMemory,
            Self::Failed(error) => match error.code() {
                Some(403) => Bypass::ProxyForbidden,
                Some(404) => Bypass::Uncacheable,
                _ => Bypass::FeedDown,
            },
        }
    }
}

impl From<Malformed> for FillError {
    fn from(error: Malformed) -> Self {
        Self::Failed(error.into())
    }
}

/// Lists `namespace` (empty for all) as the proxy, page by page, and returns the list's version.
pub async fn list_pages<E: From<ClientError>>(
    upstream: &Upstream,
    key: &StoreKey,
    namespace: &str,
    query: &Query,
    mut on_page: impl FnMut(&Reply, &List<'_>) -> Result<(), E>,
) -> Result<u64, E> {
    let (mut query, mut page_size, mut read) = (query.clone(), MIN_PAGE, 0);
    loop {
        query = query.with("limit", &page_size.to_string());
        let reply = match upstream.fetch_own(key.request(namespace, &query)).await {
            // These objects are far larger than those before them.
            Err(ClientError::TooLarge) if page_size > 1 => {
                page_size = page_size.div_ceil(16);
                continue;
            }
            reply => reply?.success()?,
        };
        let list = reply.list().map_err(ClientError::from)?;
        if reply.encoding() != Ok(key.encoding) || list.meta.version == 0 {
            return Err(ClientError::from(Malformed("list")).into());
        }
        on_page(&reply, &list)?;
        if list.meta.next.is_empty() {
            return Ok(list.meta.version);
        }
        read += list.items.len();
        // The apiserver says how many remain only of a list without a selector.
        let total = read.saturating_add(list.meta.remaining.unwrap_or(0) as usize);
        page_size = next_page_size(list.items.len(), reply.body.len(), total);
        query = query.with("continue", &list.meta.next);
    }
}

/// An item of a list, or a row if the store is of a `table`.
pub(super) fn object_of_item(
    ingest: &Ingest,
    table: Option<&Table>,
    item: &[u8],
) -> Result<Object, Malformed> {
    match table {
        Some(table) => table.object_of_row(ingest, item),
        None => ingest.object(item),
    }
}

pub(super) async fn fill(
    cacher: &Cacher,
    key: &StoreKey,
    may_overflow: bool,
) -> Result<CachedResource, FillError> {
    let all_rules = cacher.rules.get();
    let rules = all_rules.of(key.resource.name()).clone();
    let (description, bookmark) = describe(&cacher.upstream, key).await?;
    let ingest = Ingest::new(
        key.encoding,
        description.fields.clone(),
        Some(rules.clone()),
    );
    let budget = *all_rules.config().cache.max_memory;
    let is_known = key.resource.is_built_in() || description.definition.is_some();

    let table = match key.form {
        Form::Table => {
            Some(Table::describe(&cacher.upstream, key, &description, bookmark.as_deref()).await?)
        }
        _ => None,
    };

    let (mut snapshot, mut shape, mut warnings) = (Snapshot::default(), None, Vec::new());
    let on_page = |reply: &Reply, list: &List<'_>| {
        let shape = shape.get_or_insert_with(|| Shape::of(list, &description.kind));
        // Without the right to read CRDs, the form of a list tells who served it.
        if !is_known && !shape.is_custom() {
            return Err(FillError::AGGREGATED);
        }
        warnings = reply.headers.get_all(WARNING).iter().cloned().collect();
        for item in &list.items {
            snapshot.insert(Arc::new(object_of_item(&ingest, table.as_ref(), item)?));
        }
        // Segments give way to objects.
        if snapshot.bytes() + cacher.bytes() > budget {
            cacher.filled().for_each(|it| it.segments.trim(None));
        }
        let others: usize = cacher.filled().map(|it| it.store.stats().bytes).sum();
        match may_overflow || snapshot.bytes() + others <= budget {
            true => Ok(()),
            false => Err(FillError::OverMemory),
        }
    };
    let version = list_pages(&cacher.upstream, key, "", &Query::default(), on_page).await?;
    let mut shape = shape.ok_or(Malformed("list"))?;
    if let Some(bookmark) = bookmark.filter(|_| table.is_none()) {
        shape.learn_bookmark(&bookmark)?;
    }
    let room = budget.saturating_sub(snapshot.bytes() + cacher.bytes());
    Ok(CachedResource {
        table: table.map(Arc::new),
        segments: Segments::new(room),
        changed_at: Mutex::new(Instant::now()),
        upstream: cacher.upstream.clone(),
        tasks: cacher.tasks.clone(),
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
        for (objects, object_size, total, expected) in [
            (0, 0, 0, 200),
            (200, 1000, 1000, 200),
            (200, 1000, 100_000, 6250),
            (200, 1 << 20, 100_000, 16),
            (1, 64 << 20, 10, 1),
        ] {
            assert_eq!(
                next_page_size(objects, objects * object_size, total),
                expected
            );
        }
    }
}
