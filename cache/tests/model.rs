//! Holds the store, its selectors and its paging against a plain model, on seeded histories.

use std::collections::BTreeMap;
use std::sync::Arc;

use kubeveil_cache::selector::{SelectableField, Selector, parse_fields, parse_labels};
use kubeveil_cache::wire::{Document, Encoding, EventType, FieldPath};
use kubeveil_cache::{
    Change, Computed, ComputedValue, ContinueToken, Ending, Ingest, Object, Snapshot, Store,
    Watcher,
};
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

/// Their order as `namespace/` differs from their order as names.
const NAMESPACES: [&str; 3] = ["a", "a-b", "a0"];
const VALUES: [&str; 7] = ["", "1", "2", "30", "x", "y", "z"];
/// The last stands for a field, and the one before it for a computed label.
const SOURCES: [&str; 4] = ["app", "tier", "zone", "spec.nodeName"];

#[derive(Clone, Debug, PartialEq)]
struct Pod {
    version: u64,
    values: [Option<&'static str>; 4],
}

type Model = BTreeMap<String, Pod>;

fn object(key: &str, pod: &Pod) -> Object {
    let (namespace, name) = key.split_once('/').unwrap();
    let labels = SOURCES.iter().zip(pod.values).take(2);
    let labels: BTreeMap<_, _> = labels.filter_map(|(k, v)| Some((k, v?))).collect();
    let version = pod.version.to_string();
    let item = json!({
        "metadata": {"name": name, "namespace": namespace, "resourceVersion": version, "labels": labels},
        "spec": {"zone": pod.values[2], "nodeName": pod.values[3]},
    });
    let ingest = Ingest::new(Encoding::Json, SelectableField::built_in("pods"), None);
    ingest.object(item.to_string().as_bytes()).unwrap()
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

#[derive(Clone, Debug)]
struct Query {
    namespaces: Option<Vec<&'static str>>,
    name: Option<u8>,
    /// A source, an operator, and two values.
    terms: Vec<(usize, u8, &'static str, &'static str)>,
}

impl Query {
    fn holds(&self, key: &str, pod: &Pod) -> bool {
        let (namespace, name) = key.split_once('/').unwrap();
        self.namespaces
            .as_ref()
            .is_none_or(|only| only.contains(&namespace))
            && self.name.is_none_or(|only| name == format!("p{only}"))
            && self.terms.iter().all(|&(source, operator, a, b)| {
                let value = pod.values[source];
                let number = value.and_then(|it| it.parse::<i64>().ok());
                match operator {
                    _ if source == 3 => (value.unwrap_or("") == a) == (operator % 2 == 0),
                    0 => value == Some(a),
                    1 => value != Some(a),
                    2 => value == Some(a) || value == Some(b),
                    3 => value != Some(a) && value != Some(b),
                    4 => value.is_some(),
                    5 => value.is_none(),
                    6 => number.is_some_and(|it| it > 1),
                    _ => number.is_some_and(|it| it < 30),
                }
            })
    }

    fn selector(&self) -> Selector {
        let mut selector = Selector {
            namespaces: (self.namespaces.as_ref())
                .map(|all| all.iter().map(|it| it.to_string()).collect()),
            ..Selector::default()
        };
        let mut fields = Vec::from_iter(self.name.map(|name| format!("metadata.name=p{name}")));
        let mut labels = Vec::new();
        for &(source, operator, a, b) in &self.terms {
            let key = SOURCES[source];
            if source == 3 {
                fields.push(format!(
                    "{key}{}{a}",
                    ["==", "!="][usize::from(operator % 2)]
                ));
                continue;
            }
            labels.push(match operator {
                0 => format!("{key} = {a}"),
                1 => format!("{key}!={a}"),
                2 => format!("{key} in ({a}, {b})"),
                3 => format!("{key} notin({a},{b})"),
                4 => key.to_owned(),
                5 => format!("! {key}"),
                6 => format!("{key}>1"),
                _ => format!("{key}<30"),
            });
        }
        selector.fields = parse_fields(&fields.join(",")).unwrap();
        for term in parse_labels(&labels.join(",")).unwrap() {
            assert_eq!(
                parse_labels(&term.to_string()).unwrap(),
                std::slice::from_ref(&term)
            );
            match term.key.as_str() {
                "zone" => selector.computed.push((zone(), term)),
                _ => selector.labels.push(term),
            }
        }
        selector
    }
}

fn queries() -> impl Strategy<Value = Vec<Query>> {
    let term = (
        0..4_usize,
        0..8_u8,
        select(&VALUES[..]),
        select(&VALUES[..]),
    );
    let scope = option::weighted(0.4, subsequence(&NAMESPACES[..], 0..=3));
    let query = (scope, option::weighted(0.1, 0..15_u8), vec(term, 0..3));
    vec(
        query.prop_map(|(namespaces, name, terms)| Query {
            namespaces,
            name,
            terms,
        }),
        6,
    )
}

/// An object's key, and its new values or `None` to delete it.
type Step = (String, Option<[Option<&'static str>; 4]>);

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let key = (select(&NAMESPACES[..]), 0..15).prop_map(|(ns, name)| format!("{ns}/p{name}"));
    let values = prop::array::uniform4(option::weighted(0.85, select(&VALUES[..])));
    vec((key, option::weighted(0.8, values)), 1..90)
}

/// Plays `steps` into a store, and returns the model at each version from 1 on.
fn play(
    steps: &[Step],
    mut before_step: impl FnMut(usize, &Arc<Store>),
) -> (Arc<Store>, Vec<Model>) {
    let store = Store::new(Snapshot::default().at_version(1));
    let mut models = vec![Model::new()];
    for (position, (key, values)) in steps.iter().enumerate() {
        before_step(position, &store);
        if position == steps.len() / 2 {
            store.index_while(&zone(), || true);
        }
        let (version, mut model) = (position as u64 + 2, models[position].clone());
        let change = match (*values, model.remove(key)) {
            (Some(values), _) => {
                model.insert(key.clone(), Pod { version, values });
                Change::Put(object(key, &model[key]))
            }
            (None, Some(last)) => Change::Delete(object(key, &Pod { version, ..last })),
            (None, None) => Change::Progress(version),
        };
        store.apply([change]).unwrap();
        models.push(model);
    }
    (store, models)
}

fn seen(object: &Object) -> (String, u64) {
    let body: Value = serde_json::from_slice(object.document().bytes).unwrap();
    assert_eq!(
        body["metadata"]["resourceVersion"],
        object.version().to_string()
    );
    (object.key().to_string(), object.version())
}

fn drain(watcher: &Watcher) -> Vec<(EventType, (String, u64))> {
    let notices = std::iter::from_fn(|| watcher.try_next());
    notices
        .map(|it| (it.kind, seen(it.object().unwrap())))
        .collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 96,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn pages_of_any_past_version_add_up_to_the_model(
        steps in steps(), queries in queries(), limit in 1..6_usize, past: prop::sample::Index,
    ) {
        let (store, models) = play(&steps, |_, _| {});
        for position in [past.index(models.len()), models.len() - 1] {
            let (version, model) = (position as u64 + 1, &models[position]);
            let snapshot = store.snapshot_at(version).unwrap();
            prop_assert_eq!(snapshot.len(), model.len());
            for query in &queries {
                let matching = model.iter().filter(|(key, pod)| query.holds(key, pod));
                let expected: Vec<_> = matching.map(|(key, pod)| (key.clone(), pod.version)).collect();
                let (mut listed, mut after) = (Vec::new(), None::<String>);
                loop {
                    let page = snapshot.select(&query.selector(), after.as_deref(), Some(limit));
                    listed.extend(page.objects.iter().map(|it| seen(it)));
                    prop_assert_eq!(page.more, listed.len() < expected.len());
                    let Some((last, _)) = listed.last().filter(|_| page.more) else { break };
                    let later = model.keys().filter(|key| *key > last).count();
                    prop_assert_eq!(snapshot.count_after("", last), later);
                    let token = ContinueToken { version, after: last.clone() }.encode("");
                    after = Some(ContinueToken::decode(&token, "").unwrap().after);
                }
                prop_assert_eq!(listed, expected);
            }
        }
    }

    #[test]
    fn a_watch_from_the_past_or_the_future_gets_the_models_transitions(
        steps in steps(), queries in queries(), opened: prop::sample::Index, from: prop::sample::Index,
    ) {
        let (opened, from) = (opened.index(steps.len()), from.index(steps.len()));
        let mut watchers = Vec::new();
        let (store, models) = play(&steps, |position, store| {
            for query in queries.iter().filter(|_| position == opened) {
                watchers.push(store.watch(query.selector(), from as u64 + 1).unwrap());
            }
        });
        for (query, watcher) in queries.iter().zip(&watchers) {
            let expected = (from..steps.len()).filter_map(|position| {
                let key = &steps[position].0;
                let holds = |at: usize| models[at].get(key).is_some_and(|pod| query.holds(key, pod));
                let kind = match (holds(position), holds(position + 1)) {
                    (false, true) => EventType::Added,
                    (true, true) => EventType::Modified,
                    (true, false) => EventType::Deleted,
                    (false, false) => return None,
                };
                Some((kind, (key.clone(), position as u64 + 2)))
            });
            prop_assert_eq!(drain(watcher), expected.collect::<Vec<_>>());
            prop_assert_eq!(watcher.caught_up(), Some(store.position()));
        }
        drop(watchers);
        prop_assert_eq!(store.stats().watchers, 0);
    }
}

fn large(version: u64) -> Change {
    let metadata = json!({"name": "big", "resourceVersion": version.to_string()});
    let item = format!(
        r#"{{"metadata":{metadata},"data":"{}"}}"#,
        "x".repeat(1 << 20)
    );
    let ingest = Ingest::new(Encoding::Json, Vec::new(), None);
    Change::Put(ingest.object(item.as_bytes()).unwrap())
}

#[test]
fn history_and_a_stalled_watcher_hold_bounded_memory() {
    let store = Store::new(Snapshot::default().at_version(1));
    let stalled = store.watch(Selector::default(), 1).unwrap();
    let reading = store.watch(Selector::default(), 1).unwrap();
    for version in 2..40 {
        store.apply([large(version)]).unwrap();
        assert_eq!(reading.try_next().unwrap().event.version, version);
    }
    let context = std::task::Context::from_waker(std::task::Waker::noop());
    assert_eq!(
        stalled.poll_next(&context).map(Result::err),
        Some(Ending::Overflowed).into()
    );
    assert_eq!(
        stalled.caught_up(),
        None,
        "a bookmark would skip the dropped events"
    );
    assert!(store.stats().bytes < 10 << 20);
    let oldest = store.watch(Selector::default(), 2).unwrap_err().oldest;
    assert!(store.snapshot_at(oldest - 1).is_none());
    assert!(store.watch(Selector::default(), oldest).is_ok());
}

#[test]
fn after_a_relist_only_watchers_of_what_differs_or_from_in_between_are_ended() {
    let list = |version: u64, objects: &[(&str, u64)]| {
        let mut snapshot = Snapshot::default();
        for &(key, version) in objects {
            let values = [None; 4];
            snapshot.insert(Arc::new(object(key, &Pod { version, values })));
        }
        snapshot.at_version(version)
    };
    let of = |namespace: &str| Selector {
        namespaces: Some(vec![namespace.to_owned()]),
        ..Selector::default()
    };
    let before = list(10, &[("same/a", 1), ("changed/a", 2), ("gone/a", 3)]);
    let store = Store::new(before.clone());
    let starts = [
        ("same", 10),
        ("changed", 10),
        ("gone", 10),
        ("new", 10),
        ("same", 15),
    ];
    let watchers = starts.map(|(namespace, version)| store.watch(of(namespace), version).unwrap());
    let after = list(20, &[("same/a", 1), ("changed/a", 12), ("new/a", 13)]);
    store.relist(after.clone()).unwrap();

    let expected = [false, true, true, true, true];
    assert_eq!(watchers.each_ref().map(Watcher::has_ended), expected);
    assert_eq!(
        starts.map(|(namespace, version)| store.watch(of(namespace), version).is_err()),
        expected
    );
    assert_eq!(store.snapshot_at(10).unwrap().digest(), before.digest());
    assert_ne!(before.digest(), after.digest());
    assert!(store.snapshot_at(15).is_none() && store.relist(before).is_err());
}

#[test]
fn no_state_from_before_a_replacement_is_held_for_later_pages() {
    let pod = |version, zone| {
        let values = [None, None, zone, None];
        object("a/p", &Pod { version, values })
    };
    let store = Store::new(Snapshot::default());
    store.apply([Change::Put(pod(1, None))]).unwrap();
    let narrow = store.snapshot();
    store.hold(&narrow);
    // The second is not the version that the store has.
    store.replace([pod(1, Some("x")), pod(7, Some("y"))]);
    store.hold(&narrow);
    store.apply([Change::Put(pod(2, Some("z")))]).unwrap();
    let then = store.snapshot_at(1).unwrap();
    let bytes = then.get("a", "p").unwrap().document().bytes;
    assert_eq!(bytes, pod(1, Some("x")).document().bytes);
}

#[test]
fn a_change_that_does_not_follow_is_refused() {
    let store = Store::new(Snapshot::default().at_version(5));
    let pod = |version| {
        object(
            "a/p",
            &Pod {
                version,
                values: [None; 4],
            },
        )
    };
    assert!(store.apply([Change::Put(pod(5))]).is_err());
    assert!(store.apply([Change::Delete(pod(6))]).is_err());
    assert_eq!((store.position(), store.snapshot().len()), (5, 0));
}

#[test]
fn indexes_on_demand_are_bounded_and_the_least_used_goes() {
    let store = Store::new(Snapshot::default().at_version(1));
    for number in 0..20 {
        store.index_while(&(Arc::new(Zone(format!("k{number}").into())) as _), || true);
        assert!(store.uses_index("k0"));
    }
    let snapshot = store.snapshot();
    let kept = (0..20).filter(|number| snapshot.names_composite(&format!("k{number}")).is_some());
    assert_eq!(kept.collect::<Vec<_>>(), [0, 13, 14, 15, 16, 17, 18, 19]);
}
