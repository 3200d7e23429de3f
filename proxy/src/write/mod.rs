//! Writes: each filter may refuse or edit one, and then it goes to the apiserver as its caller's.

mod delete_collection;
mod derived;
mod draft;
mod errors;
mod initializers;
mod lifecycle;
mod profiles;
mod provision;

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, WARNING};
use http::{Response, StatusCode};
use http_body_util::LengthLimitError;
use kubeveil_filters::{BadManifest, Plan};

pub use lifecycle::RecentDeletes;

use crate::body::{self, Body};
use crate::call::RequestContext;
use crate::error::{ApiError, Result};
use crate::forward::forward;
use crate::read::{Filter, Namespaces, Negotiated};
use crate::request::Verb;
use crate::upstream::Reply;
use draft::WriteRequest;

/// The apiserver's own limit.
pub const MAX_BODY: usize = 3 << 20;
/// How often a write may lose to others before its client is told of a conflict.
const MAX_ATTEMPTS: usize = 64;

pub async fn serve(call: &RequestContext, body: Body) -> Result<Response<Body>> {
    // These connect to something, and carry no object.
    let is_upgrade = call.is_upgrade() && hyper::body::Body::is_end_stream(&body);
    if call.target.is_long_running() || (is_upgrade && !call.target.carries_object()) {
        return forward(&call.proxy, &call.caller, &call.head, body).await;
    }
    let body = read_body(call, body).await?;
    if call.target.verb == Verb::DeleteCollection
        && let Some(response) = delete_collection::by_derived_terms(call, &body).await?
    {
        return Ok(response);
    }
    let plan = Plan::unselective(call.resource_rules());
    let shows_rules =
        call.target.carries_object() && (plan.derives() || plan.rules().has_initializers());
    // Before the write: once that has happened, nothing may keep its reply from the client.
    let filter = shows_rules
        .then(|| Negotiated::new(call, &plan))
        .transpose()?;
    let filter = filter.map(|negotiated| Filter::new(&plan, negotiated));
    let read_namespace = || Namespaces::one(&call.proxy, &plan, &call.target.namespace, true);
    let mut namespaces = read_namespace().await?;

    let reply = carry_out(call, body, filter.as_ref().map(Filter::negotiated)).await?;
    let Some(filter) = filter else {
        return Ok(reply.into_response());
    };
    // Auto-provision may have made the namespace since.
    if reply.status.is_success() && namespaces.named(&call.target.namespace).is_none() {
        namespaces = read_namespace().await.unwrap_or(namespaces);
    }
    let shown = match call.target.verb {
        _ if !reply.status.is_success() => return Ok(filter.refusal(reply)),
        Verb::DeleteCollection => {
            filter.list(std::slice::from_ref(&reply), &namespaces, None, |_| true)
        }
        _ => filter.object(&reply, &namespaces),
    };
    Ok(shown.unwrap_or_else(|_| reply.into_response()))
}

/// Starts over when a write that a filter tied to one version loses to another write. A conflict
/// that comes again at the same version is the client's own.
async fn carry_out(
    call: &RequestContext,
    body: Bytes,
    negotiated: Option<&Negotiated>,
) -> Result<Reply> {
    let (mut attempts, mut lost_at) = (0, None);
    loop {
        let mut draft = WriteRequest::new(call, body.clone(), negotiated);
        let outcome = attempt(&mut draft).await;
        attempts += 1;
        let is_conflict = match &outcome {
            Ok(reply) => reply.status == StatusCode::CONFLICT,
            Err(error) => error.status().code == 409,
        };
        if is_conflict && draft.added_precondition && attempts < MAX_ATTEMPTS {
            let version = draft.version_read();
            if lost_at.replace(version.clone()) != Some(version) {
                continue;
            }
        }
        return match outcome {
            Ok(mut reply) => {
                for warning in draft.warnings() {
                    reply.headers.append(WARNING, warning);
                }
                Ok(reply)
            }
            Err(ApiError::Manifest(error @ BadManifest::Syntax(_))) => {
                Err(explain(call, body, error).await)
            }
            refused => refused,
        };
    }
}

/// The filters in order, and then the write itself.
async fn attempt(draft: &mut WriteRequest<'_>) -> Result<Reply> {
    let is_frozen = lifecycle::admit(draft).await?;
    derived::keep_out(draft).await?;
    if is_frozen {
        Box::pin(lifecycle::freeze(draft)).await?;
    }
    profiles::admit(draft).await?;
    initializers::send(draft).await
}

async fn read_body(call: &RequestContext, body: Body) -> Result<Bytes> {
    // A body that is only somewhat too long is read, so that its sender gets to see the refusal.
    let stated = call
        .head
        .headers
        .get(CONTENT_LENGTH)
        .and_then(|it| it.to_str().ok());
    if stated
        .and_then(|it| it.parse::<usize>().ok())
        .is_some_and(|it| it > 4 * MAX_BODY)
    {
        return Err(ApiError::TooLarge(MAX_BODY));
    }
    let patience = *call.rules.config().limits.client_timeout;
    match tokio::time::timeout(patience, body::collect(body, MAX_BODY)).await {
        Ok(Ok(body)) => Ok(body),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(ApiError::TooLarge(MAX_BODY)),
        Ok(Err(error)) => Err(BadManifest::Syntax(error.to_string()).into()),
        Err(_) => Err(ApiError::SlowBody),
    }
}

/// A body that a filter cannot read is never written. If a dry run shows that the apiserver
/// refuses it too, the client gets the apiserver's words.
async fn explain(call: &RequestContext, body: Bytes, error: BadManifest) -> ApiError {
    let mut ask = call.ask(&call.query.with("dryRun", "All"));
    ask.body = body;
    match call.fetch(ask).await {
        Ok(reply) if reply.status.is_client_error() => reply.into(),
        _ => error.into(),
    }
}
