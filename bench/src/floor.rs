//! The floor: a bare hyper and rustls server that answers `/N` with N bytes.

use std::convert::Infallible;

use anyhow::Result;
use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{Either, Full, StreamBody};
use hyper::body::{Body, Frame, Incoming};

use crate::https;

static CHUNK: [u8; 256 << 10] = [0; _];

pub async fn serve(options: https::Options) -> Result<()> {
    https::serve(options, answer).await
}

async fn answer(
    request: Request<Incoming>,
) -> Response<impl Body<Data = Bytes, Error = tower::BoxError>> {
    let size: usize = request
        .uri()
        .path()
        .trim_start_matches('/')
        .parse()
        .unwrap_or_default();
    let piece = move |offset: usize| Bytes::from_static(&CHUNK[..CHUNK.len().min(size - offset)]);
    Response::new(if size <= CHUNK.len() {
        Either::Left(Full::new(piece(0)))
    } else {
        let frames = (0..size).step_by(CHUNK.len()).map(piece).map(Frame::data);
        Either::Right(StreamBody::new(futures::stream::iter(
            frames.map(Ok::<_, Infallible>),
        )))
    })
}
