//! Three replicas behind a balancer: any of them can take any request.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use super::balancer::Balancer;
use crate::support::*;

struct Fleet {
    cluster: &'static Cluster,
    replicas: Vec<Veil<'static>>,
    balancer: Balancer,
}

impl Fleet {
    /// Each replica has ConfigMaps in its cache before it is ready.
    async fn start(config: Value) -> Self {
        let (cluster, config) = (
            cluster().await,
            config.with("cache.preload", ["configmaps"]),
        );
        let replicas = futures::future::join_all([(); 3].map(|()| cluster.proxy(&config))).await;
        let endpoints: Vec<_> = replicas.iter().map(Veil::endpoint).collect();
        let balancer = Balancer::over(&endpoints).await;
        Self {
            cluster,
            replicas,
            balancer,
        }
    }

    fn next(&self) -> Api {
        self.balancer.connect(&self.cluster.plane.admin())
    }

    async fn hits(&self) -> Vec<u64> {
        let hits = async |replica: &Veil<'_>| {
            replica.admin_port().json("/status").await["reads"]["hits"]
                .as_u64()
                .unwrap()
        };
        futures::future::join_all(self.replicas.iter().map(hits)).await
    }
}

#[tokio::test]
async fn the_pages_of_one_list_and_its_watch_come_from_different_replicas() {
    let fleet = Fleet::start(json!({})).await;
    let (cluster, ns) = (fleet.cluster, fleet.cluster.namespace().await);
    let mut version = String::new();
    for name in ["a", "b", "c"] {
        version = cluster
            .create(ns.config_maps(), config_map(name))
            .await
            .version()
            .into();
    }
    for replica in &fleet.replicas {
        replica
            .lists(
                Request::get(ns.config_maps()).at("0"),
                Hit,
                &["a", "b", "c"],
            )
            .await;
    }

    let before = fleet.hits().await;
    let list = Request::get(ns.config_maps()).query("limit", "1");
    let mut page = fleet.next().send(list.clone().at(&version)).await;
    let mut listed = names(&page);
    // The later pages must show neither change.
    cluster.delete(ns.path("configmaps/c")).await;
    cluster.create(ns.config_maps(), config_map("bb")).await;
    while let Some(token) = decode(&page)["metadata"]["continue"].as_str() {
        page = fleet
            .next()
            .send(list.clone().query("continue", token))
            .await;
        listed.extend(names(&page));
    }
    assert_eq!(listed, ["a", "b", "c"]);
    let one_more: Vec<_> = before.iter().map(|hits| hits + 1).collect();
    assert_eq!(fleet.hits().await, one_more, "each replica served one page");

    let watch = |version: &str| Request::get(ns.config_maps()).at(version);
    let mut events = fleet.next().watch(watch(&version)).await.served(Hit);
    let deleted = events.expect("DELETED", "c").await;
    let mut resumed = fleet
        .next()
        .watch(watch(deleted.version()))
        .await
        .served(Hit);
    resumed.expect("ADDED", "bb").await;
    fleet.next().create(ns.config_maps(), config_map("d")).await;
    resumed.expect("ADDED", "d").await;
}

