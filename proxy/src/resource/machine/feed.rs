//! The life of the store of one encoding: empty, serving, lost, and filled again.

use std::time::{Duration, Instant};

use kubeveil_cache::wire::Encoding;

use super::fill::{Fill, Widening};
use super::prover::Prover;
use super::rewind::Rewind;
use super::store::ServingStore;
use super::watch::Watch;
use super::{Context, Effect, FeedInput, Loss, Request, Retry, Slot};
use crate::resource::describe::FillError;
use crate::resource::view::{Health, Refusal, Serving, View};
use crate::telemetry::cache_status::Bypass;
use crate::upstream::Form;

/// What cannot be cached by its nature is looked at again after this long.
const UNCACHEABLE_PAUSE: Duration = Duration::from_secs(60);
/// What did not fit is measured again after this long, in case it has shrunk.
const OVER_MEMORY_PAUSE: Duration = Duration::from_secs(300);
const MAX_FILL_PAUSE: Duration = Duration::from_secs(10);
/// A store that has served this long is filled again without the pauses of earlier failures.
const STABLE: Duration = Duration::from_secs(30);

pub(super) enum Phase {
    Empty,
    Serving(Box<ServingStore>),
    /// Its watchers stay until the next fill shows what they have missed.
    Lost(Box<ServingStore>, Loss, Instant),
}

impl Phase {
    pub fn store(&self) -> Option<&ServingStore> {
        match self {
            Self::Empty => None,
            Self::Serving(it) | Self::Lost(it, ..) => Some(it),
        }
    }
}

/// What the feed's one list is for.
pub(super) enum Listing {
    Describing(Form),
    Fill(Box<Fill>),
    Widening(Widening),
    Rewind(Box<Rewind>),
}

pub(super) struct Feed {
    pub encoding: Encoding,
    pub phase: Phase,
    pub listing: Option<Listing>,
    pub watch: Watch,
    /// The widest form that readers have asked for, and the widest that the proxy needs itself.
    wanted: Option<Form>,
    pub pinned: Option<Form>,
    pub refusal: Option<Refused>,
    pub fills: Retry,
}

pub(super) struct Refused {
    pub shown: Refusal,
    until: Instant,
    /// The room with which it may be tried sooner.
    room: usize,
}

impl Feed {
    pub fn new(encoding: Encoding, now: Instant) -> Self {
        Self {
            encoding,
            phase: Phase::Empty,
            listing: None,
            watch: Watch::new(now),
            wanted: None,
            pinned: None,
            refusal: None,
            fills: Retry::new(now, MAX_FILL_PAUSE),
        }
    }

    pub fn serving(&mut self) -> Option<&mut ServingStore> {
        match &mut self.phase {
            Phase::Serving(serving) => Some(serving),
            _ => None,
        }
    }

    /// `room` is what this feed may take in all.
    pub fn handle(&mut self, input: FeedInput, room: usize, cx: &mut Context) {
        match input {
            FeedInput::Open { form, is_pinned } => {
                let refusal = self.refusal.as_ref().filter(|it| it.shown.form <= form);
                self.pinned = self.pinned.max(is_pinned.then_some(form));
                if is_pinned || refusal.is_none_or(|it| it.until <= cx.now || it.room <= room) {
                    self.wanted = self.wanted.max(Some(form));
                }
            }
            FeedInput::Lose(loss) => self.lose(loss, cx),
            FeedInput::Prove(want) => (self.serving().into_iter()).for_each(|it| it.want(want, cx)),
            FeedInput::Resume(version) => {
                (self.serving().into_iter()).for_each(|it| it.rewinds.want(version, cx.now));
            }
            FeedInput::Described(description) => self.list(description, cx),
            FeedInput::Items(objects) => self.take_items(objects, room, cx),
            FeedInput::EndOfPage(page) => self.end_page(page, room, cx),
            FeedInput::ListFailed(error) => self.fail(error, cx),
            FeedInput::Opened => self.note_opened(cx),
            FeedInput::Events(changes) => self.take_events(changes, room, cx),
            FeedInput::Ended(end) => self.end_watch(end, cx),
            FeedInput::Checked => (self.serving().into_iter()).for_each(|it| it.note_checked()),
        }
    }

    /// Does what is due.
    pub fn advance(&mut self, cx: &mut Context) {
        self.finish_widening(cx);
        self.advance_rewind(cx);
        // A store comes back in the form that it had, so that the two can be compared.
        let missing = match &self.phase {
            Phase::Empty => self.wanted,
            Phase::Serving(it) => self.wanted.filter(|form| *form > it.description.form),
            Phase::Lost(it, ..) => Some(it.description.form),
        };
        if let (Some(form), None) = (missing, &self.listing)
            && cx.has_come(self.fills.at)
        {
            self.listing = Some(Listing::Describing(form));
            let request = Request::Describe(self.encoding, form);
            cx.send(Slot::List(self.encoding), request);
        }
        self.advance_watch(cx);
        let (encoding, is_followed) = (self.encoding, self.is_followed(cx));
        if let Some(serving) = self.serving().filter(|_| is_followed) {
            serving.verify(encoding, cx);
        }
    }

