//! What `/status` says of a running proxy, and `kubeveil status` shows.

use std::cmp::Reverse;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::proxy::Proxy;
use crate::stores::{Health, Slot, State};

/// Rows of reasons, and of callers.
const TOP: usize = 100;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub version: String,
    pub upstream: String,
    pub ready: bool,
    /// Why `/readyz` fails, if it does.
    pub unready_cause: Option<String>,
    /// `None` without `--etcd-servers`.
    pub etcd_connected: Option<bool>,
    pub max_memory_bytes: usize,
    pub reads: Totals,
    pub stores: Vec<StoreReport>,
    /// The most frequent first, as are the callers.
    pub reasons: Vec<Reason>,
    pub callers: Vec<CallerReads>,
}

/// Gets, lists and watches since the proxy started.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Totals {
    pub hits: u64,
    pub forwarded: u64,
    pub hit_rate: Option<f64>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StoreReport {
    pub resource: String,
    pub version: String,
    pub representation: String,
    /// `live`, `verifying`, or the reason why its reads are forwarded.
    pub state: String,
    /// Why it could not be filled.
    pub cause: Option<String>,
    pub objects: usize,
    pub bytes: usize,
    pub watchers: usize,
    pub lag_seconds: f64,
}

#[derive(Serialize, Deserialize)]
pub struct Reason {
    pub resource: String,
    pub reason: String,
    pub reads: u64,
    pub meaning: String,
}

#[derive(Serialize, Deserialize)]
pub struct CallerReads {
    /// `None` until the apiserver has been asked.
    pub user: Option<String>,
    /// The first word of `User-Agent`.
    pub agent: String,
    /// Where its last read came from.
    pub address: Option<IpAddr>,
    pub resource: String,
    pub reason: String,
    pub reads: u64,
}

impl Report {
    pub(super) fn of(proxy: &Proxy) -> Self {
        let (reads, mut reasons) = proxy.metrics.reads.summary();
        let mut callers = proxy.metrics.callers.summary();
        reasons.sort_by_key(|row| Reverse(row.reads));
        reasons.truncate(TOP);
        callers.sort_by_key(|row| Reverse(row.reads));
        callers.truncate(TOP);
        let (slots, unready_cause) = (proxy.stores.slots(), super::unready(proxy));
        Self {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            upstream: proxy.upstream.server(),
            ready: unready_cause.is_none(),
            unready_cause,
            etcd_connected: proxy.etcd.as_ref().map(|etcd| etcd.is_connected()),
            max_memory_bytes: *proxy.rules().config().cache.max_memory,
            reads,
            stores: slots.iter().map(|slot| StoreReport::of(slot)).collect(),
            reasons,
            callers,
        }
    }
}

impl StoreReport {
    pub(super) fn of(slot: &Slot) -> Self {
        let (state, cause, cached) = match slot.state() {
            State::Filling => ("filling", None, None),
            State::Unavailable(reason, cause) => (reason.name(), Some(cause.to_string()), None),
            State::Serving(cached) => match cached.health() {
                Health::Live => ("live", None, Some(cached)),
                Health::Unverified(_) => ("verifying", None, Some(cached)),
                Health::Broken(_) => ("feed-down", None, Some(cached)),
            },
        };
        let stats = cached.as_ref().map(|it| it.store.stats());
        let stats = stats.unwrap_or_default();
        Self {
            resource: slot.key.resource.name().to_owned(),
            version: slot.key.resource.version().to_owned(),
            representation: slot.key.representation().to_owned(),
            state: state.to_owned(),
            cause,
            objects: stats.objects,
            bytes: stats.bytes,
            watchers: stats.watchers,
            lag_seconds: cached.map_or(0.0, |it| it.lag().as_secs_f64()),
        }
    }
}
