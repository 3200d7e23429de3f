//! kubectl, Helm, the Python client and kube-rs each do a day's work with all filters on, beside a
//! controller manager that goes through the proxy too.

use std::pin::pin;

use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, PostParams};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::runtime::watcher::{self, Event};
use kube::{Config, ResourceExt};

use crate::support::*;

const HERE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cluster/clients");
const TEAM: &str = "example.com/team";
const RULES: &str = r#"
derivedLabels:
  - {resources: [configmaps, deployments.apps, pods], key: example.com/team, namespaceLabel: team}
  - {resources: [deployments.apps], key: example.com/replicas, field: spec.replicas}
initializers:
  - {name: stamp.example.com, resources: [configmaps, deployments.apps], namespaceSelector: team}
namespaces:
  freezeTerminating: true
  autoProvision: ["day-*"]
  profiles:
    - name: day
      names: ["day-*"]
      labels: {team: "{{ namespace.metadata.name }}"}
      objects: [{apiVersion: v1, kind: ServiceAccount, metadata: {name: runner}}]
"#;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn four_clients_do_a_days_work_with_all_filters_on() {
    let cluster = Cluster::private(&[]).await;
    let proxy = cluster.proxy(RULES).await;
    let controllers = "--controllers=deployment,replicaset,garbagecollector,namespace";
    let _controllers = cluster.controller_manager(proxy.endpoint(), &[controllers]);
    let work = async {
        kubectl(&cluster, &proxy).await;
        tokio::join!(helm(&proxy), python(&proxy), kube_rs(&proxy))
    };
    tokio::select! {
        _ = work => {}
        () = initialize(&proxy, "/api/v1", "configmaps") => {}
        () = initialize(&proxy, "/apis/apps/v1", "deployments") => {}
    }
}

/// Stamps and releases every pending object, for ever.
pub async fn initialize(proxy: &Api, group: &str, plural: &str) {
    let pending = Request::get(format!("{group}/{plural}")).labels("kubeveil.io/uninitialized");
    let done = (json!({}).annotated("initialized", "yes"))
        .annotated("kubeveil.io/pending-initializers", Value::Null);
    loop {
        let mut watch = proxy.watch(pending.clone().at("0")).await.watch;
        while let Some(event) = watch.next().await.unwrap() {
            let (object, name) = (&event["object"], event["object"].name());
            if event["type"] == "ADDED" {
                let namespace = object["metadata"]["namespace"].as_str().unwrap();
                let path = format!("{group}/namespaces/{namespace}/{plural}/{name}");
                proxy.patch(path, done.clone()).await;
            }
        }
    }
}

async fn kubectl(cluster: &Cluster, proxy: &Veil<'_>) {
    let (kubectl, ns) = (proxy.kubectl(), Namespace::named("day-kubectl"));
    let pipe = async |line: &str, input: &str| {
        kubectl
            .pipe(format!("-n {} {line}", ns.name), input)
            .await
            .ok()
    };
    let run = async |line: &str| pipe(line, "").await;
    // Its body is protobuf, and that of an apply is YAML.
    run("create namespace day-kubectl").await;
    assert_eq!(
        run("get serviceaccounts -o name").await,
        "serviceaccount/runner\n"
    );
    run("create configmap settings --from-literal=key=old").await;
    pipe(
        "apply --server-side -f -",
        &deployment("web", 1).to_string(),
    )
    .await;
    let yaml = "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: applied\ndata:\n  key: old\n";
    pipe("apply -f -", yaml).await;
    assert!(pipe("apply -f -", yaml).await.contains("unchanged"));
    pipe("apply -f -", &yaml.replace("old", "new")).await;
    let stamps =
        run("get configmaps,deployments -o jsonpath={.items[*].metadata.annotations.initialized}");
    assert_eq!(stamps.await, "yes yes yes");

    let shown = run("get configmap settings -o yaml").await;
    assert!(shown.contains("example.com/team: day-kubectl"), "{shown}");
    pipe("replace -f -", &shown.replace("key: old", "key: new")).await;
    run("label configmap settings tier=web").await;
    let stored = cluster.json(ns.path("configmaps/settings")).await;
    assert_eq!(stored["data"]["key"], "new");
    assert_eq!(stored["metadata"]["labels"], json!({"tier": "web"}));

    run("scale deployment web --replicas=2").await;
    run("wait deployment/web --for=jsonpath={.status.replicas}=2 --timeout=60s").await;
    let pods = run("get pods -A --no-headers -l example.com/team=day-kubectl").await;
    assert_eq!(pods.lines().count(), 2, "{pods}");
    assert_eq!(
        run("get deployments -o name -l example.com/replicas=2").await,
        "deployment.apps/web\n"
    );
    assert!(run("describe deployment web").await.contains("2 desired"));
    run("delete deployment web --cascade=foreground").await;
    run("delete configmaps -l example.com/team=day-kubectl").await;
    assert_eq!(run("get configmaps,pods,replicasets -o name").await, "");
    run("delete namespace day-kubectl").await;
    assert_eq!(cluster.send(ns.itself()).await.status, 404);
}

