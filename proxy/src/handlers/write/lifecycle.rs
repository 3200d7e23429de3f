//! Refusing writes that the state of a namespace does not allow.
//!
//! Every refusal comes after authorization, so that an unauthorized caller learns nothing about namespaces.

use std::sync::Arc;
use std::time::Duration;

use kubeveil_cache::Object;
use kubeveil_filters::lifecycle::{
    Phase, is_created_by_put, refuse_create, refuse_delete, refuse_update,
};
use kubeveil_filters::{Manifest, Payload, Status, is_housekeeping};
use moka::future::Cache;

use super::errors::conflict;
use super::{WriteRequest, provision};
use crate::auth::Attributes;
use crate::namespaces;
use crate::request::Verb;

use crate::handlers::context::RequestContext;
use crate::handlers::error::{ApiError, Result};
use crate::upstream::{Reply, UpstreamError};

/// How long a write that is about to be refused waits to learn who serves its resource.
pub(super) const MAX_WAIT: Duration = Duration::from_secs(5);

/// Namespaces whose deletion went through this replica, and may not have reached its store yet.
pub struct RecentDeletes(Cache<String, ()>);

impl Default for RecentDeletes {
    fn default() -> Self {
        let builder = Cache::builder().max_capacity(10_000);
        let builder = builder.eviction_policy(moka::policy::EvictionPolicy::lru());
        Self(builder.time_to_live(Duration::from_secs(60)).build())
    }
}

/// Returns whether the write is an update that [`freeze`] must judge.
pub(super) async fn admit(write: &mut WriteRequest<'_>) -> Result<bool> {
    let (request, info) = (write.request, &write.request.info);
    if info.verb == Verb::Delete && request.resource() == "namespaces" {
        return admit_delete(write).await.map(|()| false);
    }
    if !matches!(info.verb, Verb::Create | Verb::Update | Verb::Patch)
        || info.namespace.is_empty()
        || info.resource.plural() == "localsubjectaccessreviews"
    {
        return Ok(false);
    }
    let minds_deletion = may_create(write) || request.rules.config().namespaces.freeze_terminating;
    match namespace(write, minds_deletion).await? {
        (Phase::Active, Some(namespace)) => {
            provision::await_objects(request, &namespace).await;
            Ok(false)
        }
        (Phase::Active, None) => Ok(false),
        (phase, _) => Box::pin(admit_to_closed(write, phase)).await,
    }
}

fn may_create(write: &WriteRequest<'_>) -> bool {
    write.request.info.verb != Verb::Patch || write.is_apply()
}

async fn admit_delete(write: &WriteRequest<'_>) -> Result<()> {
    let request = write.request;
    let info = &request.info;
    match refuse_delete(&info.name).filter(|_| info.subresource.is_empty()) {
        Some(status) if is_authorized(request).await? => refuse(status),
        _ => Ok(()),
    }
}

/// Must come before the client learns that its namespace is being deleted.
pub(super) async fn note_delete(write: &WriteRequest<'_>, reply: &Reply) {
    let (request, deleted) = (write.request, &write.handler.deleted_namespaces.0);
    let is_delete = request.info.verb == Verb::Delete && request.resource() == "namespaces";
    if is_delete && reply.status.is_success() {
        deleted.insert(request.info.name.clone(), ()).await;
    }
}

async fn admit_to_closed(write: &mut WriteRequest<'_>, phase: Phase) -> Result<bool> {
    let (handler, request, info) = (write.handler, write.request, &write.request.info);
    let freezes =
        request.rules.config().namespaces.freeze_terminating && info.subresource != "status";
    if phase == Phase::Terminating && !freezes && !may_create(write) {
        return Ok(false);
    }
    // The apiserver words the answer to an unauthorized caller, and to a path that leads nowhere.
    if !is_authorized(request).await? {
        return Ok(false);
    }
    let discovered = (request.upstream.discover(&info.resource).await).map(|it| it.is_namespaced);
    if matches!(discovered, Ok(false) | Err(UpstreamError::NotServed(_))) {
        return Ok(false);
    }
    if info.verb != Verb::Create {
        if write.stored().await?.is_some() {
            return match phase {
                Phase::Missing => refuse(Status::not_found("namespaces", &info.namespace)),
                _ => Ok(freezes),
            };
        }
        if !write.creates().await? || (info.verb == Verb::Update && !put_creates(write).await) {
            return Ok(false);
        }
    }
    let manifest = match write.original_body().is_empty() {
        true => None,
        false => write.payload()?.manifest(),
    };
    let names = (manifest.iter()).flat_map(|it| [it.name(), it.generate_name()]);
    let mut names = std::iter::once(info.name.as_str()).chain(names);
    let name = names.find(|name| !name.is_empty()).unwrap_or("Unknown");
    let refusal = refuse_create(phase, &info.namespace, request.resource(), name);
    if phase == Phase::Missing
        && discovered.is_ok()
        && provision::make_namespace(handler, request).await?
    {
        return Ok(false);
    }
    refusal.map_or(Ok(false), refuse)
}

