//! What `/status` says of a running proxy, and `kubeveil status` shows.

use std::cmp::Reverse;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::{Admin, Freshness};
use crate::resource::{Health, Serving, StoreEntry};
use crate::server::{CallerLoad, CallerReads};
use crate::telemetry::metrics::{Reason, Totals};
use crate::upstream::Form;

/// Rows of reasons, and of callers.
const TOP: usize = 100;
/// More than are shown, so that the sum over replicas is right.
const LOAD_ROWS: usize = 1000;

fn freshness(admin: &Admin) -> Freshness {
    Freshness::new(
        admin.registry.is_etcd_connected(),
        &admin.services.rules.get(),
    )
}

/// What `/top` says.
#[derive(Serialize, Deserialize)]
pub struct Top {
    #[serde(flatten)]
    pub freshness: Freshness,
    pub callers: Vec<CallerLoad>,
}

impl Top {
    pub(super) fn of(admin: &Admin) -> Self {
        let mut callers = admin.callers.load();
        callers.truncate(LOAD_ROWS);
        Self {
            freshness: freshness(admin),
            callers,
        }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub version: String,
    pub upstream: String,
    pub ready: bool,
    /// Why `/readyz` fails, if it does.
    pub unready_cause: Option<String>,
    /// For how long no apiserver has been of use, while none is.
    pub outage_seconds: Option<f64>,
    /// Why the configuration file was rejected, while older rules apply.
    pub config_error: Option<String>,
    /// Why each rule that applies to nothing does so.
    #[serde(default)]
    pub unmatched_rules: Vec<String>,
    #[serde(flatten)]
    pub freshness: Freshness,
    /// Whether a user's tokens share access decisions, and why not.
    #[serde(default)]
    pub decisions_shared: bool,
    pub unshared_cause: Option<String>,
    pub max_memory_bytes: usize,
    pub reads: Totals,
    pub stores: Vec<StoreReport>,
    /// The most frequent first, as are the callers.
    pub reasons: Vec<Reason>,
    pub callers: Vec<CallerReads>,
    /// The rows of `/top` that a limit has refused, or would have.
    #[serde(default)]
    pub throttled: Vec<CallerLoad>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StoreReport {
    pub resource: String,
    pub version: String,
    pub representation: String,
    /// Empty unless the proxy may read the resource only there.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub namespace: String,
    /// `live`, `verifying`, or the reason why its reads are forwarded.
    pub state: String,
    /// Why it could not be filled, or given a wider form.
    pub cause: Option<String>,
    pub objects: usize,
    pub bytes: usize,
    pub watchers: usize,
    pub lag_seconds: f64,
    /// Since the start of the last proof that it has every finished write.
    pub proof_age_seconds: Option<f64>,
}

impl Report {
    pub(super) fn of(admin: &Admin) -> Self {
        let (reads, mut reasons) = admin.services.metrics.reads.summary();
        let mut callers = admin.callers.forwarded_reads();
        reasons.sort_by_key(|row| Reverse(row.reads));
        reasons.truncate(TOP);
        callers.sort_by_key(|row| Reverse(row.reads));
        callers.truncate(TOP);
        let mut throttled = admin.callers.load();
        throttled.retain(|row| row.limit.is_some());
        throttled.sort_by_key(|row| Reverse(row.throttled + row.would_throttle));
        throttled.truncate(TOP);
        let down_since = admin.services.upstream.outage.availability().down_since;
        let unshared = admin.authorizer.why_unshared();
        let (entries, unready_cause) = (admin.registry.entries(), super::unready(admin));
        Self {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            upstream: admin.services.upstream.server(),
            ready: unready_cause.is_none(),
            unready_cause,
            outage_seconds: down_since.map(|it| it.elapsed().as_secs_f64()),
            config_error: admin.services.rules.rejection.lock().clone(),
            unmatched_rules: admin.services.rules.unmatched.lock().clone(),
            freshness: freshness(admin),
            decisions_shared: unshared.is_none(),
            unshared_cause: unshared.map(|it| it.to_string()),
            max_memory_bytes: *admin.services.rules.get().config().cache.max_memory,
            reads,
            stores: entries.iter().map(|entry| StoreReport::of(entry)).collect(),
            reasons,
            callers,
            throttled,
        }
    }
}

impl StoreReport {
    pub(super) fn of(entry: &StoreEntry) -> Self {
        let (view, now) = (entry.view(), Instant::now());
        let serving = view.serving.as_ref();
        let refusal = view.refusal.as_ref();
        let state = match (serving.map(|it| it.health), refusal) {
            (Some(Health::Live), _) => "live",
            (Some(Health::Verifying(_)), _) => "verifying",
            (Some(Health::Down(_)), _) => "feed-down",
            (None, Some(refusal)) => refusal.reason.name(),
            (None, None) => "filling",
        };
        let form = (serving.map(|it| it.description.form))
            .or(refusal.map(|it| it.form))
            .or(view.wanted);
        let stats = serving.map(|it| it.store.stats()).unwrap_or_default();
        Self {
            resource: entry.key.resource.name().to_owned(),
            version: entry.key.resource.version().to_owned(),
            representation: (entry.key.representation(form.unwrap_or(Form::Whole))).to_owned(),
            namespace: entry.key.namespace.clone(),
            state: state.to_owned(),
            cause: refusal.map(|it| it.cause.to_string()),
            objects: stats.objects,
            bytes: serving.map_or(0, Serving::bytes),
            watchers: stats.watchers,
            lag_seconds: serving.map_or(0.0, |it| it.lag(now).as_secs_f64()),
            proof_age_seconds: serving.map(|it| (now - it.proof.began).as_secs_f64()),
        }
    }
}
