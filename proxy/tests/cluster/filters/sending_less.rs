//! `drop=metadata.managedFields` and `shardSelector`, which this apiserver ignores.

use super::{encodings, on_both_paths, proxy_for};
use crate::support::*;

const DROP: &str = ";drop=metadata.managedFields";
const HALF: u128 = 1 << 63;

on_both_paths!(
    managed_fields_are_dropped_and_nothing_else,
    shards_divide_the_objects_by_uid,
    unknown_targets_of_drop_are_ignored_and_the_reply_to_a_write_drops_too,
);

fn has_managed_fields(bytes: &[u8]) -> bool {
    memchr::memmem::find(bytes, b"FieldsV1").is_some()
}

async fn managed_fields_are_dropped_and_nothing_else(source: Source) {
    let (cluster, proxy) = (cluster().await, proxy_for(source, "pods", json!({})).await);
    let ns = cluster.namespace().await;
    let mut created = cluster
        .create(ns.pods(), pod("a").labelled("app", "web"))
        .await;
    created["metadata"]
        .as_object_mut()
        .unwrap()
        .shift_remove("managedFields")
        .unwrap();
    for (encoding, source) in encodings(source) {
        let accept = format!("{encoding}{DROP},{JSON}{DROP}");
        let list = Request::get(ns.pods()).at("0");
        assert!(has_managed_fields(
            &proxy
                .lists(list.clone().accept(encoding), source, &["a"])
                .await
                .body
        ));
        let listed = proxy
            .lists(list.clone().accept(&accept), source, &["a"])
            .await;
        assert!(!has_managed_fields(&listed.body) && items(&listed)[0].label("app") == Some("web"));
        let got = proxy
            .send(Request::get(ns.path("pods/a")).at("0").accept(&accept))
            .await;
        source.check(got.header("cache-status")).unwrap();
        assert!(got.status == 200 && !has_managed_fields(&got.body));
        assert!(encoding != JSON || decode(&got) == created);
        let mut events = proxy.watch_from(list.accept(&accept), source).await;
        let added = in_time("an event", events.watch.next_frame())
            .await
            .unwrap()
            .unwrap();
        assert!(!has_managed_fields(&added) && memchr::memmem::find(&added, b"web").is_some());
    }
}

async fn unknown_targets_of_drop_are_ignored_and_the_reply_to_a_write_drops_too(source: Source) {
    let (cluster, proxy) = (cluster().await, proxy_for(source, "pods", json!({})).await);
    let (ns, accept) = (cluster.namespace().await, format!("{JSON}{DROP}+spec"));
    let created = proxy
        .send(Request::post(ns.pods(), &pod("a")).accept(&accept))
        .await;
    let list = Request::get(ns.pods())
        .at("0")
        .labels("field.kubeveil.io/status.phase=Pending");
    let listed = proxy.lists(list.accept(&accept), source, &["a"]).await;
    for reply in [created, listed] {
        assert!(
            !has_managed_fields(&reply.body) && reply.text().contains("containers"),
            "{reply:?}"
        );
    }
}

#[tokio::test]
async fn a_deletecollection_removes_only_its_shard() {
    let (cluster, proxy) = shared().await;
    let (ns, mut shards) = (cluster.namespace().await, [Vec::new(), Vec::new()]);
    while shards.iter().any(|it| it.len() < 3) {
        let name = format!("map-{:03}", shards[0].len() + shards[1].len());
        shards[shard_of(&cluster.create(ns.config_maps(), config_map(&name)).await)].push(name);
    }
    let delete =
        |selector: &str| Request::delete(ns.config_maps()).query("shardSelector", selector);
    assert_eq!(proxy.send(delete("shardRange(half)")).await.status, 400);
    let half = format!(
        "shardRange(object.metadata.uid, '0x{:016x}', '0x{HALF:016x}')",
        0
    );
    assert_eq!(proxy.names(delete(&half)).await, shards[0]);
    assert_eq!(cluster.names(ns.config_maps()).await, shards[1]);
}

fn shard_of(object: &Value) -> usize {
    let uid = object["metadata"]["uid"].as_str().unwrap().bytes();
    let hash = uid.fold(14_695_981_039_346_656_037_u64, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(1_099_511_628_211)
    });
    (u128::from(hash) / HALF) as usize
}

async fn shards_divide_the_objects_by_uid(source: Source) {
    let (cluster, proxy) = (
        cluster().await,
        proxy_for(source, "configmaps", json!({})).await,
    );
    let ns = cluster.namespace().await;
    let list = |encoding| Request::get(ns.config_maps()).accept(encoding);
    let selectors = [0, HALF].map(|start| {
        format!(
            "shardRange(object.metadata.uid, '0x{start:016x}', '0x{:016x}')",
            start + HALF
        )
    });
    let mut watches = Vec::new();
    for (encoding, source) in encodings(source) {
        for (shard, selector) in selectors.iter().enumerate() {
            let watch = list(encoding).at("0").query("shardSelector", selector);
            watches.push((shard, proxy.watch_from(watch, source).await));
        }
    }
    let (mut shards, mut version) = ([Vec::new(), Vec::new()], String::new());
    while shards.iter().any(|it| it.len() < 3) {
        let name = format!("map-{:03}", shards[0].len() + shards[1].len());
        let created = cluster.create(ns.config_maps(), config_map(&name)).await;
        shards[shard_of(&created)].push(name);
        version = created.version().to_owned();
    }
    for (shard, events) in &mut watches {
        for name in &shards[*shard] {
            events.expect("ADDED", name).await;
        }
    }
    for (selector, expected) in selectors.iter().zip(&shards) {
        let expected: Vec<_> = expected.iter().map(String::as_str).collect();
        for (encoding, source) in encodings(source) {
            let shard = list(encoding).query("shardSelector", selector);
            let whole = proxy.lists(shard.clone().at("0"), source, &expected).await;
            let names_shard = memchr::memmem::find(&whole.body, selector.as_bytes()).is_some();
            assert_eq!(names_shard, encoding != TABLE);
            assert!(
                encoding != JSON
                    || decode(&whole)["metadata"]["shardInfo"]["selector"] == **selector
            );

            let paged = shard.query("limit", "2");
            let (mut page, mut all) = (proxy.send(paged.clone().at(&version)).await, Vec::new());
            loop {
                source.check(page.header("cache-status")).unwrap();
                all.extend(names(&page));
                match decode(&page)["metadata"]["continue"].as_str() {
                    None | Some("") => break,
                    Some(token) => page = proxy.send(paged.clone().query("continue", token)).await,
                }
            }
            assert_eq!(all, expected);
        }
    }
}
