//! The stages of a graceful shutdown.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use tokio_util::sync::CancellationToken;

#[derive(Default)]
pub struct Shutdown {
    /// Cancelled when the proxy is told to stop, and turns unready.
    pub stopping: CancellationToken,
    /// Cancelled when it takes no more requests, and watches begin to end.
    pub draining: CancellationToken,
    /// How long open requests then have.
    pub grace: Duration,
    /// Clients' watches and other long-running requests.
    pub open_watches: AtomicU32,
}

impl Shutdown {
    /// A random delay that grows with the open watches, so that those which end for one cause do
    /// not all come back at once.
    pub fn spread(&self, per_watch: Duration, limit: Duration) -> Duration {
        let spread = per_watch.saturating_mul(self.open_watches.load(Ordering::Relaxed));
        spread.min(limit).mul_f64(fastrand::f64())
    }

    /// How long a watch may go on once draining has begun.
    pub fn drain_delay(&self) -> Duration {
        self.spread(Duration::from_millis(10), self.grace / 2)
    }
}
