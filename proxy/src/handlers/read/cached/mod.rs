//! A read that a store answers. [`serve`] shows its steps in order.

mod index;
mod list;
mod parse;
mod state;
mod watch;
mod watch_stream;

use std::sync::Arc;

use http::Response;
use http::header::WARNING;
use kubeveil_cache::Page;
use kubeveil_filters::Status;

use super::options::Version;
use super::{Miss, Read};
use crate::body::{self, Body};
use crate::handlers::{ApiError, stale};
use crate::memory::{Charge, NoRoom};
use crate::render::{Encoder, Renderer, failed_watch};
use crate::request::Verb;
use crate::resource::{Lookup, MAX_WAIT, Served};
use crate::table::Cells;
use crate::telemetry::cache_status::{Bypass, Source};
use crate::upstream::{Form, UpstreamError};
pub(super) use parse::{Parsed, parse};
use state::ReplyState;

/// An authorized read, and the store that answers it.
struct CachedRead<'a> {
    read: &'a Read<'a>,
    parsed: &'a Parsed<'a>,
    served: Served,
    /// It goes on where a forwarded watch left off, which has sent an event.
    has_sent: bool,
}

/// The server has authenticated the caller. Any step may find that the read must be forwarded.
pub(super) async fn serve(
    read: &Read<'_>,
    (parsed, lookup): &mut (Parsed<'_>, Lookup<'_>),
    source: &mut Source,
) -> Result<Response<Body>, Miss> {
    let is_watch = read.request.info.verb == Verb::Watch;
    match plan(read, parsed, lookup) {
        // Whether that can be forwarded depends on its caller's rights.
        Err(Bypass::History) if is_watch && read.chosen_namespaces().is_some() => {}
        planned => planned?,
    }
    // Before any store is opened, so that an unauthorized caller cannot make the proxy fill one.
    let is_per_namespace = authorize(read, parsed).await?;
    let time_limit = (parsed.options.timeout).map_or(MAX_WAIT, |it| MAX_WAIT.min(it.mul_f64(0.75)));
    // The apiserver may remember more, but has no one watch for several namespaces.
    let expire = |miss| match miss {
        Miss::Forward(Bypass::History) if is_watch && is_per_namespace => {
            let status = Status::expired("too old resource version");
            Ok(failed_watch(parsed.key.encoding, &status))
        }
        miss => Err(miss),
    };
    let served = match lookup.answer(time_limit).await {
        Ok(served) => served,
        Err(reason) => return expire(reason.into()),
    };
    parsed.check_fit(read, &served.description)?;
    let info = &read.request.info;
    if read.is_stale()
        && info.verb == Verb::Get
        && served.state.get(&info.namespace, &info.name).is_none()
    {
        return Err(Bypass::FeedDown.into());
    }
    let mut cached_read = CachedRead {
        read,
        parsed,
        served,
        has_sent: false,
    };
    // What cannot be recorded here goes to the apiserver, and so to its audit log.
    let record = match &read.handler.audit {
        Some(audit) => Some((Box::pin(audit.begin(read.request)).await).ok_or(Bypass::Audit)?),
        None => None,
    };
    *source = match cached_read.served.is_bounded {
        true => Source::Bounded,
        false => Source::Hit,
    };
    let mut answer = cached_read.answer().await.or_else(expire);
    match (record, &mut answer) {
        (Some(record), Ok(response)) => record.served(response),
        (Some(record), Err(Miss::Refuse(error))) => record.refused(error),
        _ => {}
    }
    answer
}

/// Fails with the reason to forward it, before the read has cost the apiserver anything.
fn plan(read: &Read<'_>, parsed: &Parsed<'_>, lookup: &mut Lookup<'_>) -> Result<(), Bypass> {
    let planned = lookup.plan();
    let Some(description) = lookup.description() else {
        return planned;
    };
    parsed.check_fit(read, description)?;
    // Such an apiserver cannot give a watch its initial state, but a store can.
    let is_watch = read.request.info.verb == Verb::Watch;
    if planned == Err(Bypass::Unproven) && is_watch && description.fails_watch_list {
        lookup.insist();
        return lookup.plan();
    }
    planned
}

