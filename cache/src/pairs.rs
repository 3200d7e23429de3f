//! A small sorted map of strings in two allocations.

use itertools::{EitherOrBoth, Itertools};

/// Labels or annotations. Sorted by key.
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

    /// These pairs with `changes`, which are sorted by key, applied. `None` removes a key.
    pub fn changed<'a>(
        &'a self,
        changes: impl Iterator<Item = (&'a str, Option<&'a str>)>,
    ) -> impl Iterator<Item = (&'a str, &'a str)> {
        self.iter()
            .merge_join_by(changes, |old, new| old.0.cmp(new.0))
            .filter_map(|pair| match pair {
                EitherOrBoth::Left(kept) => Some(kept),
                EitherOrBoth::Right((key, value)) | EitherOrBoth::Both(_, (key, value)) => {
                    Some((key, value?))
                }
            })
    }

    pub(crate) fn len(&self) -> usize {
        self.ends.len()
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
