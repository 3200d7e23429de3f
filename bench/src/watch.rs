//! Reads protobuf watches, as client-go makes them.

use anyhow::{Context, Result, ensure};
use bytes::{Buf, Bytes, BytesMut};
use http::Response;
use hyper::body::Incoming;
use kubeveil_cache::wire::Encoding;
use prost::Message;

use crate::{
    check::Source,
    client::{Connection, next_chunk},
    dataset::{POD_DIGITS, POD_PREFIX},
    gzip::Inflater,
};

/// How many bytes of a wrong event a fault quotes.
const SHOWN: usize = 300;

#[derive(Message)]
pub struct Event {
    #[prost(string, tag = "1")]
    kind: String,
    /// The object, still encoded.
    #[prost(bytes = "bytes", tag = "2")]
    object: Bytes,
}

impl Event {
    pub fn is(&self, kind: &str) -> bool {
        self.kind == kind
    }

    pub fn object(&self) -> &[u8] {
        &self.object
    }

    pub fn mentions(&self, text: &str) -> bool {
        memchr::memmem::find(&self.object, text.as_bytes()).is_some()
    }

    /// Whether the server gave up waiting for its own cache, which a busy apiserver does after 3 s.
    pub fn says_cache_is_behind(&self) -> bool {
        self.kind == "ERROR" && self.mentions("ResourceVersionTooLarge")
    }

    pub fn size(&self) -> usize {
        self.object.len()
    }

    /// The name of the harness's pod that it holds.
    pub fn pod_name(&self) -> Option<&[u8]> {
        let at = memchr::memmem::find(&self.object, POD_PREFIX.as_bytes())?;
        self.object[at..].get(..POD_PREFIX.len() + POD_DIGITS)
    }

    /// It must be of this kind, and its object must hold the text.
    pub fn must_be(&self, kind: &str, text: &str) -> Result<()> {
        ensure!(
            self.kind == kind && self.mentions(text),
            "wanted {kind} with {text}, got {}: {:?}",
            self.kind,
            self.object.slice(..self.size().min(SHOWN))
        );
        Ok(())
    }
}

pub struct Watch {
    body: Incoming,
    /// A WatchList may be compressed.
    inflater: Inflater,
    buffer: BytesMut,
}

impl Watch {
    pub fn from_reply(reply: Response<Incoming>, source: Source) -> Result<Self> {
        source
            .check(reply.status(), reply.headers())
            .context("starting a watch")?;
        Ok(Self {
            inflater: Inflater::of(reply.headers()),
            body: reply.into_body(),
            buffer: BytesMut::new(),
        })
    }

    /// Watches one object of a collection. Its first event shows that the watch is live.
    pub async fn one_object(
        connection: &mut Connection,
        collection: &str,
        name: &str,
        source: Source,
    ) -> Result<Self> {
        let path = format!(
            "{collection}?watch=true&resourceVersion=0&fieldSelector=metadata.name%3D{name}"
        );
        let mut watch = Self::from_reply(connection.get(&path, Encoding::Protobuf).await?, source)?;
        watch.expect("ADDED", name).await?;
        Ok(watch)
    }

    /// The next event, which must be no error.
    pub async fn next(&mut self) -> Result<Event> {
        let event = self.next_or_error().await?;
        ensure!(
            event.kind != "ERROR",
            "the watch failed: {:?}",
            event.object
        );
        Ok(event)
    }

    pub async fn next_or_error(&mut self) -> Result<Event> {
        loop {
            if let Some(frame) = take_frame(&mut self.buffer) {
                return Ok(Event::decode(frame)?);
            }
            let chunk = next_chunk(&mut self.body)
                .await?
                .context("the watch ended early")?;
            self.buffer
                .extend_from_slice(&self.inflater.inflate(chunk)?);
        }
    }

    pub async fn expect(&mut self, kind: &str, text: &str) -> Result<Event> {
        let event = self.next().await?;
        event.must_be(kind, text).map(|()| event)
    }
}

fn take_frame(buffer: &mut BytesMut) -> Option<Bytes> {
    let length = u32::from_be_bytes(*buffer.first_chunk()?) as usize;
    (buffer.len() >= 4 + length).then(|| {
        buffer.advance(4);
        buffer.split_to(length).freeze()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_is_taken_only_when_whole() {
        let mut buffer = BytesMut::from(&b"\0\0\0\x01a\0\0\0\x02b"[..]);
        assert_eq!(take_frame(&mut buffer).unwrap(), "a");
        assert_eq!(take_frame(&mut buffer), None);
        buffer.extend_from_slice(b"c");
        assert_eq!(take_frame(&mut buffer).unwrap(), "bc");
    }
}
