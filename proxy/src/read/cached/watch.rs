//! Starting a watch on a store.

use std::sync::Arc;

use http::Response;
use kubeveil_cache::wire::{Encoding, List};
use kubeveil_cache::{Object, Snapshot};
use kubeveil_filters::Status;

use super::watch_stream::{Sink, Start, WatchStream};
use super::{Hit, Output};
use crate::body::{self, Body};
use crate::error::ApiError;
use crate::read::forwarded::Rows;
use crate::read::namespaces::NamespaceWatch;
use crate::read::options::Version;
use crate::read::{Bypass, Miss, Source, failed_watch};
use crate::request::Query;
use crate::stores::list_pages;

impl Hit<'_> {
    pub(super) async fn watch(&self, source: &mut Source) -> Result<Response<Body>, Miss> {
        let encoding = match self.output {
            Output::Table => Encoding::Json,
            _ => self.cached.key.encoding,
        };
        match self.open_watch(source).await {
            Ok(stream) => Ok(body::ok(
                encoding.stream_media_type(),
                stream.into_body(encoding),
            )),
            Err(Miss::Refuse(ApiError::Rule(status))) if status.code == 410 => {
                Ok(failed_watch(encoding, &status))
            }
            Err(miss) => Err(miss),
        }
    }

    async fn open_watch(&self, source: &mut Source) -> Result<WatchStream, Miss> {
        let (call, plan, options) = (self.read.call, &self.read.plan, &self.options);
        let scope = self.selector.namespaces.as_deref();
        let (version, initial, guard) = if let Version::Exactly(version) = options.version {
            self.read.check_rules_since(version)?;
            (
                version,
                None,
                NamespaceWatch::start(&call.proxy, plan, scope, version).await?,
            )
        } else {
            let (snapshot, guard) = self.initial_state(source).await?;
            let namespaces = guard.as_ref().map(|it| it.namespaces().clone());
            let page = self.select(&snapshot, &namespaces.unwrap_or_default(), None, None);
            (snapshot.version(), Some(page.objects), guard)
        };
        if !self.cached.store.has_room_for(&self.selector) {
            return Err(Bypass::Selector.into());
        }
        let watcher = match self.cached.store.watch(self.selector.clone(), version) {
            Ok(watcher) => watcher,
            // The apiserver may remember more, but has no one watch for several namespaces.
            Err(too_old) if self.is_per_namespace => {
                let message = format!("too old resource version: {version} ({})", too_old.oldest);
                return Err(Status::expired(message).into());
            }
            Err(_) => return Err(Bypass::History.into()),
        };
        let sink = match self.output {
            Output::Table => Sink::Rows(Box::new(Rows::new(call, plan)?)),
            _ => Sink::Objects(self.shape(), self.renderer()),
        };
        // An apiserver that has WatchList closes the initial state of a plain watch too.
        let closes = options.wants_bookmarks && self.cached.description.has_watch_list;
        let start = Start {
            version,
            closes_initial: closes && initial.is_some(),
            initial: initial.unwrap_or_default(),
        };
        Ok(WatchStream::new(
            &call.proxy,
            options,
            start,
            watcher,
            guard,
            sink,
        ))
    }

    async fn initial_state(
        &self,
        source: &mut Source,
    ) -> Result<(Arc<Snapshot>, Option<Box<NamespaceWatch>>), Miss> {
        let (proxy, plan) = (&self.read.call.proxy, &self.read.plan);
        let scope = self.selector.namespaces.as_deref();
        match self.snapshot().await {
            Ok(snapshot) => {
                match NamespaceWatch::start(proxy, plan, scope, snapshot.version()).await {
                    Ok(guard) => return Ok((snapshot, guard)),
                    Err(error) if error.status().code == 410 => {}
                    Err(error) => return Err(error.into()),
                }
            }
            Err(Bypass::Unproven) if self.options.version == Version::Fresh => {}
            Err(reason) => return Err(reason.into()),
        }
        *source = Source::Forwarded(Bypass::InitialState);
        let snapshot = self.list_upstream().await.map_err(|_| Bypass::Unproven)?;
        let guard = NamespaceWatch::start(proxy, plan, scope, snapshot.version()).await?;
        Ok((Arc::new(snapshot), guard))
    }

    /// What the watch selects, from a consistent list. The store takes over after its version.
    async fn list_upstream(&self) -> Result<Snapshot, ApiError> {
        let (call, cached) = (self.read.call, &self.cached);
        let mut query = Query::default()
            .with("labelSelector", &self.read.plan.stored_selector())
            .with("fieldSelector", &call.query.text("fieldSelector"));
        if !call.target.name.is_empty() {
            query = query.with_field_term(&crate::request::name_selector(&call.target.name));
        }
        let mut snapshot = Snapshot::default();
        let on_page = |_: &_, list: &List<'_>| {
            for item in &list.items {
                let object: Object = cached.ingest.object(item)?;
                if self.selector.matches(&object) {
                    snapshot.insert(Arc::new(object));
                }
            }
            Ok::<_, ApiError>(())
        };
        let (upstream, namespace) = (&call.proxy.upstream, &call.target.namespace);
        let version = list_pages(upstream, &cached.key, namespace, &query, on_page).await?;
        Ok(snapshot.at_version(version))
    }
}
