//! Comparing a store with a consistent list of metadata.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use kubeveil_cache::wire::{Encoding, List};
use kubeveil_cache::{Ingest, Snapshot};
use tokio::time::{Instant, timeout_at};

use super::{Cached, StoreKey, list_pages};
use crate::error::Refusal;
use crate::request::Query;
use crate::upstream::Upstream;

/// How long the feed has to deliver what the list showed.
const CATCH_UP: Duration = Duration::from_secs(3);

pub enum Verdict {
    /// This is the apiserver's state at a version no older than the start of the comparison.
    /// The store's position must not move to it: an object may have come and gone in between.
    Same(Arc<Snapshot>),
    Different,
    /// The list shows changes that the feed has not delivered.
    Lagging,
    Unknown,
}

pub async fn verify(upstream: &Upstream, cached: &Cached) -> Verdict {
    let store = &cached.store;
    let position_before = store.position();
    let key = StoreKey {
        resource: cached.key.resource.clone(),
        encoding: Encoding::Protobuf,
        is_metadata_only: true,
    };
    let ingest = Ingest::new(key.encoding, Vec::new(), None);
    let mut listed = HashMap::new();
    let on_page = |_: &_, list: &List<'_>| {
        for item in &list.items {
            let object = ingest.object(item)?;
            listed.insert(object.key().clone(), object.version());
        }
        Ok::<_, Refusal>(())
    };
    let Ok(version) = list_pages(upstream, &key, "", &Query::default(), on_page).await else {
        return Verdict::Unknown;
    };
    if version < position_before {
        return Verdict::Different;
    }
    let agrees = |snapshot: &Snapshot| {
        snapshot.len() == listed.len()
            && (snapshot.iter()).all(|it| listed.get(it.key()) == Some(&it.version()))
    };
    let deadline = Instant::now() + CATCH_UP;
    loop {
        let current = store.snapshot();
        if current.version() >= version {
            return match store.snapshot_at(version) {
                Some(then) if agrees(&then) => Verdict::Same(then),
                Some(_) => Verdict::Different,
                None => Verdict::Unknown,
            };
        }
        if agrees(&current) {
            return Verdict::Same(Arc::new(Snapshot::clone(&current).at_version(version)));
        }
        if (timeout_at(deadline, store.reached(current.version() + 1)).await).is_err() {
            cached.report_lag();
            return Verdict::Lagging;
        }
    }
}
