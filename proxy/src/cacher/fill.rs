//! Filling a store from one consistent list.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use http::header::WARNING;
use kubeveil_cache::wire::{Malformed, Shape};
use kubeveil_cache::{Ingest, Object, Snapshot, Store};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::catch_up::CatchUp;
use super::describe::{PROBE_NAME, describe};
use super::pages::{Pages, Part};
use super::resource::Health;
use super::segments::Segments;
use super::{CachedResource, Cacher, Form, StoreKey, Table};
use crate::telemetry::cache_status::Bypass;

use crate::cacher::freshness::Proofs;
use crate::request::Query;
use crate::upstream::{LastHeard, UpstreamError};

/// The room is measured after so many bytes of a fill.
const MEASURE_INTERVAL: usize = 1 << 20;

/// What the objects of a store took, or would have taken.
#[derive(Clone, Copy, Debug)]
pub struct Size {
    pub objects: usize,
    pub bytes: usize,
}

#[derive(Debug, thiserror::Error)]
pub enum FillError {
    #[error("{0}")]
    Uncacheable(&'static str),
    #[error("its Table cannot be reproduced")]
    Table,
    #[error("it does not fit in cache.maxMemory")]
    OverMemory(Size),
    /// The probe's name would send the reader looking for an object.
    #[error("{}", .0.to_string().replace(&format!(" {PROBE_NAME:?}"), ""))]
    Failed(#[from] UpstreamError),
}

impl FillError {
    /// Such a server may show each caller something else, and has versions of its own.
    pub(super) const AGGREGATED: Self = Self::Uncacheable("an aggregated API serves it");

    pub(super) fn reason(&self) -> Bypass {
        match self {
            Self::Uncacheable(_) => Bypass::Uncacheable,
            Self::Table => Bypass::Table,
            Self::OverMemory(_) => Bypass::MaxMemory,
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

/// `object`, or the same one in `known`, so that two states of a resource share their memory.
pub(super) fn same_or_new(known: &Snapshot, object: Object) -> Arc<Object> {
    let is_same = |it: &&Arc<Object>| {
        it.document().bytes == object.document().bytes && it.attachment() == object.attachment()
    };
    let same = known.by_key(object.key()).filter(is_same).cloned();
    same.unwrap_or_else(|| Arc::new(object))
}

/// Counts a fill among the stores while it lasts, so that several do not each take all the room.
pub(super) struct Filling<'a> {
    cacher: &'a Cacher,
    bytes: usize,
}

impl<'a> Filling<'a> {
    /// Begins with the `bytes` of the store that it is to replace, whose room nobody else may take.
    pub fn new(cacher: &'a Cacher, bytes: usize) -> Self {
        let mut filling = Self { cacher, bytes: 0 };
        filling.grow_to(bytes);
        filling
    }

    fn grow_to(&mut self, bytes: usize) {
        let more = bytes.saturating_sub(self.bytes);
        self.bytes += more;
        self.cacher.filling.fetch_add(more, Relaxed);
    }
}

impl Drop for Filling<'_> {
    fn drop(&mut self) {
        self.cacher.filling.fetch_sub(self.bytes, Relaxed);
    }
}

/// Whether a store of `size` did not fit, and now would by its number of objects. Costs one small list.
pub(super) async fn has_shrunk(cacher: &Cacher, key: &StoreKey, size: Size) -> bool {
    let metadata = StoreKey {
        form: Form::Metadata,
        ..key.clone()
    };
    let first = metadata.request("", &Query::new("limit=1"));
    let count = async {
        let reply = cacher.upstream.fetch_own(first).await.ok()?;
        Some(1 + reply.list().ok()?.meta.remaining.unwrap_or(0) as usize)
    };
    (count.await).is_some_and(|count| cacher.has_room(size.bytes / size.objects.max(1) * count))
}

/// With the store `before`, whose feed could not go on, its unaffected watchers are kept.
pub(super) async fn fill(
    filling: &mut Filling<'_>,
    key: &StoreKey,
    may_overflow: bool,
    before: Option<&CachedResource>,
) -> Result<CachedResource, FillError> {
    let cacher = filling.cacher;
    let all_rules = cacher.rules.get();
    let rules = all_rules.of(key.resource.name()).clone();
    let (description, bookmark) = describe(&cacher.upstream, key).await?;
    let ingest = Ingest::new(
        key.encoding,
        description.fields.clone(),
        Some(rules.clone()),
    );
    let budget = *all_rules.config().cache.max_memory;

    let table = match key.form {
        Form::Table => {
            Some(Table::describe(&cacher.upstream, key, &description, bookmark.as_deref()).await?)
        }
        _ => None,
    };

    let (mut snapshot, mut shape, mut warnings) = (Snapshot::default(), None, Vec::new());
    let (old, mut total) = (
        before
            .filter(|it| {
                it.rules == rules && it.description.field_names() == description.field_names()
            })
            .map(|it| it.store.snapshot()),
        0,
    );
    let old = old.unwrap_or_default();
    let on_page = |part: Part<'_>| {
        match part {
            Part::Item(item) => {
                snapshot.insert(same_or_new(
                    &old,
                    object_of_item(&ingest, table.as_ref(), item)?,
                ));
                if snapshot.bytes() < filling.bytes + MEASURE_INTERVAL {
                    return Ok(());
                }
            }
            Part::EndOfPage(reply, list) => {
                shape.get_or_insert_with(|| Shape::of(list, &description.kind));
                warnings = reply.headers.get_all(WARNING).iter().cloned().collect();
                total = snapshot.len() + list.meta.remaining.unwrap_or(0) as usize;
            }
        }
        filling.grow_to(snapshot.bytes());
        // Segments give way to objects.
        if cacher.filling.load(Relaxed) + cacher.bytes() > budget {
            cacher.filled().for_each(|it| it.segments.trim(None));
        }
        if may_overflow || cacher.object_bytes() <= budget {
            return Ok(());
        }
        // Within the first page the total is not known, and it is taken to be far off.
        let objects = if total > 0 {
            total.max(snapshot.len())
        } else {
            2 * snapshot.len()
        };
        let bytes = snapshot.bytes() / snapshot.len().max(1) * objects;
        Err(FillError::OverMemory(Size { objects, bytes }))
    };
    let max_staleness = *all_rules.config().cache.max_staleness;
    let mark = cacher.high_water_mark(key, max_staleness);
    let began = Instant::now();
    let version = Pages::of(&cacher.upstream, key).read(on_page).await?;
    let mut shape = shape.ok_or(Malformed("list"))?;
    if let Some(bookmark) = bookmark.filter(|_| table.is_none()) {
        shape.learn_bookmark(&bookmark)?;
    }
    let room = budget.saturating_sub(snapshot.bytes() + cacher.bytes());
    let snapshot = snapshot.at_version(version);
    let kept = before
        .filter(|it| it.rules == rules && it.description.definition == description.definition);
    let kept = kept.filter(|it| {
        it.store
            .relist(snapshot.clone(), it.known_through())
            .is_ok()
    });
    let cached = CachedResource {
        table: table.map(Arc::new),
        segments: Segments::new(room),
        changed_at: Mutex::new(Instant::now()),
        upstream: cacher.upstream.clone(),
        tasks: cacher.tasks.clone(),
        key: key.clone(),
        store: kept.map_or_else(|| Store::new(snapshot), |it| it.store.clone()),
        catch_up: CatchUp::default(),
        mark: mark.into(),
        confirmed_at: Mutex::new(began),
        connection_heard: LastHeard::new(began.into()),
        ahead: Mutex::default(),
        heard_before_break: Mutex::new(began),
        verified: Notify::new(),
        shape: Arc::new(shape),
        ingest,
        description,
        rules,
        warnings,
        proofs: Proofs::default(),
        indexing: Arc::default(),
        health: Mutex::new(Health::Live),
        compared: Default::default(),
        last_heard: Mutex::new(Instant::now()),
        missing: Mutex::default(),
        feed_broke: Notify::new(),
        should_verify: Notify::new(),
        should_reconnect: Notify::new(),
    };
    cached.confirm(&cached.store.snapshot(), began);
    Ok(cached)
}
