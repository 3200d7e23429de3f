//! Watching RBAC, so that a revoked binding ends the decisions that rest on it.

use std::sync::Arc;

use kubeveil_cache::selector::Selector;

use super::Reviews;
use crate::base::request::Resource;
use crate::cacher::{Cacher, StoreKey};

fn keys() -> [StoreKey; 4] {
    [
        "roles",
        "rolebindings",
        "clusterroles",
        "clusterrolebindings",
    ]
    .map(|plural| StoreKey::metadata(Resource::new("rbac.authorization.k8s.io", "v1", plural)))
}

/// Whether a change of RBAC would be noticed now.
pub(super) fn is_watched(cacher: &Cacher) -> bool {
    let is_live = |key| cacher.serving(key).is_some_and(|it| it.is_live());
    keys().iter().all(is_live)
}

impl Reviews {
    /// Runs for ever.
    pub async fn watch_rbac(self: Arc<Self>) {
        futures::future::join_all(keys().map(|key| watch(&self, key))).await;
    }
}

async fn watch(reviews: &Reviews, key: StoreKey) {
    let entry = reviews.cacher.pin(&key);
    loop {
        let store = entry.filled().await.store.clone();
        let watcher = store.watch(Selector::default(), store.position());
        // Anything may have changed while there was no watch.
        reviews.forget_all();
        if let Ok(watcher) = watcher {
            while watcher.next().await.is_ok() {
                reviews.forget_all();
            }
        }
        tokio::task::yield_now().await;
    }
}
