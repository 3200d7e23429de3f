//! What a read gets: one pure function of the read, the view of its store and the time.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kubeveil_cache::Snapshot;

use super::machine::{QUIET, SHORT_WATCH, Want};
use super::view::{Health, Method, Serving, View};
use crate::freshness::COMPARISON_PAGE;
use crate::telemetry::cache_status::Bypass;
use crate::upstream::Form;
use crate::upstream::high_water::{Level, Shortfall};

/// For this long, a store that is not live still answers those who name a version.
const MAX_TIME_UNWELL: Duration = Duration::from_secs(15);
/// The event of a write comes a moment after its reply. A read waits this long for it.
const EVENT_DELAY: Duration = Duration::from_millis(50);
/// The page that kubectl and informers ask for. A store with no more objects is small.
pub const PAGE: usize = 500;
/// Comparing so many objects costs the apiserver about as much as a get.
const OBJECTS_PER_GET: usize = 100;
/// A hit may need a review, so a proof that fewer reads share is a request too many.
const CROWD_FOR_PROOF: usize = 8;
/// A list that serves all who come later is worth waiting for sooner.
const CROWD_FOR_LIST: usize = 3;
/// A probe, a short watch for its bookmark, and the long watch after that.
const REQUESTS_FOR_BOOKMARK: usize = 3;

/// Which state a read is about.
#[derive(Clone, Copy, Debug)]
pub enum Need<'a> {
    /// `AtLeast(0)` is any state.
    AtLeast(u64),
    Exactly(u64),
    /// That of a watch which resumes.
    ChangesAfter(u64),
    /// With every write that finished before the read arrived, less `max_staleness`.
    Fresh {
        max_staleness: Duration,
        /// The namespace and the name of a get.
        object: Option<(&'a str, &'a str)>,
    },
    /// The same for a state that no client sees, which may be older than one that a client has.
    Recent(Duration),
}

/// What the apiserver would have to send if the read were forwarded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Forwarded {
    Object,
    Selection,
    Everything,
    /// All of a namespace, for a selector that only the proxy can evaluate.
    UnfilteredNamespace,
    /// All of the cluster for such a selector, or nothing of use.
    Unfiltered,
}

/// The other reads of a store.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    /// Those that wait for it or have been forwarded, this one included.
    pub in_flight: usize,
    /// Those since its last proof that each came within `max_staleness` of the one before, and this one.
    pub since_proof: usize,
    /// Whether there have been enough to open it.
    pub pays_for_fill: bool,
    /// Whether other callers have found it missing already, so that a crowd may be coming.
    pub follows_others: bool,
}

#[derive(Clone)]
pub struct Read<'a> {
    pub form: Form,
    pub need: Need<'a>,
    pub forwarded: Forwarded,
    pub arrived: Instant,
    /// One that has begun to wait has been reviewed, and goes on waiting when the others are served.
    pub has_waited: bool,
    pub has_etcd: bool,
    pub load: Load,
    /// What this replica has shown of the resource. Without it, no read is bounded.
    pub shown: Option<Level>,
    /// The next such read may come in an outage, and is then to be answered.
    pub is_kept_for_outage: bool,
    /// In an outage, how old a proof may be.
    pub stale_if_error: Option<Duration>,
}

pub enum Plan {
    Serve(Answer),
    Await(Wait),
    Forward(Bypass),
}

pub struct Answer {
    pub state: Arc<Snapshot>,
    /// Its proof began before the read did.
    pub is_bounded: bool,
    /// A proof to begin now, so that later reads find one.
    pub renewal: Option<Want>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    Fill,
    Verification,
    History(u64),
    Proof(Want),
    /// The event of a write, until then.
    Event(Instant),
}

impl Wait {
    /// Why the read is forwarded if it cannot wait so long.
    pub fn reason(self) -> Bypass {
        match self {
            Self::Fill => Bypass::Filling,
            Self::Verification => Bypass::FeedDown,
            Self::History(_) => Bypass::History,
            Self::Proof(_) | Self::Event(_) => Bypass::Unproven,
        }
    }
}

