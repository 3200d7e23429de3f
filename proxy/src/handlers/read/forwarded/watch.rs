//! A forwarded watch whose events get derived labels, and are selected by them.

use std::collections::HashMap;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use futures::FutureExt;
use http::header::CONTENT_LENGTH;
use http::{HeaderMap, Response, StatusCode};
use kubeveil_cache::Object;
use kubeveil_cache::wire::{Encoding, EventType, Frame, List, json};
use kubeveil_filters::Status;

use super::VERSION_AND_PAGING;
use crate::body::{self, Body};
use crate::handlers::error::{ApiError, Result};
use crate::handlers::read::options::Version;
use crate::handlers::read::{Read, rules_changed};
use crate::memory::{self, Charge};
use crate::namespaces::{NamespaceWatch, Namespaces, NamespacesError, Seen};
use crate::render::{Filter, Single, error_event, failed_watch};
use crate::request::{Query, name_selector};
use crate::upstream::high_water::Shown;
use crate::upstream::{Collection, Events, Form, Items, UpstreamError, encoding_of, version_of};

/// An object that leaves the selector is sent as it last matched, while all such forms take less
/// than this and memory is not short. Beyond it, it is sent as it is now.
const MAX_REMEMBERED_BYTES: usize = 8 << 20;
const PER_KEY: usize = 96;

/// Returns when a forwarded watch must end: with a 410 to send, or else cleanly.
pub(super) fn interrupted(read: &Read<'_>) -> impl Future<Output = Option<Status>> + Send + use<> {
    let (handler, rules) = (read.handler.clone(), read.plan.rules().clone());
    let resource = read.request.resource().to_owned();
    async move {
        let drained = async {
            handler.services.shutdown.draining.cancelled().await;
            tokio::time::sleep(handler.services.shutdown.drain_delay()).await;
        };
        tokio::select! {
            new = handler.services.rules.when(|new| *new.of(&resource) != rules) => {
                (!new.of(&resource).derives_as(&rules)).then(rules_changed)
            }
            () = drained => handler.services.rules.superseded.contains(&resource).then(rules_changed),
        }
    }
}

/// What to call with each event before its client gets it, so that no bounded read is older.
pub(super) fn on_shown(read: &Read<'_>) -> impl Fn(Encoding, &Frame) + Send + Sync + use<> {
    let (upstream, info) = (read.request.upstream.clone(), read.request.info.clone());
    move |encoding, frame| {
        let (marks, resource) = (&upstream.marks, info.resource.name());
        if !matches!(frame.kind, EventType::Bookmark | EventType::Error)
            && marks.is_tracked(resource)
        {
            let shown = version_of(encoding, &frame.object).map_or(Shown::Unknown, Shown::Version);
            marks.record(resource, &info.namespace, shown);
        }
    }
}

/// The version after which the watch resumes, unless it begins with the state.
fn resumes_from(read: &Read<'_>) -> Option<u64> {
    match read.version()? {
        Version::Exactly(version) => Some(version),
        _ => None,
    }
}

/// The 410 for a watch that resumes from before a change of the rules.
pub(super) fn refuse_resume(read: &Read<'_>, reply: &HeaderMap) -> Option<Response<Body>> {
    let error = read.check_rules_since(resumes_from(read)?).err()?;
    Some(failed_watch(encoding_of(reply).ok()?, &error.status()))
}

pub(super) async fn serve(
    read: &Read<'_>,
    filter: Filter,
    query: &Query,
) -> Result<Response<Body>> {
    let request = read.request;
    if read.plan.has_derived_terms()
        && query.flag("sendInitialEvents") == Some(false)
        && resumes_from(read).is_none()
    {
        return Err(ApiError::Unsupported(
            "watch a derived selector from no known state",
        ));
    }
    let response = request
        .open(request.negotiated(filter.negotiated(), query))
        .await?;
    if let (StatusCode::FORBIDDEN, Some(chosen)) = (response.status(), read.chosen_namespaces()) {
        read.require_in_each(chosen, "").await?;
        // Events of separate watches have no common order, so no version to resume from is safe.
        let why = "one watch over chosen namespaces needs the resource in its cache";
        return Err(ApiError::Unavailable(why.to_owned()));
    }
    let events = Events::of(response).await?;
    let (mut head, encoding) = (events.head.clone(), events.encoding);
    head.headers.remove(CONTENT_LENGTH);
    let mut stream = Stream {
        filter,
        events,
        namespace_watch: None,
        interrupted: Box::pin(interrupted(read)),
        matching: HashMap::new(),
        remembered_bytes: Arc::default(),
        charge: request.charge(),
        columns: None,
        is_new: false,
        reached: 0,
    };
    let remembered = stream.remembered_bytes.clone();
    request.keeps_objects(move || remembered.load(Relaxed));
    match stream.start(read, query).await {
        Err(error) if error.status().code == 410 => {
            return Ok(failed_watch(encoding, &error.status()));
        }
        started => started?,
    }
    let on_shown = on_shown(read);
    let events = async_stream::stream! {
        let error = loop {
            let frame = match stream.next().await {
                Ok(Some(frame)) => frame,
                Ok(None) => return,
                Err(error) => break error,
            };
            on_shown(encoding, &frame);
            let mut out = Vec::new();
            frame.write(&mut out, encoding);
            yield Ok(Bytes::from(out));
        };
        yield match error {
            ApiError::Upstream(cut @ UpstreamError::Unreachable(_)) => Err(cut),
            error => Ok(error_event(encoding, &error.status())),
        };
    };
    Ok(Response::from_parts(head, body::stream(events)))
}

