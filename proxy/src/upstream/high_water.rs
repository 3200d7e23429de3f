//! For each resource, the newest state that this replica has shown or acknowledged to anyone.
//!
//! An answer that has no proof of freshness must not be older than that. Marks exist only for
//! stores that may give such answers, so nothing is recorded without `cache.maxStaleness`.

use std::collections::VecDeque;
use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use dashmap::DashMap;
use kubeveil_cache::{Snapshot, Watermark};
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
    State(Watermark),
    /// The object of this name is gone, or on its way.
    Gone(&'a str),
    /// Some state up to now.
    Unknown,
}

/// Why a state is too old.
#[derive(Debug, PartialEq, Eq)]
pub enum Shortfall {
    /// An event that is on its way may mend it.
    Behind,
    NeedsProof,
}

/// All that has been shown of a resource, up to some time.
#[derive(Clone)]
pub struct Level {
    watermark: Watermark,
    raised_at: Instant,
    /// Only a proof that began after this time covers all that has been shown.
    unknown_until: Instant,
    /// Namespace, name and time. Each matters only to a state that still has the object.
    gone: Arc<VecDeque<(String, String, Instant)>>,
}

impl Level {
    /// Nothing is known of what was shown before `now`.
    pub fn new(now: Instant) -> Self {
        Self {
            watermark: Watermark::default(),
            raised_at: now,
            unknown_until: now,
            gone: Arc::default(),
        }
    }

    pub fn record(&mut self, namespace: &str, shown: Shown<'_>, now: Instant) {
        let watermark = match shown {
            Shown::State(watermark) => watermark,
            Shown::Version(version) => Watermark {
                version,
                digest: None,
            },
            Shown::Unknown => return self.unknown_until = now,
            Shown::Gone(name) => {
                let gone = Arc::make_mut(&mut self.gone);
                gone.push_back((namespace.to_owned(), name.to_owned(), now));
                let oldest = (gone.len() > MAX_GONE).then(|| gone.pop_front()).flatten();
                self.unknown_until =
                    oldest.map_or(self.unknown_until, |it| it.2.max(self.unknown_until));
                return;
            }
        };
        let rank = |it: Watermark| (it.version, it.digest.is_some());
        if rank(watermark) > rank(self.watermark) {
            (self.watermark, self.raised_at) = (watermark, now);
        }
    }

    /// Records that `proven` has every write that finished before `began`. If that is lower than
    /// what was shown before, the cluster has been restored, and its writes have raised nothing.
    pub fn note_proof(&mut self, proven: Watermark, began: Instant, now: Instant) {
        if self.raised_at < began && proven.version < self.watermark.version {
            *self = Self::new(now);
        }
    }

    /// `state` at the version at which it may be shown. Its last proof began at `proven`.
    pub fn admit(
        &self,
        state: &Arc<Snapshot>,
        proven: Instant,
    ) -> Result<Arc<Snapshot>, Shortfall> {
        if self.unknown_until > proven {
            return Err(Shortfall::NeedsProof);
        }
        let mut gone = self.gone.iter().rev().take_while(|it| it.2 > proven);
        let is_behind = !state.has_reached(self.watermark)
            || gone.any(|(namespace, name, _)| state.get(namespace, name).is_some());
        match self.watermark.version {
            _ if is_behind => Err(Shortfall::Behind),
            version if version <= state.version() => Ok(state.clone()),
            version => Ok(Arc::new(Snapshot::clone(state).at_version(version))),
        }
    }
}

pub struct HighWaterMark {
    /// That of its stores; empty for all.
    namespace: String,
    pub level: Mutex<Level>,
}

