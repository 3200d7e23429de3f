//! Authorizing a read that the apiserver will not see.

use std::sync::Arc;
use std::time::Instant;

use super::choose::{Choice, Freshness};
use super::parse::{Parsed, require};
use crate::cacher::{CachedResource, Method, Proven};
use crate::handlers::ApiError;
use crate::handlers::read::{Miss, Read};
use crate::telemetry::cache_status::{Bypass, Source};
use crate::upstream::UpstreamError;

/// Whether the caller is allowed only namespace by namespace. A denial is left to the apiserver,
/// which words and audits it.
pub(super) async fn authorize(
    read: &Read<'_>,
    parsed: &Parsed<'_>,
    choice: &mut Choice,
) -> Result<bool, Miss> {
    let name = parsed.authorized_name(read)?;
    if let (Some(cached), Freshness::ByApi(method)) = (&choice.store, &choice.freshness)
        && method.is_as_caller
    {
        let proven = Box::pin(compare_as_caller(read, parsed, cached, *method)).await?;
        choice.freshness = Freshness::Known(proven, Source::Hit);
        return Ok(false);
    }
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

/// A list of metadata takes the same right as the list itself, so one request both authorizes the
/// read and proves it fresh.
async fn compare_as_caller(
    read: &Read<'_>,
    parsed: &Parsed<'_>,
    cached: &Arc<CachedResource>,
    method: Method,
) -> Result<Proven, Bypass> {
    let (request, selectors) = (read.request, read.selectors());
    let (authorizer, caller) = (&request.authorizer, &request.caller);
    let attributes = read.attributes(parsed.authorized_name(read)?, &selectors);
    require(
        !authorizer.has_denied(caller, &attributes).await,
        Bypass::Unauthorized,
    )?;
    let (selection, sent) = (parsed.selection(read), Instant::now());
    let proven = (read.cacher()).prove_by_api(cached, &selection, method, &caller.credentials);
    let proven = proven.await.ok_or(Bypass::Unproven)?;
    authorizer.record_allowed(caller, &attributes, sent).await;
    Ok(proven)
}
