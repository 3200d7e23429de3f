//! Proofs from the API alone.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use futures::future::BoxFuture;
use kubeveil_cache::{Change, Snapshot};
use parking_lot::Mutex;
use tokio::time::{sleep, sleep_until, timeout};

use super::cost::{Fallback, Method};
use crate::cacher::feed::watch_from;
use crate::cacher::verify::{Verdict, verify};
use crate::cacher::{self, CachedResource, Proven, Scope, Selection};
use crate::tasks::batch::Batch;
use crate::upstream::{Credentials, Events};

const TIMEOUT: Duration = Duration::from_secs(20);
/// The apiserver sends a bookmark about 2 s before a watch ends, and none to a shorter watch.
pub const BOOKMARK_WATCH_SECONDS: u64 = 3;
/// An apiserver that sent no bookmark is not asked for one again for this long.
const BOOKMARK_PAUSE: Duration = Duration::from_secs(300);
/// Between comparisons, so that the readers of one can come back in time for the next.
const COMPARISON_PAUSE: Duration = Duration::from_millis(5);
/// Those who wait for a bookmark wait long anyway, so they share few probes.
const BOOKMARK_PROBE_PAUSE: Duration = Duration::from_millis(50);
/// How many paged lists keep the state that was proven for their scope alone.
const MAX_HELD: usize = 8;

#[derive(Default)]
pub(super) struct State {
    probes: Batch<u64>,
    bookmark_probes: Batch<u64>,
    bookmarks: Batch<()>,
    /// The highest version that a read has wanted a bookmark for.
    wanted_bookmark: AtomicU64,
    comparisons: Mutex<HashMap<Scope, Weak<Comparisons>>>,
    no_bookmarks_since: Mutex<Option<Instant>>,
    /// Newest first.
    held: Mutex<Vec<(Scope, Arc<Snapshot>)>>,
}

/// Those of one scope.
#[derive(Default)]
struct Comparisons {
    rounds: Batch<Proven>,
    not_before: Mutex<Option<Instant>>,
}

impl CachedResource {
    /// Keeps a state for the later pages of a list of `scope`.
    pub fn hold(&self, scope: &Scope, state: &Proven) {
        if state.is_whole {
            self.store.hold(&state.snapshot);
        } else if self.held(scope, state.snapshot.version()).is_none() {
            let mut held = self.proofs.api.held.lock();
            held.truncate(MAX_HELD - 1);
            held.insert(0, (scope.clone(), state.snapshot.clone()));
        }
    }

    /// The state at `version` that was proven for `scope` alone.
    pub fn held(&self, scope: &Scope, version: u64) -> Option<Proven> {
        let held = self.proofs.api.held.lock();
        let (_, snapshot) = (held.iter()).find(|it| it.0 == *scope && it.1.version() == version)?;
        let (snapshot, is_whole) = (snapshot.clone(), false);
        Some(Proven { snapshot, is_whole })
    }

    /// Gives up the oldest state that is kept for later pages, and returns whether there was one.
    pub(in crate::cacher) fn release_held(&self) -> bool {
        self.store.release_oldest() || self.proofs.api.held.lock().pop().is_some()
    }

    /// Once the position has passed such a state, history has it.
    pub(in crate::cacher) fn drop_held_if_passed(&self, position: u64) {
        (self.proofs.api.held.lock()).retain(|(_, it)| it.version() > position);
    }
}

/// The state, with the name of the proof that gave it.
pub(super) async fn prove(
    cached: &Arc<CachedResource>,
    selection: &Selection,
    method: Method,
    caller: &Credentials,
) -> Option<(&'static str, Proven)> {
    let (state, all) = (&cached.proofs.api, Selection::default());
    let by_probe = async |wait: Duration| {
        let version = probe(cached, &state.probes, Duration::ZERO).await?;
        let reached = timeout(wait, reach(cached, version)).await.ok();
        cached.proofs.traffic.note_probe(reached.is_some());
        reached
    };
    let by_bookmark = async || {
        let version = probe(cached, &state.bookmark_probes, BOOKMARK_PROBE_PAUSE).await?;
        state.wanted_bookmark.fetch_max(version, Relaxed);
        // A bookmark moves the store's position, and so completes `reach`.
        let bookmarks = async { while fetch_bookmark(cached).await.is_some() {} };
        tokio::select! {
            biased;
            reached = reach(cached, version) => Some(reached),
            () = bookmarks => None,
        }
    };
    let proven = async {
        let probed = match (method.fallback, method.probe) {
            (Fallback::Bookmark, _) => by_bookmark().await,
            (_, Some(wait)) => by_probe(wait).await,
            (_, None) => None,
        };
        if let Some(snapshot) = probed {
            return Some(("probe", Proven::whole(snapshot)));
        }
        let compared = match method.fallback {
            Fallback::Forward => return None,
            _ if method.is_as_caller => {
                judge(cached, verify(cached, selection, Some(caller)).await)
            }
            Fallback::CompareScope => compare(cached, selection).await,
            Fallback::CompareStore | Fallback::Bookmark => compare(cached, &all).await,
        };
        Some(("comparison", compared?))
    };
    timeout(TIMEOUT, proven).await.ok().flatten()
}

