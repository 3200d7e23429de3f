//! On the shared control plane, which has no lifecycle check of its own.

use futures::future::join_all;

use super::*;

async fn gated(config: Value) -> (Gate, Veil<'static>) {
    let cluster = cluster().await;
    let gate = Gate::to(cluster).await;
    let kubeconfig = cluster
        .plane
        .write_kubeconfig(gate.endpoint(), &cluster.plane.admin());
    let options = ProxyOptions {
        config: Some(config.to_string()),
        kubeconfig: Some(kubeconfig.unwrap()),
        ..ProxyOptions::default()
    };
    (gate, cluster.proxy_with(options).await)
}

fn apply(ns: &Namespace, name: &str) -> Request {
    Request::apply(
        ns.path(&format!("configmaps/{name}")),
        "test",
        &config_map(name),
    )
}

#[tokio::test]
async fn every_kind_of_write_is_answered_as_by_an_apiserver_that_checks_for_itself() {
    let ((gate, proxy), (stock, _turn)) = (gated(json!({})).await, stock().await);
    let pair = Pair {
        direct: (**stock).clone(),
        proxied: proxy.proxied.clone(),
    };
    let (missing, closing) = (
        Namespace::named(&unique("missing")),
        Namespace::named(&unique("closing")),
    );
    for api in [&**stock, &**cluster().await] {
        let held = named(&closing.name).with("spec.finalizers", ["example.com/held"]);
        api.create(NAMESPACES, held).await;
        api.delete(closing.itself()).await;
    }
    for (ns, status) in [(&missing, 404), (&closing, 403)] {
        let role = ns.path_in(RBAC, "roles/a");
        let generated = json!({"metadata": {"generateName": "a-"}});
        for create in [
            Request::post(ns.config_maps(), &config_map("a")),
            Request::post(ns.config_maps(), &generated),
            Request::post(ns.path_in("apps/v1", "deployments"), &deployment("web", 1)),
            apply(ns, "a"),
            Request::put(role, &named("a")),
        ] {
            assert_eq!(pair.agree(create, Either).await.status, status);
        }
    }
    for name in ["default", "kube-system", "kube-public"] {
        let delete = Request::delete(Namespace::named(name).itself()).query("dryRun", "All");
        assert_eq!(pair.agree(delete, Either).await.status, 403);
    }
    assert_eq!(
        gate.writes(),
        [""; 0],
        "no refused write reaches the apiserver"
    );

    let anonymous = proxy.called_by(&Credential::Anonymous);
    for ns in [&missing, &closing] {
        let create = Request::post(ns.config_maps(), &config_map("a"));
        assert!(
            anonymous
                .agree(create, Either)
                .await
                .status
                .is_client_error()
        );
        for not_a_create in [
            Request::put(ns.path("configmaps/a"), &config_map("a")),
            Request::merge_patch(ns.path("configmaps/a"), &json!({})),
            Request::post(ns.path("nonsense"), &named("a")),
        ] {
            assert_eq!(pair.agree(not_a_create, Either).await.status, 404);
        }
    }
}

#[tokio::test]
async fn a_create_follows_its_namespace_without_delay() {
    let (cluster, proxy) = shared().await;
    for _ in 0..15 {
        let ns = cluster.namespace().await;
        assert_eq!(proxy.send(apply(&ns, "early")).await.status, 201);
        proxy.delete(ns.itself()).await;
        assert_eq!(proxy.send(apply(&ns, "late")).await.status, 403);
    }
}

#[tokio::test]
async fn what_is_left_of_a_missing_namespace_can_only_be_deleted() {
    let ((cluster, proxy), ns) = (shared().await, Namespace::named(&unique("gone")));
    cluster.create(ns.config_maps(), config_map("a")).await;
    let patch = Request::merge_patch(ns.path("configmaps/a"), &json!({"data": null}));
    assert_refused(&proxy.send(patch).await, 404, "namespaces", "a patch");
    proxy.delete(ns.path("configmaps/a")).await;
}

