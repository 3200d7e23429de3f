//! How small a store's objects are, as a share of what they would take whole.

use kubeveil_cache::wire::Encoding;
use kubeveil_cache::{Compressor, Ingest, Snapshot};
use serde_json::json;

use crate::random_text;

const WORKLOADS: u64 = 10;
const OBJECTS: u64 = 1000;

#[derive(Default)]
struct Stores {
    compressor: Compressor,
    compressed: Snapshot,
    whole: Snapshot,
    version: u64,
}

impl Stores {
    /// Most of the object follows from `shape`, and a twentieth is its own.
    fn put(&mut self, number: u64, shape: u64) {
        self.version += 1;
        let name = format!("w{}-{number}", number % WORKLOADS);
        let labels = json!({"app": random_text(shape, 60), "index": number.to_string()});
        let item = json!({
            "metadata": {"name": name, "labels": labels},
            "spec": random_text(shape, 4000),
            "status": random_text(!self.version, 200),
        });
        let ingest = Ingest::new(Encoding::Json, Vec::new(), None);
        let object = || ingest.object(item.to_string().as_bytes()).unwrap();
        let kept = self.compressor.compress(object());
        assert!(kept.is_same_as(&object()));
        self.compressed.insert(kept);
        self.whole.insert(object().into());
    }

    /// Writes every object once, in no order.
    fn put_all(&mut self, shape: impl Fn(u64) -> u64) {
        let mut numbers = Vec::from_iter(0..OBJECTS);
        fastrand::Rng::with_seed(self.version).shuffle(&mut numbers);
        numbers.into_iter().for_each(|it| self.put(it, shape(it)));
    }

    fn share(&self) -> f64 {
        self.compressed.bytes() as f64 / self.whole.bytes() as f64
    }
}

#[test]
fn a_store_that_starts_empty_stays_small_as_its_objects_change_shape() {
    let mut stores = Stores::default();
    for round in 0..6 {
        stores.put_all(|number| round / 2 * WORKLOADS + number % WORKLOADS);
        assert!(stores.share() < 0.2, "{} in round {round}", stores.share());
    }
}

#[test]
fn objects_with_nothing_in_common_cost_what_they_would_whole() {
    let mut stores = Stores::default();
    for round in 0..2 {
        stores.put_all(|number| round * OBJECTS + number);
        assert_eq!(stores.compressed.bytes(), stores.whole.bytes());
    }
}

#[test]
fn a_lone_object_does_not_keep_its_past_version_alive() {
    let mut stores = Stores::default();
    (0..3).for_each(|_| stores.put(0, 0));
    assert_eq!(stores.compressed.bytes(), stores.whole.bytes());
}