impl HighWaterMark {
    fn record(&self, namespace: &str, shown: Shown<'_>) {
        let (is_same_scope, is_wider) = (self.namespace == namespace, self.namespace.is_empty());
        let shown = match shown {
            _ if is_same_scope => shown,
            _ if !is_wider && !namespace.is_empty() => return,
            Shown::Version(_) if is_wider => shown,
            Shown::Gone(_) => shown,
            _ => Shown::Unknown,
        };
        self.level.lock().record(namespace, shown, Instant::now());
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
    /// The mark is kept for as long as it is held. A new one admits nothing before a proof.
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
            let level = Mutex::new(Level::new(Instant::now()));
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
    fn state(version: u64, objects: &[u64]) -> Arc<Snapshot> {
        let mut snapshot = Snapshot::default();
        for it in objects {
            let metadata = format!(r#""name":"{it}","namespace":"a","resourceVersion":"{it}""#);
            let json = format!(r#"{{"metadata":{{{metadata}}}}}"#);
            let object = Ingest::new(Encoding::Json, Vec::new(), None).object(json.as_bytes());
            snapshot.insert(Arc::new(object.unwrap()));
        }
        Arc::new(snapshot.at_version(version))
    }

    /// The seconds after some time.
    fn clock() -> impl Fn(u64) -> Instant {
        let start = Instant::now();
        move |seconds| start + Duration::from_secs(seconds)
    }

    fn admit(level: &Level, state: &Arc<Snapshot>, proven: Instant) -> Result<u64, Shortfall> {
        level.admit(state, proven).map(|it| it.version())
    }

    #[test]
    fn a_store_that_is_behind_only_in_its_position_answers_at_the_newest_version() {
        let at = clock();
        let mut level = Level::new(at(0));
        level.record("", Shown::State(state(10, &[5]).watermark()), at(2));
        assert_eq!(admit(&level, &state(7, &[5]), at(1)), Ok(10));
        assert_eq!(admit(&level, &state(4, &[]), at(1)), Err(Behind));
        level.record("a", Shown::Version(12), at(3));
        assert_eq!(admit(&level, &state(10, &[5]), at(1)), Err(Behind));
        assert_eq!(admit(&level, &state(12, &[5, 12]), at(1)), Ok(12));
    }

    #[test]
    fn a_deleted_object_keeps_back_only_the_states_that_have_it_and_only_until_a_proof() {
        let at = clock();
        let mut level = Level::new(at(0));
        level.record("a", Shown::Gone("5"), at(2));
        assert_eq!(admit(&level, &state(10, &[5]), at(1)), Err(Behind));
        assert_eq!(admit(&level, &state(10, &[5]), at(3)), Ok(10));
        assert_eq!(admit(&level, &state(11, &[]), at(1)), Ok(11));
        (0..MAX_GONE).for_each(|_| level.record("a", Shown::Gone("other"), at(2)));
        assert_eq!(admit(&level, &state(11, &[]), at(1)), Err(NeedsProof));
    }

    #[test]
    fn only_a_later_proof_covers_an_unknown_state() {
        let (at, state) = (clock(), state(10, &[5]));
        let mut level = Level::new(at(0));
        level.record("a", Shown::Unknown, at(2));
        assert_eq!(admit(&level, &state, at(1)), Err(NeedsProof));
        assert_eq!(admit(&level, &state, at(3)), Ok(10));
    }

    #[test]
    fn a_write_during_the_first_proof_after_a_restore_is_not_forgotten() {
        let (at, restored) = (clock(), state(10, &[5]));
        let mut level = Level::new(at(0));
        level.record("a", Shown::Version(90), at(1));
        level.record("a", Shown::Version(11), at(3));
        level.note_proof(restored.watermark(), at(2), at(4));
        assert_eq!(admit(&level, &restored, at(2)), Err(NeedsProof));
        assert_eq!(admit(&level, &state(11, &[5, 11]), at(5)), Ok(11));
    }

    #[test]
    fn the_mark_of_a_namespace_minds_that_namespace_and_the_whole_cluster() {
        let (marks, state) = (HighWaterMarks::default(), state(10, &[5]));
        let mark = marks.track("pods", "a");
        let proven = Instant::now() - Duration::from_secs(1);
        *mark.level.lock() = Level::new(proven);
        marks.record("pods", "b", Shown::Version(20));
        assert_eq!(admit(&mark.level.lock(), &state, proven), Ok(10));
        marks.record("bindings", "", Shown::Unknown);
        assert_eq!(admit(&mark.level.lock(), &state, proven), Err(NeedsProof));
    }
}
