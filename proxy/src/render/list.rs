//! A list, written in chunks as the client reads it, with no lock held.

use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use hyper::body::{Frame, SizeHint};
use kubeveil_cache::Object;
use kubeveil_cache::wire::{Encoding, ListMeta, Malformed};

use super::{Encoder, Scratch};
use crate::body::{self, Body, CHUNK};
use crate::namespaces::Namespaces;

/// One page of a list, ready to be written.
pub struct ListReply {
    pub encoder: Encoder,
    pub namespaces: Namespaces,
    pub objects: Vec<Arc<Object>>,
    pub meta: ListMeta,
    /// The `shardSelector` that the objects were selected by.
    pub shard: Option<String>,
}

impl ListReply {
    pub(super) fn write(
        &self,
        out: &mut Vec<u8>,
        items: Range<usize>,
        scratch: &mut Scratch,
    ) -> Result<(), Malformed> {
        items.into_iter().try_for_each(|position| {
            let item = (&*self.objects[position], position == 0);
            (self.encoder).write_item(out, item, &self.namespaces, scratch)
        })
    }

    /// Writes the items from `next` on until `out` has `size` bytes, and returns the first left.
    fn fill(
        &self,
        out: &mut Vec<u8>,
        mut next: usize,
        size: usize,
        scratch: &mut Scratch,
    ) -> Result<usize, Malformed> {
        while next < self.objects.len() && out.len() < size {
            self.write(out, next..next + 1, scratch)?;
            next += 1;
        }
        Ok(next)
    }

    /// How many bytes `items` take. Those that need splicing are spliced to find out.
    pub(super) fn size(&self, items: Range<usize>) -> Result<usize, Malformed> {
        let (mut buffer, mut scratch) = (Vec::new(), Scratch::default());
        let sizes = items.map(|position| {
            if self.encoder.is_verbatim() {
                let length = self.objects[position].item_size();
                return Ok(self.encoder.shape.list_item_size(length, position == 0));
            }
            buffer.clear();
            self.write(&mut buffer, position..position + 1, &mut scratch)?;
            Ok(buffer.len())
        });
        sizes.sum()
    }

    pub(super) fn ends(&self, items_size: usize) -> (Vec<u8>, Vec<u8>) {
        (self.encoder).list_ends(&self.meta, self.shard.as_deref(), items_size)
    }

    pub fn into_body(self) -> Result<Body, Malformed> {
        let (mut first, mut scratch, mut next) = (Vec::new(), Scratch::default(), 0);
        let is_protobuf = self.encoder.encoding() == Encoding::Protobuf;
        // Protobuf states its length first. Items that need splicing are spliced once if they
        // are few, and otherwise twice, so that no reply is ever held whole.
        if !self.encoder.is_verbatim() {
            let stored = self.objects.iter().take(64).map(|it| it.item_size());
            first.reserve(stored.sum::<usize>().min(3 * CHUNK));
            let few = if is_protobuf { 16 * CHUNK } else { 2 * CHUNK };
            next = self.fill(&mut first, 0, few, &mut scratch)?;
        }
        let rest = next..self.objects.len();
        let has_length = is_protobuf || self.encoder.is_verbatim() || rest.is_empty();
        let rest_size = has_length.then(|| self.size(rest.clone())).transpose()?;
        let (mut head, tail) = self.ends(first.len() + rest_size.unwrap_or(0));
        if rest.is_empty() {
            return Ok(body::full([head, first, tail].concat()));
        }
        head.extend(first);
        let unsent = rest_size.map(|size| head.len() + size + tail.len());
        Ok(body::boxed(ListBody {
            list: self,
            scratch,
            next,
            head,
            tail,
            unsent,
        }))
    }
}

struct ListBody {
    list: ListReply,
    scratch: Scratch,
    next: usize,
    /// Each is empty once it is sent.
    head: Vec<u8>,
    tail: Vec<u8>,
    unsent: Option<usize>,
}

impl ListBody {
    fn next_chunk(&mut self) -> Result<Bytes, Malformed> {
        let mut chunk = std::mem::take(&mut self.head);
        let capacity = self.unsent.unwrap_or(usize::MAX).min(CHUNK + CHUNK / 4);
        chunk.reserve_exact(capacity.saturating_sub(chunk.len()));
        self.next = (self.list).fill(&mut chunk, self.next, CHUNK, &mut self.scratch)?;
        if self.next == self.list.objects.len() {
            chunk.append(&mut self.tail);
        }
        self.unsent = self.unsent.map(|it| it.saturating_sub(chunk.len()));
        Ok(chunk.into())
    }
}

impl hyper::body::Body for ListBody {
    type Data = Bytes;
    type Error = Malformed;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Malformed>>> {
        Poll::Ready((!self.is_end_stream()).then(|| self.next_chunk().map(Frame::data)))
    }

    fn is_end_stream(&self) -> bool {
        self.tail.is_empty()
    }

    fn size_hint(&self) -> SizeHint {
        (self.unsent).map_or_else(SizeHint::new, |it| SizeHint::with_exact(it as u64))
    }
}
