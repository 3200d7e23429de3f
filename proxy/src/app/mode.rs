//! How a proxy answers fresh reads, and what would raise its hit rate, in words.

use std::time::Duration;

use crate::admin::Freshness;

pub struct Mode {
    /// `None` without `--etcd-servers`.
    pub is_etcd_connected: Option<bool>,
    pub max_staleness: Duration,
}

impl From<Freshness> for Mode {
    fn from(it: Freshness) -> Self {
        Self {
            is_etcd_connected: it.etcd_connected,
            max_staleness: Duration::try_from_secs_f64(it.max_staleness_seconds)
                .unwrap_or_default(),
        }
    }
}

impl Mode {
    pub fn freshness(&self) -> String {
        let proof = match self.is_etcd_connected {
            None => "from the API",
            Some(true) => "from etcd",
            Some(false) => "from the API, since etcd does not answer",
        };
        match self.max_staleness {
            Duration::ZERO => format!("{proof}; every fresh read is linearizable"),
            bound => format!("bounded by cache.maxStaleness, {bound:?}; otherwise {proof}"),
        }
    }

    /// The setting that would make hits of the reads that are forwarded for want of a proof.
    pub fn remedy(&self) -> Option<&'static str> {
        match self.is_etcd_connected {
            _ if !self.max_staleness.is_zero() => None,
            Some(true) => None,
            Some(false) => Some("check --etcd-servers, since etcd does not answer"),
            None => Some("set cache.maxStaleness, such as 5s, or --etcd-servers"),
        }
    }

    pub fn advice(&self) -> Option<String> {
        Some(format!(
            "fresh reads that come one at a time are forwarded; {}",
            self.remedy()?
        ))
    }
}