pub fn plan(read: &Read<'_>, view: &View, now: Instant) -> Plan {
    if let Some(max_age) = read.stale_if_error {
        let serving = view.proven_within(read.form, max_age, now);
        return serving.map_or(Plan::Forward(Bypass::FeedDown), |it| stale(read, it));
    }
    let Some(serving) = view.serving(read.form) else {
        return match view.refusal(read.form) {
            Some(refusal) => Plan::Forward(refusal.reason),
            None if read.waits_for_list() => Plan::Await(Wait::Fill),
            None if read.needs_own_request() => Plan::Forward(Bypass::Unproven),
            None => Plan::Forward(Bypass::Filling),
        };
    };
    let (state, history) = (&serving.state, &serving.history);
    let unwell_for = serving.health.unwell_since().map(|since| match read.need {
        // After an outage the apiserver may have forgotten the version, and the store has not.
        Need::ChangesAfter(_) => view.availability.up_for(since, now),
        _ => now - since,
    });
    match read.need {
        Need::Fresh { .. } | Need::Recent(_) => fresh(read, serving, now),
        _ if unwell_for > Some(MAX_TIME_UNWELL) => fresh(read, serving, now),
        Need::Exactly(version) | Need::ChangesAfter(version)
            if version < history.complete_since[read.form as usize] =>
        {
            Plan::Forward(Bypass::History)
        }
        Need::ChangesAfter(version) => resume(read, serving, version),
        Need::AtLeast(version) | Need::Exactly(version) if version <= state.version() => {
            serve(state)
        }
        // Only etcd is sure to move the position of a quiet store there.
        Need::Exactly(_) if !read.has_etcd => Plan::Forward(Bypass::Unproven),
        _ if serving.proven_since() >= Some(read.arrived) => Plan::Forward(Bypass::History),
        _ => fresh(read, serving, now),
    }
}

/// In an outage the last state stands for the present one, but for no version that it lacks.
fn stale(read: &Read<'_>, serving: &Serving) -> Plan {
    let (history, reached) = (&serving.history, serving.state.version());
    let oldest = history.complete_since[read.form as usize];
    let has_version = match read.need {
        Need::Fresh { .. } | Need::Recent(_) => true,
        Need::AtLeast(version) => version <= reached,
        Need::Exactly(version) => (oldest..=reached).contains(&version),
        Need::ChangesAfter(version) => version >= oldest.max(history.oldest),
    };
    match has_version {
        true => serve(&serving.state),
        false => Plan::Forward(Bypass::History),
    }
}

fn serve(state: &Arc<Snapshot>) -> Plan {
    Plan::Serve(Answer {
        state: state.clone(),
        is_bounded: false,
        renewal: None,
    })
}

fn wait_if(is_worth_it: bool, wait: Wait) -> Plan {
    match is_worth_it {
        true => Plan::Await(wait),
        false => Plan::Forward(wait.reason()),
    }
}

fn resume(read: &Read<'_>, serving: &Serving, version: u64) -> Plan {
    if version < serving.history.oldest {
        let is_wanted = read.must_wait() || read.load.in_flight >= CROWD_FOR_LIST;
        let is_possible = version > serving.history.lost_through && serving.health == Health::Live;
        return wait_if(is_wanted && is_possible, Wait::History(version));
    }
    // Its client may have seen an object that comes and goes before the feed is back.
    let is_ahead = version > serving.state.version() && serving.health != Health::Live;
    match is_ahead && !read.must_wait() {
        true => Plan::Forward(Bypass::FeedDown),
        false => serve(&serving.state),
    }
}

