//! Pods in both encodings, made without an apiserver, for measuring the cache alone.

use std::sync::Arc;

use anyhow::Result;
use kubeveil_cache::{
    Compressor, Derive, Edit, Ingest, Object, Pairs, Snapshot, Store,
    selector::{SelectableField, Selector, Term},
    wire::{Document, Encoding, FieldPath, Found, List, ListMeta, Shape, proto},
};
use serde_json::{Value, json};

use crate::dataset::{self, DERIVED_LABEL, NODE_SIZE};

/// Every version has as many digits as this one, so it can be changed in place.
const FIRST_VERSION: u64 = 1_000_000_000;

/// The harness's derived label, from `spec.subdomain`.
#[derive(Debug)]
struct Subdomain(FieldPath);

impl Derive for Subdomain {
    fn paths(&self) -> Vec<&FieldPath> {
        vec![&self.0]
    }

    fn derive<'a>(&'a self, found: &[Found<'_>], _: &Pairs, _: Document<'_>) -> Edit<'a> {
        let labels = vec![(DERIVED_LABEL, found[0].scalar().map(str::to_owned))];
        Edit {
            labels,
            ..Edit::default()
        }
    }
}

/// Encoded bytes that hold a resourceVersion.
pub struct Versioned {
    bytes: Vec<u8>,
    version_at: usize,
}

impl Versioned {
    /// Takes bytes made from [`Pods::item`].
    pub fn new(bytes: Vec<u8>) -> Self {
        let version_at = memchr::memmem::find(&bytes, FIRST_VERSION.to_string().as_bytes());
        Self {
            version_at: version_at.expect("an item holds the first version"),
            bytes,
        }
    }

    /// The same bytes at a version that a store of [`Pods`] has reached or will reach.
    pub fn at(&mut self, version: u64) -> &[u8] {
        let digits = version.to_string();
        self.bytes[self.version_at..][..digits.len()].copy_from_slice(digits.as_bytes());
        &self.bytes
    }
}

/// The pods of the harness, about 5 kB each as JSON.
pub struct Pods {
    count: usize,
    /// Reads them, and derives one label.
    pub ingest: Ingest,
    /// Writes them as lists and events.
    pub shape: Shape,
}

impl Pods {
    /// `count` pods, a hundred to a node.
    pub fn new(count: usize, encoding: Encoding) -> Result<Self> {
        let empty = match encoding {
            Encoding::Json => br#"{"kind":"PodList","apiVersion":"v1","items":[]}"#.to_vec(),
            Encoding::Protobuf => proto::Envelope {
                api_version: "v1",
                kind: "PodList",
                raw: &[],
            }
            .to_vec(),
        };
        let derive = Subdomain(FieldPath::parse("spec.subdomain")?.in_resource("pods"));
        Ok(Self {
            count,
            ingest: Ingest::new(
                encoding,
                SelectableField::built_in("pods"),
                Some(Arc::new(derive)),
            ),
            shape: Shape::of(&List::parse(encoding, &empty)?, "Pod"),
        })
    }

    /// How many nodes they are on. Pod `n` is on node `n % nodes`.
    fn nodes(&self) -> usize {
        self.count.div_ceil(NODE_SIZE)
    }

    /// Selects the pods of one node.
    pub fn on_node(number: usize) -> Selector {
        Selector {
            fields: vec![Term::equals("spec.nodeName", &dataset::node(number))],
            ..Selector::default()
        }
    }

    /// Selects the 20 pods that share an app with pod `index`.
    pub fn of_app(index: usize) -> Selector {
        Selector {
            labels: vec![Term::equals("app", &dataset::app(index))],
            ..Selector::default()
        }
    }

    /// One pod as an item of a list, with this value of the label `release`.
    pub fn item(&self, index: usize, release: &str) -> Vec<u8> {
        let mut pod = dataset::pod(index, Some(dataset::node(index % self.nodes())));
        let managed =
            json!([{"manager": "bench", "operation": "Update", "fieldsV1": managed_fields(&pod)}]);
        let metadata = &mut pod["metadata"];
        metadata["namespace"] = dataset::namespace(index).into();
        metadata["resourceVersion"] = FIRST_VERSION.to_string().into();
        metadata["labels"]["release"] = release.into();
        metadata["managedFields"] = managed;
        pod["status"] = json!({"phase": "Running"});
        match self.shape.encoding() {
            Encoding::Json => pod.to_string().into_bytes(),
            Encoding::Protobuf => as_protobuf(&pod),
        }
    }

