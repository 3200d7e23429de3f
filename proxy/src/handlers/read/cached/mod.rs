//! A read that a store answers. [`serve`] shows its steps in order.

mod authorize;
mod choose;
mod list;
mod parse;
mod state;
mod store;
mod watch;
mod watch_stream;

use std::sync::Arc;

use http::Response;
use http::header::WARNING;
use kubeveil_cache::Page;

use kubeveil_filters::Status;

use super::{Miss, Read};
use crate::body::{self, Body};
use crate::cacher::{CachedResource, Cells};
use crate::memory::{Charge, NoRoom};
use crate::render::{Encoder, Renderer, RowObject};
use crate::request::Verb;
use crate::telemetry::cache_status::{Bypass, Source};
use choose::Freshness;
pub(super) use parse::{Parsed, parse};
use state::State;
pub(super) use store::FILL_TIMEOUT;

/// How the objects of a store become the reply.
#[derive(Clone, Copy)]
struct Output {
    /// Whether whole objects are cut down to their metadata.
    cuts_to_metadata: bool,
    drops_managed_fields: bool,
    /// What the rows carry, if it is a Table.
    row_object: RowObject,
}

/// An authorized read, and the store that will answer it.
struct CachedRead<'a> {
    read: &'a Read<'a>,
    parsed: Parsed<'a>,
    cached: Arc<CachedResource>,
    /// It has waited for the store to be filled.
    has_waited: bool,
    /// The caller may read the namespaces that the selector lists, but not the whole cluster.
    is_per_namespace: bool,
    /// It goes on where a forwarded watch left off, which has sent an event.
    has_sent: bool,
}

/// The server has authenticated the caller. Any step may find that the read must be forwarded.
pub(super) async fn serve(read: &Read<'_>, source: &mut Source) -> Result<Response<Body>, Miss> {
    let mut parsed = parse(read)?;
    let mut choice = choose::choose(read, &mut parsed).await?;
    // Before any store is opened, so that an unauthorized caller cannot make the proxy fill one.
    let is_per_namespace = authorize::authorize(read, &parsed, &mut choice).await?;
    let cached_read = CachedRead {
        read,
        has_waited: choice.store.is_none(),
        cached: store::store(read, &parsed, choice.store).await?,
        parsed,
        is_per_namespace,
        has_sent: false,
    };
    // What cannot be recorded here goes to the apiserver, and so to its audit log.
    let record = match &read.handler.audit {
        Some(audit) => Some((Box::pin(audit.begin(read.request)).await).ok_or(Bypass::Audit)?),
        None => None,
    };
    *source = Source::Hit;
    let mut answer = cached_read.answer(choice.freshness, source).await;
    match (record, &mut answer) {
        (Some(record), Ok(response)) => record.served(response),
        (Some(record), Err(Miss::Refuse(error))) => record.refused(error),
        _ => {}
    }
    answer
}

/// The rest of a watch that the apiserver has authorized and begun.
pub(super) async fn take_over(
    read: &Read<'_>,
    cached: Arc<CachedResource>,
    has_sent: bool,
) -> Result<Response<Body>, Miss> {
    let mut parsed = parse(read)?;
    parsed.check_fit(read, &cached)?;
    let timeout = &mut parsed.options.timeout;
    *timeout = timeout.map(|it| it.saturating_sub(read.arrived.elapsed()));
    let cached_read = CachedRead {
        read,
        has_waited: false,
        cached: store::store(read, &parsed, Some(cached)).await?,
        parsed,
        is_per_namespace: false,
        has_sent,
    };
    (cached_read.answer(Freshness::Undecided, &mut Source::Hit)).await
}

impl CachedRead<'_> {
    async fn answer(
        &self,
        freshness: Freshness,
        source: &mut Source,
    ) -> Result<Response<Body>, Miss> {
        match self.prove_fresh(freshness, source).await {
            Ok(state) => {
                let page = self.select(&state).await;
                let charge = self.charge_for(&state, &page).await?;
                let response = self.render(state, page)?;
                Ok(match charge {
                    Some(charge) => response.map(|it| body::holding(it, charge)),
                    None => response,
                })
            }
            Err(miss) => self.refuse_watch(miss),
        }
    }

    /// Reserves room for sending a page that takes more than a few chunks, and says what its
    /// objects keep alive while the client reads.
    async fn charge_for(&self, state: &State, page: &Page) -> Result<Option<Charge>, NoRoom> {
        let (request, count) = (self.read.request, page.objects.len());
        let mean = state.snapshot.bytes() / state.snapshot.len().max(1);
        if count * mean <= 4 * body::CHUNK {
            return Ok(None);
        }
        let mut charge = request.charge();
        charge
            .grow(page.objects.capacity() * size_of::<usize>())
            .await?;
        request.keeps_objects(self.cached.store.replaced_since_now(count * mean));
        // A watch gives the page up once it has sent it.
        Ok((request.info.verb != Verb::Watch).then_some(charge))
    }

    fn render(&self, state: State, page: Page) -> Result<Response<Body>, Miss> {
        let is_reproducible = |object: &Arc<_>| Cells::of(object).are_reproducible();
        if self.cached.table.is_some() && !page.objects.iter().all(is_reproducible) {
            return Err(Bypass::Table.into());
        }
        let mut response = match self.read.request.info.verb {
            Verb::Get => self.read.compress(self.get(&state, &page)?),
            Verb::Watch => (self.watch(state, page)).or_else(|miss| self.refuse_watch(miss))?,
            _ => self.list(state, page)?,
        };
        for warning in &self.cached.warnings {
            response.headers_mut().append(WARNING, warning.clone());
        }
        Ok(response)
    }

    fn get(&self, state: &State, page: &Page) -> Result<Response<Body>, Miss> {
        let request = self.read.request;
        let object = page.objects.first();
        let object =
            object.ok_or_else(|| Status::not_found(request.resource(), &request.info.name))?;
        let body = body::full(self.encoder().object(object, &state.namespaces)?);
        Ok(body::ok(self.cached.key.encoding.media_type(), body))
    }

    fn encoder(&self) -> Encoder {
        let Output {
            cuts_to_metadata,
            drops_managed_fields,
            row_object,
        } = self.parsed.output;
        let renderer = Renderer::new(&self.read.plan, cuts_to_metadata, drops_managed_fields);
        let shape = &self.cached.shape;
        match &self.cached.table {
            Some(table) => Encoder::rows(renderer, shape, table, row_object != RowObject::None),
            None => Encoder::objects(renderer, shape),
        }
    }
}
