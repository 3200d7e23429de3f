//! Watching RBAC, so that a revoked binding ends the decisions that rest on it.

use std::sync::Arc;

use kubeveil_cache::selector::Selector;

use crate::proxy::Proxy;
use crate::request::Resource;
use crate::stores::StoreKey;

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
pub(super) fn is_followed(proxy: &Proxy) -> bool {
    let is_live = |key| proxy.stores.serving(key).is_some_and(|it| it.is_live());
    keys().iter().all(is_live)
}

/// Runs for ever.
pub async fn follow_rbac(proxy: Arc<Proxy>) {
    futures::future::join_all(keys().map(|key| follow(&proxy, key))).await;
}

async fn follow(proxy: &Arc<Proxy>, key: StoreKey) {
    let slot = proxy.stores.pin(proxy, &key);
    loop {
        let store = slot.filled().await.store.clone();
        let watcher = store.watch(Selector::default(), store.position());
        // Anything may have changed while there was no watch.
        proxy.reviews.forget_all();
        if let Ok(watcher) = watcher {
            while watcher.next().await.is_ok() {
                proxy.reviews.forget_all();
            }
        }
        tokio::task::yield_now().await;
    }
}
