//! The cache's hot paths, without a network.

use std::{hint::black_box, sync::Arc, time::Duration};

use criterion::{BenchmarkId, Criterion, Throughput};
use kubeveil_bench::synthetic::{Pods, Versioned};
use kubeveil_cache::{
    Change, Compressor, Store,
    selector::{Selector, parse_fields, parse_labels},
    wire::{Document, Encoding, EventType},
};

const PODS: usize = 10_000;
const ENCODINGS: [Encoding; 2] = [Encoding::Json, Encoding::Protobuf];
const LABELS: &str =
    "app in (bench-00000,bench-00001),tier=backend,release!=canary,!example.com/old";

fn labelled(text: &str) -> Selector {
    Selector {
        labels: parse_labels(text).unwrap(),
        ..Selector::default()
    }
}

/// Returns a function that updates the first pod once.
fn updater<'a>(pods: &'a Pods, store: &'a Store) -> impl FnMut() + 'a {
    let mut item = Versioned::new(pods.item(0, "stable"));
    let compressor = Compressor::default();
    move || {
        let object = pods.ingest.object(item.at(store.position() + 1)).unwrap();
        store
            .apply([Change::Put(compressor.compress(object))])
            .unwrap();
    }
}

fn selectors(criterion: &mut Criterion, pods: &Pods) {
    let mut group = criterion.benchmark_group("selectors");
    group.bench_function("parse labels", |b| {
        b.iter(|| parse_labels(black_box(LABELS)).unwrap())
    });
    let fields = "spec.nodeName=node-0001,status.phase!=Failed";
    group.bench_function("parse fields", |b| {
        b.iter(|| parse_fields(black_box(fields)).unwrap())
    });
    let (selector, object) = (
        labelled(LABELS),
        pods.ingest.object(&pods.item(0, "stable")).unwrap(),
    );
    group.bench_function("match", |b| {
        b.iter(|| assert!(selector.matches(black_box(&object))))
    });
}

fn ingest(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("ingest");
    for encoding in ENCODINGS {
        let pods = Pods::new(PODS, encoding).unwrap();
        let item = pods.item(0, "stable");
        group.throughput(Throughput::Bytes(item.len() as u64));
        group.bench_function(format!("{encoding:?}"), |b| {
            b.iter(|| pods.ingest.object(black_box(&item)).unwrap())
        });
    }
}

fn snapshots(criterion: &mut Criterion, pods: &Pods, store: &Store) {
    let mut group = criterion.benchmark_group("snapshots");
    group.bench_function("take", |b| b.iter(|| store.snapshot()));
    let snapshot = store.snapshot();
    for (name, selector, limit, found) in [
        ("label", Pods::of_app(0), None, 20),
        ("node", Pods::on_node(0), None, 100),
        ("no match", labelled("app=absent"), None, 0),
        ("negation", labelled("tier!=backend"), None, 0),
        ("scan", labelled("tier=backend"), None, PODS),
        ("page", Selector::default(), Some(500), 500),
        ("all", Selector::default(), None, PODS),
    ] {
        group.bench_function(name, |b| {
            b.iter(|| assert_eq!(snapshot.select(&selector, None, limit).objects.len(), found))
        });
    }
    let mut update = updater(pods, store);
    group.bench_function("ingest and publish", |b| b.iter(&mut update));
}

fn splicing(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("splicing");
    for encoding in ENCODINGS {
        let pods = Pods::new(20, encoding).unwrap();
        let objects: Vec<_> = pods.store().unwrap().snapshot().iter().cloned().collect();
        let item = pods.item(0, "stable");
        let document = Document::new(encoding, &item);
        let mut bench = |name, write: &dyn Fn(&mut Vec<u8>)| {
            let mut out = Vec::new();
            group.bench_function(BenchmarkId::new(name, format!("{encoding:?}")), |b| {
                b.iter(|| {
                    out.clear();
                    write(black_box(&mut out));
                });
            });
        };
        bench("labels", &|out| {
            document
                .write_with_labels(out, objects[0].labels().iter())
                .unwrap()
        });
        bench("metadata only", &|out| {
            document.write_metadata_only(out).unwrap()
        });
        bench("event", &|out| {
            pods.shape.write_event(out, EventType::Modified, &item)
        });
        bench("list of 20", &|out| pods.write_list(out, &objects));
    }
}

/// One update, and its way to each watcher that wants it.
fn fan_out(criterion: &mut Criterion, pods: &Pods, store: &Arc<Store>) {
    let mut group = criterion.benchmark_group("fan-out");
    let watch = |selector| store.watch(selector, store.position()).unwrap();
    for (name, wanting, others) in [("1", 1, 0), ("500", 500, 0), ("1 of 5000", 1, 4999)] {
        let watchers: Vec<_> = (0..wanting).map(|_| watch(Pods::on_node(0))).collect();
        let _elsewhere: Vec<_> = (1..=others)
            .map(|node| watch(Pods::on_node(node)))
            .collect();
        let mut update = updater(pods, store);
        group.bench_function(name, |b| {
            b.iter(|| {
                update();
                assert!(watchers.iter().all(|watcher| watcher.try_next().is_some()));
            });
        });
    }
}

fn main() {
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(300))
        .measurement_time(Duration::from_secs(1))
        .sample_size(30)
        .nresamples(10_000)
        .configure_from_args();
    let pods = Pods::new(PODS, Encoding::Protobuf).unwrap();
    let store = pods.store().unwrap();
    selectors(&mut criterion, &pods);
    ingest(&mut criterion);
    snapshots(&mut criterion, &pods, &store);
    splicing(&mut criterion);
    fan_out(&mut criterion, &pods, &store);
    criterion.final_summary();
}
