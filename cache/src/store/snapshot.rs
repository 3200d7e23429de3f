//! All objects of a store at one resourceVersion.

use std::cmp::Ordering;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, LazyLock};
use std::time::Instant;

use imbl::OrdMap;
use itertools::{EitherOrBoth, Itertools};

use super::index::Index;
use crate::Object;
use crate::memory::{self, Clones};
use crate::selector::{Subject, Term};

pub(super) type Shard = OrdMap<Arc<str>, Arc<Object>>;

/// A shard's name, its entry, and the first node of its tree.
const SHARD_BYTES: usize = 512;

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
    pub(super) indexes: Arc<Vec<Index>>,
    /// How many objects each whole one stands for or is the dictionary of, by its address.
    whole: OrdMap<usize, usize>,
    /// The highest version that any of its objects has had.
    pub(super) newest: u64,
    /// How often the store has replaced objects with another form of them.
    pub(super) replacements: u64,
    len: usize,
    bytes: usize,
    digest: Digest,
    pub(super) clones: Clones,
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        if self.clones.leave() {
            let shards = std::mem::take(&mut self.shards);
            memory::free(self.len, move || drop(shards));
        }
    }
}

/// Never the literal `""`, whose dangling pointer sends `memcmp` on a slow path of the processor.
pub(super) fn shard_of(key: &str) -> &str {
    memchr::memchr(b'/', key.as_bytes()).map_or(&key[..0], |slash| &key[..=slash])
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

    /// About how much memory its objects take, with their dictionaries.
    pub fn bytes(&self) -> usize {
        self.bytes + self.shards.len() * SHARD_BYTES
    }

    /// About how much memory its indexes take.
    pub fn index_bytes(&self) -> usize {
        self.indexes.iter().map(|it| it.bytes(self.len)).sum()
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
        let mut computed = self.indexes.iter().filter(|it| it.key.is_computed());
        Some(computed.find(|it| it.key.key == key)?.composites > 0)
    }

    /// The index for `term`. Asking counts as a use of it.
    pub(super) fn index(&self, subject: &Subject, term: &Term) -> Option<&Index> {
        let index = self.indexes.iter().find(|it| it.key.is_of(subject, term))?;
        *index.used_at.lock() = Instant::now();
        Some(index)
    }

    /// Each object that differs in `later`, before and after. One that they share is not read.
    pub(super) fn differences<'a>(
        &'a self,
        later: &'a Self,
    ) -> impl Iterator<Item = (Option<&'a Arc<Object>>, Option<&'a Arc<Object>>)> {
        let order = |a: &&Arc<Object>, b: &&Arc<Object>| match Arc::ptr_eq(a, b) {
            true => Ordering::Equal,
            false => a.key().cmp(b.key()),
        };
        let pairs = self.iter().merge_join_by(later.iter(), order);
        pairs
            .map(EitherOrBoth::left_and_right)
            .filter(|pair| match pair {
                // A restored cluster gives the same version to other objects.
                (Some(old), Some(new)) => {
                    !Arc::ptr_eq(old, new)
                        && (old.version() != new.version() || old.item() != new.item())
                }
                _ => true,
            })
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
        self.newest = self.newest.max(object.version());
        self.follow([old.as_deref(), Some(&object)]);
        old
    }

    pub(super) fn remove(&mut self, key: &str) -> Option<Arc<Object>> {
        let shard = self.shards.get_mut(shard_of(key))?;
        let old = shard.remove(key)?;
        if shard.is_empty() {
            self.shards.remove(shard_of(key));
        }
        self.follow([Some(&old), None]);
        Some(old)
    }

    /// Brings all but the shards up to the change of one object.
    fn follow(&mut self, sides: [Option<&Object>; 2]) {
        let [old, new] = sides;
        self.len = self.len + usize::from(new.is_some()) - usize::from(old.is_some());
        (sides.into_iter().flatten()).for_each(|object| self.digest.toggle(object));
        self.count_bytes(sides);
        // Most changes touch no index, and then none is copied.
        if self.indexes.iter().any(|it| it.key.differs(sides)) {
            for index in Arc::make_mut(&mut self.indexes) {
                index.update(sides);
            }
        }
    }

    /// A whole object counts once, whether it is in the snapshot, is a dictionary there, or both.
    fn count_bytes(&mut self, sides: [Option<&Object>; 2]) {
        let compressed = sides.map(|it| it.filter(|it| it.dictionary().is_some()));
        let [freed, added] = compressed.map(|it| it.map_or(0, Object::size));
        self.bytes = self.bytes + added - freed;
        let [old, new] = sides.map(|it| it.map(|it| it.dictionary().unwrap_or(it)));
        let address = |object: &Object| std::ptr::from_ref(object).addr();
        if old.map(address) == new.map(address) {
            return;
        }
        if let Some(new) = new {
            match self.whole.get_mut(&address(new)) {
                Some(users) => *users += 1,
                None => {
                    self.whole.insert(address(new), 1);
                    self.bytes += new.size();
                }
            }
        }
        if let Some(old) = old {
            match self.whole.get_mut(&address(old)) {
                Some(users @ 2..) => *users -= 1,
                _ => {
                    self.whole.remove(&address(old));
                    self.bytes -= old.size();
                }
            }
        }
    }
}
