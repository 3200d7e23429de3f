//! What every part of a running proxy is built on.

use std::sync::Arc;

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
