//! The logic of one resource: its two feeds and their proofs, with no I/O and no clock.
//!
//! [`Machine::step`] takes what has happened and the time, and says what to ask the apiserver and
//! when to call again. `docs/architecture.md` draws the states.

mod feed;
mod fill;
mod prover;
mod rewind;
mod store;
mod watch;

use std::sync::Arc;
use std::time::{Duration, Instant};

use kubeveil_cache::wire::Encoding;
use kubeveil_cache::{Change, Ending, Object, Snapshot, Watermark};

pub use prover::{QUIET, Want};
pub use watch::SHORT_WATCH;

use super::Description;
use super::describe::FillError;
use super::view::{Method, View};
use crate::freshness::Revision;
use crate::tasks::backoff::Backoff;
use crate::upstream::{Availability, EndOfPage, Form};
use feed::Feed;
use prover::Prover;

/// History and watchers are kept through any outage, and for this long while an apiserver answers.
const MAX_TIME_FAILING: Duration = Duration::from_secs(90);

pub const ENCODINGS: [Encoding; 2] = [Encoding::Json, Encoding::Protobuf];

pub fn index(encoding: Encoding) -> usize {
    usize::from(encoding == Encoding::Protobuf)
}

pub enum Input {
    Feed(Encoding, FeedInput),
    /// To a probe or a comparison. `None` if it failed.
    Listed(Method, Option<Watermark>),
    /// `None` if etcd cannot tell.
    Revision(Option<Revision>),
    /// Time has passed, an outage has begun or ended, or a store's indexes have changed.
    Tick,
}

pub enum FeedInput {
    /// A reader wants this form. The proxy's own work pins it, so that it is kept whatever the room.
    Open {
        form: Form,
        is_pinned: bool,
    },
    Lose(Loss),
    Prove(Want),
    /// A watch waits for the changes after this version, which is before the history.
    Resume(u64),
    Described(Arc<Description>),
    Items(Vec<Object>),
    EndOfPage(EndOfPage),
    ListFailed(FillError),
    Opened,
    Events(Vec<Change>),
    Ended(End),
    Checked,
}

/// How an upstream watch ended.
#[derive(Clone, Copy, Debug)]
pub enum End {
    Clean,
    /// With 410, and the oldest version that the apiserver still has, if it said.
    Expired(Option<u64>),
    NotFound,
    /// By an apiserver that is ready.
    Forbidden,
    /// With the pause that the apiserver asks for.
    Failed(Duration),
}

/// Why a store is given up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    /// The apiserver cannot continue from its position.
    Expired,
    /// It differs from the apiserver.
    Diverged,
    LabelsChanged,
    RulesChanged,
    DefinitionChanged,
    Outage,
    OverMemory,
    Evicted,
}

impl Loss {
    pub fn name(self) -> &'static str {
        match self {
            Self::Expired => "expired",
            Self::Diverged => "diverged",
            Self::LabelsChanged | Self::RulesChanged => "rules-changed",
            Self::DefinitionChanged => "definition-changed",
            Self::Outage => "outage",
            Self::OverMemory => "max-memory",
            Self::Evicted => "evicted",
        }
    }

    fn ending(self) -> Ending {
        match self {
            Self::Expired | Self::Diverged | Self::LabelsChanged => Ending::Expired,
            _ => Ending::Retired,
        }
    }
}

/// A place for one request at a time. So a resource never has more than two upstream watches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Slot {
    List(Encoding),
    Watch(Encoding),
    Check(Encoding),
    Definition(Encoding),
    /// A probe or a read of etcd, which must not wait behind a long comparison.
    Question,
    Comparison,
}

pub enum Request {
    Describe(Encoding, Form),
    /// A consistent list, or the one at exactly this version.
    List(Arc<Description>, Option<u64>),
    Watch {
        description: Arc<Description>,
        after: u64,
        length: Duration,
        /// The same connection leads to the same apiserver, which no restore can have changed.
        is_on_same_connection: bool,
    },
    /// Looks for what changes objects with no event: their definition, and a sample of this state.
    Check(Arc<Description>, Option<Arc<Snapshot>>),
    /// Answers when the rules, the CRD or the apiserver's version change.
    AwaitRedefinition(Arc<Description>),
    Probe(Arc<Description>),
    Compare,
    Etcd,
}

