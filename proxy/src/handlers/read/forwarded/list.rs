//! Filtering a forwarded list as it arrives.
//!
//! JSON goes on as fast as its client reads. Protobuf states its length first, and YAML is made from
//! the whole, so for these the items that are kept wait here, within the budget.

use std::collections::VecDeque;

use bytes::Bytes;
use http::Response;
use http::header::CONTENT_LENGTH;
use kubeveil_cache::wire::{Encoding, List, proto};

use crate::body::{self, Body, CHUNK};
use crate::handlers::error::{ApiError, Result};
use crate::handlers::read::Read;
use crate::memory::Charge;
use crate::namespaces::Namespaces;
use crate::render::Filter;
use crate::upstream::Items;

/// A list that keeps less than this is sent whole, with its members in the apiserver's order.
const MAX_WHOLE: usize = 4 * CHUNK;
/// Making YAML takes a tree of values, which is about so many times the size of its JSON.
const YAML_GROWTH: usize = 16;
/// The field of a list's message that holds its items.
const ITEMS: u32 = 2;

struct Filtered {
    filter: Filter,
    items: Items,
    namespaces: Namespaces,
    on_listed: Box<dyn Fn(u64) + Send + Sync>,
}

impl Filtered {
    /// The next item that the client gets.
    async fn next(&mut self) -> Result<Option<Vec<u8>>> {
        while let Some(item) = self.items.next().await? {
            tokio::task::coop::consume_budget().await;
            let form = (self.items.encoding, self.items.reader.has_rows());
            if let Some(kept) = self.filter.item(form, &item, &self.namespaces, &|_| true)? {
                return Ok(Some(kept));
            }
        }
        (self.on_listed)(self.items.rest().list()?.meta.version);
        Ok(None)
    }

    /// After the last item: what goes before and after items of so many bytes.
    fn ends(&self, size: usize) -> Result<(Vec<u8>, Vec<u8>)> {
        let empty = self.filter.rebuild(&self.items.rest(), None, &[])?;
        Ok(List::parse(self.items.encoding, &empty)?.ends(size)?)
    }
}

pub(super) async fn filter(
    read: &Read<'_>,
    filter: Filter,
    response: Response<Body>,
) -> Result<Response<Body>> {
    let items = Items::of(response).await?;
    // The list has its version by now, so these have every change before it.
    let namespaces = read.namespaces(None).await?;
    let is_yaml = filter.negotiated().is_yaml;
    let growth = if is_yaml { YAML_GROWTH } else { 1 };
    let mut list = Filtered {
        filter,
        items,
        on_listed: Box::new(read.on_listed(&namespaces)),
        namespaces,
    };
    let (mut kept, mut size, mut charge) = (Vec::new(), 0, read.request.charge());
    while size < MAX_WHOLE || is_yaml {
        let Some(item) = list.next().await? else {
            return Ok(list.filter.list_of(&list.items.rest(), None, &kept)?);
        };
        size += item.len();
        charge.grow(item.len() * growth).await?;
        kept.push(item);
    }
    let mut head = list.items.head.clone();
    head.headers.remove(CONTENT_LENGTH);
    let body = match list.items.encoding {
        Encoding::Json => json(list, kept),
        Encoding::Protobuf => protobuf(list, kept, charge).await?,
    };
    Ok(Response::from_parts(head, body))
}

fn json(mut list: Filtered, first: Vec<Vec<u8>>) -> Body {
    let mut chunk = [list.items.reader.opening(), &first.join(&b","[..])].concat();
    body::stream::<ApiError>(async_stream::try_stream! {
        while let Some(item) = list.next().await? {
            if chunk.len() >= CHUNK {
                yield std::mem::take(&mut chunk).into();
            }
            chunk.push(b',');
            chunk.extend(item);
        }
        yield [chunk, list.ends(0)?.1].concat().into();
    })
}

async fn protobuf(mut list: Filtered, first: Vec<Vec<u8>>, mut charge: Charge) -> Result<Body> {
    let (mut chunks, mut chunk) = (VecDeque::<Bytes>::new(), Vec::new());
    (first.into_iter()).for_each(|item| proto::put_bytes(&mut chunk, ITEMS, &item));
    while let Some(item) = list.next().await? {
        charge.grow(item.len()).await?;
        if chunk.len() >= CHUNK {
            chunks.push_back(std::mem::take(&mut chunk).into_boxed_slice().into());
        }
        proto::put_bytes(&mut chunk, ITEMS, &item);
    }
    chunks.push_back(chunk.into());
    let (head, tail) = list.ends(chunks.iter().map(Bytes::len).sum())?;
    chunks.push_front(head.into());
    chunks.push_back(tail.into());
    let sent = chunks.into_iter().map(move |chunk| {
        charge.shrink(chunk.len());
        Ok::<_, ApiError>(chunk)
    });
    Ok(body::stream(futures::stream::iter(sent)))
}
