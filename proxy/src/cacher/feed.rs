//! The life of a store: fill it, follow the apiserver's watch, and fill it again when it must.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use http::header::RETRY_AFTER;
use kubeveil_cache::selector::{NAME_FIELD, Selector, Term};
use kubeveil_cache::wire::{EventType, FieldPath, Frame};
use kubeveil_cache::{Change, Ending, Object};
use tokio::time::sleep;

use super::describe::definitions;
use super::fill::{FillError, fill};
use super::resource::Health;
use super::verify::until_different;
use super::{CachedResource, Cacher, State, StoreEntry, StoreKey};
use crate::base::backoff::Backoff;
use crate::base::cache_status::Bypass;
use crate::base::request::Query;
use crate::client::{ClientError, Events, Result, UpstreamRequest};

/// History and watchers are kept through an apiserver's restart, which takes a minute.
const MAX_OUTAGE: Duration = Duration::from_secs(90);
/// A store that did not fit, or whose Table cannot be reproduced, is tried again after this long.
const LONG_PAUSE: Duration = Duration::from_secs(60);
/// The feed of a deleted CRD has this long to deliver the rest, unless the apiserver ends it.
const LAST_EVENTS: Duration = Duration::from_secs(2);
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
    let mut lost: Option<(Arc<CachedResource>, Ending)> = None;
    loop {
        let attempted = Instant::now();
        let filled = entry
            .evicted
            .run_until_cancelled(fill(&cacher, key, entry.is_pinned()))
            .await;
        let filled = filled.map(|filled| filled.map(Arc::new));
        if let Some(Ok(cached)) = &filled {
            entry.state.send_replace(State::Serving(cached.clone()));
        }
        // Only now, so that its watchers come back to the new store and not to the apiserver.
        if let Some((cached, ending)) = lost.take() {
            cached.store.close(ending);
        }
        let error = match filled {
            None => return,
            Some(Err(error)) => error,
            Some(Ok(cached)) => {
                tracing::info!("caching {key}: {} objects", cached.store.snapshot().len());
                let stop = serve(&cacher, &entry, &cached).await;
                tracing::info!("giving up the store of {key}: {}", stop.name());
                cacher.metrics.count_store_loss(stop.name());

                if stop != StopReason::OverMemory {
                    lost = Some((cached, stop.ending()));
                    if attempted.elapsed() > Duration::from_secs(30) {
                        backoff.reset();
                    }
                    backoff.pause().await;
                    continue;
                }
                cached.store.close(stop.ending());
                FillError::OverMemory
            }
        };
        let (reason, cause) = (error.reason(), Arc::from(error.to_string()));
        let before = entry
            .state
            .send_replace(State::Unavailable(reason, Arc::clone(&cause)));
        if !matches!(before, State::Unavailable(old, _) if old == reason) {
            tracing::info!("not caching {key}: {cause}");
        }
        let failed = Instant::now();
        match reason {
            Bypass::MaxMemory | Bypass::Table => sleep(LONG_PAUSE).await,
            _ => backoff.pause().await,
        }
        // It is tried again only while somebody asks for it.
        if cacher.evict_if_idle(&entry, failed.elapsed().max(Duration::from_secs(30))) {
            return;
        }
    }
}

/// Takes a store out of service when its feed stops, even by a panic.
struct InService<'a>(&'a StoreEntry, &'a CachedResource);

