//! Which indexes a store has.

use std::sync::Arc;
use std::time::Duration;

use kubeveil_cache::selector::{Selector, parse_labels};
use kubeveil_cache::{Change, Snapshot, Store};

use crate::{Pod, Zone, index_for, object, on, zone};

fn put(store: &Store, key: &str, app: &'static str) {
    let (version, values) = (store.position() + 1, [Some(app), None, Some(app), None]);
    let pod = object(key, &Pod { version, values });
    store.apply([Change::Put(pod.into())]).unwrap();
}

/// Ten namespaces of ten pods.
fn filled() -> Arc<Store> {
    let store = Store::new(Snapshot::default());
    (0..100).for_each(|it| put(&store, &format!("n{}/p{it}", it % 10), "x"));
    store
}

#[test]
fn a_label_is_indexed_once_its_scans_have_cost_as_much() {
    let queries_until_indexed = |namespaces| {
        let (store, labels) = (filled(), parse_labels("!tier,app=y").unwrap());
        let selector = Selector {
            namespaces,
            labels,
            ..Selector::default()
        };
        let bare = store.stats().bytes;
        let is_indexed = |_: &usize| {
            index_for(&store, &selector);
            store.stats().bytes > bare
        };
        let count = (1..1000).find(is_indexed);
        assert!(!store.drop_index(Duration::MAX) && store.drop_index(Duration::ZERO));
        index_for(&store, &selector);
        assert_eq!(store.stats().bytes, bare, "the count starts again");
        count
    };
    assert_eq!(queries_until_indexed(None), Some(8));
    assert_eq!(queries_until_indexed(Some(vec!["n1".into()])), Some(80));
}

#[test]
fn terms_that_turn_nothing_down_get_no_index() {
    let (store, labels) = (filled(), parse_labels("!a,!a,app=x").unwrap());
    let selector = Selector {
        labels,
        ..Selector::default()
    };
    (0..20).for_each(|_| index_for(&store, &selector));
    assert!(!store.drop_index(Duration::ZERO));
}

#[test]
fn indexes_are_bounded_and_the_least_used_goes() {
    let store = filled();
    let key = |number| on(Arc::new(Zone(format!("k{number}").into())));
    for number in 0..30 {
        index_for(&store, &key(number));
        index_for(&store, &key(0));
    }
    let snapshot = store.snapshot();
    let kept = (0..30).filter(|number| snapshot.names_composite(&format!("k{number}")).is_some());
    assert!(kept.eq([0].into_iter().chain(23..30)));
}

#[test]
fn a_reader_of_an_earlier_state_gets_it_with_a_new_index() {
    let store = filled();
    let state = store.snapshot();
    put(&store, "n0/p0", "y");
    index_for(&store, &on(zone()));
    put(&store, "n0/new", "x");
    let key = state.unindexed_computed(&on(zone())).remove(0);
    let indexed = store.with_index(&state, &key).unwrap();
    assert!(Arc::ptr_eq(
        &indexed,
        &store.with_index(&state, &key).unwrap()
    ));
    assert_eq!(indexed.names_composite("zone"), Some(false));
    assert_eq!(indexed.watermark(), state.watermark());
    assert_eq!(indexed.select(&on(zone()), None, None).objects.len(), 100);
}

#[test]
fn changes_during_a_build_are_in_the_index() {
    let store = filled();
    let key = store.snapshot().unindexed_computed(&on(zone())).remove(0);
    let moved = std::cell::Cell::new(0);
    store.index_while(key.clone(), || {
        let number = moved.replace(moved.get() + 1);
        put(
            &store,
            &format!("n{}/p{number}", number % 10),
            ["x", "y"][usize::from(number > 4)],
        );
        true
    });
    assert!(store.has_index(&key));
    assert_eq!(
        store
            .snapshot()
            .select(&on(zone()), None, None)
            .objects
            .len(),
        5
    );
}
