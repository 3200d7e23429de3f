//! One catching up for all watches that resume from before a store's history, as after a restart.
//!
//! A second store is filled at the oldest version that is wanted, and follows a watch from there.
//! Once it has reached the first store's history, its watchers move over and its watch ends.

use std::sync::Arc;
use std::time::Duration;

use kubeveil_cache::{Ending, Snapshot, Store};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::CachedResource;
use super::feed::watch_from;
use super::fill::same_or_new;
use super::freshness::{BOOKMARK_WATCH_SECONDS, Batch};
use super::pages::{Pages, Part};
use crate::memory;
use crate::request::Query;
use crate::upstream::{Events, Pings, Result, UpstreamError};

/// Fewer watches than this do not pay for a list. They are forwarded, and move when they can.
const MIN_WATCHES: usize = 3;
/// After this many lists, each further one takes twice as many watches.
const EASY_LISTS: u32 = 4;
/// So that those who reconnect together share the first list.
const GATHER: Duration = Duration::from_millis(100);
/// How long the second store is kept for latecomers, and waits without a watcher.
const KEEP: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct CatchUp {
    state: Mutex<State>,
    lists: Batch<()>,
    listed: Notify,
}

#[derive(Default)]
struct State {
    wanted: Vec<u64>,
    /// The apiserver could not help with this version, and is not asked about older ones.
    refused_through: u64,
    /// How many there have been, each soon after the one before, and when the last began.
    lists: Option<(u32, Instant)>,
    past: Option<Arc<Store>>,
}

impl State {
    fn recent_lists(&self) -> u32 {
        (self.lists.filter(|(_, at)| at.elapsed() < 5 * KEEP)).map_or(0, |(count, _)| count)
    }
}

/// Counts a version as wanted for as long as a watch waits for it.
struct Wanted<'a>(&'a CatchUp, u64);

impl Drop for Wanted<'_> {
    fn drop(&mut self) {
        let wanted = &mut self.0.state.lock().wanted;
        if let Some(position) = wanted.iter().position(|it| *it == self.1) {
            wanted.swap_remove(position);
        }
    }
}

impl CachedResource {
    /// The store from which a watch after `version` can start now.
    pub fn store_from(&self, version: u64) -> Option<Arc<Store>> {
        if self.store.remembers(version) {
            return Some(self.store.clone());
        }
        let past = self.catch_up.state.lock().past.clone();
        past.filter(|it| it.remembers(version))
    }

    /// Whether `more` watches from before its history, with those that wait, are worth a list.
    pub fn is_worth_catching_up(&self, more: usize) -> bool {
        let state = self.catch_up.state.lock();
        let factor = 1 << state.recent_lists().saturating_sub(EASY_LISTS).min(16);
        state.wanted.len() + more >= MIN_WATCHES * factor
    }

    /// Waits for [`store_from`](Self::store_from). Unless it `is_needed`, that is only when enough
    /// others wait too. `None` if the apiserver no longer has that version.
    pub async fn catch_up(self: &Arc<Self>, version: u64, is_needed: bool) -> Option<Arc<Store>> {
        let shared = &self.catch_up;
        shared.state.lock().wanted.push(version);
        let _wanted = Wanted(shared, version);
        loop {
            let listed = shared.listed.notified();
            if let Some(store) = self.store_from(version) {
                return Some(store);
            }
            if version <= shared.state.lock().refused_through {
                return None;
            }
            let is_worth_it = self.is_worth_catching_up(0);
            if is_needed && !is_worth_it && shared.state.lock().recent_lists() >= 2 * EASY_LISTS {
                return None;
            }
            if is_needed || is_worth_it {
                let cached = self.clone();
                let list = move || cached.clone().list_past();
                shared.lists.join(&self.tasks, list).await?;
            } else {
                listed.await;
            }
        }
    }

    /// The state at `version`, from whichever store has it or is about to.
    pub(super) async fn past_state(&self, version: u64) -> Option<Arc<Snapshot>> {
        let store = self.store_from(version)?;
        if store.position() < version {
            let past = store.snapshot();
            if past.digest() == self.store.snapshot().digest() {
                return Some(past);
            }
            let time_limit = Duration::from_secs(BOOKMARK_WATCH_SECONDS);
            timeout(time_limit, store.reached(version)).await.ok()?;
        }
        store.snapshot_at(version)
    }

