//! What requests hold counts against one budget, and whoever holds most gives way.

use futures::future::join_all;

use super::stalls::unread_stream;
use crate::support::*;

async fn gauge(proxy: &Veil<'_>, name: &str) -> f64 {
    let metrics = proxy.admin_port().send("/metrics").await;
    let prefix = format!("kubeveil_{name} ");
    let value = metrics
        .text()
        .lines()
        .find_map(|it| it.strip_prefix(&prefix)?.parse().ok());
    value.unwrap()
}

async fn is_within_budget(proxy: &Veil<'_>) -> anyhow::Result<()> {
    let (used, limit) = (
        gauge(proxy, "memory_used_bytes").await,
        gauge(proxy, "memory_limit_bytes").await,
    );
    anyhow::ensure!(used <= limit, "{used} of {limit}");
    Ok(())
}

#[tokio::test]
async fn slow_readers_and_unfinished_pages_give_way_and_other_callers_go_on() {
    const OBJECTS: usize = 12;
    let widgets = Widgets::create(OBJECTS, 900_000).await;
    let config = "{cache: {maxMemory: 24Mi}, limits: {clientTimeout: 10m}}";
    let (cluster, proxy) = (widgets.cluster, widgets.cluster.proxy(config).await);
    let slow = cluster
        .user_with(None, &[rule("list watch", &widgets.crd.resource)])
        .await;
    let list = widgets.list().at("0");
    proxy.called_by(&slow.credential).warm(&list).await;
    let mut healthy = proxy.watch(list.clone().labels("n=0")).await.served(Hit);
    healthy.expect("ADDED", "w0").await;

    let (mut unread, mut tokens) = (Vec::new(), Vec::new());
    for round in 0..4 {
        unread.push(unread_stream(&proxy, &cluster.plane.token(&slow.name), &list.target).await);
        let version = decode(&proxy.send(list.clone().labels("none")).await)
            .version()
            .to_owned();
        let page = proxy
            .json(widgets.list().at(version).query("limit", "1"))
            .await;
        tokens.push(page["metadata"]["continue"].as_str().unwrap().to_owned());
        for number in (0..OBJECTS).rev() {
            widgets
                .patch(
                    &format!("w{number}"),
                    json!({}).labelled("round", round.to_string()),
                )
                .await;
        }
        healthy.expect("MODIFIED", "w0").await;
    }
    eventually("room", async || is_within_budget(&proxy).await).await;
    assert!(proxy.counted("memory_cuts_total", &[]).await > 0);
    assert_eq!(proxy.counted("store_losses_total", &[]).await, 0);
    // Its state is gone here, and the apiserver still has it.
    let next = widgets
        .list()
        .query("limit", "1")
        .query("continue", &tokens[0]);
    assert_eq!(names(&proxy.agree(next, Forwarded).await), ["w1"]);
    assert_eq!(names(&proxy.warm(&list).await).len(), OBJECTS);
}

#[tokio::test]
async fn a_filtered_list_that_is_larger_than_the_budget_streams_through() {
    const OBJECTS: usize = 20;
    let cluster = cluster().await;
    let ns = cluster.namespace().await;
    let create = |number| {
        let map = config_map(&format!("m{number:02}")).with("data.key", "x".repeat(900_000));
        cluster.create(ns.config_maps(), map)
    };
    join_all((0..OBJECTS).map(create)).await;
    let proxy = cluster
        .proxy("cache: {maxMemory: 2Mi, never: [configmaps]}")
        .await;
    let all = Request::get(ns.config_maps()).labels("field.kubeveil.io/metadata.name!=m01");
    let some =
        Request::get(ns.config_maps()).labels("field.kubeveil.io/metadata.name in (m00,m19)");
    let metadata = format!("{JSON};as=PartialObjectMetadataList;g=meta.k8s.io;v=v1");
    let either = format!("{PROTOBUF},{JSON}");
    for (request, count, encoding) in [
        (all.clone(), OBJECTS - 1, JSON),
        (
            all.clone().accept(TABLE).query("includeObject", "Object"),
            OBJECTS - 1,
            JSON,
        ),
        (all.clone().accept(&metadata), OBJECTS - 1, JSON),
        (all.clone().accept(&either), OBJECTS - 1, JSON),
        (some.accept(&either), 2, PROTOBUF),
    ] {
        let reply = proxy.send(&request).await;
        assert!(
            reply.header("content-type").starts_with(encoding),
            "{request}"
        );
        let names = names(&reply);
        assert_eq!(
            (names.len(), &*names[0], &*names[count - 1]),
            (count, "m00", "m19"),
            "{request}"
        );
        assert!(!decode(&reply).version().is_empty());
    }
    let refused = proxy.send(all.accept(PROTOBUF)).await;
    assert_eq!(
        (refused.status.as_u16(), refused.header("retry-after")),
        (429, "1")
    );
    cluster.delete(ns.config_maps()).await;
}

#[tokio::test]
async fn a_query_that_is_done_in_slices_gives_the_same_pages() {
    let widgets = Widgets::create(400, 1).await;
    let (_, proxy) = shared().await;
    let terms: Vec<_> = (0..250)
        .map(|term| format!("n!=x{term}"))
        .chain(["n!=7".into()])
        .collect();
    let list = widgets.list().labels(terms.join(","));
    assert_eq!(
        names(&proxy.agree(list.clone().at("0"), Hit).await).len(),
        399
    );
    let version = decode(&proxy.send(list.clone().at("0")).await)
        .version()
        .to_owned();
    assert_eq!(
        names(
            &proxy
                .agree(list.at(version).query("limit", "300"), Hit)
                .await
        )
        .len(),
        300
    );
}

#[tokio::test]
async fn a_list_that_found_no_room_is_not_fetched_for_each_retry() {
    let widgets = Widgets::create(2, 900_000).await;
    let config = json!({"cache": {"maxMemory": "2Mi", "never": ["*"]}});
    let (tap, proxy) = widgets.cold_proxy(config).await;
    let list = widgets.list().labels("field.kubeveil.io/metadata.name");
    for _ in 0..3 {
        assert_eq!(
            proxy
                .send(list.clone().accept("application/yaml"))
                .await
                .status,
            429
        );
    }
    assert_eq!(tap.requests(&widgets.path()).len(), 1);
    assert_eq!(proxy.names(list).await, ["w0", "w1"]);
}

#[tokio::test]
async fn the_stored_object_that_a_filter_parses_is_charged() {
    let widgets = Widgets::create(1, 1).await;
    widgets
        .patch("w0", json!({"spec": {"numbers": vec![0; 100_000]}}))
        .await;
    let rule = json!({"name": "a.example.com", "resources": [widgets.crd.resource]});
    for (max_memory, status) in [("2Mi", 429), ("1Gi", 200)] {
        let config = json!({"cache": {"maxMemory": max_memory}, "initializers": [rule]});
        let proxy = widgets.cluster.proxy(config).await;
        let patch = json!({}).labelled("a", "b").to_string();
        let request = Request::new(Method::PATCH, widgets.path() + "/w0")
            .body("application/merge-patch+json", patch);
        assert_eq!(proxy.send(request).await.status, status);
    }
}
