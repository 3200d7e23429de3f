//! The life of a store: fill it, follow the apiserver's watch, and fill it again when it must.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use http::header::RETRY_AFTER;

use kubeveil_cache::wire::{EventType, Frame};
use kubeveil_cache::{Change, Ending, Store};
use kubeveil_filters::Rules;
use tokio::time::sleep;

use super::definition::{definition_changed, until_aggregated};
use super::fill::{FillError, Filling, Size, fill, has_shrunk};
use super::resource::Health;
use super::verify::until_different;
use super::{CachedResource, Cacher, State, StoreEntry, StoreKey};
use crate::tasks::backoff::Backoff;

use crate::memory;
use crate::request::Query;
use crate::upstream::high_water::Shown;
use crate::upstream::{Events, Pings, Result, UpstreamError, UpstreamRequest};

/// History and watchers are kept through an apiserver's restart, which takes a minute.
const MAX_OUTAGE: Duration = Duration::from_secs(90);
/// A feed that a ready apiserver refuses is given up after this long.
const MAX_REFUSED: Duration = Duration::from_secs(10);
/// What cannot be cached by its nature is looked at again after this long.
const LONG_PAUSE: Duration = Duration::from_secs(60);
/// How often the objects of a store that did not fit are counted.
const COUNT_INTERVAL: Duration = Duration::from_secs(300);
/// The longest `Retry-After` that a feed obeys.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(10);

/// Why a store is given up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum StopReason {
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

impl StopReason {
    fn name(self) -> &'static str {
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

pub(super) async fn run(cacher: Arc<Cacher>, entry: Arc<StoreEntry>) {
    let key = &entry.key;
    let mut backoff = Backoff::up_to(Duration::from_secs(10));
    let mut lost: Option<(Arc<CachedResource>, StopReason, Instant)> = None;
    let mut filling = Filling::new(&cacher, 0);
    loop {
        let attempted = Instant::now();
        let expired = (lost.as_ref()).filter(|(_, stop, _)| *stop == StopReason::Expired);
        let filled = fill(
            &mut filling,
            key,
            entry.is_pinned(),
            expired.map(|it| &*it.0),
        );
        let filled = entry.evicted.run_until_cancelled(filled).await;
        filling = Filling::new(&cacher, 0);
        let filled = filled.map(|filled| filled.map(Arc::new));
        if let Some(Ok(cached)) = &filled {
            entry.set_state(State::Serving(cached.clone()));
        }
        let keeps_watchers = |(old, stop, since): &(Arc<CachedResource>, _, Instant)| match &filled
        {
            Some(Ok(new)) => Arc::ptr_eq(&old.store, &new.store),
            // An apiserver that has just started refuses lists for a moment.
            Some(Err(FillError::Failed(_))) => {
                *stop == StopReason::Expired && since.elapsed() < MAX_OUTAGE
            }
            _ => false,
        };
        // Only now, so that its watchers come back to the new store and not to the apiserver.
        if let Some((old, stop, _)) = lost.take_if(|it| !keeps_watchers(it)) {
            old.store.close(stop.ending());
        }
        let error = match filled {
            None => return,
            Some(Err(error)) => {
                filling = Filling::new(&cacher, lost.as_ref().map_or(0, |it| it.0.size().bytes));
                error
            }
            Some(Ok(cached)) => {
                lost = None;
                tracing::info!("caching {key}: {} objects", cached.store.snapshot().len());
                let stop = serve(&cacher, &entry, &cached).await;
                tracing::info!("giving up the store of {key}: {}", stop.name());
                cacher.metrics.count_store_loss(stop.name());

                if stop != StopReason::OverMemory {
                    let bytes = cached.size().bytes;
                    // A fill shares the objects of a store whose feed expired, and of no other.
                    match stop == StopReason::Expired || cacher.has_room(2 * bytes) {
                        true => lost = Some((cached, stop, Instant::now())),
                        false => cached.store.close(stop.ending()),
                    }
                    filling = Filling::new(&cacher, bytes);
                    if attempted.elapsed() > Duration::from_secs(30) {
                        backoff.reset();
                    }
                    backoff.pause().await;
                    continue;
                }
                cached.store.close(stop.ending());
                FillError::OverMemory(cached.size())
            }
        };
        let (reason, cause) = (error.reason(), Arc::from(error.to_string()));
        let before = entry.set_state(State::Unavailable(reason, Arc::clone(&cause)));
        if !matches!(before, State::Unavailable(old, _) if old == reason) {
            tracing::info!("not caching {key}: {cause}");
        }
        let failed = Instant::now();
        let pause = async {
            match error {
                FillError::OverMemory(size) => until_it_fits(&cacher, key, size).await,
                FillError::Table | FillError::Uncacheable(_) => sleep(LONG_PAUSE).await,
                FillError::Failed(_) => backoff.pause().await,
            }
        };
        entry.evicted.run_until_cancelled(pause).await;
        // It is tried again only while somebody asks for it.
        if lost.is_none()
            && cacher.evict_if_idle(&entry, failed.elapsed().max(Duration::from_secs(30)))
        {
            return;
        }
    }
}

async fn until_it_fits(cacher: &Cacher, key: &StoreKey, size: Size) {
    let mut counted = Instant::now();
    while !cacher.has_room(size.bytes) {
        sleep(Duration::from_secs(1)).await;
        if counted.elapsed() > COUNT_INTERVAL {
            counted = Instant::now();
            if has_shrunk(cacher, key, size).await {
                return;
            }
        }
    }
}

/// Takes a store out of service when its feed stops, even by a panic.
struct InService<'a>(&'a StoreEntry, &'a CachedResource);

impl Drop for InService<'_> {
    fn drop(&mut self) {
        self.1.mark_broken();
        // One that is taken out for its size keeps that state, so that no read waits for it.
        if self.0.serving().is_ok() {
            self.0.set_state(State::Filling);
        }
        if std::thread::panicking() {
            self.1.store.close(Ending::Expired);
        }
    }
}

