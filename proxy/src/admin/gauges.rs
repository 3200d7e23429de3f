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

    let services = &admin.services;
    let watches = services.shutdown.open_watches.load(Ordering::Relaxed);
    let max_memory = *services.rules.get().config().cache.max_memory;
    let mut gauge = |name, help, it| registry.register(name, help, ConstGauge::new(it as f64));
    let is_ready = super::unready(admin).is_none();
    gauge("ready", "Whether /readyz succeeds", usize::from(is_ready));
    let help = "Whether an apiserver answers, and reaches etcd";
    gauge(
        "apiserver_up",
        help,
        (!services.upstream.outage.is_on()).into(),
    );
    let help = "Watches and other long-running requests, cached or not";
    gauge("open_watches", help, watches as usize);
    let help = "Whether a user's tokens share access decisions";
    gauge(
        "sharing_active",
        help,
        admin.authorizer.why_unshared().is_none().into(),
    );
    let help = "The value of cache.maxMemory";
    gauge("cache_limit_bytes", help, max_memory);
    let help = "Objects and buffers, whoever holds them";
    gauge("memory_used_bytes", help, memory::used());
    let help = "Above this, memory is taken from whoever holds most";
    gauge("memory_limit_bytes", help, memory::limit());
    if let Some(is_up) = admin.registry.is_etcd_connected() {
        let help = "Whether the watch of etcd is up";
        gauge("etcd_connected", help, is_up.into());
    }

    let entries = admin.registry.entries();
    // A client can ask for any name, so only a resource that is known to exist gets a series.
    let stores: Vec<_> = (entries.iter().map(|entry| StoreReport::of(entry)))
        .filter(|it| {
            it.bytes > 0 || it.state == "live" || admin.services.metrics.reads.knows(&it.resource)
        })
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
    let mut out = admin.services.metrics.encode();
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
