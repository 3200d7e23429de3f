//! The forwarded path: rewrite the query, ask the apiserver as the caller, filter its reply.

mod gather;
mod list;
mod too_large;
mod untouched;
mod watch;

use http::{Response, StatusCode};
use kubeveil_cache::Object;
use kubeveil_cache::selector::parse_labels;
use kubeveil_cache::wire::ListMeta;

pub use gather::VERSION_AND_PAGING;
use gather::gather;
pub use too_large::TooLarge;

use super::Read;
use super::options::{Version, VersionAndPaging};
use crate::body::{self, Body};
use crate::handlers::context::RequestContext;
use crate::handlers::error::{ApiError, Result};
use crate::render::Filter;
use crate::request::{Format, Query, ShardSelector, Verb};
use crate::upstream::UpstreamError;

/// Lets the apiserver word the error. Should it accept what kubeveil could not read, the filters
/// would be passed over, so then the request is refused after all.
pub(super) async fn with_invalid_selector(
    request: &RequestContext,
    body: Body,
) -> Result<Response<Body>> {
    let response = request.forward(body).await?;
    let selector = request.query.text("labelSelector");
    let has_rules = **request.resource_rules() != Default::default();
    if response.status().as_u16() < 400 && (has_rules || selector.contains(".kubeveil.io/")) {
        parse_labels(&selector)?;
    }
    Ok(response)
}

pub(super) async fn serve(read: &Read<'_>, body: Body) -> Result<Response<Body>> {
    let response = answer(read, body).await?;
    // Only now, so that an unauthorized caller learns nothing about namespaces.
    if response.status().is_success() {
        read.check_relist(None).await?;
    }
    Ok(response)
}

async fn answer(read: &Read<'_>, body: Body) -> Result<Response<Body>> {
    let (request, plan) = (read.request, &read.plan);
    let mut query = past_relabels(read, request.query.clone());
    if plan.is_hiding() || plan.has_derived_terms() {
        query = query.with("labelSelector", &plan.stored_selector());
    }
    let shows_initializers =
        plan.rules().has_initializers() && !plan.is_hiding() && !gets_protobuf(request);
    if request.is_upgrade() && plan.derives() {
        return Err(ApiError::Unsupported(
            "derive labels over a WebSocket; watch over HTTP",
        ));
    }
    // Only some versions of the apiserver know these two, and the others ignore them.
    let asks_for_less = ShardSelector::of(&request.info, &request.query).is_some()
        || request.accept.drops_managed_fields();
    if request.is_upgrade() || !(plan.derives() || shows_initializers || asks_for_less) {
        return untouched::serve(read, &query, body).await;
    }
    let filter = Filter::new(request.resource(), plan, request.negotiate(plan)?);
    let refusals = Filter::new(request.resource(), plan, filter.negotiated().clone());
    let filtered = match request.info.verb {
        Verb::Watch => return watch::serve(read, filter, &query).await,
        Verb::Get => get(read, &filter).await,
        _ => list(read, filter, query).await,
    };
    match filtered {
        Err(ApiError::Upstream(UpstreamError::Response(reply))) => Ok(refusals.refusal(*reply)),
        filtered => Ok(read.compress(filtered?)),
    }
}

fn gets_protobuf(request: &RequestContext) -> bool {
    let first = request.accept.certain().next();
    request.info.resource.is_built_in() && first.is_some_and(|it| it.format == Format::Protobuf)
}

async fn get(read: &Read<'_>, filter: &Filter) -> Result<Response<Body>> {
    let request = read.request;
    let reply = request
        .fetch(request.negotiated(filter.negotiated(), &request.query))
        .await?
        .success()?;
    let namespaces = read.namespace(&request.info.namespace);
    Ok(filter.object(&reply, &namespaces.await?)?)
}

/// The query for the newest state, if a list asks for any recent one. The watch that follows it
/// would get 410 from a version before the last change of a namespace or of the rules, or from one
/// so old that who matched then can no longer be listed.
fn past_relabels(read: &Read<'_>, query: Query) -> Query {
    let plan = &read.plan;
    let needs_recent = plan.has_derived_terms()
        || plan.overlay().reads_namespaces()
        || read.check_rules_since(0).is_err();
    if !needs_recent || read.request.info.verb != Verb::List {
        return query;
    }
    match read.version() {
        // At version 0 the apiserver ignores the limit.
        Some(Version::AtLeast(0)) => {
            query.without(&["resourceVersion", "resourceVersionMatch", "limit"])
        }
        Some(Version::AtLeast(_)) => query.without(&["resourceVersion", "resourceVersionMatch"]),
        _ => query,
    }
}

async fn list(read: &Read<'_>, filter: Filter, query: Query) -> Result<Response<Body>> {
    let request = read.request;
    let in_json = filter
        .negotiated()
        .in_json()
        .filter(|_| gets_protobuf(request));
    let attempt = async |filter: Filter| {
        let negotiated = filter.negotiated().clone();
        let listed = async {
            let response = request
                .open(request.negotiated(&negotiated, &query))
                .await?;
            match (response.status(), read.chosen_namespaces()) {
                (StatusCode::FORBIDDEN, Some(chosen)) => list_each(read, &filter, chosen).await,
                _ => list::filter(read, filter, response).await,
            }
        };
        read.handler
            .too_large
            .unless_known(request, &negotiated, listed)
            .await
    };
    match (attempt(filter).await, in_json) {
        // It might never fit, and JSON needs no room.
        (Err(ApiError::Upstream(UpstreamError::NoRoom(_))), Some(in_json)) => {
            attempt(Filter::new(read.request.resource(), &read.plan, in_json)).await
        }
        (listed, _) => listed,
    }
}

/// For a caller who may list some namespaces but not the cluster. All that is left comes in one
/// page, as the API allows.
async fn list_each(read: &Read<'_>, filter: &Filter, chosen: &[String]) -> Result<Response<Body>> {
    let (request, plan) = (read.request, &read.plan);
    let (version, after) = match &read.paging {
        Some(VersionAndPaging {
            version: Version::Exactly(version),
            after,
            ..
        }) => (Some(*version), after.as_deref()),
        None if !request.query.text("continue").is_empty() => {
            return Err(ApiError::Unsupported("read this continue token"));
        }
        _ => (None, None),
    };
    let mut names = chosen.to_vec();
    names.sort_by_cached_key(|name| format!("{name}/"));

    let replies = gather(request, plan, filter.negotiated(), names, version).await?;
    let first = replies.first().map(|it| it.list()).transpose()?;
    let version = first.map_or(0, |it| it.meta.version);
    let namespaces = read.namespaces(Some(version)).await?;
    read.on_listed(&namespaces)(version);
    let meta = ListMeta {
        version,
        ..ListMeta::default()
    };
    // The items are copied twice on their way into the reply.
    let mut copies = request.charge();
    copies
        .grow(replies.iter().map(|it| 2 * it.body.len()).sum())
        .await?;
    let is_left = |object: &Object| after.is_none_or(|after| **object.key() > *after);
    let response = filter.list(&replies, &namespaces, Some(meta), is_left)?;
    Ok(response.map(|it| body::holding(it, copies)))
}