impl Drop for InService<'_> {
    fn drop(&mut self) {
        self.1.mark_broken();
        self.0.state.send_replace(State::Filling);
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
    if let Some(etcd) = cacher.etcd.clone() {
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
    let mut was_expired = false;
    loop {
        let opened = Instant::now();
        let end = tokio::select! {
            end = watch_once(cacher, cached) => end,
            () = cached.should_reconnect.notified() => Err(ClientError::TIMEOUT),
        };
        let error = match end {
            Ok(End::TimedOut) => {
                was_expired = false;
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
        let code = error.as_ref().and_then(ClientError::code);
        let is_expired_again = std::mem::replace(&mut was_expired, code == Some(410));
        match code {
            // A restarted apiserver has no history, but etcd may show that none is needed.
            Some(410) if !is_expired_again && cacher.skip_ahead(cached).await => {
                continue;
            }
            Some(410) => return StopReason::Expired,
            Some(404) => return StopReason::DefinitionChanged,
            _ => {}
        }
        if opened.elapsed() > Duration::from_secs(5) {
            backoff.reset();
        }
        if let Some(error) = error {
            tracing::debug!("the feed of {} broke: {error}", cached.key);
            if let ClientError::Unreachable(_) = error {
                // What cut this connection may have left the idle ones open and dead.
                cacher.upstream.drop_idle_connections();
            }
            sleep(retry_after(&error).unwrap_or_default().min(MAX_RETRY_AFTER)).await;
        }
        backoff.pause().await;
    }
}

fn retry_after(error: &ClientError) -> Option<Duration> {
    let ClientError::Response(reply) = error else {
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

async fn watch_once(cacher: &Cacher, cached: &CachedResource) -> Result<End> {
    let length = Duration::from_secs(fastrand::u64(300..600));
    let opened = Instant::now();
    let outgoing = watch_from(&cached.key, cached.store.position(), length.as_secs());
    let mut events = Events::of(cacher.upstream.open_feed(outgoing).await?).await?;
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
    let is_consistent = ended.await.map_err(|_| ClientError::TIMEOUT)??;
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
        // All that has arrived is applied together, and published as one snapshot.
        let (mut changes, mut failure) = (Vec::new(), None);
        for frame in std::iter::once(Ok(first)).chain(events.ready()) {
            match frame.and_then(|frame| cached.change(&frame)) {
                Ok(change) => changes.push(change),
                Err(error) => {
                    failure = Some(error);
                    break;
                }
            }
        }
        // Before they are published, so that whoever sees a change also sees that it is recent.
        if changes.iter().any(|it| !matches!(it, Change::Progress(_))) {
            *cached.changed_at.lock() = Instant::now();
        }
        if let Err(error) = cached.store.apply(changes) {
            tracing::warn!("the feed of {}: {error}", cached.key);
            return Ok(false);
        }
        cached.drop_compared_if_passed();
        failure.map_or(Ok(()), Err)?;
    }
    Ok(true)
}

impl CachedResource {
    /// What an event of its feed means for the store. An ERROR event is an error.
    pub fn change(&self, frame: &Frame) -> Result<Change> {
        if frame.kind == EventType::Error {
            let status = kubeveil_filters::Status::from_body(self.key.encoding, &frame.object);
            return Err(status.map_or(ClientError::TIMEOUT, ClientError::Watch));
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

/// Returns when the store's CRD is changed or deleted; never, if it has none that can be watched.
async fn definition_changed(cacher: &Arc<Cacher>, cached: &CachedResource) {
    let Some((uid, generation)) = &cached.description.definition else {
        return std::future::pending().await;
    };
    let name = cached.key.resource.name();
    let paths = ["uid", "generation"].map(|key| FieldPath::of(["metadata", key]));
    let is_same = |definition: &Object| {
        let found = definition.document().read_all(&[&paths[0], &paths[1]]);
        let found = found.unwrap_or_default();
        found
            .iter()
            .filter_map(|it| it.scalar())
            .eq([uid, generation])
    };
    let entry = cacher.pin(&StoreKey::metadata(definitions()));
    let selector = Selector {
        fields: vec![Term::equals(NAME_FIELD, name)],
        ..Selector::default()
    };
    loop {
        let store = entry.filled().await.store.clone();
        let snapshot = store.snapshot();
        if snapshot.get("", name).is_some_and(|it| !is_same(it)) {
            return;
        }
        if let Ok(watcher) = store.watch(selector.clone(), snapshot.version()) {
            while let Ok(notice) = watcher.next().await {
                match &notice.event.after {
                    Some(definition) if is_same(definition) => {}
                    Some(_) => return,
                    // The deletions of its objects came first, but travel on another connection.
                    None => return sleep(LAST_EVENTS).await,
                }
            }
        }
        tokio::task::yield_now().await;
    }
}