struct Stream {
    filter: Filter,
    events: Events,
    namespace_watch: Option<Box<NamespaceWatch>>,
    interrupted: Pin<Box<dyn Future<Output = Option<Status>> + Send>>,
    /// The objects that the client holds, where derived terms decide that.
    matching: HashMap<Arc<str>, Option<Arc<Object>>>,
    /// Shared with the budget, which ranks replies by it.
    remembered_bytes: Arc<AtomicUsize>,
    /// For the keys in `matching`.
    charge: Charge,
    /// A Table's columns come once, so they wait here while its first events are dropped.
    columns: Option<Vec<u8>>,
    /// Whether the watch had to wait for the event at hand.
    is_new: bool,
    /// The version of that event.
    reached: u64,
}

async fn next_frame(events: &mut Events) -> (Result<Option<Frame>, UpstreamError>, bool) {
    match events.next().now_or_never() {
        Some(frame) => (frame, false),
        None => (events.next().await, true),
    }
}

impl Stream {
    async fn start(&mut self, read: &Read<'_>, query: &Query) -> Result<()> {
        let resumed = resumes_from(read);
        match resumed {
            Some(version) => read.check_rules_since(version)?,
            None => drop(read.namespaces(None).await?),
        }
        self.namespace_watch =
            (read.watch_namespaces(resumed.map_or(Seen::Nothing, Seen::Resumed))).await?;
        self.check_relabels()?;
        let Some(version) = resumed else {
            return Ok(());
        };
        self.reached = version;
        self.note_sent();
        match read.plan.has_derived_terms() {
            true => self.remember_state_at(read, query, version).await,
            false => Ok(()),
        }
    }

    fn note_sent(&mut self) {
        if let Some(namespace_watch) = &mut self.namespace_watch {
            namespace_watch.note_sent(self.reached);
        }
    }

    /// Remembers the objects that the watch selected at `version`.
    async fn remember_state_at(
        &mut self,
        read: &Read<'_>,
        query: &Query,
        version: u64,
    ) -> Result<()> {
        let namespaces = self.namespaces();
        let (request, encoding) = (read.request, self.events.encoding);
        let form = Form::of(self.filter.negotiated().is_metadata_only);
        let mut key = Collection::json(request.info.resource.clone()).encoded(encoding);
        let mut query = query
            .without(VERSION_AND_PAGING)
            .without(&["includeObject"])
            .at_exactly(version);
        if !request.info.name.is_empty() {
            query = query.with_field_term(&name_selector(&request.info.name));
        }
        key.namespace.clone_from(&request.info.namespace);
        let outgoing = key.request(form, &query);
        let mut response = request.open(outgoing.clone()).await?;
        // The apiserver has just allowed the watch, which shows as much as this list does.
        if response.status() == StatusCode::FORBIDDEN {
            response = request.upstream.open_own(outgoing).await?;
        }
        let mut items = Items::of(response).await?;
        while let Some(item) = items.next().await? {
            let object = self.filter.ingest(encoding, &item)?;
            if self.filter.keeps(&object, &namespaces)? {
                self.remember(object.into());
            }
            self.charge.grow(0).await?;
        }
        Ok(())
    }

    fn namespaces(&self) -> Namespaces {
        (self.namespace_watch.as_ref())
            .map_or_else(Namespaces::default, |it| it.namespaces().clone())
    }

    fn remember(&mut self, object: Arc<Object>) {
        let size = object.item_size();
        let fits = self.remembered_bytes.load(Relaxed) + size <= MAX_REMEMBERED_BYTES
            && memory::used() + size <= memory::limit() / 8 * 7;
        self.remembered_bytes
            .fetch_add(if fits { size } else { 0 }, Relaxed);
        self.charge.add(PER_KEY);
        self.matching
            .insert(object.key().clone(), fits.then_some(object));
    }

    async fn next(&mut self) -> Result<Option<Frame>> {
        loop {
            let frame = tokio::select! {
                biased;
                status = &mut self.interrupted => return status.map_or(Ok(None), |it| Err(it.into())),
                relabel = NamespaceWatch::relabel(self.namespace_watch.as_deref_mut()) => {
                    relabel?;
                    return Err(NamespacesError::Relabelled.into());
                }
                (frame, is_new) = next_frame(&mut self.events) => {
                    self.is_new = is_new;
                    frame?
                }
            };
            let Some(frame) = frame else {
                return Ok(None);
            };
            if let Some(frame) = self.translate(&frame).await? {
                self.note_sent();
                return Ok(Some(frame));
            }
        }
    }

