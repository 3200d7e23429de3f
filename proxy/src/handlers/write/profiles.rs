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
use crate::controllers::profiles::{apply_to_new, stamp};
use crate::handlers::context::RequestContext;
use crate::handlers::error::{ApiError, Result};
use crate::request::Verb;

fn has_profiles(request: &RequestContext) -> bool {
    request.resource() == "namespaces"
        && !request.rules.config().namespaces.profiles.is_empty()
        && matches!(request.info.verb, Verb::Create | Verb::Update | Verb::Patch)
        && request.info.namespace.is_empty()
        && request.info.carries_object()
}

/// Whether it creates a Namespace that profiles apply to, which a PUT cannot.
pub(super) async fn creates_namespace(write: &mut WriteRequest<'_>) -> Result<bool> {
    let request = write.request;
    Ok(has_profiles(request) && request.info.verb != Verb::Update && write.creates().await?)
}

pub(super) async fn admit(write: &mut WriteRequest<'_>) -> Result<()> {
    match has_profiles(write.request) {
        true if creates_namespace(write).await? => Box::pin(admit_new(write, write.request)).await,
        true => Box::pin(admit_change(write)).await,
        false => Ok(()),
    }
}

/// Stamps the Namespace that `write` creates, with lookups authorized for `caller`.
pub(super) async fn admit_new(write: &mut WriteRequest<'_>, caller: &RequestContext) -> Result<()> {
    let (request, profiles) = (
        write.request,
        &write.request.rules.config().namespaces.profiles,
    );
    let payload = write.payload_mut()?;
    let Some(manifest) = payload.manifest_mut() else {
        return Ok(());
    };
    if !request.info.name.is_empty() && manifest.name().is_empty() {
        manifest.set_name(&request.info.name)?;
    }
    // Profiles go by the name, so it cannot be left to the apiserver.
    if manifest.name().is_empty() && !manifest.generate_name().is_empty() {
        manifest.set_name(&generate_name(manifest.generate_name()))?;
    }
    let sent = Metadata::of(manifest.name(), manifest);
    let mut stamped = sent.clone();
    let upstream = &request.upstream;
    let needs_controller = apply_to_new(
        upstream,
        profiles,
        &mut stamped,
        ProfileStatuses::new(),
        Some((&caller.authorizer, &caller.caller)),
    )
    .await;
    let needs_controller = needs_controller.map_err(denied)?;
    stamped.write_into(payload, &Metadata::default(), &sent)?;
    warn(write, stamped.overruled(&Metadata::default(), &sent));
    write.built_in_initializer = needs_controller.then_some(INITIALIZER);
    Ok(())
}

/// As the apiserver does it.
fn generate_name(prefix: &str) -> String {
    const LETTERS: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";
    let suffix = (0..5).map(|_| char::from(LETTERS[fastrand::usize(..LETTERS.len())]));
    prefix.chars().take(58).chain(suffix).collect()
}

async fn admit_change(write: &mut WriteRequest<'_>) -> Result<()> {
    let (request, name) = (write.request, &write.request.info.name);
    let stored = write.stored().await?;
    let Some(manifest @ Manifest::Json(object)) = stored.as_ref().map(|it| &it.manifest) else {
        return Ok(());
    };
    let (old, version) = (Metadata::of(name, manifest), manifest.resource_version());
    let outcome = outcome(write, object).await?;
    let own_version = write
        .payload()?
        .manifest()
        .map_or("", Manifest::resource_version);
    write.added_precondition |= own_version.is_empty();
    if !["", version].contains(&outcome.resource_version()) {
        request.authorize().await?;
        return Err(conflict(request).into());
    }
    let sent = Metadata::of(name, &outcome);
    if sent != old {
        request.authorize().await?;
        let revised = revise(request, &old, sent.clone(), manifest.is_being_deleted()).await;
        let revised = revised.map_err(denied)?;
        if revised != sent {
            revised.write_into(write.payload_mut()?, &old, &sent)?;
            warn(write, revised.overruled(&old, &sent));
            // The dry run showed that the caller's own fields conflict with nobody's.
            if write.is_apply() {
                write.query = request.query.with("force", "true");
            }
        }
    }
    // The verdict holds for this version only.
    match write.payload_mut()? {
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
async fn outcome(write: &mut WriteRequest<'_>, stored: &Value) -> Result<Manifest> {
    write.spell_out().await?;
    let payload = write.payload()?;
    if let Payload::Object(object) = payload {
        return Ok(object.clone());
    }
    Ok(Manifest::Json(match payload.foresee(stored) {
        Some(outcome) => outcome,
        None => write.dry_run().await?.success()?.json()?,
    }))
}

/// `new` as the profiles would have it.
async fn revise(
    request: &RequestContext,
    old: &Metadata,
    mut new: Metadata,
    is_deleting: bool,
) -> Result<Metadata> {
    let profiles = &request.rules.config().namespaces.profiles;
    let Ok(mut statuses) = old.statuses() else {
        // They can be mended only by bypassing the proxy. Until then any profile may be among them.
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
        let lookups_change = lookup_keys(profile, old) != lookup_keys(profile, &new)
            || (!is_member && !profile.selects(old));
        if is_deleting || profile.requested_by.is_some() {
            if is_member {
                new.restore(profile, old);
            }
        } else if is_member || (is_adoptable && lookups_change) {
            let mut entry: ProfileStatus =
                statuses.get(&*profile.name).cloned().unwrap_or_default();
            let upstream = &request.upstream;
            match stamp(
                upstream,
                profile,
                &mut entry,
                &mut new,
                None,
                Some((&request.authorizer, &request.caller)),
            )
            .await
            {
                Ok(_) => {
                    statuses.insert(profile.name.to_string(), entry.clone());
                    stamped.push((profile, entry));
                }
                Err(error) if lookups_change => return Err(error.into()),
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
fn lookup_keys(profile: &Profile, namespace: &Metadata) -> Vec<Option<String>> {
    let bindings = Bindings::new(namespace, None);
    let lookups = profile.lookups.values();
    lookups.map(|it| bindings.render(&it.equals).ok()).collect()
}

fn warn(write: &mut WriteRequest<'_>, overruled: Vec<&str>) {
    for key in overruled {
        write.warn(format!(
            "{key} is set by a kubeveil profile, so its value was not stored"
        ));
    }
}

fn denied(error: impl Into<ApiError>) -> ApiError {
    ApiError::Denied("profiles", error.into().status())
}
