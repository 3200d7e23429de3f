//! Which new objects wait, and for whom.

use super::*;

#[tokio::test]
async fn every_kind_of_create_is_marked_in_the_write_that_stores_it() {
    let (cluster, proxy, ns) = setup().await;
    let maps = ns.config_maps();
    let start = cluster.json(&maps).await;
    let mut stored = cluster.watch(Request::get(&maps).at(start.version())).await;
    let yaml = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: yaml}\ndata: {key: value}";
    let generated = config_map("").with("metadata.generateName", "generated-");
    for create in [
        Request::post(&maps, &config_map("json")),
        Request::new(Method::POST, &maps).body("application/yaml", yaml),
        in_protobuf(cluster, &maps, &config_map("protobuf")).await,
        Request::post(&maps, &generated),
        Request::apply(
            ns.path("configmaps/applied"),
            "helm",
            &config_map("applied"),
        ),
    ] {
        let created = expect(proxy, aware(create.query("fieldValidation", "Strict")), 202).await;
        assert_eq!(
            created["metadata"]["initializers"],
            json!({"pending": entries(&[A, B])})
        );
        let first = stored.expect("ADDED", created.name()).await;
        assert_eq!(waits_for(&first), Some(BOTH));
        assert_eq!(first["data"], json!({"key": "value"}));
    }

    let lease = ns.path_in("coordination.k8s.io/v1", "leases/put");
    expect(proxy, aware(Request::put(&lease, &named("put"))), 202).await;
    assert_eq!(waits_for(&cluster.json(&lease).await), Some(BOTH));
}

#[tokio::test]
async fn a_dry_run_shows_the_marks_and_neither_blocks_nor_stores() {
    let (cluster, proxy, ns) = setup().await;
    let (path, object) = (ns.path("configmaps/x"), config_map("x"));
    for create in [
        Request::post(ns.config_maps(), &object),
        Request::apply(&path, "m", &object),
    ] {
        let shown = expect(proxy, create.query("dryRun", "All"), 201).await;
        assert_eq!(waits_for(&shown), Some(BOTH));
    }
    expect(cluster, &path, 404).await;
}

#[tokio::test]
async fn an_own_list_replaces_that_of_the_rules_and_an_empty_one_opts_out() {
    let (cluster, proxy, ns) = setup().await;
    let q = "q.example.com";
    let own = [
        (field(&[q]), Some(q)),
        (list(q), Some(q)),
        (field(&[]), None),
        (list(""), None),
    ];
    for (marks, expected) in own {
        let name = unique("own");
        let create = Request::post(ns.config_maps(), &marks.with("metadata.name", &*name));
        let status = if expected.is_some() { 202 } else { 201 };
        expect(
            proxy,
            aware(create.query("fieldValidation", "Strict")),
            status,
        )
        .await;
        let stored = cluster.json(ns.path(&format!("configmaps/{name}"))).await;
        assert_eq!(waits_for(&stored), expected);
    }

    let without_rule = field(&[q]).with("metadata.name", "x");
    let created = expect(
        proxy,
        Request::post(ns.path("serviceaccounts"), &without_rule),
        201,
    )
    .await;
    assert_eq!(waits_for(&created), None);
}

#[tokio::test]
async fn bad_marks_get_422_with_the_cause_and_nothing_is_stored() {
    let (cluster, proxy, ns) = setup().await;
    let existing = create_pending(proxy, ns.config_maps(), config_map("existing")).await;
    let before = cluster.json(&existing).await;
    let with =
        |path: &str, value: Value| json!({}).with(&format!("metadata.initializers{path}"), value);
    let short = r#"metadata.initializers.pending[0].name: Invalid value: "x": should be a domain with at least three segments separated by dots"#;
    let success =
        r#"metadata.initializers.result.status: Invalid value: "Success": must be 'Failure'"#;
    for (marks, cause) in [
        (field(&["x"]), short),
        (list("x"), "three segments"),
        (list("a.example.com,,b.example.com"), "three segments"),
        (list("A_.example.com"), "lower case"),
        (list(&[A; 300].join(",")), "at most 256"),
        (json!({}).annotated(PENDING, json!([A])), "must be a string"),
        (with("", json!("a")), "must be an object"),
        (with(".pending", json!(A)), "must be a list"),
        (
            with(".pending", json!([A])),
            "must be an object with a name",
        ),
        (with(".pendng", json!([])), "pendng"),
        (field(&[A]).annotated(PENDING, B), "contradicts"),
        (with(".result", json!({"status": "Success"})), success),
        (with(".result", json!({"code": "403"})), "must be a Status"),
        (
            with(".result", json!({"code": 409})).annotated(FAILURE, "no"),
            "contradicts",
        ),
        (json!({}).annotated(FAILURE, ""), "must be a message"),
    ] {
        let create = Request::post(
            ns.config_maps(),
            &marks.clone().with("metadata.name", "new"),
        );
        refused(proxy, aware(create), 422, cause).await;
        refused(proxy, Request::merge_patch(&existing, &marks), 422, cause).await;
    }
    let born_refused = with(".result", json!({"status": "Failure"})).with("metadata.name", "new");
    refused(
        proxy,
        aware(Request::post(ns.config_maps(), &born_refused)),
        422,
        "new object",
    )
    .await;
    assert_eq!(
        cluster.json(ns.config_maps()).await["items"][0]["metadata"],
        before["metadata"]
    );
    assert_eq!(cluster.names(ns.config_maps()).await, ["existing"]);
}

/// The list that a create of `object` would get.
async fn would_wait(proxy: &Api, collection: impl Into<String>, object: Value) -> Option<String> {
    let shown = expect(
        proxy,
        Request::post(collection, &object).query("dryRun", "All"),
        201,
    )
    .await;
    waits_for(&shown).map(str::to_owned)
}

