//! The rows of `kubeveil status` and `kubeveil top`, as they are sent.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

/// The forwarded reads of one caller, for `kubeveil status`.
#[derive(Serialize, Deserialize)]
pub struct CallerReads {
    /// `None` if the apiserver did not say.
    pub user: Option<String>,
    /// The first word of `User-Agent`.
    pub agent: String,
    /// Where its last read came from.
    pub address: Option<IpAddr>,
    pub resource: String,
    pub reason: String,
    pub reads: u64,
}

/// All requests of one kind, for `kubeveil top`.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CallerLoad {
    pub user: Option<String>,
    pub agent: String,
    pub verb: String,
    pub resource: String,
    pub hits: u64,
    pub forwarded: u64,
    /// Refused by the proxy with 429. A replica of an earlier release does not say.
    #[serde(default)]
    pub throttled: u64,
    /// Those that a rule would have refused, but for its dry run.
    #[serde(default)]
    pub would_throttle: u64,
    /// The last limit that did either.
    pub limit: Option<String>,
    /// Of the replies, as they were sent.
    pub bytes: u64,
    /// Until the apiserver's replies began, those to reviews included.
    pub upstream_seconds: f64,
    /// The forwarded reads, by their reason.
    pub reasons: BTreeMap<String, u64>,
}

impl CallerLoad {
    pub fn key(&self) -> (Option<String>, [String; 3]) {
        (
            self.user.clone(),
            [&self.agent, &self.verb, &self.resource].map(String::clone),
        )
    }

    /// Adds up the rows of one user, who may have many tokens. The costliest come first.
    pub fn merge(rows: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let mut merged = BTreeMap::new();
        for row in rows {
            let Some(sum): Option<&mut Self> = merged.get_mut(&row.key()) else {
                merged.insert(row.key(), row);
                continue;
            };
            sum.hits += row.hits;
            sum.forwarded += row.forwarded;
            sum.throttled += row.throttled;
            sum.would_throttle += row.would_throttle;
            sum.limit = sum.limit.take().or(row.limit);
            sum.bytes += row.bytes;
            sum.upstream_seconds += row.upstream_seconds;
            for (reason, reads) in row.reasons {
                *sum.reasons.entry(reason).or_default() += reads;
            }
        }
        let mut rows: Vec<_> = merged.into_values().collect();
        rows.sort_by(|a, b| {
            b.upstream_seconds.total_cmp(&a.upstream_seconds).then(
                (b.forwarded + b.throttled, b.bytes).cmp(&(a.forwarded + a.throttled, a.bytes)),
            )
        });
        rows
    }
}
