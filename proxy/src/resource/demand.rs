//! How much a store is read. That is counted apart from the store, which reads may never open.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::plan::Load;

/// Stands for a caller.
pub type CallerId = [u8; 32];

/// So many callers are forwarded while a store is missing. Any more are a crowd, even if their
/// reads do not overlap.
const FIRST_CALLERS: usize = 2;

pub(super) struct Demand {
    in_flight: AtomicUsize,
    pub reads: Mutex<Reads>,
}

/// Those that were authorized.
pub(super) struct Reads {
    pub last: Instant,
    /// Those that found no store since the last attempt to open it, and when the first of them came.
    pub misses: (usize, Instant),
    first_callers: Vec<CallerId>,
    /// As in [`Load`], and when that proof began.
    since_proof: (usize, Option<Instant>),
}

/// What one read brings to the count.
#[derive(Clone, Copy)]
pub(super) struct Visit {
    pub caller: CallerId,
    pub arrived: Instant,
    pub max_staleness: Duration,
    /// When the store's last proof began. `None` if it is not live.
    pub proof: Option<Instant>,
}

impl Reads {
    pub fn new(now: Instant) -> Self {
        Self {
            last: now,
            misses: (0, now),
            first_callers: Vec::new(),
            since_proof: (0, None),
        }
    }

    fn since_proof(&self, visit: &Visit) -> usize {
        let is_close = visit.arrived.saturating_duration_since(self.last) <= visit.max_staleness;
        match self.since_proof {
            (count, proof) if is_close && proof == visit.proof => count + 1,
            _ => 1,
        }
    }

    /// `to_open` is how many reads it takes to open the store.
    pub fn load(&self, visit: &Visit, in_flight: usize, to_open: usize) -> Load {
        let callers = &self.first_callers;
        Load {
            in_flight,
            follows_others: callers.len() == FIRST_CALLERS && !callers.contains(&visit.caller),
            since_proof: self.since_proof(visit),
            pays_for_fill: self.misses.0 + 1 >= to_open,
        }
    }

    pub fn count(&mut self, visit: &Visit) {
        let callers = &mut self.first_callers;
        if visit.proof.is_some() {
            callers.clear();
        } else if callers.len() < FIRST_CALLERS && !callers.contains(&visit.caller) {
            callers.push(visit.caller);
        }
        self.since_proof = (self.since_proof(visit), visit.proof);
        self.last = self.last.max(visit.arrived);
    }

    pub fn count_miss(&mut self, now: Instant) {
        let (count, since) = self.misses;
        self.misses = (count + 1, if count == 0 { now } else { since });
    }
}

impl Demand {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            in_flight: AtomicUsize::new(0),
            reads: Mutex::new(Reads::new(Instant::now())),
        })
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight.load(Relaxed)
    }
}

/// Counts a read as one that waits or is forwarded, until it is dropped.
pub struct InFlight(Arc<Demand>);

impl InFlight {
    pub(super) fn of(demand: &Arc<Demand>) -> Self {
        demand.in_flight.fetch_add(1, Relaxed);
        Self(demand.clone())
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        self.0.in_flight.fetch_sub(1, Relaxed);
    }
}
