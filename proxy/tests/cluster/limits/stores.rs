//! The limits of the cache, past which reads are forwarded.

use crate::support::*;

async fn assert_forwarded(proxy: &Api, read: &Request, reason: &str, expected: &[&str]) {
    eventually(reason, async || {
        let reply = proxy.send(read).await;
        let header = format!("kubeveil; fwd=bypass; detail={reason}");
        same(reply.header("cache-status"), &*header)?;
        same(names(&reply), expected)
    })
    .await;
}

#[tokio::test]
async fn resources_that_do_not_exist_keep_no_store_out() {
    let cluster = cluster().await;
    let proxy = cluster.proxy("cache: {maxStores: 1}").await;
    let ns = cluster.namespace().await;
    for version in ["v7", "v8"] {
        let absent = Request::get(ns.pods().replace("v1", version)).at("0");
        assert_eq!(proxy.send(absent).await.status, 404);
    }
    proxy
        .warm(Request::get(ns.path("podtemplates")).at("0"))
        .await;
    assert_forwarded(&proxy, &Request::get(ns.pods()).at("0"), "max-stores", &[]).await;
}

#[tokio::test]
async fn a_store_that_nobody_reads_is_evicted() {
    let cluster = cluster().await;
    let proxy = cluster.proxy("cache: {idleTimeout: 4s}").await;
    let ns = cluster.namespace().await;
    proxy
        .warm(Request::get(ns.path("podtemplates")).at("0"))
        .await;
    eventually("the eviction", async || {
        same(
            proxy
                .counted("store_losses_total", &["reason=evicted"])
                .await,
            1,
        )
    })
    .await;
}

#[tokio::test]
async fn a_busy_resource_displaces_an_idle_one_but_not_one_that_is_watched() {
    let cluster = cluster().await;
    let proxy = cluster.proxy("cache: {maxStores: 2}").await;
    let ns = cluster.namespace().await;
    let read = |resource| Request::get(ns.path(resource)).at("0");
    let mut watched = proxy.watch_from(read("configmaps"), Hit).await;
    for resource in ["podtemplates", "limitranges"] {
        proxy.warm(read(resource)).await;
    }
    let evicted = ["reason=evicted"];
    assert_eq!(proxy.counted("store_losses_total", &evicted).await, 1);
    cluster.create(ns.config_maps(), config_map("new")).await;
    watched.expect("ADDED", "new").await;
}

#[tokio::test]
async fn a_store_that_outgrows_max_memory_is_evicted_and_the_others_stay() {
    let cluster = cluster().await;
    let proxy = cluster.proxy("cache: {maxMemory: 6Mi}").await;
    let (crd, ns) = (cluster.crd().await, cluster.namespace().await);
    let (small, growing) = (ns.path("podtemplates"), crd.within(&ns));
    let (small, read) = (Request::get(small).at("0"), Request::get(&growing).at("0"));
    proxy.warm(&small).await;
    proxy.warm(&read).await;
    for name in ["a", "b", "c", "d", "e", "f", "g"] {
        cluster
            .create(
                &growing,
                crd.object(name).with("spec.text", "x".repeat(1 << 20)),
            )
            .await;
    }
    assert_forwarded(
        &proxy,
        &read.fields("metadata.name=g"),
        "max-memory",
        &["g"],
    )
    .await;
    proxy.warm(&small).await;
}

#[tokio::test]
async fn a_burst_of_writes_costs_history_and_not_the_store() {
    let widgets = Widgets::create(4, 1 << 20).await;
    let (_tap, proxy) = widgets
        .warm_proxy(json!({"cache": {"maxMemory": "6Mi"}}))
        .await;
    let (mut versions, list) = (Vec::new(), widgets.list().labels("none"));
    for round in 0..5 {
        let patched = widgets
            .patch("w0", json!({}).labelled("round", round.to_string()))
            .await;
        versions.push(patched.version().to_owned());
    }
    let exactly = list
        .clone()
        .at(&versions[0])
        .query("resourceVersionMatch", "Exact");
    assert_forwarded(&proxy, &exactly, "history", &[]).await;
    proxy.lists(&list.at(&versions[4]), Hit, &[]).await;
    assert_eq!(proxy.counted("store_losses_total", &[]).await, 0);
}

#[tokio::test]
async fn a_store_keeps_its_room_while_it_is_filled_again() {
    let (first, second) = (
        Widgets::create(4, 1 << 20).await,
        Widgets::create(4, 1 << 20).await,
    );
    let (tap, proxy) = first
        .warm_proxy(json!({"cache": {"maxMemory": "6Mi"}}))
        .await;
    let path: &str = String::leak(first.path().split("namespaces").next().unwrap().to_owned());
    tap.hold_lists(vec![path].leak());
    tap.forget_before(&first.write_elsewhere().await);
    tap.cut();
    eventually("the feed to expire", async || {
        same(proxy.counted("store_losses_total", &[]).await, 1)
    })
    .await;
    assert_forwarded(
        &proxy,
        &second.list().labels("none").at("0"),
        "max-memory",
        &[],
    )
    .await;
    tap.hold_lists(&[]);
    proxy.warm(first.list().labels("none").at("0")).await;
}
