//! The task that owns a resource. It gives its machine the time and the apiserver's answers, sends
//! the requests that the machine asks for, and publishes its views.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use futures::StreamExt;
use futures::stream::{AbortHandle, Abortable, BoxStream, SelectAll};
use kubeveil_cache::Change;
use kubeveil_cache::wire::Encoding;
use tokio::sync::{mpsc, watch};

use super::machine::{Context, ENCODINGS, Effect, FeedInput, Input, Machine, Slot, index};
use super::requests::Requests;
use super::{Registry, View};
use crate::freshness::Location;
use crate::memory;
use crate::upstream::Collection;
use crate::upstream::high_water::{HighWaterMark, Shown};

/// What the owner of a resource shares with its readers.
pub(super) struct Published {
    /// That of its JSON store.
    pub key: Collection,
    pub views: [watch::Sender<Arc<View>>; 2],
    pub location: Location,
    /// Set once a read may be bounded.
    pub mark: OnceLock<Arc<HighWaterMark>>,
}

/// Starts the owner of `key`'s resource. It ends when the last sender is dropped.
pub(super) fn spawn(
    registry: &Arc<Registry>,
    key: &Collection,
) -> (Arc<Published>, mpsc::UnboundedSender<Input>) {
    let published = Arc::new(Published {
        key: key.encoded(Encoding::Json),
        views: Default::default(),
        location: Location::default(),
        mark: OnceLock::new(),
    });
    // Each read sends a few inputs at most, so the limits on reads bound it.
    let (sender, inbox) = mpsc::unbounded_channel();
    let inbox = Arc::new(tokio::sync::Mutex::new(inbox));
    let parts = (registry.clone(), published.clone(), inbox);
    (registry.services.tasks).run_to_end(
        "feed",
        parts,
        |(registry, published, inbox)| async move {
            let mut inbox = inbox.lock().await;
            Driver::new(registry, published).run(&mut inbox).await;
        },
    );
    (published, sender)
}

struct Driver {
    registry: Arc<Registry>,
    published: Arc<Published>,
    machine: Machine,
    requests: Requests,
    /// In such a set each is polled when it is due, and not for each event.
    answers: SelectAll<Abortable<BoxStream<'static, Input>>>,
    slots: HashMap<Slot, AbortHandle>,
    /// Its part of the registry's `object_bytes`.
    bytes: usize,
}

impl Driver {
    fn new(registry: Arc<Registry>, published: Arc<Published>) -> Self {
        Self {
            requests: Requests::new(registry.clone(), published.clone()),
            registry,
            published,
            machine: Machine::new(Instant::now()),
            answers: SelectAll::new(),
            slots: HashMap::new(),
            bytes: 0,
        }
    }

    async fn run(mut self, inbox: &mut mpsc::UnboundedReceiver<Input>) {
        let mut timer = Box::pin(tokio::time::sleep_until(Instant::now().into()));
        let (mut wake_at, mut asked) = (None, Vec::new());
        let upstream = self.registry.services.upstream.clone();
        let mut outages = std::pin::pin!(async_stream::stream! {
            for is_on in [true, false].into_iter().cycle() {
                yield upstream.outage.until(is_on).await;
            }
        });
        loop {
            tokio::select! {
                _ = outages.next() => asked.push(Input::Tick),
                count = inbox.recv_many(&mut asked, 256) => if count == 0 { return },
                Some(answer) = self.answers.next() => asked.push(answer),
                () = &mut timer, if wake_at.is_some() => {
                    wake_at = None;
                    asked.push(Input::Tick);
                }
            }
            // A timer that comes too soon costs one tick, and setting it for each event costs more.
            if let Some(next) = self.step(asked.drain(..))
                && wake_at.is_none_or(|it| next < it)
            {
                wake_at = Some(next);
                timer.as_mut().reset(next.into());
            }
            tokio::task::coop::consume_budget().await;
        }
    }

