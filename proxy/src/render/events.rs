//! The ERROR event of a watch.

use bytes::Bytes;
use http::Response;
use kubeveil_cache::wire::{Encoding, EventType, Frame};
use kubeveil_filters::Status;

use crate::body::{self, Body, BoxError};

/// The 200 of a watch that has nothing to say but `status`.
pub fn failed_watch(encoding: Encoding, status: &Status) -> Response<Body> {
    let chunk = Ok::<_, BoxError>(error_event(encoding, status));
    let body = body::stream(futures::stream::iter([chunk]));
    body::ok(encoding.stream_media_type(), body)
}

pub fn error_event(encoding: Encoding, status: &Status) -> Bytes {
    let frame = Frame {
        kind: EventType::Error,
        object: status.to_body(encoding).into(),
    };
    let mut out = Vec::new();
    frame.write(&mut out, encoding);
    out.into()
}
