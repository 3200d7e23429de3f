//! The events of a watch that the apiserver serves.

use http::Response;
use http::response::Parts;
use http_body_util::BodyExt;
use kubeveil_cache::wire::{Encoding, Frame, Frames};

use super::{Reply, Result, UpstreamError};
use crate::body::Body;

pub struct Events {
    pub head: Parts,
    pub encoding: Encoding,
    body: Body,
    frames: Frames,
}

impl Events {
    /// Fails with the apiserver's own reply unless that is a stream.
    pub async fn of(response: Response<Body>) -> Result<Self> {
        let (head, encoding, body) = Reply::stream(response).await?;
        Ok(Self {
            head,
            encoding,
            body,
            frames: Frames::new(encoding),
        })
    }

    /// `None` at a clean end. Cancelling it loses nothing.
    pub async fn next(&mut self) -> Result<Option<Frame>> {
        loop {
            if let Some(frame) = self.frames.pop()? {
                return Ok(Some(frame));
            }
            let Some(chunk) = self.body.frame().await else {
                return Ok(None);
            };
            let chunk = chunk.map_err(|error| UpstreamError::unreachable(&*error))?;
            self.frames.push(chunk.data_ref().map_or(&[], |it| it));
        }
    }

    /// The events that have arrived already.
    pub fn ready(&mut self) -> impl Iterator<Item = Result<Frame>> {
        std::iter::from_fn(|| self.frames.pop().map_err(Into::into).transpose())
    }
}