    async fn translate(&mut self, frame: &Frame) -> Result<Option<Frame>> {
        let (object, envelope) = match self.filter.open(self.events.encoding, &frame.object)? {
            Single::Status => return Ok(Some(frame.clone())),
            Single::Table(table) => return self.translate_table(frame, &table).await,
            Single::Object(object, envelope) => (Arc::new(object), envelope),
        };
        self.reach(object.version(), Some(&object)).await?;
        if frame.kind == EventType::Bookmark {
            let object = self.filter.bookmark(self.events.encoding, &frame.object)?;
            return Ok(Some(Frame { object, ..*frame }));
        }
        let Some((kind, before)) = self.judge(frame.kind, &object)? else {
            return Ok(None);
        };
        let departed = before.map(|it| as_departed(&it, &object)).transpose()?;
        let shown = departed.as_ref().unwrap_or(&object);
        let object = Bytes::from(self.filter.close(shown, envelope, &self.namespaces())?);
        Ok(Some(Frame { kind, object }))
    }

    async fn translate_table(&mut self, frame: &Frame, table: &List<'_>) -> Result<Option<Frame>> {
        if let Some(columns @ [b'[', ..]) = json::member(&frame.object, "columnDefinitions")? {
            self.columns = Some(columns.to_vec());
        }
        self.reach(table.meta.version, None).await?;
        let (mut kind, mut rows) = (frame.kind, Vec::new());
        for row in &table.items {
            match self.filter.object_of_row(row)?.map(Arc::new) {
                Some(object) if frame.kind != EventType::Bookmark => {
                    self.reach(table.meta.version, Some(&object)).await?;
                    let Some(judged) = self.judge(frame.kind, &object)? else {
                        return Ok(None);
                    };
                    kind = judged.0;
                    rows.push(self.filter.row(row, &object, &self.namespaces())?);
                }
                _ => rows.push(row.to_vec()),
            }
        }
        let mut object = table.rebuild(&table.meta, &rows)?;
        if let Some(columns) = self.columns.take() {
            object = json::with_member(&object, "columnDefinitions", Some(&columns))?;
        }
        let object = object.into();
        Ok(Some(Frame { kind, object }))
    }

    async fn reach(&mut self, version: u64, object: Option<&Object>) -> Result<()> {
        self.reached = version;
        if let Some(watch) = &mut self.namespace_watch {
            (watch.advance(version, object, std::mem::take(&mut self.is_new))).await?;
        }
        self.check_relabels()
    }

    /// With no store to show which objects the client has, any relabel in its scope ends the watch.
    fn check_relabels(&mut self) -> Result<()> {
        Ok((self.namespace_watch.as_mut()).map_or(Ok(()), |it| it.check(None))?)
    }

    /// The event that the client gets, if any. For an object that leaves the selector by a change,
    /// also how it last matched.
    fn judge(
        &mut self,
        kind: EventType,
        object: &Arc<Object>,
    ) -> Result<Option<(EventType, Option<Arc<Object>>)>> {
        if !self.filter.is_in_shard(object) {
            return Ok(None);
        }
        if !self.filter.plan.has_derived_terms() {
            return Ok(Some((kind, None)));
        }
        let before = self.matching.remove(object.key());
        let last_form = before.clone().flatten();
        let size = last_form.as_ref().map_or(0, |it| it.item_size());
        self.remembered_bytes.fetch_sub(size, Relaxed);
        self.charge.shrink(before.as_ref().map_or(0, |_| PER_KEY));
        let matches =
            kind != EventType::Deleted && self.filter.keeps(object, &self.namespaces())?;
        if matches {
            self.remember(object.clone());
        }
        let matched = before.is_some() && kind != EventType::Added;
        let left = last_form.filter(|_| kind == EventType::Modified && !matches);
        Ok(EventType::of_transition(matched, matches).map(|kind| (kind, left)))
    }
}

/// `before` at the version of `now`, and with its type, which an item of a list leaves out.
fn as_departed(before: &Object, now: &Object) -> Result<Object> {
    let departed = before.at_version(now.version())?;
    let (mut bytes, typed) = (departed.item().bytes().to_vec(), now.item());
    if now.encoding() == Encoding::Protobuf {
        return Ok(departed);
    }
    for key in ["apiVersion", "kind"] {
        bytes = json::with_member(&bytes, key, json::member(typed.bytes(), key)?)?;
    }
    // Its labels are derived already.
    Ok(kubeveil_cache::Ingest::new(Encoding::Json, Vec::new(), None).object(&bytes)?)
}
