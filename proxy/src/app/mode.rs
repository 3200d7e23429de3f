//! How a proxy answers fresh reads, and what would raise its hit rate, in words.

use std::time::Duration;

pub struct Mode {
    /// `None` without `--etcd-servers`.
    pub is_etcd_connected: Option<bool>,
    pub max_staleness: Duration,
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

    pub fn advice(&self) -> Option<&'static str> {
        match self.is_etcd_connected {
            _ if !self.max_staleness.is_zero() => None,
            Some(true) => None,
            Some(false) => {
                Some("lone fresh reads are forwarded until etcd answers; check --etcd-servers")
            }
            None => Some(
                "lone fresh reads are forwarded; set cache.maxStaleness, such as 5s, or --etcd-servers",
            ),
        }
    }
}
