//! What the apiserver says about a resource: its scope, its fields, and its current version.

use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use kubeveil_cache::selector::{NAMESPACE_FIELD, SelectableField};
use kubeveil_cache::wire::{EventType, FieldPath, Frame};
use serde_json::Value;

use super::fill::FillError;
use super::{Form, StoreKey};
use crate::request::{Query, Resource, name_selector};
use crate::upstream::{Events, Result, Upstream, UpstreamRequest};

/// A name, and a namespace, that reach one key of etcd at most.
pub const PROBE_NAME: &str = "kubeveil-probe";

#[derive(Clone, Debug, Default)]
pub struct Description {
    pub kind: String,
    pub is_namespaced: bool,
    /// The fields that this store can be selected by, as this apiserver can.
    pub fields: Vec<SelectableField>,
    pub selects_namespace: bool,
    /// Whether the apiserver takes `sendInitialEvents`.
    pub has_watch_list: bool,
    /// Whether it then fails them, as on an old etcd. It can fail any watch with no version too.
    pub fails_watch_list: bool,
    /// The uid and generation of its CRD, if it has one that the proxy may read.
    pub definition: Option<(String, String)>,
    /// The `additionalPrinterColumns` of that CRD.
    pub printer_columns: Option<Vec<Value>>,
}

impl Description {
    pub(super) fn field_names(&self) -> Vec<&str> {
        self.fields.iter().map(SelectableField::name).collect()
    }
}

pub fn definitions() -> Resource {
    Resource::new("apiextensions.k8s.io", "v1", "customresourcedefinitions")
}

pub(super) fn api_services() -> Resource {
    Resource::new("apiregistration.k8s.io", "v1", "apiservices")
}

/// The name of the APIService that decides who serves `resource`.
pub(super) fn api_service_name(resource: &Resource) -> String {
    format!("{}.{}", resource.version(), resource.group())
}

pub(super) fn names_service(api_service: &[u8]) -> bool {
    serde_json::from_slice::<Value>(api_service).is_ok_and(|it| it["spec"]["service"].is_object())
}

/// Fails unless the apiserver itself is known to serve `resource`. An aggregated API may serve it
/// beside a CRD of the same name, and in the same form.
async fn check_api_service(upstream: &Upstream, resource: &Resource) -> Result<(), FillError> {
    let query = Query::default().with_field_term(&name_selector(&api_service_name(resource)));
    let reply = upstream
        .fetch_own(UpstreamRequest::get(query.on(&api_services().path("", ""))))
        .await?;
    if reply.status == StatusCode::FORBIDDEN {
        return Err(FillError::Uncacheable(
            "the proxy may not list APIServices, so it cannot tell who serves it",
        ));
    }
    match reply
        .success()?
        .list()?
        .items
        .into_iter()
        .any(names_service)
    {
        true => Err(FillError::AGGREGATED),
        false => Ok(()),
    }
}

pub(super) fn probe_query() -> Query {
    Query::default().with_field_term(&name_selector(PROBE_NAME))
}

/// The version of the resource's storage now, from a consistent list of one key. `namespace` is
/// where the proxy may list, if it may not everywhere.
pub async fn probe(
    upstream: &Upstream,
    resource: &Resource,
    is_namespaced: bool,
    namespace: &str,
) -> Result<u64> {
    let is_open = is_namespaced && namespace.is_empty();
    let path = resource.path(if is_open { PROBE_NAME } else { namespace }, "");
    let reply = upstream
        .fetch_own(UpstreamRequest::get(probe_query().on(&path)))
        .await?;
    Ok(reply.success()?.list()?.meta.version)
}

