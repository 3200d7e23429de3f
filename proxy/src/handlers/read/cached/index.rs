//! Finding the objects that a selector matches, and indexing its keys once that is worth it.

use std::sync::Arc;

use kubeveil_cache::selector::Selector;
use kubeveil_cache::{ComputedValue, IndexKey, Object, Snapshot};
use kubeveil_filters::BadTerm;
use tokio::sync::OwnedMutexGuard;
use tokio::task::JoinHandle;

use super::CachedRead;
use crate::handlers::ApiError;
use crate::handlers::read::costly::{in_slices, turn_of};

/// About what an index takes for an object.
const INDEX_BYTES: usize = 128;
/// With more terms, looking them up in the indexes is costly already.
const MAX_FREE_TERMS: usize = 16;
/// Decompressing an object for its uid costs about as much as passing so many.
const SHARD_COST: usize = 64;

impl CachedRead<'_> {
    /// Shows `visit` the objects that match after the key `after`, until it returns false.
    pub(super) async fn scan(
        &self,
        (state, selector): (&Arc<Snapshot>, &Selector),
        after: Option<&str>,
        mut visit: impl FnMut(&Arc<Object>) -> bool,
    ) {
        let cost = self.parsed.options.shard.as_ref().map_or(1, |_| SHARD_COST);
        let (store, mut indexed, mut reached) = (&self.served.store, None, None);
        let slice = |effort: usize| {
            let now = indexed.as_ref().and_then(Option::as_ref).unwrap_or(state);
            let scan = now.scan(
                selector,
                reached.as_deref().or(after),
                effort / cost,
                &mut visit,
            );
            match store.count_scan(&scan) {
                Some(key) if !store.has_index(&key) => self.index_in_background(key),
                // Those who began together, as after a fill, need not each scan to the end.
                Some(key) if scan.reached.is_some() && indexed.is_none() => {
                    indexed = Some(store.with_index(state, &key));
                }
                _ => {}
            }
            reached = scan.reached;
            reached.is_some()
        };
        let terms = selector.labels.len() + selector.fields.len() + selector.computed.len();
        in_slices(self.read.request, terms <= MAX_FREE_TERMS, slice).await;
    }

    fn index_in_background(&self, key: IndexKey) {
        let state = self.served.store.snapshot();
        if self.read.registry().room() >= state.index_bytes() + state.len() * INDEX_BYTES
            && let Ok(permit) = self.served.description.indexing.clone().try_lock_owned()
        {
            self.build(key, permit, || true);
        }
    }

    /// With the permit, concurrent readers build their index once, and take one core at most.
    fn build(
        &self,
        key: IndexKey,
        permit: OwnedMutexGuard<()>,
        is_wanted: impl Fn() -> bool + Send + 'static,
    ) -> JoinHandle<()> {
        let (store, entry) = (self.served.store.clone(), self.served.entry.clone());
        tokio::task::spawn_blocking(move || {
            if !store.has_index(&key) {
                store.index_while(key, is_wanted);
                entry.republish();
            }
            drop(permit);
        })
    }

    /// Waits for the index of each computed label, and fails if the source of one is a map or a list.
    pub(super) async fn index_computed(&self) -> Result<(), ApiError> {
        let (store, selector) = (&self.served.store, &self.parsed.selector);
        for key in store.snapshot().unindexed_computed(selector) {
            let _turn = turn_of(self.read.request).await;
            let permit = self.served.description.indexing.clone().lock_owned().await;
            let caller = Arc::new(());
            let waiting = Arc::downgrade(&caller);
            // Without the index, the query scans.
            let _ = (self.build(key, permit, move || waiting.strong_count() > 0)).await;
        }
        let snapshot = store.snapshot();
        for (label, _) in &selector.computed {
            if snapshot.names_composite(label.key()) != Some(true) {
                continue;
            }
            // Objects that the caller may not read must neither fail the query nor show through it.
            let readable = Selector {
                computed: Vec::new(),
                ..selector.clone()
            };
            let mut is_composite = false;
            let visit = |it: &Arc<Object>| {
                is_composite = matches!(it.computed(&**label), ComputedValue::Composite);
                !is_composite
            };
            self.scan((&snapshot, &readable), None, visit).await;
            if is_composite {
                return Err(BadTerm::Composite(label.key().to_string()).into());
            }
        }
        Ok(())
    }
}
