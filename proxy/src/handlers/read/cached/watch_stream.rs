//! The body of a cached watch. hyper polls it, so it has no task and no buffer of its own.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use kubeveil_cache::selector::Selector;
use kubeveil_cache::wire::EventType;
use kubeveil_cache::{Ending, Notice, Object, Store, Watcher};
use kubeveil_filters::Status;
use tokio::time::{Instant, Sleep, sleep, sleep_until};
use tokio_util::sync::WaitForCancellationFutureOwned;

use crate::body::{self, Body, CHUNK};
use crate::handlers::ReadHandler;
use crate::handlers::error::{ApiError, Result};
use crate::memory::Charge;
use crate::namespaces::{NamespaceWatch, Namespaces, NamespacesError};
use crate::request::ShardSelector;
use crate::upstream::Collection;

use crate::handlers::read::options::Options;
use crate::handlers::read::rules_changed;
use crate::render::{Encoder, error_event};

const BOOKMARK_INTERVAL: Duration = Duration::from_secs(60);
/// As the apiserver does, a last bookmark is sent this long before the watch ends.
const LAST_BOOKMARK: Duration = Duration::from_secs(2);
/// Watchers that must list again are told so over up to this long, not all at once.
const MAX_EXPIRY_SPREAD: Duration = Duration::from_secs(5);

/// A controller waits until its informer has passed the version of its own write. If that event
/// is hidden, a bookmark follows after this long, which also covers the events hidden meanwhile.
const BOOKMARK_AFTER_HIDDEN: Duration = Duration::from_millis(100);

/// What a watch begins with.
pub(super) struct Start {
    pub resource: Box<str>,
    pub version: u64,
    pub initial: Vec<Arc<Object>>,
    /// Held until `initial` has been sent.
    pub initial_charge: Option<Arc<Charge>>,
    /// Whether a bookmark marks the end of `initial`.
    pub closes_initial: bool,
    /// Kept only by a watch that may need it, since there can be very many.
    pub origin: Option<Box<Origin>>,
}

/// What a watch selects from where.
pub(super) struct Origin {
    pub key: Collection,
    pub store: Arc<Store>,
    pub selector: Selector,
}

pub(super) struct WatchStream {
    handler: Arc<ReadHandler>,
    resource: Box<str>,
    watcher: Watcher,
    origin: Option<Box<Origin>>,
    namespace_watch: Option<Box<NamespaceWatch>>,
    encoder: Encoder,
    shard: Option<ShardSelector>,
    initial: std::vec::IntoIter<Arc<Object>>,
    initial_charge: Option<Arc<Charge>>,
    closes_initial: bool,
    wants_bookmarks: bool,
    /// The newest version that the client knows.
    sent: u64,

    deadline: Instant,
    timer: Pin<Box<Sleep>>,
    draining: Option<Pin<Box<WaitForCancellationFutureOwned>>>,
}

enum Wake {
    Event(Result<Notice, Ending>),
    HiddenEvent,
    Timer,
    Draining,
    Relabel(Result<(), NamespacesError>),
}

impl WatchStream {
    pub fn new(
        handler: &Arc<ReadHandler>,
        options: &Options,
        start: Start,
        watcher: Watcher,
        namespace_watch: Option<Box<NamespaceWatch>>,
        encoder: Encoder,
    ) -> Self {
        let by_default = || Duration::from_secs(fastrand::u64(1800..3600));
        let length = options.timeout.unwrap_or_else(by_default);
        let deadline = Instant::now() + length.min(Duration::from_secs(u32::MAX.into()));
        let mut stream = Self {
            handler: handler.clone(),
            resource: start.resource,
            watcher,
            origin: start.origin,
            namespace_watch,
            encoder,
            shard: options.shard.clone(),
            initial: start.initial.into_iter(),
            initial_charge: start.initial_charge,
            closes_initial: start.closes_initial,
            wants_bookmarks: options.wants_bookmarks,
            sent: start.version,

            deadline,
            timer: Box::pin(sleep_until(deadline)),
            draining: Some(Box::pin(
                handler.shutdown.draining.clone().cancelled_owned(),
            )),
        };
        stream.note_sent(start.version);
        stream.set_timer();
        stream
    }

