//! `/route`, and programs that know only the in-cluster configuration.

use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::ConfigMap;
use tokio::process::Command;

use super::*;
use crate::deploy::container::{by_name, each, files_of};
use crate::deploy::in_cluster::in_pod;

const FOLDER: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const HOST: &str = "KUBERNETES_SERVICE_HOST";
const BUNDLE: &str = "kubeveil-root-ca.crt";

/// A pod whose container mounts `volume` at `path`.
fn mounting(path: &str, volume: Value) -> Value {
    let mut pod = pod("")
        .with("metadata.generateName", "pod-")
        .with("spec.volumes", json!([volume]))
        .with("spec.serviceAccountName", "default");
    pod["spec"]["containers"][0]["volumeMounts"] =
        json!([{"name": volume["name"], "mountPath": path}]);
    pod
}

/// The volume that ServiceAccount admission adds.
fn token_volume(name: &str) -> Value {
    json!({"name": name, "projected": {"sources": [
        {"serviceAccountToken": {"path": "token"}},
        {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
    ]}})
}

/// As a controller makes it. The test's apiserver has no ServiceAccount admission.
pub fn with_token(volume: &str) -> Value {
    mounting(FOLDER, token_volume(volume))
}

fn is_routed(container: &Value) -> bool {
    each(&container["env"]).any(|it| it["name"] == HOST && it["value"] == "localhost")
}

/// The `ca.crt` that the first container of `pod` finds in `folder`.
async fn trusted(cluster: &Cluster, ns: &Namespace, pod: &Value, folder: &str) -> String {
    let mount = each(&pod["spec"]["containers"][0]["volumeMounts"])
        .find(|it| it["mountPath"] == folder)
        .unwrap();
    let files = files_of(
        cluster,
        ns,
        by_name(&pod["spec"]["volumes"], mount["name"].as_str().unwrap()),
    )
    .await;
    String::from_utf8(files.into_iter().rfind(|it| it.0 == "ca.crt").unwrap().1).unwrap()
}

#[tokio::test]
async fn the_pods_of_a_labelled_namespace_call_the_proxy() {
    let cluster = Cluster::private(&[]).await;
    let authority = |name| kubeveil_local::Authority::new(name, cluster.plane.scratch()).unwrap();
    let (own, next) = (authority("own"), authority("next"));
    let (ca_file, certificate) = (cluster.file("ca.crt", own.pem()), own.serving(&[]).unwrap());
    let (proxy, mut port) = serving(&cluster, json!({})).await;
    // From here on, the cluster's CA does not vouch for the proxy.
    std::fs::write(&proxy.server.certificate().key_file, certificate.key_pem).unwrap();
    std::fs::write(&proxy.server.certificate().cert_file, certificate.cert_pem).unwrap();
    port.ca_pem = Some(own.pem());
    let server = format!("https://localhost:{}", proxy.endpoint().address.port());
    std::fs::write(
        proxy.server.config_file().unwrap(),
        json!({"route": {"server": server, "caFile": ca_file}}).to_string(),
    )
    .unwrap();
    register(&cluster, &port, "/route", ROUTE, "Ignore").await;
    let labelled = async || {
        cluster
            .namespace_from(named(&unique("test")).labelled(ROUTE, "true"))
            .await
    };
    until_called(&cluster, &labelled().await, BUNDLE).await;

    let mut usual = with_token("kube-api-access-x");
    let container = usual["spec"]["containers"][0].clone();
    let own_host = container
        .clone()
        .with("name", "own")
        .with("env", json!([{"name": HOST, "value": "elsewhere"}]));
    usual["spec"]["initContainers"] = json!([
        container.clone().with("name", "init"),
        container
            .with("name", "sidecar")
            .with("restartPolicy", "Always"),
        own_host,
    ]);
    // The very first pod of a namespace is routed, unless the bundle takes longer than it may wait.
    let (ns, usual) = eventually("a bundle in time", async || {
        let (ns, started) = (labelled().await, Instant::now());
        let reply = cluster.send(Request::post(ns.pods(), &usual)).await;
        let has_waited = started.elapsed() >= Duration::from_secs(2);
        let gave_up = has_waited && reply.header("warning").contains(BUNDLE);
        same(gave_up, false).map(|()| (ns, decode(&reply)))
    })
    .await;
    let routed: Vec<_> = each(&usual["spec"]["initContainers"])
        .map(is_routed)
        .collect();
    assert_eq!(routed, [true, true, false]);
    let bundle = trusted(&cluster, &ns, &usual, FOLDER).await;
    assert!(bundle.contains(&own.pem()) && bundle.contains(&cluster.plane.authority().pem()));
    run_clients(&cluster, &proxy, &ns, &usual, &bundle).await;

    cluster
        .create(
            ns.path("secrets"),
            named("legacy").with("stringData", json!({"token": "t", "ca.crt": "old"})),
        )
        .await;
    for (folder, pod) in [
        (FOLDER, mounting(FOLDER, token_volume("by-hand"))),
        (
            FOLDER,
            mounting(
                FOLDER,
                json!({"name": "legacy", "secret": {"secretName": "legacy"}}),
            ),
        ),
    ] {
        let pod = cluster.create(ns.pods(), pod).await;
        assert!(is_routed(&pod["spec"]["containers"][0]), "{pod}");
        assert_eq!(trusted(&cluster, &ns, &pod, folder).await, bundle, "{pod}");
    }

    // Returns the warning.
    let is_left_alone = async |ns: &Namespace, pod: Value| {
        let reply = cluster.send(Request::post(ns.pods(), &pod)).await;
        let has_trace = reply.text().contains(HOST) || reply.text().contains(BUNDLE);
        assert!(reply.status == 201 && !has_trace, "{reply:?}");
        reply.header("warning").to_owned()
    };
    let plain = || with_token("token");
    let many = (0..129).map(|it| json!({"name": format!("c{it}"), "image": "pause"}));
    assert_eq!(
        is_left_alone(&ns, plain().labelled(ROUTE, "false")).await,
        ""
    );
    let left_alone = [
        (
            plain().labelled("app.kubernetes.io/name", "kubeveil"),
            "runs kubeveil",
        ),
        (plain().labelled("k8s-app", "kube-dns"), "cluster's DNS"),
        (plain().with("spec.os.name", "windows"), "Windows"),
        (
            plain().with("spec.containers", many.collect::<Value>()),
            "too many",
        ),
        (pod("no-token"), "no ServiceAccount token"),
        (
            mounting("/token", token_volume("elsewhere")),
            "no ServiceAccount token",
        ),
        (
            mounting(FOLDER, json!({"name": "by-a-script", "emptyDir": {}})),
            "cannot take",
        ),
        (
            plain().with("metadata", json!({"name": "applied"})),
            "applied again",
        ),
    ];
    for (pod, why) in left_alone.clone() {
        let warning = is_left_alone(&ns, pod).await;
        assert!(warning.contains(why), "{why}: {warning}");
    }
    let kubeconfig = cluster.kubeconfig(&cluster.plane.admin());
    let listed = kubeveil(&["routes", "--kubeconfig", kubeconfig.to_str().unwrap()])
        .await
        .ok();
    let routed = format!("yes, to {}", server.trim_start_matches("https://"));
    for words in left_alone.iter().map(|it| it.1).chain([&*routed, "=false"]) {
        assert!(listed.contains(words), "{words}: {listed}");
    }
    // This name is no Service's, so it takes the cluster's DNS.
    let on_host = plain().with("spec.hostNetwork", true);
    assert!(is_left_alone(&ns, on_host).await.contains("resolve"));

    let full = cluster.namespace().await;
    let unchangeable = named(BUNDLE).with("immutable", true);
    cluster.create(full.config_maps(), unchangeable).await;
    cluster
        .patch(full.itself(), json!({}).labelled(ROUTE, "true"))
        .await;
    eventually("the bundle to be refused", async || {
        same(proxy.server.log().contains("immutable"), true)
    })
    .await;
    let with_bundle_missing = cluster.send(Request::post(full.pods(), &plain())).await;
    assert!(with_bundle_missing.status == 201 && !with_bundle_missing.text().contains(HOST));

    // A deleted bundle comes back, and a rotated CA reaches it even after the label has gone.
    let path = ns.path(&format!("configmaps/{BUNDLE}"));
    cluster.delete(&path).await;
    cluster.answers(&path, 200).await;
    cluster
        .patch(ns.itself(), json!({}).labelled(ROUTE, "false"))
        .await;
    let elsewhere = json!({"route": {"server": "https://10.0.0.1", "caFile": ca_file}});
    std::fs::write(proxy.server.config_file().unwrap(), elsewhere.to_string()).unwrap();
    let other = labelled().await;
    eventually("a name that the certificate lacks", async || {
        let reply = cluster.send(Request::post(other.pods(), &plain())).await;
        same(
            reply.header("warning").contains("certificate") && !reply.text().contains(HOST),
            true,
        )
    })
    .await;
    std::fs::write(&ca_file, next.pem()).unwrap();
    eventually("the next CA", async || {
        same(
            trusted(&cluster, &ns, &usual, FOLDER)
                .await
                .contains(&next.pem()),
            true,
        )
    })
    .await;
    assert_eq!(is_left_alone(&ns, plain()).await, "");

    let ns = labelled().await;
    proxy.server.kill();
    is_left_alone(&ns, plain()).await;
}

/// Runs each client with the files and variables that a kubelet would give the first container.
async fn run_clients(
    cluster: &Cluster,
    proxy: &Veil<'_>,
    ns: &Namespace,
    pod: &Value,
    bundle: &str,
) {
    let (account, token) = cluster.service_account(ns).await;
    cluster
        .grant("User", &account, Some(ns), &[rule("list", "configmaps")])
        .await;
    let folder = cluster.plane.scratch().unique("account");
    std::fs::create_dir(&folder).unwrap();
    for (name, content) in [
        ("token", &*token),
        ("ca.crt", bundle),
        ("namespace", &ns.name),
    ] {
        std::fs::write(folder.join(name), content).unwrap();
    }
    let python = format!(
        "from kubernetes import client, config; config.load_incluster_config(); print(client.CoreV1Api().list_namespaced_config_map('{}'))",
        ns.name
    );
    for (program, args) in [
        (
            cluster.plane.binaries().path("kubectl").unwrap(),
            vec!["get", "configmaps"],
        ),
        (kubeveil_local::python().unwrap(), vec!["-c", &python]),
        (
            std::env::current_exe().unwrap(),
            vec!["--ignored", "--nocapture", "webhooks::route::kube_rs"],
        ),
    ] {
        let lists = async || {
            proxy
                .counted(
                    "requests_total",
                    &["verb=list", "resource=configmaps", "code=200"],
                )
                .await
        };
        let (before, mut command) = (lists().await, Command::from(in_pod(&folder, program)));
        for variable in each(&pod["spec"]["containers"][0]["env"]) {
            command.env(
                variable["name"].as_str().unwrap(),
                variable["value"].as_str().unwrap(),
            );
        }
        let printed = run(command.args(args), "").await.ok();
        assert!(printed.contains(BUNDLE), "{printed}");
        assert_eq!(lists().await, before + 1);
    }
}

#[tokio::test]
#[ignore = "it is the program that `run_clients` starts in a pod"]
async fn kube_rs() {
    let client = kube::Client::try_from(kube::Config::incluster().unwrap()).unwrap();
    let listed = kube::Api::<ConfigMap>::default_namespaced(client)
        .list(&Default::default())
        .await;
    println!("{:?}", listed.unwrap().items);
}
