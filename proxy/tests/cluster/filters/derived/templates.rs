//! Pod templates may not set a derived label, or their controller would lose track of its pods.

use crate::support::*;

const KEY: &str = "example.com/pid";

/// The field has no protobuf number here, so the controller manager gets its pods in JSON.
fn rules() -> Value {
    json!({"derivedLabels": [{"resources": ["pods"], "key": KEY, "field": "spec.hostPID"}]})
}

#[tokio::test]
async fn no_route_puts_a_derived_label_in_a_pod_template() {
    let cluster = cluster().await;
    let (ns, proxy) = (cluster.namespace().await, cluster.proxy(rules()).await);
    let template = json!({"spec": pod("a")["spec"]})
        .labelled("app", "a")
        .labelled(KEY, "x");
    let selector = json!({"matchLabels": {"app": "a"}});
    let of_apps = json!({"selector": selector, "template": template});
    let of_job = json!({"template": template.clone().with("spec.restartPolicy", "Never")});
    for (collection, field, content) in [
        (
            ns.path_in("apps/v1", "deployments"),
            "spec",
            of_apps.clone(),
        ),
        (
            ns.path_in("apps/v1", "replicasets"),
            "spec",
            of_apps.clone(),
        ),
        (
            ns.path_in("apps/v1", "statefulsets"),
            "spec",
            of_apps.clone(),
        ),
        (ns.path_in("apps/v1", "daemonsets"), "spec", of_apps),
        (ns.path_in("batch/v1", "jobs"), "spec", of_job.clone()),
        (
            ns.path_in("batch/v1", "cronjobs"),
            "spec",
            json!({"schedule": "@daily", "jobTemplate": {"spec": of_job}}),
        ),
        (
            ns.path("replicationcontrollers"),
            "spec",
            json!({"template": template}),
        ),
        (ns.path("podtemplates"), "template", template.clone()),
    ] {
        let create = Request::post(&collection, &named("a").with(field, content));
        let in_protobuf = cluster
            .send(create.clone().query("dryRun", "All").accept(PROTOBUF))
            .await;
        assert_eq!(in_protobuf.status, 201, "{in_protobuf:?}");
        for request in [
            Request::new(Method::POST, &collection).body(PROTOBUF, in_protobuf.body),
            create,
        ] {
            let refused = proxy.send(&request).await;
            assert!(
                refused.status == 422 && refused.text().contains("a template may not set it"),
                "{request}: {refused:?}"
            );
        }
    }
    let deployments = ns.path_in("apps/v1", "deployments");
    let (path, stored) = (
        format!("{deployments}/a"),
        proxy.create(&deployments, deployment("a", 1)).await,
    );
    let setting = json!({"spec": {"template": json!({}).labelled(KEY, "x")}});
    let operations = json!([{"op": "add", "path": "/spec/template/metadata/labels/example.com~1pid", "value": "x"}]);
    let whole = stored.with(
        "spec.template.metadata.labels",
        json!({"app": "a", KEY: "x"}),
    );
    for request in [
        Request::merge_patch(&path, &setting),
        Request::new(Method::PATCH, &path)
            .body("application/json-patch+json", operations.to_string()),
        Request::put(&path, &whole),
    ] {
        assert_eq!(proxy.send(&request).await.status, 422, "{request}");
    }
    // One that has it from before the rule can still be changed.
    cluster.patch(&path, setting).await;
    proxy
        .json(Request::put(
            &path,
            &proxy.json(&path).await.with("spec.replicas", 0),
        ))
        .await;
}

#[tokio::test]
async fn the_controller_manager_makes_no_pods_without_end() {
    let cluster = Cluster::private(&[]).await;
    let (ns, proxy) = (cluster.namespace().await, cluster.proxy(rules()).await);
    let replica_sets = ns.path_in("apps/v1", "replicasets");
    let mut runaway = deployment("runaway", 1).with("kind", "ReplicaSet");
    runaway["spec"]["selector"]["matchLabels"][KEY] = "true".into();
    runaway["spec"]["template"]["metadata"]["labels"][KEY] = "true".into();
    cluster.create(&replica_sets, runaway).await;
    let healthy = deployment("healthy", 2).with("spec.template.spec.hostPID", true);
    proxy
        .create(ns.path_in("apps/v1", "deployments"), healthy)
        .await;
    let _controllers =
        cluster.controller_manager(proxy.endpoint(), &["--controllers=deployment,replicaset"]);

    eventually("the ReplicaSet's pod to be refused", async || {
        let status = cluster.json(format!("{replica_sets}/runaway")).await["status"].to_string();
        same(status.contains("is derived by kubeveil"), true)
    })
    .await;
    eventually("the controller manager to count its two pods", async || {
        let deployment = cluster
            .json(ns.path_in("apps/v1", "deployments/healthy"))
            .await;
        same(deployment["status"]["replicas"].as_u64(), Some(2))
    })
    .await;
    assert_eq!(cluster.names(ns.pods()).await.len(), 2);
    assert_eq!(
        proxy
            .names(Request::get(ns.pods()).labels(format!("{KEY}=true")))
            .await
            .len(),
        2
    );
    assert_eq!(
        cluster.names(Request::get(ns.pods()).labels(KEY)).await,
        [""; 0]
    );
}