    fn note_sent(&mut self, version: u64) {
        self.sent = version;
        if let Some(namespace_watch) = &mut self.namespace_watch {
            namespace_watch.note_sent(version);
        }
    }

    pub fn into_body(self) -> Body {
        let encoding = self.encoder.encoding();
        let step = move |stream: Option<Box<Self>>| async move {
            let mut stream = stream?;
            let mut out = Vec::new();
            let outcome = stream.fill(&mut out).await;
            if let Err(error) = &outcome {
                out.extend(error_event(encoding, &error.status()));
            }
            let rest = matches!(outcome, Ok(true)).then_some(stream);
            (!out.is_empty()).then(|| (Ok::<_, ApiError>(Bytes::from(out)), rest))
        };
        body::stream(futures::stream::unfold(Some(Box::new(self)), step))
    }

    fn set_timer(&mut self) {
        let now = Instant::now();
        let last_bookmark = self.deadline - LAST_BOOKMARK;
        let next = match self.wants_bookmarks && now < last_bookmark {
            true => last_bookmark.min(now + BOOKMARK_INTERVAL),
            false => self.deadline,
        };
        self.timer.as_mut().reset(next);
    }

    /// Waits for something to send, and returns whether the watch goes on after it.
    async fn fill(&mut self, out: &mut Vec<u8>) -> Result<bool> {
        // The initial state is always finished: a client that resumed from part of it would never
        // see the rest.
        if self.initial.len() > 0 || self.closes_initial {
            self.write_initial(out)?;
        }
        while out.is_empty() {
            let is_idle = self.namespace_watch.is_some() && self.watcher.caught_up().is_some();
            let draining = async {
                match &mut self.draining {
                    Some(draining) => draining.await,
                    None => std::future::pending().await,
                }
            };
            let wake = tokio::select! {
                biased;
                () = &mut self.timer => Wake::Timer,
                () = draining => Wake::Draining,
                event = self.watcher.next() => Wake::Event(event),
                () = self.watcher.hid_event(), if self.wants_bookmarks => Wake::HiddenEvent,
                relabel = NamespaceWatch::relabel(self.namespace_watch.as_deref_mut()) => Wake::Relabel(relabel),
            };
            match wake {
                Wake::Event(Ok(notice)) => self.write_queued(out, notice, is_idle).await?,
                Wake::Event(Err(Ending::Overflowed)) => {
                    self.handler.metrics.slow_watchers.inc();
                    return Ok(false);
                }
                Wake::Event(Err(Ending::Retired)) => return Ok(false),
                Wake::Event(Err(Ending::Expired)) => {
                    let shutdown = &self.handler.shutdown;
                    let delay = shutdown.spread(Duration::from_millis(5), MAX_EXPIRY_SPREAD);
                    Box::pin(sleep(delay)).await;
                    let message = format!("too old resource version: {}", self.sent);
                    return Err(Status::expired(message).into());
                }
                Wake::Relabel(relabel) => {
                    relabel?;
                    // Otherwise an event is waiting, and it is checked before that.
                    if let Some(version) = self.watcher.caught_up() {
                        Box::pin(self.check_relabels(version)).await?;
                    }
                }
                Wake::HiddenEvent => {
                    let due = (self.timer.deadline()).min(Instant::now() + BOOKMARK_AFTER_HIDDEN);
                    self.timer.as_mut().reset(due);
                }
                Wake::Draining => {
                    self.draining = None;
                    self.deadline = self
                        .deadline
                        .min(Instant::now() + self.handler.shutdown.drain_delay());
                    self.timer.as_mut().reset(self.deadline);
                }
                Wake::Timer => {
                    let is_over = Instant::now() >= self.deadline;
                    if is_over && self.handler.rules.superseded.contains(&*self.resource) {
                        return Err(rules_changed().into());
                    }
                    if !is_over || self.draining.is_none() {
                        Box::pin(self.write_bookmark(out)).await?;
                    }
                    if is_over {
                        return Ok(false);
                    }
                    self.set_timer();
                }
            }
        }
        Ok(true)
    }