/// Linearizable and bounded reads differ only in how long before them the proof may have begun.
fn fresh(read: &Read<'_>, serving: &Serving, now: Instant) -> Plan {
    match serving.health {
        Health::Down(_) => return Plan::Forward(Bypass::FeedDown),
        Health::Verifying(_) => {
            let waits = read.waits_for_list() && !serving.has_failed_proof;
            return wait_if(waits, Wait::Verification);
        }
        Health::Live => {}
    }
    let (state, proven) = (&serving.state, serving.proven_since());
    if proven >= Some(read.arrived) {
        return serve(state);
    }
    let bound = read.max_staleness(state);
    let before = |time| read.arrived.checked_sub(time).unwrap_or(read.arrived);
    let pages = state.len().div_ceil(PAGE).max(1);
    // Whether the reads in flight would cost the apiserver more than a comparison if they were forwarded.
    let may_compare = match read.forwarded {
        Forwarded::Object => read.load.in_flight * OBJECTS_PER_GET >= state.len(),
        Forwarded::Unfiltered if state.len() <= COMPARISON_PAGE => true,
        _ => read.load.in_flight >= pages,
    };
    let method = Method::for_store(state.len(), read.has_etcd);
    let want = |since, may_compare| Want {
        since,
        method,
        may_compare,
    };
    // A proof that later reads will share is sought once as many have come as it takes requests.
    let requests = match pages {
        _ if read.has_etcd => 0,
        _ if pages == 1 || now - serving.changed_at < QUIET => 1,
        _ if serving.has_bookmarks => REQUESTS_FOR_BOOKMARK,
        _ => pages,
    };

    let mut since = before(bound);
    if let Some(proven) = proven.filter(|it| *it >= since) {
        match (read.shown.as_ref()).map_or_else(|| Ok(state.clone()), |it| it.admit(state, proven))
        {
            Ok(state) => {
                // The slowest proof takes a short watch.
                let due = before(bound - SHORT_WATCH.min(bound / 2));
                let is_due = proven < due && read.load.since_proof > requests;
                return Plan::Serve(Answer {
                    state,
                    is_bounded: true,
                    renewal: is_due.then(|| want(due, false)),
                });
            }
            Err(Shortfall::Behind) if now < read.arrived + EVENT_DELAY => {
                return Plan::Await(Wait::Event(read.arrived + EVENT_DELAY));
            }
            Err(_) => since = read.arrived,
        }
    }
    let is_shared = read.has_waited || read.load.in_flight >= CROWD_FOR_PROOF.max(requests);
    // A bounded read waits for a bookmark too. What a forwarded one shows would outdate that proof.
    let is_in_time = may_compare || !serving.awaits_bookmark || !bound.is_zero();
    let is_worth_it = read.has_etcd
        || (is_shared && is_in_time)
        || (!bound.is_zero() && read.load.since_proof >= requests)
        || read.forwarded == Forwarded::Unfiltered
        || (read.forwarded == Forwarded::UnfilteredNamespace && pages == 1);
    wait_if(
        is_worth_it && !serving.has_failed_proof,
        Wait::Proof(want(since, may_compare)),
    )
}

impl Read<'_> {
    fn max_staleness(&self, state: &Snapshot) -> Duration {
        match self.need {
            Need::Recent(max_staleness) => max_staleness,
            _ if self.shown.is_none() => Duration::ZERO,
            // Controllers take NotFound as leave to delete, as the garbage collector does for an owner.
            Need::Fresh {
                object: Some((namespace, name)),
                ..
            } if state.get(namespace, name).is_none() => Duration::ZERO,
            need => need.max_staleness(),
        }
    }

    fn must_wait(&self) -> bool {
        self.has_waited || self.forwarded >= Forwarded::UnfilteredNamespace
    }

    /// Whether it costs the apiserver a request even with a store, unless it comes in a crowd.
    pub fn needs_own_request(&self) -> bool {
        let is_fresh = matches!(self.need, Need::Fresh { .. });
        is_fresh && self.need.max_staleness().is_zero() && !self.has_etcd
    }

    /// No number of such gets is worth a list, unless they come at once.
    pub fn may_open_store(&self) -> bool {
        self.is_kept_for_outage || !self.needs_own_request() || self.forwarded != Forwarded::Object
    }

    /// A crowd waits for one list, and so does a read that would cost the apiserver as much.
    fn waits_for_list(&self) -> bool {
        let load = self.load;
        self.must_wait()
            || match self.may_open_store() {
                false => load.in_flight >= CROWD_FOR_PROOF,
                true if self.forwarded == Forwarded::Everything && load.pays_for_fill => true,
                true => load.in_flight >= CROWD_FOR_LIST || load.follows_others,
            }
    }
}

