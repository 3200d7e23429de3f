//! Which namespace to look at next. Each is in here once, and with one worker at a time.
//!
//! kube-runtime's controller cannot stand in: it reconciles only objects that exist, though a
//! requested namespace does not yet, and it has no priority for those that a client waits for.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

const FIRST_RETRY: Duration = Duration::from_millis(50);
const LAST_RETRY: Duration = Duration::from_secs(30);
/// Recording a failure queues its namespace again, which must not become a busy loop.
const MAX_EVENT_DELAY: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Item {
    due: Option<Instant>,
    is_taken: bool,
    failures: u32,
}

impl Item {
    fn retry_delay(&self) -> Duration {
        match self.failures {
            0 => Duration::ZERO,
            count => LAST_RETRY.min(FIRST_RETRY * (1 << count.min(16))),
        }
    }
}

#[derive(Default)]
struct Items {
    by_name: HashMap<String, Item>,
    /// Those that are due at some time and not taken.
    waiting: BTreeSet<(Instant, String)>,
}

pub struct Queue {
    items: Mutex<Items>,
    changed: Notify,
    started: Instant,
}

impl Queue {
    pub fn new() -> Self {
        Self {
            items: Mutex::default(),
            changed: Notify::new(),
            started: Instant::now(),
        }
    }

    /// Changes an item, and makes it due no later than `change` says.
    fn update(&self, name: &str, change: impl FnOnce(&mut Item) -> Option<Instant>) {
        let mut items = self.items.lock();
        let mut item = items.by_name.remove(name).unwrap_or_default();
        if let Some(due) = item.due {
            items.waiting.remove(&(due, name.to_owned()));
        }
        item.due = change(&mut item).into_iter().chain(item.due).min();
        if let Some(due) = item.due.filter(|_| !item.is_taken) {
            items.waiting.insert((due, name.to_owned()));
        }
        if item.due.is_some() || item.is_taken {
            items.by_name.insert(name.to_owned(), item);
        }
        self.changed.notify_waiters();
    }

    /// An urgent one, for which a client is waiting, goes ahead of the others.
    pub fn add(&self, name: &str, is_urgent: bool) {
        self.update(name, |item| match is_urgent && item.failures == 0 {
            true => Some(self.started),
            false => Some(Instant::now() + item.retry_delay().min(MAX_EVENT_DELAY)),
        });
    }

    pub async fn take(&self) -> String {
        loop {
            let changed = self.changed.notified();
            match self.pop() {
                Ok(name) => return name,
                Err(Some(due)) => drop(tokio::time::timeout_at(due, changed).await),
                Err(None) => changed.await,
            }
        }
    }

    /// A name that is due, or else when the next one will be.
    fn pop(&self) -> Result<String, Option<Instant>> {
        let mut items = self.items.lock();
        let (due, _) = *items.waiting.first().ok_or(None)?;
        if due > Instant::now() {
            return Err(Some(due));
        }
        let (_, name) = items.waiting.pop_first().ok_or(None)?;
        let item = items.by_name.entry(name.clone()).or_default();
        (item.due, item.is_taken) = (None, true);
        Ok(name)
    }

    /// Gives a name back, to be looked at again within `resync`.
    pub fn done(&self, name: &str, resync: Option<Duration>) {
        self.update(name, |item| {
            (item.is_taken, item.failures) = (false, 0);
            Instant::now().checked_add(resync?.mul_f64(0.5 + fastrand::f64() / 2.0))
        });
    }

    /// Gives a name back, to be tried again later with each failure.
    pub fn failed(&self, name: &str) {
        self.update(name, |item| {
            (item.is_taken, item.failures) = (false, item.failures.saturating_add(1));
            Some(Instant::now() + item.retry_delay())
        });
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_name_is_with_one_worker_and_no_wake_is_lost() {
        let queue = Queue::new();
        tokio::time::advance(Duration::from_secs(1)).await;
        for (name, is_urgent) in [("a", false), ("a", false), ("b", true)] {
            queue.add(name, is_urgent);
        }
        assert_eq!([queue.take().await, queue.take().await], ["b", "a"]);
        queue.add("a", false);
        assert_eq!(queue.take().now_or_never(), None);
        queue.done("a", None);
        assert_eq!(queue.take().await, "a");
        queue.done("a", None);
        queue.failed("b");
        assert_eq!(queue.take().now_or_never(), None);
        assert_eq!(queue.take().await, "b");
    }
}
