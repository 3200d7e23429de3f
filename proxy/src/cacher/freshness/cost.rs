//! Choosing between a proof and forwarding, by what each would cost the apiserver.
//!
//! Costs are its CPU time, as measured on 1.34. Only their ratios matter, except where a cost stands
//! for how long a client would wait.

use std::time::Duration;

use crate::cacher::Load;

/// Any request, be it a probe or a review.
pub(super) const REQUEST: Duration = Duration::from_millis(1);
/// Each object in the namespace or the cluster, selected or not.
const PER_CANDIDATE: Duration = Duration::from_micros(1);
const PER_OBJECT_SENT: Duration = Duration::from_micros(10);
const PER_KIB_SENT: Duration = Duration::from_micros(15);
/// The usual size of metadata, most of which is `managedFields`.
const METADATA_BYTES: usize = 1500;

/// The first reads of a crowd are forwarded. From these on, they share a proof.
const ALIKE_CROWD: usize = 3;
const CROWD: usize = 4;
/// A review is then at most one request more in so many.
pub const CROWD_WORTH_REVIEWS: usize = 8;
/// A bookmark takes a second or two, so lists wait for it only if they would wait as long direct.
const LISTS_WORTH_BOOKMARK: Duration = Duration::from_secs(2);
/// Watches start once, and can wait for it when they cost this much in a second.
const WATCHES_WORTH_BOOKMARK: Duration = Duration::from_millis(75);
/// A store that is compared this quickly needs no bookmark.
const SMALL_STORE: Duration = Duration::from_millis(30);
/// Beside a read that is this costly, a review does not count.
const DWARFS_REVIEW: Duration = Duration::from_millis(100);

/// How long a store has to reach the version of a probe, besides half of what the read would take.
const PROBE_WAIT: Duration = Duration::from_millis(15);
const PROBE_WAIT_FOR_BOUNDED: Duration = Duration::from_millis(100);
const MAX_PROBE_WAIT: Duration = Duration::from_millis(500);

/// The cost of a list that looks at `candidates` objects, and sends `objects` of `bytes` in all.
pub(super) fn of_list(candidates: usize, objects: usize, bytes: usize) -> Duration {
    let times = |cost: Duration, count: usize| cost * u32::try_from(count).unwrap_or(u32::MAX);
    REQUEST
        + times(PER_CANDIDATE, candidates)
        + times(PER_OBJECT_SENT, objects)
        + times(PER_KIB_SENT, bytes / 1024)
}

/// The same for their metadata.
pub(super) fn of_comparison(candidates: usize, objects: usize, bytes: usize) -> Duration {
    of_list(candidates, objects, bytes.min(objects * METADATA_BYTES))
}

/// What proves a read fresh if a probe does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fallback {
    Forward,
    CompareScope,
    CompareStore,
    /// And then a comparison of the store, if the apiserver sends none.
    Bookmark,
}

/// How a read is to be proven fresh from the API.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Method {
    /// How long the store has to reach the version of a probe, if one is made.
    pub(super) probe: Option<Duration>,
    pub(super) fallback: Fallback,
    /// The comparison is made as the caller, and so authorizes the read in place of a review.
    pub is_as_caller: bool,
}

/// All that the choice depends on.
#[derive(Clone, Copy, Debug)]
pub(super) struct Situation {
    pub forward: Duration,
    pub compare_scope: Duration,
    pub compare_store: Duration,
    pub load: Load,
    /// For a watch: how many have started in the last second.
    pub recent_watches: usize,
    /// What has been forwarded since the last proof, if a proof of the whole store would serve
    /// later reads too.
    pub forwarded_since_proof: Option<Duration>,
    pub is_probe_promising: bool,
    /// No review is needed.
    pub is_allowed: bool,
    pub is_list: bool,
    /// A forwarded reply would be held whole and rewritten.
    pub is_filtered: bool,
    /// It cannot be forwarded, or only as a list of everything.
    pub needs_store: bool,
}

impl Situation {
    /// `None` to forward it. Otherwise the apiserver gets one request for it at most, unless a crowd
    /// shares them or they are small beside the read.
    pub fn choose(&self) -> Option<Method> {
        let (shared, is_worth_review) = self.shared_proof();
        let is_large = self.compare_scope.mul_f64(1.5) + 2 * REQUEST <= self.forward;
        let is_worth_comparing = self.is_list && (is_large || self.is_filtered);
        // Forwarding would only keep later reads from being bounded, and they need reviews anyway.
        let restores_bounded = self.forwarded_since_proof.is_some() && self.is_probe_promising;
        let may_review = self.is_allowed
            || restores_bounded
            || is_worth_review
            || self.needs_store
            || (self.is_probe_promising && self.forward >= DWARFS_REVIEW);
        let fallback = match shared.filter(|_| may_review) {
            Some(shared) => shared,
            // The apiserver cannot narrow a comparison by a derived label, and a bookmark is far cheaper.
            None if self.needs_store && self.compare_scope >= DWARFS_REVIEW => Fallback::Bookmark,
            None if is_worth_comparing || self.needs_store => Fallback::CompareScope,
            None if restores_bounded => Fallback::Forward,
            None if may_review && self.is_probe_promising && self.is_list => Fallback::Forward,
            None => return None,
        };
        let is_probe_cheaper = match fallback {
            Fallback::CompareScope => self.compare_scope > 2 * REQUEST || restores_bounded,
            Fallback::CompareStore => self.compare_store > 2 * REQUEST,
            Fallback::Forward | Fallback::Bookmark => true,
        };
        let least = if restores_bounded {
            PROBE_WAIT_FOR_BOUNDED
        } else {
            PROBE_WAIT
        };
        let wait = (least + self.forward / 2).min(MAX_PROBE_WAIT);
        let probes = may_review && self.is_probe_promising && is_probe_cheaper;
        Some(Method {
            probe: probes.then_some(wait),
            fallback,
            is_as_caller: !may_review,
        })
    }

