//! The real controller manager and scheduler, with the proxy as their only way to the cluster.

use crate::support::*;

const REPLICAS: usize = 3;
/// No kubelet reports for the node, which that controller would answer with taints.
const FLAGS: [&str; 2] = ["--controllers=*,-nodelifecycle", "--kube-api-qps=200"];

async fn cluster_with_a_node() -> Cluster {
    let cluster = Cluster::private(&[]).await;
    let room = json!({"cpu": "8", "memory": "8Gi", "pods": "100"});
    let node = named("node").with("status", json!({"capacity": room, "allocatable": room}));
    cluster.create("/api/v1/nodes", node).await;
    let untainted = json!({"spec": {"taints": null}});
    cluster.patch("/api/v1/nodes/node", untainted).await;
    cluster
}

/// Reads and reviews that the apiserver has finished. It counts a watch when that ends.
async fn reads_and_reviews(cluster: &Cluster) -> u64 {
    let count = |line: &str| {
        let (series, value) = line
            .strip_prefix("apiserver_request_total{")?
            .rsplit_once(' ')?;
        let is_read = ["GET", "LIST", "WATCH"]
            .iter()
            .any(|it| series.contains(&format!("verb=\"{it}\"")));
        (is_read || series.contains("reviews\"")).then(|| value.parse::<u64>().unwrap())
    };
    cluster
        .send("/metrics")
        .await
        .text()
        .lines()
        .filter_map(count)
        .sum()
}

/// What a start of the controller manager costs, until it has collected garbage, for which it
/// needs every resource.
async fn cost_of_a_start(cluster: &Cluster, endpoint: &Endpoint) -> u64 {
    let ns = cluster.namespace().await;
    let owner = json!([{"apiVersion": "v1", "kind": "ConfigMap", "name": "gone", "uid": "0"}]);
    let orphan = config_map("orphan").with("metadata.ownerReferences", owner);
    let orphan = cluster.create(ns.config_maps(), orphan).await;
    let mut events = cluster
        .watch(
            Request::get(ns.config_maps())
                .fields("metadata.name=orphan")
                .at(orphan.version()),
        )
        .await;
    let before = reads_and_reviews(cluster).await;
    let manager = cluster.controller_manager(endpoint, &FLAGS);
    events.expect("DELETED", "orphan").await;
    drop(manager);
    let mut last = 0;
    eventually("its watches to be counted", async || {
        let now = reads_and_reviews(cluster).await;
        same(std::mem::replace(&mut last, now) + 2 >= now, true)
    })
    .await;
    last - before
}

#[tokio::test]
async fn without_etcd_a_start_costs_little_more_than_direct_and_bounded_reads_change_nothing() {
    let cluster = cluster_with_a_node().await;
    let proxy = cluster.proxy("{}").await;
    cost_of_a_start(&cluster, proxy.endpoint()).await;
    let direct = cost_of_a_start(&cluster, cluster.plane.apiserver().endpoint()).await;
    let proxied = cost_of_a_start(&cluster, proxy.endpoint()).await;
    eprintln!("a start costs {proxied} reads and reviews, and {direct} direct");
    assert!(proxied <= 2 * direct, "{proxied} against {direct}");

    std::fs::write(
        proxy.server.config_file().unwrap(),
        "cache: {maxStaleness: 5s}",
    )
    .unwrap();
    eventually("the reload", async || {
        same(
            proxy.send("/api/v1/nodes").await.header("cache-status"),
            BOUNDED,
        )
    })
    .await;
    run_workload(&cluster, proxy.endpoint()).await;
}

#[cfg(feature = "etcd")]
#[tokio::test]
async fn the_controller_manager_and_the_scheduler_work_from_the_cache() {
    let cluster = cluster_with_a_node().await;
    let options = ProxyOptions {
        etcd: true,
        ..ProxyOptions::default()
    };
    let proxy = cluster.proxy_with(options).await;

    // A store opens at its second read, and an informer with WatchList reads only once in a run.
    for _ in 0..2 {
        run_workload(&cluster, proxy.endpoint()).await;
    }
    wait_until_stores_are_trusted(&cluster, &proxy).await;

    let before = lists_and_watches(&proxy).await;
    run_workload(&cluster, proxy.endpoint()).await;
    let after = lists_and_watches(&proxy).await;
    let (hits, all) = (after.0 - before.0, after.1 - before.1);
    eprintln!("{hits} of {all} lists and watches were hits");
    let status = proxy.admin_port().json("/status").await;
    assert!(
        all >= 80 && hits * 10 >= all * 9,
        "{hits} of {all}. Forwarded in both runs: {:#}",
        status["reasons"]
    );
}

