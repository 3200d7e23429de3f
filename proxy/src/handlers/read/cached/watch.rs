//! Starting a watch on a store.

use http::Response;
use kubeveil_cache::Page;

use kubeveil_filters::Status;
use kubeveil_filters::initializers::UNINITIALIZED;

use super::watch_stream::{Start, WatchStream};
use super::{CachedRead, State};
use crate::base::body::{self, Body};
use crate::base::cache_status::Bypass;
use crate::base::request::Verb;
use crate::handlers::read::Miss;

use crate::handlers::read::options::Version;
use crate::render::failed_watch;

impl CachedRead<'_> {
    /// The apiserver tells a watch that its version is too old by an event, not by an HTTP status.
    pub(super) fn refuse_watch(&self, miss: Miss) -> Result<Response<Body>, Miss> {
        match miss {
            Miss::Refuse(error)
                if self.read.request.info.verb == Verb::Watch && error.status().code == 410 =>
            {
                Ok(failed_watch(self.cached.key.encoding, &error.status()))
            }
            miss => Err(miss),
        }
    }

    pub(super) fn watch(&self, state: State, page: Page) -> Result<Response<Body>, Miss> {
        let (store, version) = (&self.cached.store, state.snapshot.version());
        if !store.has_room_for(&self.selector) {
            return Err(Bypass::Selector.into());
        }
        let hiding =
            (self.options.wants_bookmarks && self.read.plan.is_hiding()).then_some(UNINITIALIZED);
        let watcher = match store.watch_hiding(self.selector.clone(), version, hiding) {
            Ok(watcher) => watcher,
            // The apiserver may remember more, but has no one watch for several namespaces.
            Err(too_old) if self.is_per_namespace => {
                let message = format!("too old resource version: {version} ({})", too_old.oldest);
                return Err(Status::expired(message).into());
            }
            Err(_) => return Err(Bypass::History.into()),
        };

        // An apiserver that has WatchList closes the initial state of a plain watch too.
        let closes = self.options.wants_bookmarks && self.cached.description.has_watch_list;
        let start = Start {
            version,
            closes_initial: closes && !matches!(self.paging.version, Version::Exactly(_)),
            initial: page.objects,
        };
        let (handler, encoding) = (self.read.handler, self.cached.key.encoding);
        let stream = WatchStream::new(
            handler,
            &self.options,
            start,
            watcher,
            state.namespace_watch,
            self.encoder(),
        );
        Ok(body::ok(encoding.stream_media_type(), stream.into_body()))
    }
}