    /// The proof that other reads would share, and whether they are enough to pay for a review.
    fn shared_proof(&self) -> (Option<Fallback>, bool) {
        let times = |reads: usize| self.forward * u32::try_from(reads).unwrap_or(u32::MAX);
        let (in_flight, of_watches) = (times(self.load.reads), times(self.recent_watches));
        // A read may have to wait out one comparison before its own.
        let two_comparisons = 2 * self.compare_store;
        let is_small = self.compare_store <= SMALL_STORE;
        let is_crowd = self.load.reads >= CROWD && in_flight >= two_comparisons;
        let are_many_watches = self.recent_watches >= CROWD
            && of_watches >= two_comparisons.min(WATCHES_WORTH_BOOKMARK);
        let pays_later = (self.forwarded_since_proof)
            .is_some_and(|spent| spent + self.forward + 8 * REQUEST >= two_comparisons);
        let shared =
            if !is_small && (are_many_watches || (is_crowd && in_flight >= LISTS_WORTH_BOOKMARK)) {
                Some(Fallback::Bookmark)
            } else if is_crowd || are_many_watches || pays_later {
                Some(Fallback::CompareStore)
            } else {
                (self.load.alike >= ALIKE_CROWD).then_some(Fallback::CompareScope)
            };
        let is_many = self.load.reads >= CROWD_WORTH_REVIEWS || are_many_watches || pays_later;
        (shared, shared.is_some() && is_many)
    }
}

impl Method {
    /// One comparison for all who have waited for the same fill.
    pub const AFTER_FILL: Self = Self {
        probe: None,
        fallback: Fallback::CompareStore,
        is_as_caller: false,
    };
}

#[cfg(test)]
mod tests {
    use super::Fallback::*;
    use super::*;

    const POD: usize = 5300;

    /// A lone list by a new caller of `selected` among 10,000 quiet pods.
    fn list_of(selected: usize) -> Situation {
        Situation {
            forward: of_list(10_000, selected, selected * POD),
            compare_scope: of_comparison(10_000, selected, selected * POD),
            compare_store: of_comparison(10_000, 10_000, 10_000 * POD),
            load: Load { reads: 1, alike: 1 },
            recent_watches: 0,
            forwarded_since_proof: None,
            is_probe_promising: false,
            is_allowed: false,
            is_list: true,
            is_filtered: false,
            needs_store: false,
        }
    }

    fn fallback(situation: Situation) -> Option<Fallback> {
        situation.choose().map(|it| it.fallback)
    }

    #[test]
    fn a_lone_small_list_is_forwarded_unless_a_probe_is_promising_and_needs_no_review() {
        for (is_probe_promising, is_allowed) in
            [(false, false), (true, false), (false, true), (true, true)]
        {
            let situation = Situation {
                is_probe_promising,
                is_allowed,
                ..list_of(20)
            };
            let probes = situation.choose().map(|it| it.probe.is_some());
            assert_eq!(probes, (is_probe_promising && is_allowed).then_some(true));
        }
    }

    #[test]
    fn a_lone_large_list_costs_one_comparison_as_its_caller() {
        let method = list_of(2000).choose().unwrap();
        assert_eq!(
            (method.probe, method.fallback, method.is_as_caller),
            (None, CompareScope, true)
        );
    }

    #[test]
    fn a_crowd_waits_only_for_a_proof_that_is_about_as_quick_as_going_direct() {
        for (reads, alike, expected) in [
            (16, 1, None),
            (16, 16, Some(CompareScope)),
            (100, 1, Some(CompareStore)),
            (500, 1, Some(Bookmark)),
        ] {
            let load = Load { reads, alike };
            assert_eq!(
                fallback(Situation {
                    load,
                    ..list_of(20)
                }),
                expected,
                "{load:?}"
            );
        }
    }

    #[test]
    fn watches_that_start_thick_and_fast_share_a_bookmark_without_overlapping() {
        for (recent_watches, expected) in [(2, None), (20, Some(Bookmark))] {
            let situation = Situation {
                recent_watches,
                is_list: false,
                ..list_of(100)
            };
            assert_eq!(fallback(situation), expected);
        }
    }

    #[test]
    fn a_new_callers_get_probes_if_that_lets_later_reads_be_bounded() {
        let situation = Situation {
            forwarded_since_proof: Some(Duration::ZERO),
            is_probe_promising: true,
            is_list: false,
            ..list_of(1)
        };
        assert!(
            situation
                .choose()
                .is_some_and(|it| it.probe.is_some() && !it.is_as_caller)
        );
    }

    #[test]
    fn a_derived_selector_waits_for_a_bookmark_only_on_a_large_scope() {
        for (selected, expected) in [(20, CompareScope), (10_000, Bookmark)] {
            assert_eq!(
                fallback(Situation {
                    needs_store: true,
                    ..list_of(selected)
                }),
                Some(expected)
            );
        }
    }

    #[test]
    fn a_proof_for_later_reads_is_made_once_forwarding_has_cost_more() {
        for (spent, expected) in [(100, None), (1000, Some(CompareStore))] {
            let forwarded_since_proof = Some(REQUEST * spent);
            assert_eq!(
                fallback(Situation {
                    forwarded_since_proof,
                    ..list_of(20)
                }),
                expected
            );
        }
    }
}
