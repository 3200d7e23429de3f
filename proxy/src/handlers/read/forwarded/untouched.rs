//! A read whose reply needs no filter, and streams through as it is.

use futures::StreamExt;
use http::Response;
use http::header::CONTENT_ENCODING;
use http_body_util::BodyExt;
use kubeveil_cache::wire::{Encoding, Frames};

use super::watch::{interrupted, on_shown, refuse_resume};
use crate::body::{self, Body};
use crate::handlers::error::Result;
use crate::handlers::forward;
use crate::handlers::read::Read;
use crate::render::error_event;
use crate::request::{Query, Verb};
use crate::upstream::encoding_of;

pub(super) async fn serve(read: &Read<'_>, query: &Query, body: Body) -> Result<Response<Body>> {
    let request = read.request;
    let path = query.on(request.head.uri.path());
    let (upstream, caller) = (&request.upstream, &request.caller);
    let response = forward(upstream, caller, &request.head, Some(&path), body).await?;
    if request.info.verb != Verb::Watch || response.status() != 200 {
        return Ok(response);
    }
    let headers = response.headers();
    if let Some(failure) = refuse_resume(read, headers) {
        return Ok(failure);
    }
    let encoding = encoding_of(headers).ok();
    let encoding = encoding.filter(|_| !headers.contains_key(CONTENT_ENCODING));
    Ok(response.map(|body| pass_on(read, encoding, body)))
}

/// A watch that passes chunk by chunk, and is ended between two events when it must end. If its
/// events cannot be told apart it is ended anywhere, and its client resumes from the last whole one.
fn pass_on(read: &Read<'_>, encoding: Option<Encoding>, body: Body) -> Body {
    let (mut interrupted, on_shown) = (Box::pin(interrupted(read)), on_shown(read));
    let (mut chunks, mut frames) = (body.into_data_stream(), encoding.map(Frames::new));
    body::stream(async_stream::stream! {
        let status = loop {
            let chunk = tokio::select! {
                biased;
                status = &mut interrupted, if frames.as_ref().is_none_or(Frames::is_empty) => break status,
                chunk = chunks.next() => chunk,
            };
            let Some(chunk) = chunk else { return };
            if let (Ok(chunk), Some(open), Some(encoding)) = (&chunk, &mut frames, encoding) {
                open.push(chunk);
                let mut whole = std::iter::from_fn(|| open.pop().transpose());
                if whole.any(|frame| frame.map(|it| on_shown(encoding, &it)).is_err()) {
                    frames = None;
                }
            }
            yield chunk;
        };
        if let (Some(status), Some(encoding), Some(_)) = (status, encoding, frames) {
            yield Ok(error_event(encoding, &status));
        }
    })
}
