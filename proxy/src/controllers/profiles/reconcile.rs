//! One pass over one namespace. Where all is as it should be, it only reads.

use kubeveil_filters::config::Profile;
use kubeveil_filters::profiles::{
    Bindings, INITIALIZER, Live, ManagedObject, ProfileStatus, State,
};

use super::Controller;
use super::namespace_state::NamespaceState;
use super::stamp::stamp;
use crate::controllers::initializers::{ObjectRef, complete};
use crate::controllers::{ControllerError, Result};
use crate::request::Resource;

/// The objects of a profile, each with its record in the profile's status.
struct Wanted {
    objects: Vec<(ManagedObject, Live)>,
    /// The first one that failed. That does not stop the rest, since it may be waiting for them.
    failure: Option<ControllerError>,
}

impl Controller<'_> {
    /// Returns whether a profile has to do with the namespace.
    pub(super) async fn reconcile(&self, name: &str) -> Result<bool> {
        let live = match self.api.namespace(name).await? {
            None => self.create_if_requested(name).await?,
            found => found,
        };
        let Some(live) = live else {
            return Ok(false);
        };
        if live.is_deleting() {
            return self.finalize(live).await.map(|()| false);
        }
        let (mut current, mut outcome) = (NamespaceState::of(live)?, Ok(()));
        for profile in self.config.profiles.iter() {
            outcome = outcome.and(self.apply_profile(profile, &mut current).await);
        }
        if outcome.is_ok() {
            let needs_finalizer = current
                .statuses
                .values()
                .any(|entry| entry.needs_finalizer(name));
            self.api
                .set_finalizer(&mut current.live, needs_finalizer)
                .await?;
        }
        // A profile that this replica does not know yet holds the namespace back too.
        let is_unfinished = (current.statuses.values()).any(|it| it.state == State::Provisioning);
        if current.live.awaits_profiles() && !is_unfinished {
            let resource = Resource::namespaces();
            complete(
                self.api.0,
                ObjectRef::of(&resource, &current.live.0),
                INITIALIZER,
            )
            .await?;
        }
        outcome.map(|()| !current.statuses.is_empty())
    }

    /// Does what `profile` calls for, and records how that went.
    async fn apply_profile(&self, profile: &Profile, current: &mut NamespaceState) -> Result<()> {
        if !profile.names.allow(current.name()) {
            return Ok(());
        }
        let before = current.statuses.get(&*profile.name).cloned();
        let mut requester = None;
        let outcome = match &profile.requested_by {
            Some(pointer) => {
                (self.serve_requests((profile, pointer), current, &mut requester)).await
            }
            None if before.is_some() || (profile.adopt && profile.selects(&current.metadata)) => {
                self.provision(profile, current, None).await
            }
            None => Ok(()),
        };
        let Some(entry) = current.statuses.get_mut(&*profile.name) else {
            return outcome;
        };
        entry.error = match &outcome {
            Ok(()) => String::new(),
            // Someone else wrote in between, which is no fault. The next pass starts afresh.
            Err(error) if error.is_conflict() => return outcome,
            Err(error) => error.to_string(),
        };
        let entry = entry.clone();
        current.save(self.api).await?;
        if before.is_none_or(|before| before.summary() != entry.summary()) {
            let (word, details) = entry.summary();
            let (profile, name) = (&*profile.name, current.name());
            let message = format!("profile {profile} in namespace {name}: {word}: {details}");
            let message = message.trim_end_matches([':', ' ']);
            let (reason, occasion) = (
                format!("Profile{word}"),
                current.live.meta("resourceVersion"),
            );
            self.api
                .record_event(&current.live, &reason, message, occasion)
                .await;
            if let Some(requester) = &requester {
                self.api
                    .record_event(requester, &reason, message, occasion)
                    .await;
            }
        }
        outcome
    }

    /// Gives the namespace the profile's labels, annotations and objects, and then removes the
    /// objects that the profile no longer has.
    pub(super) async fn provision(
        &self,
        profile: &Profile,
        current: &mut NamespaceState,
        requester: Option<&Live>,
    ) -> Result<()> {
        let name = current.name().to_owned();
        let entry = current
            .statuses
            .entry(profile.name.to_string())
            .or_default();
        if entry.state != State::Ready {
            (entry.state, entry.note) = (State::Provisioning, String::new());
        }
        let metadata = &mut current.metadata;
        let bindings = stamp(self.api.0, profile, entry, metadata, requester, None).await?;
        let Wanted {
            objects: mut wanted,
            mut failure,
        } = self.wanted(profile, entry, &bindings, &name).await;
        for (managed, _) in &wanted {
            if !entry.objects.iter().any(|it| it.is(managed)) {
                entry.objects.push(managed.clone());
                entry.state = State::Provisioning;
            }
        }
        entry.purge = profile.purge.iter().map(|it| it.to_string()).collect();
        let needs_finalizer = entry.needs_finalizer(&name);
        current.save(self.api).await?;
        if needs_finalizer {
            self.api.set_finalizer(&mut current.live, true).await?;
        }

        let (entry, mut foreign) = (current.entry(profile), Vec::new());
        for (managed, object) in &mut wanted {
            match self.ensure(managed, object).await {
                Ok(true) => {}
                Ok(false) => foreign.push(managed.to_string()),
                Err(error) => failure = failure.or(Some(error.about(&managed))),
            }
            for line in entry.objects.iter_mut().filter(|it| it.is(managed)) {
                line.clone_from(managed);
            }
        }
        if let Some(failure) = failure {
            return Err(failure);
        }
        let wanted: Vec<_> = wanted.into_iter().map(|it| it.0).collect();
        for managed in &entry.objects {
            if !wanted.iter().any(|it| it.is(managed)) {
                let removed = self.remove(managed, &profile.name, &name).await;
                removed.map_err(|error| error.about(managed))?;
            }
        }
        (entry.state, entry.objects) = (State::Ready, wanted);
        entry.note = match foreign.is_empty() {
            true => String::new(),
            false => format!("left to others: {}", foreign.join(", ")),
        };
        Ok(())
    }

    async fn wanted(
        &self,
        profile: &Profile,
        entry: &ProfileStatus,
        bindings: &Bindings,
        namespace: &str,
    ) -> Wanted {
        let (mut objects, mut failure) = (Vec::<(ManagedObject, Live)>::new(), None);
        for template in &profile.objects {
            match self
                .locate(template, bindings, profile, entry, namespace)
                .await
            {
                Ok((managed, _)) if objects.iter().any(|it| it.0.is(&managed)) => {
                    failure = failure.or(Some(ControllerError::invalid(format!(
                        "the profile has {managed} twice"
                    ))));
                }
                Ok(located) => objects.push(located),
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        Wanted { objects, failure }
    }
}
