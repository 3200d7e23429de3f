//! A list from a snapshot, streamed in chunks with no lock held.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::Response;
use hyper::body::{Frame, SizeHint};
use kubeveil_cache::selector::{NAME_FIELD, NAMESPACE_FIELD, Selector};
use kubeveil_cache::wire::{ListMeta, Malformed, Shape};
use kubeveil_cache::{ContinueToken, Object, Page, Snapshot};

use super::{Hit, Output};
use crate::body::{self, Body, CHUNK};
use crate::read::namespaces::NamespaceWatch;
use crate::read::options::Version;
use crate::read::render::Scratch;
use crate::read::{Bypass, Miss, Namespaces, Renderer};

impl Hit<'_> {
    pub(super) async fn list(&self) -> Result<Response<Body>, Miss> {
        let snapshot = self.snapshot().await?;
        self.read.check_relist().await?;
        let is_exact = matches!(self.options.version, Version::Exactly(_));
        if !is_exact && self.read.check_rules_since(snapshot.version()).is_err() {
            return Err(Bypass::Relabelled.into());
        }
        let mut namespaces = Namespaces::default();
        if self.read.plan.overlay().reads_namespaces() {
            namespaces = Box::pin(self.namespaces_at(snapshot.version())).await?;
        }
        let (after, limit) = (self.options.after.as_deref(), self.options.limit);
        let page = self.select(&snapshot, &namespaces, after, limit);
        let meta = self.paging(&snapshot, &page);
        // The apiserver narrows the first page of such a list to that namespace, and its token with
        // it, but not the later pages. Only it can give the same pages.
        let is_narrowed = self.read.call.target.namespace.is_empty()
            && self.selector.required_field(NAMESPACE_FIELD).is_some();
        if is_narrowed && (after.is_some() || !meta.next.is_empty()) {
            return Err(Bypass::Parameter.into());
        }
        if self.output == Output::Table {
            return Box::pin(self.table(&snapshot, &namespaces, &page.objects, meta)).await;
        }
        let body = ListBody::new(
            self.shape(),
            self.renderer(),
            namespaces,
            page.objects,
            &meta,
        )?;
        Ok(body::ok(self.cached.key.encoding.media_type(), body))
    }

    /// The namespaces for a list at `version`.
    async fn namespaces_at(&self, version: u64) -> Result<Namespaces, Miss> {
        let (proxy, plan) = (&self.read.call.proxy, &self.read.plan);
        match self.options.version {
            Version::Exactly(_) => {
                return Ok(Namespaces::reaching(proxy, plan, Some(version)).await?);
            }
            Version::Fresh => drop(Namespaces::reaching(proxy, plan, None).await?),
            Version::AtLeast(_) => {}
        }
        // If a watch from this version would be refused, the client would list and watch for ever.
        match NamespaceWatch::start(proxy, plan, self.selector.namespaces.as_deref(), version).await
        {
            Ok(guard) => Ok(guard.map(|it| it.namespaces().clone()).unwrap_or_default()),
            Err(error) if error.status().code == 410 => Err(Bypass::Relabelled.into()),
            Err(error) => Err(error.into()),
        }
    }

    pub(super) fn select(
        &self,
        snapshot: &Snapshot,
        namespaces: &Namespaces,
        after: Option<&str>,
        limit: Option<usize>,
    ) -> Page {
        let plan = &self.read.plan;
        if !plan.selects_namespaces() {
            return snapshot.select(&self.selector, after, limit);
        }
        // Terms on the namespace's labels pick shards.
        let mut selector = self.selector.clone();
        let is_admitted = |name: &&str| plan.admits(namespaces.named(name));
        let mut admitted: Vec<_> = match &self.selector.namespaces {
            Some(scope) => scope
                .iter()
                .map(String::as_str)
                .filter(is_admitted)
                .collect(),
            None => snapshot
                .namespaces()
                .chain([""])
                .filter(is_admitted)
                .collect(),
        };
        admitted.sort_unstable();
        selector.namespaces = Some(admitted.into_iter().map(str::to_owned).collect());
        snapshot.select(&selector, after, limit)
    }

    fn paging(&self, snapshot: &Arc<Snapshot>, page: &Page) -> ListMeta {
        let (selector, namespace) = (&self.selector, &self.read.call.target.namespace);
        let mut meta = ListMeta {
            version: snapshot.version(),
            ..ListMeta::default()
        };
        let is_full = Some(page.objects.len()) == self.options.limit;
        let Some(last) = page.objects.last().filter(|_| is_full).map(|it| it.key()) else {
            return meta;
        };
        let is_derived = self.read.plan.has_derived_terms();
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
            self.cached.store.hold(snapshot);
            let (version, after) = (meta.version, last.to_string());
            meta.next = ContinueToken { version, after }.encode(namespace);
            if !is_derived && selector.labels.is_empty() && selector.fields.is_empty() {
                meta.remaining = Some(snapshot.count_after(namespace, last) as u64);
            }
        }
        meta
    }
}