/// Also returns a bookmark in the store's representation, if the apiserver gives one at once.
pub(super) async fn describe(
    upstream: &Upstream,
    key: &StoreKey,
) -> Result<(Description, Option<Bytes>), FillError> {
    let resource = &key.resource;

    // First, so that an attempt which is refused costs nothing else.
    let watched = match try_watch_list(upstream, key).await {
        Err(error) if error.code() == Some(403) => return Err(error.into()),
        watched => watched,
    };
    let discovered = upstream.discover(resource).await?;
    if !discovered.is_watchable {
        return Err(FillError::Uncacheable("it cannot be listed and watched"));
    }
    let (first, has_watch_list) = watched?;
    let fails_watch_list = first.as_ref().is_some_and(|it| it.kind == EventType::Error);
    let bookmark = first
        .filter(|it| it.kind == EventType::Bookmark)
        .map(|it| it.object);
    let mut description = Description {
        kind: discovered.kind,
        is_namespaced: discovered.is_namespaced,
        fields: SelectableField::built_in(resource.name()),
        selects_namespace: discovered.is_namespaced,
        has_watch_list,
        fails_watch_list,
        definition: None,
        printer_columns: None,
    };
    if !resource.is_built_in() {
        check_api_service(upstream, resource).await?;
        read_definition(upstream, resource, &mut description).await?;
    }
    if key.form == Form::Metadata {
        description.fields.clear();
    }
    // Which fields there are depends on the apiserver's version and gates, so ask it.
    let names = description.field_names();
    if !names.is_empty() && !selects_by(upstream, key, &names).await? {
        for field in std::mem::take(&mut description.fields) {
            if selects_by(upstream, key, &[field.name()]).await? {
                description.fields.push(field);
            }
        }
    }
    if !description.is_namespaced && key.form != Form::Metadata {
        description.selects_namespace = selects_by(upstream, key, &[NAMESPACE_FIELD]).await?;
    }
    Ok((description, bookmark))
}

async fn selects_by(upstream: &Upstream, key: &StoreKey, fields: &[&str]) -> Result<bool> {
    let terms = fields.iter().map(|field| format!("{field}=x"));
    let query = terms.fold(probe_query(), |query, term| query.with_field_term(&term));
    let path = query
        .with("resourceVersion", "0")
        .on(&key.resource.path(&key.namespace, ""));
    let reply = upstream.fetch_own(UpstreamRequest::get(path)).await?;
    match reply.status {
        StatusCode::BAD_REQUEST => Ok(false),
        _ => reply.success().map(|_| true),
    }
}

/// The first event of a WatchList that selects nothing, and whether the apiserver takes one. It also
/// shows, before any list is made, whether the proxy may watch.
async fn try_watch_list(upstream: &Upstream, key: &StoreKey) -> Result<(Option<Frame>, bool)> {
    let query = "watch=1&allowWatchBookmarks=1&sendInitialEvents=1&resourceVersion=0\
                 &resourceVersionMatch=NotOlderThan&timeoutSeconds=5";
    let outgoing = key.request(
        "",
        &Query::new(query).with_field_term(&name_selector(PROBE_NAME)),
    );
    let mut events = match Events::of(upstream.open_own(outgoing).await?).await {
        Err(error) if matches!(error.code(), Some(400 | 422)) => return Ok((None, false)),
        opened => opened?,
    };
    let first = tokio::time::timeout(Duration::from_millis(100), events.next()).await;
    Ok((first.ok().and_then(|event| event.ok().flatten()), true))
}

async fn read_definition(
    upstream: &Upstream,
    resource: &Resource,
    description: &mut Description,
) -> Result<(), FillError> {
    let outgoing = UpstreamRequest::get(definitions().path("", resource.name()));
    let reply = upstream.fetch_own(outgoing).await?;
    if reply.status == StatusCode::FORBIDDEN {
        return Ok(());
    }
    let definition: Value = reply.found()?.ok_or(FillError::AGGREGATED)?.json()?;
    let metadata = &definition["metadata"];
    let uid = metadata["uid"].as_str().unwrap_or("").to_owned();
    description.definition = Some((uid, metadata["generation"].to_string()));
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let mut versions = list(&definition["spec"]["versions"]).into_iter();
    let version = versions
        .find(|it| it["name"] == resource.version())
        .unwrap_or_default();
    description.printer_columns = Some(list(&version["additionalPrinterColumns"]));
    description.fields = (list(&version["selectableFields"]).iter())
        .filter_map(|field| FieldPath::parse(field["jsonPath"].as_str()?).ok())
        .map(SelectableField::custom)
        .collect();
    Ok(())
}
