//! Noticing that what defines a store's objects has changed: the rules, its CRD, its APIService or
//! the apiserver's version.

use std::sync::Arc;
use std::time::Duration;

use kubeveil_cache::Object;
use kubeveil_cache::selector::{NAME_FIELD, Selector, Term};
use kubeveil_cache::wire::{FieldPath, Found};
use tokio::time::{sleep, timeout};

use super::describe::{api_service_name, api_services, definitions, names_service};
use super::machine::Loss;
use super::{Description, Registry, StoreEntry, View};
use crate::request::Resource;
use crate::upstream::{Collection, Form};

/// The feed of a deleted CRD has this long to deliver the rest, unless the apiserver ends it.
const LAST_EVENTS: Duration = Duration::from_secs(2);

impl Registry {
    pub fn definitions(self: &Arc<Self>) -> Arc<StoreEntry> {
        self.pin(&Collection::json(definitions()), Form::Metadata)
    }

    pub fn api_services(self: &Arc<Self>) -> Arc<StoreEntry> {
        self.pin(&Collection::json(api_services()), Form::Whole)
    }

    /// It waits up to `limit` for the APIServices, which tell.
    pub async fn may_be_aggregated(self: &Arc<Self>, resource: &Resource, limit: Duration) -> bool {
        if resource.is_built_in() {
            return false;
        }
        let is_settled = |it: &View| it.serving(Form::Whole).is_some() || it.refusal.is_some();
        drop(timeout(limit, self.api_services().until(is_settled)).await);
        !self.is_local(resource)
    }

    /// Whether the apiserver itself serves the group and version of `resource`. An aggregated API
    /// may show each caller something else.
    pub fn is_local(self: &Arc<Self>, resource: &Resource) -> bool {
        let view = self.api_services().view();
        let last = || self.services.stale_now().and(view.serving(Form::Whole));
        let Some(services) = view.live(Form::Whole).or_else(last) else {
            return resource.is_built_in();
        };
        let service = services.state.get("", &api_service_name(resource));
        let path = FieldPath::of(["spec", "service"]);
        service.is_some_and(|it| it.item().document().read(&path) == Ok(Found::Absent))
    }
}

pub(super) async fn until_redefined(registry: &Arc<Registry>, description: &Description) -> Loss {
    let (resource, name) = (&description.key.resource, description.key.resource.name());
    let rules_changed =
        (registry.services.rules).when(|rules| *rules.of(name) != description.rules);
    tokio::select! {
        rules = rules_changed => match rules.of(name).derives_as(&description.rules) {
            true => Loss::RulesChanged,
            false => Loss::LabelsChanged,
        },
        () = definition_changed(registry, description) => Loss::DefinitionChanged,
        () = until_aggregated(registry, resource), if !resource.is_built_in() => Loss::DefinitionChanged,
        // Another version may give the same stored objects other defaults.
        () = registry.services.upstream.version_changed() => Loss::Expired,
    }
}

/// Returns when `entry` has an object `name` that `is_changed`, or when that object is deleted.
async fn until_changed(entry: &StoreEntry, name: &str, is_changed: impl Fn(&Object) -> bool) {
    let selector = Selector {
        fields: vec![Term::equals(NAME_FIELD, name)],
        ..Selector::default()
    };
    loop {
        let store = entry.filled().await;
        let snapshot = store.snapshot();
        if snapshot.get("", name).is_some_and(|it| is_changed(it)) {
            return;
        }
        let watcher = store.watch(selector.clone(), snapshot.version());
        drop(snapshot);
        while let Ok(watcher) = &watcher
            && let Ok(notice) = watcher.next().await
        {
            match &notice.event.after {
                Some(object) if is_changed(object) => return,
                Some(_) => {}
                // The deletions of a CRD's objects came first, but travel on another connection.
                None => return sleep(LAST_EVENTS).await,
            }
        }
        tokio::task::yield_now().await;
    }
}

/// Returns when an aggregated API takes over the store's group and version.
async fn until_aggregated(registry: &Arc<Registry>, resource: &Resource) {
    let is_aggregated = |it: &Object| names_service(it.item().bytes());
    until_changed(
        &registry.api_services(),
        &api_service_name(resource),
        is_aggregated,
    )
    .await;
}

/// Returns when the store's CRD is changed or deleted; never, if it has none that can be watched.
async fn definition_changed(registry: &Arc<Registry>, description: &Description) {
    let Some((uid, generation)) = &description.definition else {
        return std::future::pending().await;
    };
    let paths = ["uid", "generation"].map(|key| FieldPath::of(["metadata", key]));
    let is_changed = |definition: &Object| {
        let item = definition.item();
        let found = item.document().read_all(&[&paths[0], &paths[1]]);
        let found = found.iter().flatten().filter_map(|it| it.scalar());
        found.ne([uid, generation])
    };
    let name = description.key.resource.name();
    until_changed(&registry.definitions(), name, is_changed).await;
}