    /// Returns when the machine wants to be woken.
    fn step(&mut self, inputs: impl Iterator<Item = Input>) -> Option<Instant> {
        let (rules, total) = (
            self.registry.services.rules.get(),
            &self.registry.object_bytes,
        );
        let cache = &rules.config().cache;
        let of_others = total.load(Relaxed).saturating_sub(self.bytes);
        let room = cache.max_memory.saturating_sub(of_others);
        let mut cx = Context::new(Instant::now(), room, *cache.verify_interval);
        cx.availability = self.registry.services.upstream.outage.availability();
        // Those who wait need not hear of one more like them, nor of each part of a list.
        let mut is_news = false;
        for input in inputs {
            is_news |= !matches!(
                input,
                Input::Feed(_, FeedInput::Prove(_) | FeedInput::Items(_))
            );
            self.record_shown(&input);
            self.machine.step(input, &mut cx);
        }
        is_news |= cx.effects.iter().any(|it| matches!(it, Effect::Cancel(_)));
        let bytes = self.machine.bytes();
        let before = std::mem::replace(&mut self.bytes, bytes);
        total.fetch_add(bytes.wrapping_sub(before), Relaxed);
        memory::check();
        for encoding in ENCODINGS {
            self.publish(encoding, is_news, cx.now);
        }
        cx.effects.into_iter().for_each(|it| self.perform(it));
        cx.wake_at
    }

    /// Before a watcher can be sent a change, so that no later read is answered without it.
    fn record_shown(&self, input: &Input) {
        if let Input::Feed(_, FeedInput::Events(changes)) = input
            && let Some(last) = changes
                .iter()
                .rfind(|it| !matches!(it, Change::Progress(_)))
        {
            let (key, marks) = (&self.published.key, &self.registry.services.upstream.marks);
            let shown = Shown::Version(last.version());
            marks.record(key.resource.name(), &key.namespace, shown);
        }
    }

    fn publish(&self, encoding: Encoding, is_news: bool, now: Instant) {
        let view = self.machine.view(encoding, now);
        let sender = &self.published.views[index(encoding)];
        if view.is_closed() && sender.borrow().is_closed() {
            return;
        }
        let view = Arc::new(view);
        let mut before = view.clone();
        sender.send_if_modified(|published| {
            std::mem::swap(published, &mut before);
            is_news
        });
        let key = || self.published.key.encoded(encoding);
        if let Some(serving) = &view.serving {
            let (before, proof) = (before.serving.as_ref(), serving.proof);
            if before.is_none_or(|it| it.is_expired && !serving.is_expired) {
                tracing::info!("caching {}: {} objects", key(), serving.state.len());
            }
            if let Some(mark) = self.published.mark.get()
                && before.is_none_or(|it| it.proof != proof)
            {
                (mark.level.lock()).note_proof(proof.watermark, proof.began, now);
            }
        }
        if let Some(refusal) = &view.refusal
            && (before.refusal.as_ref()).is_none_or(|it| it.reason != refusal.reason)
        {
            tracing::info!("not caching {}: {}", key(), refusal.cause);
        }
    }

    fn perform(&mut self, effect: Effect) {
        let metrics = &self.registry.services.metrics;
        let replaced = match effect {
            Effect::Send(slot, request) => {
                let (answers, handle) = futures::stream::abortable(self.requests.send(request));
                self.answers.push(answers);
                self.slots.insert(slot, handle)
            }
            Effect::Cancel(slot) => self.slots.remove(&slot),
            Effect::DistrustEtcd => return self.published.location.withdraw(),
            Effect::FeedBroke => {
                metrics.feed_breaks.inc();
                None
            }
            Effect::Lost(encoding, loss) => {
                let key = self.published.key.encoded(encoding);
                tracing::info!("giving up the store of {key}: {}", loss.name());
                return metrics.count_store_loss(loss.name());
            }
        };
        replaced.inspect(|it| it.abort());
    }
}

/// Nothing is served without an owner, even if it has panicked.
impl Drop for Driver {
    fn drop(&mut self) {
        self.registry.object_bytes.fetch_sub(self.bytes, Relaxed);
        for view in &self.published.views {
            view.send_replace(Arc::default());
        }
    }
}
