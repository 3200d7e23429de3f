//! Reading a list page by page.

use kubeveil_cache::wire::{List, Malformed};

use super::StoreKey;
use crate::base::request::Query;
use crate::client::{ClientError, Credentials, Reply, Upstream};

const MIN_PAGE: usize = 200;
/// Each page costs the apiserver a walk of all that is left, so a larger list gets no more pages
/// than this, but larger ones.
const PAGES: usize = 16;
/// Pages keep the memory that a fill takes, here and in the apiserver, near the store's own.
const MAX_PAGE_BYTES: usize = 16 << 20;

/// The size of the page after one of `objects` in `bytes`, in a list of at least `total`.
fn next_page_size(objects: usize, bytes: usize, total: usize) -> usize {
    let object_size = bytes.checked_div(objects).unwrap_or(0);
    let fitting = MAX_PAGE_BYTES / object_size.clamp(1, MAX_PAGE_BYTES);
    (total / PAGES).max(MIN_PAGE).max(objects).min(fitting)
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
    pub async fn read<E: From<ClientError>>(
        self,
        mut on_page: impl FnMut(&Reply, &List<'_>) -> Result<(), E>,
    ) -> Result<u64, E> {
        let (mut query, mut size, mut read) = (self.query, self.size, 0);
        loop {
            query = query.with("limit", &size.to_string());
            let outgoing = self.key.request(self.namespace, &query);
            let reply = match self.caller {
                Some(caller) => self.upstream.fetch(caller, outgoing).await,
                None => self.upstream.fetch_own(outgoing).await,
            };
            let reply = match reply {
                // These objects are far larger than those before them.
                Err(ClientError::TooLarge) if size > 1 => {
                    size = size.div_ceil(16);
                    continue;
                }
                reply => reply?.success()?,
            };
            let list = reply.list().map_err(ClientError::from)?;
            if reply.encoding() != Ok(self.key.encoding) || list.meta.version == 0 {
                return Err(ClientError::from(Malformed("list")).into());
            }
            on_page(&reply, &list)?;
            if list.meta.next.is_empty() {
                return Ok(list.meta.version);
            }
            read += list.items.len();
            // The apiserver says how many remain only of a list without a selector.
            let total = read.saturating_add(list.meta.remaining.unwrap_or(0) as usize);
            size = next_page_size(list.items.len(), reply.body.len(), total);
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
