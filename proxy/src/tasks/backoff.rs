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
        tokio::time::sleep(self.next().unwrap_or_default()).await;
    }
}

impl Iterator for Backoff {
    type Item = Duration;

    fn next(&mut self) -> Option<Duration> {
        let pause = self.next.mul_f64(0.5 + fastrand::f64() / 2.0);
        self.next = self.limit.min(self.next * 2);
        Some(pause)
    }
}

impl kube_runtime::utils::Backoff for Backoff {
    fn reset(&mut self) {
        self.reset();
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn pauses_double_up_to_the_limit_and_no_two_series_keep_step() {
        fastrand::seed(1);
        let mut series = HashSet::new();
        for _ in 0..10 {
            let (mut backoff, mut pauses) = (Backoff::up_to(Duration::from_secs(1)), Vec::new());
            for most in [100, 200, 400, 800, 1000, 1000] {
                let started = tokio::time::Instant::now();
                backoff.pause().await;
                let pause = started.elapsed().as_millis();
                assert!((most / 2..=most + 1).contains(&pause), "{pause} of {most}");
                pauses.push(pause);
            }
            assert!(series.insert(pauses));
        }
    }
}
