//! One watch: its queue of events, and how it ends.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;

use super::{Event, Store};
use crate::Object;
use crate::selector::Selector;
use crate::wire::{EventType, Malformed};

/// A watcher that falls this far behind is ended. It resumes from the last event that it read.
const MAX_BACKLOG_BYTES: usize = 32 << 20;

/// Why no more events come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The watcher read too slowly. It can resume.
    Overflowed,
    /// The store is gone, but what it served still holds. The watcher can resume elsewhere.
    Retired,
    /// What the watcher has seen cannot be continued. It must list again.
    Expired,
}

/// An event, as one watcher sees it.
#[derive(Clone, Debug)]
pub struct Notice {
    /// Added, modified or deleted, from the point of view of the watcher's selector.
    pub kind: EventType,
    /// The change.
    pub event: Arc<Event>,
}

impl Notice {
    /// The object to send.
    pub fn object(&self) -> Result<&Arc<Object>, Malformed> {
        match &self.event.after {
            Some(after) if self.kind != EventType::Deleted => Ok(after),
            _ => self.event.departed(),
        }
    }

    fn size(&self) -> usize {
        self.event.sides().next().map_or(0, |object| object.size())
    }
}

#[derive(Debug, Default)]
struct Queue {
    notices: VecDeque<Notice>,
    bytes: usize,
    /// Events up to here were offered already, or precede the watch.
    offered: u64,
    /// Its client has no object that the store has not had.
    is_in_step: bool,
    hid_event: bool,
    ending: Option<Ending>,
    waker: Option<Waker>,
}

/// The store's side of a watch.
#[derive(Debug)]
pub(super) struct Subscriber {
    pub id: u64,
    pub selector: Selector,
    hiding: Option<&'static str>,
    queue: Mutex<Queue>,
}

impl Subscriber {
    pub fn new(id: u64, selector: Selector, after: u64, hiding: Option<&'static str>) -> Self {
        let queue = Mutex::new(Queue {
            offered: after,
            ..Queue::default()
        });
        Self {
            id,
            selector,
            hiding,
            queue,
        }
    }

    fn notice(&self, event: &Arc<Event>) -> Option<Notice> {
        let [before, after] = [&event.before, &event.after]
            .map(|side| side.as_ref().is_some_and(|o| self.selector.matches(o)));
        let Some(kind) = EventType::of_transition(before, after) else {
            if event.sides().any(|object| self.hides(object)) {
                let mut queue = self.queue.lock();
                queue.hid_event = true;
                queue.waker.take().into_iter().for_each(Waker::wake);
            }
            return None;
        };
        let event = event.clone();
        Some(Notice { kind, event })
    }

    /// Whether one of `events` is inferred, and about an object that it selects.
    pub fn would_miss(&self, events: &[Arc<Event>]) -> bool {
        let inferred = events.iter().filter(|event| event.is_inferred);
        (inferred.flat_map(|event| event.sides())).any(|object| self.selector.matches(object))
    }

    pub fn offered(&self) -> u64 {
        self.queue.lock().offered
    }

    pub fn is_in_step(&self) -> bool {
        self.queue.lock().is_in_step
    }

    fn hides(&self, object: &Object) -> bool {
        let hiding = self.hiding.filter(|key| object.labels().get(key).is_some());
        hiding.is_some_and(|key| self.selector.matches_terms(object, |term| term.key != key))
    }

    /// Queues `event` if it concerns this watch. An event offered twice counts once.
    pub fn offer(&self, event: &Arc<Event>) {
        let Some(notice) = self.notice(event) else {
            return;
        };
        let mut queue = self.queue.lock();
        if queue.ending.is_some() || event.version <= queue.offered {
            return;
        }
        queue.offered = event.version;
        queue.bytes += notice.size();
        queue.notices.push_back(notice);
        if queue.bytes > MAX_BACKLOG_BYTES {
            queue.notices = VecDeque::new();
            queue.ending = Some(Ending::Overflowed);
        }
        if let Some(waker) = queue.waker.take() {
            waker.wake();
        }
    }

