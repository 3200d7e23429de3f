//! Refusing writes that the state of a namespace does not allow.
//!
//! Every refusal comes after authorization, so that a stranger learns nothing about namespaces.

use std::sync::Arc;
use std::time::Duration;

use kubeveil_cache::Object;
use kubeveil_filters::config::Name;
use kubeveil_filters::lifecycle::{
    Phase, is_created_by_put, refuse_create, refuse_delete, refuse_update,
};
use kubeveil_filters::{Manifest, Payload, Status, is_housekeeping};
use moka::future::Cache;

use super::errors::conflict;
use super::{WriteRequest, provision};
use crate::call::RequestContext;
use crate::error::Result;
use crate::freshness::{self, WaitPolicy};
use crate::identity::Attributes;
use crate::read::namespaces;
use crate::request::Verb;
use crate::stores::{self, StoreKey};

/// How long a write that is about to be refused waits to learn which resources have a CRD.
const PATIENCE: Duration = Duration::from_secs(5);

/// Namespaces whose deletion went through this replica, and may not have reached its store yet.
pub struct RecentDeletes(Cache<String, ()>);

impl RecentDeletes {
    pub fn new() -> Self {
        let builder = Cache::builder().max_capacity(10_000);
        let builder = builder.eviction_policy(moka::policy::EvictionPolicy::lru());
        Self(builder.time_to_live(Duration::from_secs(60)).build())
    }
}

/// Returns whether the write is an update that [`freeze`] must judge.
pub(super) async fn admit(draft: &mut WriteRequest<'_>) -> Result<bool> {
    let (call, target) = (draft.call, &draft.call.target);
    if target.verb == Verb::Delete && call.resource() == "namespaces" {
        return admit_delete(call).await.map(|()| false);
    }
    if !matches!(target.verb, Verb::Create | Verb::Update | Verb::Patch)
        || target.namespace.is_empty()
        || target.resource.plural() == "localsubjectaccessreviews"
    {
        return Ok(false);
    }
    let minds_deletion = may_create(draft) || call.rules.config().namespaces.freeze_terminating;
    match namespace(call, minds_deletion).await? {
        (Phase::Active, Some(namespace)) => {
            provision::await_objects(call, &namespace).await;
            Ok(false)
        }
        (Phase::Active, None) => Ok(false),
        (phase, _) => Box::pin(admit_to_closed(draft, phase)).await,
    }
}

fn may_create(draft: &WriteRequest<'_>) -> bool {
    draft.call.target.verb != Verb::Patch || draft.is_apply()
}

async fn admit_delete(call: &RequestContext) -> Result<()> {
    let (target, deleted) = (&call.target, &call.proxy.deleted_namespaces.0);
    // Anyone can get this far, with a name as long as a URL.
    if Name::is_legal(&target.name) {
        deleted.insert(target.name.clone(), ()).await;
    }
    match refuse_delete(&target.name).filter(|_| target.subresource.is_empty()) {
        Some(status) if is_authorized(call).await? => refuse(call, status),
        _ => Ok(()),
    }
}

async fn admit_to_closed(draft: &mut WriteRequest<'_>, phase: Phase) -> Result<bool> {
    let (call, target) = (draft.call, &draft.call.target);
    let freezes =
        call.rules.config().namespaces.freeze_terminating && target.subresource != "status";
    if phase == Phase::Terminating && !freezes && !may_create(draft) {
        return Ok(false);
    }
    // The apiserver words the answer to a stranger, and to a path that leads nowhere.
    if !is_authorized(call).await? {
        return Ok(false);
    }
    let is_served = stores::is_namespaced(&call.proxy.upstream, &target.resource).await;
    if matches!(is_served, Ok(false)) {
        return Ok(false);
    }
    if target.verb != Verb::Create {
        if draft.stored().await?.is_some() {
            return match phase {
                Phase::Missing => refuse(call, Status::not_found("namespaces", &target.namespace)),
                _ => Ok(freezes),
            };
        }
        if !draft.creates().await? || (target.verb == Verb::Update && !put_creates(call).await) {
            return Ok(false);
        }
    }
    let manifest = draft.payload()?.manifest();
    let names = (manifest.iter()).flat_map(|it| [it.name(), it.generate_name()]);
    let mut names = std::iter::once(target.name.as_str()).chain(names);
    let name = names.find(|name| !name.is_empty()).unwrap_or("Unknown");
    let error = refuse_create(phase, &target.namespace, call.resource(), name);
    if phase == Phase::Missing && is_served.is_ok() && provision::make_namespace(call).await? {
        return Ok(false);
    }
    error.map_or(Ok(false), |status| refuse(call, status))
}

