//! Choosing between a store and the apiserver, before the read has cost the apiserver anything.

use std::sync::Arc;

use super::parse::{Parsed, require};
use crate::cacher::{
    CROWD_WORTH_REVIEWS, CachedResource, FreshRead, Health, Load, Method, Proven, StoreEntry,
};
use crate::handlers::read::Read;
use crate::handlers::read::options::Version;
use crate::request::Verb;
use crate::telemetry::cache_status::{Bypass, Source};

pub(super) struct Choice {
    /// `None` if the read is to wait for it.
    pub store: Option<Arc<CachedResource>>,
    pub freshness: Freshness,
}

/// How the read gets a state that is new enough.
pub(super) enum Freshness {
    /// It needs no proof, or expects one from etcd or from the fill.
    Undecided,
    Known(Proven, Source),
    ByApi(Method),
}

/// Fails with the reason to forward it.
pub(super) async fn choose(read: &Read<'_>, parsed: &mut Parsed<'_>) -> Result<Choice, Bypass> {
    require(!read.request.caller.is_anonymous(), Bypass::Unauthorized)?;
    let entry = (read.cacher()).find(&mut parsed.key, &read.request.info.namespace);
    let is_fresh = parsed.paging.version == Version::Fresh;
    let cached = match entry.as_ref().map(|it| it.serving()) {
        Some(Ok(cached)) if !(is_fresh && matches!(cached.health(), Health::Unverified(_))) => {
            cached
        }
        Some(Err(reason)) if reason != Bypass::Filling => return Err(reason),
        _ => return wait_or_forward(read, parsed, entry.as_deref()),
    };
    parsed.check_fit(read, &cached)?;
    let freshness = freshness(read, parsed, &cached).await?;
    let store = Some(cached);
    Ok(Choice { store, freshness })
}

/// A crowd waits for one fill, and so does a read that would cost the apiserver as much as the fill.
fn wait_or_forward(
    read: &Read<'_>,
    parsed: &Parsed<'_>,
    entry: Option<&StoreEntry>,
) -> Result<Choice, Bypass> {
    let reads = load(read, parsed).reads;
    if !parsed.can_hit_alone(read) {
        require(reads >= CROWD_WORTH_REVIEWS, Bypass::Unproven)?;
    } else if !needs_fill(read, parsed) {
        let is_alone =
            reads == 1 && entry.is_none_or(|it| it.may_pass_on(read.request.caller.identity));
        let is_verifying = entry.is_some_and(|it| it.serving().is_ok());
        require(
            !is_alone,
            if is_verifying {
                Bypass::FeedDown
            } else {
                Bypass::Filling
            },
        )?;
    }
    let (store, freshness) = (None, Freshness::Undecided);
    Ok(Choice { store, freshness })
}

/// Forwarding a derived selector lists everything, and a forwarded watch cannot tell which relabels
/// concern it.
pub(super) fn needs_store(read: &Read<'_>) -> bool {
    let is_watch = read.request.info.verb == Verb::Watch;
    read.plan.has_derived_terms() || (is_watch && read.plan.overlay().reads_namespaces())
}

pub(super) fn needs_fill(read: &Read<'_>, parsed: &Parsed<'_>) -> bool {
    let (info, query) = (&read.request.info, &read.request.query);
    let reads_all = info.name.is_empty()
        && info.namespace == parsed.key.namespace
        && ["labelSelector", "fieldSelector"]
            .iter()
            .all(|it| query.text(it).is_empty())
        && parsed
            .paging
            .limit
            .is_none_or(|it| it >= FreshRead::USUAL_PAGE)
        && !matches!(parsed.paging.version, Version::Exactly(_));
    reads_all || needs_store(read)
}

/// Counts the read as in flight, if it is not yet.
pub(super) fn load(read: &Read<'_>, parsed: &Parsed<'_>) -> Load {
    let count = || (read.cacher()).count_in_flight(&parsed.key, &parsed.selection(read).scope);
    read.in_flight.get_or_init(|| Box::new(count())).load()
}

async fn freshness(
    read: &Read<'_>,
    parsed: &Parsed<'_>,
    cached: &CachedResource,
) -> Result<Freshness, Bypass> {
    match parsed.paging.version {
        Version::Exactly(version) if read.request.info.verb == Verb::Watch => {
            let can_start = cached.store_from(version).is_some()
                || needs_store(read)
                || cached.is_worth_catching_up(load(read, parsed).reads);
            return require(can_start, Bypass::History).map(|()| Freshness::Undecided);
        }
        Version::AtLeast(version) | Version::Exactly(version)
            if cached.known_at(version).is_some() =>
        {
            return Ok(Freshness::Undecided);
        }
        Version::Exactly(version) => {
            if let Some(held) = cached.held(&parsed.selection(read).scope, version) {
                return Ok(Freshness::Known(held, Source::Hit));
            }
            // Only etcd is sure to move the position of a quiet store there.
            let has_etcd = read.cacher().can_prove_by_etcd(cached);
            return require(has_etcd, Bypass::Unproven).map(|()| Freshness::Undecided);
        }
        Version::AtLeast(_) | Version::Fresh => {}
    }
    require(cached.is_live(), Bypass::FeedDown)?;
    let bounded = bounded(read, parsed, cached).await;
    if let Ok(state) = bounded {
        return Ok(Freshness::Known(state, Source::Bounded));
    }
    if read.cacher().can_prove_by_etcd(cached) {
        return Ok(Freshness::Undecided);
    }
    let (request, selectors) = (read.request, read.selectors());
    let attributes = read.attributes(parsed.authorized_name(read)?, &selectors);
    let is_allowed = Box::pin(
        request
            .authorizer
            .has_allowed_read(&request.caller, &attributes),
    )
    .await;
    let may_be_bounded = bounded.is_err_and(|it| it == Unbounded::UntilProven);
    proof(read, parsed, cached, is_allowed, may_be_bounded).map(Freshness::ByApi)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Unbounded {
    Always,
    /// A proof of the whole store would let such reads do without again.
    UntilProven,
}

/// A state by `cache.maxStaleness`.
pub(super) async fn bounded(
    read: &Read<'_>,
    parsed: &Parsed<'_>,
    cached: &CachedResource,
) -> Result<Proven, Unbounded> {
    let (info, max_staleness) = (&read.request.info, parsed.max_staleness(read));
    if max_staleness.is_zero() {
        return Err(Unbounded::Always);
    }
    let state = (cached.bounded(max_staleness).await).ok_or(Unbounded::UntilProven)?;
    // Controllers take NotFound as leave to delete, as the garbage collector does for an owner.
    match info.verb == Verb::Get && state.get(&info.namespace, &info.name).is_none() {
        true => Err(Unbounded::Always),
        false => Ok(Proven::whole(state)),
    }
}

/// The proof from the API, unless forwarding costs less.
pub(super) fn proof(
    read: &Read<'_>,
    parsed: &Parsed<'_>,
    cached: &CachedResource,
    is_allowed: bool,
    may_be_bounded: bool,
) -> Result<Method, Bypass> {
    let (request, verb) = (read.request, read.request.info.verb);
    let method = cached.choose_proof(&FreshRead {
        selection: &parsed.selection(read),
        load: load(read, parsed),
        verb,
        limit: parsed.paging.limit,
        is_verified: is_allowed || !request.caller.is_unverified,
        is_allowed,
        needs_store: needs_store(read)
            || (verb == Verb::Watch && cached.description.fails_watch_list),
        is_filtered: read.plan.overlay().reads_namespaces(),
        may_be_bounded,
    });
    method.ok_or(Bypass::Unproven)
}
