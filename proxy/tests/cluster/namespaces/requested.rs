//! The namespace that a Platform names.

use super::*;

fn platform(name: &str, ns: &Namespace) -> Value {
    named(name).with("spec.pipelinesNamespace", &*ns.name)
}

async fn point(scenario: &Scenario, name: &str, ns: &Namespace) {
    let path = scenario.path(&format!("platforms/{name}"));
    scenario.cluster.patch(path, platform(name, ns)).await;
}

fn objects(ns: &Namespace) -> [String; 2] {
    let binding = format!("/apis/{RBAC}/clusterrolebindings/runner-{}", ns.name);
    [ns.path("serviceaccounts/runner"), binding]
}

async fn count(scenario: &Scenario, ns: &Namespace) -> usize {
    let [account, binding] = objects(ns);
    usize::from(scenario.exists(account).await) + usize::from(scenario.exists(binding).await)
}

/// Whether `ns` is in `state`, with a finalizer only if it is ready.
async fn rests(scenario: &Scenario, ns: &Namespace, state: &str) -> bool {
    let object = decode(&scenario.cluster.send(ns.itself()).await);
    object.annotation(STATUS) == Some(&format!("pipelines: {state}"))
        && has_finalizer(&object) == (state == "Ready")
}

#[tokio::test]
async fn a_move_there_and_back_survives_a_kill_after_every_write() {
    let scenario = Scenario::new("pipelines").await;
    let (cluster, [fred, kabanero]) = (
        scenario.cluster,
        ["fred", "kabanero"].map(|it| scenario.ns(it)),
    );
    scenario.gate.allow(0);
    let proxy = scenario.proxy().await;
    scenario.add("Platform", platform("main", &fred)).await;
    let mut kills = 0;
    for (current, left) in [
        (&fred, None),
        (&kabanero, Some(&fred)),
        (&fred, Some(&kabanero)),
    ] {
        point(&scenario, "main", current).await;
        let earlier = scenario.gate.changes().len();
        while !(rests(&scenario, current, "Ready").await
            && (left.is_none() || rests(&scenario, left.unwrap(), "Retired").await))
        {
            proxy.server.kill();
            let done = scenario.gate.changes().len();
            scenario.gate.allow(1);
            scenario.restart(&proxy).await;
            eventually("one more write", async || {
                let changes = scenario.gate.changes();
                (changes.len() == done + 1).then_some(()).ok_or(changes)
            })
            .await;
            if let Some(left) = left {
                let is_whole =
                    count(&scenario, left).await == 2 || count(&scenario, current).await == 2;
                assert!(
                    is_whole,
                    "the new one comes first: {:#?}",
                    scenario.gate.changes()
                );
            }
            kills += 1;
            assert!(
                kills < 60,
                "it does not settle: {:#?}",
                scenario.gate.changes()
            );
        }
        let mut deletes = scenario.gate.changes().split_off(earlier);
        deletes.retain(|it| it.starts_with("DELETE"));
        let expected = left
            .into_iter()
            .flat_map(objects)
            .rev()
            .map(|it| format!("DELETE {it}"));
        assert_eq!(deletes, expected.collect::<Vec<_>>());
    }
    assert!(kills >= 25, "{kills}");

    let mut made = Vec::new();
    let ours = format!(
        "kubeveil.io/for-namespace in ({},{})",
        fred.name, kabanero.name
    );
    let bindings = format!("/apis/{RBAC}/clusterrolebindings");
    for collection in ["/api/v1/serviceaccounts", "/api/v1/configmaps", &bindings] {
        made.extend(cluster.names(Request::get(collection).labels(&ours)).await);
    }
    assert_eq!(made, ["runner", "main", &format!("runner-{}", fred.name)]);
    assert_eq!(
        (
            count(&scenario, &fred).await,
            count(&scenario, &kabanero).await
        ),
        (2, 0)
    );
    let pointer = cluster.json(scenario.home.path("configmaps/main")).await;
    assert_eq!(pointer["data"]["pipelinesNamespace"], fred.name);
    assert_eq!(
        cluster.json(kabanero.itself()).await["status"]["phase"],
        "Active"
    );
}

