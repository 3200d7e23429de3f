//! One pass over one namespace. Where all is as it should be, it only reads.

use kubeveil_filters::Status;
use kubeveil_filters::config::Profile;
use kubeveil_filters::profiles::{Bindings, Entry, INITIALIZER, Live, Made, State};

use super::Controller;
use super::api::fault;
use super::sheet::Sheet;
use super::stamp::stamp;
use crate::error::{Refusal, Result};
use crate::initializers::{Place, complete};
use crate::request::Resource;

/// The objects of a profile, each with its line in the books.
struct Wanted {
    objects: Vec<(Made, Live)>,
    /// The first one that failed. That does not stop the rest, since it may be waiting for them.
    failure: Option<Refusal>,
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
        let (mut sheet, mut outcome) = (Sheet::of(live)?, Ok(()));
        for profile in self.config.profiles.iter() {
            outcome = outcome.and(self.carry_out(profile, &mut sheet).await);
        }
        if outcome.is_ok() {
            let needs_token = sheet.books.values().any(|entry| entry.needs_token(name));
            self.api.set_token(&mut sheet.live, needs_token).await?;
        }
        // A profile that this replica does not know yet holds the namespace back too.
        let is_unfinished = (sheet.books.values()).any(|it| it.state == State::Provisioning);
        if sheet.live.is_held() && !is_unfinished {
            let resource = Resource::namespaces();
            complete(self.api.0, Place::of(&resource, &sheet.live.0), INITIALIZER).await?;
        }
        outcome.map(|()| !sheet.books.is_empty())
    }

    /// Does what `profile` calls for, and records how that went.
    async fn carry_out(&self, profile: &Profile, sheet: &mut Sheet) -> Result<()> {
        if !profile.names.allow(sheet.name()) {
            return Ok(());
        }
        let before = sheet.books.get(&*profile.name).cloned();
        let mut requester = None;
        let outcome = match &profile.requested_by {
            Some(pointer) => (self.serve_requests((profile, pointer), sheet, &mut requester)).await,
            None if before.is_some() || (profile.adopt && profile.selects(&sheet.metadata)) => {
                self.provision(profile, sheet, None).await
            }
            None => Ok(()),
        };
        let Some(entry) = sheet.books.get_mut(&*profile.name) else {
            return outcome;
        };
        entry.error = match &outcome {
            Ok(()) => String::new(),
            // Someone else wrote in between, which is no fault. The next pass starts afresh.
            Err(error) if error.status().code == 409 => return outcome,
            Err(error) => error.status().message,
        };
        let entry = entry.clone();
        sheet.save(self.api).await?;
        if before.is_none_or(|before| before.summary() != entry.summary()) {
            let (word, details) = entry.summary();
            let (profile, name) = (&*profile.name, sheet.name());
            let message = format!("profile {profile} in namespace {name}: {word}: {details}");
            let message = message.trim_end_matches([':', ' ']);
            let occasion = sheet.live.meta("resourceVersion");
            self.api.report(&sheet.live, &word, message, occasion).await;
            if let Some(requester) = &requester {
                self.api.report(requester, &word, message, occasion).await;
            }
        }
        outcome
    }

    /// Gives the namespace the profile's labels, annotations and objects, and then removes the
    /// objects that the profile no longer has.
    pub(super) async fn provision(
        &self,
        profile: &Profile,
        sheet: &mut Sheet,
        requester: Option<&Live>,
    ) -> Result<()> {
        let name = sheet.name().to_owned();
        let entry = sheet.books.entry(profile.name.to_string()).or_default();
        if entry.state != State::Ready {
            (entry.state, entry.note) = (State::Provisioning, String::new());
        }
        let metadata = &mut sheet.metadata;
        let bindings = stamp(self.api.0, profile, entry, metadata, requester, None).await?;
        let Wanted {
            objects: mut wanted,
            mut failure,
        } = self.wanted(profile, entry, &bindings, &name).await;
        for (made, _) in &wanted {
            if !entry.objects.iter().any(|it| it.is(made)) {
                entry.objects.push(made.clone());
                entry.state = State::Provisioning;
            }
        }
        entry.purge = profile.purge.iter().map(|it| it.to_string()).collect();
        let needs_token = entry.needs_token(&name);
        sheet.save(self.api).await?;
        if needs_token {
            self.api.set_token(&mut sheet.live, true).await?;
        }

        let (entry, mut foreign) = (sheet.entry(profile), Vec::new());
        for (made, object) in &mut wanted {
            match self.ensure(made, object).await {
                Ok(true) => {}
                Ok(false) => foreign.push(made.to_string()),
                Err(error) => failure = failure.or(Some(about(made, &error))),
            }
            for line in entry.objects.iter_mut().filter(|it| it.is(made)) {
                line.clone_from(made);
            }
        }
        if let Some(failure) = failure {
            return Err(failure);
        }
        let wanted: Vec<_> = wanted.into_iter().map(|it| it.0).collect();
        for made in &entry.objects {
            if !wanted.iter().any(|it| it.is(made)) {
                let removed = self.remove(made, &profile.name, &name).await;
                removed.map_err(|error| about(made, &error))?;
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
        entry: &Entry,
        bindings: &Bindings,
        namespace: &str,
    ) -> Wanted {
        let (mut objects, mut failure) = (Vec::<(Made, Live)>::new(), None);
        for template in &profile.objects {
            match self
                .locate(template, bindings, profile, entry, namespace)
                .await
            {
                Ok((made, _)) if objects.iter().any(|it| it.0.is(&made)) => {
                    failure = failure.or(Some(fault(format!("the profile has {made} twice"))));
                }
                Ok(located) => objects.push(located),
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        Wanted { objects, failure }
    }
}

pub(super) fn about(made: &Made, error: &Refusal) -> Refusal {
    let status = error.status();
    Status::new(status.code, &status.reason, format!("{made}: {status}")).into()
}
