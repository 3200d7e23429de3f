//! What a rule leaves alone unless it says otherwise.

use super::*;

async fn waits(api: &Api, collection: &str, object: Value) -> bool {
    let create = aware(Request::post(collection, &object)).query("dryRun", "All");
    api.json(create).await.label(MARK).is_some()
}

#[tokio::test]
async fn a_list_of_exempt_namespaces_adds_to_kube_system() {
    let cluster = cluster().await;
    let (crd, own) = (cluster.crd().await, cluster.namespace().await);
    let rule = json!({"name": A, "resources": [crd.resource], "exemptNamespaces": [own.name]});
    for (rule, includes) in [
        (rule.clone(), false),
        (rule.with("includeKubeSystem", true), true),
    ] {
        let proxy = cluster.proxy(json!({"initializers": [rule]})).await;
        for (name, expected) in [
            (&*own.name, false),
            ("default", true),
            ("kube-system", includes),
        ] {
            let collection = crd.within(&Namespace::named(name));
            assert_eq!(
                waits(&proxy, &collection, crd.object("a")).await,
                expected,
                "{name}"
            );
        }
    }
}

#[tokio::test]
async fn a_list_of_viewers_adds_to_the_controller_manager() {
    let cluster = cluster().await;
    let ns = cluster.namespace().await;
    let viewer = cluster.user_with(Some(&ns), &[rule("list", "pods")]).await;
    let config = rules().with(
        "showUninitializedTo",
        [json!({"user": viewer.name, "resources": ["pods"]})],
    );
    let proxy = cluster.proxy(&config).await;
    create_pending(&proxy, ns.pods(), pod("a")).await;
    let manager = cluster.plane.user("system:kube-controller-manager");
    for caller in [&viewer.credential, &manager] {
        assert_eq!(proxy.called_by(caller).names(ns.pods()).await, ["a"]);
    }
    let hiding = cluster
        .proxy(config.with("hideUninitializedFromControllerManager", true))
        .await;
    assert_eq!(hiding.called_by(&manager).names(ns.pods()).await, [""; 0]);
}

#[tokio::test]
async fn a_wildcard_that_selects_namespaces_holds_no_cluster_scoped_object_that_it_does_not_name() {
    // It would time out the pending objects of other tests.
    let cluster = Cluster::private(&[]).await;
    let ns = cluster
        .namespace_from(named("chosen").labelled("wait", "yes"))
        .await;
    let rule = json!({"name": A, "resources": ["*", "priorityclasses.scheduling.k8s.io"], "namespaceSelector": "wait=yes"});
    let proxy = cluster.proxy(json!({"initializers": [rule]})).await;
    let spec = json!({"group": "example.com", "version": "v1", "groupPriorityMinimum": 1, "versionPriority": 1});
    let service = named("v1.example.com").with("spec", spec);
    assert!(
        !waits(
            &proxy,
            "/apis/apiregistration.k8s.io/v1/apiservices",
            service
        )
        .await
    );
    assert!(
        waits(
            &proxy,
            "/apis/scheduling.k8s.io/v1/priorityclasses",
            named("a")
        )
        .await
    );
    assert!(waits(&proxy, &ns.config_maps(), config_map("a")).await);
}