/// Waits until every store answers a fresh get. Only the proof from etcd can make that a hit, so
/// the store is then filled, live, and known to be in this etcd.
#[cfg(feature = "etcd")]
async fn wait_until_stores_are_trusted(cluster: &Cluster, proxy: &Veil<'_>) {
    let status = proxy.admin_port().json("/status").await;
    for store in status["stores"].as_array().unwrap() {
        let text = |key: &str| store[key].as_str().unwrap();
        let (plural, api) = match text("resource").split_once('.') {
            Some((plural, group)) => (plural, format!("/apis/{group}/{}", text("version"))),
            None => (text("resource"), format!("/api/{}", text("version"))),
        };
        let discovery = cluster.json(api.as_str()).await;
        let mut resources = discovery["resources"].as_array().unwrap().iter();
        let resource = resources.find(|it| it["name"] == plural).unwrap();
        let scope = match resource["namespaced"] == true {
            true => "/namespaces/default",
            false => "",
        };
        let metadata = ";as=PartialObjectMetadata;g=meta.k8s.io;v=v1";
        let accept = match text("representation") {
            "json" => JSON.to_owned(),
            "protobuf" => PROTOBUF.to_owned(),
            "json-metadata" => format!("{JSON}{metadata}"),
            "protobuf-metadata" => format!("{PROTOBUF}{metadata}"),
            other => panic!("unknown representation {other}"),
        };
        let get = Request::get(format!("{api}{scope}/{plural}/absent"));
        proxy.warm(get.accept(&accept)).await;
    }
}

/// The hits and the total, without the resources that are never cached.
#[cfg(feature = "etcd")]
async fn lists_and_watches(proxy: &Veil<'_>) -> (u64, u64) {
    let (mut hits, mut all) = (0, 0);
    for verb in ["verb=list", "verb=watch"] {
        hits += proxy
            .counted("requests_total", &[verb, "source=cache"])
            .await;
        all += proxy.counted("requests_total", &[verb]).await;
        for never in ["secrets", "events", "events.events.k8s.io"] {
            all -= proxy
                .counted("requests_total", &[verb, &format!("resource={never}")])
                .await;
        }
    }
    (hits, all)
}

async fn run_workload(cluster: &Cluster, proxy: &Endpoint) {
    let _processes = (
        cluster.controller_manager(proxy, &FLAGS),
        cluster.scheduler(proxy),
    );
    let ns = cluster.namespace().await;
    let deployments = ns.path_in("apps/v1", "deployments");
    let web = format!("{deployments}/web");
    let has_bound_pods_of = async |image: &str, count: usize| {
        eventually(format!("{count} bound pods of {image}"), async || {
            let pods = items(&cluster.send(ns.pods()).await);
            let placed = pods.iter().map(|pod| {
                let spec = &pod["spec"];
                (
                    spec["containers"][0]["image"].as_str(),
                    spec["nodeName"].as_str(),
                )
            });
            same(
                placed.collect::<Vec<_>>(),
                vec![(Some(image), Some("node")); count],
            )
        })
        .await
    };

    // No pod ever turns ready, so a rolling update would wait for ever.
    let object = deployment("web", REPLICAS as u32).with("spec.strategy.type", "Recreate");
    cluster.create(&deployments, object).await;
    has_bound_pods_of("pause", REPLICAS).await;
    let containers = json!([{"name": "main", "image": "next"}]);
    cluster
        .patch(
            &web,
            json!({}).with("spec.template.spec.containers", containers),
        )
        .await;
    has_bound_pods_of("next", REPLICAS).await;

    cluster.delete(&web).await;
    has_bound_pods_of("next", 0).await;
    cluster
        .lists(ns.path_in("apps/v1", "replicasets"), Either, &[])
        .await;

    cluster.create(ns.config_maps(), config_map("left")).await;
    cluster.delete(ns.itself()).await;
    cluster.answers(ns.itself(), 404).await;
    assert_eq!(cluster.send(ns.path("configmaps/left")).await.status, 404);
}