async fn helm(proxy: &Veil<'_>) {
    let (kubectl, ns) = (proxy.kubectl(), Namespace::named("day-helm"));
    let program = tokio::task::spawn_blocking(kubeveil_local::helm)
        .await
        .unwrap()
        .unwrap();
    let helm = async |line: &str| {
        let mut command = kubectl.client(&program);
        command
            .current_dir(HERE)
            .args(line.split(' '))
            .args(["-n", &ns.name, "--wait"]);
        run(&mut command, "").await.ok()
    };
    for (line, greeting) in [
        ("install shop ./chart --create-namespace", "hello"),
        ("upgrade shop ./chart --set greeting=goodbye", "goodbye"),
        ("rollback shop 1", "hello"),
    ] {
        helm(line).await;
        let shop = proxy.json(ns.path("configmaps/shop")).await;
        assert_eq!(shop["data"]["greeting"], greeting);
        assert_eq!(shop.annotation("initialized"), Some("yes"));
        assert_eq!(shop.label(TEAM), Some("day-helm"));
    }
    helm("uninstall shop").await;
    for collection in [ns.config_maps(), ns.path_in("apps/v1", "deployments")] {
        assert_eq!(proxy.names(collection).await, [""; 0]);
    }
}

async fn python(proxy: &Veil<'_>) {
    let kubectl = proxy.kubectl();
    let mut python = tokio::task::spawn_blocking(move || kubectl.python())
        .await
        .unwrap();
    python.current_dir(HERE).args(["workday.py", "day-python"]);
    assert_eq!(run(&mut python, "").await.ok(), "done\n");
}

async fn kube_rs(proxy: &Veil<'_>) {
    let kubeconfig = Kubeconfig::read_from(proxy.kubectl().kubeconfig).unwrap();
    let config = Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await;
    let api = kube::Api::<ConfigMap>::namespaced(config.unwrap().try_into().unwrap(), "day-rust");
    let (post, ours) = (PostParams::default(), "example.com/team=day-rust");
    let typed = |name| serde_json::from_value(config_map(name)).unwrap();

    // The namespace comes with its first object.
    let mut a = api.create(&post, &typed("a")).await.unwrap();
    assert_eq!(
        (&*a.annotations()["initialized"], &*a.labels()[TEAM]),
        ("yes", "day-rust")
    );
    let changes = watcher::watcher(api.clone(), watcher::Config::default().labels(ours));
    let mut changes = pin!(changes.map_ok(|event| match event {
        Event::Init => "init".to_owned(),
        Event::InitDone => "ready".to_owned(),
        Event::InitApply(object) | Event::Apply(object) => format!("+{}", object.name_any()),
        Event::Delete(object) => format!("-{}", object.name_any()),
    }));
    let mut expect = async |expected: &[&str]| {
        for expected in expected {
            assert_eq!(
                in_time(expected, changes.next()).await.unwrap().unwrap(),
                *expected
            );
        }
    };
    expect(&["init", "+a", "ready"]).await;

    a.data = None;
    api.replace("a", &post, &a).await.unwrap();
    let apply = Patch::Apply(config_map("b"));
    api.patch("b", &PatchParams::apply("workday"), &apply)
        .await
        .unwrap();
    api.delete("a", &DeleteParams::default()).await.unwrap();
    expect(&["+a", "+b", "-a"]).await;
    assert_eq!(api.get_opt("a").await.unwrap(), None);
    let left = api
        .list_metadata(&ListParams::default().labels(ours))
        .await
        .unwrap();
    assert_eq!(
        left.iter().map(ResourceExt::name_any).collect::<Vec<_>>(),
        ["b"]
    );
}