impl Need<'_> {
    pub const LINEARIZABLE: Self = Self::Fresh {
        max_staleness: Duration::ZERO,
        object: None,
    };

    pub fn max_staleness(self) -> Duration {
        match self {
            Self::Fresh { max_staleness, .. } | Self::Recent(max_staleness) => max_staleness,
            _ => Duration::ZERO,
        }
    }
}

#[cfg(test)]
mod tests {
    use kubeveil_cache::Store;
    use kubeveil_cache::wire::Encoding;

    use super::*;
    use crate::resource::tests::cluster::{description, object};
    use crate::resource::view::{History, Proof};

    const BOUND: Duration = Duration::from_secs(5);

    /// A read that arrives `age` seconds after the proof of a store of so many objects began.
    fn case(objects: usize, age: u64, max_staleness: Duration) -> (Read<'static>, Serving) {
        let (began, description) = (Instant::now(), description(Encoding::Json, Form::Whole));
        let mut state = Snapshot::default();
        let item = String::from_utf8(object(&description, 7, (1, 1)).item().bytes().into());
        for number in 0..objects {
            let item = item
                .as_ref()
                .unwrap()
                .replace("\"7\"", &format!("\"{number}\""));
            state.insert(description.object(item.as_bytes()).unwrap().into());
        }
        assert_eq!(state.len(), objects);
        let store = Store::new(state.at_version(10));
        let read = Read {
            form: Form::Whole,
            need: Need::Fresh {
                max_staleness,
                object: None,
            },
            forwarded: Forwarded::Selection,
            arrived: began + Duration::from_secs(age),
            has_waited: false,
            has_etcd: false,
            is_kept_for_outage: false,
            stale_if_error: None,
            load: Load {
                in_flight: 1,
                since_proof: 1,
                ..Load::default()
            },
            shown: Some(Level::new(began)),
        };
        let serving = Serving {
            proof: Proof {
                began,
                watermark: store.snapshot().watermark(),
                method: Method::Comparison,
            },
            state: store.snapshot(),
            store,
            description,
            health: Health::Live,
            is_expired: false,
            changed_at: began,
            unproven_since: None,
            has_failed_proof: false,
            has_bookmarks: true,
            awaits_bookmark: false,
            history: History {
                oldest: 10,
                lost_through: 0,
                complete_since: [0; 3],
                widest: Form::Whole,
            },
        };
        (read, serving)
    }

    #[test]
    fn a_stale_answer_needs_a_proof_within_the_limit_and_every_version_that_is_named() {
        for (age, need, expected) in [
            (600, Need::LINEARIZABLE, "hit"),
            (601, Need::LINEARIZABLE, "feed-down"),
            (601, Need::AtLeast(0), "feed-down"),
            (600, Need::AtLeast(10), "hit"),
            (600, Need::AtLeast(11), "history"),
            (600, Need::Exactly(11), "history"),
            (600, Need::ChangesAfter(10), "hit"),
            (600, Need::ChangesAfter(9), "history"),
        ] {
            let (mut read, mut serving) = case(1, age, Duration::ZERO);
            (read.need, read.stale_if_error) = (need, Some(Duration::from_secs(600)));
            serving.health = Health::Down(serving.proof.began);
            assert_eq!(outcome(&(read, serving)), expected, "{age} {need:?}");
        }
    }

