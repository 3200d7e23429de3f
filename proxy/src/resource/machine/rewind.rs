//! Extending a store's history back, for the watches that resume from before it after a restart.
//!
//! One list gives the state at the oldest version that is wanted. The feed's watch then goes back
//! there, and its events are applied to that state until it has reached the store's own history.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kubeveil_cache::{Snapshot, Store};

use super::feed::{Feed, Listing, Phase};
use super::watch::SHORT_WATCH;
use super::{Context, Request, Slot};
use crate::resource::describe::FillError;
use crate::resource::view::Health;

/// So that those who reconnect together share the first list.
const GATHER: Duration = Duration::from_millis(100);
/// Each costs a list and holds up the store's own events for a moment, so one store gets no more.
const MAX_REWINDS: u32 = 4;
const MAX_WANTED: usize = 4096;

#[derive(Default)]
pub(super) struct Rewinds {
    /// In ascending order, and since when.
    wanted: Vec<u64>,
    gathering_since: Option<Instant>,
    /// The apiserver could not help with this version, and is not asked about older ones.
    lost_through: u64,
    /// Where the history began before anything was trimmed from it.
    floor: u64,
    count: u32,
}

#[derive(Default)]
pub(super) struct Rewind {
    version: u64,
    pub state: Snapshot,
    /// The bytes that it does not share with the store.
    pub added: usize,
    /// Once the list has ended.
    pub past: Option<Arc<Store>>,
    /// Its position, and when that last moved.
    progress: Option<(u64, Instant)>,
}

impl Rewinds {
    pub fn new(floor: u64) -> Self {
        Self {
            floor,
            ..Self::default()
        }
    }

    pub fn want(&mut self, version: u64, now: Instant) {
        if let Err(position) = self.wanted.binary_search(&version) {
            self.wanted.insert(position, version);
            self.wanted.truncate(MAX_WANTED);
        }
        self.gathering_since.get_or_insert(now);
    }

    /// A history that has been trimmed has no room for more.
    pub fn lost_through(&self, oldest: u64) -> u64 {
        match oldest > self.floor || self.count == MAX_REWINDS {
            true => u64::MAX,
            false => self.lost_through,
        }
    }
}

impl Feed {
    pub(super) fn advance_rewind(&mut self, cx: &mut Context) {
        let Phase::Serving(serving) = &mut self.phase else {
            return;
        };
        let (store, rewinds) = (&serving.store, &mut serving.rewinds);
        if let Some(Listing::Rewind(rewind)) = &mut self.listing
            && let Some(past) = &rewind.past
        {
            let has_begun = past.position() > rewind.version || self.watch.is_accepted(cx);
            if has_begun && store.extend_history(past) {
                (rewinds.floor, rewinds.count) = (rewind.version, rewinds.count + 1);
                self.listing = None;
                self.restart_watch(cx);
                return self.advance_rewind(cx);
            }
            // The store gets no events meanwhile, so this must not stand still for long.
            rewind.progress.take_if(|it| it.0 != past.position());
            let (_, moved_at) = *rewind.progress.get_or_insert((past.position(), cx.now));
            if cx.has_come(moved_at + SHORT_WATCH) {
                self.restart_watch(cx);
                self.fail(FillError::Uncacheable("its past cannot be replayed"), cx);
            }
            return;
        }
        let (Some(since), None, Health::Live) =
            (rewinds.gathering_since, &self.listing, serving.health)
        else {
            return;
        };
        let oldest = store.oldest();
        let lost_through = rewinds.lost_through(oldest);
        (rewinds.wanted).retain(|it| *it > lost_through && *it < oldest);
        match rewinds.wanted.first() {
            None => rewinds.gathering_since = None,
            Some(&version) if cx.has_come(since + GATHER) => {
                self.listing = Some(Listing::Rewind(Box::new(Rewind {
                    version,
                    ..Rewind::default()
                })));
                let request = Request::List(serving.description.clone(), Some(version));
                cx.send(Slot::List(self.encoding), request);
            }
            Some(_) => {}
        }
    }

    pub(super) fn fail_rewind(&mut self, rewind: &Rewind, error: &FillError, cx: &mut Context) {
        if rewind.past.is_some() {
            self.restart_watch(cx);
        }
        let Some(rewinds) = self.serving().map(|it| &mut it.rewinds) else {
            return;
        };
        let middle = (rewinds.wanted).get(rewinds.wanted.len().saturating_sub(1) / 2);
        match error {
            // Giving up the older half finds a version that is left within a few requests.
            FillError::Failed(error) if error.code() == Some(410) => {
                rewinds.lost_through = middle.map_or(0, |it| *it).max(rewind.version);
            }
            _ => rewinds.count = MAX_REWINDS,
        }
    }

    /// The apiserver has no changes before `oldest`, as after a restart of its own.
    pub(super) fn skip_lost_past(&mut self, oldest: Option<u64>) {
        let (Some(Listing::Rewind(rewind)), Phase::Serving(serving)) =
            (self.listing.take(), &mut self.phase)
        else {
            return;
        };
        let (store, rewinds) = (&serving.store, &mut serving.rewinds);
        rewinds.count += 1;
        rewinds.lost_through = (oldest.unwrap_or(0).saturating_sub(1)).max(rewind.version);
        // With nobody left whom the apiserver could help, two lists still show who has missed nothing.
        if rewinds.wanted.last() <= Some(&rewinds.lost_through)
            && let (Some(past), Some(first)) = (rewind.past, store.snapshot_at(store.oldest()))
            && past.relist(Snapshot::clone(&first)).is_ok()
            && store.extend_history(&past)
        {
            rewinds.floor = rewind.version;
        }
    }
}
