//! Profiles with `requestedBy`: creating a namespace for its requester, and leaving it again.

use kubeveil_filters::Manifest;
use kubeveil_filters::config::{Name, Pointer, Profile};
use kubeveil_filters::profiles::{
    Live, Metadata, ProfileStatus, ProfileStatuses, State, Verdict, judge,
};
use serde_json::json;

use super::Controller;
use super::namespace_state::NamespaceState;
use super::stamp::{apply_to_new, stamp};
use crate::controllers::Result;
use crate::request::Resource;

type Requested<'a> = (&'a Profile, &'a Pointer);

impl Controller<'_> {
    /// A resource that is not served is an error, never an empty list: that would remove objects.
    async fn objects_of(&self, pointer: &Pointer) -> Result<Vec<Live>> {
        let resource = self.api.0.preferred(&pointer.resource).await?;
        self.api.all(resource).await
    }

    pub(super) async fn refuse(&self, requester: &Live, why: &str) {
        self.api
            .record_event(requester, "ProfileRefused", why, "")
            .await;
    }

    /// Creates the missing namespace `name`, if a requester asks for it.
    pub(super) async fn create_if_requested(&self, name: &str) -> Result<Option<Live>> {
        for profile in self.config.profiles.iter() {
            let Some(pointer) =
                (profile.requested_by.as_ref()).filter(|_| profile.names.allow(name))
            else {
                continue;
            };
            let requesters = self.objects_of(pointer).await?;
            if let (Verdict::Provision(requester), _) =
                judge(profile, pointer, name, None, &requesters)
            {
                let created = self.create((profile, pointer), name, requester).await;
                if let Err(error) = &created
                    && !error.is_conflict()
                {
                    let why = format!("cannot create the namespace {name}: {error}");
                    self.refuse(requester, &why).await;
                }
                return created.map(Some);
            }
        }
        Ok(None)
    }

    /// The status is in the first write, or a crash would leave a namespace that is nobody's.
    async fn create(&self, requested: Requested<'_>, name: &str, requester: &Live) -> Result<Live> {
        let ((profile, pointer), upstream) = (requested, self.api.0);
        let mut metadata = Metadata::of(name, &Manifest::Json(json!({})));
        let mut entry = ProfileStatus::created_for(pointer.identify(requester));
        stamp(
            upstream,
            profile,
            &mut entry,
            &mut metadata,
            Some(requester),
            None,
        )
        .await?;
        let statuses = ProfileStatuses::from([(profile.name.to_string(), entry)]);
        apply_to_new(
            upstream,
            &self.config.profiles,
            &mut metadata,
            statuses,
            None,
        )
        .await?;
        let (labels, annotations) = (metadata.labels, metadata.annotations);
        let object =
            json!({"metadata": {"name": name, "labels": labels, "annotations": annotations}});
        let collection = Resource::namespaces().path("", "");
        self.api.create(&collection, &object).await
    }

    /// Provisions or leaves an existing namespace. `concerned` gets the requester to report to.
    pub(super) async fn serve_requests(
        &self,
        requested: Requested<'_>,
        current: &mut NamespaceState,
        concerned: &mut Option<Live>,
    ) -> Result<()> {
        let (profile, pointer) = requested;
        let requesters = self.objects_of(pointer).await?;
        let (verdict, refused) = judge(
            profile,
            pointer,
            current.name(),
            Some(&current.statuses),
            &requesters,
        );
        for (requester, why) in &refused {
            self.refuse(requester, why).await;
        }
        match verdict {
            Verdict::Ignore => Ok(()),
            Verdict::Provision(requester) => {
                *concerned = Some(requester.clone());
                let (entry, id) = (current.entry(profile), pointer.identify(requester));
                entry.created &= entry.requester == id;
                entry.requester = id;
                self.provision(profile, current, Some(requester)).await
            }
            Verdict::Leave(_) => {
                let owner = &current.entry(profile).requester;
                let owner = requesters.iter().find(|it| pointer.identify(it) == *owner);
                *concerned = owner.cloned();
                self.retire(requested, current).await
            }
        }
    }

    /// Removes the profile's objects, unless something still holds them. That is asked again
    /// before each step, since the field may move back at any time.
    async fn retire(&self, requested: Requested<'_>, current: &mut NamespaceState) -> Result<()> {
        let (profile, name) = (requested.0, current.name().to_owned());
        loop {
            let hold = self.hold_on(requested, current).await?;
            let entry = current.entry(profile);
            match (hold, entry.objects.last()) {
                (Some(why), _) => {
                    (entry.state, entry.note) = (State::Kept, why);
                    return Ok(());
                }
                // Recorded first, so that nothing takes this namespace to be ready.
                (None, _) if entry.state != State::Retiring => {
                    (entry.state, entry.note) = (State::Retiring, String::new());
                    current.save(self.api).await?;
                }
                (None, Some(managed)) => {
                    let removed = self.remove(managed, &profile.name, &name).await;
                    removed.map_err(|error| error.about(managed))?;
                    entry.objects.pop();
                }
                (None, None) => {
                    (entry.state, entry.purge) = (State::Retired, Vec::new());
                    return Ok(());
                }
            }
        }
    }

    /// Why the namespace must keep its objects for now.
    async fn hold_on(
        &self,
        requested: Requested<'_>,
        current: &NamespaceState,
    ) -> Result<Option<String>> {
        let ((profile, pointer), name) = (requested, current.name());
        if let Some(keep) = &profile.keep_while {
            let keepers = self.objects_of(keep).await?;
            if let Some(keeper) = keepers.iter().find(|it| it.field(&keep.field) == name) {
                return Ok(Some(format!("{} points at it", keep.identify(keeper))));
            }
        }
        let requesters = self.objects_of(pointer).await?;
        let successor = match judge(profile, pointer, name, Some(&current.statuses), &requesters).0
        {
            Verdict::Leave(successor) if successor.is_empty() => return Ok(None),
            Verdict::Leave(successor) => successor,
            _ => return Ok(Some("it is requested again".to_owned())),
        };
        let waiting = Some(format!("waiting for the namespace {successor}"));
        if !Name::is_legal(&successor) {
            return Ok(waiting);
        }
        let Some(next) = self.api.namespace(&successor).await? else {
            return Ok(waiting);
        };
        let next = NamespaceState::of(next)?;
        let entries = [current, &next].map(|it| it.statuses.get(&*profile.name));
        let is_ready = matches!(entries, [Some(old), Some(new)]
            if new.requester == old.requester && new.state == State::Ready && new.error.is_empty());
        Ok(waiting.filter(|_| !is_ready || next.live.is_deleting()))
    }
}
