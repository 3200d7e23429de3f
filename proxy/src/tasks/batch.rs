//! Sharing one question among all who wait for its answer.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::tasks::Tasks;

struct Queue<T> {
    is_running: bool,
    waiting: Vec<oneshot::Sender<T>>,
}

/// A question that is asked once at a time. Its answer goes only to those who came before it was
/// sent: for anyone later it might predate a write that they have seen finish.
pub struct Batch<T>(Arc<Mutex<Queue<T>>>);

impl<T> Default for Batch<T> {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(Queue {
            is_running: false,
            waiting: Vec::new(),
        })))
    }
}

impl<T: Clone + Send + 'static> Batch<T> {
    /// Waits for the next answer. `fetch` runs in a task of its own, so a caller may give up.
    pub async fn join<F>(
        &self,
        tasks: &Tasks,
        fetch: impl Fn() -> F + Clone + Send + 'static,
    ) -> Option<T>
    where
        F: Future<Output = Option<T>> + Send,
    {
        let (sender, answer) = oneshot::channel();
        let was_running = {
            let mut queue = self.0.lock();
            queue.waiting.push(sender);
            std::mem::replace(&mut queue.is_running, true)
        };
        if !was_running {
            let parts = (self.0.clone(), fetch);
            tasks.run_to_end("shared-request", parts, |(queue, fetch)| async move {
                while let Some(round) = next_round(&queue) {
                    if let Some(answer) = fetch().await {
                        for waiter in round {
                            let _ = waiter.send(answer.clone());
                        }
                    }
                }
            });
        }
        answer.await.ok()
    }
}

fn next_round<T>(queue: &Mutex<Queue<T>>) -> Option<Vec<oneshot::Sender<T>>> {
    let mut queue = queue.lock();
    queue.waiting.retain(|waiter| !waiter.is_closed());
    queue.is_running = !queue.waiting.is_empty();
    queue.is_running.then(|| std::mem::take(&mut queue.waiting))
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};
    use std::time::Duration;

    use super::*;
    use crate::telemetry::metrics::Metrics;

    #[tokio::test(start_paused = true)]
    async fn latecomers_share_the_next_answer_and_never_the_one_under_way() {
        let (batch, rounds) = (Batch::default(), Arc::new(AtomicU32::new(0)));
        let join_at = async |millis| {
            tokio::time::sleep(Duration::from_millis(millis)).await;
            let rounds = rounds.clone();
            let fetch = move || {
                let round = rounds.fetch_add(1, Ordering::Relaxed);
                async move {
                    tokio::time::sleep(Duration::from_millis(10)).await;
                    Some(round)
                }
            };
            batch.join(&Tasks::new(Metrics::new()), fetch).await
        };
        let answers = futures::future::join_all([0, 1, 9, 11].map(join_at)).await;
        assert_eq!(answers, [Some(0), Some(1), Some(1), Some(2)]);
    }
}