#[tokio::test]
async fn a_rolling_restart_loses_no_event() {
    let fleet = Fleet::start(json!({})).await;
    let (cluster, ns) = (fleet.cluster, fleet.cluster.namespace().await);
    let start = cluster
        .create(ns.config_maps(), config_map("counter"))
        .await;
    let (written, seen) = (RefCell::new(Vec::new()), RefCell::new(Vec::new()));
    let is_rolled = Cell::new(false);

    let write = async {
        while !is_rolled.get() {
            let count = written.borrow().len().to_string();
            let changed = cluster
                .patch(
                    ns.path("configmaps/counter"),
                    json!({"data": {"count": count}}),
                )
                .await;
            written.borrow_mut().push(changed.version().to_owned());
            tokio::time::sleep(Duration::from_millis(25)).await;
        }
        cluster.delete(ns.path("configmaps/counter")).await;
    };
    // As an informer does, but it never lists again.
    let watch = async {
        for watches in 1.. {
            let last = seen
                .borrow()
                .last()
                .cloned()
                .unwrap_or(start.version().to_owned());
            let request = Request::get(ns.config_maps()).at(last).watching();
            let mut events = eventually("a replica", async || {
                let events = fleet.next().client.watch(&request).await?;
                same(events.status, 200).map(|()| events)
            })
            .await;
            while let Some(event) = in_time("an event", events.next())
                .await
                .expect("a clean end")
            {
                match event["type"].as_str() {
                    Some("MODIFIED") => {
                        seen.borrow_mut().push(event["object"].version().to_owned())
                    }
                    Some("DELETED") => return watches,
                    _ => panic!("{event}"),
                }
            }
        }
        0
    };
    let roll = async {
        for replica in &fleet.replicas {
            let so_far = seen.borrow().len();
            eventually("events to flow", async || {
                same(seen.borrow().len() > so_far + 2, true)
            })
            .await;
            replica.server.terminate().unwrap();
            assert!(
                in_time("the replica to stop", replica.server.exited())
                    .await
                    .unwrap()
                    .success()
            );
            replica.server.restart().await.unwrap();
        }
        is_rolled.set(true);
    };
    let ((), watches, ()) = tokio::join!(write, watch, roll);
    assert_eq!(seen, written);
    assert!(watches > 1, "the watch never moved");
}

#[tokio::test]
async fn a_stopping_replica_turns_unready_and_serves_on_for_the_delay() {
    let args = vec!["--shutdown-delay-duration=1h".to_owned()];
    let proxy = cluster()
        .await
        .proxy_with(ProxyOptions {
            args,
            ..ProxyOptions::default()
        })
        .await;
    proxy.server.terminate().unwrap();
    let unready = proxy.admin_port().answers("/readyz", 503).await;
    assert_eq!(unready.text(), "shutting down\n");
    proxy.admin_port().answers("/livez", 200).await;
    proxy.json("/api/v1/namespaces/default").await;

    proxy.server.terminate().unwrap();
    in_time("the second signal to end it", proxy.server.exited())
        .await
        .unwrap();
}

#[tokio::test]
async fn a_create_that_blocks_in_one_replica_is_seen_in_a_second_and_released_through_a_third() {
    let (cluster, crd) = (cluster().await, cluster().await.crd().await);
    let fleet = Fleet::start(
        json!({"initializers": [{"name": "a.example.com", "resources": [crd.resource]}]}),
    )
    .await;
    let ns = cluster.namespace().await;
    let (widgets, is_released) = (crd.within(&ns), Cell::new(false));
    let [creator, observer, initializer] = [(); 3].map(|()| fleet.next());
    // Each connects in turn, and stays with its replica.
    for client in [&creator, &observer, &initializer] {
        client.json(ns.itself()).await;
    }

    let create = async {
        let post = Request::post(&widgets, &crd.object("w")).query("timeout", "60s");
        let created = creator.json(post).await;
        assert!(is_released.get(), "the create did not wait");
        created
    };
    let initialize = async {
        let all = Request::get(&widgets).query("includeUninitialized", "true");
        observer.lists(all, Either, &["w"]).await;
        assert!(observer.names(widgets.as_str()).await.is_empty());
        is_released.set(true);
        let done =
            json!({"spec": {"isFinished": true}}).annotated("kubeveil.io/pending-initializers", "");
        initializer.patch(format!("{widgets}/w"), done).await;
    };
    let (created, ()) = tokio::join!(create, initialize);
    assert_eq!(created["spec"]["isFinished"], true);
    assert_eq!(created.label("kubeveil.io/uninitialized"), None);
    for (replica, verb) in fleet.replicas.iter().zip(["create", "list", "patch"]) {
        let metrics = replica.admin_port().send("/metrics").await;
        let series = format!("verb=\"{verb}\",resource=\"{}\"", crd.resource);
        assert!(metrics.text().contains(&series), "no {series}");
    }
}
