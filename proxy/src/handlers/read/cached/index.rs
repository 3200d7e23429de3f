//! Indexing the labels and fields that a selector names, once that is worth it.

use std::sync::Arc;

use kubeveil_cache::selector::Selector;
use kubeveil_cache::{ComputedValue, IndexKey, Object};
use kubeveil_filters::BadTerm;
use tokio::sync::OwnedMutexGuard;
use tokio::task::JoinHandle;

use super::CachedRead;
use crate::handlers::ApiError;
use crate::handlers::read::costly::{is_costly, scan, turn_of};
use crate::handlers::read::options::Version;
use crate::request::Verb;

/// About what an index takes for an object, if few objects share a value.
const INDEX_BYTES: usize = 128;

impl CachedRead<'_> {
    pub(super) async fn index(&mut self) -> Result<(), ApiError> {
        let (store, selector) = (&self.served.store, &self.parsed.selector);
        let resumes = self.read.request.info.verb == Verb::Watch
            && matches!(self.parsed.paging.version, Version::Exactly(_));
        // A watch that resumes scans nothing.
        if resumes && selector.computed.is_empty() {
            return Ok(());
        }
        for key in store.missing_indexes(&self.served.state, selector) {
            Box::pin(self.await_index(key)).await;
        }
        match selector.computed.is_empty() {
            true => Ok(()),
            false => Box::pin(self.refuse_composites()).await,
        }
    }

    /// A reader waits for the index only if its own scan would take long too.
    async fn await_index(&mut self, key: IndexKey) {
        let (store, state) = (&self.served.store, &self.served.state);
        if !key.is_computed() && self.read.registry().room() < state.len() * INDEX_BYTES {
            return;
        }
        // One at a time: concurrent readers then build their index once, and take one core at most.
        let indexing = self.served.description.indexing.clone();
        if !key.is_computed() && !is_costly(state.count_in_scope(&self.parsed.selector)) {
            if let Ok(permit) = indexing.try_lock_owned() {
                self.build(key, permit, || true);
            }
            return;
        }
        if !store.has_index(&key) {
            let _turn = turn_of(self.read.request).await;
            let (permit, caller) = (indexing.lock_owned().await, Arc::new(()));
            let waiting = Arc::downgrade(&caller);
            // Without the index, the query scans.
            let _ = (self.build(key, permit, move || waiting.strong_count() > 0)).await;
        }
        self.served.state = store.with_indexes(state);
    }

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

    /// Fails if the source of a computed label is a map or a list in an object that is read.
    async fn refuse_composites(&self) -> Result<(), ApiError> {
        let (selector, snapshot) = (&self.parsed.selector, self.served.store.snapshot());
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
            scan(self.read.request, (&snapshot, &readable), None, visit).await;
            if is_composite {
                return Err(BadTerm::Composite(label.key().to_string()).into());
            }
        }
        Ok(())
    }
}
