//! The bodies of requests and replies.

use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use http::header::{CACHE_CONTROL, CONTENT_TYPE};
use http::{HeaderValue, Response};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Frame;

pub type BoxError = Box<dyn std::error::Error + Send + Sync>;
pub type Body = UnsyncBoxBody<Bytes, BoxError>;

/// Objects are gathered into chunks of about this size: one write for each small object costs far
/// more than copying it, and larger chunks fall out of the processor's cache.
pub const CHUNK: usize = 64 << 10;

pub fn full(bytes: impl Into<Bytes>) -> Body {
    boxed(Full::new(bytes.into()))
}

pub fn boxed<B>(body: B) -> Body
where
    B: hyper::body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    body.map_err(Into::into).boxed_unsync()
}

/// A body that ends in a reset, not cleanly, if the stream fails.
pub fn stream<E: Into<BoxError> + 'static>(
    chunks: impl Stream<Item = Result<Bytes, E>> + Send + 'static,
) -> Body {
    StreamBody::new(chunks.map_ok(Frame::data).map_err(Into::into)).boxed_unsync()
}

/// The same body, which keeps `held` until it is dropped.
pub fn holding(body: Body, held: impl Send + 'static) -> Body {
    // Unlike `map_frame`, this keeps the body's length.
    let hold = move |error| {
        let _held = &held;
        error
    };
    body.map_err(hold).boxed_unsync()
}

/// A 200 with the headers that the apiserver gives every reply.
pub fn ok(content_type: &'static str, body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-cache, private"));
    response
}
