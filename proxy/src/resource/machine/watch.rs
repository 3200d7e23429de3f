//! The one upstream watch of a feed. It serves whichever of the store, its fill or its past needs it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kubeveil_cache::Change;

use super::feed::{Feed, Listing, Phase};
use super::prover::QUIET;
use super::{Context, Effect, End, Loss, Request, Retry, Slot};
use crate::resource::Description;
use crate::resource::view::Health;
use crate::upstream::UpstreamError;

/// The apiserver sends a bookmark about 2 s before a watch ends, and none to a shorter watch.
pub const SHORT_WATCH: Duration = Duration::from_secs(3);
/// A feed that a ready apiserver refuses is given up after this long.
const MAX_FORBIDDEN: Duration = Duration::from_secs(10);
/// A watch that lasts this much longer than it was asked to is broken.
const OVERDUE: Duration = Duration::from_secs(30);
const MAX_PAUSE: Duration = Duration::from_secs(3);
/// The longest `Retry-After` that a feed obeys.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(10);

pub(super) struct Watch {
    state: WatchState,
    pub retry: Retry,
}

#[derive(Clone, Copy)]
enum WatchState {
    /// The next one needs a new connection, unless the last one ended cleanly.
    Closed { is_clean: bool },
    Sent {
        opened_at: Option<Instant>,
        ends_at: Instant,
    },
}

impl Watch {
    pub fn new(now: Instant) -> Self {
        Self {
            state: WatchState::Closed { is_clean: false },
            retry: Retry::new(now, MAX_PAUSE),
        }
    }

    /// Whether it has been open for a moment. The apiserver refuses some only by their first event.
    pub fn is_accepted(&self, cx: &mut Context) -> bool {
        matches!(self.state, WatchState::Sent { opened_at: Some(at), .. } if cx.has_come(at + QUIET))
    }
}

impl Feed {
    /// In which form, and after which version, changes are needed.
    fn needed(&self) -> Option<(&Arc<Description>, u64)> {
        match (&self.listing, &self.phase) {
            (Some(Listing::Fill(fill)), _) => Some((&fill.description, fill.position?)),
            (_, Phase::Empty | Phase::Lost(..)) => None,
            (Some(Listing::Widening(widening)), Phase::Serving(it)) => {
                Some((&widening.description, it.store.position()))
            }
            (Some(Listing::Rewind(rewind)), Phase::Serving(it)) => {
                let store = rewind.past.as_ref().unwrap_or(&it.store);
                Some((&it.description, store.position()))
            }
            (_, Phase::Serving(it)) => Some((&it.description, it.store.position())),
        }
    }

    pub(super) fn advance_watch(&mut self, cx: &mut Context) {
        if matches!(self.watch.state, WatchState::Sent { ends_at, .. } if cx.has_come(ends_at + OVERDUE))
        {
            self.break_off(cx);
        }
        if matches!(self.watch.state, WatchState::Closed { .. })
            && self.needed().is_some()
            && cx.has_come(self.watch.retry.at)
        {
            self.send_watch(Duration::from_secs(fastrand::u64(300..600)), cx);
        }
    }

    /// To be called whenever what the watch is needed for has changed.
    pub(super) fn restart_watch(&mut self, cx: &mut Context) {
        if let WatchState::Sent { .. } = self.watch.state {
            self.watch.state = WatchState::Closed { is_clean: true };
            cx.cancel(Slot::Watch(self.encoding));
        }
    }

    /// For a watch that is open and useless. The next one gets a new connection.
    pub(super) fn break_off(&mut self, cx: &mut Context) {
        cx.cancel(Slot::Watch(self.encoding));
        self.end_watch(End::Failed(Duration::ZERO), cx);
    }

    /// Only a bookmark moves the position of a quiet store, and a short watch is sent one soon.
    pub(super) fn ask_for_bookmark(&mut self, cx: &mut Context) {
        if let WatchState::Sent { .. } = self.watch.state {
            self.send_watch(SHORT_WATCH, cx);
        }
    }

    fn send_watch(&mut self, length: Duration, cx: &mut Context) {
        let Some((description, after)) = self.needed() else {
            return;
        };
        let has_broken = matches!(self.watch.state, WatchState::Closed { is_clean: false });
        let request = Request::Watch {
            description: description.clone(),
            after,
            length,
            is_on_same_connection: !has_broken,
        };
        cx.send(Slot::Watch(self.encoding), request);
        let (opened_at, ends_at) = (None, cx.now + length);
        self.watch.state = WatchState::Sent { opened_at, ends_at };
        cx.has_come(ends_at + OVERDUE);
    }

