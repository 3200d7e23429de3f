//! All objects of a store at one resourceVersion.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, LazyLock};

use imbl::OrdMap;

use super::index::{Index, Postings};
use crate::fields::Fields;
use crate::{Computed, ComputedValue, Object, Pairs};

pub(super) type Shard = OrdMap<Arc<str>, Arc<Object>>;

/// The index of a computed label.
#[derive(Clone, Debug)]
pub(super) struct ComputedIndex {
    pub label: Arc<dyn Computed>,
    pub postings: Postings,
    /// How many objects hold a map or a list where the label wants a scalar.
    pub composites: usize,
}

impl ComputedIndex {
    pub fn update(&mut self, key: &Arc<str>, old: Option<&Object>, new: Option<&Object>) {
        let [old, new] = [old, new].map(|object| match object {
            Some(object) => object.computed(&*self.label),
            None => ComputedValue::Absent,
        });
        self.composites += usize::from(new == ComputedValue::Composite);
        self.composites -= usize::from(old == ComputedValue::Composite);
        self.postings.update(key, old.label(), new.label());
    }
}

/// Equal for two sets of a resource's objects that have the same names at the same versions,
/// whatever their form. Its key is secret, so no writer can make two sets share one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Digest(u64);

impl Digest {
    /// Adds `object` to the set, or takes it out again.
    pub fn toggle(&mut self, object: &Object) {
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        self.0 ^= HASHER.hash_one((object.key(), object.version()));
    }
}

/// A state of a resource, without its objects.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Watermark {
    /// Its resourceVersion.
    pub version: u64,
    /// Where it is known. A quiet store that is behind only in its version shows by this that it
    /// has the same objects.
    pub digest: Option<Digest>,
}

/// An immutable view. A clone shares all its structure, so it costs the same at any size.
#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub(super) version: u64,
    /// By `namespace/`, whose order is that of the keys inside. Cluster-scoped objects are at ``.
    pub(super) shards: OrdMap<Arc<str>, Shard>,
    pub(super) labels: Index,
    pub(super) fields: Index,
    pub(super) computed: Vec<ComputedIndex>,
    /// How often the store has replaced objects with another form of them.
    pub(super) replacements: u64,
    len: usize,
    bytes: usize,
    digest: Digest,
}

pub(super) fn shard_of(key: &str) -> &str {
    memchr::memchr(b'/', key.as_bytes()).map_or("", |slash| &key[..=slash])
}

impl Snapshot {
    /// The resourceVersion that it shows.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// The same objects, said to be the state at `version`.
    #[must_use]
    pub fn at_version(mut self, version: u64) -> Self {
        self.version = version;
        self
    }

    /// How many objects it holds.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it holds no object.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// That of its objects.
    pub fn digest(&self) -> Digest {
        self.digest
    }

    /// Its version and its digest.
    pub fn watermark(&self) -> Watermark {
        Watermark {
            version: self.version,
            digest: Some(self.digest),
        }
    }

    /// Whether it is that state or a later one.
    pub fn has_reached(&self, watermark: Watermark) -> bool {
        self.version >= watermark.version || watermark.digest == Some(self.digest)
    }

    /// About how much memory its objects and indexes take.
    pub fn bytes(&self) -> usize {
        const PER_COMPUTED_VALUE: usize = 128;
        self.bytes + self.computed.len() * self.len * PER_COMPUTED_VALUE
    }

    /// One object; `namespace` is empty for a cluster-scoped one.
    pub fn get(&self, namespace: &str, name: &str) -> Option<&Arc<Object>> {
        match namespace {
            "" => self.by_key(name),
            _ => self.by_key(&crate::object::key(namespace, name)),
        }
    }

    /// The object with this [key](Object::key).
    pub fn by_key(&self, key: &str) -> Option<&Arc<Object>> {
        self.shards.get(shard_of(key))?.get(key)
    }

    /// Every object, in list order.
    pub fn iter(&self) -> impl Iterator<Item = &Arc<Object>> {
        self.shards.values().flat_map(Shard::values)
    }

    /// The namespaces that hold an object.
    pub fn namespaces(&self) -> impl Iterator<Item = &str> {
        self.shards.keys().filter_map(|key| key.strip_suffix('/'))
    }

    /// Whether the computed label `key` is indexed and, if so, whether its source is a map or a
    /// list in some object.
    pub fn names_composite(&self, key: &str) -> Option<bool> {
        Some(self.computed_index(key)?.composites > 0)
    }

    pub(super) fn computed_index(&self, key: &str) -> Option<&ComputedIndex> {
        (self.computed.iter()).find(|index| &**index.label.key() == key)
    }

    /// Adds or replaces an object, and returns the one it replaced.
    pub fn insert(&mut self, object: Arc<Object>) -> Option<Arc<Object>> {
        let key = object.key();
        let old = match self.shards.get_mut(shard_of(key)) {
            Some(shard) => shard.insert(key.clone(), object.clone()),
            None => {
                let shard = Shard::unit(key.clone(), object.clone());
                self.shards.insert(shard_of(key).into(), shard);
                None
            }
        };
        self.reindex(key, old.as_deref(), Some(&object));
        old
    }

    pub(super) fn remove(&mut self, key: &str) -> Option<Arc<Object>> {
        let shard = self.shards.get_mut(shard_of(key))?;
        let old = shard.remove(key)?;
        if shard.is_empty() {
            self.shards.remove(shard_of(key));
        }
        self.reindex(old.key(), Some(&old), None);
        Some(old)
    }

    fn reindex(&mut self, key: &Arc<str>, old: Option<&Object>, new: Option<&Object>) {
        self.len = self.len + usize::from(new.is_some()) - usize::from(old.is_some());
        self.bytes = self.bytes + new.map_or(0, Object::size) - old.map_or(0, Object::size);
        let sides = [old, new];
        (sides.into_iter().flatten()).for_each(|object| self.digest.toggle(object));
        (self.labels).update(key, sides.map(|it| it.map(Object::labels)), Pairs::iter);
        (self.fields).update(key, sides.map(|it| it.map(Object::fields)), Fields::iter);
        for index in &mut self.computed {
            index.update(key, old, new);
        }
    }
}
