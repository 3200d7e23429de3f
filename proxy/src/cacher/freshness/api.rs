//! Proofs from the API alone.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures::future::BoxFuture;
use kubeveil_cache::{Change, Snapshot};
use parking_lot::Mutex;
use tokio::time::{sleep, sleep_until, timeout};

use super::WaitPolicy;
use super::batch::Batch;
use super::demand::{BRIEF, Demand};
use crate::cacher::feed::watch_from;
use crate::cacher::verify::{Verdict, verify};
use crate::cacher::{self, CachedResource};
use crate::client::Credentials;
use crate::client::Events;

const SHARED_PROOF_TIMEOUT: Duration = Duration::from_secs(8);
/// Up to this size, listing a resource's metadata is quicker than waiting for a bookmark.
const SMALL_STORE: usize = 1000;
/// How many unproven reads at once make a burst, on a small store and on a large one.
const BURST: (usize, usize) = (4, 12);
/// The apiserver sends a bookmark about 2 s before a watch ends, and none to a shorter watch.
const BOOKMARK_WATCH_SECONDS: u64 = 3;
/// An apiserver that sent no bookmark is not asked for one again for this long.
const BOOKMARK_PAUSE: Duration = Duration::from_secs(300);
/// Between comparisons, so that steady demand does not keep the apiserver listing.
const COMPARISON_PAUSE: Duration = Duration::from_millis(20);
/// A burst on a store that is not moving waits for the shared proof anyway, so it probes seldom.
const BURST_PROBE_PAUSE: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct State {
    probes: Batch<u64>,
    bookmarks: Batch<()>,
    comparisons: Batch<Arc<Snapshot>>,
    next_comparison: Mutex<Option<Instant>>,
    no_bookmarks_since: Mutex<Option<Instant>>,
    /// The position at which a probe last found the store behind.
    behind_at: AtomicU64,
    demand: Demand,
}

impl State {
    /// Whether only a new event could make a probe succeed.
    fn is_stuck(&self, cached: &CachedResource) -> bool {
        self.behind_at.load(Relaxed) == cached.store.position()
    }
}

/// The snapshot, with the name of the proof that gave it.
pub(super) async fn prove(
    cached: &Arc<CachedResource>,
    policy: WaitPolicy,
    arrived: Instant,
) -> Option<(&'static str, Arc<Snapshot>)> {
    let state = &cached.proofs.api;
    let is_small = cached.store.snapshot().len() <= SMALL_STORE;
    let demand = &state.demand;
    let burst = if is_small { BURST.0 } else { BURST.1 };
    let _waiting = demand.arrive(arrived, burst, policy);
    if policy == WaitPolicy::BriefUnlessFutile
        && state.is_stuck(cached)
        && demand.is_waiting_futile()
    {
        return None;
    }
    let caught_up = async {
        let version = probe(cached).await?;
        if let Some(known) = cached.known_at(version) {
            return Some(("probe", known));
        }
        cached.store.reached(version).await;
        Some(("probe", cached.store.snapshot()))
    };
    let shared = async {
        if !(is_small && policy == WaitPolicy::Full) {
            sleep_until((arrived + BRIEF).into()).await;
        }
        if policy != WaitPolicy::Full && !demand.is_burst() {
            return None;
        }
        // A bookmark moves the store's position, and so completes `caught_up`.
        while !is_small && fetch_bookmark(cached).await.is_some() {}
        Some(("comparison", compare(cached).await?))
    };
    let either = async {
        tokio::select! {
            biased;
            proven = caught_up => proven,
            proven = shared => proven,
        }
    };
    let proven = timeout(SHARED_PROOF_TIMEOUT, either).await.ok().flatten();
    demand.note_outcome(proven.is_some());
    proven
}

/// The version of the resource's storage, read after this call began.
async fn probe(cached: &Arc<CachedResource>) -> Option<u64> {
    let fetch = with(cached, |cached| async move {
        let state = &cached.proofs.api;
        if state.is_stuck(&cached) && state.demand.is_burst() {
            sleep(BURST_PROBE_PAUSE).await;
        }
        let position = cached.store.position();
        let (resource, is_namespaced) = (&cached.key.resource, cached.description.is_namespaced);
        let probe = cacher::probe(&cached.upstream, resource, is_namespaced);
        // The next round waits for this one, so a dead connection must not hold it for long.
        let version = timeout(SHARED_PROOF_TIMEOUT, probe).await.ok()?.ok()?;
        if version < position {
            cached.mark_unverified();
            return None;
        }
        if version > position {
            state.behind_at.store(position, Relaxed);
        }
        Some(version)
    });
    cached.proofs.api.probes.join(&cached.tasks, fetch).await
}

/// The state at a version read after this call began, from a list of all metadata.
pub(super) async fn compare(cached: &Arc<CachedResource>) -> Option<Arc<Snapshot>> {
    let fetch = with(cached, |cached| async move {
        let state = &cached.proofs.api;
        let not_before = *state.next_comparison.lock();
        sleep(not_before.map_or(Duration::ZERO, |it| it - Instant::now())).await;
        let verdict = verify(&cached).await;
        *state.next_comparison.lock() = Some(Instant::now() + COMPARISON_PAUSE);
        match verdict {
            Verdict::Same(snapshot) => return Some(snapshot),
            Verdict::Different => cached.mark_unverified(),
            Verdict::Lagging | Verdict::Unknown => {}
        }
        None
    });
    cached
        .proofs
        .api
        .comparisons
        .join(&cached.tasks, fetch)
        .await
}

/// Moves a quiet store's position by a bookmark from a second, short watch. `None` if none comes.
async fn fetch_bookmark(cached: &Arc<CachedResource>) -> Option<()> {
    let fetch = with(cached, |cached| async move {
        let paused = &cached.proofs.api.no_bookmarks_since;
        if paused
            .lock()
            .is_some_and(|since| since.elapsed() < BOOKMARK_PAUSE)
        {
            return None;
        }
        let (store, start) = (&cached.store, cached.store.position());
        let outgoing = watch_from(&cached.key, start, BOOKMARK_WATCH_SECONDS);
        let opened = cached
            .upstream
            .open(Credentials::OWN, outgoing)
            .await
            .ok()?;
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