/// Refuses an update in a terminating namespace, unless cleaning up needs it.
pub(super) async fn freeze(draft: &mut WriteRequest<'_>) -> Result<()> {
    let (call, target) = (draft.call, &draft.call.target);
    let stored = draft.stored().await?;
    let Some(manifest @ Manifest::Json(stored)) = stored.as_ref().map(|it| &it.manifest) else {
        return Ok(());
    };
    let error = refuse_update(&target.namespace, call.resource(), &target.name);
    if !target.carries_object() {
        return refuse(call, error);
    }
    draft.spell_out().await?;
    // Sent on as it was read here, whatever keys it repeats.
    let payload = draft.payload_mut()?;
    let version = payload.manifest().map_or("", Manifest::resource_version);
    if !version.is_empty() && version != manifest.resource_version() {
        // A controller that is behind must be told to read again, not to give up.
        return Err(conflict(call).into());
    }
    let is_whole = matches!(payload, Payload::Object(_));
    let is_clean_up = match payload
        .foresee(stored)
        .map(|it| is_housekeeping(stored, &it))
    {
        // A client's own spelling of an unchanged object can differ from the stored one.
        Some(verdict) if verdict || !is_whole || may_be_aggregated(call, PATIENCE).await => verdict,
        _ => {
            let outcome: serde_json::Value = draft.dry_run().await?.success()?.json()?;
            let base = outcome["metadata"]["resourceVersion"].as_str();
            // The dry run may have met a newer object, whose changes are not this write's.
            if base.is_some_and(|base| base != manifest.resource_version()) {
                draft.added_precondition = true;
                return Err(conflict(call).into());
            }
            is_housekeeping(stored, &outcome)
        }
    };
    if is_clean_up {
        Ok(())
    } else {
        refuse(call, error)
    }
}

/// Someone who may not even ask, such as an anonymous caller, is a stranger like any other.
async fn is_authorized(call: &RequestContext) -> Result<bool> {
    match call.may(&Attributes::to(&call.target)).await {
        Err(error) if matches!(error.status().code, 401 | 403) => Ok(false),
        answer => answer,
    }
}

fn refuse<T>(call: &RequestContext, status: Status) -> Result<T> {
    call.proxy.metrics.count_filter("lifecycle", "refused");
    Err(status.into())
}

async fn may_be_aggregated(call: &RequestContext, patience: Duration) -> bool {
    if call.target.resource.is_built_in() {
        return false;
    }
    let definitions =
        (call.proxy.stores).pin(&call.proxy, &StoreKey::metadata(stores::definitions()));
    let definitions = definitions.serving_within(patience).await;
    !definitions.is_ok_and(|it| it.store.snapshot().get("", call.resource()).is_some())
}

async fn put_creates(call: &RequestContext) -> bool {
    is_created_by_put(call.resource()) || may_be_aggregated(call, PATIENCE).await
}

/// The store is believed only when it says yes, so that a new namespace works at once.
async fn namespace(
    call: &RequestContext,
    minds_deletion: bool,
) -> Result<(Phase, Option<Arc<Object>>)> {
    let (proxy, name) = (&call.proxy, &call.target.namespace);
    if let Ok(cached) = namespaces::slot(proxy).serving()
        && cached.is_live()
        && !proxy.deleted_namespaces.0.contains_key(name)
    {
        let proven = match minds_deletion {
            true => freshness::prove(proxy, &cached, WaitPolicy::EtcdOnly).await,
            false => Some(cached.store.snapshot()),
        };
        let known = match proven {
            // Nothing behind the proxy would catch a delete that went through another replica.
            None if may_be_aggregated(call, Duration::ZERO).await => None,
            None => Some(cached.store.snapshot()),
            proven => proven,
        };
        if let Some(namespace) = known.as_ref().and_then(|it| it.get("", name))
            && Phase::of(namespace.document())? == Phase::Active
        {
            return Ok((Phase::Active, Some(namespace.clone())));
        }
    }
    match namespaces::look_up(proxy, name).await {
        Ok(Some(namespace)) => Ok((Phase::of(namespace.document())?, Some(namespace))),
        Ok(None) => Ok((Phase::Missing, None)),
        // A proxy that may not read namespaces leaves this to the apiserver's own admission.
        Err(error) if matches!(error.status().code, 400 | 403) => Ok((Phase::Active, None)),
        Err(error) => Err(error),
    }
}
