//! Refusing new content in a namespace that is missing or terminating.

use std::time::Duration;

use kubeveil_filters::lifecycle::{Phase, refuse_create};
use moka::future::Cache;

use super::Draft;
use crate::call::Call;
use crate::error::Result;
use crate::freshness::{self, Patience};
use crate::identity::Access;
use crate::read::namespaces;
use crate::request::Verb;

/// Namespaces whose deletion went through this replica, and may not have reached its store yet.
pub struct RecentDeletes(Cache<String, ()>);

impl RecentDeletes {
    pub fn new() -> Self {
        let builder = Cache::builder().max_capacity(10_000);
        Self(builder.time_to_live(Duration::from_secs(60)).build())
    }
}

pub(super) async fn admit(draft: &mut Draft<'_>) -> Result<()> {
    let (call, target) = (draft.call, &draft.call.target);
    if target.verb == Verb::Delete && call.resource() == "namespaces" {
        call.proxy
            .deleted_namespaces
            .0
            .insert(target.name.clone(), ())
            .await;
    }
    let may_create = matches!(target.verb, Verb::Create | Verb::Update) || draft.is_apply();
    if !may_create
        || target.namespace.is_empty()
        || target.resource.plural() == "localsubjectaccessreviews"
    {
        return Ok(());
    }
    let phase = phase(call).await?;
    // Only after authorization, so that a stranger learns nothing about namespaces.
    if phase == Phase::Active || !call.may(&Access::to(target)).await.unwrap_or(false) {
        return Ok(());
    }
    if target.verb != Verb::Create && !draft.creates().await? {
        return Ok(());
    }
    let manifest = draft.payload()?.manifest();
    let names = manifest
        .iter()
        .flat_map(|it| [it.name(), it.generate_name()]);
    let mut names = std::iter::once(target.name.as_str()).chain(names);
    let name = names.find(|name| !name.is_empty()).unwrap_or("Unknown");
    let refusal = refuse_create(phase, &target.namespace, call.resource(), name);
    refusal.map_or(Ok(()), |status| Err(status.into()))
}

/// The store is believed only when it says yes, so that a new namespace works at once.
async fn phase(call: &Call) -> Result<Phase> {
    let (proxy, name) = (&call.proxy, &call.target.namespace);
    if let Ok(cached) = namespaces::slot(proxy).serving()
        && cached.is_live()
        && !proxy.deleted_namespaces.0.contains_key(name)
    {
        let proven = freshness::prove(proxy, &cached, Patience::EtcdOnly).await;
        let snapshot = proven.unwrap_or_else(|| cached.store.snapshot());
        if let Some(namespace) = snapshot.get("", name)
            && Phase::of(namespace.document())? == Phase::Active
        {
            return Ok(Phase::Active);
        }
    }
    match namespaces::look_up(proxy, name).await {
        Ok(Some(namespace)) => Ok(Phase::of(namespace.document())?),
        Ok(None) => Ok(Phase::Missing),
        // A proxy that may not read namespaces leaves this to the apiserver's own admission.
        Err(refusal) if matches!(refusal.status().code, 400 | 403) => Ok(Phase::Active),
        Err(refusal) => Err(refusal),
    }
}
