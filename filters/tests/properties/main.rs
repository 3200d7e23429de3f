//! Seeded property tests of the parsers and splicers of `cache` and `filters`.

mod checks;

use std::collections::BTreeMap;

use kubeveil_cache::Ingest;
use kubeveil_cache::wire::proto::{self, Envelope, meta};
use kubeveil_cache::wire::{Document, Encoding, FieldPath, Found, ListMeta, Shape};
use kubeveil_filters::derived::label_value;
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

/// Text with all that a JSON scanner could trip on.
fn text() -> impl Strategy<Value = String> {
    let parts = [
        "a", "node", "\"", "\\", "{", "}", "[", "]", ",", ":", "\n", "é", "12345678",
    ];
    vec(select(parts.to_vec()), 0..5).prop_map(|parts| parts.concat())
}

fn any_json() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        text().prop_map(Value::from),
    ];
    leaf.prop_recursive(3, 16, 3, |inner| {
        let members = btree_map(text(), inner.clone(), 0..3).prop_map(|map| json!(map));
        prop_oneof![vec(inner, 0..3).prop_map(Value::from), members]
    })
}

#[derive(Clone, Debug)]
struct Pod {
    labels: BTreeMap<String, String>,
    node: Option<String>,
    unknown: Value,
}

impl Pod {
    fn json(&self) -> Value {
        let mut pod = json!({
            "before": self.unknown,
            "metadata": {"new": self.unknown, "name": "p", "resourceVersion": "7"},
            "spec": {"new": self.unknown, "nodeName": self.node},
        });
        if !self.labels.is_empty() {
            pod["metadata"]["labels"] = json!(self.labels);
        }
        pod
    }

    fn protobuf(&self) -> Vec<u8> {
        let (mut metadata, mut spec, mut pod) = (Vec::new(), Vec::new(), Vec::new());
        let unknown = self.unknown.to_string().into_bytes();
        proto::put_bytes(&mut metadata, meta::NAME, b"p");
        let labels = self.labels.iter().map(|(k, v)| (k.as_str(), v.as_str()));
        proto::put_map(&mut metadata, meta::LABELS, labels);
        proto::put_bytes(&mut metadata, 900, &unknown);
        proto::put_bytes(&mut spec, 10, self.node.as_deref().unwrap_or("").as_bytes());
        for (number, field) in [(1, &metadata), (2, &spec), (901, &unknown)] {
            proto::put_bytes(&mut pod, number, field);
        }
        pod
    }

    fn as_shown(&self) -> Self {
        let mut shown = self.clone();
        shown.labels.remove("node");
        shown
            .labels
            .extend(self.node.iter().map(|it| ("node".into(), label_value(it))));
        shown
    }
}

fn pod() -> impl Strategy<Value = Pod> {
    let node = proptest::option::of(text().prop_map(|it| it + "n"));
    (btree_map(text(), text(), 0..4), node, any_json()).prop_map(|(labels, node, unknown)| Pod {
        labels,
        node,
        unknown,
    })
}

