//! Starting a watch on a store.

use std::sync::Arc;
use std::time::Duration;

use http::Response;
use kubeveil_cache::Page;
use kubeveil_filters::initializers::UNINITIALIZED;
use tokio::time::{Instant, sleep_until};

use super::watch_stream::{Origin, WatchStream};
use super::{CachedRead, ReplyState};
use crate::body::{self, Body};
use crate::handlers::read::Miss;
use crate::handlers::read::options::Version;
use crate::render::failed_watch;
use crate::request::Verb;
use crate::telemetry::cache_status::Bypass;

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

    pub(super) fn watch(&self, state: ReplyState, page: Page) -> Result<Response<Body>, Miss> {
        let (version, store) = (state.snapshot.version(), &self.served.store);
        let (request, options) = (self.read.request, &self.parsed.options);
        if !store.has_room_for(&self.parsed.selector) {
            return Err(Bypass::Selector.into());
        }
        let hiding =
            (options.wants_bookmarks && self.read.plan.is_hiding()).then_some(UNINITIALIZED);
        let watcher = store.watch_hiding(self.parsed.selector.clone(), version, hiding);
        let watcher = watcher.or(Err(Bypass::History))?;
        if version <= store.position() || version == self.served.state.version() {
            watcher.mark_in_step();
        }
        let initial = page.objects;
        let mut charge = request.charge();
        charge.add(initial.capacity() * size_of::<usize>());
        let (charge, backlog) = (Arc::new(charge), watcher.backlog());
        let is_sending = Arc::downgrade(&charge);
        let replaced = store.replaced_since_now(initial.len() * state.mean_size());
        request.keeps_objects(move || match is_sending.strong_count() {
            0 => backlog(),
            _ => backlog() + replaced(),
        });
        let origin = || Origin {
            key: self.served.entry.key.clone(),
            store: store.clone(),
            selector: self.parsed.selector.clone(),
        };
        let mut encoder = self.encoder();
        if self.has_sent {
            encoder.omit_columns();
        }
        // An apiserver that has WatchList closes the initial state of a plain watch too.
        let closes = options.wants_bookmarks && self.served.description.has_watch_list;
        let by_default = || Duration::from_secs(fastrand::u64(1800..3600));
        let length = options.timeout.unwrap_or_else(by_default);
        let deadline = Instant::now() + length.min(Duration::from_secs(u32::MAX.into()));
        let draining = self.read.handler.services.shutdown.draining.clone();
        let stream = WatchStream {
            handler: self.read.handler.clone(),
            resource: request.resource().into(),
            watcher,
            namespace_watch: state.namespace_watch.map(|it| (it, origin().into())),
            encoder,
            shard: options.shard.clone(),
            initial_charge: (!initial.is_empty()).then_some(charge),
            initial: initial.into_iter(),
            closes_initial: closes && !matches!(self.parsed.paging.version, Version::Exactly(_)),
            wants_bookmarks: options.wants_bookmarks,
            sent: version,
            deadline,
            timer: Box::pin(sleep_until(deadline)),
            draining: Some(Box::pin(draining.cancelled_owned())),
        };
        let media_type = self.parsed.key.encoding.stream_media_type();
        Ok(body::ok(media_type, stream.into_body()))
    }
}
