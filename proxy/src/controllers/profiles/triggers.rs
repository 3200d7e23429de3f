//! The watches that tell the controller which namespaces to look at.
//!
//! They hold names only, and end with the configuration or the Lease, unlike a pinned store.

use std::collections::HashMap;
use std::time::Duration;

use futures::StreamExt;
use futures::future::join_all;
use kube_runtime::watcher::{self, Event};
use kubeveil_filters::config::{Name, ObjectTemplate, Pointer};
use kubeveil_filters::profiles::{Live, MADE_BY, MADE_FOR, STATUSES};
use serde_json::json;

use super::Controller;
use crate::controllers::{ControllerError, Result};
use crate::tasks::backoff::Backoff;
use crate::upstream::{api_resource, refusal_code};

#[derive(Clone, Copy)]
enum Watched<'a> {
    Namespaces,
    Requesters(&'a Pointer),
    Keepers(&'a Pointer),
    /// The profiles' own objects of this kind.
    Objects(&'a ObjectTemplate),
}

/// What an object was last seen to concern.
#[derive(PartialEq)]
struct Trigger {
    namespace: String,
    /// Their other namespaces are concerned too: one that was left waits for the one moved to.
    requesters: Vec<String>,
}

impl Trigger {
    fn namespaces_by_requester(&self) -> impl Iterator<Item = (&String, &String)> {
        self.requesters.iter().map(|id| (id, &self.namespace))
    }
}

/// By the object's key.
type Triggers = HashMap<String, Trigger>;

impl Controller<'_> {
    /// Runs for ever.
    pub(super) async fn watch(&self) {
        let (mut all_watched, mut kinds) = (vec![Watched::Namespaces], Vec::new());
        for profile in self.config.profiles.iter() {
            all_watched.extend(profile.requested_by.as_ref().map(Watched::Requesters));
            all_watched.extend(profile.keep_while.as_ref().map(Watched::Keepers));
            for object in &profile.objects {
                if !kinds.contains(&(&object.api_version, &object.kind)) {
                    kinds.push((&object.api_version, &object.kind));
                    all_watched.push(Watched::Objects(object));
                }
            }
        }
        let watches: Vec<_> = all_watched
            .into_iter()
            .map(|it| self.keep_watching(it))
            .collect();
        join_all(watches).await;
    }

    /// After a failure it discovers the resource again, whose version may have changed.
    async fn keep_watching(&self, watched: Watched<'_>) {
        let (mut triggers, mut before_list) = (Triggers::new(), Vec::new());
        let (mut backoff, mut last_error) =
            (Backoff::up_to(Duration::from_secs(10)), String::new());
        loop {
            let watched = self.watch_once(watched, &mut triggers, &mut before_list, &mut backoff);
            if let Err(error) = watched.await
                && std::mem::replace(&mut last_error, error.to_string()) != last_error
            {
                tracing::warn!("a watch of the namespace profiles failed: {error}");
            }
            backoff.pause().await;
        }
    }

    /// `before_list` holds what was known before a list began, which may be gone by its end.
    async fn watch_once(
        &self,
        watched: Watched<'_>,
        triggers: &mut Triggers,
        before_list: &mut Vec<Trigger>,
        backoff: &mut Backoff,
    ) -> Result<()> {
        let (upstream, all) = (&self.services.upstream, watcher::Config::default());
        let (found, config) = match watched {
            Watched::Namespaces => (upstream.discover_name("namespaces").await?, all),
            Watched::Requesters(it) | Watched::Keepers(it) => {
                (upstream.discover_name(&it.resource).await?, all)
            }
            Watched::Objects(it) => (
                upstream.discover_kind(&it.api_version, &it.kind).await?,
                all.labels(MADE_BY),
            ),
        };
        let is_metadata_only = matches!(watched, Watched::Namespaces | Watched::Objects(_));
        let api = upstream.kube_api(&found.resource, is_metadata_only);
        let mut events = watcher::watcher(api, config).boxed();
        while let Some(event) = events.next().await {
            let (object, exists) = match event {
                Ok(Event::InitApply(object) | Event::Apply(object)) => (object, true),
                Ok(Event::Delete(object)) => (object, false),
                Ok(Event::Init) => {
                    for (_, old) in triggers.drain() {
                        self.index(watched, Some(&old), None);
                        before_list.push(old);
                    }
                    continue;
                }
                Ok(Event::InitDone) => {
                    before_list
                        .drain(..)
                        .for_each(|it| self.enqueue(&it, false));
                    backoff.reset();
                    continue;
                }
                // A new list after each refused watch would queue every namespace over and over.
                Err(error) if refusal_code(&error) == Some(403) => {
                    backoff.pause().await;
                    continue;
                }
                Err(error) => return Err(ControllerError::invalid(error)),
            };
            // The items of a built-in list lack their type, which an Event about one must name.
            let mut object = Live(json!(object));
            let api_version = api_resource(&found.resource).api_version;
            (object.0["apiVersion"], object.0["kind"]) = (json!(api_version), json!(found.kind));
            self.handle(watched, &object, exists, triggers).await;
        }
        Ok(())
    }

    async fn handle(
        &self,
        watched: Watched<'_>,
        object: &Live,
        exists: bool,
        triggers: &mut Triggers,
    ) {
        let new = self.trigger(watched, object).await;
        let old = triggers.remove(&object.key());
        // A keeper matters only by where it points, and its status may change all the time.
        if !(matches!(watched, Watched::Keepers(_)) && exists && old == new) {
            let is_urgent = matches!(watched, Watched::Namespaces) && object.awaits_profiles();
            for trigger in new.iter().chain(&old) {
                self.enqueue(trigger, is_urgent);
            }
        }
        let new = new.filter(|_| exists);
        self.index(watched, old.as_ref(), new.as_ref());
        triggers.extend(new.map(|new| (object.key(), new)));
    }

    fn enqueue(&self, trigger: &Trigger, is_urgent: bool) {
        if Name::is_legal(&trigger.namespace) {
            self.queue.add(&trigger.namespace, is_urgent);
        }
        let namespaces_by_requester = self.namespaces_by_requester.lock();
        for held in trigger
            .requesters
            .iter()
            .filter_map(|id| namespaces_by_requester.get(id))
            .flatten()
        {
            self.queue.add(held, false);
        }
    }

    /// Keeps `namespaces_by_requester` in step with a Namespace.
    fn index(&self, watched: Watched<'_>, old: Option<&Trigger>, new: Option<&Trigger>) {
        if !matches!(watched, Watched::Namespaces) {
            return;
        }
        let mut namespaces_by_requester = self.namespaces_by_requester.lock();
        for (id, name) in old.into_iter().flat_map(Trigger::namespaces_by_requester) {
            if let Some(held) = namespaces_by_requester.get_mut(id) {
                held.remove(name);
                if held.is_empty() {
                    namespaces_by_requester.remove(id);
                }
            }
        }
        for (id, name) in new.into_iter().flat_map(Trigger::namespaces_by_requester) {
            namespaces_by_requester
                .entry(id.clone())
                .or_default()
                .insert(name.clone());
        }
    }

    async fn trigger(&self, watched: Watched<'_>, object: &Live) -> Option<Trigger> {
        let (profiles, mut requesters) = (&self.config.profiles, Vec::new());
        let namespace = match watched {
            Watched::Namespaces => {
                let is_named = profiles.iter().any(|it| it.names.allow(object.name()));
                if !is_named && object.annotation(STATUSES).is_empty() && !object.is_deleting() {
                    return None;
                }
                let statuses = object.metadata().statuses().unwrap_or_default();
                requesters.extend(statuses.into_values().map(|entry| entry.requester));
                requesters.retain(|id| !id.is_empty());
                object.name().to_owned()
            }
            Watched::Requesters(pointer) => {
                let name = object.field(&pointer.field);
                let is_allowed = (profiles.iter())
                    .any(|it| it.requested_by.as_ref() == Some(pointer) && it.names.allow(&name));
                if !is_allowed && !name.is_empty() {
                    let why = format!("no profile allows the namespace {name:?}");
                    self.refuse(object, &why).await;
                }
                requesters.push(pointer.identify(object));
                name
            }
            Watched::Keepers(pointer) => object.field(&pointer.field),
            Watched::Objects(_) => object.label(MADE_FOR).to_owned(),
        };
        Some(Trigger {
            namespace,
            requesters,
        })
    }
}
