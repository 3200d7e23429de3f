//! The values of an object's selectable fields.

use std::sync::Arc;

/// Every object of a store has the same fields, so they share the names.
#[derive(Clone, Debug)]
pub(crate) struct Fields {
    /// Sorted.
    names: Arc<[String]>,
    text: Box<str>,
    /// Where each value ends in `text`.
    ends: Box<[u32]>,
}

impl PartialEq for Fields {
    fn eq(&self, other: &Self) -> bool {
        (Arc::ptr_eq(&self.names, &other.names) || self.names == other.names)
            && self.text == other.text
            && self.ends == other.ends
    }
}

impl Fields {
    /// Takes one value for each name.
    pub fn new<'a>(names: Arc<[String]>, values: impl Iterator<Item = &'a str>) -> Self {
        let values: Vec<_> = values.collect();
        let mut end = 0;
        let ends = values.iter().map(|value| {
            end += value.len();
            u32::try_from(end).unwrap_or(u32::MAX)
        });
        Self {
            names,
            ends: ends.collect(),
            text: values.concat().into(),
        }
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.value(self.names.iter().position(|it| it == name)?)
    }

    fn value(&self, position: usize) -> Option<&str> {
        let (end, before) = self.ends.get(..=position)?.split_last()?;
        self.text
            .get(*before.last().unwrap_or(&0) as usize..*end as usize)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        let names = self.names.iter().enumerate();
        names.map_while(|(position, name)| Some((name.as_str(), self.value(position)?)))
    }

    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn heap_size(&self) -> usize {
        self.text.len() + size_of_val(&*self.ends)
    }
}
