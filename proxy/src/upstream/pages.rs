//! Reading a list page by page.

use std::ops::Deref;

use bytes::Bytes;
use kubeveil_cache::wire::Malformed;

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

/// A list with the proxy's own rights.
pub struct Pages<U> {
    upstream: U,
    collection: Collection,
    form: Form,
    /// That of the next page, if there is one.
    query: Option<Query>,
    size: usize,
    /// The page that is being read, with the number and the bytes of its items so far.
    page: Option<(Items, usize, usize)>,
    read: usize,
}

impl<U: Deref<Target = Upstream>> Pages<U> {
    pub fn new(upstream: U, collection: Collection, form: Form, query: Query) -> Self {
        Self {
            upstream,
            collection,
            form,
            query: Some(query),
            size: MIN_PAGE,
            page: None,
            read: 0,
        }
    }

    pub fn beginning_with(self, size: usize) -> Self {
        Self { size, ..self }
    }

    /// `None` after the last page.
    pub async fn next(&mut self) -> Result<Option<Part>> {
        let Some(query) = &self.query else {
            return Ok(None);
        };
        let (items, count, bytes) = match &mut self.page {
            Some(page) => page,
            None => {
                let query = query.with("limit", &self.size.to_string());
                let outgoing = self.collection.request(self.form, &query);
                let items = Items::of(self.upstream.open_own(outgoing).await?).await?;
                if items.encoding != self.collection.encoding {
                    return Err(Malformed("list").into());
                }
                self.page.insert((items, 0, 0))
            }
        };
        let mut arrived = Vec::from_iter(items.next().await?);
        while let Some(item) = items.reader.pop()? {
            arrived.push(item);
        }
        memory::check();
        if !arrived.is_empty() {
            *count += arrived.len();
            *bytes += arrived.iter().map(Bytes::len).sum::<usize>();
            return Ok(Some(Part::Items(arrived)));
        }
        let reply = items.rest();
        let list = reply.list().ok().filter(|it| it.meta.version != 0);
        let list = list.ok_or(Malformed("list"))?;
        let end = EndOfPage {
            version: list.meta.version,
            remaining: list.meta.remaining.unwrap_or(0) as usize,
            is_last: list.meta.next.is_empty(),
        };
        self.read += *count;
        self.size = next_page_size(*count, *bytes, self.read.saturating_add(end.remaining));
        // The token holds the version.
        let next = query.without(&["resourceVersion", "resourceVersionMatch"]);
        self.query = (!end.is_last).then(|| next.with("continue", &list.meta.next));
        self.page = None;
        let type_meta = (list.kind.into_owned(), list.api_version.into_owned());
        Ok(Some(Part::EndOfPage(end, type_meta)))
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