    fn outcome((read, serving): &(Read<'_>, Serving)) -> &'static str {
        let view = View {
            wanted: Some(Form::Whole),
            serving: Some(serving.clone()),
            ..View::default()
        };
        match plan(read, &view, read.arrived) {
            Plan::Serve(it) if it.renewal.is_some() => "bounded, and renewed",
            Plan::Serve(it) if it.is_bounded => "bounded",
            Plan::Serve(_) => "hit",
            Plan::Await(Wait::Proof(want)) => want.method.name(),
            Plan::Await(_) => "waits",
            Plan::Forward(reason) => reason.name(),
        }
    }

    #[test]
    fn a_bounded_read_goes_by_the_age_of_the_proof() {
        for (age, expected) in [
            (2, "bounded"),
            (3, "bounded, and renewed"),
            (6, "comparison"),
        ] {
            let mut case = case(1, age, BOUND);
            case.0.load.since_proof = 2;
            assert_eq!(outcome(&case), expected);
        }
    }

    #[test]
    fn nobody_waits_after_a_failed_proof_and_the_last_one_holds_to_its_bound() {
        for (age, expected) in [(5, "bounded"), (6, "unproven")] {
            let mut case = case(1, age, BOUND);
            case.1.has_failed_proof = true;
            assert_eq!(outcome(&case), expected);
        }
    }

    #[test]
    fn an_absent_object_is_not_bounded() {
        for (name, expected) in [("0", "bounded"), ("absent", "unproven")] {
            let mut case = case(1, 1, BOUND);
            let namespace = case.1.state.iter().next().unwrap().namespace().to_owned();
            case.0.need = Need::Fresh {
                max_staleness: BOUND,
                object: Some((namespace.leak(), name)),
            };
            assert_eq!(outcome(&case), expected);
        }
    }

    #[test]
    fn with_neither_etcd_nor_a_bound_only_a_crowd_or_a_derived_selector_gets_a_proof() {
        for (objects, in_flight, forwarded, expected) in [
            (1, 7, Forwarded::Everything, "unproven"),
            (1, 8, Forwarded::Object, "comparison"),
            (1, 1, Forwarded::UnfilteredNamespace, "comparison"),
            (501, 8, Forwarded::Object, "probe"),
            (501, 1, Forwarded::UnfilteredNamespace, "unproven"),
            (501, 1, Forwarded::Unfiltered, "probe"),
        ] {
            let mut case = case(objects, 1, Duration::ZERO);
            (case.0.load.in_flight, case.0.forwarded) = (in_flight, forwarded);
            assert_eq!(
                outcome(&case),
                expected,
                "{objects} {in_flight} {forwarded:?}"
            );
            case.0.has_etcd = true;
            assert_eq!(outcome(&case), "etcd");
        }
    }

    #[test]
    fn a_linearizable_read_that_can_be_forwarded_waits_for_no_bookmark() {
        for (in_flight, forwarded, expected) in [
            (8, Forwarded::Object, "unproven"),
            (10, Forwarded::Object, "probe"),
            (1, Forwarded::Unfiltered, "probe"),
        ] {
            let mut case = case(1000, 1, Duration::ZERO);
            (case.0.load.in_flight, case.0.forwarded) = (in_flight, forwarded);
            case.1.awaits_bookmark = true;
            assert_eq!(outcome(&case), expected);
        }
        let mut bounded = case(1000, 6, BOUND);
        (bounded.0.has_waited, bounded.1.awaits_bookmark) = (true, true);
        assert_eq!(outcome(&bounded), "probe");
    }

    #[test]
    fn a_store_that_is_down_answers_only_versions_and_not_for_long() {
        for (age, need, expected) in [
            (1, Need::LINEARIZABLE, "feed-down"),
            (15, Need::AtLeast(0), "hit"),
            (16, Need::AtLeast(0), "feed-down"),
        ] {
            let mut case = case(1, age, BOUND);
            (case.0.need, case.1.health) = (need, Health::Down(case.1.proof.began));
            assert_eq!(outcome(&case), expected);
        }
    }
}
