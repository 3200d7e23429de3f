//! A namespace joins a project by its display name.

use super::*;

const PROJECT_ID: &str = "field.cattle.io/projectId";

/// With the projects Blue (`p-1`) and Red (`p-2`).
pub(super) async fn scenario() -> Scenario {
    let scenario = Scenario::new("projects").await;
    add_project(&scenario, "p-1", "Blue").await;
    add_project(&scenario, "p-2", "Red").await;
    scenario
}

async fn add_project(scenario: &Scenario, id: &str, shown: &str) {
    let spec = json!({"displayName": shown, "group": format!("{id}-members")});
    scenario.add("Project", named(id).with("spec", spec)).await;
}

pub(super) fn joining(ns: &Namespace, project: &str) -> Value {
    namespace_object(ns).labelled("project", project)
}

pub(super) fn members(ns: &Namespace) -> String {
    ns.path_in(RBAC, "rolebindings/project-members")
}

pub(super) fn outside(scenario: &Scenario, ns: &Namespace) -> String {
    scenario
        .home
        .path(&format!("configmaps/member-{}", ns.name))
}

#[tokio::test]
async fn a_namespace_is_labelled_in_its_first_write_and_hidden_until_its_objects_exist() {
    let scenario = scenario().await;
    let (proxy, cluster, ns) = (scenario.proxy().await, scenario.cluster, scenario.ns("a"));
    scenario.gate.allow(1);
    let create = Request::post(
        NAMESPACES,
        &joining(&ns, "Blue").annotated(PROJECT_ID, "forged"),
    );
    let meanwhile = async {
        let first = decode(&cluster.answers(ns.itself(), 200).await);
        let id = format!("{}:p-1", scenario.home.name);
        assert_eq!(
            (first.annotation(PROJECT_ID), first.label("project-id")),
            (Some(&*id), Some("p-1"))
        );
        assert!(!proxy.names(NAMESPACES).await.contains(&ns.name));
        assert!(!scenario.exists(members(&ns)).await);
        eventually("a held write", async || {
            same(scenario.gate.holds_a_write(), true)
        })
        .await;
        // A new configuration drops the write that is being held.
        scenario.gate.allow(1000);
        let changed = scenario
            .config
            .clone()
            .with("namespaces.freezeTerminating", true);
        std::fs::write(proxy.server.config_file().unwrap(), changed.to_string()).unwrap();
    };
    let (reply, ()) = tokio::join!(proxy.send(create.query("timeout", "55s")), meanwhile);
    let created = decode(&reply);
    assert_eq!(
        (reply.status.as_u16(), created.label(HIDDEN)),
        (201, None),
        "{reply:?}"
    );
    assert!(reply.header("warning").contains(PROJECT_ID) && has_finalizer(&created));
    assert_eq!(
        cluster.json(members(&ns)).await["subjects"][0]["name"],
        "p-1-members"
    );
    assert!(scenario.exists(outside(&scenario, &ns)).await);
    assert!(proxy.names(NAMESPACES).await.contains(&ns.name));
    scenario.reports(&ns.name, "Ready").await;

    let generated = json!({"metadata": {"generateName": format!("{}-", scenario.id)}});
    let generated = proxy
        .create(NAMESPACES, generated.labelled("project", "Red"))
        .await;
    assert_eq!(generated.label("project-id"), Some("p-2"));
    assert!(
        scenario
            .exists(members(&Namespace::named(generated.name())))
            .await
    );
}

