//! The namespace that a Platform names.

use super::*;

fn platform(name: &str, ns: &Namespace) -> Value {
    named(name).with("spec.pipelinesNamespace", &*ns.name)
}

async fn point(story: &Story, name: &str, ns: &Namespace) {
    let path = story.path(&format!("platforms/{name}"));
    story.cluster.patch(path, platform(name, ns)).await;
}

fn objects(ns: &Namespace) -> [String; 2] {
    let binding = format!("/apis/{RBAC}/clusterrolebindings/runner-{}", ns.name);
    [ns.path("serviceaccounts/runner"), binding]
}

async fn count(story: &Story, ns: &Namespace) -> usize {
    let [account, binding] = objects(ns);
    usize::from(story.exists(account).await) + usize::from(story.exists(binding).await)
}

/// Whether `ns` is in `state`, with a token only if it is ready.
async fn rests(story: &Story, ns: &Namespace, state: &str) -> bool {
    let object = decode(&story.cluster.send(ns.itself()).await);
    object.annotation(STATUS) == Some(&format!("pipelines: {state}"))
        && has_token(&object) == (state == "Ready")
}

#[tokio::test]
async fn a_move_there_and_back_survives_a_kill_after_every_write() {
    let story = Story::new("pipelines").await;
    let (cluster, [fred, kabanero]) = (story.cluster, ["fred", "kabanero"].map(|it| story.ns(it)));
    story.gate.allow(0);
    let proxy = story.proxy().await;
    story.add("Platform", platform("main", &fred)).await;
    let mut kills = 0;
    for (current, left) in [
        (&fred, None),
        (&kabanero, Some(&fred)),
        (&fred, Some(&kabanero)),
    ] {
        point(&story, "main", current).await;
        let earlier = story.gate.changes().len();
        while !(rests(&story, current, "Ready").await
            && (left.is_none() || rests(&story, left.unwrap(), "Retired").await))
        {
            proxy.server.kill();
            let done = story.gate.changes().len();
            story.gate.allow(1);
            story.restart(&proxy).await;
            eventually("one more write", async || {
                let changes = story.gate.changes();
                (changes.len() == done + 1).then_some(()).ok_or(changes)
            })
            .await;
            if let Some(left) = left {
                let is_whole = count(&story, left).await == 2 || count(&story, current).await == 2;
                assert!(
                    is_whole,
                    "the new one comes first: {:#?}",
                    story.gate.changes()
                );
            }
            kills += 1;
            assert!(
                kills < 60,
                "it does not settle: {:#?}",
                story.gate.changes()
            );
        }
        let mut deletes = story.gate.changes().split_off(earlier);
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
        (count(&story, &fred).await, count(&story, &kabanero).await),
        (2, 0)
    );
    let pointer = cluster.json(story.home.path("configmaps/main")).await;
    assert_eq!(pointer["data"]["pipelinesNamespace"], fred.name);
    assert_eq!(
        cluster.json(kabanero.itself()).await["status"]["phase"],
        "Active"
    );
}

#[tokio::test]
async fn the_old_namespace_keeps_its_objects_while_pointed_at_and_loses_only_its_own_once() {
    let mut story = Story::new("pipelines").await;
    story.profile()["objects"]
        .as_array_mut()
        .unwrap()
        .push(config_map("notes"));
    let (_proxy, cluster) = (story.proxy().await, story.cluster);
    let [old, new] = ["old", "new"].map(|it| story.ns(it));
    story.add("Platform", platform("main", &old)).await;
    story
        .add(
            "Stack",
            named("java").with("status.pipelinesNamespace", &*old.name),
        )
        .await;
    story.reaches(&old, "Ready").await;
    let by_hand = json!({}).annotated("kubeveil.io/managed-by-hand", "true");
    cluster.patch(old.path("configmaps/notes"), by_hand).await;
    // Someone else's object has the name that the profile will want.
    let [_, foreign] = objects(&new);
    let binding = named(&format!("runner-{}", new.name))
        .with("roleRef", json!({"kind": "ClusterRole", "name": "none"}));
    let binding = cluster
        .create(format!("/apis/{RBAC}/clusterrolebindings"), binding)
        .await;

    point(&story, "main", &new).await;
    story
        .reaches(&new, "Ready: left to others: clusterrolebindings")
        .await;
    story.reaches(&old, "java points at it").await;
    assert_eq!(count(&story, &old).await, 2);
    cluster.delete(story.path("stacks/java")).await;
    story.reaches(&old, "Retired").await;
    story.reports("main", "Retired").await;
    assert_eq!(count(&story, &old).await, 0);
    assert!(story.exists(old.path("configmaps/notes")).await);

    // Restored from a backup, marks and all.
    let restored = named("runner").labelled("kubeveil.io/profile", "pipelines");
    let restored = restored.labelled("kubeveil.io/for-namespace", &*old.name);
    cluster.create(old.path("serviceaccounts"), restored).await;
    cluster.delete(story.path("platforms/main")).await;
    story.reaches(&new, "Retired").await;
    assert!(story.exists(old.path("serviceaccounts/runner")).await);
    assert!(!story.exists(story.home.path("configmaps/main")).await);
    assert_eq!(cluster.json(foreign).await, binding);
}

#[tokio::test]
async fn a_request_for_what_is_not_free_is_refused_and_costs_the_requester_nothing() {
    let mut story = Story::new("pipelines").await;
    story.config["namespaces"]["controller"]["resyncInterval"] = "200ms".into();
    let (proxy, cluster) = (story.proxy().await, story.cluster);
    let [first, second, existing] = ["first", "second", "existing"].map(|it| story.ns(it));
    cluster
        .create(NAMESPACES, namespace_object(&existing))
        .await;
    for (name, ns) in [("owner", &first), ("rival", &second)] {
        story.add("Platform", platform(name, ns)).await;
        story.reaches(ns, "Ready").await;
    }
    let forbidden = Namespace::named(&unique("forbidden"));
    for (wanted, words) in [
        (&forbidden, "no profile allows"),
        (&first, "belongs to"),
        (&existing, "does not adopt"),
    ] {
        point(&story, "rival", wanted).await;
        story.reports("rival", words).await;
        story
            .reaches(
                &second,
                &format!("Kept: waiting for the namespace {}", wanted.name),
            )
            .await;
        assert_eq!(count(&story, &second).await, 2);
    }
    assert!(!story.exists(forbidden.itself()).await);
    assert_eq!(
        cluster.json(existing.itself()).await.annotation(BOOKS),
        None
    );
    assert!(
        cluster
            .json(first.itself())
            .await
            .annotation(BOOKS)
            .unwrap()
            .contains("/owner")
    );

    // A standing refusal is settled too.
    story.assert_settled(&proxy, &second.itself()).await;

    story.profile()["adopt"] = true.into();
    std::fs::write(
        proxy.server.config_file().unwrap(),
        story.config.to_string(),
    )
    .unwrap();
    story.reaches(&second, "Retired").await;
    assert_eq!(
        (count(&story, &existing).await, count(&story, &first).await),
        (2, 2)
    );
}