struct ListBody {
    shape: Arc<Shape>,
    renderer: Renderer,
    namespaces: Namespaces,
    scratch: Scratch,
    objects: std::vec::IntoIter<Arc<Object>>,
    /// Until it is sent.
    head: Option<Vec<u8>>,
    tail: Vec<u8>,
    unsent: usize,
}

impl ListBody {
    #[expect(clippy::new_ret_no_self, reason = "a small list is one buffer")]
    fn new(
        shape: Arc<Shape>,
        renderer: Renderer,
        namespaces: Namespaces,
        objects: Vec<Arc<Object>>,
        meta: &ListMeta,
    ) -> Result<Body, Malformed> {
        // Protobuf states its length first. Items that need splicing are spliced once if they
        // are few, and otherwise twice, so that no reply is ever held whole.
        let mut scratch = Scratch::default();
        let (mut size, mut written) = (0, (!renderer.is_verbatim()).then(Vec::new));
        for (position, object) in objects.iter().enumerate() {
            let item = renderer.item(object, &namespaces, &mut scratch)?;
            size += shape.list_item_size(item.len(), position == 0);
            written.take_if(|_| size > 16 * CHUNK);
            if let Some(written) = &mut written {
                written.reserve(item.len() * (objects.len() - position).min(64));
                shape.write_list_item(written, item, position == 0);
            }
        }
        let (head, tail) = shape.list_ends(meta, size);
        if let Some(items) = written {
            return Ok(body::full([head, items, tail].concat()));
        }
        Ok(body::boxed(Self {
            shape,
            renderer,
            namespaces,
            scratch,
            objects: objects.into_iter(),
            unsent: head.len() + size + tail.len(),
            head: Some(head),
            tail,
        }))
    }

    fn next_chunk(&mut self) -> Result<Bytes, Malformed> {
        let mut chunk = Vec::with_capacity(self.unsent.min(CHUNK + CHUNK / 4));
        let mut is_first = self.head.take().map(|head| chunk.extend(head)).is_some();
        while chunk.len() < CHUNK
            && let Some(object) = self.objects.next()
        {
            let item = self
                .renderer
                .item(&object, &self.namespaces, &mut self.scratch)?;
            (self.shape).write_list_item(&mut chunk, item, std::mem::take(&mut is_first));
        }
        if self.objects.len() == 0 {
            chunk.append(&mut self.tail);
        }
        self.unsent = self.unsent.saturating_sub(chunk.len());
        Ok(chunk.into())
    }
}

impl hyper::body::Body for ListBody {
    type Data = Bytes;
    type Error = Malformed;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Malformed>>> {
        Poll::Ready((!self.is_end_stream()).then(|| self.next_chunk().map(Frame::data)))
    }

    fn is_end_stream(&self) -> bool {
        self.tail.is_empty()
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.unsent as u64)
    }
}
