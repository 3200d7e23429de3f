//! Indexing a selector's computed labels on their first use.

use std::sync::Arc;

use kubeveil_cache::selector::Selector;
use kubeveil_cache::{ComputedValue, Object};
use kubeveil_filters::BadTerm;

use super::CachedRead;
use crate::handlers::ApiError;
use crate::handlers::read::costly::{scan, turn_of};

impl CachedRead<'_> {
    pub(super) async fn index(&self) -> Result<(), ApiError> {
        let (read, served, selector) = (self.read, &self.served, &self.parsed.selector);
        for (label, _) in &selector.computed {
            if !served.store.uses_index(label.key()) {
                let _turn = turn_of(read.request).await;
                // One at a time: concurrent readers then build their index once, and take one core at most.
                let permit = served.description.indexing.clone().lock_owned().await;
                if !served.store.uses_index(label.key()) {
                    let (store, label, caller) =
                        (served.store.clone(), label.clone(), Arc::new(()));
                    let waiting = Arc::downgrade(&caller);
                    let build = move || {
                        store.index_while(&label, || waiting.strong_count() > 0);
                        drop(permit);
                    };
                    // Without the index, the query scans.
                    let _ = tokio::task::spawn_blocking(build).await;
                    served.entry.republish();
                }
            }
            // Objects that the caller may not read must neither fail the query nor show through it.
            let snapshot = served.store.snapshot();
            if snapshot.names_composite(label.key()) == Some(true) {
                let readable = Selector {
                    computed: Vec::new(),
                    ..selector.clone()
                };
                let mut is_composite = false;
                let visit = |it: &Arc<Object>| {
                    is_composite = matches!(it.computed(&**label), ComputedValue::Composite);
                    !is_composite
                };
                scan(read.request, (&snapshot, &readable), None, visit).await;
                if is_composite {
                    return Err(BadTerm::Composite(label.key().to_string()).into());
                }
            }
        }
        Ok(())
    }
}