/// Refuses an update in a terminating namespace, unless cleaning up needs it.
pub(super) async fn freeze(write: &mut WriteRequest<'_>) -> Result<()> {
    let (request, info) = (write.request, &write.request.info);
    let stored = write.stored().await?;
    let Some(manifest @ Manifest::Json(stored)) = stored.as_ref().map(|it| &it.manifest) else {
        return Ok(());
    };
    let refusal = refuse_update(&info.namespace, request.resource(), &info.name);
    if !info.carries_object() || write.original_body().is_empty() {
        return refuse(refusal);
    }
    write.spell_out().await?;
    // So that a body which repeats a key is sent on as it was read here.
    let payload = write.payload_mut()?;
    let version = payload.manifest().map_or("", Manifest::resource_version);
    if !version.is_empty() && version != manifest.resource_version() {
        // A controller that is behind must be told to read again, not to give up.
        return Err(conflict(request).into());
    }
    let is_whole = matches!(payload, Payload::Object(_));
    let is_clean_up = match payload
        .foresee(stored)
        .map(|it| is_housekeeping(stored, &it))
    {
        // A client's own spelling of an unchanged object can differ from the stored one.
        Some(verdict) if verdict || !is_whole || may_be_aggregated(write, MAX_WAIT).await => {
            verdict
        }
        _ => {
            let outcome: serde_json::Value = write.dry_run().await?.success()?.json()?;
            let base = outcome["metadata"]["resourceVersion"].as_str();
            // The dry run may have met a newer object, whose changes are not this write's.
            if base.is_some_and(|base| base != manifest.resource_version()) {
                write.added_precondition = true;
                return Err(conflict(request).into());
            }
            is_housekeeping(stored, &outcome)
        }
    };
    if is_clean_up { Ok(()) } else { refuse(refusal) }
}

/// Someone who may not even ask, such as an anonymous caller, is not authorized.
async fn is_authorized(request: &RequestContext) -> Result<bool> {
    match request.may(&Attributes::to(&request.info)).await {
        Err(error) if matches!(error.status().code, 401 | 403) => Ok(false),
        answer => answer,
    }
}

fn refuse<T>(status: Status) -> Result<T> {
    Err(ApiError::Denied("lifecycle", status))
}

async fn may_be_aggregated(write: &WriteRequest<'_>, time_limit: Duration) -> bool {
    let (registry, resource) = (&write.handler.registry, &write.request.info.resource);
    registry.may_be_aggregated(resource, time_limit).await
}

async fn put_creates(write: &WriteRequest<'_>) -> bool {
    is_created_by_put(write.request.resource()) || may_be_aggregated(write, MAX_WAIT).await
}

/// The store is believed only when it says yes, so that a new namespace works at once.
async fn namespace(
    write: &WriteRequest<'_>,
    minds_deletion: bool,
) -> Result<(Phase, Option<Arc<Object>>)> {
    let (registry, name) = (&write.handler.registry, &write.request.info.namespace);
    let entry = namespaces::entry(registry);
    if let Some(current) = namespaces::if_live(&entry)
        && !write.handler.deleted_namespaces.0.contains_key(name)
    {
        let proven = match minds_deletion {
            true => registry.prove_by_etcd(&entry).await,
            false => Some(current.clone()),
        };
        let known = match proven {
            // Nothing behind the proxy would catch a delete that went through another replica.
            None if may_be_aggregated(write, Duration::ZERO).await => None,
            None => Some(current),
            proven => proven,
        };
        if let Some(namespace) = known.as_ref().and_then(|it| it.get("", name))
            && Phase::of(namespace.item().document())? == Phase::Active
        {
            return Ok((Phase::Active, Some(namespace.clone())));
        }
    }
    match namespaces::fetch(registry, name).await {
        Ok(Some(namespace)) => Ok((Phase::of(namespace.item().document())?, Some(namespace))),
        Ok(None) => Ok((Phase::Missing, None)),
        // A proxy that may not read namespaces leaves this to the apiserver's own admission.
        Err(error) if matches!(error.code(), Some(400 | 403)) => Ok((Phase::Active, None)),
        Err(error) => Err(error.into()),
    }
}