/// A valid message of some kind, with a few bytes changed and perhaps its end cut off.
fn damaged() -> impl Strategy<Value = Vec<u8>> {
    let edits = vec(
        (
            any::<Index>(),
            select(b"\"\\{}[],: \n\0\x0a\x7f\xff".to_vec()),
        ),
        0..3,
    );
    (
        pod(),
        0..7,
        edits,
        proptest::option::weighted(0.2, any::<Index>()),
    )
        .prop_map(|(pod, form, edits, end)| {
            let encoding = if form % 2 == 0 {
                Encoding::Json
            } else {
                Encoding::Protobuf
            };
            let item = if form % 2 == 0 {
                pod.json().to_string().into_bytes()
            } else {
                pod.protobuf()
            };
            let (shape, mut bytes) = (Shape::metadata_only(encoding), Vec::new());
            match form {
                0 | 1 => bytes = item,
                2 | 3 => bytes = shape.list(&ListMeta::default(), &[item.clone(), item]),
                4 | 5 => (0..2).for_each(|_| {
                    shape.write_event(&mut bytes, kubeveil_cache::wire::EventType::Added, &item)
                }),
                _ => {
                    bytes = Envelope {
                        api_version: "v1",
                        kind: "Pod",
                        raw: &pod.protobuf(),
                    }
                    .to_vec()
                }
            }
            for (at, byte) in edits {
                *at.get_mut(&mut bytes) = byte;
            }
            bytes.truncate(end.map_or(usize::MAX, |end| end.index(bytes.len())));
            bytes
        })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn deriving_changes_the_label_and_nothing_else(pod in pod(), is_pretty: bool) {
        let derive = |encoding, item: &[u8]| {
            let ingest = Ingest::new(encoding, Vec::new(), Some(checks::rules().of("pods").clone()));
            let object = ingest.object(item).unwrap();
            assert_eq!(object.stored_label("node"), pod.labels.get("node").map(String::as_str));
            object.item().bytes().to_vec()
        };
        let text = if is_pretty { format!("{:#}", pod.json()) } else { pod.json().to_string() };
        let shown: Value = serde_json::from_slice(&derive(Encoding::Json, text.as_bytes())).unwrap();
        prop_assert_eq!(shown, pod.as_shown().json());
        prop_assert_eq!(derive(Encoding::Protobuf, &pod.protobuf()), pod.as_shown().protobuf());
    }

    #[test]
    fn paths_find_what_serde_finds(
        object in btree_map(text(), any_json(), 1..4), keys in vec(vec(text(), 0..2), 4), first: Index,
    ) {
        let first = object.keys().nth(first.index(object.len())).unwrap().clone();
        let (object, paths) = (json!(object), keys.iter().map(|rest| [std::slice::from_ref(&first), rest].concat()));
        let paths: Vec<_> = paths.collect();
        let parsed: Vec<_> = paths.iter().map(|it| FieldPath::of(it.iter().map(String::as_str))).collect();
        let text = object.to_string();
        let found = Document::new(Encoding::Json, text.as_bytes()).read_all(&Vec::from_iter(&parsed));
        for (path, found) in paths.iter().zip(found.unwrap()) {
            let value = path.iter().fold(&object, |it, key| if it.is_array() { it } else { &it[key] });
            prop_assert_eq!(found, match value {
                Value::Null => Found::Absent,
                Value::Array(_) | Value::Object(_) => Found::Composite,
                Value::String(text) => Found::Scalar(text.into()),
                literal => Found::Scalar(literal.to_string().into()),
            });
        }
    }

    #[test]
    fn a_store_gives_back_what_it_compressed(pods in vec(pod(), 1..5), last in damaged()) {
        let shared = "a text that every pod has. ".repeat(40);
        let items = pods.iter().zip(0..).map(|(pod, number)| {
            let mut pod = pod.json();
            (pod["metadata"]["name"], pod["status"]) = (json!(format!("p-{number}")), json!(shared));
            pod.to_string().into_bytes()
        });
        checks::store(&Vec::from_iter(items.chain([last])).join(&b'\n'));
    }

    #[test]
    fn damaged_messages_cause_no_panic_and_no_invalid_output(bytes in damaged()) {
        checks::object(&bytes);
        checks::reply(&bytes);
        checks::write(&bytes);
        checks::configuration(&bytes);
    }

    #[test]
    fn any_selector_is_refused_or_survives_being_written_again(
        words in vec(select(vec![
            "a", "node", "in", "notin", "7", "field.kubeveil.io/spec.x", "x.io/", "=", "==", "!=", "!",
            "(", ")", ",", "<", ">", " ", "\\", "[0]", "[\"", ".", "é",
        ]), 0..8),
    ) {
        checks::text(&words.concat());
    }
}

#[test]
fn the_mapping_of_values_is_the_documented_one() {
    let long = "a".repeat(64);
    for (text, value) in [
        ("Running", "Running"),
        ("", ""),
        (
            "c-9mj66:p-8v8fr",
            "c-9mj66_p-8v8fr_h_0ccde3ea78733401898690c410c02099",
        ),
        ("-1", "1_h_1bad6b8cf97131fceab8543e81f77571"),
        (
            &long,
            "aaaaaaaaaaaaaaaaaaaaaaaaaaaa_h_ffe054fe7ae0cb6dc65c3af9b61d5209",
        ),
    ] {
        assert_eq!(label_value(text), value);
    }
}
