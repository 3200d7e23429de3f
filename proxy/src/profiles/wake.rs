//! The watches that tell the controller which namespaces to look at.
//!
//! They hold names only, and end with the configuration or the Lease, unlike a pinned store.

use std::collections::HashMap;
use std::time::Duration;

use futures::future::join_all;
use kubeveil_cache::wire::EventType;
use kubeveil_filters::config::{Name, ObjectTemplate, Pointer};
use kubeveil_filters::profiles::{Live, MADE_BY, MADE_FOR, STATUSES};

use super::Controller;
use super::api::fault;
use crate::backoff::Backoff;
use crate::error::Result;
use crate::read::Events;
use crate::request::{Query, Resource};
use crate::stores::StoreKey;
use crate::upstream::UpstreamRequest;

#[derive(Clone, Copy)]
enum Subject<'a> {
    Namespaces,
    Requesters(&'a Pointer),
    Keepers(&'a Pointer),
    /// The profiles' own objects of this kind.
    Objects(&'a ObjectTemplate),
}

/// What an object was last seen to concern.
#[derive(PartialEq)]
struct Concern {
    namespace: String,
    /// Their other namespaces are concerned too: one that was left waits for the one moved to.
    requesters: Vec<String>,
}

impl Concern {
    fn holdings(&self) -> impl Iterator<Item = (&String, &String)> {
        self.requesters.iter().map(|id| (id, &self.namespace))
    }
}

/// By the object's key.
type Concerns = HashMap<String, Concern>;

impl Controller<'_> {
    /// Runs for ever.
    pub(super) async fn watch(&self) {
        let (mut subjects, mut kinds) = (vec![Subject::Namespaces], Vec::new());
        for profile in self.config.profiles.iter() {
            subjects.extend(profile.requested_by.as_ref().map(Subject::Requesters));
            subjects.extend(profile.keep_while.as_ref().map(Subject::Keepers));
            for object in &profile.objects {
                if !kinds.contains(&(&object.api_version, &object.kind)) {
                    kinds.push((&object.api_version, &object.kind));
                    subjects.push(Subject::Objects(object));
                }
            }
        }
        let watches: Vec<_> = subjects.into_iter().map(|it| self.follow(it)).collect();
        join_all(watches).await;
    }

    async fn follow(&self, subject: Subject<'_>) {
        let (mut concerns, mut last_error) = (Concerns::new(), String::new());
        let mut backoff = Backoff::up_to(Duration::from_secs(10));
        loop {
            match self.list_and_watch(subject, &mut concerns).await {
                Ok(()) => backoff.reset(),
                Err(error) if error.status().message == last_error => {}
                Err(error) => {
                    last_error = error.status().message;
                    tracing::warn!("a watch of the namespace profiles failed: {last_error}");
                }
            }
            backoff.pause().await;
        }
    }

    async fn list_and_watch(&self, subject: Subject<'_>, concerns: &mut Concerns) -> Result<()> {
        let mut query = Query::default();
        let key = match subject {
            Subject::Namespaces => StoreKey::metadata(Resource::namespaces()),
            Subject::Requesters(pointer) | Subject::Keepers(pointer) => {
                StoreKey::json(self.api.resource(&pointer.resource).await?)
            }
            Subject::Objects(template) => {
                query = query.with("labelSelector", MADE_BY);
                StoreKey::metadata(self.resource_of(template).await?.0)
            }
        };
        let (all, version) = self.api.list(&key, &query).await?;
        // Before anything is woken, so that a watch that is refused wakes nothing over and over.
        let query = (query.with("watch", "1")).with("resourceVersion", &version.to_string());
        let ask =
            UpstreamRequest::get(query.on(&key.resource.path("", ""))).accept(&key.accept(false));
        let mut events = Events::of(self.api.0.open_feed(ask).await?).await?;
        for (_, missed) in concerns.drain() {
            self.wake(&missed, false);
            if matches!(subject, Subject::Namespaces) {
                self.file(Some(&missed), None);
            }
        }
        for object in all {
            self.notice(subject, &object, true, concerns).await;
        }
        while let Some(frame) = events.next().await? {
            let object: Live = serde_json::from_slice(&frame.object).map_err(fault)?;
            if frame.kind == EventType::Error {
                return Err(fault(
                    object.0["message"].as_str().unwrap_or("no cause given"),
                ));
            }
            let exists = frame.kind != EventType::Deleted;
            self.notice(subject, &object, exists, concerns).await;
        }
        Ok(())
    }

    async fn notice(
        &self,
        subject: Subject<'_>,
        object: &Live,
        exists: bool,
        concerns: &mut Concerns,
    ) {
        let new = self.concern(subject, object).await;
        let old = concerns.remove(&object.key());
        // A keeper matters only by where it points, and its status may change all the time.
        if !(matches!(subject, Subject::Keepers(_)) && exists && old == new) {
            let is_urgent = matches!(subject, Subject::Namespaces) && object.awaits_profiles();
            for concern in new.iter().chain(&old) {
                self.wake(concern, is_urgent);
            }
        }
        let new = new.filter(|_| exists);
        if matches!(subject, Subject::Namespaces) {
            self.file(old.as_ref(), new.as_ref());
        }
        concerns.extend(new.map(|new| (object.key(), new)));
    }

    fn wake(&self, concern: &Concern, is_urgent: bool) {
        if Name::is_legal(&concern.namespace) {
            self.queue.wake(&concern.namespace, is_urgent);
        }
        let holdings = self.holdings.lock();
        for held in concern
            .requesters
            .iter()
            .filter_map(|id| holdings.get(id))
            .flatten()
        {
            self.queue.wake(held, false);
        }
    }

    /// Keeps `holdings` in step with a Namespace.
    fn file(&self, old: Option<&Concern>, new: Option<&Concern>) {
        let mut holdings = self.holdings.lock();
        for (id, name) in old.into_iter().flat_map(Concern::holdings) {
            if let Some(held) = holdings.get_mut(id) {
                held.remove(name);
                if held.is_empty() {
                    holdings.remove(id);
                }
            }
        }
        for (id, name) in new.into_iter().flat_map(Concern::holdings) {
            holdings.entry(id.clone()).or_default().insert(name.clone());
        }
    }

    async fn concern(&self, subject: Subject<'_>, object: &Live) -> Option<Concern> {
        let (profiles, mut requesters) = (&self.config.profiles, Vec::new());
        let namespace = match subject {
            Subject::Namespaces => {
                let is_named = profiles.iter().any(|it| it.names.allow(object.name()));
                if !is_named && object.annotation(STATUSES).is_empty() && !object.is_deleting() {
                    return None;
                }
                let statuses = object.metadata().statuses().unwrap_or_default();
                requesters.extend(statuses.into_values().map(|entry| entry.requester));
                requesters.retain(|id| !id.is_empty());
                object.name().to_owned()
            }
            Subject::Requesters(pointer) => {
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
            Subject::Keepers(pointer) => object.field(&pointer.field),
            Subject::Objects(_) => object.label(MADE_FOR).to_owned(),
        };
        Some(Concern {
            namespace,
            requesters,
        })
    }
}
