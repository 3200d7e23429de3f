//! Runs of a store's objects, kept compressed for all who list them with gzip.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use dashmap::DashMap;
use flate2::Crc;
use parking_lot::Mutex;

use crate::memory::Charge;

/// A segment that nobody reads goes after one to two of these.
const SWEEP_INTERVAL: Duration = Duration::from_secs(300);

/// A part of a segment that ends with an empty stored block.
pub struct Piece {
    pub end: usize,
    /// The checksum and the length of what it inflates to.
    pub crc: Crc,
}

pub struct Segment {
    /// All that its content depends on, such as the versions of its objects.
    pub inputs: Box<[u64]>,
    /// Whole deflate blocks, none of them final.
    pub deflated: Box<[u8]>,
    /// One, unless it has the rows of a Table: then an age goes between each and the next.
    pub pieces: Box<[Piece]>,
    pub was_used: AtomicBool,
}

/// A segment's entry in the map, and the headers of its allocations.
const OVERHEAD: usize = 64;

impl Segment {
    fn size(&self) -> usize {
        size_of::<Self>()
            + OVERHEAD
            + size_of_val(&*self.inputs)
            + size_of_val(&*self.pieces)
            + self.deflated.len()
    }
}

pub struct Segments {
    by_run: DashMap<u64, Arc<Segment>>,
    hasher: RandomState,
    charge: Mutex<Charge>,
    limit: AtomicUsize,
    swept: Mutex<Instant>,
}

impl Segments {
    pub fn new(limit: usize) -> Self {
        Self {
            by_run: DashMap::new(),
            hasher: RandomState::new(),
            charge: Mutex::default(),
            limit: AtomicUsize::new(limit),
            swept: Mutex::new(Instant::now()),
        }
    }

    /// A hash with a secret key, so that no client can make two forms of a list share one.
    pub fn hash(&self, form: &str) -> u64 {
        self.hasher.hash_one(form)
    }

    pub fn get(&self, run: u64, inputs: &[u64]) -> Option<Arc<Segment>> {
        let segment = self.by_run.get(&run).filter(|it| *it.inputs == *inputs)?;
        segment.was_used.store(true, Relaxed);
        Some(segment.clone())
    }

    /// Keeps `segment` in place of the run's last, if there is room.
    pub fn insert(&self, run: u64, segment: &Arc<Segment>) {
        let old = match self.bytes() + segment.size() <= self.limit.load(Relaxed) {
            true => {
                self.charge.lock().add(segment.size());
                self.by_run.insert(run, segment.clone())
            }
            false => self.by_run.remove(&run).map(|(_, old)| old),
        };
        self.charge.lock().shrink(old.map_or(0, |it| it.size()));
    }

    pub fn bytes(&self) -> usize {
        self.charge.lock().bytes()
    }

    /// Lets them grow by `room`. With none, all of them go.
    pub fn trim(&self, room: Option<usize>) {
        let mut swept = self.swept.lock();
        if room.is_none() || swept.elapsed() > SWEEP_INTERVAL {
            *swept = Instant::now();
            self.by_run.retain(|_, segment| {
                let stays = room.is_some() && segment.was_used.swap(false, Relaxed);
                self.charge
                    .lock()
                    .shrink(if stays { 0 } else { segment.size() });
                stays
            });
            self.by_run.shrink_to_fit();
        }
        let limit = room.map_or(0, |room| self.bytes().saturating_add(room));
        self.limit.store(limit, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn segments_replace_their_runs_last_and_keep_to_their_room() {
        let segment = |version| {
            Arc::new(Segment {
                inputs: [version].into(),
                deflated: [0; 1000].into(),
                pieces: [].into(),
                was_used: true.into(),
            })
        };
        let size = segment(0).size();
        let segments = Segments::new(2 * size);
        for (run, version) in [(1, 10), (1, 11), (2, 20), (3, 30)] {
            segments.insert(run, &segment(version));
        }
        let has = |run, version| segments.get(run, &[version]).is_some();
        assert_eq!(
            [has(1, 10), has(1, 11), has(2, 20), has(3, 30)],
            [false, true, true, false]
        );
        assert_eq!(segments.bytes(), 2 * size);
        segments.trim(None);
        segments.insert(1, &segment(11));
        assert!(segments.bytes() == 0 && !has(1, 11));
    }
}
