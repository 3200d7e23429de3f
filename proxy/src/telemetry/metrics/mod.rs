//! Prometheus metrics. No label takes its values from a client without a bound.

mod initializers;
mod reads;

use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use prometheus_client::encoding::{EncodeLabelSet, text};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

pub use reads::{Reason, Totals, is_plain};

use super::cache_status::Source;
use crate::request::RequestInfo;
use initializers::InitializerMetrics;
use reads::Reads;

type Labels<const N: usize> = [(&'static str, &'static str); N];
type Latencies<L> = Family<L, Histogram, fn() -> Histogram>;

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct RequestLabels {
    verb: &'static str,
    resource: &'static str,
    source: &'static str,
    code: u16,
}

pub struct Metrics {
    registry: Registry,
    pub reads: Reads,
    requests: Family<RequestLabels, Counter>,
    forwarded: Family<Labels<1>, Counter>,
    throttled: Family<[(&'static str, String); 2], Counter>,
    stale_reads: Counter,
    latency: Latencies<Labels<2>>,
    proofs: Latencies<Labels<1>>,
    filters: Family<Labels<2>, Counter>,
    reloads: Family<Labels<1>, Counter>,
    config_rejected: Gauge,
    store_losses: Family<Labels<1>, Counter>,
    task_failures: Family<Labels<2>, Counter>,
    pub initializers: InitializerMetrics,
    pub reviews: Counter,
    pub shared_decisions: Counter,
    pub sharing_disagreements: Counter,
    pub feed_breaks: Counter,
    pub slow_watchers: Counter,
    pub dropped_clients: Counter,
    pub memory_cuts: Counter,
}

fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

fn add_latencies<L>(registry: &mut Registry, name: &str, help: &str) -> Latencies<L>
where
    L: Clone + Eq + std::hash::Hash,
    Latencies<L>: Metric,
{
    let new: fn() -> Histogram = || Histogram::new(exponential_buckets(0.0001, 3.0, 12));
    let family = Family::new_with_constructor(new);
    registry.register(name, help, family.clone());
    family
}

impl Metrics {
    pub fn new() -> Arc<Self> {
        let mut registry = Registry::with_prefix("kubeveil");
        let r = &mut registry;
        #[rustfmt::skip]
        let metrics = Self {
            requests: add(r, "requests", "Requests, by where their answer came from"),
            forwarded: add(r, "forwarded_reads", "Reads that no store served, by reason"),
            throttled: add(r, "throttled_requests", "Requests that a limit refused, or would have"),
            stale_reads: add(r, "stale_reads", "Reads that were answered through an outage"),
            latency: add_latencies(r, "request_duration_seconds", "Time until a reply begins"),
            proofs: add_latencies(r, "proof_wait_seconds", "Time that reads wait for a proof"),
            filters: add(r, "filter_actions", "What the filters did"),
            reloads: add(r, "config_reloads", "Changes of the configuration file"),
            config_rejected: add(r, "config_rejected", "Whether the configuration file is invalid"),
            store_losses: add(r, "store_losses", "Stores that were given up, by reason"),
            task_failures: add(r, "task_failures", "Background tasks that panicked or ended"),
            reviews: add(r, "reviews", "Access and identity reviews sent to the apiserver"),
            shared_decisions: add(r, "shared_decisions", "Requests that a shared decision allowed"),
            sharing_disagreements: add(r, "sharing_disagreements", "Samples that turned sharing off"),
            feed_breaks: add(r, "feed_breaks", "Upstream watches that ended before their time"),
            slow_watchers: add(r, "slow_watchers", "Watches that were ended for falling behind"),
            memory_cuts: add(r, "memory_cuts", "Replies that were cut to free memory"),
            dropped_clients: add(r, "dropped_clients", "Streams and connections that were cut for stalling"),
            initializers: InitializerMetrics::new(r),
            reads: Reads::default(),
            registry,
        };
        // An alert sees no increase in a series that begins at 1.
        let diverged = [("reason", "diverged")];
        drop(metrics.store_losses.get_or_create(&diverged));
        Arc::new(metrics)
    }

    /// `source` is that of a read, or of a request that was throttled.
    pub fn count_request(
        &self,
        info: Option<&RequestInfo>,
        source: Option<Source>,
        status: StatusCode,
        elapsed: Duration,
    ) {
        let verb = info.map_or("other", |info| info.verb.name());
        let resource = info.map_or("", |info| info.resource.name());
        let resource = self.reads.count(resource, status.is_success(), source);
        if let Some(Source::Forwarded(reason)) = source {
            self.forwarded
                .get_or_create(&[("reason", reason.name())])
                .inc();
        }
        if source == Some(Source::Stale) {
            self.stale_reads.inc();
        }
        let source = match source {
            Some(Source::Throttled) => "throttled",
            Some(it) if it.is_hit() => "cache",
            _ => "upstream",
        };
        let labels = RequestLabels {
            verb,
            resource,
            source,
            code: status.as_u16(),
        };
        self.requests.get_or_create(&labels).inc();
        let labels = [("verb", verb), ("source", source)];
        self.latency
            .get_or_create(&labels)
            .observe(elapsed.as_secs_f64());
    }

    pub fn count_throttled(&self, limit: &str, is_dry_run: bool) {
        let labels = [
            ("limit", limit.to_owned()),
            ("dry_run", is_dry_run.to_string()),
        ];
        self.throttled.get_or_create(&labels).inc();
    }

    pub fn count_proof(&self, proof: &'static str, waited: Duration) {
        self.proofs
            .get_or_create(&[("proof", proof)])
            .observe(waited.as_secs_f64());
    }

    pub fn count_filter(&self, filter: &'static str, action: &'static str) {
        self.filters
            .get_or_create(&[("filter", filter), ("action", action)])
            .inc();
    }

    pub fn count_reload(&self, result: &'static str) {
        self.reloads.get_or_create(&[("result", result)]).inc();
        self.config_rejected.set((result == "rejected").into());
    }

    pub fn count_store_loss(&self, reason: &'static str) {
        self.store_losses.get_or_create(&[("reason", reason)]).inc();
    }

    pub fn count_task_failure(&self, task: &'static str, cause: &'static str) {
        let labels = [("task", task), ("cause", cause)];
        self.task_failures.get_or_create(&labels).inc();
    }

    /// Every series, without the line that ends a scrape.
    pub fn encode(&self) -> String {
        let mut out = String::new();
        // Writing to a String cannot fail.
        let _ = text::encode_registry(&mut out, &self.registry);
        out
    }
}
