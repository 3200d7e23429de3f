//! What every part of a running proxy is built on.

use std::sync::Arc;
use std::time::Duration;

use crate::config::rules::CurrentRules;
use crate::tasks::Tasks;
use crate::tasks::shutdown::Shutdown;
use crate::telemetry::metrics::Metrics;
use crate::upstream::Upstream;

pub struct Services {
    pub upstream: Arc<Upstream>,
    pub rules: CurrentRules,
    pub metrics: Arc<Metrics>,
    pub tasks: Tasks,
    pub shutdown: Shutdown,
}

impl Services {
    /// `cache.staleIfError`, if it is set.
    pub fn stale_if_error(&self) -> Option<Duration> {
        Some(*self.rules.get().config().cache.stale_if_error).filter(|it| !it.is_zero())
    }

    /// The same, while there is an outage.
    pub fn stale_now(&self) -> Option<Duration> {
        self.upstream
            .outage
            .is_on()
            .then(|| self.stale_if_error())?
    }

    /// How often what a stale answer rests on is renewed, so that most of `cache.staleIfError` is
    /// left when an outage begins. `None` without that key, and during an outage.
    pub fn renewal_interval(&self) -> Option<Duration> {
        let max_age = self
            .stale_if_error()
            .filter(|_| !self.upstream.outage.is_on())?;
        Some((max_age / 10).max(Duration::from_secs(1)))
    }
}
