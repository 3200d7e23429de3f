//! Workloads and their pods, with the real controller manager.

use std::time::Duration;

use super::*;

const CONTROLLERS: &str =
    "--controllers=deployment,replicaset,statefulset,daemonset,job,garbagecollector";
const FAILURE: &str = "kubeveil.io/initializer-failure";
const KINDS: [(&str, &str, &str); 4] = [
    ("apps/v1", "deployments", "Deployment"),
    ("apps/v1", "statefulsets", "StatefulSet"),
    ("apps/v1", "daemonsets", "DaemonSet"),
    ("batch/v1", "jobs", "Job"),
];

fn config() -> Value {
    let workloads = [
        "deployments.apps",
        "statefulsets.apps",
        "daemonsets.apps",
        "jobs.batch",
    ];
    json!({"initializers": [
        {"name": A, "resources": workloads, "namespaceSelector": "waits=workloads"},
        {"name": A, "resources": ["pods"], "namespaceSelector": "waits=pods"},
    ]})
}

fn workload(api_version: &str, kind: &str, name: &str) -> Value {
    let mut object = deployment(name, 2)
        .with("apiVersion", api_version)
        .with("kind", kind);
    if kind == "Job" {
        let template = object["spec"]["template"]
            .take()
            .with("spec.restartPolicy", "Never");
        object["spec"] = json!({"template": template});
    }
    object
}

async fn namespace(cluster: &Cluster, waits: &str) -> Namespace {
    cluster
        .namespace_from(named(&unique("test")).labelled("waits", waits))
        .await
}

#[tokio::test]
async fn with_the_controller_manager_going_direct() {
    let cluster = Cluster::private(&[]).await;
    let (proxy, port) = serving(&cluster, config()).await;
    register(&cluster, &port, "/initializers", "waits", "Fail").await;
    cluster.create("/api/v1/nodes", named("node")).await;
    cluster
        .patch("/api/v1/nodes/node", json!({"spec": {"taints": null}}))
        .await;
    let ns = namespace(&cluster, "pods").await;
    until_called(&cluster, &ns, MARK).await;
    let _controllers =
        cluster.controller_manager(cluster.plane.apiserver().endpoint(), &[CONTROLLERS]);
    let kinds = KINDS.map(|kind| starts_no_pod_until_released(&cluster, &proxy, kind));
    tokio::join!(
        futures::future::join_all(kinds),
        refused_pods_do_not_loop(&cluster, &proxy, ns)
    );
}

#[tokio::test]
async fn with_the_controller_manager_behind_the_proxy() {
    let cluster = Cluster::private(&[]).await;
    let proxy = cluster.proxy(config()).await;
    let _controllers = cluster.controller_manager(proxy.endpoint(), &[CONTROLLERS]);
    tokio::join!(
        refused_pods_do_not_loop(&cluster, &proxy, namespace(&cluster, "pods").await),
        adopts_no_running_pod_until_released(&cluster, &proxy),
    );
}

async fn adopts_no_running_pod_until_released(cluster: &Cluster, proxy: &Api) {
    let ns = namespace(cluster, "workloads").await;
    let (sets, running) = (ns.path_in("apps/v1", "statefulsets"), ns.path("pods/db-0"));
    cluster
        .create(ns.pods(), pod("db-0").labelled("app", "db"))
        .await;
    let create = Request::post(&sets, &workload("apps/v1", "StatefulSet", "db"));
    let pending = proxy
        .json(create.query("includeUninitialized", "true"))
        .await;
    assert_eq!(
        proxy
            .send(Request::merge_patch(&running, &owned_by(&pending)))
            .await
            .status,
        403
    );

    proxy
        .patch(format!("{sets}/db"), json!({}).annotated(PENDING, ""))
        .await;
    eventually("the adoption", async || {
        same(
            &cluster.json(&running).await["metadata"]["ownerReferences"][0]["name"],
            "db",
        )
    })
    .await;
}

