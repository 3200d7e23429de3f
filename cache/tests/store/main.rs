//! Tests of the store through its public items, and the pods that they share.

mod compression;
mod history;
mod indexes;
mod model;

use std::collections::BTreeMap;
use std::sync::Arc;

use kubeveil_cache::selector::{SelectableField, Selector, Term};
use kubeveil_cache::wire::{Document, Encoding, FieldPath};
use kubeveil_cache::{Computed, ComputedValue, Ingest, Object, Store};
use serde_json::json;

/// The last stands for a field, and the one before it for a computed label.
const SOURCES: [&str; 4] = ["app", "tier", "zone", "spec.nodeName"];

#[derive(Clone, Debug, PartialEq)]
struct Pod {
    version: u64,
    values: [Option<&'static str>; 4],
}

/// Every ninth version has another shape, and every seventh is like no other.
fn item(key: &str, pod: &Pod) -> Vec<u8> {
    let (namespace, name) = key.split_once('/').unwrap();
    let labels = SOURCES.iter().zip(pod.values).take(2);
    let labels: BTreeMap<_, _> = labels.filter_map(|(k, v)| Some((k, v?))).collect();
    let version = pod.version.to_string();
    let seed = match pod.version % 7 {
        0 => 1000 + pod.version,
        _ => pod.version / 9,
    };
    let text = random_text(seed, 600);
    let item = json!({
        "metadata": {"name": name, "namespace": namespace, "resourceVersion": version, "labels": labels},
        "spec": {"zone": pod.values[2], "nodeName": pod.values[3], "text": text},
    });
    item.to_string().into_bytes()
}

fn object(key: &str, pod: &Pod) -> Object {
    let ingest = Ingest::new(Encoding::Json, SelectableField::built_in("pods"), None);
    ingest.object(&item(key, pod)).unwrap()
}

fn on(label: Arc<dyn Computed>) -> Selector {
    Selector {
        computed: vec![(label.clone(), Term::equals(label.key(), "x"))],
        ..Selector::default()
    }
}

/// As a reader of the present state does.
fn index_for(store: &Store, selector: &Selector) {
    let state = store.snapshot();
    let wanted = store.count_scan(&state.scan(selector, None, usize::MAX, |_| true));
    for key in state.unindexed_computed(selector).into_iter().chain(wanted) {
        store.index_while(key, || true);
    }
}

#[derive(Debug)]
struct Zone(Arc<str>);

impl Computed for Zone {
    fn key(&self) -> &Arc<str> {
        &self.0
    }

    fn compute(&self, object: Document<'_>) -> ComputedValue {
        let found = object.read(&FieldPath::of(["spec", &self.0])).unwrap();
        found
            .scalar()
            .map_or(ComputedValue::Absent, |it| ComputedValue::Label(it.into()))
    }
}

fn zone() -> Arc<dyn Computed> {
    Arc::new(Zone("zone".into()))
}

fn random_text(seed: u64, length: usize) -> String {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..length).map(|_| random.alphanumeric()).collect()
}
