//! How a proxy answers fresh reads, and what would raise its hit rate.

use std::time::Duration;

use kubeveil_filters::Rules;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Freshness {
    /// `None` without `--etcd-servers`.
    pub etcd_connected: Option<bool>,
    pub max_staleness_seconds: f64,
}

impl Freshness {
    pub fn new(etcd_connected: Option<bool>, rules: &Rules) -> Self {
        Self {
            etcd_connected,
            max_staleness_seconds: rules.config().cache.max_staleness.as_secs_f64(),
        }
    }

    pub fn describe(&self) -> String {
        let proof = match self.etcd_connected {
            None => "from the API",
            Some(true) => "from etcd",
            Some(false) => "from the API, since etcd does not answer",
        };
        match Duration::try_from_secs_f64(self.max_staleness_seconds).unwrap_or_default() {
            Duration::ZERO => format!("{proof}; every fresh read is linearizable"),
            bound => format!("bounded by cache.maxStaleness, {bound:?}; otherwise {proof}"),
        }
    }

    /// The setting that would make hits of the reads that are forwarded for want of a proof.
    pub fn remedy(&self) -> Option<&'static str> {
        match self.etcd_connected {
            _ if self.max_staleness_seconds > 0.0 => None,
            Some(true) => None,
            Some(false) => Some("check --etcd-servers, since etcd does not answer"),
            None => Some("set cache.maxStaleness, such as 5s, or --etcd-servers"),
        }
    }

    pub fn advice(&self) -> Option<String> {
        let cause = "fresh reads that come one at a time are forwarded";
        Some(format!("{cause}; {}", self.remedy()?))
    }
}