    /// A store that holds them all, with the indexes of their apps and nodes.
    pub fn store(&self) -> Result<Arc<Store>> {
        let (mut snapshot, compressor) = (Snapshot::default(), Compressor::default());
        for index in 0..self.count {
            snapshot.insert(compressor.compress(self.ingest.object(&self.item(index, "stable"))?));
        }
        let store = Store::new(snapshot.at_version(FIRST_VERSION));
        for selector in [Self::of_app(0), Self::on_node(0)] {
            let scan = store.snapshot().scan(&selector, None, usize::MAX, |_| true);
            let key = (0..self.count).find_map(|_| store.count_scan(&scan));
            (key.into_iter()).for_each(|key| store.index_while(key, || true));
        }
        Ok(store)
    }

    /// Writes objects as the body of a list.
    pub fn write_list(&self, out: &mut Vec<u8>, objects: &[Arc<Object>]) {
        let size = (objects.iter().enumerate())
            .map(|(n, object)| self.shape.list_item_size(object.item_size(), n == 0))
            .sum();
        let (head, tail) = self.shape.list_ends(&ListMeta::default(), size);
        out.extend(head);
        let mut buffer = Vec::new();
        for (n, object) in objects.iter().enumerate() {
            (self.shape).write_list_item(out, object.document(&mut buffer).bytes, n == 0);
        }
        out.extend(tail);
    }
}

/// Managed fields are half of a real pod's bytes, and the densest in tokens.
fn managed_fields(value: &Value) -> Value {
    match value {
        Value::Object(members) => members
            .iter()
            .map(|(key, inner)| (format!("f:{key}"), managed_fields(inner)))
            .collect(),
        Value::Array(items) => {
            let key = |item: &Value| format!("k:{}", json!({"name": item["name"]}));
            items
                .iter()
                .map(|item| (key(item), managed_fields(item)))
                .collect()
        }
        _ => json!({}),
    }
}

/// Real field numbers. What the cache only skips over is filled with its JSON.
fn as_protobuf(pod: &Value) -> Vec<u8> {
    let put = |out: &mut Vec<u8>, part: &str, fields: &[(u32, &str)]| {
        for &(number, key) in fields {
            let value = &pod[part][key];
            let text = value
                .as_str()
                .map_or_else(|| value.to_string(), str::to_owned);
            proto::put_bytes(out, number, text.as_bytes());
        }
    };
    let [mut metadata, mut spec, mut status, mut out] = [const { Vec::new() }; 4];
    put(
        &mut metadata,
        "metadata",
        &[(1, "name"), (3, "namespace"), (6, "resourceVersion")],
    );
    let labels = pod["metadata"]["labels"].as_object().into_iter().flatten();
    proto::put_map(
        &mut metadata,
        11,
        labels.map(|(key, value)| (key.as_str(), value.as_str().unwrap_or_default())),
    );
    put(&mut metadata, "metadata", &[(17, "managedFields")]);
    put(
        &mut spec,
        "spec",
        &[
            (1, "volumes"),
            (2, "containers"),
            (10, "nodeName"),
            (17, "subdomain"),
        ],
    );
    put(&mut status, "status", &[(1, "phase")]);
    for (number, part) in [(1, metadata), (2, spec), (3, status)] {
        proto::put_bytes(&mut out, number, &part);
    }
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_reads_synthetic_pods_in_both_encodings() {
        for encoding in [Encoding::Json, Encoding::Protobuf] {
            let snapshot = Pods::new(200, encoding)
                .unwrap()
                .store()
                .unwrap()
                .snapshot();
            let derived = Selector {
                labels: vec![Term::equals(DERIVED_LABEL, &dataset::app(0))],
                ..Selector::default()
            };
            let counts = [Pods::on_node(1), Pods::of_app(0), derived]
                .map(|selector| snapshot.select(&selector, None, None).objects.len());
            assert_eq!(counts, [100, 20, 20]);
        }
    }
}
