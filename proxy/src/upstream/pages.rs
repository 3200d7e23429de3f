//! Reading a list page by page.

use async_stream::try_stream;
use bytes::Bytes;
use futures::stream::BoxStream;
use kubeveil_cache::wire::{List, Malformed};

use super::{Collection, Form, Items, Result, Upstream};
use crate::memory;
use crate::request::Query;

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

pub enum Part {
    /// Those that have arrived together.
    Items(Vec<Bytes>),
    /// With the kind and the apiVersion of the list.
    EndOfPage(EndOfPage, (String, String)),
}

#[derive(Clone, Copy, Debug)]
pub struct EndOfPage {
    pub version: u64,
    /// How many objects follow. The apiserver says that only of a list without a selector.
    pub remaining: usize,
    pub is_last: bool,
}

impl Upstream {
    /// A list with the proxy's own rights. Its first page has `size` objects, or else a few.
    pub fn pages(
        &self,
        (collection, form): (Collection, Form),
        mut query: Query,
        size: Option<usize>,
    ) -> BoxStream<'_, Result<Part>> {
        let (mut size, mut read) = (size.unwrap_or(MIN_PAGE), 0);
        Box::pin(try_stream! {
            loop {
                let outgoing = collection.request(form, &query.with("limit", &size.to_string()));
                let mut items = Items::of(self.open_own(outgoing).await?).await?;
                (items.encoding == collection.encoding).then_some(()).ok_or(Malformed("list"))?;
                let (mut count, mut bytes) = (0, 0);
                while let Some(first) = items.next().await? {
                    let mut arrived = vec![first];
                    while let Some(item) = items.reader.pop()? {
                        arrived.push(item);
                    }
                    memory::check();
                    count += arrived.len();
                    bytes += arrived.iter().map(Bytes::len).sum::<usize>();
                    yield Part::Items(arrived);
                }
                let reply = items.rest();
                let list = reply.list().ok().filter(|it| it.meta.version != 0);
                let List { kind, api_version, meta, .. } = list.ok_or(Malformed("list"))?;
                let (remaining, is_last) = (meta.remaining.unwrap_or(0) as usize, meta.next.is_empty());
                let end = EndOfPage { version: meta.version, remaining, is_last };
                yield Part::EndOfPage(end, (kind.into_owned(), api_version.into_owned()));
                if is_last {
                    break;
                }
                read += count;
                size = next_page_size(count, bytes, remaining.saturating_add(read));
                // The token holds the version.
                query = query.without(&["resourceVersion", "resourceVersionMatch"]);
                query = query.with("continue", &meta.next);
            }
        })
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