    pub(super) fn note_opened(&mut self, cx: &Context) {
        if let WatchState::Sent { opened_at, .. } = &mut self.watch.state {
            *opened_at = Some(cx.now);
        }
    }

    /// Whether the store is live, or could be once it has been verified.
    pub(super) fn is_followed(&mut self, cx: &mut Context) -> bool {
        let Phase::Serving(serving) = &mut self.phase else {
            return false;
        };
        match serving.health.unwell_since() {
            Some(since) if self.watch.is_accepted(cx) => serving.health = Health::Verifying(since),
            Some(_) => return false,
            None => {}
        }
        true
    }

    pub(super) fn take_events(&mut self, changes: Vec<Change>, room: usize, cx: &mut Context) {
        let applied = match (&mut self.listing, &mut self.phase) {
            (Some(Listing::Fill(fill)), _) => {
                fill.keep(changes);
                return self.make_room(room, cx);
            }
            (_, Phase::Empty | Phase::Lost(..)) => return,
            (Some(Listing::Rewind(rewind)), _) if let Some(past) = &rewind.past => {
                past.apply(changes)
            }
            (Some(Listing::Widening(widening)), Phase::Serving(it)) => {
                it.apply(changes, Some(&mut widening.trail), cx.now)
            }
            (_, Phase::Serving(it)) => it.apply(changes, None, cx.now),
        };
        if applied.is_err() {
            self.lose(Loss::Diverged, cx);
        }
    }

    pub(super) fn end_watch(&mut self, end: End, cx: &mut Context) {
        let WatchState::Sent { opened_at, ends_at } = self.watch.state else {
            return;
        };
        let open_for = opened_at.map_or(Duration::ZERO, |it| cx.now - it);
        // One that ends as it begins delivers nothing, however cleanly it does so.
        let is_clean = matches!(end, End::Clean) && open_for >= QUIET;
        self.watch.state = WatchState::Closed { is_clean };
        if open_for >= MAX_PAUSE {
            self.watch.retry.backoff.reset();
        }
        if is_clean && cx.now + QUIET >= ends_at {
            return;
        }
        if let (End::Expired(oldest), Some(Listing::Rewind(rewind))) = (end, &self.listing)
            && rewind.past.is_some()
        {
            self.watch.state = WatchState::Closed { is_clean: true };
            return self.skip_lost_past(oldest);
        }
        cx.effects.push(Effect::FeedBroke);
        self.watch.retry.pause(cx.now);
        if let End::Failed(asked) = end {
            self.watch.retry.at += asked.min(MAX_RETRY_AFTER);
        }
        // A fill goes on through a break, unless the changes since its first page are gone.
        let is_final = !matches!(end, End::Clean | End::Failed(_));
        match &mut self.listing {
            Some(Listing::Fill(fill)) if !is_final => fill.has_broken |= !is_clean,
            Some(Listing::Describing(_)) | None => {}
            Some(_) if is_clean => {}
            Some(_) => self.fail(UpstreamError::WATCH_ENDED.into(), cx),
        }
        if let Some(loss) = self.note_break(end, is_clean, cx) {
            self.lose(loss, cx);
        }
    }

    /// What a watch that ended before its time means for a store that serves.
    fn note_break(&mut self, end: End, is_clean: bool, cx: &mut Context) -> Option<Loss> {
        let serving = self.serving()?;
        let description = &serving.description;
        // The apiserver closes these watches when it switches to a new definition, whose defaults
        // and pruning change objects with no event. So do gateways, and the CRD tells which it was.
        let is_unreadable =
            description.definition.is_none() && !description.key.resource.is_built_in();
        let since = serving.health.unwell_since().unwrap_or(cx.now);
        match end {
            // Even if nothing was written: a restarted apiserver may have other gates, and so other defaults.
            End::Expired(_) => return Some(Loss::Expired),
            End::NotFound => return Some(Loss::DefinitionChanged),
            End::Clean if is_unreadable || serving.is_newly_defined => {
                return Some(Loss::DefinitionChanged);
            }
            End::Forbidden if cx.availability.up_for(since, cx.now) > MAX_FORBIDDEN => {
                return Some(Loss::Outage);
            }
            _ if cx.has_failed_too_long(since) => return Some(Loss::Outage),
            _ if is_clean => serving.schedule_check(),
            _ => {
                if let Some(since) = serving.health.unwell_since() {
                    serving.health = Health::Down(since);
                }
                serving.doubt(cx);
            }
        }
        None
    }
}
