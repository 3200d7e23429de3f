//! Writes of a Namespace: a new one gets its profiles' labels and annotations, and no later write
//! can drop or forge them, or move the namespace to what its caller has no right to.

use kubeveil_filters::config::Profile;
use kubeveil_filters::profiles::{
    Bindings, INITIALIZER, Metadata, ProfileStatus, ProfileStatuses, is_settled,
};
use kubeveil_filters::{Manifest, Payload};
use serde_json::{Value, json};

use super::WriteRequest;
use super::errors::conflict;
use crate::call::RequestContext;
use crate::error::{ApiError, Result};
use crate::identity::Attributes;
use crate::profiles::{stamp, stamp_new};
use crate::request::Verb;

pub(super) async fn admit(draft: &mut WriteRequest<'_>) -> Result<()> {
    let (call, target) = (draft.call, &draft.call.target);
    if call.resource() != "namespaces"
        || call.rules.config().namespaces.profiles.is_empty()
        || !matches!(target.verb, Verb::Create | Verb::Update | Verb::Patch)
        || !target.namespace.is_empty()
        || !target.carries_object()
    {
        return Ok(());
    }
    if !draft.creates().await? {
        return Box::pin(admit_change(draft)).await;
    }
    let create = Attributes {
        verb: "create",
        ..Attributes::to(target)
    };
    // A PUT does not create a Namespace.
    if target.verb != Verb::Update {
        call.require(&Attributes::to(target)).await?;
        call.require(&create).await?;
        Box::pin(admit_new(draft, call)).await?;
    }
    Ok(())
}

/// Stamps the Namespace that `draft` creates, with lookups authorized for `caller`.
pub(super) async fn admit_new(draft: &mut WriteRequest<'_>, caller: &RequestContext) -> Result<()> {
    let (call, profiles) = (draft.call, &draft.call.rules.config().namespaces.profiles);
    let payload = draft.payload_mut()?;
    let Some(manifest) = payload.manifest_mut() else {
        return Ok(());
    };
    if !call.target.name.is_empty() && manifest.name().is_empty() {
        manifest.set_name(&call.target.name)?;
    }
    // Profiles go by the name, so it cannot be left to the apiserver.
    if manifest.name().is_empty() && !manifest.generate_name().is_empty() {
        manifest.set_name(&generate_name(manifest.generate_name()))?;
    }
    let sent = Metadata::of(manifest.name(), manifest);
    let mut stamped = sent.clone();
    let upstream = &call.proxy.upstream;
    let needs_controller = stamp_new(
        upstream,
        profiles,
        &mut stamped,
        ProfileStatuses::new(),
        Some(caller),
    )
    .await;
    let needs_controller = needs_controller.map_err(|error| counted(call, error))?;
    stamped.write_into(payload, &Metadata::default(), &sent)?;
    warn(draft, stamped.overruled(&Metadata::default(), &sent));
    draft.built_in_initializer = needs_controller.then_some(INITIALIZER);
    Ok(())
}

/// As the apiserver does it.
fn generate_name(prefix: &str) -> String {
    const LETTERS: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";
    let suffix = (0..5).map(|_| char::from(LETTERS[fastrand::usize(..LETTERS.len())]));
    prefix.chars().take(58).chain(suffix).collect()
}

