//! The fresh reads of one store: whether they come alone or as a burst, and whether waiting pays.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::WaitPolicy;

/// All that a lone read may lose against going direct, with room for forwarding it.
pub(super) const BRIEF: Duration = Duration::from_millis(35);
/// After this many waits in a row that brought no proof, the next is taken to bring none either.
const FUTILE: u32 = 3;
/// Reads that are costly to forward make a burst even this far apart. Access reviews let a burst in
/// slowly, and each member that is forwarded slows the apiserver, and so the reviews, further.
const SLOW_BURST: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Demand(Mutex<Counts>);

#[derive(Default)]
struct Counts {
    waiting: usize,
    /// Reads that do not wait never meet, so it is their rate that hints at a burst.
    cheap: Arrivals,
    costly: Arrivals,
    is_burst: bool,
    failed_waits: u32,
}

/// When the last few reads came, newest first.
#[derive(Default)]
struct Arrivals(VecDeque<Instant>);

impl Arrivals {
    /// Adds one, and returns whether `burst` have come `within` so long.
    fn add(&mut self, now: Instant, burst: usize, within: Duration) -> bool {
        self.0.push_front(now);
        self.0.truncate(burst);
        self.0
            .get(burst - 1)
            .is_some_and(|first| now <= *first + within)
    }
}

/// Counts a read as waiting for as long as it does. A burst lasts until its last member is served.
pub(super) struct Waiting<'a>(&'a Demand);

impl Demand {
    /// `burst` reads at once make a burst.
    pub fn arrive(&self, now: Instant, burst: usize, policy: WaitPolicy) -> Waiting<'_> {
        let mut counts = self.0.lock();
        counts.waiting += 1;
        // If they are a burst, they will now meet.
        if policy == WaitPolicy::BriefUnlessFutile && counts.cheap.add(now, burst, BRIEF) {
            counts.failed_waits = 0;
        }
        let is_slow_burst =
            policy == WaitPolicy::Brief && counts.costly.add(now, burst, SLOW_BURST);
        counts.is_burst |= is_slow_burst || counts.waiting >= burst;
        Waiting(self)
    }

    pub fn is_burst(&self) -> bool {
        self.0.lock().is_burst
    }

    pub fn is_waiting_futile(&self) -> bool {
        let counts = self.0.lock();
        counts.failed_waits >= FUTILE && !counts.is_burst
    }

    pub fn note_outcome(&self, is_proven: bool) {
        let failed = &mut self.0.lock().failed_waits;
        *failed = if is_proven {
            0
        } else {
            FUTILE.min(*failed + 1)
        };
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        let mut counts = self.0.0.lock();
        counts.waiting -= 1;
        counts.is_burst &= counts.waiting > 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BURST: usize = 4;

    fn after_futile_waits() -> Demand {
        let demand = Demand::default();
        for _ in 0..FUTILE {
            assert!(!demand.is_waiting_futile());
            demand.note_outcome(false);
        }
        demand
    }

    #[test]
    fn a_burst_lasts_until_its_last_member_is_served() {
        let (demand, now) = (Demand::default(), Instant::now());
        let mut members: Vec<_> = (1..BURST)
            .map(|_| demand.arrive(now, BURST, WaitPolicy::BriefUnlessFutile))
            .collect();
        assert!(!demand.is_burst());
        members.push(demand.arrive(now, BURST, WaitPolicy::BriefUnlessFutile));
        members.truncate(1);
        assert!(demand.is_burst());
        members.clear();
        assert!(!demand.is_burst());
    }

    #[test]
    fn lone_reads_stop_waiting_until_a_proof_succeeds() {
        let (demand, start) = (after_futile_waits(), Instant::now());
        for read in 0..10 {
            let _waiting = demand.arrive(
                start + BRIEF * read / 2,
                BURST,
                WaitPolicy::BriefUnlessFutile,
            );
            assert!(demand.is_waiting_futile());
        }
        demand.note_outcome(true);
        assert!(!demand.is_waiting_futile());
    }

    #[test]
    fn reads_that_come_thick_and_fast_wait_again() {
        let (demand, now) = (after_futile_waits(), Instant::now());
        for _ in 1..BURST {
            drop(demand.arrive(now, BURST, WaitPolicy::BriefUnlessFutile));
        }
        let _waiting = demand.arrive(now, BURST, WaitPolicy::BriefUnlessFutile);
        assert!(!demand.is_burst() && !demand.is_waiting_futile());
    }

    #[test]
    fn reads_that_are_costly_to_forward_make_a_burst_without_meeting() {
        for (apart, expected) in [(SLOW_BURST / 4, true), (SLOW_BURST / 2, false)] {
            let (demand, start) = (Demand::default(), Instant::now());
            let arrive = |read| demand.arrive(start + apart * read, BURST, WaitPolicy::Brief);
            (1..BURST as u32).map(arrive).for_each(drop);
            let _waiting = arrive(BURST as u32);
            assert_eq!(demand.is_burst(), expected);
        }
    }
}
