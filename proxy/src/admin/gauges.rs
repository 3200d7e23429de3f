//! The metrics that are read off the proxy at each scrape, and so cost requests nothing.

use std::sync::atomic::{AtomicU64, Ordering};

use prometheus_client::encoding::text;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

use super::Admin;
use super::report::StoreReport;
use crate::memory;
use crate::telemetry::metrics::is_plain;

type Labels = Vec<(&'static str, String)>;
type Measure = fn(&StoreReport) -> Option<f64>;

const OF_STORES: [(&str, &str, Measure); 5] = [
    ("store_objects", "Objects in a store", |it| {
        Some(it.objects as f64)
    }),
    ("store_bytes", "Estimated memory of a store", |it| {
        Some(it.bytes as f64)
    }),
    ("store_watchers", "Watches that a store serves", |it| {
        Some(it.watchers as f64)
    }),
    (
        "store_lag_seconds",
        "How long a store has been without its feed, or has failed to give a proof",
        |it| Some(it.lag_seconds),
    ),
    (
        "store_proof_age_seconds",
        "How long ago the last proof began that a store has every finished write",
        |it| it.proof_age_seconds,
    ),
];

/// A new registry each time, so that the series of an evicted store go with it.
pub(super) fn scrape(admin: &Admin) -> String {
    let mut registry = Registry::with_prefix("kubeveil");
    // A gauge, since scrapers of Prometheus' older text format refuse the type `info`.
    let build = Family::<Labels, Gauge>::default();
    let version = vec![("version", env!("CARGO_PKG_VERSION").to_owned())];
    build.get_or_create(&version).set(1);
    registry.register("build_info", "The running release", build);
    let tasks = ConstGauge::new(admin.runtime.metrics().num_alive_tasks() as u64);
    registry.register("tasks", "Asynchronous tasks that are alive", tasks);

    let mut gauge = |name, help, value: f64| registry.register(name, help, ConstGauge::new(value));
    let is_ready = super::unready(admin).is_none();
    gauge("ready", "Whether /readyz succeeds", is_ready.into());
    let watches = admin.shutdown.open_watches.load(Ordering::Relaxed);
    gauge(
        "open_watches",
        "Watches and other long-running requests, cached or not",
        watches.into(),
    );
    let max_memory = *admin.rules.get().config().cache.max_memory;
    gauge(
        "cache_limit_bytes",
        "The value of cache.maxMemory",
        max_memory as f64,
    );
    gauge(
        "memory_used_bytes",
        "Objects and buffers, whoever holds them",
        memory::used() as f64,
    );
    gauge(
        "memory_limit_bytes",
        "Above this, memory is taken from whoever holds most",
        memory::limit() as f64,
    );
    if let Some(is_up) = admin.registry.is_etcd_connected() {
        gauge(
            "etcd_connected",
            "Whether the watch of etcd is up",
            is_up.into(),
        );
    }

    let entries = admin.registry.entries();
    // A client can ask for any name, so only a resource that is known to exist gets a series.
    let stores: Vec<_> = (entries.iter().map(|entry| StoreReport::of(entry)))
        .filter(|it| it.bytes > 0 || it.state == "live" || admin.metrics.reads.knows(&it.resource))
        .filter(|it| is_plain(&it.resource) && is_plain(&it.version) && is_plain(&it.namespace))
        .collect();
    let states = Family::<Labels, Gauge>::default();
    for store in &stores {
        let labels = [labels(store), vec![("state", store.state.clone())]].concat();
        states.get_or_create(&labels).set(1);
    }
    registry.register("store_state", "1 for the state that a store is in", states);
    for (name, help, measure) in OF_STORES {
        let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
        for store in &stores {
            measure(store).map(|it| family.get_or_create(&labels(store)).set(it));
        }
        registry.register(name, help, family);
    }
    let mut out = admin.metrics.encode();
    // Writing to a String cannot fail.
    let _ = text::encode(&mut out, &registry);
    out
}

fn labels(store: &StoreReport) -> Labels {
    let mut labels = vec![
        ("resource", store.resource.clone()),
        ("version", store.version.clone()),
        ("representation", store.representation.clone()),
    ];
    // Not `namespace`, which a scraper sets to that of the proxy's pod.
    labels.extend(
        (!store.namespace.is_empty()).then(|| ("store_namespace", store.namespace.clone())),
    );
    labels
}