    /// Puts older events before those queued. History bounds them, so they are no backlog.
    pub fn replay(&self, events: &[Arc<Event>]) {
        let notices: Vec<_> = events.iter().filter_map(|e| self.notice(e)).collect();
        let mut queue = self.queue.lock();
        if queue.ending != Some(Ending::Overflowed) {
            for notice in notices.into_iter().rev() {
                queue.notices.push_front(notice);
            }
        }
    }

    pub fn end(&self, ending: Ending) {
        let mut queue = self.queue.lock();
        queue.ending.get_or_insert(ending);
        if let Some(waker) = queue.waker.take() {
            waker.wake();
        }
    }
}

/// The reader's side of a watch. Dropping it unsubscribes.
#[derive(Debug)]
pub struct Watcher {
    pub(super) store: Weak<Store>,
    pub(super) subscriber: Arc<Subscriber>,
}

impl Watcher {
    /// Says that the state which it begins after has the store's objects, even if at a later version.
    pub fn mark_in_step(&self) {
        self.subscriber.queue.lock().is_in_step = true;
    }

    /// The next event, in order and without gaps, or why there are no more.
    pub fn poll_next(&self, cx: &Context<'_>) -> Poll<Result<Notice, Ending>> {
        let mut queue = self.subscriber.queue.lock();
        if let Some(notice) = queue.pop() {
            return Poll::Ready(Ok(notice));
        }
        if let Some(ending) = queue.ending {
            return Poll::Ready(Err(ending));
        }
        queue.waker = Some(cx.waker().clone());
        Poll::Pending
    }

    /// As [`poll_next`](Self::poll_next). Cancelling it loses nothing.
    pub async fn next(&self) -> Result<Notice, Ending> {
        std::future::poll_fn(|cx| self.poll_next(cx)).await
    }

    /// Returns once an event has been hidden since it last returned. Only the task that waits for
    /// [`next`](Self::next) may wait for this.
    pub async fn hid_event(&self) {
        let poll = |cx: &mut Context<'_>| {
            let mut queue = self.subscriber.queue.lock();
            if std::mem::take(&mut queue.hid_event) {
                return Poll::Ready(());
            }
            queue.waker.get_or_insert_with(|| cx.waker().clone());
            Poll::Pending
        };
        std::future::poll_fn(poll).await;
    }

    /// The next event, if one is queued.
    pub fn try_next(&self) -> Option<Notice> {
        self.subscriber.queue.lock().pop()
    }

    /// Tells, for as long as the watch lasts, the size of the objects that wait for it.
    pub fn backlog(&self) -> impl Fn() -> usize + Send + Sync + use<> {
        let subscriber = Arc::downgrade(&self.subscriber);
        move || {
            (subscriber.upgrade()).map_or(0, |it| {
                it.queue.lock().notices.iter().map(Notice::size).sum()
            })
        }
    }

    /// Whether no more events will be queued.
    pub fn has_ended(&self) -> bool {
        self.subscriber.queue.lock().ending.is_some()
    }

    /// The version up to which every event has been taken, unless some wait or were dropped.
    pub fn caught_up(&self) -> Option<u64> {
        // The store queues events before it moves its position, so read the position first.
        let position = self.store.upgrade()?.position();
        let queue = self.subscriber.queue.lock();
        (queue.notices.is_empty() && queue.ending.is_none()).then_some(position.max(queue.offered))
    }
}

impl Queue {
    fn pop(&mut self) -> Option<Notice> {
        let notice = self.notices.pop_front()?;
        self.bytes = self.bytes.saturating_sub(notice.size());
        if self.notices.is_empty() {
            self.notices.shrink_to(8);
        }
        Some(notice)
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        if let Some(store) = self.store.upgrade() {
            store.writer.lock().watchers.remove(&self.subscriber);
        }
    }
}