#[tokio::test]
async fn a_frozen_namespace_takes_only_the_updates_that_clean_up() {
    let (gate, proxy) = gated(json!({"namespaces": {"freezeTerminating": true}})).await;
    let ns = cluster().await.namespace().await;
    let (collection, path) = (
        ns.path_in("apps/v1", "deployments"),
        ns.path_in("apps/v1", "deployments/a"),
    );
    let finalizers = [
        "example.com/a",
        "example.com/b",
        "example.com/c",
        "example.com/d",
    ];
    proxy
        .create(
            collection,
            deployment("a", 1).with("metadata.finalizers", finalizers),
        )
        .await;
    let stored = proxy.patch(&path, json!({"spec": {"replicas": 2}})).await;
    proxy.delete(ns.itself()).await;

    let patch = |kind: &str, body: Value| {
        Request::new(Method::PATCH, &path)
            .body(&format!("application/{kind}-patch+json"), body.to_string())
    };
    let (scale, sent) = (json!({"spec": {"replicas": 3}}), gate.writes().len());
    for update in [
        patch("merge", json!({}).labelled("a", "b")),
        patch("strategic-merge", scale.clone()),
        patch(
            "json",
            json!([{"op": "replace", "path": "/spec/replicas", "value": 3}]),
        ),
        Request::merge_patch(format!("{path}/scale"), &scale),
    ] {
        assert_refused(&proxy.send(&update).await, 403, "being terminated", update);
    }
    assert_eq!(gate.writes().len(), sent);
    for update in [
        Request::put(&path, &stored.clone().with("spec.replicas", 3)),
        Request::apply(&path, "test", &deployment("a", 3)).query("force", "true"),
    ] {
        assert_refused(&proxy.send(&update).await, 403, "being terminated", update);
    }

    let owner = json!([{"apiVersion": "v1", "kind": "Pod", "name": "p", "uid": "1"}]);
    let drop_b = json!({"metadata": {"$deleteFromPrimitiveList/finalizers": ["example.com/b"]}});
    let put = Request::put(&path, &stored.with("metadata.finalizers", &finalizers[1..]));
    for clean_up in [
        put.clone(),
        patch("strategic-merge", drop_b),
        patch(
            "json",
            json!([{"op": "remove", "path": "/metadata/finalizers/0"}]),
        ),
        patch("merge", json!({"metadata": {"ownerReferences": owner}})),
        Request::merge_patch(
            format!("{path}/status"),
            &json!({"status": {"replicas": 1}}),
        ),
    ] {
        proxy.json(clean_up).await;
    }
    assert_eq!(
        proxy.send(put).await.status,
        409,
        "a client that is behind reads again"
    );
    let left = proxy.json(&path).await;
    assert_eq!(left["metadata"]["finalizers"], json!(["example.com/d"]));
    assert_eq!(left["spec"]["replicas"], 2);
}

#[tokio::test]
async fn auto_provision_makes_one_namespace_and_only_for_a_real_create() {
    let (cluster, prefix) = (cluster().await, unique("ci"));
    let (gate, proxy) =
        gated(json!({"namespaces": {"autoProvision": [format!("{prefix}-*")]}})).await;
    let ns = Namespace::named(&format!("{prefix}-a"));
    let post = |ns: &Namespace, name: &str| Request::post(ns.config_maps(), &config_map(name));
    let patcher = cluster
        .user_with(None, &[rule("get patch", "configmaps")])
        .await;
    let (patcher, unprivileged) = (
        proxy.called_by(&patcher.credential),
        proxy.called_by(&cluster.user().credential),
    );
    for (caller, request, status) in [
        (&*proxy, post(&Namespace::named(&unique("typo")), "a"), 404),
        (&*proxy, post(&ns, "a").query("dryRun", "All"), 404),
        (
            &*proxy,
            Request::post(ns.path("nonsense"), &named("a")),
            404,
        ),
        (
            &*proxy,
            Request::put(ns.path("configmaps/a"), &config_map("a")),
            404,
        ),
        (&unprivileged, post(&ns, "a"), 403),
        (&patcher, apply(&ns, "a"), 404),
    ] {
        assert_eq!(caller.send(&request).await.status, status, "{request}");
    }
    assert!(!gate.writes().contains(&format!("POST {NAMESPACES}")));

    let creator = cluster
        .user_with(None, &[rule("create patch", "configmaps")])
        .await;
    let creator = proxy.called_by(&creator.credential);
    let creates = [
        post(&ns, "a"),
        post(&ns, "b"),
        post(&ns, "c"),
        apply(&ns, "d"),
    ];
    for reply in join_all(creates.map(|it| creator.send(it))).await {
        assert_eq!(reply.status, 201, "{reply:?}");
    }
    assert_eq!(cluster.json(ns.itself()).await["status"]["phase"], "Active");
    assert_eq!(cluster.names(ns.config_maps()).await, ["a", "b", "c", "d"]);
}