async fn reach(cached: &CachedResource, version: u64) -> Arc<Snapshot> {
    if let Some(known) = cached.known_at(version) {
        return known;
    }
    cached.store.reached(version).await;
    cached.store.snapshot()
}

/// The version of the resource's storage, read after this call began.
async fn probe(cached: &Arc<CachedResource>, rounds: &Batch<u64>, pause: Duration) -> Option<u64> {
    let fetch = with(cached, move |cached| async move {
        let (key, position) = (&cached.key, cached.store.position());
        let is_namespaced = cached.description.is_namespaced;
        let probe = cacher::probe(
            &cached.upstream,
            &key.resource,
            is_namespaced,
            &key.namespace,
        );
        // The next round waits for this one, so a dead connection must not hold it for long.
        let version = timeout(TIMEOUT / 2, probe).await.ok()?.ok()?;
        if version < position {
            cached.mark_unverified();
            return None;
        }
        if !pause.is_zero() && version > position {
            sleep(pause).await;
        }
        Some(version)
    });
    rounds.join(&cached.tasks, fetch).await
}

/// The state of `selection` at a version read after this call began, from a list of its metadata.
pub(super) async fn compare(cached: &Arc<CachedResource>, selection: &Selection) -> Option<Proven> {
    let comparisons = {
        let mut by_scope = cached.proofs.api.comparisons.lock();
        by_scope.retain(|_, it| it.strong_count() > 0);
        let known = by_scope.entry(selection.scope.clone()).or_default();
        let comparisons = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&comparisons);
        comparisons
    };
    let shared = (Arc::downgrade(&comparisons), Arc::new(selection.clone()));
    let fetch = with(cached, move |cached| {
        let (comparisons, selection) = (shared.0.upgrade(), shared.1.clone());
        async move {
            let not_before = &comparisons?.not_before;
            let due = *not_before.lock();
            if let Some(due) = due {
                sleep_until(due.into()).await;
            }
            let verdict = verify(&cached, &selection, None).await;
            *not_before.lock() = Some(Instant::now() + COMPARISON_PAUSE);
            judge(&cached, verdict)
        }
    });
    comparisons.rounds.join(&cached.tasks, fetch).await
}

fn judge(cached: &CachedResource, verdict: Verdict) -> Option<Proven> {
    match verdict {
        Verdict::Same(proven) => return Some(proven),
        Verdict::Different => cached.mark_unverified(),
        Verdict::Lagging | Verdict::Unknown => {}
    }
    None
}

/// Moves a quiet store's position by a bookmark from a second, short watch. `None` if none comes.
async fn fetch_bookmark(cached: &Arc<CachedResource>) -> Option<()> {
    let fetch = with(cached, |cached| async move {
        let (store, start) = (&cached.store, cached.store.position());
        // The apiserver sends no bookmark at the version that a watch starts from. Its silence
        // says that it sends none at all only if it is known to have a later version.
        if start >= cached.proofs.api.wanted_bookmark.load(Relaxed) {
            return Some(());
        }
        let paused = &cached.proofs.api.no_bookmarks_since;
        if paused
            .lock()
            .is_some_and(|since| since.elapsed() < BOOKMARK_PAUSE)
        {
            return None;
        }
        let outgoing = watch_from(&cached.key, start, BOOKMARK_WATCH_SECONDS);
        let opened = cached.upstream.open_own(outgoing).await.ok()?;
        let mut events = Events::of(opened).await.ok()?;
        let limit = Duration::from_secs(BOOKMARK_WATCH_SECONDS + 1);
        let Some(frame) = timeout(limit, events.next()).await.ok()?.ok()? else {
            if store.position() == start {
                *paused.lock() = Some(Instant::now());
            }
            return None;
        };
        match cached.change(&frame).ok()? {
            // This watch saw nothing between the store's position and the bookmark.
            Change::Progress(version) => store.advance(version),
            // Changes reach the store through its feed alone.
            Change::Put(object) | Change::Delete(object) => {
                let delivered = timeout(limit, store.reached(object.version())).await;
                delivered.map_err(|_| cached.report_lag()).ok()?;
            }
        }
        Some(())
    });
    cached.proofs.api.bookmarks.join(&cached.tasks, fetch).await
}

/// A question for a [`Batch`], which outlives the read that asks it.
fn with<T, F, A>(
    cached: &Arc<CachedResource>,
    fetch: A,
) -> impl Fn() -> BoxFuture<'static, Option<T>> + Clone + use<T, F, A>
where
    T: Send,
    F: Future<Output = Option<T>> + Send + 'static,
    A: Fn(Arc<CachedResource>) -> F + Clone,
{
    let cached = cached.clone();
    move || {
        let (fetched, cached) = (fetch(cached.clone()), cached.clone());
        Box::pin(async move { cached.unless_feed_breaks(fetched).await? })
    }
}