    /// Fails if a relabel concerns an object that the client has at `version`.
    async fn check_relabels(&mut self, version: u64) -> Result<()> {
        if let (Some(watch), Some(origin)) = (&mut self.namespace_watch, &self.origin)
            && watch.has_relabels()
        {
            let state = self
                .handler
                .registry
                .state_at((&origin.key, &origin.store), version)
                .await;
            watch.check(state.as_deref().map(|it| (it, &origin.selector)))?;
        }
        Ok(())
    }

    /// Whether the watch shows `object` at `version`, as far as its namespace decides.
    async fn admit(&mut self, object: &Object, version: u64, is_new: bool) -> Result<bool> {
        if let Some(watch) = &mut self.namespace_watch {
            watch.advance(version, is_new).await?;
            watch.await_namespace(object).await?;
        }
        self.check_relabels(version - 1).await?;
        Ok((self.namespace_watch.as_ref()).map_or(Ok(true), |it| it.admits(object))?)
    }

    fn write_initial(&mut self, out: &mut Vec<u8>) -> Result<()> {
        if self.initial.len() > 16 {
            out.reserve(CHUNK + CHUNK / 4);
        }
        while out.len() < CHUNK
            && let Some(object) = self.initial.next()
        {
            self.write(out, EventType::Added, &object)?;
        }
        if self.initial.len() == 0 {
            (self.initial, self.initial_charge) = (Vec::new().into_iter(), None);
            if std::mem::take(&mut self.closes_initial) {
                self.encoder.write_bookmark(out, self.sent, true)?;
            }
        }
        Ok(())
    }

    /// Writes `first` and the events queued behind it, so that a burst takes few writes.
    async fn write_queued(
        &mut self,
        out: &mut Vec<u8>,
        first: Notice,
        mut is_new: bool,
    ) -> Result<()> {
        let mut next = Some(first);
        while let Some(notice) = next {
            let (object, version) = (notice.object()?, notice.event.version);
            let mut is_shown = self.shard.as_ref().is_none_or(|it| it.contains(object));
            if self.namespace_watch.is_some() {
                is_shown &=
                    Box::pin(self.admit(object, version, std::mem::take(&mut is_new))).await?;
            }
            if is_shown {
                self.write(out, notice.kind, object)?;
                self.note_sent(version);
            }
            next = (out.len() < CHUNK)
                .then(|| self.watcher.try_next())
                .flatten();
        }
        Ok(())
    }

    fn write(&mut self, out: &mut Vec<u8>, kind: EventType, object: &Object) -> Result<()> {
        static NONE: std::sync::LazyLock<Namespaces> =
            std::sync::LazyLock::new(Namespaces::default);
        let namespaces = self
            .namespace_watch
            .as_ref()
            .map_or(&*NONE, |namespace_watch| namespace_watch.namespaces());
        Ok(self.encoder.write_event(out, kind, object, namespaces)?)
    }

    async fn write_bookmark(&mut self, out: &mut Vec<u8>) -> Result<()> {
        // Even at the same version, or an idle time-out on the way would cut a quiet watch.
        let reached = self.watcher.caught_up().map(|it| it.max(self.sent));
        if let Some(version) = reached.filter(|_| self.wants_bookmarks) {
            if let Some(namespace_watch) = &mut self.namespace_watch {
                namespace_watch.advance(version, false).await?;
            }
            self.check_relabels(version).await?;
            self.encoder.write_bookmark(out, version, false)?;
            self.note_sent(version);
        }
        Ok(())
    }
}
