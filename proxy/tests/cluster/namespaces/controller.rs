//! The controller itself: rest, repair, the finalizer and the Lease.

use super::projects::{joining, members, outside, scenario};
use super::*;

#[tokio::test]
async fn a_settled_cluster_gets_no_write_and_drift_is_repaired() {
    let mut scenario = scenario().await;
    scenario.config["namespaces"]["controller"]["resyncInterval"] = "200ms".into();
    // The apiserver stores this quantity in another spelling.
    let quota = json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "q"}});
    let objects = scenario.profile()["objects"].as_array_mut().unwrap();
    objects.push(quota.with("spec.hard.cpu", "2000m"));
    scenario
        .rights
        .push(rule("get list watch create patch", "resourcequotas"));
    let (proxy, cluster, ns) = (scenario.proxy().await, scenario.cluster, scenario.ns("a"));
    proxy.create(NAMESPACES, joining(&ns, "Blue")).await;
    // Neither a new name nor another project of that name moves a namespace that has joined.
    cluster
        .patch(
            scenario.path("projects/p-2"),
            json!({"spec": {"displayName": "Blue"}}),
        )
        .await;
    cluster
        .patch(
            scenario.path("projects/p-1"),
            json!({"spec": {"displayName": "Navy"}}),
        )
        .await;

    scenario.assert_settled(&proxy, &members(&ns)).await;

    cluster.delete(members(&ns)).await;
    cluster
        .patch(
            outside(&scenario, &ns),
            json!({"data": {"project": "other", "extra": "kept"}}),
        )
        .await;
    cluster.answers(members(&ns), 200).await;
    eventually("the repair", async || {
        let data = cluster.json(outside(&scenario, &ns)).await["data"].take();
        same(data, json!({"project": "p-1", "extra": "kept"}))
    })
    .await;
}

#[tokio::test]
async fn a_failing_object_is_reported_and_keeps_the_namespace_hidden_until_it_works() {
    let mut scenario = scenario().await;
    let late = Namespace::named(&unique("late"));
    scenario.profile()["objects"][1]["metadata"]["namespace"] = late.name.clone().into();
    let (proxy, ns) = (scenario.proxy().await, scenario.ns("a"));
    let create =
        Request::post(NAMESPACES, &joining(&ns, "Blue")).query("includeUninitialized", "true");
    assert_eq!(proxy.send(create).await.status, 202);
    let failed = scenario
        .reaches(&ns, &format!("Failed: configmaps {}/", late.name))
        .await;
    assert_eq!(failed.label(HIDDEN), Some("true"));
    scenario.reports(&ns.name, "ProfileFailed").await;

    scenario.cluster.namespace_from(named(&late.name)).await;
    eventually("the release", async || {
        same(proxy.names(NAMESPACES).await.contains(&ns.name), true)
    })
    .await;
}

#[tokio::test]
async fn a_deleted_namespace_is_purged_then_loses_its_outside_objects_and_then_the_finalizer() {
    let mut scenario = scenario().await;
    scenario.profile()["purge"] = json!(["secrets"]);
    scenario.config["namespaces"]["freezeTerminating"] = true.into();
    let shared = config_map("shared").with("metadata.namespace", &*scenario.home.name);
    scenario.profile()["objects"]
        .as_array_mut()
        .unwrap()
        .push(shared);
    scenario
        .rights
        .push(rule("list deletecollection", "secrets"));
    let (proxy, cluster, [ns, other]) = (
        scenario.proxy().await,
        scenario.cluster,
        ["a", "b"].map(|it| scenario.ns(it)),
    );
    let shared = scenario.home.path("configmaps/shared");
    for ns in [&ns, &other] {
        proxy.create(NAMESPACES, joining(ns, "Blue")).await;
    }
    let uid = cluster.json(&shared).await["metadata"]["uid"].take();
    let held = named("held").with("metadata.finalizers", ["example.com/held"]);
    cluster.create(ns.path("secrets"), held).await;

    proxy.delete(ns.itself()).await;
    assert!(has_finalizer(
        &scenario.reaches(&ns, "waiting for secrets").await
    ));
    assert!(scenario.exists(outside(&scenario, &ns)).await);
    let held = proxy.patch(ns.path("secrets/held"), json!({})).await;
    assert!(
        held["metadata"]["deletionTimestamp"].is_string(),
        "it was purged"
    );
    let _manager = cluster.controller_manager(proxy.endpoint(), &["--controllers=namespace"]);
    proxy
        .patch(
            ns.path("secrets/held"),
            json!({"metadata": {"finalizers": null}}),
        )
        .await;
    cluster.answers(ns.itself(), 404).await;
    assert!(!scenario.exists(outside(&scenario, &ns)).await);
    let kept = cluster.json(&shared).await;
    assert_eq!(kept["metadata"]["uid"], uid, "another namespace needs it");
    assert_eq!(kept.label("kubeveil.io/for-namespace"), Some(&*other.name));

    // With the proxy gone, only the command lets the other namespace go.
    proxy.server.kill();
    let kubeconfig = cluster.kubeconfig(&cluster.plane.admin());
    let release = [
        "release-namespaces",
        "--kubeconfig",
        kubeconfig.to_str().unwrap(),
    ];
    let planned = kubeveil(&[&release[..], &["--dry-run"]].concat())
        .await
        .ok();
    assert!(
        planned.contains(&format!("would release {}, leaving configmaps", other.name)),
        "{planned}"
    );
    assert!(has_finalizer(&cluster.json(other.itself()).await));
    kubeveil(&release).await.ok();
    assert_eq!(
        cluster.json(other.itself()).await["spec"]["finalizers"],
        json!(["kubernetes"])
    );
    assert!(kubeveil(&release).await.ok().contains("no namespace"));
}