async fn serve(
    cacher: &Arc<Cacher>,
    entry: &StoreEntry,
    cached: &Arc<CachedResource>,
) -> StopReason {
    let _in_service = InService(entry, cached);
    let name = cached.key.resource.name();
    let mut states = entry.state.subscribe();
    let over_memory = async {
        drop(
            states
                .wait_for(|it| matches!(it, State::Unavailable(..)))
                .await,
        );
    };
    if let Some(etcd) = cacher.etcd_for(cached).cloned() {
        // Ahead of the first fresh read, which would not wait for it.
        let cached = cached.clone();
        tokio::spawn(cacher.tasks.guard("etcd-check", async move {
            etcd.verify_storage(&cached).await
        }));
    }
    let rules_changed = async {
        let rules = cacher
            .rules
            .when(|rules| *rules.of(name) != cached.rules)
            .await;
        match rules.of(name).derives_as(&cached.rules) {
            true => StopReason::RulesChanged,
            false => StopReason::LabelsChanged,
        }
    };
    // In such a set each is polled when it is due, and not for each event.
    let mut stops = FuturesUnordered::from_iter([
        follow(cacher, cached).boxed(),
        until_different(cacher, cached)
            .map(|()| StopReason::Diverged)
            .boxed(),
        rules_changed.boxed(),
        definition_changed(cacher, cached)
            .map(|()| StopReason::DefinitionChanged)
            .boxed(),
        until_aggregated(cacher, cached)
            .map(|()| StopReason::DefinitionChanged)
            .boxed(),
        // Another version may give the same stored objects other defaults.
        cacher
            .upstream
            .version_changed()
            .map(|()| StopReason::Expired)
            .boxed(),
        over_memory.map(|()| StopReason::OverMemory).boxed(),
        entry
            .evicted
            .cancelled()
            .map(|()| StopReason::Evicted)
            .boxed(),
    ]);
    stops.next().await.unwrap_or(StopReason::Evicted)
}

/// How one upstream watch ended.
enum End {
    /// At the time that it was asked to.
    TimedOut,
    /// Cleanly, but sooner.
    Closed,
    Lost(StopReason),
}

async fn follow(cacher: &Arc<Cacher>, cached: &Arc<CachedResource>) -> StopReason {
    let mut backoff = Backoff::up_to(Duration::from_secs(3));
    let mut refused_since = None::<Instant>;
    loop {
        let opened = Instant::now();
        let max_staleness = *cacher.rules.get().config().cache.max_staleness;
        (cached.mark).store(cacher.high_water_mark(&cached.key, max_staleness));
        let is_changed = |it: &Rules| *it.config().cache.max_staleness != max_staleness;
        let end = tokio::select! {
            end = watch_once(cacher, cached, max_staleness) => end,
            _ = cacher.rules.when(is_changed) => Ok(End::TimedOut),
            () = cached.should_reconnect.notified() => Err(UpstreamError::TIMEOUT),
        };
        let error = match end {
            Ok(End::TimedOut) => {
                refused_since = None;
                continue;
            }
            Ok(End::Lost(stop)) => return stop,
            // The apiserver closes these watches when it switches to a new definition, whose
            // defaults and pruning change objects without an event.
            Ok(End::Closed) if !cached.key.resource.is_built_in() => {
                return StopReason::DefinitionChanged;
            }
            Ok(End::Closed) => None,
            Err(error) => Some(error),
        };
        cacher.metrics.feed_breaks.inc();
        if cached.mark_broken() > MAX_OUTAGE {
            return StopReason::Outage;
        }
        let code = error.as_ref().and_then(UpstreamError::code);
        let is_refused = code == Some(403) && cacher.upstream.is_ready().await;
        refused_since = is_refused.then(|| refused_since.unwrap_or(opened));
        if refused_since.is_some_and(|since| since.elapsed() > MAX_REFUSED) {
            return StopReason::Outage;
        }
        match code {
            // Even if nothing was written: a restarted apiserver may have other gates, and so other defaults.
            Some(410) => return StopReason::Expired,
            Some(404) => return StopReason::DefinitionChanged,
            _ => {}
        }
        if opened.elapsed() > Duration::from_secs(5) {
            backoff.reset();
        }
        if let Some(error) = error {
            tracing::debug!("the feed of {} broke: {error}", cached.key);
            if let UpstreamError::Unreachable(_) = error {
                // What cut this connection may have left the idle ones open and dead.
                cacher.upstream.drop_idle_connections();
            }
            sleep(retry_after(&error).unwrap_or_default().min(MAX_RETRY_AFTER)).await;
        }
        backoff.pause().await;
    }
}

