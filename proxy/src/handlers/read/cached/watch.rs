//! Starting a watch on a store.

use std::sync::Arc;

use http::Response;
use kubeveil_cache::Page;

use kubeveil_filters::Status;
use kubeveil_filters::initializers::UNINITIALIZED;

use super::watch_stream::{Origin, Start, WatchStream};
use super::{CachedRead, Parsed, ReplyState};
use crate::body::{self, Body};
use crate::handlers::read::Miss;
use crate::request::Verb;
use crate::telemetry::cache_status::Bypass;

use crate::handlers::read::options::Version;
use crate::render::failed_watch;

/// For a watch of several namespaces from before the history. The apiserver may remember more, but
/// has no one watch for them.
pub(super) fn expired(parsed: &Parsed<'_>) -> Response<Body> {
    let status = Status::expired("too old resource version");
    failed_watch(parsed.key.encoding, &status)
}

impl CachedRead<'_> {
    /// The apiserver tells a watch that its version is too old by an event, not by an HTTP status.
    pub(super) fn refuse_watch(&self, miss: Miss) -> Result<Response<Body>, Miss> {
        match miss {
            Miss::Refuse(error)
                if self.read.request.info.verb == Verb::Watch && error.status().code == 410 =>
            {
                Ok(failed_watch(self.parsed.key.encoding, &error.status()))
            }
            miss => Err(miss),
        }
    }

    /// The apiserver may remember more, but has no one watch for several namespaces.
    pub(super) fn too_old(&self, version: u64, oldest: u64) -> Miss {
        match self.is_per_namespace {
            true => {
                Status::expired(format!("too old resource version: {version} ({oldest})")).into()
            }
            false => Bypass::History.into(),
        }
    }

    pub(super) fn watch(&self, state: ReplyState, page: Page) -> Result<Response<Body>, Miss> {
        let version = state.snapshot.version();
        let store = &self.served.store;
        if !store.has_room_for(&self.parsed.selector) {
            return Err(Bypass::Selector.into());
        }
        let hiding = (self.parsed.options.wants_bookmarks && self.read.plan.is_hiding())
            .then_some(UNINITIALIZED);
        let watcher = store.watch_hiding(self.parsed.selector.clone(), version, hiding);
        let watcher = watcher.map_err(|it| self.too_old(version, it.oldest))?;
        if version <= store.position() || version == self.served.state.version() {
            watcher.mark_in_step();
        }
        let (initial, mean) = (
            page.objects.len(),
            state.snapshot.bytes() / state.snapshot.len().max(1),
        );
        let mut charge = self.read.request.charge();
        charge.add(page.objects.capacity() * size_of::<usize>());
        let (charge, backlog) = (Arc::new(charge), watcher.backlog());
        let (is_sending, replaced) = (
            Arc::downgrade(&charge),
            store.replaced_since_now(initial * mean),
        );
        let of_initial = move || {
            if is_sending.strong_count() > 0 {
                replaced()
            } else {
                0
            }
        };
        self.read
            .request
            .keeps_objects(move || backlog() + of_initial());
        let origin = state.namespace_watch.is_some().then(|| Origin {
            key: self.served.entry.key.clone(),
            store: store.clone(),
            selector: self.parsed.selector.clone(),
        });
        let mut encoder = self.encoder();
        if self.has_sent {
            encoder.omit_columns();
        }

        // An apiserver that has WatchList closes the initial state of a plain watch too.
        let closes = self.parsed.options.wants_bookmarks && self.served.description.has_watch_list;
        let start = Start {
            resource: self.read.request.resource().into(),
            version,
            closes_initial: closes && !matches!(self.parsed.paging.version, Version::Exactly(_)),
            initial_charge: (initial > 0).then_some(charge),
            initial: page.objects,
            origin: origin.map(Box::new),
        };
        let (handler, encoding) = (self.read.handler, self.parsed.key.encoding);
        let stream = WatchStream::new(
            handler,
            &self.parsed.options,
            start,
            watcher,
            state.namespace_watch,
            encoder,
        );
        Ok(body::ok(encoding.stream_media_type(), stream.into_body()))
    }
}