async fn starts_no_pod_until_released(
    cluster: &Cluster,
    proxy: &Api,
    (api_version, plural, kind): (&str, &str, &str),
) {
    let ns = namespace(cluster, "workloads").await;
    let collection = ns.path_in(api_version, plural);
    for name in ["refused", "released"] {
        // A list in the template is no trace of a pending owner.
        let object = workload(api_version, kind, name)
            .with("spec.template.metadata.annotations", json!({PENDING: ""}));
        let created = cluster.create(&collection, object).await;
        assert_eq!(created.annotation(PENDING), Some(A));
        let reference = json!({"apiVersion": api_version, "kind": kind, "name": name, "uid": created["metadata"]["uid"], "controller": true});
        let dependent = pod("early").with("metadata.ownerReferences", json!([reference]));
        let refusal = cluster.send(Request::post(ns.pods(), &dependent)).await;
        assert_eq!(refusal.status, 403);
        assert!(
            decode(&refusal)["message"]
                .as_str()
                .unwrap()
                .contains(&format!("{kind} {name:?}")),
            "{refusal:?}"
        );
    }
    let list = cluster.json(ns.pods()).await;
    let mut events = cluster
        .watch(Request::get(ns.pods()).at(list.version()))
        .await;
    assert_eq!(list["items"], json!([]));
    proxy
        .patch(
            format!("{collection}/refused"),
            json!({}).annotated(FAILURE, "no"),
        )
        .await;
    cluster.answers(format!("{collection}/refused"), 404).await;
    let mut release = json!({}).annotated(PENDING, "");
    // A Job's template cannot be changed.
    if kind != "Job" {
        release = release.with("spec.template.metadata.labels.initialized", "yes");
    }
    proxy.patch(format!("{collection}/released"), release).await;
    let first = events.next_change().await.object;
    assert_eq!(first.label("app"), Some("released"));
    assert!(
        kind == "Job" || first.label("initialized").is_some(),
        "{first}"
    );
}

async fn refused_pods_do_not_loop(cluster: &Cluster, proxy: &Api, ns: Namespace) {
    let mut events = cluster.watch(Request::get(ns.pods()).at("0")).await;
    cluster
        .create(ns.path_in("apps/v1", "deployments"), deployment("web", 3))
        .await;
    cluster
        .create(
            ns.path_in("batch/v1", "jobs"),
            workload("batch/v1", "Job", "job"),
        )
        .await;
    let mut born = 0;
    let refuse_all = async {
        loop {
            let event = events.next_change().await;
            if event.kind == "ADDED" {
                born += 1;
                assert_eq!(
                    event.object["spec"]["schedulingGates"],
                    json!([{"name": MARK}])
                );
                let path = ns.path(&format!("pods/{}", event.object.name()));
                proxy
                    .patch(
                        path,
                        json!({}).annotated(FAILURE, "the image is not signed"),
                    )
                    .await;
            }
        }
    };
    let kubectl = cluster.kubectl_with(cluster.kubeconfig(&cluster.plane.admin()));
    let backs_off = async {
        for (kind, words) in [
            ("replicasets", "FailedCreate"),
            ("replicasets", "is not signed"),
            ("jobs", "is not signed"),
        ] {
            eventually(words, async || {
                let described = kubectl
                    .run(format!("describe -n {} {kind}", ns.name))
                    .await
                    .stdout;
                described.contains(words).then_some(()).ok_or(described)
            })
            .await;
        }
        // A loop would make dozens in this time.
        tokio::time::sleep(Duration::from_secs(3)).await;
    };
    tokio::select! {
        () = refuse_all => {}
        () = backs_off => {}
    }
    assert!((2..=8).contains(&born), "{born} pods");
}

#[tokio::test]
async fn a_refused_owner_that_lingers_gets_no_pod() {
    let cluster = cluster().await;
    let ns = cluster.namespace().await;
    let rule = json!({"name": A, "resources": ["deployments.apps"], "objectSelector": ns.name});
    let (proxy, port) = serving(cluster, json!({"initializers": [rule]})).await;
    let collection = ns.path_in("apps/v1", "deployments");
    let owner = deployment("web", 1)
        .labelled(&ns.name, "")
        .annotated(PENDING, A)
        .labelled(MARK, "true")
        .with("metadata.finalizers", json!(["example.com/hold"]));
    let owner = cluster.create(&collection, owner).await;
    let path = format!("{collection}/web");
    proxy.patch(&path, json!({}).annotated(FAILURE, "no")).await;
    eventually("the refused owner to be un-hidden", async || {
        let stored = cluster.json(&path).await;
        stored.label(MARK).is_none().then_some(()).ok_or(stored)
    })
    .await;

    let reference = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "web", "uid": owner["metadata"]["uid"], "controller": true});
    let dependent = named("dependent").with("metadata.ownerReferences", json!([reference]));
    let apiserver = Api::new(&port, &Credential::Anonymous);
    for (resource, is_allowed) in [("pods", false), ("configmaps", true), ("pods", false)] {
        let review = review(resource, &ns.name, dependent.clone());
        let answer = apiserver.create("/initializers", review).await;
        assert_eq!(answer["response"]["allowed"], is_allowed, "{resource}");
    }
}
