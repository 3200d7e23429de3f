//! What a store has lately seen of fresh reads, and what the next one would cost.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use kubeveil_cache::Snapshot;
use kubeveil_cache::selector::NAME_FIELD;
use parking_lot::Mutex;

use super::cost::{self, Method, Situation};
use crate::cacher::{CachedResource, Load, Selection};
use crate::request::Verb;

/// A probe that fails is a wasted request, so this many reads then go without. It doubles with
/// each failure in a row, up to 16 times.
const READS_BETWEEN_PROBES: u32 = 16;
/// A store that has changed within this time is likely to change again before a probe gives up.
const BUSY: Duration = Duration::from_millis(50);
/// A read is measured before it is authorized, so that must be quick.
const MEASURING_EFFORT: usize = 20_000;
const MAX_MEASURED_TERMS: usize = 16;
const MAX_RECENT_WATCHES: usize = 256;

/// A read that needs a proof.
pub struct FreshRead<'a> {
    pub selection: &'a Selection,
    pub load: Load,
    pub verb: Verb,
    pub limit: Option<usize>,
    /// The apiserver has accepted its caller. No selector is evaluated for anyone else.
    pub is_verified: bool,
    pub is_allowed: bool,
    pub needs_store: bool,
    pub is_filtered: bool,
    pub may_be_bounded: bool,
}

impl FreshRead<'_> {
    /// A client that asks for pages this large is taken to read them all, as kubectl and informers do.
    pub const USUAL_PAGE: usize = 500;
}

#[derive(Default)]
pub(super) struct Traffic(Mutex<Counts>);

#[derive(Default)]
struct Counts {
    failed_probes: u32,
    reads_until_probe: u32,
    recent_watches: VecDeque<Instant>,
    /// Since the proof that began then.
    forwarded: (Option<Instant>, Duration),
}

impl Traffic {
    pub fn note_probe(&self, has_proven: bool) {
        let mut counts = self.0.lock();
        if has_proven {
            (counts.failed_probes, counts.reads_until_probe) = (0, 0);
        } else if counts.reads_until_probe == 0 {
            counts.reads_until_probe = READS_BETWEEN_PROBES << counts.failed_probes.min(4);
            counts.failed_probes += 1;
        }
    }
}

/// How many objects it selects, at about what size.
fn measure(snapshot: &Snapshot, read: &FreshRead<'_>, candidates: usize) -> (usize, usize) {
    let Selection { scope, selector } = read.selection;
    let mean = snapshot.bytes() / snapshot.len().max(1);
    let objects = match read.verb {
        Verb::Get => 1,
        _ if scope.labels.is_empty() && scope.fields.is_empty() => candidates,
        _ if read.is_verified
            && selector.labels.len() + selector.fields.len() <= MAX_MEASURED_TERMS =>
        {
            let mut matching = 0;
            let count = |_: &_| {
                matching += 1;
                true
            };
            // What is not reached counts as not selected, which errs towards forwarding.
            snapshot.scan(selector, None, MEASURING_EFFORT, count);
            matching
        }
        _ => candidates / 100,
    };
    (objects, mean)
}

impl CachedResource {
    /// How to prove `read` from the API. `None` if forwarding it costs less.
    pub fn choose_proof(&self, read: &FreshRead<'_>) -> Option<Method> {
        let (snapshot, scope) = (self.store.snapshot(), &read.selection.scope);
        let is_named = read.selection.selector.required_field(NAME_FIELD).is_some();
        let candidates =
            match is_named && scope.namespace.is_empty() != self.description.is_namespaced {
                true => 1,
                false => snapshot.count(&scope.namespace),
            };
        let (objects, size) = measure(&snapshot, read, candidates);
        let sent = objects.min(
            read.limit
                .filter(|it| *it < FreshRead::USUAL_PAGE)
                .unwrap_or(objects),
        );
        let forward = cost::of_list(candidates, sent, sent * size);
        let serves_later = read.may_be_bounded && self.mark.load().is_some();

        let (now, confirmed_at) = (Instant::now(), Some(*self.confirmed_at.lock()));
        let is_busy = self.changed_at.lock().elapsed() < BUSY;
        let mut counts = self.proofs.traffic.0.lock();
        if counts.forwarded.0 != confirmed_at {
            counts.forwarded = (confirmed_at, Duration::ZERO);
        }
        let mut recent_watches = 0;
        if read.verb == Verb::Watch {
            let recent = &mut counts.recent_watches;
            recent.retain(|at| now - *at < Duration::from_secs(1));
            recent.truncate(MAX_RECENT_WATCHES);
            recent.push_front(now);
            recent_watches = recent.len();
        }
        let situation = Situation {
            forward,
            compare_scope: cost::of_comparison(candidates, objects, objects * size),
            compare_store: cost::of_comparison(snapshot.len(), snapshot.len(), snapshot.bytes()),
            load: read.load,
            recent_watches,
            forwarded_since_proof: serves_later.then_some(counts.forwarded.1),
            is_probe_promising: counts.reads_until_probe == 0 || (serves_later && is_busy),
            is_allowed: read.is_allowed,
            is_list: read.verb == Verb::List,
            needs_store: read.needs_store,
            is_filtered: read.is_filtered,
        };
        counts.reads_until_probe = counts.reads_until_probe.saturating_sub(1);
        counts.forwarded.1 += forward;
        situation.choose()
    }
}
