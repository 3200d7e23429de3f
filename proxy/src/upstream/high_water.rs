//! For each resource, the newest state that this replica has shown or acknowledged to anyone.
//!
//! An answer that has no proof of freshness must not be older than that. Marks exist only for
//! stores that may give such answers, so nothing is recorded without `cache.maxStaleness`.

use std::collections::VecDeque;
use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use dashmap::DashMap;
use kubeveil_cache::Snapshot;
use moka::sync::Cache;
use parking_lot::Mutex;

/// Beyond this many, the oldest counts as a state of unknown version.
const MAX_GONE: usize = 64;
/// The apiserver gives a request 60 s, and a write whose reply was lost can land until then.
const IN_DOUBT: Duration = Duration::from_secs(65);
const MAX_IN_DOUBT: u64 = 50_000;

/// What a reply or an event has told of a resource.
#[derive(Clone, Copy)]
pub enum Shown<'a> {
    /// An object at this version.
    Version(u64),
    /// All that a store holds.
    State(&'a Snapshot),
    /// The object of this name is gone, or on its way.
    Gone(&'a str),
    /// Some state up to now.
    Unknown,
}

/// Why a snapshot is too old.
#[derive(Debug, PartialEq, Eq)]
pub enum Shortfall {
    /// An event that is on its way may mend it.
    Behind,
    NeedsProof,
}

pub struct HighWaterMark {
    /// That of its stores; empty for all.
    namespace: String,
    level: Mutex<Level>,
}

struct Level {
    version: u64,
    /// Of the state at `version`, where that is known. A quiet store that is behind only in its
    /// position shows by this that it has the same objects.
    digest: Option<u64>,
    raised_at: Instant,
    /// Only a proof that begins after this time covers all that has been shown.
    unknown_until: Option<Instant>,
    /// Namespace, name and time. Each matters only to a snapshot that still has the object.
    gone: VecDeque<(String, String, Instant)>,
}

impl Level {
    fn raise(&mut self, version: u64, digest: Option<u64>) {
        if version > self.version || (version == self.version && digest.is_some()) {
            (self.version, self.digest, self.raised_at) = (version, digest, Instant::now());
        }
    }

    fn needs_proof_after(&mut self, time: Instant) {
        self.unknown_until = self.unknown_until.max(Some(time));
    }
}

impl HighWaterMark {
    fn record(&self, namespace: &str, shown: Shown<'_>) {
        let (mut level, now) = (self.level.lock(), Instant::now());
        let (is_same_scope, is_wider) = (self.namespace == namespace, self.namespace.is_empty());
        match shown {
            _ if !(is_same_scope || is_wider || namespace.is_empty()) => {}
            Shown::State(it) if is_same_scope => level.raise(it.version(), Some(it.digest())),
            Shown::Version(version) if is_same_scope || is_wider => level.raise(version, None),
            Shown::Gone(name) => {
                (level.gone).push_back((namespace.to_owned(), name.to_owned(), now));
                if level.gone.len() > MAX_GONE
                    && let Some((.., at)) = level.gone.pop_front()
                {
                    level.needs_proof_after(at);
                }
            }
            _ => level.needs_proof_after(now),
        }
    }

    /// Records that `proven` has every write that finished before `began`.
    pub fn confirm(&self, proven: &Snapshot, began: Instant) {
        let mut level = self.level.lock();
        // A restored cluster goes back to lower versions.
        if level.raised_at < began {
            level.version = 0;
        }
        level.raise(proven.version(), Some(proven.digest()));
        level.unknown_until.take_if(|until| *until < began);
        level.gone.retain(|(.., at)| *at >= began);
    }

    /// The version at which `snapshot` may be shown.
    pub fn admit(&self, snapshot: &Snapshot) -> Result<u64, Shortfall> {
        let level = self.level.lock();
        if level.unknown_until.is_some() {
            return Err(Shortfall::NeedsProof);
        }
        if snapshot.version() < level.version && level.digest != Some(snapshot.digest()) {
            return Err(Shortfall::Behind);
        }
        let mut gone = level.gone.iter();
        match gone.any(|(namespace, name, _)| snapshot.get(namespace, name).is_some()) {
            true => Err(Shortfall::Behind),
            false => Ok(snapshot.version().max(level.version)),
        }
    }
}

pub struct HighWaterMarks {
    /// By resource. All its versions and representations share a mark.
    marks: DashMap<String, Vec<Weak<HighWaterMark>>>,
    /// Hashes of a writer and a resource. Nobody else has been told of such a write, and anyone can
    /// send one, so it raises no mark.
    in_doubt: Cache<u64, ()>,
    hasher: RandomState,
}

impl Default for HighWaterMarks {
    fn default() -> Self {
        let in_doubt = Cache::builder().max_capacity(MAX_IN_DOUBT);
        let in_doubt = in_doubt.eviction_policy(moka::policy::EvictionPolicy::lru());
        Self {
            marks: DashMap::new(),
            in_doubt: in_doubt.time_to_live(IN_DOUBT).build(),
            hasher: RandomState::new(),
        }
    }
}

/// Two groups serve the same Events, and a Binding changes its pod.
fn stored_as(resource: &str) -> &str {
    match resource {
        "events.events.k8s.io" => "events",
        "bindings" => "pods",
        _ => resource,
    }
}

impl HighWaterMarks {
    /// The mark is kept for as long as it is held. A new one admits nothing until it is confirmed.
    pub fn track(&self, resource: &str, namespace: &str) -> Arc<HighWaterMark> {
        self.marks.retain(|_, marks| {
            marks.retain(|it| it.strong_count() > 0);
            !marks.is_empty()
        });
        let mut marks = self
            .marks
            .entry(stored_as(resource).to_owned())
            .or_default();
        let known = (marks.iter().filter_map(Weak::upgrade)).find(|it| it.namespace == namespace);
        known.unwrap_or_else(|| {
            let level = Mutex::new(Level {
                version: 0,
                digest: None,
                raised_at: Instant::now(),
                unknown_until: Some(Instant::now()),
                gone: VecDeque::new(),
            });
            let namespace = namespace.to_owned();
            let mark = Arc::new(HighWaterMark { namespace, level });
            marks.push(Arc::downgrade(&mark));
            mark
        })
    }

    pub fn is_tracked(&self, resource: &str) -> bool {
        self.marks.contains_key(stored_as(resource))
    }

    /// Records a write that failed, and may happen all the same.
    pub fn record_doubt(&self, writer: impl Hash, resource: &str) {
        let key = self.hasher.hash_one((writer, stored_as(resource)));
        self.in_doubt.insert(key, ());
    }

    /// Whether such a write of `writer` can still land, so that its reads need a proof.
    pub fn is_in_doubt(&self, writer: impl Hash, resource: &str) -> bool {
        let key = self.hasher.hash_one((writer, stored_as(resource)));
        self.in_doubt.contains_key(&key)
    }

    /// Must come before a client can learn of `shown`, which is about `namespace` (empty for all).
    pub fn record(&self, resource: &str, namespace: &str, shown: Shown<'_>) {
        if let Some(marks) = self.marks.get(stored_as(resource)) {
            for mark in marks.iter().filter_map(Weak::upgrade) {
                mark.record(namespace, shown);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use kubeveil_cache::Ingest;
    use kubeveil_cache::wire::Encoding;

    use super::Shortfall::{Behind, NeedsProof};
    use super::*;

    /// Objects of the namespace `a`, each named as its version.
    fn state(version: u64, objects: &[u64]) -> Snapshot {
        let mut snapshot = Snapshot::default();
        for it in objects {
            let metadata = format!(r#""name":"{it}","namespace":"a","resourceVersion":"{it}""#);
            let json = format!(r#"{{"metadata":{{{metadata}}}}}"#);
            let object = Ingest::new(Encoding::Json, Vec::new(), None).object(json.as_bytes());
            snapshot.insert(Arc::new(object.unwrap()));
        }
        snapshot.at_version(version)
    }

    fn soon() -> Instant {
        Instant::now() + Duration::from_millis(1)
    }

    fn confirmed(namespace: &str) -> (HighWaterMarks, Arc<HighWaterMark>) {
        let marks = HighWaterMarks::default();
        let mark = marks.track("pods", namespace);
        assert_eq!(mark.admit(&state(10, &[5])), Err(NeedsProof));
        mark.confirm(&state(10, &[5]), soon());
        (marks, mark)
    }

    #[test]
    fn a_store_that_is_behind_only_in_its_position_answers_at_the_newest_version() {
        let (marks, mark) = confirmed("");
        assert_eq!(mark.admit(&state(7, &[5])), Ok(10));
        assert_eq!(mark.admit(&state(4, &[])), Err(Behind));
        marks.record("pods", "a", Shown::Version(12));
        assert_eq!(mark.admit(&state(10, &[5])), Err(Behind));
        assert_eq!(mark.admit(&state(12, &[5, 12])), Ok(12));
    }

    #[test]
    fn a_deleted_object_keeps_back_only_the_snapshots_that_have_it() {
        let (marks, mark) = confirmed("");
        marks.record("pods", "a", Shown::Gone("5"));
        assert_eq!(mark.admit(&state(10, &[5])), Err(Behind));
        assert_eq!(mark.admit(&state(11, &[])), Ok(11));
        (0..MAX_GONE).for_each(|_| marks.record("pods", "a", Shown::Gone("other")));
        assert_eq!(mark.admit(&state(11, &[])), Err(NeedsProof));
    }

    #[test]
    fn only_a_later_proof_covers_an_unknown_state() {
        let ((marks, mark), earlier, state) = (confirmed(""), Instant::now(), state(10, &[5]));
        marks.record("bindings", "a", Shown::Unknown);
        mark.confirm(&state, earlier);
        assert_eq!(mark.admit(&state), Err(NeedsProof));
        mark.confirm(&state, soon());
        assert_eq!(mark.admit(&state), Ok(10));
    }

    #[test]
    fn the_mark_of_a_namespace_minds_that_namespace_and_the_whole_cluster() {
        let ((marks, mark), state) = (confirmed("a"), state(10, &[5]));
        marks.record("pods", "b", Shown::Version(20));
        assert_eq!(mark.admit(&state), Ok(10));
        marks.record("pods", "", Shown::Unknown);
        assert_eq!(mark.admit(&state), Err(NeedsProof));
    }
}