#[tokio::test]
async fn selectors_and_exemptions_choose_the_initializers() {
    let cluster = cluster().await;
    let (plain, exempt) = (cluster.namespace().await, cluster.namespace().await);
    let proxy = cluster.proxy(json!({"initializers": [
        {"name": A, "resources": ["ConfigMaps", "namespaces"], "namespaceSelector": "team=a"},
        {"name": B, "resources": ["configmaps"], "objectSelector": "app", "exemptNamespaces": [exempt.name]},
    ]})).await;
    let team = cluster
        .namespace_from(named(&unique("team")).labelled("team", "a"))
        .await;
    let (bare, app) = (config_map("x"), config_map("x").labelled("app", "web"));
    for (collection, object, expected) in [
        (plain.config_maps(), &bare, None),
        (plain.config_maps(), &app, Some(B)),
        (exempt.config_maps(), &app, None),
        (team.config_maps(), &bare, Some(A)),
        (team.config_maps(), &app, Some(BOTH)),
        ("/api/v1/namespaces".to_owned(), &named("x"), None),
        (
            "/api/v1/namespaces".to_owned(),
            &named("x").labelled("team", "a"),
            Some(A),
        ),
    ] {
        let list = would_wait(&proxy, &collection, object.clone()).await;
        assert_eq!(list.as_deref(), expected, "{collection} {object}");
    }
}

#[tokio::test]
async fn a_wildcard_passes_over_what_a_cluster_needs_to_run() {
    let cluster = cluster().await;
    let ns = cluster.namespace().await;
    let proxy = cluster
        .proxy(json!({"initializers": [{"name": A, "resources": ["*"]}]}))
        .await;
    let (x, secrets) = (named("x"), ns.path("secrets"));
    assert_eq!(
        would_wait(&proxy, &secrets, x.clone()).await.as_deref(),
        Some(A)
    );

    let release = x.clone().with("type", "helm.sh/release.v1");
    let mirror = pod("x")
        .annotated("kubernetes.io/config.mirror", "1")
        .with("spec.nodeName", "n");
    let review = json!({"spec": {"resourceAttributes": {"verb": "get"}}});
    let definition = named("things.wildcard.example.com").with("spec", json!({
        "group": "wildcard.example.com", "scope": "Cluster",
        "names": {"plural": "things", "kind": "Thing"},
        "versions": [{"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}}],
    }));
    let webhooks = "/apis/admissionregistration.k8s.io/v1";
    for (collection, object) in [
        (secrets.clone(), release.clone()),
        (ns.pods(), mirror),
        (Namespace::named("kube-system").config_maps(), x.clone()),
        (ns.path_in("coordination.k8s.io/v1", "leases"), x.clone()),
        (
            ns.path("events"),
            x.clone().with("involvedObject.namespace", &*ns.name),
        ),
        (
            ns.path_in("rbac.authorization.k8s.io/v1", "roles"),
            x.clone(),
        ),
        ("/api/v1/nodes".to_owned(), named(&unique("node"))),
        (Crd::DEFINITIONS.to_owned(), definition),
        (
            format!("{webhooks}/mutatingwebhookconfigurations"),
            x.clone(),
        ),
        (
            format!("{webhooks}/validatingwebhookconfigurations"),
            x.clone(),
        ),
        (
            "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews".to_owned(),
            review,
        ),
    ] {
        assert_eq!(
            would_wait(&proxy, &collection, object).await,
            None,
            "{collection}"
        );
    }
    let from_helm = in_protobuf(cluster, &secrets, &release).await;
    assert_eq!(
        waits_for(&expect(&proxy, aware(from_helm), 201).await),
        None
    );

    cluster.create(ns.path("serviceaccounts"), x).await;
    let token = Request::post(ns.path("serviceaccounts/x/token"), &json!({"spec": {}}));
    assert_eq!(waits_for(&expect(&proxy, token, 201).await), None);

    // The reconciler finds the resources by itself.
    let failed = named("failed")
        .labelled(MARK, "true")
        .annotated(FAILURE, "no");
    cluster.create(&secrets, failed).await;
    cluster.answers(ns.path("secrets/failed"), 404).await;
}

#[tokio::test]
async fn check_names_the_line_of_a_bad_rule() {
    let cluster = cluster().await;
    for (line, cause) in [
        ("name: short.example", "three segments"),
        ("name: profiles.kubeveil.io", "own domain"),
        ("resources: [pods/status]", "must not specify subresources"),
        ("exemptNamespaces: [kube-*]", "no name of a namespace"),
    ] {
        let config = format!("initializers:\n  - timeout: 1m\n    {line}\n");
        let file = cluster.file(&unique("rules"), config);
        let error = kubeveil(&["check", "--config", file.to_str().unwrap()])
            .await
            .failed();
        assert!(error.contains(cause) && error.contains("line 3"), "{error}");
    }
}

#[tokio::test]
async fn of_applies_that_race_for_a_name_one_creates_and_none_releases() {
    let (cluster, proxy, ns) = setup().await;
    let path = ns.path("configmaps/x");
    let apply = aware(Request::apply(&path, "helm", &config_map("x")));
    let replies = futures::future::join_all((0..4).map(|_| proxy.send(&apply))).await;
    let mut codes: Vec<_> = replies.iter().map(|it| it.status.as_u16()).collect();
    codes.sort_unstable();
    assert_eq!(codes, [200, 200, 200, 202], "{replies:?}");
    assert_eq!(waits_for(&cluster.json(&path).await), Some(BOTH));
}
