//! A store that serves, and what is known of its health and its freshness.

use std::sync::Arc;
use std::time::Instant;

use kubeveil_cache::wire::Encoding;
use kubeveil_cache::{Change, Inconsistent, Snapshot, Store, Watermark};

use super::prover::{Prover, Want};
use super::rewind::Rewinds;
use super::{Context, Effect, Request, Slot};
use crate::resource::Description;
use crate::resource::view::{Health, History, Method, Proof, Serving};
use crate::upstream::Form;

pub(super) struct ServingStore {
    pub store: Arc<Store>,
    pub description: Arc<Description>,
    pub filled_at: Instant,
    pub changed_at: Instant,
    /// As in [`History`].
    pub complete_since: [u64; 3],
    pub widest: Form,
    pub rewinds: Rewinds,
    /// It was filled just after its CRD changed, and so perhaps before the apiserver acted on that.
    pub is_newly_defined: bool,
    pub health: Health,
    check: Check,
    pub needs_comparison: bool,
    pub proof: Proof,
    pub wanted: Option<Wanted>,
    pub has_failed_proof: bool,
    /// Its part in the question, and in the comparison, that are under way.
    pub trails: [Option<Trail>; 2],
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Check {
    Due { with_sample: bool },
    Sent,
    Done,
}

/// The proof that readers have asked for.
#[derive(Clone, Copy)]
pub(super) struct Wanted {
    pub want: Want,
    pub waiting_since: Instant,
    /// A cheaper method has been tried in vain.
    pub must_compare: bool,
}

impl Wanted {
    pub fn method(self) -> Method {
        match self.must_compare {
            true => Method::Comparison,
            false => self.want.method,
        }
    }
}

/// The states that a store has passed since a list was asked for. With them it can be compared at
/// the list's version, however long the list takes and however short its history is.
pub(super) struct Trail {
    pub began: Instant,
    pub first: Watermark,
    /// The store's last change at the start.
    pub last_change: u64,
    later: Vec<Watermark>,
}

impl Trail {
    pub fn of(store: &Store, began: Instant) -> Self {
        Self {
            began,
            first: store.snapshot().watermark(),
            last_change: store.last_change(),
            later: Vec::new(),
        }
    }

    /// Whether the store, which is at `state`, agrees with the list. `None` while that is open.
    pub fn agrees(&self, listed: Watermark, state: &Snapshot) -> Option<bool> {
        if listed.version < self.first.version {
            return Some(false);
        }
        if state.version() < listed.version {
            // Its position must not move there: an object may have come and gone in between.
            return state.has_reached(listed).then_some(true);
        }
        let then = self.later.iter().rfind(|it| it.version <= listed.version);
        Some(listed.digest.is_none() || listed.digest == then.unwrap_or(&self.first).digest)
    }
}

impl ServingStore {
    pub fn new(
        store: Arc<Store>,
        description: Arc<Description>,
        proof: Proof,
        now: Instant,
    ) -> Self {
        Self {
            rewinds: Rewinds::new(store.oldest()),
            store,
            widest: description.form,
            description,
            filled_at: now,
            changed_at: now,
            complete_since: [0; 3],
            is_newly_defined: false,
            health: Health::Live,
            check: Check::Done,
            needs_comparison: false,
            proof,
            wanted: None,
            has_failed_proof: false,
            trails: [None, None],
        }
    }

    pub fn apply(
        &mut self,
        changes: Vec<Change>,
        mut other: Option<&mut Trail>,
        now: Instant,
    ) -> Result<(), Inconsistent> {
        self.store.apply_each(changes, |passed| {
            self.changed_at = now;
            let trails = self.trails.iter_mut().flatten().chain(other.as_deref_mut());
            trails.for_each(|trail| trail.later.push(passed));
        })
    }

    /// The newest version that its objects are known to hold for.
    pub fn known_version(&self, state: &Snapshot) -> u64 {
        // What answers after a break may be a restored cluster, where that version means another state.
        match self.health == Health::Live && state.has_reached(self.proof.watermark) {
            true => state.version().max(self.proof.watermark.version),
            false => state.version(),
        }
    }

    pub fn want(&mut self, want: Want, cx: &Context) {
        if self.health != Health::Live {
            return;
        }
        let is_held = self.store.snapshot().has_reached(self.proof.watermark);
        if let Some(wanted) = &mut self.wanted {
            wanted.want = wanted.want.and(want);
        } else if self.proof.began < want.since || !is_held {
            self.wanted = Some(Wanted {
                want,
                waiting_since: cx.now,
                must_compare: false,
            });
        }
    }

    pub fn take_proof(&mut self, proof: Proof, now: Instant) {
        if proof.began < self.proof.began {
            return;
        }
        (self.proof, self.has_failed_proof) = (proof, false);
        self.wanted.take_if(|it| it.want.since <= proof.began);
        if let Some(wanted) = &mut self.wanted {
            (wanted.waiting_since, wanted.must_compare) = (now, false);
        }
    }

    /// Nothing that was asked before now can show that it is right.
    pub fn doubt(&mut self, cx: &mut Context) {
        if self.health == Health::Live {
            self.health = Health::Verifying(cx.now);
        }
        (self.wanted, self.trails) = (None, [None, None]);
        self.schedule_verification();
        cx.effects.push(Effect::DistrustEtcd);
    }

    pub fn schedule_verification(&mut self) {
        self.needs_comparison = true;
        self.check = Check::Due { with_sample: true };
    }

    /// The feed may have moved to an apiserver with another definition, or other gates.
    pub fn schedule_check(&mut self) {
        if self.check == Check::Done {
            let with_sample = self.description.key.resource.is_built_in();
            self.check = Check::Due { with_sample };
        }
    }

    pub fn note_checked(&mut self) {
        if self.check == Check::Sent {
            self.check = Check::Done;
        }
    }

    /// To be called while its watch is open.
    pub fn verify(&mut self, encoding: Encoding, cx: &mut Context) {
        if let Check::Due { with_sample } = self.check {
            self.check = Check::Sent;
            let sample = with_sample.then(|| self.store.snapshot());
            let request = Request::Check(self.description.clone(), sample);
            cx.send(Slot::Check(encoding), request);
        }
        if self.check == Check::Done && !self.needs_comparison {
            self.health = Health::Live;
        }
    }

    pub fn view(&self, prover: &Prover, now: Instant) -> Serving {
        let (mut state, oldest) = (self.store.snapshot(), self.store.oldest());
        let version = self.known_version(&state);
        if version > state.version() {
            state = Arc::new(Snapshot::clone(&state).at_version(version));
        }
        Serving {
            store: self.store.clone(),
            description: self.description.clone(),
            state,
            health: self.health,
            is_expired: false,
            proof: self.proof,
            changed_at: self.changed_at,
            unproven_since: self.wanted.map(|it| it.waiting_since),
            has_failed_proof: self.has_failed_proof,
            has_bookmarks: prover.has_bookmarks(now),
            awaits_bookmark: prover.awaits_bookmark(),
            history: History {
                oldest,
                lost_through: self.rewinds.lost_through(oldest),
                complete_since: self.complete_since,
                widest: self.widest,
            },
        }
    }
}
