//! Selecting a page from a snapshot, by the cheapest way that its indexes offer.

use std::ops::Bound::{self, Excluded, Included, Unbounded};
use std::sync::Arc;

use itertools::Itertools;

use super::index::{Index, IndexKey, Keys};
use super::snapshot::{Shard, Snapshot, shard_of};
use crate::Object;
use crate::selector::{NAME_FIELD, NAMESPACE_FIELD, Selector, Subject, Term};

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

impl Page {
    /// Adds `object` if the page has fewer than `limit`, and returns whether it did.
    pub fn offer(&mut self, object: &Arc<Object>, limit: Option<usize>) -> bool {
        self.more = Some(self.objects.len()) == limit;
        if !self.more {
            self.objects.push(object.clone());
        }
        !self.more
    }
}

/// How far a scan has come, and what would have made it cheaper.
#[derive(Debug, Default)]
pub struct Scan {
    /// The key after which to go on, if its effort was used up.
    pub reached: Option<Arc<str>>,
    /// The key of the unindexed term that turned down most objects, and how many those were.
    pub(super) rejected: Option<(IndexKey, usize)>,
}

type Objects<'a> = Box<dyn Iterator<Item = &'a Arc<Object>> + 'a>;

impl Snapshot {
    /// Up to `limit` objects that match, from those whose key sorts after `after`.
    pub fn select(&self, selector: &Selector, after: Option<&str>, limit: Option<usize>) -> Page {
        let mut page = Page::default();
        self.scan(selector, after, usize::MAX, |object| {
            page.offer(object, limit)
        });
        page
    }

    /// Shows `visit` the objects that match after the key `after`, until it returns false or
    /// `effort` is used up. An object takes one unit, and four for each term that it is tested against.
    pub fn scan(
        &self,
        selector: &Selector,
        after: Option<&str>,
        effort: usize,
        mut visit: impl FnMut(&Arc<Object>) -> bool,
    ) -> Scan {
        let shards = self.shards_in_scope(selector);
        let start = after.map_or(Unbounded, Excluded);
        let mut open: Vec<_> = selector
            .terms()
            .filter(|it| !self.all_meet(&it.0, it.1))
            .collect();
        let candidates = self.candidates(selector, &mut open, shards.as_deref(), start);
        let most = effort / (1 + 4 * open.len());
        let (mut reached, mut rejected) = (None, vec![0; open.len()]);
        for (seen, object) in candidates.enumerate() {
            match (open.iter()).position(|(subject, term)| !subject.meets(object, term)) {
                Some(term) => rejected[term] += 1,
                None if visit(object) => {}
                None => break,
            }
            if seen >= most {
                reached = Some(object.key().clone());
                break;
            }
        }
        let wants_index = |subject: &Subject, term: &Term| match (subject, &*term.key) {
            (Subject::Field, NAME_FIELD | NAMESPACE_FIELD) => false,
            _ => self.index(subject, term).is_none(),
        };
        let rejected = (open.iter().zip(rejected))
            .filter(|((subject, term), count)| *count > 0 && wants_index(subject, term))
            .max_by_key(|(_, count)| *count)
            .map(|((subject, term), count)| (IndexKey::of(subject, term), count));
        Scan { reached, rejected }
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

    /// In order, at least the objects in scope and after `start` that meet the terms. A term that
    /// they are all known to meet is taken out of `open`: checking it would read cold memory.
    fn candidates<'a>(
        &'a self,
        selector: &'a Selector,
        open: &mut Vec<(Subject, &'a Term)>,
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
        let Some(sets) = self.take_most_selective(open, in_scope / LOOKUP_COST) else {
            let scan = move |(_, shard): (_, &'a Shard)| shard.range::<_, str>((start, Unbounded));
            return Box::new(shards().flat_map(scan).map(|(_, object)| object));
        };
        let keys = (sets.into_iter())
            .map(|set| set.range::<_, str>((start, Unbounded)))
            .kmerge();
        let mut current = None;
        Box::new(keys.filter_map(move |key| {
            let prefix = shard_of(key);
            current.take_if(|(known, _)| *known != prefix);
            let find = || match scope {
                Some(all) => Some(all[all.binary_search_by_key(&prefix, |it| it.0).ok()?].1),
                None => self.shards.get(prefix),
            };
            current.get_or_insert_with(|| (prefix, find())).1?.get(key)
        }))
    }

    fn all_meet(&self, subject: &Subject, term: &Term) -> bool {
        term.matches(None) && self.index(subject, term).is_some_and(Index::is_empty)
    }

    /// Removes the most selective term and returns exactly the keys that meet it, if they are at
    /// most `budget`.
    fn take_most_selective(
        &self,
        terms: &mut Vec<(Subject, &Term)>,
        mut budget: usize,
    ) -> Option<Vec<&Keys>> {
        // Terms that list their values are cheap to look up, and lower the budget for the rest.
        terms.sort_by_key(|(_, term)| term.allowed().is_none());
        let mut best = None;
        for (position, (subject, term)) in terms.iter().enumerate() {
            let index = self.index(subject, term);
            let sets = index.and_then(|it| it.meeting(term, self.len(), budget));
            let size = sets.iter().flatten().map(|set| set.len()).sum();
            if let Some(sets) = sets.filter(|_| size <= budget) {
                (best, budget) = (Some((position, sets)), size);
            }
        }
        let (position, sets) = best?;
        terms.remove(position);
        Some(sets)
    }
}
