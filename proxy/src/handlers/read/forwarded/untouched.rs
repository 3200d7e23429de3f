//! A read whose reply needs no filter, and streams through as it is.

use bytes::Bytes;
use futures::StreamExt;
use futures::future::BoxFuture;
use http::Response;
use http::header::CONTENT_ENCODING;
use http_body_util::{BodyDataStream, BodyExt};
use kubeveil_cache::wire::{Encoding, Frames};
use kubeveil_filters::Status;

use super::watch::{interrupted, refuse_resume};
use crate::body::{self, Body, BoxError};
use crate::handlers::error::Result;
use crate::handlers::forward;
use crate::handlers::read::Read;
use crate::render::error_event;
use crate::request::{Query, Verb};
use crate::upstream::encoding_of;

pub(super) async fn serve(read: &Read<'_>, query: &Query, body: Body) -> Result<Response<Body>> {
    let request = read.request;
    let path = query.on(request.head.uri.path());
    let response = forward(
        &request.upstream,
        &request.caller,
        &request.head,
        Some(&path),
        body,
    )
    .await?;
    if request.info.verb != Verb::Watch || response.status() != 200 {
        return Ok(response);
    }
    let headers = response.headers();
    if let Some(failure) = refuse_resume(read, headers) {
        return Ok(failure);
    }
    let encoding = encoding_of(headers).ok();
    let encoding = encoding.filter(|_| !headers.contains_key(CONTENT_ENCODING));
    Ok(response.map(|body| {
        let watch = Watch {
            chunks: body.into_data_stream(),
            interrupted: Box::pin(interrupted(read)),
            framing: encoding.map(|encoding| (encoding, Frames::new(encoding))),
        };
        body::stream(futures::stream::unfold(Some(watch), async |it| {
            it?.next().await
        }))
    }))
}

/// A watch that passes chunk by chunk, and is ended between two events when it must end.
struct Watch {
    chunks: BodyDataStream<Body>,
    interrupted: BoxFuture<'static, Option<Status>>,
    /// `None` for a stream whose events cannot be told apart. That is ended anywhere, and its
    /// client resumes from the last whole event.
    framing: Option<(Encoding, Frames)>,
}

impl Watch {
    async fn next(mut self) -> Option<(Result<Bytes, BoxError>, Option<Self>)> {
        let may_end = self.framing.as_ref().is_none_or(|(_, it)| it.is_empty());
        let chunk = tokio::select! {
            biased;
            status = &mut self.interrupted, if may_end => {
                return Some((Ok(error_event(self.framing?.0, &status?)), None));
            }
            chunk = self.chunks.next() => chunk?,
        };
        if let (Ok(chunk), Some((_, frames))) = (&chunk, &mut self.framing) {
            frames.push(chunk);
            if std::iter::from_fn(|| frames.pop().transpose()).any(|frame| frame.is_err()) {
                self.framing = None;
            }
        }
        Some((chunk, Some(self)))
    }
}
