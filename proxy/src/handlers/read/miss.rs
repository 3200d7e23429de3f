//! A read that no store answers: forwarding it, and learning from the apiserver's reply.
//!
//! The reply is an access decision that cost no review. So a store is opened only after it, and the
//! next such read can be a hit.

use std::time::Instant;

use http::{Response, StatusCode};

use super::cached::Parsed;
use super::handover::Handover;
use super::{Read, forwarded};
use crate::body::Body;
use crate::handlers::RequestContext;
use crate::handlers::error::Result;
use crate::request::Verb;
use crate::resource::Lookup;
use crate::telemetry::cache_status::{Bypass, Source};
use crate::upstream::high_water::Shown;
use crate::upstream::{Reply, encoding_of, version_of};

pub(super) async fn forward(
    read: &Read<'_>,
    cacheable: Option<(Parsed<'_>, Lookup<'_>)>,
    body: Body,
    reason: Bypass,
    source: &mut Source,
) -> Result<Response<Body>> {
    *source = Source::Forwarded(reason);
    let Some((parsed, mut lookup)) = cacheable else {
        return record_shown(read.request, send(read, body).await?).await;
    };
    let (handover, sent) = (Handover::of(read, &parsed, reason), Instant::now());
    let answer = match &handover {
        Some(handover) => send(&handover.upstream_read(), body).await,
        None => send(read, body).await,
    };
    let code = match &answer {
        // A gateway's own page says nothing of the caller's rights.
        Ok(response) if response.status() == 200 && encoding_of(response.headers()).is_err() => 0,
        Ok(response) => response.status().as_u16(),
        Err(error) => error.status().code.try_into().unwrap_or(0),
    };
    let reason = match code {
        200 => {
            if lookup.count_forwarded() {
                record_decision(read, &parsed, Some(sent)).await;
            }
            reason
        }
        401 | 403 => {
            record_decision(read, &parsed, None).await;
            Bypass::Unauthorized
        }
        // NotFound comes after authorization, but is kept as no decision: a gateway can say it too.
        404 if read.request.info.verb == Verb::Get => {
            lookup.count_forwarded();
            reason
        }
        404 if matches!(reason, Bypass::Filling | Bypass::Unproven) => Bypass::Uncacheable,
        _ => reason,
    };
    *source = Source::Forwarded(reason);
    let response = record_shown(read.request, answer?).await?;
    match handover {
        Some(handover) if code == 200 => {
            if reason == Bypass::Unproven {
                *source = Source::Forwarded(Bypass::InitialState);
            }
            Ok(handover.wrap(response, lookup.take_in_flight()))
        }
        _ => Ok(response),
    }
}

async fn send(read: &Read<'_>, body: Body) -> Result<Response<Body>> {
    let forwarded = Box::pin(forwarded::serve(read, body));
    read.handler.within_limits(read.request, forwarded).await
}

/// Records that the read was allowed when it was sent, or else refused.
async fn record_decision(read: &Read<'_>, parsed: &Parsed<'_>, allowed_at: Option<Instant>) {
    // A read of chosen namespaces may have been answered one namespace at a time.
    let (Ok(name), None) = (parsed.authorized_name(read), read.chosen_namespaces()) else {
        return;
    };
    let (request, selectors) = (read.request, read.selectors());
    let (authorizer, attributes) = (&request.authorizer, read.attributes(name, &selectors));
    match allowed_at {
        Some(sent) => (authorizer.record_allowed(&request.caller, &attributes, sent)).await,
        None => authorizer.record_denied(&request.caller, &attributes).await,
    }
}

/// Raises the resource's high-water mark by a forwarded reply, before the client has it.
pub(super) async fn record_shown(
    request: &RequestContext,
    response: Response<Body>,
) -> Result<Response<Body>> {
    let info = &request.info;
    let shows_object = info.carries_object() || info.subresource == "scale";
    if !shows_object || !request.upstream.marks.is_tracked(request.resource()) {
        return Ok(response);
    }
    match (info.verb, response.status()) {
        (Verb::Get, StatusCode::NOT_FOUND) => request.record_shown(Shown::Gone(&info.name)),
        (Verb::Get, StatusCode::OK) => {
            let reply = Reply::collect_for(response, request.charge(), true).await?;
            let version = (reply.encoding().ok()).and_then(|it| version_of(it, &reply.body));
            request.record_shown(version.map_or(Shown::Unknown, Shown::Version));
            return Ok(reply.into_response());
        }
        (_, StatusCode::OK | StatusCode::SWITCHING_PROTOCOLS) => {
            request.record_shown(Shown::Unknown)
        }
        _ => {}
    }
    Ok(response)
}
