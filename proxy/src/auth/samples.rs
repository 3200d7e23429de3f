//! Asking the apiserver now and then about a request that a shared decision has allowed.

use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::decisions::Decisions;
use super::reviews::OnFailure;
use super::sharing::Unshared;
use super::{Attributes, Caller, KEEP};
use crate::resource::Forwarded;
use crate::upstream::AUTHORIZER_LAG;

struct Sample {
    caller: Caller,
    asked: [String; 10],
}

/// One request is picked in each [`KEEP`], at random among as many as the last one had.
struct Period {
    start: Instant,
    requests: usize,
    picked: usize,
    waiting: Option<Sample>,
}

pub(super) struct Samples {
    period: Mutex<Period>,
    is_waiting: Notify,
}

impl Default for Samples {
    fn default() -> Self {
        let period = Period {
            start: Instant::now(),
            requests: 0,
            picked: 0,
            waiting: None,
        };
        Self {
            period: Mutex::new(period),
            is_waiting: Notify::new(),
        }
    }
}

impl Samples {
    pub fn offer(&self, caller: &Caller, asked: &Attributes<'_>) {
        let (mut period, now) = (self.period.lock(), Instant::now());
        if now - period.start >= KEEP {
            period.picked = fastrand::usize(..period.requests.max(1));
            (period.start, period.requests) = (now, 0);
        }
        if period.requests == period.picked {
            let (caller, asked) = (caller.detached(), asked.parts().map(String::from));
            period.waiting = Some(Sample { caller, asked });
            self.is_waiting.notify_one();
        }
        period.requests += 1;
    }
}

impl Decisions {
    /// Runs for ever.
    pub(super) async fn check_samples(&self) {
        loop {
            self.samples.is_waiting.notified().await;
            let sample = self.samples.period.lock().waiting.take();
            if let Some(Sample { caller, asked }) = sample.filter(|_| self.sharing.is_trusted()) {
                let asked = Attributes::from_parts(asked.each_ref().map(String::as_str));
                self.check_sample(&caller, &asked).await;
            }
        }
    }

    async fn check_sample(&self, caller: &Caller, asked: &Attributes<'_>) {
        let is_refused = async || {
            let reviews = &self.authenticator.reviews;
            match reviews.access(caller, asked, OnFailure::Fail).await {
                Ok(answer) => !answer.is_allowed,
                Err(error) => error.code() == Some(401),
            }
        };
        if !is_refused().await {
            return;
        }
        let shared_grant = || self.shared_grant(caller, asked, Forwarded::Unfiltered);
        let grant = shared_grant().await;
        // A right may have ended a moment ago. After `KEEP`, all that is proven is newer than that.
        sleep(KEEP).await;
        if !is_refused().await {
            return;
        }
        // Whoever may edit their own binding must not be able to turn sharing off for all.
        sleep(AUTHORIZER_LAG).await;
        if grant.is_some() && shared_grant().await == grant {
            let (user, what) = (
                caller.name().unwrap_or_default(),
                [asked.resource, asked.path].concat(),
            );
            let cause =
                Unshared::Disagreement(format!("to let {user:?} {} {what:?}", asked.verb).into());
            tracing::error!("access decisions are no longer shared: {cause}");
            drop(self.sharing.disagreement.set(cause));
            self.registry.services.metrics.sharing_disagreements.inc();
        }
    }
}
