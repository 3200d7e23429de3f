//! The forwarded path: rewrite the query, ask the apiserver as the caller, filter its reply.

mod filter;
mod gather;
mod negotiate;
mod untouched;
mod watch;

use http::{Response, StatusCode};
use kubeveil_cache::selector::parse_labels;
use kubeveil_cache::wire::ListMeta;
use kubeveil_cache::{ContinueToken, Object};

pub use filter::Filter;
pub use gather::{POSITION, Part, Rows, gather};
pub use negotiate::Negotiated;

use super::options::Version;
use super::{Namespaces, Read, compress};
use crate::body::Body;
use crate::call::RequestContext;
use crate::error::{ApiError, Result};
use crate::forward::forward;
use crate::request::{Format, Query, Verb};

/// Lets the apiserver word the error. Should it accept what kubeveil could not read, the filters
/// would be passed over, so then the request is refused after all.
pub(super) async fn with_invalid_selector(
    call: &RequestContext,
    body: Body,
) -> Result<Response<Body>> {
    let response = forward(&call.proxy, &call.caller, &call.head, body).await?;
    let selector = call.query.text("labelSelector");
    let has_rules = **call.resource_rules() != Default::default();
    if response.status().as_u16() < 400 && (has_rules || selector.contains(".kubeveil.io/")) {
        parse_labels(&selector)?;
    }
    Ok(response)
}

pub(super) async fn serve(read: &Read<'_>, body: Body) -> Result<Response<Body>> {
    let response = answer(read, body).await?;
    // Only now, so that a stranger learns nothing about namespaces.
    if response.status().is_success() {
        read.check_relist().await?;
    }
    Ok(response)
}

async fn answer(read: &Read<'_>, body: Body) -> Result<Response<Body>> {
    let (call, plan) = (read.call, &read.plan);
    let mut query = past_relabels(read, call.query.clone());
    if plan.is_hiding() || plan.has_derived_terms() {
        query = query.with("labelSelector", &plan.stored_selector());
    }
    let is_protobuf = |offer: crate::request::Offer| offer.format == Format::Protobuf;
    let gets_protobuf =
        call.target.resource.is_built_in() && call.accept.certain().next().is_some_and(is_protobuf);
    let shows_initializers = plan.rules().has_initializers() && !plan.is_hiding() && !gets_protobuf;
    if call.is_upgrade() && plan.derives() {
        return Err(ApiError::Unsupported(
            "derive labels over a WebSocket; watch over HTTP",
        ));
    }
    if call.is_upgrade() || !(plan.derives() || shows_initializers) {
        return untouched::serve(read, &query, body).await;
    }
    let filter = Filter::new(plan, Negotiated::new(call, plan)?);
    let filtered = match call.target.verb {
        Verb::Watch => return watch::serve(read, filter, &query).await,
        Verb::Get => get(read, &filter).await,
        _ => list(read, &filter, query).await,
    };
    match filtered {
        Err(ApiError::Response(reply)) => Ok(filter.refusal(*reply)),
        filtered => Ok(compress(call, filtered?)),
    }
}

async fn get(read: &Read<'_>, filter: &Filter) -> Result<Response<Body>> {
    let call = read.call;
    let reply = call
        .fetch(filter.negotiated().ask(call, &call.query))
        .await?
        .success()?;
    let is_fresh = call.query.text("resourceVersion") != "0";
    let namespaces = Namespaces::one(&call.proxy, &read.plan, &call.target.namespace, is_fresh);
    filter.object(&reply, &namespaces.await?)
}

/// The query for the newest state, if a list asks for any recent one. The watch that follows it
/// would get 410 from a version before the last change of a namespace or of the rules, or from one
/// so old that who matched then can no longer be listed.
fn past_relabels(read: &Read<'_>, query: Query) -> Query {
    let plan = &read.plan;
    let needs_recent = plan.has_derived_terms()
        || plan.overlay().reads_namespaces()
        || read.check_rules_since(0).is_err();
    if !needs_recent || read.call.target.verb != Verb::List {
        return query;
    }
    match Version::of_first_page(&query) {
        // At version 0 the apiserver ignores the limit.
        Some(Version::AtLeast(0)) => {
            query.without(&["resourceVersion", "resourceVersionMatch", "limit"])
        }
        Some(Version::AtLeast(_)) => query.without(&["resourceVersion", "resourceVersionMatch"]),
        _ => query,
    }
}

async fn list(read: &Read<'_>, filter: &Filter, query: Query) -> Result<Response<Body>> {
    let (call, plan) = (read.call, &read.plan);
    let reply = call.fetch(filter.negotiated().ask(call, &query)).await?;
    if let (StatusCode::FORBIDDEN, Some(chosen)) = (reply.status, read.chosen_namespaces()) {
        return list_each(read, filter, &query, chosen).await;
    }
    let reply = reply.success()?;
    let mut namespaces = Namespaces::default();
    if plan.overlay().reads_namespaces() {
        let version = reply.list()?.meta.version;
        namespaces = Namespaces::reaching(&call.proxy, plan, Some(version)).await?;
    }
    filter.list(&[reply], &namespaces, None, |_| true)
}

/// For a caller who may list some namespaces but not the cluster. All that is left comes in one
/// page, as the API allows.
async fn list_each(
    read: &Read<'_>,
    filter: &Filter,
    query: &Query,
    chosen: &[String],
) -> Result<Response<Body>> {
    let (call, plan) = (read.call, &read.plan);
    let token = match &*query.text("continue") {
        "" => None,
        token => Some(
            ContinueToken::decode(token, "")
                .ok_or(ApiError::Unsupported("read this continue token"))?,
        ),
    };
    let exact = match Version::of_first_page(query) {
        Some(Version::Exactly(version)) => Some(version),
        _ => None,
    };
    let mut names = chosen.to_vec();
    names.sort_by_cached_key(|name| format!("{name}/"));
    let parts = names.iter().map(|name| Part::namespace(name)).collect();
    let version = token.as_ref().map(|token| token.version).or(exact);
    let replies = gather(call, plan, filter.negotiated(), parts, version).await?;
    let version = replies
        .first()
        .map(|it| it.list())
        .transpose()?
        .map_or(0, |it| it.meta.version);
    let namespaces = Namespaces::reaching(&call.proxy, plan, Some(version)).await?;
    let meta = ListMeta {
        version,
        ..ListMeta::default()
    };
    let is_left = |object: &Object| token.as_ref().is_none_or(|it| **object.key() > *it.after);
    filter.list(&replies, &namespaces, Some(meta), is_left)
}
