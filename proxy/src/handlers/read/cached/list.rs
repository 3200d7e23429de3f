//! Selecting the objects of a reply from a snapshot, and paging them as a list.

use std::sync::Arc;

use http::Response;
use kubeveil_cache::selector::{NAME_FIELD, NAMESPACE_FIELD, Selector};
use kubeveil_cache::wire::ListMeta;
use kubeveil_cache::{ContinueToken, Page};

use super::{CachedRead, ReplyState};
use crate::body::{self, Body};
use crate::gzip::mark_gzipped;
use crate::handlers::read::Miss;
use crate::render::{ListReply, SegmentedList};
use crate::request::Verb;
use crate::telemetry::cache_status::Bypass;

impl CachedRead<'_> {
    pub(super) fn list(&self, state: ReplyState, page: Page) -> Result<Response<Body>, Miss> {
        let meta = self.list_meta(&state, &page);
        // The apiserver narrows the first page of such a list to that namespace, and its token with
        // it, but not the later pages. Only it can give the same pages.
        let named = self.parsed.selector.required_field(NAMESPACE_FIELD);
        let is_narrowed = self.read.request.info.namespace.is_empty() && named.is_some();
        if is_narrowed && (self.parsed.paging.after.is_some() || !meta.next.is_empty()) {
            return Err(Bypass::Parameter.into());
        }
        let list = ListReply {
            encoder: self.encoder(),
            namespaces: state.namespaces,
            objects: page.objects,
            meta,
            shard: self.parsed.options.shard.as_ref().map(ToString::to_string),
        };
        let media_type = self.parsed.key.encoding.media_type();
        if !(self.read.accepts_gzip() && list.is_large()?) {
            return Ok(self.read.compress(body::ok(media_type, list.into_body()?)));
        }
        let body = SegmentedList::body(list, self.served.description.clone())?;
        Ok(mark_gzipped(body::ok(media_type, body)))
    }

    pub(super) async fn select(&self, state: &ReplyState) -> Page {
        let (plan, info) = (&self.read.plan, &self.read.request.info);
        let (snapshot, mut page) = (&state.snapshot, Page::default());
        if info.verb == Verb::Get {
            page.objects = Vec::from_iter(snapshot.get(&info.namespace, &info.name).cloned());
            return page;
        }
        let (paging, shard) = (self.parsed.paging, &self.parsed.options.shard);
        let by_namespace = plan.selects_namespaces().then(|| self.admitted(state));
        let selector = by_namespace.as_ref().unwrap_or(&self.parsed.selector);
        let visit = |object: &Arc<_>| {
            shard.as_ref().is_some_and(|it| !it.contains(object))
                || page.offer(object, paging.limit)
        };
        self.scan((snapshot, selector), paging.after.as_deref(), visit)
            .await;
        page
    }

    /// The selector with the namespaces that meet the terms on their labels.
    fn admitted(&self, state: &ReplyState) -> Selector {
        let mut selector = self.parsed.selector.clone();
        let all = || state.snapshot.namespaces().chain([""]).map(str::to_owned);
        let names = selector.namespaces.get_or_insert_with(|| all().collect());
        names.retain(|name| self.read.plan.admits(state.namespaces.named(name)));
        names.sort_unstable();
        selector
    }

    fn list_meta(&self, state: &ReplyState, page: &Page) -> ListMeta {
        let snapshot = &state.snapshot;
        let (selector, namespace) = (&self.parsed.selector, &self.read.request.info.namespace);
        let mut meta = ListMeta {
            version: snapshot.version(),
            ..ListMeta::default()
        };
        let is_full = Some(page.objects.len()) == self.parsed.paging.limit;
        let Some(last) = page.objects.last().filter(|_| is_full).map(|it| it.key()) else {
            return meta;
        };
        let is_derived = self.read.plan.has_derived_terms() || self.parsed.options.shard.is_some();
        // The apiserver offers another page while any object follows, matching or not.
        let any_follows = || {
            let scope = Selector {
                namespaces: selector.namespaces.clone(),
                ..Selector::default()
            };
            snapshot.select(&scope, Some(last), Some(0)).more
        };
        let is_named = selector.required_field(NAME_FIELD).is_some();
        if page.more || (!is_derived && !is_named && any_follows()) {
            self.served.store.hold(snapshot);
            let (version, after) = (meta.version, last.to_string());
            meta.next = ContinueToken { version, after }.encode(namespace);
            if !is_derived && selector.labels.is_empty() && selector.fields.is_empty() {
                meta.remaining = Some(snapshot.count_after(namespace, last) as u64);
            }
        }
        meta
    }
}
