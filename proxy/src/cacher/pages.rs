//! Reading a list page by page.

use kubeveil_cache::wire::{List, Malformed};

use super::StoreKey;
use crate::memory;
use crate::request::Query;
use crate::upstream::{Credentials, Items, Reply, Upstream, UpstreamError};

const MIN_PAGE: usize = 200;
/// Each page costs the apiserver a walk of all that is left, so a larger list gets no more pages
/// than this, but larger ones.
const PAGES: usize = 16;
/// Pages bound the memory that a fill takes in the apiserver. Here, items are read as they come.
const MAX_PAGE_BYTES: usize = 16 << 20;

/// The size of the page after one of `objects` in `bytes`, in a list of at least `total`.
fn next_page_size(objects: usize, bytes: usize, total: usize) -> usize {
    let object_size = bytes.checked_div(objects).unwrap_or(0);
    let fitting = MAX_PAGE_BYTES / object_size.clamp(1, MAX_PAGE_BYTES);
    (total / PAGES).max(MIN_PAGE).max(objects).min(fitting)
}

pub enum Part<'a> {
    Item(&'a [u8]),
    /// All of a page but its items, which came before it.
    EndOfPage(&'a Reply, &'a List<'a>),
}

pub struct Pages<'a> {
    pub upstream: &'a Upstream,
    pub key: &'a StoreKey,
    /// Whose rights are used, if not the proxy's.
    pub caller: Option<&'a Credentials>,
    /// Empty for all that the store holds.
    pub namespace: &'a str,
    pub query: Query,
    /// Of the first page.
    pub size: usize,
}

impl<'a> Pages<'a> {
    /// All that a store holds, as the proxy.
    pub fn of(upstream: &'a Upstream, key: &'a StoreKey) -> Self {
        Self {
            upstream,
            key,
            caller: None,
            namespace: "",
            query: Query::default(),
            size: MIN_PAGE,
        }
    }

    /// Returns the list's version.
    pub async fn read<E: From<UpstreamError>>(
        self,
        mut on_part: impl FnMut(Part<'_>) -> Result<(), E>,
    ) -> Result<u64, E> {
        let (mut query, mut size, mut read) = (self.query, self.size, 0_usize);
        loop {
            query = query.with("limit", &size.to_string());
            let outgoing = self.key.request(self.namespace, &query);
            let response = match self.caller {
                Some(caller) => self.upstream.open(caller, outgoing).await?,
                None => self.upstream.open_own(outgoing).await?,
            };
            let (mut items, mut count, mut bytes) = (Items::of(response).await?, 0, 0);
            if items.encoding != self.key.encoding {
                return Err(UpstreamError::from(Malformed("list")).into());
            }
            while let Some(item) = items.next().await? {
                on_part(Part::Item(&item))?;
                (count, bytes) = (count + 1, bytes + item.len());
                memory::check();
            }
            let reply = items.rest();
            let list = reply.list().ok().filter(|it| it.meta.version != 0);
            let list = list.ok_or(UpstreamError::from(Malformed("list")))?;
            on_part(Part::EndOfPage(&reply, &list))?;
            if list.meta.next.is_empty() {
                return Ok(list.meta.version);
            }
            read += count;
            // The apiserver says how many remain only of a list without a selector.
            let total = read.saturating_add(list.meta.remaining.unwrap_or(0) as usize);
            size = next_page_size(count, bytes, total);
            // The token holds the version.
            query = (query.without(&["resourceVersion", "resourceVersionMatch"]))
                .with("continue", &list.meta.next);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_grow_with_the_list_until_their_bytes_are_the_bound() {
        for (objects, object_size, total, expected) in [
            (0, 0, 0, 200),
            (200, 1000, 1000, 200),
            (200, 1000, 100_000, 6250),
            (200, 1 << 20, 100_000, 16),
            (1, 64 << 20, 10, 1),
        ] {
            assert_eq!(
                next_page_size(objects, objects * object_size, total),
                expected
            );
        }
    }
}