    pub fn lose(&mut self, loss: Loss, cx: &mut Context) {
        let Some(serving) = self.serving() else {
            if loss == Loss::Evicted {
                self.evict(cx);
            }
            return;
        };
        let (form, bytes) = (serving.description.form, serving.store.snapshot().bytes());
        if cx.now - serving.filled_at > STABLE {
            self.fills.backoff.reset();
        }
        cx.effects.push(Effect::Lost(self.encoding, loss));
        self.stop_requests(cx);
        if let Phase::Serving(serving) = std::mem::replace(&mut self.phase, Phase::Empty) {
            self.phase = Phase::Lost(serving, loss, cx.now);
        }
        self.fills.pause(cx.now);
        match loss {
            Loss::Evicted => self.evict(cx),
            Loss::OverMemory => self.refuse(form, FillError::OverMemory(bytes), cx),
            _ => {}
        }
    }

    fn evict(&mut self, cx: &mut Context) {
        self.stop_requests(cx);
        self.close_store();
        *self = Self::new(self.encoding, cx.now);
    }

    fn stop_requests(&mut self, cx: &mut Context) {
        let slots = [Slot::List, Slot::Watch, Slot::Check, Slot::Definition];
        (slots.into_iter()).for_each(|slot| cx.cancel(slot(self.encoding)));
        (self.listing, self.watch) = (None, Watch::new(cx.now));
    }

    /// Ends its watches, and frees it.
    pub fn close_store(&mut self) {
        match std::mem::replace(&mut self.phase, Phase::Empty) {
            Phase::Empty => {}
            Phase::Serving(it) => it.store.close(Loss::Evicted.ending()),
            Phase::Lost(it, loss, _) => it.store.close(loss.ending()),
        }
    }

    /// Gives the list up. A store that serves goes on as it was.
    pub fn fail(&mut self, error: FillError, cx: &mut Context) {
        cx.cancel(Slot::List(self.encoding));
        let form = match self.listing.take() {
            None => return,
            Some(Listing::Rewind(rewind)) => return self.fail_rewind(&rewind, &error, cx),
            Some(Listing::Describing(form)) => form,
            Some(Listing::Fill(fill)) => {
                self.stop_requests(cx);
                fill.description.form
            }
            Some(Listing::Widening(widening)) => {
                self.restart_watch(cx);
                widening.description.form
            }
        };
        self.refuse(form, error, cx);
    }

    fn refuse(&mut self, form: Form, error: FillError, cx: &mut Context) {
        self.fills.pause(cx.now);
        let (until, room) = match error {
            // With a tenth to spare, so that it stays.
            FillError::OverMemory(bytes) => (cx.now + OVER_MEMORY_PAUSE, bytes + bytes / 10),
            FillError::Table | FillError::Uncacheable(_) => {
                (cx.now + UNCACHEABLE_PAUSE, usize::MAX)
            }
            FillError::Failed(_) => (self.fills.at, 0),
        };
        let reason = error.reason();
        // An apiserver that has just started refuses lists for a moment.
        let may_return = matches!(error, FillError::Failed(_)) && reason != Bypass::Uncacheable;
        if let Phase::Lost(_, loss, since) = self.phase
            && !(may_return && loss == Loss::Expired && !cx.has_failed_too_long(since))
        {
            self.close_store();
        }
        // Anything but the proxy's own need is tried again only when readers ask again.
        self.wanted = (self.phase.store().map(|it| it.description.form)).max(self.pinned);
        if self.pinned >= Some(form) {
            self.fills.at = until;
        }
        let cause = error.to_string().into();
        let shown = Refusal {
            form,
            reason,
            cause,
        };
        self.refusal = Some(Refused { shown, until, room });
    }

    pub fn bytes(&self) -> usize {
        let held = (self.phase.store()).map_or(0, |it| it.store.snapshot().bytes());
        match &self.listing {
            Some(Listing::Fill(fill)) => (held + fill.added).max(fill.expected.bytes()),
            Some(Listing::Widening(widening)) => held.max(widening.expected.bytes()),
            Some(Listing::Rewind(rewind)) => held + rewind.added,
            Some(Listing::Describing(_)) | None => held,
        }
    }

    pub fn view(&self, prover: &Prover, now: Instant) -> View {
        View {
            wanted: self.wanted,
            serving: match &self.phase {
                Phase::Serving(serving) => Some(serving.view(prover, now)),
                // Nothing is known against it. A watch that resumes now, and has missed nothing,
                // would get 410 from an apiserver that has restarted.
                Phase::Lost(old, Loss::Expired, since) => Some(Serving {
                    health: Health::Verifying(old.health.unwell_since().unwrap_or(*since)),
                    is_expired: true,
                    has_failed_proof: self.refusal.is_some(),
                    ..old.view(prover, now)
                }),
                _ => None,
            },
            refusal: self.refusal.as_ref().map(|it| it.shown.clone()),
            ..View::default()
        }
    }
}
