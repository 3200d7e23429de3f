//! Recent changes, from which watches resume and older snapshots are rebuilt.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use crate::wire::Malformed;
use crate::{Object, memory};

/// As long as etcd keeps old revisions by default, so a paged list has as much time here.
pub(super) const MAX_AGE: Duration = Duration::from_secs(300);
/// History may take a quarter of what the objects take, and at least this.
const MIN_BYTES: usize = 8 << 20;

/// One change of one object. At least one of its two sides is there.
#[derive(Debug)]
pub struct Event {
    /// The resourceVersion of the change.
    pub version: u64,
    /// The object before it.
    pub before: Option<Arc<Object>>,
    /// The object after it.
    pub after: Option<Arc<Object>>,
    /// It is a difference between two lists, and stands for any number of unseen events.
    pub(super) is_inferred: bool,
    /// The memory that keeping it costs: its new object is the store's, or a later event's.
    pub(super) retained: usize,
    departed: OnceLock<Result<Arc<Object>, Malformed>>,
}

impl Event {
    /// `freed` is what the store no longer counts, which may include a dictionary of `before`.
    pub(super) fn new(
        version: u64,
        [before, after]: [Option<Arc<Object>>; 2],
        freed: usize,
    ) -> Self {
        Self {
            retained: size_of::<Self>() + 64 + freed.max(before.as_deref().map_or(0, Object::size)),
            version,
            before,
            after,
            is_inferred: false,
            departed: OnceLock::new(),
        }
    }

    pub(super) fn inferred(
        version: u64,
        before: Option<Arc<Object>>,
        after: Option<Arc<Object>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            is_inferred: true,
            ..Self::new(version, [before, after], 0)
        })
    }

    /// The object before and after, where there is one.
    pub(super) fn sides(&self) -> impl Iterator<Item = &Arc<Object>> {
        self.before.iter().chain(&self.after)
    }

    /// What DELETED carries: the previous object at this version. Spliced once for all watchers.
    pub(super) fn departed(&self) -> Result<&Arc<Object>, Malformed> {
        let splice = || {
            let before = self.before.as_ref().ok_or(Malformed("deletion"))?;
            before.at_version(self.version).map(Arc::new)
        };
        self.departed.get_or_init(splice).as_ref().map_err(|e| *e)
    }
}

/// Holds every event after `floor`.
#[derive(Debug)]
pub(super) struct History {
    events: VecDeque<(Instant, Arc<Event>)>,
    pub floor: u64,
    /// The versions between a position and the list that followed it, whose states are unknown.
    pub gaps: Vec<Range<u64>>,
    pub bytes: usize,
}

impl History {
    pub fn new(floor: u64) -> Self {
        Self {
            events: VecDeque::new(),
            floor,
            gaps: Vec::new(),
            bytes: 0,
        }
    }

    pub fn push(&mut self, event: Arc<Event>, now: Instant) {
        self.bytes += event.retained;
        self.events.push_back((now, event));
    }

    /// Puts the events of `earlier` that precede its own before them.
    pub fn prepend(&mut self, earlier: &Self) {
        let events = earlier.events.iter().rev();
        for (at, event) in events.filter(|(_, it)| it.version <= self.floor) {
            self.bytes += event.retained;
            self.events.push_front((*at, event.clone()));
        }
        self.gaps.splice(..0, earlier.gaps.iter().cloned());
        self.floor = self.floor.min(earlier.floor);
    }

    /// Whether nothing is known to have changed since its floor, and nothing is unknown.
    pub fn is_empty(&self) -> bool {
        self.events.is_empty() && self.gaps.is_empty()
    }

    pub fn budget(store_bytes: usize) -> usize {
        MIN_BYTES.max(store_bytes / 4)
    }

    pub fn trim(&mut self, store_bytes: usize, now: Instant) {
        self.trim_to(Self::budget(store_bytes), now);
    }

    pub fn trim_to(&mut self, budget: usize, now: Instant) {
        let mut forgotten = Vec::new();
        while let Some((_, event)) = (self.events)
            .pop_front_if(|(at, _)| self.bytes > budget || now.duration_since(*at) > MAX_AGE)
        {
            self.bytes -= event.retained;
            self.floor = event.version;
            forgotten.push(event);
        }
        memory::free(forgotten.len(), move || drop(forgotten));
        self.gaps.retain(|gap| gap.end > self.floor);
    }

    /// The events after `version`, oldest first; `None` if some are forgotten.
    pub fn after(&self, version: u64) -> Option<impl Iterator<Item = &Arc<Event>>> {
        let start = self.events.partition_point(|(_, e)| e.version <= version);
        let is_known = version >= self.floor && !self.gaps.iter().any(|gap| gap.contains(&version));
        is_known.then(|| self.events.range(start..).map(|(_, event)| event))
    }
}

impl Drop for History {
    fn drop(&mut self) {
        let events = std::mem::take(&mut self.events);
        memory::free(events.len(), move || drop(events));
    }
}