    async fn list_past(self: Arc<Self>) -> Option<()> {
        sleep(GATHER).await;
        let shared = &self.catch_up;
        let (mut wanted, refused) = {
            let state = shared.state.lock();
            (state.wanted.clone(), state.refused_through)
        };
        wanted.retain(|it| *it > refused && self.store_from(*it).is_none());
        wanted.sort_unstable();
        let Some(&oldest) = wanted.first() else {
            return Some(());
        };
        let count = shared.state.lock().recent_lists() + 1;
        let listed = self.list_at(oldest).await;
        if !listed.as_ref().is_err_and(|it| it.code() == Some(410)) {
            shared.state.lock().lists = Some((count, Instant::now()));
        }
        match listed {
            Ok(snapshot) => {
                let (past, mut state) = (Store::new(snapshot), shared.state.lock());
                state.past = Some(past.clone());
                tokio::spawn(self.tasks.guard("catch-up", self.clone().serve_past(past)));
            }
            // Giving up the older half finds a version that is left within a few requests.
            Err(error) if error.code() == Some(410) => {
                shared.state.lock().refused_through = wanted[(wanted.len() - 1) / 2];
            }
            Err(_) => return None,
        }
        shared.listed.notify_waiters();
        Some(())
    }

    async fn list_at(&self, version: u64) -> Result<Snapshot> {
        let (current, mut past) = (self.store.snapshot(), Snapshot::default());
        let on_page = |part: Part<'_>| {
            if let Part::Item(item) = part {
                past.insert(same_or_new(&current, self.object(item)?));
            }
            // The watches can still be forwarded, so nothing is taken from others for them.
            match memory::used() > memory::limit() {
                true => Err(UpstreamError::from(memory::NoRoom)),
                false => Ok(()),
            }
        };
        let pages = Pages {
            query: Query::default().at_exactly(version),
            ..Pages::of(&self.upstream, &self.key)
        };
        pages.read(on_page).await?;
        Ok(past.at_version(version))
    }

    async fn serve_past(self: Arc<Self>, past: Arc<Store>) {
        let outcome = self.unless_feed_breaks(self.follow_past(&past)).await;
        if let Some(Err(error)) = &outcome
            && error.code() == Some(410)
        {
            // The apiserver has restarted too. Two lists still show who has missed nothing.
            let (current, position) = (self.store.snapshot(), past.position());
            let _ = past.relist(Snapshot::clone(&current), position);
            let refused = &mut self.catch_up.state.lock().refused_through;
            *refused = oldest_in(&error.to_string())
                .map_or(position, |it| it - 1)
                .max(*refused);
        }
        past.close(Ending::Retired);
        // A latecomer must be able to move over, or it would come back for ever.
        for _ in 0..KEEP.as_secs() {
            if self.is_live() && self.store.remembers(past.position()) {
                sleep(Duration::from_secs(1)).await;
            }
        }
        (self.catch_up.state.lock().past).take_if(|it| Arc::ptr_eq(it, &past));
    }

    /// Returns when `past` has reached the store's history, or has lost its watchers.
    async fn follow_past(&self, past: &Store) -> Result<()> {
        // On a quiet resource only a bookmark gets it there, and a short watch is sent one soon.
        let mut seconds = BOOKMARK_WATCH_SECONDS;
        loop {
            let (outgoing, pings) = (
                watch_from(&self.key, past.position(), seconds),
                Pings::default(),
            );
            let opened = Instant::now();
            let mut events = Events::of(self.upstream.open_feed(outgoing, &pings).await?).await?;
            while let Some(first) = events.next().await? {
                if !self.apply(past, first, &mut events)? || self.store.remembers(past.position()) {
                    return Ok(());
                }
            }
            if past.stats().watchers == 0 && seconds == KEEP.as_secs() {
                return Ok(());
            }
            seconds = KEEP.as_secs();
            tokio::time::sleep_until(opened + Duration::from_secs(1)).await;
        }
    }
}

/// The number in parentheses in `too old resource version: 5 (90)`.
fn oldest_in(message: &str) -> Option<u64> {
    let (_, rest) = message.rsplit_once('(')?;
    rest.split_once(')')?.0.parse().ok().filter(|it| *it > 0)
}