#[tokio::test]
async fn one_replica_works_at_a_time_and_another_takes_over() {
    let mut scenario = scenario().await;
    scenario.config["namespaces"]["controller"]["leaseDuration"] = "6s".into();
    let (first, cluster) = (scenario.proxy().await, scenario.cluster);
    let holder =
        async || decode(&cluster.answers(LEASE, 200).await)["spec"]["holderIdentity"].take();
    let (leader, second, ns) = (holder().await, scenario.replica().await, scenario.ns("a"));
    second.create(NAMESPACES, joining(&ns, "Blue")).await;
    let applies = scenario
        .gate
        .writes()
        .into_iter()
        .filter(|it| it.ends_with("project-members"));
    assert_eq!(applies.count(), 1);

    first.server.kill();
    second
        .create(NAMESPACES, joining(&scenario.ns("b"), "Blue"))
        .await;
    assert!(scenario.exists(members(&scenario.ns("b"))).await);
    assert_ne!(holder().await, leader);
    scenario.gate.renew_late(cluster);
    second.server.terminate().unwrap();
    eventually("the Lease to be given up", async || {
        same(holder().await, "")
    })
    .await;
}

#[tokio::test]
async fn without_a_profile_the_proxy_writes_nothing_of_its_own() {
    let mut scenario = scenario().await;
    (scenario.config, scenario.rights) = (json!({}), vec![rule("get list watch", "namespaces")]);
    let (proxy, ns) = (scenario.proxy().await, scenario.ns("a"));
    assert_eq!(
        proxy
            .create(NAMESPACES, joining(&ns, "Blue"))
            .await
            .annotation(STATUSES),
        None
    );
    assert_eq!(scenario.gate.writes(), [format!("POST {NAMESPACES}")]);
    assert!(!proxy.server.log().contains("Lease"));
}

#[tokio::test]
async fn check_finds_a_bad_glob_or_template_before_start_up() {
    let profile = "namespaces:\n  profiles:\n  - name: p\n    names:";
    for (rest, line) in [
        (" ['a-[']", "line 4"),
        (" [a]\n    labels:\n      a: '{{ namespace'", "line 6"),
    ] {
        let file = cluster().await.file("bad.yaml", format!("{profile}{rest}"));
        let checked = kubeveil(&["check", "--config", file.to_str().unwrap()]).await;
        let error = checked.failed();
        assert!(error.contains(line), "{error}");
    }
}

#[tokio::test]
async fn a_name_that_no_object_can_have_stays_out_of_the_status() {
    let mut scenario = scenario().await;
    scenario.profile()["objects"][1]["metadata"]["name"] = "..".into();
    let (proxy, ns) = (scenario.proxy().await, scenario.ns("a"));
    let create = Request::post(NAMESPACES, &joining(&ns, "Blue"));
    proxy
        .json(create.query("includeUninitialized", "true"))
        .await;
    let failed = scenario.reaches(&ns, "is no legal name").await;
    assert!(
        !has_finalizer(&failed),
        "it could never be deleted: {failed}"
    );
}

#[tokio::test]
async fn a_binding_follows_its_profile_to_another_role() {
    let mut scenario = scenario().await;
    scenario
        .rights
        .push(rule("bind", "clusterroles.rbac.authorization.k8s.io"));
    let (proxy, ns) = (scenario.proxy().await, scenario.ns("a"));
    proxy.create(NAMESPACES, joining(&ns, "Blue")).await;
    assert_ne!(
        scenario.cluster.json(members(&ns)).await["roleRef"]["name"],
        "view"
    );

    scenario.profile()["objects"][0]["roleRef"]["name"] = "view".into();
    std::fs::write(
        proxy.server.config_file().unwrap(),
        scenario.config.to_string(),
    )
    .unwrap();
    eventually("the other role", async || {
        same(
            &decode(&scenario.cluster.send(members(&ns)).await)["roleRef"]["name"],
            "view",
        )
    })
    .await;
}
