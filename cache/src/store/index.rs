//! From the value of one label or field to the objects that have it.

use std::sync::Arc;
use std::time::Instant;

use imbl::{OrdMap, OrdSet};
use parking_lot::Mutex;

use crate::memory::{self, Clones};
use crate::selector::{Operator, Subject, Term};
use crate::{ComputedValue, Object};

pub(super) type Keys = OrdSet<Arc<str>>;

/// The label or the field that an index is of.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct IndexKey {
    pub(super) subject: Subject,
    pub(super) key: String,
}

impl IndexKey {
    pub(super) fn of(subject: &Subject, term: &Term) -> Self {
        let (subject, key) = (subject.clone(), term.key.clone());
        Self { subject, key }
    }

    pub(super) fn is_of(&self, subject: &Subject, term: &Term) -> bool {
        self.key == term.key && self.subject == *subject
    }

    pub(super) fn is_computed(&self) -> bool {
        matches!(self.subject, Subject::Computed(_))
    }

    pub(super) fn differs(&self, [old, new]: [Option<&Object>; 2]) -> bool {
        let (Some(old), Some(new), false) = (old, new, self.is_computed()) else {
            return true;
        };
        self.subject.stored_value(old, &self.key) != self.subject.stored_value(new, &self.key)
    }
}

#[derive(Clone, Debug)]
pub(super) struct Index {
    pub key: Arc<IndexKey>,
    /// The same for all its clones.
    pub used_at: Arc<Mutex<Instant>>,
    /// How many objects hold a map or a list where a computed label wants a scalar.
    pub composites: usize,
    by_value: OrdMap<Arc<str>, Keys>,
    objects: usize,
    clones: Clones,
}

impl Index {
    pub fn new(key: IndexKey) -> Self {
        Self {
            key: key.into(),
            used_at: Arc::new(Mutex::new(Instant::now())),
            composites: 0,
            by_value: OrdMap::new(),
            objects: 0,
            clones: Clones::default(),
        }
    }

    /// Follows the change of one object, which may lack one of its sides.
    pub fn update(&mut self, [old, new]: [Option<&Object>; 2]) {
        let Some(object) = old.or(new).map(Object::key) else {
            return;
        };
        let IndexKey { subject, key } = &*self.key.clone();
        let Subject::Computed(label) = subject else {
            let [old, new] = [old, new].map(|it| subject.stored_value(it?, key));
            return self.move_key(object, old, new);
        };
        let [old, new] = [old, new].map(|it| it.map(|it| it.computed(&**label)));
        self.composites += usize::from(new == Some(ComputedValue::Composite));
        self.composites -= usize::from(old == Some(ComputedValue::Composite));
        let [old, new] = [&old, &new].map(|it| it.as_ref()?.label());
        self.move_key(object, old, new);
    }

    fn move_key(&mut self, object: &Arc<str>, old: Option<&str>, new: Option<&str>) {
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

    /// Whether no object has the key.
    pub fn is_empty(&self) -> bool {
        self.objects == 0
    }

    /// About how much memory it takes, in a store of `total` objects.
    pub fn bytes(&self, total: usize) -> usize {
        /// A key in a half-full tree.
        const PER_OBJECT: usize = 48;
        /// Its text, its entry, and the first node of its own tree.
        const PER_VALUE: usize = 400;
        /// Every object remembers its value.
        const PER_COMPUTED: usize = 96;
        self.objects * PER_OBJECT
            + self.by_value.len() * PER_VALUE
            + usize::from(self.key.is_computed()) * total * PER_COMPUTED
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

impl Drop for Index {
    fn drop(&mut self) {
        if self.clones.leave() {
            let by_value = std::mem::take(&mut self.by_value);
            memory::free(self.objects, move || drop(by_value));
        }
    }
}
