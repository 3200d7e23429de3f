//! Selecting a page from a snapshot, by the cheapest way that its indexes offer.

use std::ops::Bound::{self, Excluded, Included, Unbounded};
use std::sync::Arc;

use itertools::Itertools;

use super::index::Keys;
use super::snapshot::{Shard, Snapshot, shard_of};
use crate::Object;
use crate::selector::{NAME_FIELD, NAMESPACE_FIELD, Selector};

/// Reaching an object through an index costs about as much as scanning this many.
const LOOKUP_COST: usize = 3;

/// Some of the objects that a selector matches, in list order.
#[derive(Debug, Default)]
pub struct Page {
    /// The objects.
    pub objects: Vec<Arc<Object>>,
    /// Whether more match after the last.
    pub more: bool,
}

type Objects<'a> = Box<dyn Iterator<Item = &'a Arc<Object>> + 'a>;

impl Snapshot {
    /// Up to `limit` objects that match, from those whose key sorts after `after`.
    pub fn select(&self, selector: &Selector, after: Option<&str>, limit: Option<usize>) -> Page {
        let shards = self.shards_in_scope(selector);
        let start = after.map_or(Unbounded, Excluded);
        let mut matching = (self.candidates(selector, shards.as_deref(), start))
            .filter(|object| selector.matches_terms(object));
        let page = matching.by_ref().take(limit.unwrap_or(usize::MAX));
        Page {
            objects: page.cloned().collect(),
            more: limit.is_some() && matching.next().is_some(),
        }
    }

    /// How many objects of `namespace` (empty for all) sort after the key `after`.
    pub fn count_after(&self, namespace: &str, after: &str) -> usize {
        let own = shard_of(after);
        let later = |shard: &Shard| shard.range::<_, str>((Excluded(after), Unbounded)).count();
        let in_own = self.shards.get(own).map_or(0, later);
        if !namespace.is_empty() {
            return in_own;
        }
        let others = self.shards.range::<_, str>((Excluded(own), Unbounded));
        in_own + others.map(|(_, shard)| shard.len()).sum::<usize>()
    }

    /// `None` for all of them.
    fn shards_in_scope(&self, selector: &Selector) -> Option<Vec<(&Arc<str>, &Shard)>> {
        let shard = |namespace: &str| {
            let prefix = crate::object::key(namespace, "");
            self.shards.get_key_value(prefix.as_str())
        };
        let Some(namespaces) = &selector.namespaces else {
            let required = selector.required_field(NAMESPACE_FIELD)?;
            return Some(shard(required).into_iter().collect());
        };
        let mut shards: Vec<_> = namespaces.iter().filter_map(|name| shard(name)).collect();
        shards.sort_unstable_by_key(|(prefix, _)| *prefix);
        shards.dedup_by_key(|(prefix, _)| *prefix);
        Some(shards)
    }

    /// In order, at least the objects in scope and after `start` that meet the terms.
    fn candidates<'a>(
        &'a self,
        selector: &'a Selector,
        scope: Option<&'a [(&'a Arc<str>, &'a Shard)]>,
        start: Bound<&'a str>,
    ) -> Objects<'a> {
        let shards = || -> Box<dyn Iterator<Item = (&'a Arc<str>, &'a Shard)> + 'a> {
            match (scope, start) {
                (Some(scope), _) => Box::new(scope.iter().copied()),
                (None, Excluded(key)) => {
                    let from = (Included(shard_of(key)), Unbounded);
                    Box::new(self.shards.range::<_, str>(from))
                }
                (None, _) => Box::new(self.shards.iter()),
            }
        };
        if let Some(name) = selector.required_field(NAME_FIELD) {
            let named = shards()
                .filter_map(move |(prefix, shard)| shard.get([prefix, name].concat().as_str()));
            return Box::new(named.filter(move |object| match start {
                Excluded(after) => &**object.key() > after,
                _ => true,
            }));
        }
        let in_scope = scope.map_or(self.len(), |all| all.iter().map(|(_, s)| s.len()).sum());
        let Some(sets) = self.smallest_cover(selector, in_scope / LOOKUP_COST) else {
            let scan = move |(_, shard): (_, &'a Shard)| shard.range::<_, str>((start, Unbounded));
            return Box::new(shards().flat_map(scan).map(|(_, object)| object));
        };
        let keys = (sets.into_iter())
            .map(|set| set.range::<_, str>((start, Unbounded)))
            .kmerge();
        let is_in_scope = move |key: &&Arc<str>| {
            let find = |all: &[(&Arc<str>, _)]| all.binary_search_by_key(&shard_of(key), |s| s.0);
            scope.is_none_or(|all| find(all).is_ok())
        };
        Box::new(keys.filter(is_in_scope).filter_map(|key| self.by_key(key)))
    }

    /// The postings of the most selective term, if they hold at most `budget` objects.
    fn smallest_cover(&self, selector: &Selector, mut budget: usize) -> Option<Vec<&Keys>> {
        let total = self.len();
        let labels = (selector.labels.iter()).map(|term| (term, self.labels.get(&term.key)));
        let fields = (selector.fields.iter())
            .filter(|term| term.key != NAME_FIELD && term.key != NAMESPACE_FIELD)
            .map(|term| (term, self.fields.get(&term.key)));
        let computed = selector.computed.iter().filter_map(|(label, term)| {
            Some((term, Some(&self.computed_index(label.key())?.postings)))
        });
        let mut terms: Vec<_> = labels.chain(fields).chain(computed).collect();
        // Terms that list their values are cheap to look up, and lower the budget for the rest.
        terms.sort_by_key(|(term, _)| term.allowed().is_none());
        let mut best = None;
        for (term, postings) in terms {
            let sets = match postings {
                Some(postings) => postings.candidates(term, total, budget),
                None => (!term.matches(None)).then(Vec::new),
            };
            let size = sets.iter().flatten().map(|set| set.len()).sum();
            if sets.is_some() && size <= budget {
                (best, budget) = (sets, size);
            }
        }
        best
    }
}
