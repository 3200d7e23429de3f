//! The body of a cached watch. hyper polls it, so it has no task and no buffer of its own.

use std::pin::Pin;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bytes::Bytes;
use kubeveil_cache::selector::Selector;
use kubeveil_cache::wire::EventType;
use kubeveil_cache::{Ending, Notice, Object, Store, Watcher};
use kubeveil_filters::Status;
use tokio::time::{Instant, Sleep, sleep};
use tokio_util::sync::WaitForCancellationFutureOwned;

use crate::body::{self, Body, CHUNK};
use crate::handlers::ReadHandler;
use crate::handlers::error::{ApiError, Result};
use crate::handlers::read::rules_changed;
use crate::memory::Charge;
use crate::namespaces::{NamespaceWatch, Namespaces, NamespacesError};
use crate::render::{Encoder, error_event};
use crate::request::ShardSelector;
use crate::upstream::Collection;

const BOOKMARK_INTERVAL: Duration = Duration::from_secs(60);
/// As the apiserver does, a last bookmark is sent this long before the watch ends.
const LAST_BOOKMARK: Duration = Duration::from_secs(2);
/// Watchers that must list again are told so over up to this long, not all at once.
const MAX_EXPIRY_SPREAD: Duration = Duration::from_secs(5);

/// A controller waits until its informer has passed the version of its own write. If that event
/// is hidden, a bookmark follows after this long, which also covers the events hidden meanwhile.
const BOOKMARK_AFTER_HIDDEN: Duration = Duration::from_millis(100);

/// What a watch selects from where.
pub(super) struct Origin {
    pub key: Collection,
    pub store: Arc<Store>,
    pub selector: Selector,
}

pub(super) struct WatchStream {
    pub handler: Arc<ReadHandler>,
    pub resource: Box<str>,
    pub watcher: Watcher,
    /// Only if labels derive from namespaces, since there can be very many watches.
    pub namespace_watch: Option<(Box<NamespaceWatch>, Box<Origin>)>,
    pub encoder: Encoder,
    pub shard: Option<ShardSelector>,
    pub initial: std::vec::IntoIter<Arc<Object>>,
    /// Held until `initial` has been sent.
    pub initial_charge: Option<Arc<Charge>>,
    /// Whether a bookmark marks the end of `initial`.
    pub closes_initial: bool,
    pub wants_bookmarks: bool,
    /// The newest version that the client knows.
    pub sent: u64,
    pub deadline: Instant,
    pub timer: Pin<Box<Sleep>>,
    pub draining: Option<Pin<Box<WaitForCancellationFutureOwned>>>,
}

enum Wake {
    Event(Result<Notice, Ending>),
    HiddenEvent,
    Timer,
    Draining,
    Relabel(Result<(), NamespacesError>),
}

impl WatchStream {
    fn note_sent(&mut self, version: u64) {
        self.sent = version;
        if let Some((watch, _)) = &mut self.namespace_watch {
            watch.note_sent(version);
        }
    }

    pub fn into_body(mut self) -> Body {
        self.note_sent(self.sent);
        self.set_timer();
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
                relabel = NamespaceWatch::relabel(self.namespace_watch.as_mut().map(|it| &mut *it.0)) => Wake::Relabel(relabel),
            };
            match wake {
                Wake::Event(Ok(notice)) => self.write_queued(out, notice, is_idle).await?,
                Wake::Event(Err(Ending::Overflowed)) => {
                    self.handler.services.metrics.slow_watchers.inc();
                    return Ok(false);
                }
                Wake::Event(Err(Ending::Retired)) => return Ok(false),
                Wake::Event(Err(Ending::Expired)) => {
                    let shutdown = &self.handler.services.shutdown;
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
                    let drained = Instant::now() + self.handler.services.shutdown.drain_delay();
                    self.deadline = self.deadline.min(drained);
                    self.timer.as_mut().reset(self.deadline);
                }
                Wake::Timer => {
                    let is_over = Instant::now() >= self.deadline;
                    if is_over
                        && self
                            .handler
                            .services
                            .rules
                            .superseded
                            .contains(&*self.resource)
                    {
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
        if let Some((watch, origin)) = self
            .namespace_watch
            .as_mut()
            .filter(|it| it.0.has_relabels())
        {
            let store = (&origin.key, &origin.store);
            let state = self.handler.registry.state_at(store, version).await;
            watch.check(state.as_deref().map(|it| (it, &origin.selector)))?;
        }
        Ok(())
    }

    /// Whether the watch shows `object` at `version`, as far as its namespace decides.
    async fn admit(&mut self, object: &Object, version: u64, is_new: bool) -> Result<bool> {
        if let Some((watch, _)) = &mut self.namespace_watch {
            watch.advance(version, Some(object), is_new).await?;
        }
        self.check_relabels(version - 1).await?;
        Ok((self.namespace_watch.as_ref()).map_or(Ok(true), |it| it.0.admits(object))?)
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
        static NONE: LazyLock<Namespaces> = LazyLock::new(Namespaces::default);
        let namespaces = (self.namespace_watch.as_ref()).map_or(&*NONE, |it| it.0.namespaces());
        Ok(self.encoder.write_event(out, kind, object, namespaces)?)
    }

    async fn write_bookmark(&mut self, out: &mut Vec<u8>) -> Result<()> {
        // Even at the same version, or an idle time-out on the way would cut a quiet watch.
        let reached = self.watcher.caught_up().map(|it| it.max(self.sent));
        if let Some(version) = reached.filter(|_| self.wants_bookmarks) {
            if let Some((watch, _)) = &mut self.namespace_watch {
                watch.advance(version, None, false).await?;
            }
            self.check_relabels(version).await?;
            self.encoder.write_bookmark(out, version, false)?;
            self.note_sent(version);
        }
        Ok(())
    }
}
