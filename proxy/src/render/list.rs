//! A list, written in chunks as the client reads it, with no lock held.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use hyper::body::{Frame, SizeHint};
use kubeveil_cache::Object;
use kubeveil_cache::wire::{ListMeta, Malformed, Shape};

use super::{Renderer, Scratch};
use crate::base::body::{self, Body, CHUNK};
use crate::cacher::Namespaces;

pub struct ListBody {
    shape: Arc<Shape>,
    renderer: Renderer,
    namespaces: Namespaces,
    scratch: Scratch,
    objects: std::vec::IntoIter<Arc<Object>>,
    /// Until it is sent.
    head: Option<Vec<u8>>,
    tail: Vec<u8>,
    unsent: usize,
}

impl ListBody {
    #[expect(clippy::new_ret_no_self, reason = "a small list is one buffer")]
    pub fn new(
        shape: Arc<Shape>,
        renderer: Renderer,
        namespaces: Namespaces,
        objects: Vec<Arc<Object>>,
        meta: &ListMeta,
    ) -> Result<Body, Malformed> {
        // Protobuf states its length first. Items that need splicing are spliced once if they
        // are few, and otherwise twice, so that no reply is ever held whole.
        let mut scratch = Scratch::default();
        let (mut size, mut written) = (0, (!renderer.is_verbatim()).then(Vec::new));
        for (position, object) in objects.iter().enumerate() {
            let item = renderer.item(object, &namespaces, &mut scratch)?;
            size += shape.list_item_size(item.len(), position == 0);
            written.take_if(|_| size > 16 * CHUNK);
            if let Some(written) = &mut written {
                written.reserve(item.len() * (objects.len() - position).min(64));
                shape.write_list_item(written, item, position == 0);
            }
        }
        let (head, tail) = shape.list_ends(meta, size);
        if let Some(items) = written {
            return Ok(body::full([head, items, tail].concat()));
        }
        Ok(body::boxed(Self {
            shape,
            renderer,
            namespaces,
            scratch,
            objects: objects.into_iter(),
            unsent: head.len() + size + tail.len(),
            head: Some(head),
            tail,
        }))
    }

    fn next_chunk(&mut self) -> Result<Bytes, Malformed> {
        let mut chunk = Vec::with_capacity(self.unsent.min(CHUNK + CHUNK / 4));
        let mut is_first = self.head.take().map(|head| chunk.extend(head)).is_some();
        while chunk.len() < CHUNK
            && let Some(object) = self.objects.next()
        {
            let item = self
                .renderer
                .item(&object, &self.namespaces, &mut self.scratch)?;
            (self.shape).write_list_item(&mut chunk, item, std::mem::take(&mut is_first));
        }
        if self.objects.len() == 0 {
            chunk.append(&mut self.tail);
        }
        self.unsent = self.unsent.saturating_sub(chunk.len());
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
        SizeHint::with_exact(self.unsent as u64)
    }
}
