//! The metrics of initializers.

use std::time::Duration;

use kubeveil_filters::Rules;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

type Labels<const N: usize> = [(&'static str, String); N];

pub struct InitializerMetrics {
    pending: Family<Labels<1>, Gauge>,
    waits: Family<Labels<1>, Histogram, fn() -> Histogram>,
    timeouts: Family<Labels<2>, Counter>,
}

impl InitializerMetrics {
    pub fn new(registry: &mut Registry) -> Self {
        let metrics = Self {
            pending: Family::default(),
            waits: Family::new_with_constructor(|| {
                Histogram::new(exponential_buckets(0.01, 3.0, 9))
            }),
            timeouts: Family::default(),
        };
        let help = "Objects that wait for an initializer";
        registry.register("pending_objects", help, metrics.pending.clone());
        let help = "Time that creates were blocked, by how the wait ended";
        registry.register("initializer_wait_seconds", help, metrics.waits.clone());
        let help = "Initializers that took too long, by what became of the object";
        registry.register("initializer_timeouts", help, metrics.timeouts.clone());
        metrics
    }

    /// `None` for a resource that is no longer watched.
    pub fn set_pending(&self, resource: &str, count: Option<usize>) {
        let labels = [("resource", resource.to_owned())];
        if let Some(count) = count {
            (self.pending.get_or_create(&labels)).set(count.try_into().unwrap_or(i64::MAX));
        } else {
            self.pending.remove(&labels);
        }
    }

    pub fn count_wait(&self, outcome: &'static str, waited: Duration) {
        (self.waits.get_or_create(&[("outcome", outcome.to_owned())]))
            .observe(waited.as_secs_f64());
    }

    pub fn count_timeout(&self, rules: &Rules, name: &str, is_fatal: bool) {
        // Any other name was chosen by a client.
        let name = if rules.has_initializer(name) {
            name
        } else {
            "other"
        };
        let action = if is_fatal { "Fail" } else { "Ignore" };
        let labels = [
            ("initializer", name.to_owned()),
            ("action", action.to_owned()),
        ];
        self.timeouts.get_or_create(&labels).inc();
    }
}