/// Whether the caller is allowed only namespace by namespace. A denial is left to the apiserver,
/// which words and audits it.
async fn authorize(read: &Read<'_>, parsed: &Parsed<'_>) -> Result<bool, Miss> {
    let name = parsed.authorized_name(read)?;
    match read.is_allowed_in("", name).await {
        Ok(true) => return Ok(false),
        Ok(false) => {}
        Err(error @ ApiError::Upstream(UpstreamError::Unreachable(_))) => return Err(error.into()),
        Err(_) => return Err(Bypass::Unauthorized.into()),
    }
    let chosen = read.chosen_namespaces().ok_or(Bypass::Unauthorized)?;
    Box::pin(read.require_in_each(chosen, name)).await?;
    Ok(true)
}

/// The rest of a watch that the apiserver has authorized and begun.
pub(super) async fn take_over(read: &Read<'_>, has_sent: bool) -> Result<Response<Body>, Miss> {
    let mut parsed = parse(read)?;
    let timeout = &mut parsed.options.timeout;
    *timeout = timeout.map(|it| it.saturating_sub(read.arrived.elapsed()));
    let mut lookup = parsed.lookup(read);
    lookup.insist();
    let served = lookup.answer(MAX_WAIT).await?;
    parsed.check_fit(read, &served.description)?;
    let mut cached_read = CachedRead {
        read,
        parsed: &parsed,
        served,
        has_sent,
    };
    cached_read.answer().await
}

impl CachedRead<'_> {
    async fn answer(&mut self) -> Result<Response<Body>, Miss> {
        if !self.parsed.selector.computed.is_empty() {
            Box::pin(self.index_computed()).await?;
        }
        match self.state().await {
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
    async fn charge_for(&self, state: &ReplyState, page: &Page) -> Result<Option<Charge>, NoRoom> {
        let (request, size) = (self.read.request, page.objects.len() * state.mean_size());
        if size <= 4 * body::CHUNK {
            return Ok(None);
        }
        let mut charge = request.charge();
        (charge.grow(page.objects.capacity() * size_of::<usize>())).await?;
        request.keeps_objects(self.served.store.replaced_since_now(size));
        // A watch gives the page up once it has sent it.
        Ok((request.info.verb != Verb::Watch).then_some(charge))
    }

    fn render(&self, state: ReplyState, page: Page) -> Result<Response<Body>, Miss> {
        let is_reproducible = |object: &Arc<_>| Cells::of(object).are_reproducible();
        if self.parsed.form == Form::Table && !page.objects.iter().all(is_reproducible) {
            return Err(Bypass::Table.into());
        }
        let mut response = match self.read.request.info.verb {
            Verb::Get => self.read.compress(self.get(&state, &page)?),
            Verb::Watch => (self.watch(state, page)).or_else(|miss| self.refuse_watch(miss))?,
            _ => self.list(state, page)?,
        };
        for warning in &self.served.description.warnings {
            response.headers_mut().append(WARNING, warning.clone());
        }
        if self.read.is_stale() {
            stale::warn(&mut response, self.served.proven_at);
        }
        Ok(response)
    }

    fn get(&self, state: &ReplyState, page: &Page) -> Result<Response<Body>, Miss> {
        let request = self.read.request;
        let object = page.objects.first();
        let object =
            object.ok_or_else(|| Status::not_found(request.resource(), &request.info.name))?;
        let body = body::full(self.encoder().object(object, &state.namespaces)?);
        Ok(body::ok(self.parsed.key.encoding.media_type(), body))
    }

    fn encoder(&self) -> Encoder {
        let (request, description) = (self.read.request, &self.served.description);
        let (form, row_object) = (self.parsed.form, self.parsed.row_object);
        // Objects that come from the store later than its view did may have a wider form by then.
        let may_be_wider = self.served.widest > Form::Metadata
            || request.info.verb == Verb::Watch
            || matches!(self.parsed.paging.version, Version::Exactly(_));
        let renderer = Renderer::new(
            request.resource(),
            &self.read.plan,
            self.parsed.shows_metadata && may_be_wider,
            self.parsed.drops_managed_fields,
        );
        let table = description.table.as_ref().filter(|_| form == Form::Table);
        Encoder::new(renderer, &description.shape, table, row_object)
    }
}
