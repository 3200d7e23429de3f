//! From the value of a label or a field to the objects that have it.

use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use itertools::{EitherOrBoth, Itertools};

use crate::selector::{Operator, Term};

pub(super) type Keys = OrdSet<Arc<str>>;

/// The objects that have one label or field, by its value.
#[derive(Clone, Debug, Default)]
pub(super) struct Postings {
    by_value: OrdMap<Arc<str>, Keys>,
    objects: usize,
}

impl Postings {
    pub fn update(&mut self, object: &Arc<str>, old: Option<&str>, new: Option<&str>) {
        if old == new {
            return;
        }
        if let Some(old) = old
            && let Some(keys) = self.by_value.get_mut(old)
        {
            self.objects -= usize::from(keys.remove(object).is_some());
            if keys.is_empty() {
                self.by_value.remove(old);
            }
        }
        if let Some(new) = new {
            match self.by_value.get_mut(new) {
                Some(keys) => drop(keys.insert(object.clone())),
                None => drop(self.by_value.insert(new.into(), Keys::unit(object.clone()))),
            }
            self.objects += 1;
        }
    }

    /// Sets that together hold just those of `total` objects that meet `term`, if the index can
    /// find them in fewer than `budget` steps.
    pub fn meeting(&self, term: &Term, total: usize, budget: usize) -> Option<Vec<&Keys>> {
        if let Some(values) = term.allowed() {
            let sets = values
                .iter()
                .filter_map(|value| self.by_value.get(value.as_str()));
            return Some(sets.collect());
        }
        let needs_unindexed = term.matches(None) && self.objects < total;
        if !needs_unindexed && term.operator == Operator::Absent {
            return Some(Vec::new());
        }
        (!needs_unindexed && self.by_value.len() < budget).then(|| {
            let matching = (self.by_value.iter()).filter(|(value, _)| term.matches(Some(value)));
            matching.map(|(_, keys)| keys).collect()
        })
    }
}

/// The postings of every key.
#[derive(Clone, Debug, Default)]
pub(super) struct Index(OrdMap<Arc<str>, Postings>);

impl Index {
    /// `entries` are sorted by key.
    pub fn update<'a, T: PartialEq, I: Iterator<Item = (&'a str, &'a str)>>(
        &mut self,
        object: &Arc<str>,
        [old, new]: [Option<&'a T>; 2],
        entries: impl Fn(&'a T) -> I,
    ) {
        // Most changes touch no label, and then no node of the index is copied.
        if old == new {
            return;
        }
        let [old, new] = [old, new].map(|side| side.into_iter().flat_map(&entries));
        for pair in old.merge_join_by(new, |a, b| a.0.cmp(b.0)) {
            let (key, old, new) = match pair {
                EitherOrBoth::Both(old, new) if old == new => continue,
                EitherOrBoth::Both((key, old), (_, new)) => (key, Some(old), Some(new)),
                EitherOrBoth::Left((key, old)) => (key, Some(old), None),
                EitherOrBoth::Right((key, new)) => (key, None, Some(new)),
            };
            if !self.0.contains_key(key) {
                self.0.insert(key.into(), Postings::default());
            }
            if let Some(postings) = self.0.get_mut(key) {
                postings.update(object, old, new);
                if postings.objects == 0 {
                    self.0.remove(key);
                }
            }
        }
    }

    /// `None` if no object has the key.
    pub fn get(&self, key: &str) -> Option<&Postings> {
        self.0.get(key)
    }
}