fn retry_after(error: &UpstreamError) -> Option<Duration> {
    let UpstreamError::Response(reply) = error else {
        return None;
    };
    let seconds = reply.headers.get(RETRY_AFTER)?.to_str().ok()?;
    seconds.parse().ok().map(Duration::from_secs)
}

/// The request for the changes of a store after `version`.
pub fn watch_from(key: &StoreKey, version: u64, seconds: u64) -> UpstreamRequest {
    let query =
        format!("watch=1&allowWatchBookmarks=1&resourceVersion={version}&timeoutSeconds={seconds}");
    key.request("", &Query::new(query))
}

async fn watch_once(
    cacher: &Cacher,
    cached: &CachedResource,
    max_staleness: Duration,
) -> Result<End> {
    let length = Duration::from_secs(fastrand::u64(300..600));
    let opened = Instant::now();
    let outgoing = watch_from(&cached.key, cached.store.position(), length.as_secs());
    let mut pings = Pings {
        last_heard: cached.connection_heard.clone(),
        ..Pings::default()
    };
    if !max_staleness.is_zero() {
        // A quiet feed must show that it is alive well within that time.
        pings.interval = (max_staleness / 3).max(Duration::from_millis(100));
    }
    let mut events = Events::of(cacher.upstream.open_feed(outgoing, &pings).await?).await?;
    if let Some(table) = &cached.table
        && !table.is_current(&cacher.upstream, &cached.key).await?
    {
        return Ok(End::Lost(StopReason::DefinitionChanged));
    }
    if matches!(cached.health(), Health::Broken(_)) {
        *cached.health.lock() = Health::Unverified(Instant::now());
        cached.should_verify.notify_one();
    }
    *cached.last_heard.lock() = Instant::now();
    let ended = tokio::time::timeout(
        length + Duration::from_secs(30),
        apply_all(cached, &mut events),
    );
    let is_consistent = ended.await.map_err(|_| UpstreamError::TIMEOUT)??;
    Ok(match opened.elapsed() + Duration::from_secs(5) >= length {
        _ if !is_consistent => End::Lost(StopReason::Diverged),
        true => End::TimedOut,
        false => End::Closed,
    })
}

/// Until the watch ends. False if an event does not follow from the store.
async fn apply_all(cached: &CachedResource, events: &mut Events) -> Result<bool> {
    while let Some(first) = events.next().await? {
        *cached.last_heard.lock() = Instant::now();
        if !cached.apply(&cached.store, first, events)? {
            return Ok(false);
        }
        cached.drop_compared_if_passed();
    }
    Ok(true)
}

impl CachedResource {
    /// Applies `first` and all that has arrived behind it, and publishes them as one snapshot. False
    /// if an event does not follow from `store`.
    pub(super) fn apply(&self, store: &Store, first: Frame, events: &mut Events) -> Result<bool> {
        let (mut changes, mut failure) = (Vec::new(), None);
        for frame in std::iter::once(Ok(first)).chain(events.ready()) {
            match frame.and_then(|frame| self.change(&frame)) {
                Ok(change) => changes.push(change),
                Err(error) => {
                    failure = Some(error);
                    break;
                }
            }
        }
        let last_change = changes.iter().rev().find_map(|change| match change {
            Change::Put(object) | Change::Delete(object) => Some(object.version()),
            Change::Progress(_) => None,
        });
        // Before they are published, so that whoever sees a change also sees that it is recent.
        if let Some(version) = last_change {
            *self.changed_at.lock() = Instant::now();
            self.record_shown(Shown::Version(version));
        }
        if let Err(error) = store.apply(changes) {
            tracing::warn!("the feed of {}: {error}", self.key);
            return Ok(false);
        }
        memory::check();
        failure.map_or(Ok(true), Err)
    }

    /// What an event of its feed means for the store. An ERROR event is an error.
    pub fn change(&self, frame: &Frame) -> Result<Change> {
        if frame.kind == EventType::Error {
            let status = kubeveil_filters::Status::from_body(self.key.encoding, &frame.object);
            return Err(status.map_or(UpstreamError::TIMEOUT, UpstreamError::Watch));
        }
        let object = match &self.table {
            Some(table) => table.object_of_event(&self.ingest, &frame.object)?,
            None => self.ingest.object(&self.shape.item(&frame.object)?)?,
        };
        Ok(match frame.kind {
            EventType::Bookmark => Change::Progress(object.version()),
            EventType::Deleted => Change::Delete(object),
            _ => Change::Put(object),
        })
    }
}
