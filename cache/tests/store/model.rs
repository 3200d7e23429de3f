//! Holds the store, its selectors and its paging against a plain model, on seeded histories.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use kubeveil_cache::selector::{Selector, parse_fields, parse_labels};
use kubeveil_cache::wire::EventType;
use kubeveil_cache::{Change, Compressor, ContinueToken, Object, Snapshot, Store, Watcher};
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::RngSeed;
use serde_json::Value;

use crate::{Pod, SOURCES, index_for, item, object, zone};

/// Their order as `namespace/` differs from their order as names.
const NAMESPACES: [&str; 3] = ["a", "a-b", "a0"];
const VALUES: [&str; 7] = ["", "1", "2", "30", "x", "y", "z"];

type Model = BTreeMap<String, Pod>;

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
    (steps, queries): (&[Step], &[Query]),
    mut before_step: impl FnMut(usize, &Arc<Store>),
) -> (Arc<Store>, Vec<Model>) {
    let store = Store::new(Snapshot::default().at_version(1));
    let (mut models, compressor) = (vec![Model::new()], Compressor::default());
    for (position, (key, values)) in steps.iter().enumerate() {
        before_step(position, &store);
        // Some keys come to be indexed on the way, and others never are.
        if position >= steps.len() / 2 {
            (0..12).for_each(|_| index_for(&store, &queries[position % 2].selector()));
        }
        if position % 40 == 39 {
            store.drop_index(Duration::ZERO);
        }
        let (version, mut model) = (position as u64 + 2, models[position].clone());
        let change = match (*values, model.remove(key)) {
            (Some(values), _) => {
                model.insert(key.clone(), Pod { version, values });
                Change::Put(compressor.compress(object(key, &model[key])))
            }
            (None, Some(last)) => Change::Delete(object(key, &Pod { version, ..last }).into()),
            (None, None) => Change::Progress(version),
        };
        store.apply([change]).unwrap();
        models.push(model);
    }
    (store, models)
}

fn seen(object: &Object) -> (String, u64) {
    let body: Value = serde_json::from_slice(object.item().bytes()).unwrap();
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
        let (store, models) = play((&steps, &queries), |_, _| {});
        for position in [past.index(models.len()), models.len() - 1] {
            let (version, model) = (position as u64 + 1, &models[position]);
            let snapshot = store.snapshot_at(version).unwrap();
            prop_assert_eq!(snapshot.len(), model.len());
            let mut sizes = BTreeMap::new();
            for (held, (key, pod)) in snapshot.iter().zip(model) {
                prop_assert_eq!(held.item().bytes().to_vec(), item(key, pod));
                prop_assert!(held.labels().iter().eq(object(key, pod).labels().iter()));
                let alive = held.dictionary().into_iter().chain([&**held]);
                sizes.extend(alive.map(|it| (std::ptr::from_ref(it), it.size())));
            }
            let of_shards = snapshot.bytes() - sizes.values().sum::<usize>();
            prop_assert_eq!(of_shards, 512 * snapshot.namespaces().count());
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
        let (store, models) = play((&steps, &queries), |position, store| {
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
