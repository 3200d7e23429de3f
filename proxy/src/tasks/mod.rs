//! Starting background tasks so that none dies unseen. Each failure is logged and counted.

pub mod backoff;
pub mod batch;
pub mod shutdown;

use std::panic::AssertUnwindSafe;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::FutureExt;
use tokio::task::JoinHandle;

use self::backoff::Backoff;
use crate::telemetry::metrics::Metrics;

#[derive(Clone)]
pub struct Tasks {
    metrics: Arc<Metrics>,
    dead: Arc<OnceLock<&'static str>>,
}

impl Tasks {
    pub fn new(metrics: Arc<Metrics>) -> Self {
        let dead = Arc::default();
        Self { metrics, dead }
    }

    /// A task that failed and cannot be started again. `/livez` fails if there is one.
    pub fn dead(&self) -> Option<&'static str> {
        self.dead.get().copied()
    }

    /// For a task that must never end. It is started again if it ends or panics.
    pub fn keep_running<P: Clone + Send + 'static, F: Future<Output = ()> + Send + 'static>(
        &self,
        name: &'static str,
        parts: P,
        start: fn(P) -> F,
    ) {
        self.restart(name, move || start(parts.clone()).map(|()| false));
    }

    /// For a task that ends when its work is done. It is started again if it panics.
    pub fn run_to_end<P: Clone + Send + 'static, F: Future<Output = ()> + Send + 'static>(
        &self,
        name: &'static str,
        parts: P,
        start: fn(P) -> F,
    ) -> JoinHandle<()> {
        self.restart(name, move || start(parts.clone()).map(|()| true))
    }

    /// For a task that cannot be started again, and that the proxy cannot do without. It returns
    /// whether it was meant to end.
    pub fn run_vital(
        &self,
        name: &'static str,
        task: impl Future<Output = bool> + Send + 'static,
    ) -> JoinHandle<()> {
        let tasks = self.clone();
        tokio::spawn(async move {
            if !tasks.succeeds(name, task).await {
                tasks.dead.get_or_init(|| name);
            }
        })
    }

    /// For work that its owner does without if it fails, such as serving one connection.
    pub fn guard<F: Future>(
        &self,
        name: &'static str,
        work: F,
    ) -> impl Future<Output = bool> + use<F> {
        self.succeeds(name, work.map(|_| true))
    }

    fn restart<F: Future<Output = bool> + Send + 'static>(
        &self,
        name: &'static str,
        mut start: impl FnMut() -> F + Send + 'static,
    ) -> JoinHandle<()> {
        let (tasks, mut backoff) = (self.clone(), Backoff::up_to(Duration::from_secs(30)));
        tokio::spawn(async move {
            while !tasks.succeeds(name, start()).await {
                backoff.pause().await;
            }
        })
    }

    fn succeeds<F: Future<Output = bool>>(
        &self,
        name: &'static str,
        task: F,
    ) -> impl Future<Output = bool> + use<F> {
        let metrics = self.metrics.clone();
        AssertUnwindSafe(task).catch_unwind().map(move |outcome| {
            let cause = match outcome {
                Ok(true) => return true,
                Ok(false) => "ended",
                Err(_) => "panicked",
            };
            tracing::error!("the task {name} {cause} unexpectedly");
            metrics.count_task_failure(name, cause);
            false
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_task_that_panics_or_ends_is_counted_and_started_again() {
        let tasks = Tasks::new(Metrics::new());
        let (started, mut starts) = tokio::sync::watch::channel(0);
        tasks.keep_running("loop", started, |started| {
            started.send_modify(|count| *count += 1);
            let attempt = *started.borrow();
            async move {
                match attempt {
                    1 => panic!("on purpose"),
                    2 => {}
                    _ => std::future::pending().await,
                }
            }
        });
        starts.wait_for(|count| *count == 3).await.unwrap();
        tasks.run_to_end("once", (), |()| async {}).await.unwrap();
        let metrics = tasks.metrics.encode();
        assert!(metrics.contains(r#"task="loop",cause="panicked"} 1"#));
        assert!(metrics.contains(r#"task="loop",cause="ended"} 1"#));
        assert!(!metrics.contains("once") && tasks.dead().is_none());
    }
}
