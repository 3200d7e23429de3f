//! Pauses between attempts.

use std::time::Duration;

const FIRST: Duration = Duration::from_millis(100);

/// Doubles up to a limit, with jitter so that feeds and replicas do not retry in step.
pub struct Backoff {
    next: Duration,
    limit: Duration,
}

impl Backoff {
    pub fn up_to(limit: Duration) -> Self {
        Self { next: FIRST, limit }
    }

    pub fn reset(&mut self) {
        self.next = FIRST;
    }

    pub async fn pause(&mut self) {
        let pause = self.next.mul_f64(0.5 + fastrand::f64() / 2.0);
        self.next = self.limit.min(self.next * 2);
        tokio::time::sleep(pause).await;
    }
}
