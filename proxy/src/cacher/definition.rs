//! Noticing that what defines a store's resource has changed: its CRD, or its APIService.

use std::sync::Arc;
use std::time::Duration;

use kubeveil_cache::Object;
use kubeveil_cache::selector::{NAME_FIELD, Selector, Term};
use kubeveil_cache::wire::FieldPath;
use tokio::time::sleep;

use super::describe::{api_service_name, api_services, names_service};
use super::{CachedResource, Cacher, StoreKey, definitions};

/// The feed of a deleted CRD has this long to deliver the rest, unless the apiserver ends it.
const LAST_EVENTS: Duration = Duration::from_secs(2);

fn by_name(name: &str) -> Selector {
    Selector {
        fields: vec![Term::equals(NAME_FIELD, name)],
        ..Selector::default()
    }
}

/// Returns when an aggregated API takes over the store's group and version.
pub(super) async fn until_aggregated(cacher: &Arc<Cacher>, cached: &CachedResource) {
    let resource = &cached.key.resource;
    if resource.is_built_in() {
        return std::future::pending().await;
    }
    let (entry, name) = (
        cacher.pin(&StoreKey::json(api_services())),
        api_service_name(resource),
    );
    loop {
        let store = entry.filled().await.store.clone();
        let snapshot = store.snapshot();
        if snapshot
            .get("", &name)
            .is_some_and(|it| names_service(it.document().bytes))
        {
            return;
        }
        if let Ok(watcher) = store.watch(by_name(&name), snapshot.version()) {
            drop(watcher.next().await);
        }
        tokio::task::yield_now().await;
    }
}

/// Returns when the store's CRD is changed or deleted; never, if it has none that can be watched.
pub(super) async fn definition_changed(cacher: &Arc<Cacher>, cached: &CachedResource) {
    let Some((uid, generation)) = &cached.description.definition else {
        return std::future::pending().await;
    };
    let name = cached.key.resource.name();
    let paths = ["uid", "generation"].map(|key| FieldPath::of(["metadata", key]));
    let is_same = |definition: &Object| {
        let found = definition.document().read_all(&[&paths[0], &paths[1]]);
        let found = found.unwrap_or_default();
        found
            .iter()
            .filter_map(|it| it.scalar())
            .eq([uid, generation])
    };
    let entry = cacher.pin(&StoreKey::metadata(definitions()));

    loop {
        let store = entry.filled().await.store.clone();
        let snapshot = store.snapshot();
        if snapshot.get("", name).is_some_and(|it| !is_same(it)) {
            return;
        }
        if let Ok(watcher) = store.watch(by_name(name), snapshot.version()) {
            while let Ok(notice) = watcher.next().await {
                match &notice.event.after {
                    Some(definition) if is_same(definition) => {}
                    Some(_) => return,
                    // The deletions of its objects came first, but travel on another connection.
                    None => return sleep(LAST_EVENTS).await,
                }
            }
        }
        tokio::task::yield_now().await;
    }
}
