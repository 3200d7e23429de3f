//! A small sorted map of strings in two allocations.

use itertools::{EitherOrBoth, Itertools};

/// Labels, annotations or selectable fields. Sorted by key.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pairs {
    text: Box<str>,
    /// Where each key and its value end in `text`.
    ends: Box<[(u32, u32)]>,
}

impl Pairs {
    /// The value of `key`.
    pub fn get(&self, key: &str) -> Option<&str> {
        let mut start = 0;
        for &(key_end, end) in &self.ends {
            if self.text.as_bytes().get(start..key_end as usize) == Some(key.as_bytes()) {
                return self.text.get(key_end as usize..end as usize);
            }
            start = end as usize;
        }
        None
    }

    /// Every key with its value.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.ends.iter().scan(0, |start, &(key_end, end)| {
            let (key_end, end) = (key_end as usize, end as usize);
            let key = self.text.get(std::mem::replace(start, end)..key_end)?;
            Some((key, self.text.get(key_end..end)?))
        })
    }

    /// Leaves out the pairs that `shared` has too, if it has every key of that. Returns whether so.
    pub(crate) fn share(&mut self, shared: &Self) -> bool {
        let mut own = Vec::new();
        for pair in self
            .iter()
            .merge_join_by(shared.iter(), |a, b| a.0.cmp(b.0))
        {
            match pair {
                EitherOrBoth::Right(_) => return false,
                EitherOrBoth::Both(pair, other) if pair == other => {}
                EitherOrBoth::Left(pair) | EitherOrBoth::Both(pair, _) => own.push(pair),
            }
        }
        *self = own.into_iter().collect();
        true
    }

    /// These pairs, and those of `shared` that have other keys.
    pub(crate) fn over<'a>(&'a self, shared: Option<&'a Self>) -> SharedPairs<'a> {
        SharedPairs { own: self, shared }
    }

    pub(crate) fn heap_size(&self) -> usize {
        self.text.len() + size_of_val(&*self.ends)
    }
}

impl<K: AsRef<str>, V: AsRef<str>> FromIterator<(K, V)> for Pairs {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        let mut pairs: Vec<_> = pairs.into_iter().collect();
        pairs.sort_by(|a, b| a.0.as_ref().cmp(b.0.as_ref()));
        pairs.dedup_by(|a, b| a.0.as_ref() == b.0.as_ref());
        let size = |(key, value): &(K, V)| key.as_ref().len() + value.as_ref().len();
        let mut text = String::with_capacity(pairs.iter().map(size).sum());
        let mut push = |part: &str| {
            text.push_str(part);
            u32::try_from(text.len()).unwrap_or(u32::MAX)
        };
        let ends = pairs
            .iter()
            .map(|(key, value)| (push(key.as_ref()), push(value.as_ref())))
            .collect();
        let text = text.into_boxed_str();
        Self { text, ends }
    }
}

/// The labels or the fields of an object, which it may share with another. Sorted by key.
#[derive(Clone, Copy, Debug)]
pub struct SharedPairs<'a> {
    own: &'a Pairs,
    shared: Option<&'a Pairs>,
}

impl<'a> SharedPairs<'a> {
    /// The value of `key`.
    pub fn get(self, key: &str) -> Option<&'a str> {
        self.own.get(key).or_else(|| self.shared?.get(key))
    }

    /// Every key with its value.
    pub fn iter(self) -> impl Iterator<Item = (&'a str, &'a str)> {
        let own = self.own.iter().map(|(key, value)| (key, Some(value)));
        changed(self.shared.into_iter().flat_map(Pairs::iter), own)
    }

    /// These pairs with `changes`, which are sorted by key, applied. `None` removes a key.
    pub fn changed(
        self,
        changes: impl Iterator<Item = (&'a str, Option<&'a str>)>,
    ) -> impl Iterator<Item = (&'a str, &'a str)> {
        changed(self.iter(), changes)
    }
}

fn changed<'a>(
    pairs: impl Iterator<Item = (&'a str, &'a str)>,
    changes: impl Iterator<Item = (&'a str, Option<&'a str>)>,
) -> impl Iterator<Item = (&'a str, &'a str)> {
    pairs
        .merge_join_by(changes, |old, new| old.0.cmp(new.0))
        .filter_map(|pair| match pair {
            EitherOrBoth::Left(kept) => Some(kept),
            EitherOrBoth::Right((key, value)) | EitherOrBoth::Both(_, (key, value)) => {
                Some((key, value?))
            }
        })
}