#[tokio::test]
async fn the_old_namespace_keeps_its_objects_while_pointed_at_and_loses_only_its_own_once() {
    let mut scenario = Scenario::new("pipelines").await;
    scenario.profile()["objects"]
        .as_array_mut()
        .unwrap()
        .push(config_map("notes"));
    let (_proxy, cluster) = (scenario.proxy().await, scenario.cluster);
    let [old, new] = ["old", "new"].map(|it| scenario.ns(it));
    scenario.add("Platform", platform("main", &old)).await;
    scenario
        .add(
            "Stack",
            named("java").with("status.pipelinesNamespace", &*old.name),
        )
        .await;
    scenario.reaches(&old, "Ready").await;
    let by_hand = json!({}).annotated("kubeveil.io/managed-by-hand", "true");
    cluster.patch(old.path("configmaps/notes"), by_hand).await;
    // Someone else's object has the name that the profile will want.
    let [_, foreign] = objects(&new);
    let binding = named(&format!("runner-{}", new.name))
        .with("roleRef", json!({"kind": "ClusterRole", "name": "none"}));
    let binding = cluster
        .create(format!("/apis/{RBAC}/clusterrolebindings"), binding)
        .await;

    point(&scenario, "main", &new).await;
    scenario
        .reaches(&new, "Ready: left to others: clusterrolebindings")
        .await;
    scenario.reaches(&old, "java points at it").await;
    assert_eq!(count(&scenario, &old).await, 2);
    cluster.delete(scenario.path("stacks/java")).await;
    scenario.reaches(&old, "Retired").await;
    scenario.reports("main", "Retired").await;
    assert_eq!(count(&scenario, &old).await, 0);
    assert!(scenario.exists(old.path("configmaps/notes")).await);

    // Restored from a backup, marks and all.
    let restored = named("runner").labelled("kubeveil.io/profile", "pipelines");
    let restored = restored.labelled("kubeveil.io/for-namespace", &*old.name);
    cluster.create(old.path("serviceaccounts"), restored).await;
    cluster.delete(scenario.path("platforms/main")).await;
    scenario.reaches(&new, "Retired").await;
    assert!(scenario.exists(old.path("serviceaccounts/runner")).await);
    assert!(!scenario.exists(scenario.home.path("configmaps/main")).await);
    assert_eq!(cluster.json(foreign).await, binding);
}

#[tokio::test]
async fn a_request_for_what_is_not_free_is_refused_and_costs_the_requester_nothing() {
    let mut scenario = Scenario::new("pipelines").await;
    scenario.config["namespaces"]["controller"]["resyncInterval"] = "200ms".into();
    let (proxy, cluster) = (scenario.proxy().await, scenario.cluster);
    let [first, second, existing] = ["first", "second", "existing"].map(|it| scenario.ns(it));
    cluster
        .create(NAMESPACES, namespace_object(&existing))
        .await;
    for (name, ns) in [("owner", &first), ("rival", &second)] {
        scenario.add("Platform", platform(name, ns)).await;
        scenario.reaches(ns, "Ready").await;
    }
    let forbidden = Namespace::named(&unique("forbidden"));
    for (wanted, words) in [
        (&forbidden, "no profile allows"),
        (&first, "belongs to"),
        (&existing, "does not adopt"),
    ] {
        point(&scenario, "rival", wanted).await;
        scenario.reports("rival", words).await;
        scenario
            .reaches(
                &second,
                &format!("Kept: waiting for the namespace {}", wanted.name),
            )
            .await;
        assert_eq!(count(&scenario, &second).await, 2);
    }
    assert!(!scenario.exists(forbidden.itself()).await);
    assert_eq!(
        cluster.json(existing.itself()).await.annotation(STATUSES),
        None
    );
    assert!(
        cluster
            .json(first.itself())
            .await
            .annotation(STATUSES)
            .unwrap()
            .contains("/owner")
    );

    // A standing refusal is settled too.
    scenario.assert_settled(&proxy, &second.itself()).await;

    scenario.profile()["adopt"] = true.into();
    std::fs::write(
        proxy.server.config_file().unwrap(),
        scenario.config.to_string(),
    )
    .unwrap();
    scenario.reaches(&second, "Retired").await;
    assert_eq!(
        (
            count(&scenario, &existing).await,
            count(&scenario, &first).await
        ),
        (2, 2)
    );
}
