//! A read whose reply needs no filter, and streams through as it is.

use std::time::Duration;

use futures::StreamExt;
use http::Response;
use http_body_util::BodyExt;

use crate::body::{self, Body};
use crate::error::Result;
use crate::forward::forward_to;
use crate::read::Read;
use crate::request::{Query, Verb};
use crate::upstream::UpstreamError;

/// The apiserver writes an event at once, so a stream that is silent this long is between two.
const BETWEEN_EVENTS: Duration = Duration::from_millis(20);
/// A stream that is never silent is cut after this long. Its client resumes from a whole event.
const MAX_ENDING: Duration = Duration::from_secs(2);

pub(super) async fn serve(read: &Read<'_>, query: &Query, body: Body) -> Result<Response<Body>> {
    let call = read.call;
    let path = query.on(call.head.uri.path());
    let forwarded = forward_to(&call.proxy, &call.caller, &call.head, &path, body);
    let response = tokio::time::timeout(crate::upstream::REQUEST_TIMEOUT, forwarded).await;
    let response = response.map_err(|_| UpstreamError::Timeout)??;
    if call.target.verb != Verb::Watch || response.status() != 200 {
        return Ok(response);
    }
    if let Some(failure) = super::watch::refuse_resume(read, response.headers()) {
        return Ok(failure);
    }
    let interrupted = Box::pin(super::watch::interrupted(read));
    let step = |(mut chunks, mut interrupted, mut ending_since): (
        http_body_util::BodyDataStream<Body>,
        std::pin::Pin<Box<_>>,
        Option<std::time::Instant>,
    )| async move {
        if ending_since.is_none() {
            tokio::select! {
                _ = &mut interrupted => ending_since = Some(std::time::Instant::now()),
                chunk = chunks.next() => return Some((chunk?, (chunks, interrupted, None))),
            }
        }
        ending_since.filter(|since| since.elapsed() < MAX_ENDING)?;
        let chunk = tokio::time::timeout(BETWEEN_EVENTS, chunks.next())
            .await
            .ok()??;
        Some((chunk, (chunks, interrupted, ending_since)))
    };
    Ok(response.map(|body| {
        body::stream(futures::stream::unfold(
            (body.into_data_stream(), interrupted, None),
            step,
        ))
    }))
}
