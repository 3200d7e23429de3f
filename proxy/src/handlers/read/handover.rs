//! Moving a forwarded watch onto a store, as soon as one has all that follows its last event.
//!
//! The apiserver authorizes a watch once, as it starts, so the move needs no review.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::{Stream, StreamExt};
use http::Response;
use http::header::{ACCEPT_ENCODING, CONTENT_ENCODING};
use http_body_util::BodyExt;
use kubeveil_cache::wire::{Encoding, EventType, Frame, Frames};
use kubeveil_filters::{Plan, Status};
use tokio::time::{sleep, sleep_until};

use super::cached::{self, Parsed};
use super::options::Version;
use super::{Read, ReadHandler};
use crate::body::{self, Body, BoxError};
use crate::handlers::RequestContext;
use crate::request::Verb;
use crate::resource::{InFlight, Serving};
use crate::telemetry::cache_status::Bypass;
use crate::upstream::{Collection, Form, encoding_of, version_of};

/// How often a watch with no events looks at the store again.
const RETRY: Duration = Duration::from_secs(1);
/// The reply to a watch begins before the apiserver has sent its initial state or its past, so it
/// counts as in flight for this long.
const IN_FLIGHT: Duration = Duration::from_secs(1);

/// A watch that a store could take over.
pub(super) struct Handover {
    handler: Arc<ReadHandler>,
    /// As the client sent it.
    request: RequestContext,
    /// With bookmarks, which alone move the position of a quiet watch.
    upstream_request: Option<Box<RequestContext>>,
    plan: Plan,
    key: Collection,
    form: Form,
    in_flight: Option<InFlight>,
    arrived: Instant,
    wants_bookmarks: bool,
    /// The client has every change up to here. `None` during its initial state, which has no order.
    position: Option<u64>,
    has_sent: bool,
    /// False once a store has turned it down.
    may_move: bool,
}

impl Handover {
    pub fn of(read: &Read<'_>, parsed: &Parsed<'_>, reason: Bypass) -> Option<Self> {
        use Bypass::{FeedDown, Filling, History, Relabelled, Unauthorized, Unproven};
        let will_pass = matches!(
            reason,
            Filling | Unproven | History | FeedDown | Relabelled | Unauthorized
        );
        if read.request.info.verb != Verb::Watch || !will_pass {
            return None;
        }
        let mut upstream_request = Box::new(read.request.clone());
        upstream_request.head.headers.remove(ACCEPT_ENCODING);
        // The first event of a Table has its columns, and so must not be one that is left out.
        if parsed.form != Form::Table {
            upstream_request.query = read.request.query.with("allowWatchBookmarks", "true");
        }
        Some(Self {
            handler: read.handler.clone(),
            request: read.request.clone(),
            upstream_request: Some(upstream_request),
            plan: read.plan.clone(),
            key: parsed.key.clone(),
            form: parsed.form,
            in_flight: None,
            arrived: read.arrived,
            wants_bookmarks: parsed.options.wants_bookmarks,
            position: match parsed.paging.version {
                Version::Exactly(version) => Some(version),
                _ => None,
            },
            has_sent: false,
            may_move: true,
        })
    }

    pub fn upstream_read(&self) -> Read<'_> {
        let request = self.upstream_request.as_deref().unwrap_or(&self.request);
        Read::new(&self.handler, request, self.plan.clone())
    }

    /// `response` is the answer to [`upstream_read`](Self::upstream_read).
    pub fn wrap(mut self, response: Response<Body>, in_flight: Option<InFlight>) -> Response<Body> {
        let headers = response.headers();
        let encoding = encoding_of(headers).ok();
        let Some(encoding) = encoding.filter(|_| !headers.contains_key(CONTENT_ENCODING)) else {
            return response;
        };
        (self.upstream_request, self.may_move) = (None, encoding == self.key.encoding);
        self.in_flight = in_flight;
        response.map(|body| body::stream(self.events(body, encoding)))
    }

    /// The apiserver's events until a store takes over, and then the store's.
    fn events(
        mut self,
        body: Body,
        encoding: Encoding,
    ) -> impl Stream<Item = Result<Bytes, BoxError>> {
        let (mut chunks, mut frames) = (body.into_data_stream(), Frames::new(encoding));
        async_stream::try_stream! {
            let rest = 'forwarded: loop {
                let chunk = tokio::select! {
                    biased;
                    () = sleep_until((self.arrived + IN_FLIGHT).into()), if self.in_flight.is_some() => {
                        self.in_flight = None;
                        continue;
                    }
                    () = self.until_remembered(self.position.unwrap_or(0)), if self.may_move && self.position.is_some() => {
                        match self.take_over().await {
                            Some(rest) => break rest,
                            None => self.may_move = false,
                        }
                        continue;
                    }
                    chunk = chunks.next() => chunk,
                };
                let Some(chunk) = chunk else { return };
                frames.push(&chunk?);
                let mut out = Vec::new();
                while let Some(frame) = frames.pop()? {
                    if self.failed_to_start(&frame, encoding)
                        && let Some(rest) = self.take_over().await
                    {
                        break 'forwarded rest;
                    }
                    if self.pass(&frame, encoding) {
                        frame.write(&mut out, encoding);
                    }
                }
                if !out.is_empty() {
                    yield out.into();
                }
            };
            // This ends the upstream watch.
            drop((self, chunks, frames));
            for await chunk in rest.into_data_stream() {
                yield chunk?;
            }
        }
    }

    /// On an old etcd the apiserver cannot give the initial state, but a store can.
    fn failed_to_start(&self, frame: &Frame, encoding: Encoding) -> bool {
        let status = || Status::from_body(encoding, &frame.object);
        frame.kind == EventType::Error
            && (self.may_move && !self.has_sent && self.position.is_none())
            && status().is_some_and(|it| it.code >= 500)
    }

    /// Moves the position past `frame`, and returns whether the client gets it.
    fn pass(&mut self, frame: &Frame, encoding: Encoding) -> bool {
        let version = version_of(encoding, &frame.object);
        let is_bookmark = frame.kind == EventType::Bookmark;
        self.may_move &= frame.kind != EventType::Error && version.is_some();
        // A client that allows bookmarks may be owed the one that ends the initial state.
        let is_change = frame.kind != EventType::Added && !self.wants_bookmarks;
        if self.position.is_some() || is_bookmark || is_change {
            self.position = self.position.max(version);
        }
        let is_sent = !is_bookmark || self.wants_bookmarks;
        self.has_sent |= is_sent;
        is_sent
    }

    /// Waits for a live store whose history has all that follows `position`.
    async fn until_remembered(&self, position: u64) {
        let (registry, namespace) = (&self.handler.registry, &self.request.info.namespace);
        let remembers = |it: &Serving| {
            position >= it.history.complete_since[self.form as usize]
                && it.store.remembers(position)
        };
        loop {
            let entry = registry.find(&mut self.key.clone(), namespace);
            if entry.is_some_and(|it| it.view().live(self.form).is_some_and(remembers)) {
                return;
            }
            sleep(RETRY).await;
        }
    }

    async fn take_over(&self) -> Option<Body> {
        let mut read = Read::new(&self.handler, &self.request, self.plan.clone());
        read.arrived = self.arrived;
        if let (Some(paging), Some(position)) = (&mut read.paging, self.position) {
            paging.version = Version::Exactly(position);
        }
        let response = Box::pin(cached::take_over(&read, self.has_sent)).await;
        response.ok().map(Response::into_body)
    }
}
