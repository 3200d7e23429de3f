//! Cuts a streamed reply into watch events.

use anyhow::{Context, Result, ensure};
use bytes::{Buf, Bytes, BytesMut};
use http::{HeaderMap, Response, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde_json::Value;

use crate::client::header;

/// An open watch. Dropping it ends the request. Its reads are safe to cancel.
pub struct Watch {
    /// The status.
    pub status: StatusCode,
    /// The headers.
    pub(crate) headers: HeaderMap,
    body: Incoming,
    unread: BytesMut,
    /// So much of `unread` holds no line end. A large event comes in many parts.
    searched: usize,
}

impl Watch {
    pub(crate) fn new(response: Response<Incoming>) -> Self {
        let (head, body) = response.into_parts();
        Self {
            status: head.status,
            headers: head.headers,
            body,
            unread: BytesMut::new(),
            searched: 0,
        }
    }

    /// A header's first value, or the empty string.
    pub fn header(&self, name: &str) -> &str {
        header(&self.headers, name)
    }

    /// The next event of a JSON watch, or `None` at a clean end.
    pub async fn next(&mut self) -> Result<Option<Value>> {
        let parse = |line: Bytes| {
            serde_json::from_slice(&line).with_context(|| format!("not JSON: {line:?}"))
        };
        self.next_frame().await?.map(parse).transpose()
    }

    /// The next line of JSON, or protobuf WatchEvent without its length. `None` at a clean end.
    pub async fn next_frame(&mut self) -> Result<Option<Bytes>> {
        loop {
            if let Some(frame) = self.split_frame() {
                return Ok(Some(frame));
            }
            let Some(frame) = self.body.frame().await else {
                ensure!(
                    self.unread.is_empty(),
                    "the watch ended inside an event: {:?}",
                    self.unread
                );
                return Ok(None);
            };
            if let Some(data) = frame.context("the watch was cut")?.data_ref() {
                self.unread.extend_from_slice(data);
            }
        }
    }

    fn split_frame(&mut self) -> Option<Bytes> {
        let length = if self.header("content-type").contains("protobuf") {
            let (prefix, rest) = self.unread.split_first_chunk()?;
            let length = rest.get(..u32::from_be_bytes(*prefix) as usize)?.len();
            self.unread.advance(size_of::<u32>());
            length
        } else {
            let start = std::mem::replace(&mut self.searched, self.unread.len());
            let end = start + memchr::memchr(b'\n', &self.unread[start..])?;
            self.searched = 0;
            end + 1
        };
        Some(self.unread.split_to(length).freeze())
    }
}