#[tokio::test]
async fn a_lookup_never_guesses_and_needs_the_verb_on_every_route() {
    let scenario = scenario().await;
    add_project(&scenario, "p-3", "Twin").await;
    add_project(&scenario, "p-4", "Twin").await;
    let (proxy, cluster, ns) = (scenario.proxy().await, scenario.cluster, scenario.ns("a"));
    let only_blue = rule("get", &format!("projects.{}.example.com", scenario.id))
        .with("resourceNames", ["p-1"]);
    let rights = [
        rule("get create update patch", "namespaces namespaces/status"),
        only_blue,
    ];
    let user = proxy.called_by(&cluster.user_with(None, &rights).await.credential);
    let twins = format!("{0}/p-3, {0}/p-4", scenario.home.name);
    for (caller, object, status, words) in [
        (&*proxy, joining(&ns, "Twin"), 422, &*twins),
        (
            &*proxy,
            joining(&ns, "Blu"),
            422,
            "the candidates are \"Blue\"",
        ),
        (&*proxy, namespace_object(&ns), 422, "undefined"),
        (&user, joining(&ns, "Red"), 403, "cannot get"),
    ] {
        for create in [
            Request::post(NAMESPACES, &object),
            Request::apply(ns.itself(), "git", &object),
        ] {
            assert_refused(&caller.send(&create).await, status, words, &object);
        }
    }
    let miss = user
        .send(Request::post(NAMESPACES, &joining(&ns, "Blu")))
        .await;
    assert!(
        miss.status == 422 && !miss.text().contains("Red"),
        "{miss:?}"
    );
    assert_eq!(scenario.gate.writes(), [""; 0]);

    let apply = |object: &Value| Request::apply(ns.itself(), "git", object);
    let stored = user.json(apply(&joining(&ns, "Blue"))).await;
    let patch = |kind: &str, body: Value| {
        Request::new(Method::PATCH, ns.itself())
            .body(&format!("application/{kind}-patch+json"), body.to_string())
    };
    let red = json!({}).labelled("project", "Red");
    for relabel in [
        apply(&joining(&ns, "Red")),
        Request::put(ns.itself(), &joining(&ns, "Red")),
        patch("merge", red.clone()),
        patch("strategic-merge", red.clone()),
        patch(
            "json",
            json!([{"op": "replace", "path": "/metadata/labels/project", "value": "Red"}]),
        ),
        Request::merge_patch(ns.path("status"), &red),
    ] {
        assert_refused(&user.send(&relabel).await, 403, "cannot get", relabel);
    }
    for tampering in [
        apply(&joining(&ns, "Blue")),
        Request::put(ns.itself(), &joining(&ns, "Blue")),
        patch(
            "merge",
            json!({})
                .annotated(PROJECT_ID, "x:p-2")
                .annotated(STATUSES, "{}"),
        ),
        patch("strategic-merge", json!({}).annotated("$patch", "replace")),
        patch(
            "json",
            json!([{"op": "remove", "path": "/metadata/annotations"}]),
        ),
        patch(
            "json",
            json!([{"op": "move", "from": "/metadata/annotations", "path": "/metadata/initializersX"}]),
        ),
        // Without the step through `initializers`, the copy would leave the value as it is.
        patch(
            "json",
            json!([
                {"op": "add", "path": "/x", "value": ["p-1", "p-2"]},
                {"op": "move", "from": "/x/0", "path": "/metadata/initializers"},
                {"op": "remove", "path": "/metadata/initializers"},
                {"op": "copy", "from": "/x/0", "path": "/metadata/labels/project-id"},
                {"op": "remove", "path": "/x"},
            ]),
        ),
    ] {
        let after = user.json(&tampering).await;
        assert_eq!(
            after["metadata"]["annotations"], stored["metadata"]["annotations"],
            "{tampering}"
        );
        assert_eq!(after.label("project-id"), Some("p-1"), "{tampering}");
    }

    let moved = proxy.json(apply(&joining(&ns, "Red"))).await;
    assert_eq!(moved.label("project-id"), Some("p-2"));
    eventually("the members of Red", async || {
        same(
            &cluster.json(members(&ns)).await["subjects"][0]["name"],
            &json!("p-2-members"),
        )
    })
    .await;
    // This bypassed the proxy's check of rights, so the controller does not follow.
    cluster
        .patch(ns.itself(), json!({}).labelled("project", "Blue"))
        .await;
    assert_eq!(
        scenario.reaches(&ns, "Failed").await.label("project-id"),
        Some("p-2")
    );
}

#[tokio::test]
async fn only_adopt_applies_a_profile_to_namespaces_from_elsewhere() {
    let mut scenario = scenario().await;
    scenario.profile()["selector"] = "project".into();
    scenario.profile()["lookups"]["project"]["requireVerb"].take();
    let (cluster, [old, direct, unselected, own]) = (
        scenario.cluster,
        ["old", "direct", "no", "own"].map(|it| scenario.ns(it)),
    );
    cluster.create(NAMESPACES, joining(&old, "Blue")).await;
    let proxy = scenario.proxy().await;
    proxy
        .create(NAMESPACES, namespace_object(&unselected))
        .await;
    proxy.create(NAMESPACES, joining(&own, "Blue")).await;
    assert_eq!(cluster.json(old.itself()).await.annotation(STATUSES), None);

    scenario.profile()["adopt"] = true.into();
    scenario.profile()["objects"].as_array_mut().unwrap().pop();
    std::fs::write(
        proxy.server.config_file().unwrap(),
        scenario.config.to_string(),
    )
    .unwrap();
    assert_eq!(
        scenario.reaches(&old, "Ready").await.label("project-id"),
        Some("p-1")
    );
    cluster.create(NAMESPACES, joining(&direct, "Red")).await;
    assert_eq!(
        scenario.reaches(&direct, "Ready").await.label("project-id"),
        Some("p-2")
    );
    assert!(scenario.exists(members(&old)).await && scenario.exists(members(&direct)).await);
    assert_eq!(
        cluster.json(unselected.itself()).await.annotation(STATUSES),
        None
    );

    // Long before the next resync.
    cluster.delete(members(&old)).await;
    cluster.answers(members(&old), 200).await;

    // What left the profile is removed, and with it the need for a finalizer.
    cluster.answers(outside(&scenario, &own), 404).await;
    eventually("the finalizer to go", async || {
        same(has_finalizer(&cluster.json(own.itself()).await), false)
    })
    .await;
}

