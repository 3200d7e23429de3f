//! What the apiserver says about a resource, and so how its objects are read and served.

use std::sync::Arc;
use std::time::Duration;

use http::header::WARNING;
use http::{HeaderValue, StatusCode};
use jiff::Timestamp;
use kubeveil_cache::selector::{NAMESPACE_FIELD, SelectableField};
use kubeveil_cache::wire::{EventType, FieldPath, Frame, Malformed, Shape, json};
use kubeveil_cache::{Change, Compressor, Ingest, Object, Snapshot};
use kubeveil_filters::{ResourceRules, Status};
use serde_json::Value;

use crate::freshness::{PROBE_NAME, probe_query};
use crate::gzip::Segments;
use crate::request::{Query, Resource, name_selector};
use crate::table::Table;
use crate::telemetry::cache_status::Bypass;
use crate::upstream::{
    Collection, Events, Form, Reply, Result, Upstream, UpstreamError, UpstreamRequest,
};

/// How many objects are compared byte by byte.
const SAMPLE: &str = "20";

#[derive(Debug, thiserror::Error)]
pub enum FillError {
    #[error("{0}")]
    Uncacheable(&'static str),
    #[error("its Table cannot be reproduced")]
    Table,
    /// With the bytes that it would take.
    #[error("it does not fit in cache.maxMemory")]
    OverMemory(usize),
    /// The probe's name would send the reader looking for an object.
    #[error("{}", .0.to_string().replace(&format!(" {PROBE_NAME:?}"), ""))]
    Failed(#[from] UpstreamError),
}

impl FillError {
    /// Such a server may show each caller something else, and has versions of its own.
    const AGGREGATED: Self = Self::Uncacheable("an aggregated API serves it");

    pub(super) fn reason(&self) -> Bypass {
        match self {
            Self::Uncacheable(_) => Bypass::Uncacheable,
            Self::Table => Bypass::Table,
            Self::OverMemory(_) => Bypass::MaxMemory,
            Self::Failed(error) => match error.code() {
                Some(403) => Bypass::ProxyForbidden,
                Some(404) => Bypass::Uncacheable,
                _ => Bypass::FeedDown,
            },
        }
    }
}

impl From<Malformed> for FillError {
    fn from(error: Malformed) -> Self {
        Self::Failed(error.into())
    }
}

/// All that stays the same for the life of a store in one form.
pub struct Description {
    pub key: Collection,
    pub form: Form,
    pub is_namespaced: bool,
    /// The fields that it can be selected by, as this apiserver can.
    pub fields: Vec<SelectableField>,
    pub selects_namespace: bool,
    /// Whether the apiserver takes `sendInitialEvents`.
    pub has_watch_list: bool,
    /// Whether it then fails them, as on an old etcd. It can fail any watch with no version too.
    pub fails_watch_list: bool,
    /// The uid and generation of its CRD, if it has one that the proxy may read.
    pub definition: Option<(String, String)>,
    /// The rules that its objects are derived under.
    pub rules: Arc<ResourceRules>,
    /// What the apiserver says with every read of it, such as that the API is deprecated.
    pub warnings: Vec<HeaderValue>,
    pub shape: Arc<Shape>,
    pub table: Option<Arc<Table>>,
    pub(super) ingest: Ingest,
    pub(super) compressor: Compressor,
    pub segments: Segments,
    /// Held while an index is built.
    pub indexing: Arc<tokio::sync::Mutex<()>>,
}

impl Description {
    pub(super) fn is_defined_as(&self, other: &Self) -> bool {
        self.rules == other.rules && self.definition == other.definition
    }

    /// Whether the same bytes give both the same object.
    pub(super) fn is_read_as(&self, other: &Self) -> bool {
        self.is_defined_as(other)
            && self.form == other.form
            && names(&self.fields) == names(&other.fields)
    }

    /// An item of a list, or a row of a Table.
    pub fn object(&self, item: &[u8]) -> Result<Object, Malformed> {
        match &self.table {
            Some(table) => table.object_of_row((&self.ingest, &self.shape), item),
            None => self.ingest.object(item),
        }
    }

    /// What an event of its feed means for the store. An ERROR event is an error.
    pub(super) fn change(&self, frame: &Frame) -> Result<Change> {
        let object = match (frame.kind, &self.table) {
            (EventType::Error, _) => {
                let status = Status::from_body(self.key.encoding, &frame.object);
                return Err(status.map_or(UpstreamError::WATCH_ENDED, UpstreamError::Watch));
            }
            (_, Some(_)) => self.object(Table::row_of_event(&frame.object)?)?,
            (_, None) => self.object(&self.shape.item(&frame.object)?)?,
        };
        Ok(match frame.kind {
            EventType::Bookmark => Change::Progress(object.version()),
            EventType::Deleted => Change::Delete(object.into()),
            _ => Change::Put(self.compressor.compress(object)),
        })
    }

    /// Whether the apiserver now has another CRD or other columns. Neither change has an event.
    pub(super) async fn is_outdated(&self, upstream: &Upstream) -> Result<bool, FillError> {
        if self.definition.is_some() {
            let definition = read_definition(upstream, &self.key.resource).await?;
            return Ok(definition.is_some_and(|it| Some(it.identity) != self.definition));
        }
        let Some(table) = &self.table else {
            return Ok(false);
        };
        let reply = empty_list(upstream, &self.key, Form::Table, &[]).await?;
        Ok(json::member(&reply.success()?.body, "columnDefinitions")? != Some(&table.columns))
    }

    /// Whether the apiserver now shows one of the first objects differently, at the same version. Other
    /// feature gates give other defaults, and a feed that moves between apiservers sees no 410.
    pub(super) async fn has_other_defaults(
        &self,
        upstream: &Upstream,
        state: &Snapshot,
    ) -> Result<bool> {
        if self.form == Form::Metadata {
            return Ok(false);
        }
        let outgoing = (self.key).request(Form::Whole, &Query::default().with("limit", SAMPLE));
        let reply = upstream.fetch_own(outgoing).await?.success()?;
        let differs = |listed: Object| {
            let held = state.by_key(listed.key());
            let held = held.filter(|it| it.version() == listed.version());
            held.is_some_and(|it| it.item() != listed.item())
        };
        let items = reply.list()?.items.into_iter();
        Ok(items.flat_map(|it| self.ingest.object(it)).any(differs))
    }
}

fn names(fields: &[SelectableField]) -> Vec<&str> {
    fields.iter().map(SelectableField::name).collect()
}

pub(super) fn definitions() -> Resource {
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
    let outgoing = UpstreamRequest::get(query.on(&api_services().path("", "")));
    let reply = upstream.fetch_own(outgoing).await?;
    if reply.status == StatusCode::FORBIDDEN {
        return Err(FillError::Uncacheable(
            "the proxy may not list APIServices, so it cannot tell who serves it",
        ));
    }
    let reply = reply.success()?;
    match reply.list()?.items.into_iter().any(names_service) {
        true => Err(FillError::AGGREGATED),
        false => Ok(()),
    }
}

/// `room` is what its compressed segments may take at first.
pub(super) async fn describe(
    upstream: &Upstream,
    (key, form): (Collection, Form),
    rules: Arc<ResourceRules>,
    room: usize,
) -> Result<Description, FillError> {
    let resource = &key.resource;
    // First, so that an attempt which is refused costs nothing else.
    let watched = match try_watch_list(upstream, &key, form).await {
        Err(error) if error.code() == Some(403) => return Err(error.into()),
        watched => watched,
    };
    let discovered = upstream.discover(resource).await?;
    if !discovered.is_watchable {
        return Err(FillError::Uncacheable("it cannot be listed and watched"));
    }
    let (first, has_watch_list) = watched?;
    let mut definition = None;
    if !resource.is_built_in() {
        check_api_service(upstream, resource).await?;
        definition = read_definition(upstream, resource).await?;
    }
    let mut fields = match &definition {
        _ if form == Form::Metadata => Vec::new(),
        Some(definition) => definition.fields.clone(),
        None => SelectableField::built_in(resource.name()),
    };
    // Which fields there are depends on the apiserver's version and gates, so ask it.
    let plain = form.min(Form::Whole);
    let selects_by = async |field: &str| {
        let reply = empty_list(upstream, &key, plain, &[field]).await?;
        match reply.status {
            StatusCode::BAD_REQUEST => Ok(false),
            _ => reply.success().map(|_| true),
        }
    };
    let mut reply = empty_list(upstream, &key, plain, &names(&fields)).await?;
    if reply.status == StatusCode::BAD_REQUEST {
        for field in std::mem::take(&mut fields) {
            if selects_by(field.name()).await? {
                fields.push(field);
            }
        }
        reply = empty_list(upstream, &key, plain, &[]).await?;
    }
    let reply = reply.success()?;
    let selects_namespace =
        discovered.is_namespaced || (form != Form::Metadata && selects_by(NAMESPACE_FIELD).await?);

    let mut shape = Shape::of(&reply.list()?, &discovered.kind);
    let ingest = Ingest::new(key.encoding, fields.clone(), Some(rules.clone()));
    let bookmark = first.as_ref().filter(|it| it.kind == EventType::Bookmark);
    let (mut bookmark, mut table) = (bookmark.map(|it| it.object.to_vec()), None);
    if form == Form::Table {
        let sent = Timestamp::now();
        let reply = empty_list(upstream, &key, form, &[]).await?.success()?;
        let columns = definition.as_ref().map(|it| &*it.printer_columns);
        let made = Table::of(resource, columns, &reply, sent).ok_or(FillError::Table)?;
        let row = (bookmark.as_deref()).and_then(|it| Table::row_of_event(it).ok());
        let plain = Ingest::new(key.encoding, Vec::new(), None);
        let row = row.and_then(|row| made.object_of_row((&plain, &shape), row).ok());
        bookmark = (row.as_ref()).map(|it| shape.object(it.item().bytes()).trim_ascii().into());
        table = Some(Arc::new(made.with_bookmark(row)));
    }
    if let Some(bookmark) = bookmark {
        shape.learn_bookmark(&bookmark)?;
    }
    Ok(Description {
        key,
        form,
        is_namespaced: discovered.is_namespaced,
        fields,
        selects_namespace,
        has_watch_list,
        fails_watch_list: first.is_some_and(|it| it.kind == EventType::Error),
        definition: definition.map(|it| it.identity),
        rules,
        warnings: reply.headers.get_all(WARNING).iter().cloned().collect(),
        shape: Arc::new(shape),
        table,
        ingest,
        compressor: Compressor::default(),
        segments: Segments::new(room),
        indexing: Arc::default(),
    })
}

/// A list that selects nothing, by a name and by `fields`.
async fn empty_list(
    upstream: &Upstream,
    key: &Collection,
    form: Form,
    fields: &[&str],
) -> Result<Reply> {
    let terms = fields.iter().map(|field| format!("{field}=x"));
    let query = terms.fold(probe_query(), |query, term| query.with_field_term(&term));
    let outgoing = key.request(form, &query.with("resourceVersion", "0"));
    upstream.fetch_own(outgoing).await
}

/// The first event of a WatchList that selects nothing, and whether the apiserver takes one. It also
/// shows, before any list is made, whether the proxy may watch.
async fn try_watch_list(
    upstream: &Upstream,
    key: &Collection,
    form: Form,
) -> Result<(Option<Frame>, bool)> {
    let query = "watch=1&allowWatchBookmarks=1&sendInitialEvents=1&resourceVersion=0\
                 &resourceVersionMatch=NotOlderThan&timeoutSeconds=5";
    let query = Query::new(query).with_field_term(&name_selector(PROBE_NAME));
    let mut events = match Events::of(upstream.open_own(key.request(form, &query)).await?).await {
        Err(error) if matches!(error.code(), Some(400 | 422)) => return Ok((None, false)),
        opened => opened?,
    };
    let first = tokio::time::timeout(Duration::from_millis(100), events.next()).await;
    Ok((first.ok().and_then(|event| event.ok().flatten()), true))
}

/// What a CRD says of one of its versions.
struct Definition {
    /// Its uid and generation.
    identity: (String, String),
    printer_columns: Vec<Value>,
    fields: Vec<SelectableField>,
}

/// `None` if the proxy may not read it.
async fn read_definition(
    upstream: &Upstream,
    resource: &Resource,
) -> Result<Option<Definition>, FillError> {
    let outgoing = UpstreamRequest::get(definitions().path("", resource.name()));
    let reply = upstream.fetch_own(outgoing).await?;
    if reply.status == StatusCode::FORBIDDEN {
        return Ok(None);
    }
    let definition: Value = reply.found()?.ok_or(FillError::AGGREGATED)?.json()?;
    let metadata = &definition["metadata"];
    let uid = metadata["uid"].as_str().unwrap_or("").to_owned();
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let mut versions = list(&definition["spec"]["versions"]).into_iter();
    let version = versions.find(|it| it["name"] == resource.version());
    let version = version.unwrap_or_default();
    Ok(Some(Definition {
        identity: (uid, metadata["generation"].to_string()),
        printer_columns: list(&version["additionalPrinterColumns"]),
        fields: (list(&version["selectableFields"]).iter())
            .filter_map(|field| FieldPath::parse(field["jsonPath"].as_str()?).ok())
            .map(SelectableField::custom)
            .collect(),
    }))
}