pub enum Effect {
    /// In place of the slot's last request, of which no more input may come.
    Send(Slot, Request),
    Cancel(Slot),
    /// It must be shown again that the resource lives in the etcd that is watched.
    DistrustEtcd,
    FeedBroke,
    Lost(Encoding, Loss),
}

/// What a step is given, and what it gives back.
pub struct Context {
    pub now: Instant,
    /// The part of `cache.maxMemory` that other resources leave.
    pub room: usize,
    pub verify_interval: Duration,
    pub availability: Availability,
    pub effects: Vec<Effect>,
    /// When [`Input::Tick`] is due.
    pub wake_at: Option<Instant>,
}

impl Context {
    pub fn new(now: Instant, room: usize, verify_interval: Duration) -> Self {
        Self {
            now,
            room,
            verify_interval,
            availability: Availability::default(),
            effects: Vec::new(),
            wake_at: None,
        }
    }

    /// Whether `time` has come. If not, the machine is woken then.
    fn has_come(&mut self, time: Instant) -> bool {
        if time > self.now {
            self.wake_at = Some(self.wake_at.map_or(time, |it| it.min(time)));
        }
        time <= self.now
    }

    /// Whether a store that has been unwell `since` then is to be given up.
    fn has_failed_too_long(&self, since: Instant) -> bool {
        self.availability.up_for(since, self.now) > MAX_TIME_FAILING
    }

    fn send(&mut self, slot: Slot, request: Request) {
        self.effects.push(Effect::Send(slot, request));
    }

    fn cancel(&mut self, slot: Slot) {
        self.effects.push(Effect::Cancel(slot));
    }
}

/// When something that failed may be tried again.
struct Retry {
    backoff: Backoff,
    at: Instant,
}

impl Retry {
    fn new(now: Instant, longest_pause: Duration) -> Self {
        let backoff = Backoff::up_to(longest_pause);
        Self { backoff, at: now }
    }

    fn pause(&mut self, now: Instant) {
        self.at = now + self.backoff.next().unwrap_or_default();
    }

    /// What has failed in an outage says nothing of the time after it.
    fn hasten(&mut self, now: Instant) {
        self.backoff.reset();
        self.at = self.at.min(now);
    }
}

pub struct Machine {
    feeds: [Feed; 2],
    prover: Prover,
    availability: Availability,
}

impl Machine {
    pub fn new(now: Instant) -> Self {
        Self {
            feeds: ENCODINGS.map(|encoding| Feed::new(encoding, now)),
            prover: Prover::new(now),
            availability: Availability::default(),
        }
    }

    pub fn step(&mut self, input: Input, cx: &mut Context) {
        let before = std::mem::replace(&mut self.availability, cx.availability);
        if before.recovered_at != cx.availability.recovered_at {
            let of_feeds = self
                .feeds
                .iter_mut()
                .flat_map(|it| [&mut it.fills, &mut it.watch.retry]);
            of_feeds
                .chain(&mut self.prover.retries)
                .for_each(|it| it.hasten(cx.now));
        }
        match input {
            Input::Feed(encoding, input) => {
                let own = &self.feeds[index(encoding)];
                let room = cx.room.saturating_sub(self.bytes() - own.bytes());
                self.feeds[index(encoding)].handle(input, room, cx);
            }
            Input::Listed(method, listed) => {
                (self.prover).handle_list(method, listed, &mut self.feeds, cx);
            }
            Input::Revision(revision) => self.prover.handle_revision(revision, &mut self.feeds, cx),
            Input::Tick => {}
        }
        self.prover.settle(&mut self.feeds, cx);
        self.feeds.iter_mut().for_each(|feed| feed.advance(cx));
        self.prover.ask(&mut self.feeds, cx);
    }

    pub fn view(&self, encoding: Encoding, now: Instant) -> View {
        View {
            availability: self.availability,
            ..self.feeds[index(encoding)].view(&self.prover, now)
        }
    }

    /// The room that its objects take, or are about to.
    pub fn bytes(&self) -> usize {
        self.feeds.iter().map(Feed::bytes).sum()
    }
}

impl Drop for Machine {
    /// No watcher is left waiting, even after a panic.
    fn drop(&mut self) {
        self.feeds.iter_mut().for_each(Feed::close_store);
    }
}