#[tokio::test]
async fn adopt_follows_no_lookup_whose_verb_was_not_checked() {
    let mut scenario = scenario().await;
    scenario.profile()["adopt"] = true.into();
    let (proxy, cluster) = (scenario.proxy().await, scenario.cluster);
    let [moved, direct] = ["moved", "direct"].map(|it| scenario.ns(it));
    proxy.create(NAMESPACES, joining(&moved, "Blue")).await;
    cluster
        .patch(moved.itself(), json!({}).labelled("project", "Red"))
        .await;
    cluster.create(NAMESPACES, joining(&direct, "Red")).await;
    for (ns, project) in [(&moved, Some("p-1")), (&direct, None)] {
        assert_eq!(
            scenario.reaches(ns, "Failed").await.label("project-id"),
            project
        );
    }
    // Someone who holds the verb labels it through the proxy.
    proxy
        .patch(moved.itself(), json!({}).labelled("project", "Blue"))
        .await;
    scenario.reaches(&moved, "Ready").await;
}

#[tokio::test]
async fn a_secret_that_is_written_with_string_data_is_restored() {
    let mut scenario = scenario().await;
    let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "login"}, "stringData": {"user": "ann"}});
    scenario.profile()["objects"] = json!([secret]);
    scenario
        .rights
        .push(rule("get list watch create patch delete", "secrets"));
    let (proxy, cluster, ns) = (scenario.proxy().await, scenario.cluster, scenario.ns("a"));
    proxy.create(NAMESPACES, joining(&ns, "Blue")).await;
    let path = ns.path("secrets/login");
    cluster
        .patch(&path, json!({"stringData": {"user": "eve"}}))
        .await;
    eventually("the Secret", async || {
        same(&cluster.json(&path).await["data"]["user"], "YW5u")
    })
    .await;
}

#[tokio::test]
async fn helm_kubectl_and_auto_provision_land_in_a_finished_namespace() {
    let mut scenario = scenario().await;
    scenario.profile()["lookups"]["project"]["equals"] = "Blue".into();
    scenario.config["namespaces"]["autoProvision"] = json!([scenario.ns("auto").name]);
    scenario.rights.push(rule("create", "namespaces"));
    let (proxy, [helm, typed, auto]) = (
        scenario.proxy().await,
        ["helm", "typed", "auto"].map(|it| scenario.ns(it)),
    );
    let chart = scenario.cluster.plane.scratch().unique("chart");
    std::fs::create_dir_all(chart.join("templates")).unwrap();
    std::fs::write(
        chart.join("Chart.yaml"),
        "apiVersion: v2\nname: app\nversion: 1.0.0",
    )
    .unwrap();
    std::fs::write(
        chart.join("templates/app.yaml"),
        config_map("app").to_string(),
    )
    .unwrap();
    let kubectl = proxy.kubectl();
    let mut install = tokio::process::Command::new(kubeveil_local::helm().unwrap());
    install
        .args(["install", "--create-namespace", "-n", &helm.name, "app"])
        .arg(&chart);
    install
        .env("KUBECONFIG", &kubectl.kubeconfig)
        .env("HOME", chart.with_extension("home"));
    run(&mut install, "").await.ok();

    // kubectl sends this one in protobuf.
    kubectl
        .run(format!("create namespace {}", typed.name))
        .await
        .ok();
    proxy.create(typed.config_maps(), config_map("app")).await;
    let creates = ["app", "other"].map(|name| proxy.create(auto.config_maps(), config_map(name)));
    futures::future::join_all(creates).await;

    for ns in [helm, typed, auto] {
        let mut versions = Vec::new();
        for path in [members(&ns), ns.path("configmaps/app")] {
            versions.push(
                scenario
                    .cluster
                    .json(path)
                    .await
                    .version()
                    .parse::<u64>()
                    .unwrap(),
            );
        }
        assert!(
            versions.is_sorted(),
            "{}: the profile's objects come first",
            ns.name
        );
    }
}