async fn admit_change(draft: &mut WriteRequest<'_>) -> Result<()> {
    let (call, name) = (draft.call, &draft.call.target.name);
    let stored = draft.stored().await?;
    let Some(manifest @ Manifest::Json(object)) = stored.as_ref().map(|it| &it.manifest) else {
        return Ok(());
    };
    let (old, version) = (Metadata::of(name, manifest), manifest.resource_version());
    let outcome = outcome(draft, object).await?;
    let own_version = draft
        .payload()?
        .manifest()
        .map_or("", Manifest::resource_version);
    draft.added_precondition |= own_version.is_empty();
    if !["", version].contains(&outcome.resource_version()) {
        call.require(&Attributes::to(&call.target)).await?;
        return Err(conflict(call).into());
    }
    let sent = Metadata::of(name, &outcome);
    if sent != old {
        call.require(&Attributes::to(&call.target)).await?;
        let revised = revise(call, &old, sent.clone(), manifest.is_being_deleted()).await;
        let revised = revised.map_err(|error| counted(call, error))?;
        if revised != sent {
            revised.write_into(draft.payload_mut()?, &old, &sent)?;
            warn(draft, revised.overruled(&old, &sent));
            // The dry run showed that the caller's own fields conflict with nobody's.
            draft.is_forced = draft.is_apply();
        }
    }
    // The verdict holds for this version only.
    match draft.payload_mut()? {
        Payload::Operations(patch) => {
            let pin = json!({"op": "add", "path": "/metadata/resourceVersion", "value": version});
            patch.0.extend(serde_json::from_value(pin).ok());
        }
        payload => {
            (payload.manifest_mut()).map_or(Ok(()), |it| it.set_resource_version(version))?
        }
    }
    Ok(())
}

/// What the write makes of `stored`.
async fn outcome(draft: &mut WriteRequest<'_>, stored: &Value) -> Result<Manifest> {
    draft.spell_out().await?;
    let payload = draft.payload()?;
    if let Payload::Object(object) = payload {
        return Ok(object.clone());
    }
    Ok(Manifest::Json(match payload.foresee(stored) {
        Some(outcome) => outcome,
        None => draft.dry_run().await?.success()?.json()?,
    }))
}

/// `new` as the profiles would have it.
async fn revise(
    call: &RequestContext,
    old: &Metadata,
    mut new: Metadata,
    is_deleting: bool,
) -> Result<Metadata> {
    let profiles = &call.rules.config().namespaces.profiles;
    let Ok(mut statuses) = old.statuses() else {
        // They can be mended only round the proxy. Until then any profile may be among them.
        for profile in profiles.iter().filter(|it| it.names.allow(&old.name)) {
            new.restore(profile, old);
        }
        new.restore_statuses(old);
        return Ok(new);
    };
    let (statuses_before, mut stamped) = (statuses.clone(), Vec::new());
    for profile in profiles.iter() {
        let is_member = profile.governs(&old.name, &statuses);
        let is_adoptable = profile.adopt && profile.selects(&new);
        let asks_anew = questions(profile, old) != questions(profile, &new)
            || (!is_member && !profile.selects(old));
        if is_deleting || profile.requested_by.is_some() {
            if is_member {
                new.restore(profile, old);
            }
        } else if is_member || (is_adoptable && asks_anew) {
            let mut entry: ProfileStatus =
                statuses.get(&*profile.name).cloned().unwrap_or_default();
            let upstream = &call.proxy.upstream;
            match stamp(upstream, profile, &mut entry, &mut new, None, Some(call)).await {
                Ok(_) => {
                    statuses.insert(profile.name.to_string(), entry.clone());
                    stamped.push((profile, entry));
                }
                Err(error) if asks_anew => return Err(error),
                // A project that has gone must not keep every other label from being changed.
                Err(_) => new.restore(profile, old),
            }
        }
    }
    for (profile, entry) in &stamped {
        is_settled(profile, entry, &new).map_err(|unmet| unmet.status(profile, &new.name))?;
    }
    match statuses == statuses_before {
        true => new.restore_statuses(old),
        false => new.set_statuses(&statuses),
    }
    Ok(new)
}

/// What the profile's lookups look for, given `namespace`.
fn questions(profile: &Profile, namespace: &Metadata) -> Vec<Option<String>> {
    let bindings = Bindings::new(namespace, None);
    let lookups = profile.lookups.values();
    lookups.map(|it| bindings.render(&it.equals).ok()).collect()
}

fn warn(draft: &mut WriteRequest<'_>, overruled: Vec<&str>) {
    for key in overruled {
        draft.warn(format!(
            "{key} is set by a kubeveil profile, so its value was not stored"
        ));
    }
}

fn counted(call: &RequestContext, error: ApiError) -> ApiError {
    call.proxy.metrics.count_filter("profiles", "refused");
    error
}
