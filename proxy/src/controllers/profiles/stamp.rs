//! Running a profile's lookups, and setting its labels and annotations. The write path and the
//! controller both come through here.

use kubeveil_filters::config::{Lookup, Profile};
use kubeveil_filters::profiles::{
    Bindings, Live, LookupResult, Metadata, ProfileStatus, ProfileStatuses, State, Unmet, choose,
    is_settled,
};

use crate::auth::{Attributes, Authorizer, Caller};
use crate::controllers::api::Api;
use crate::controllers::{ControllerError, Result};
use crate::upstream::Upstream;

/// Changes `namespace` and `entry` only if it succeeds. A lookup is authorized for `caller`; with
/// none, one that requires a verb keeps to its earlier match.
pub async fn stamp(
    upstream: &Upstream,
    profile: &Profile,
    entry: &mut ProfileStatus,
    namespace: &mut Metadata,
    requester: Option<&Live>,
    caller: Option<(&Authorizer, &Caller)>,
) -> Result<Bindings> {
    let name = namespace.name.clone();
    let refuse = |unmet: Unmet| ControllerError::Unmet(unmet.status(profile, &name));
    let mut bindings = Bindings::new(namespace, requester);
    let mut pins = std::collections::BTreeMap::new();
    for (variable, lookup) in &profile.lookups {
        let equals = bindings.render(&lookup.equals).map_err(refuse)?;
        let pin = entry
            .lookups
            .get(variable)
            .filter(|pin| pin.equals == equals);
        let found = find(Api(upstream), lookup, &equals, pin, caller).await?;
        let found = found.map_err(refuse)?;
        bindings.bind(variable, &found.0);
        let found = found.key();
        let standing = pin.filter(|pin| pin.found == found).cloned();
        pins.insert(
            variable.clone(),
            standing.unwrap_or_else(|| LookupResult::new(equals, found)),
        );
    }
    bindings.stamp(profile, namespace).map_err(refuse)?;
    entry.lookups = pins;
    Ok(bindings)
}

async fn find(
    api: Api<'_>,
    lookup: &Lookup,
    equals: &str,
    pin: Option<&LookupResult>,
    caller: Option<(&Authorizer, &Caller)>,
) -> Result<Result<Live, Unmet>> {
    let resource = api.0.preferred(&lookup.resource).await?;
    if let Some(pin) = pin {
        let (namespace, name) = pin.found.split_once('/').unwrap_or(("", &pin.found));
        if let Some(found) = api.get(&resource.path(namespace, name)).await? {
            return Ok(Ok(found));
        }
    }
    let list = Attributes {
        verb: "list",
        group: resource.group(),
        version: resource.version(),
        resource: resource.plural(),
        ..Attributes::default()
    };
    let may_list = match (caller, &lookup.require_verb) {
        (Some((authorizer, caller)), _) => authorizer.allows(caller, &list).await?,
        (None, Some(verb)) => {
            return Ok(Err(Unmet(format!(
                "nobody was seen to hold {} on a match for {equals:?}; label the namespace \
                 through kubeveil",
                **verb
            ))));
        }
        // Whoever may read the namespace will see the error.
        (None, _) => false,
    };
    let found = choose(lookup, equals, api.all(resource.clone()).await?, may_list);
    if let (Ok(found), Some((authorizer, caller)), Some(verb)) =
        (&found, caller, &lookup.require_verb)
    {
        let attributes = Attributes {
            verb,
            namespace: found.meta("namespace"),
            name: found.name(),
            ..list
        };
        authorizer.require(caller, &attributes).await?;
    }
    Ok(found)
}

/// Applies the profiles that select a namespace which is about to be created, and records them
/// beside `statuses`. Returns whether the controller has more to do for it.
pub async fn apply_to_new(
    upstream: &Upstream,
    profiles: &[Profile],
    namespace: &mut Metadata,
    mut statuses: ProfileStatuses,
    caller: Option<(&Authorizer, &Caller)>,
) -> Result<bool> {
    let mut applied = Vec::new();
    for profile in profiles {
        if profile.selects(namespace) {
            let mut entry = ProfileStatus::default();
            stamp(upstream, profile, &mut entry, namespace, None, caller).await?;
            if !profile.needs_controller() {
                entry.state = State::Ready;
            }
            applied.push((profile, entry));
        }
    }
    for (profile, entry) in applied {
        let settled = is_settled(profile, &entry, namespace);
        settled.map_err(|it| ControllerError::Unmet(it.status(profile, &namespace.name)))?;
        statuses.insert(profile.name.to_string(), entry);
    }
    namespace.set_statuses(&statuses);
    Ok(statuses.values().any(|entry| entry.state != State::Ready))
}
