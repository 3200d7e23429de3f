//! What the owner of a resource publishes about one of its stores. A view never changes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kubeveil_cache::{Snapshot, Store, Watermark};

use super::{Description, PAGE};
use crate::telemetry::cache_status::Bypass;
use crate::upstream::{Availability, Form};

#[derive(Clone, Default)]
pub struct View {
    /// The widest form that it has, or is about to have.
    pub wanted: Option<Form>,
    pub serving: Option<Serving>,
    pub refusal: Option<Refusal>,
    pub availability: Availability,
}

/// Why a form, and every wider one, could not be filled.
#[derive(Clone)]
pub struct Refusal {
    pub form: Form,
    pub reason: Bypass,
    pub cause: Arc<str>,
}

/// A store that is filled.
#[derive(Clone)]
pub struct Serving {
    pub store: Arc<Store>,
    pub description: Arc<Description>,
    /// Its objects, at the newest version that they are known to hold for.
    pub state: Arc<Snapshot>,
    pub health: Health,
    /// Its feed cannot go on, so a new fill will take its place.
    pub is_expired: bool,
    pub proof: Proof,
    /// When the feed last delivered a change, or else when the store was filled.
    pub changed_at: Instant,
    /// Since when a proof has been wanted in vain.
    pub unproven_since: Option<Instant>,
    /// The last attempt at a proof failed, so no read should wait for the next.
    pub has_failed_proof: bool,
    /// Whether the apiserver sends a bookmark to a short watch, as far as is known.
    pub has_bookmarks: bool,
    /// If so, the next proof is a second or two away.
    pub awaits_bookmark: bool,
    pub history: History,
}

/// From which versions a store can show the past.
#[derive(Clone, Copy)]
pub struct History {
    pub oldest: u64,
    /// It can be extended back to any version after this one.
    pub lost_through: u64,
    /// By form, the version since which every object has had at least that form.
    pub complete_since: [u64; 3],
    /// The widest form that any object has had.
    pub widest: Form,
}

/// Each time is when the store was last `Live`, however often the feed has come and gone since.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    Live,
    /// The feed broke, or a proof contradicted the store. The cluster may have been restored from a
    /// backup, so nothing is proven until the store has been compared with it.
    Verifying(Instant),
    /// An attempt to open the feed again has failed.
    Down(Instant),
}

/// A state that has every write which finished before `began`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Proof {
    pub began: Instant,
    pub watermark: Watermark,
    pub method: Method,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// etcd's revision, and the last change of the resource before it.
    Etcd,
    /// The version of a consistent list of one absent name.
    Probe,
    /// The version and the digest of a consistent list of everything.
    Comparison,
}

impl Method {
    /// The cheapest for a store of so many objects.
    pub fn for_store(objects: usize, has_etcd: bool) -> Self {
        match objects {
            _ if has_etcd => Self::Etcd,
            ..=PAGE => Self::Comparison,
            _ => Self::Probe,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Etcd => "etcd",
            Self::Probe => "probe",
            Self::Comparison => "comparison",
        }
    }
}

impl Health {
    pub fn unwell_since(self) -> Option<Instant> {
        match self {
            Self::Live => None,
            Self::Verifying(since) | Self::Down(since) => Some(since),
        }
    }
}

impl View {
    /// Whether nothing has been asked of it.
    pub fn is_closed(&self) -> bool {
        self.wanted.is_none() && self.refusal.is_none()
    }

    pub fn is_forbidden(&self) -> bool {
        let refusal = self.refusal.as_ref().filter(|_| self.serving.is_none());
        refusal.is_some_and(|it| it.reason == Bypass::ProxyForbidden)
    }

    pub fn has_watchers(&self) -> bool {
        (self.serving.as_ref()).is_some_and(|it| it.store.stats().watchers > 0)
    }

    /// The store, if its objects have at least `form`.
    pub fn serving(&self, form: Form) -> Option<&Serving> {
        (self.serving.as_ref()).filter(|it| it.description.form >= form)
    }

    /// The same, if its feed is up and verified.
    pub fn live(&self, form: Form) -> Option<&Serving> {
        self.serving(form).filter(|it| it.health == Health::Live)
    }

    /// The same in any health, if it was proven within `max_age`.
    pub fn proven_within(&self, form: Form, max_age: Duration, now: Instant) -> Option<&Serving> {
        self.serving(form)
            .filter(|it| now - it.proof.began <= max_age)
    }

    /// Why it does not have `form`, unless that is only a matter of time.
    pub fn refusal(&self, form: Form) -> Option<&Refusal> {
        (self.refusal.as_ref()).filter(|it| it.form <= form)
    }
}

impl Serving {
    /// The time before which every finished write is in `state`.
    pub fn proven_since(&self) -> Option<Instant> {
        let holds = self.health == Health::Live && self.state.has_reached(self.proof.watermark);
        holds.then_some(self.proof.began)
    }

    /// How long it has been without a trusted feed, or has failed to give a proof.
    pub fn lag(&self, now: Instant) -> Duration {
        let since = self.unproven_since.into_iter();
        let since = since.chain(self.health.unwell_since()).min();
        since.map_or(Duration::ZERO, |it| now - it)
    }

    /// The memory that it counts for in `cache.maxMemory`.
    pub fn bytes(&self) -> usize {
        self.store.stats().bytes + self.description.segments.bytes()
    }
}
