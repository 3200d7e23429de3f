//! The fresh reads of one store: whether they come alone or as a herd, and whether waiting pays.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::WaitPolicy;

/// All that a lone read may lose against going direct, with room for forwarding it.
pub(super) const BRIEF: Duration = Duration::from_millis(35);
/// After this many waits in a row that brought no proof, the next is taken to bring none either.
const FUTILE: u32 = 3;
/// Reads that are dear to forward make a herd even this far apart. Access reviews let a herd in
/// slowly, and each member that is forwarded slows the apiserver, and so the reviews, further.
const SLOW_HERD: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Demand(Mutex<Counts>);

#[derive(Default)]
struct Counts {
    waiting: usize,
    /// Reads that do not wait never meet, so it is their rate that hints at a herd.
    hurried: Arrivals,
    dear: Arrivals,
    is_herd: bool,
    waits_in_vain: u32,
}

/// When the last few reads came, newest first.
#[derive(Default)]
struct Arrivals(VecDeque<Instant>);

impl Arrivals {
    /// Adds one, and returns whether `herd` have come `within` so long.
    fn crowd(&mut self, now: Instant, herd: usize, within: Duration) -> bool {
        self.0.push_front(now);
        self.0.truncate(herd);
        self.0
            .get(herd - 1)
            .is_some_and(|first| now <= *first + within)
    }
}

/// Counts a read as waiting for as long as it does. A herd lasts until its last member is served.
pub(super) struct Waiting<'a>(&'a Demand);

impl Demand {
    /// `herd` reads at once make a herd.
    pub fn arrive(&self, now: Instant, herd: usize, patience: WaitPolicy) -> Waiting<'_> {
        let mut counts = self.0.lock();
        counts.waiting += 1;
        // If they are a herd, they will now meet.
        if patience == WaitPolicy::BriefUnlessFutile && counts.hurried.crowd(now, herd, BRIEF) {
            counts.waits_in_vain = 0;
        }
        let is_crowd = patience == WaitPolicy::Brief && counts.dear.crowd(now, herd, SLOW_HERD);
        counts.is_herd |= is_crowd || counts.waiting >= herd;
        Waiting(self)
    }

    pub fn is_herd(&self) -> bool {
        self.0.lock().is_herd
    }

    pub fn is_waiting_futile(&self) -> bool {
        let counts = self.0.lock();
        counts.waits_in_vain >= FUTILE && !counts.is_herd
    }

    pub fn note_outcome(&self, is_proven: bool) {
        let in_vain = &mut self.0.lock().waits_in_vain;
        *in_vain = if is_proven {
            0
        } else {
            FUTILE.min(*in_vain + 1)
        };
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        let mut counts = self.0.0.lock();
        counts.waiting -= 1;
        counts.is_herd &= counts.waiting > 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HERD: usize = 4;

    fn after_futile_waits() -> Demand {
        let demand = Demand::default();
        for _ in 0..FUTILE {
            assert!(!demand.is_waiting_futile());
            demand.note_outcome(false);
        }
        demand
    }

    #[test]
    fn a_herd_lasts_until_its_last_member_is_served() {
        let (demand, now) = (Demand::default(), Instant::now());
        let mut members: Vec<_> = (1..HERD)
            .map(|_| demand.arrive(now, HERD, WaitPolicy::BriefUnlessFutile))
            .collect();
        assert!(!demand.is_herd());
        members.push(demand.arrive(now, HERD, WaitPolicy::BriefUnlessFutile));
        members.truncate(1);
        assert!(demand.is_herd());
        members.clear();
        assert!(!demand.is_herd());
    }

    #[test]
    fn lone_reads_stop_waiting_until_a_proof_succeeds() {
        let (demand, start) = (after_futile_waits(), Instant::now());
        for read in 0..10 {
            let _waiting = demand.arrive(
                start + BRIEF * read / 2,
                HERD,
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
        for _ in 1..HERD {
            drop(demand.arrive(now, HERD, WaitPolicy::BriefUnlessFutile));
        }
        let _waiting = demand.arrive(now, HERD, WaitPolicy::BriefUnlessFutile);
        assert!(!demand.is_herd() && !demand.is_waiting_futile());
    }

    #[test]
    fn reads_that_are_dear_to_forward_make_a_herd_without_meeting() {
        for (apart, expected) in [(SLOW_HERD / 4, true), (SLOW_HERD / 2, false)] {
            let (demand, start) = (Demand::default(), Instant::now());
            let arrive = |read| demand.arrive(start + apart * read, HERD, WaitPolicy::Brief);
            (1..HERD as u32).map(arrive).for_each(drop);
            let _waiting = arrive(HERD as u32);
            assert_eq!(demand.is_herd(), expected);
        }
    }
}
