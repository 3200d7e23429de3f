//! What a store remembers of its past, and how it goes on from a later list.

use std::sync::Arc;

use kubeveil_cache::selector::Selector;
use kubeveil_cache::wire::Encoding;
use kubeveil_cache::{Change, Ending, Ingest, Object, Snapshot, Store, Watcher};
use serde_json::json;

use crate::{Pod, object};

fn large(name: &str, version: u64) -> Arc<Object> {
    let metadata = json!({"name": name, "resourceVersion": version.to_string()});
    let item = format!(
        r#"{{"metadata":{metadata},"data":"{}"}}"#,
        "x".repeat(1 << 20)
    );
    let ingest = Ingest::new(Encoding::Json, Vec::new(), None);
    ingest.object(item.as_bytes()).unwrap().into()
}

#[test]
fn history_and_a_stalled_watcher_hold_bounded_memory() {
    let store = Store::new(Snapshot::default().at_version(1));
    let stalled = store.watch(Selector::default(), 1).unwrap();
    let reading = store.watch(Selector::default(), 1).unwrap();
    for version in 2..40 {
        store.apply([Change::Put(large("big", version))]).unwrap();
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
        Arc::new(object("a/p", &Pod { version, values }))
    };
    let store = Store::new(Snapshot::default());
    store.apply([Change::Put(pod(1, None))]).unwrap();
    let narrow = store.snapshot();
    store.hold(&narrow);
    // The second is not the version that the store has.
    store.replace(vec![pod(1, Some("x")), pod(7, Some("y"))]);
    store.hold(&narrow);
    store.apply([Change::Put(pod(2, Some("z")))]).unwrap();
    let then = store.snapshot_at(1).unwrap();
    assert_eq!(then.get("a", "p").unwrap().item(), pod(1, Some("x")).item());
}

#[test]
fn a_change_that_does_not_follow_is_refused() {
    let store = Store::new(Snapshot::default().at_version(5));
    let pod = |version| {
        let values = [None; 4];
        Arc::new(object("a/p", &Pod { version, values }))
    };
    assert!(store.apply([Change::Put(pod(5))]).is_err());
    assert!(store.apply([Change::Delete(pod(6))]).is_err());
    assert_eq!((store.position(), store.snapshot().len()), (5, 0));
}

#[test]
fn a_relist_fails_if_more_differs_than_the_history_could_hold() {
    let list = |changed: u64| {
        let mut snapshot = Snapshot::default();
        for number in 0..12 {
            snapshot.insert(large(&number.to_string(), 1 + u64::from(number < changed)));
        }
        snapshot.at_version(10 + changed)
    };
    assert!(Store::new(list(0)).relist(list(3)).is_ok());
    assert!(Store::new(list(0)).relist(list(12)).is_err());
}
