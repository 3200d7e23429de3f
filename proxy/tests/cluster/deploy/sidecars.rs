//! The patches, applied by kubeadm and kustomize, and their containers run.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use tokio::process::Command;

use super::container::{Container, by_name, each, is_mounted};
use super::in_cluster::AccountVolume;
use super::{IMAGE, checked_out, pod_of, production, restricted_namespace, token_of};
use crate::support::*;

fn read_yaml(path: &Path) -> Value {
    serde_saphyr::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// A configuration with which a dry run of kubeadm only writes files, since it has the address, the
/// runtime and the version.
fn kubeadm_config(cluster: &Cluster) -> PathBuf {
    let [major, minor, patch] = cluster.plane.binaries().version().unwrap();
    let api = if minor < 31 {
        "kubeadm.k8s.io/v1beta3"
    } else {
        "kubeadm.k8s.io/v1beta4"
    };
    let socket = cluster.plane.scratch().unique("absent");
    let init = json!({
        "apiVersion": api, "kind": "InitConfiguration",
        "localAPIEndpoint": {"advertiseAddress": "192.0.2.1"},
        "nodeRegistration": {"name": "node", "criSocket": format!("unix://{}", socket.display())},
        "patches": {"directory": checked_out("deploy/kubeadm")},
    });
    let settings = json!({"apiVersion": api, "kind": "ClusterConfiguration", "kubernetesVersion": format!("v{major}.{minor}.{patch}")});
    cluster.file("kubeadm.yaml", format!("---\n{init}\n---\n{settings}\n"))
}

/// A command that finds kubeadm, and cannot reach beyond this machine.
fn with_kubeadm(cluster: &Cluster, program: impl AsRef<OsStr>) -> Command {
    let kubeadm = cluster.plane.binaries().path("kubeadm").unwrap();
    let path = format!(
        "{}:{}",
        kubeadm.parent().unwrap().display(),
        std::env::var("PATH").unwrap()
    );
    let mut command = Command::new(program);
    command.envs([
        ("PATH", &*path),
        ("HTTPS_PROXY", "http://127.0.0.1:1"),
        ("NO_PROXY", "192.0.2.1"),
    ]);
    command
}

/// Has kubeadm write the patched static pods under `folder`, and returns the folder that has them.
async fn write_static_pods(cluster: &Cluster, config: &Path, folder: &Path) -> PathBuf {
    let mut kubeadm = with_kubeadm(cluster, "kubeadm");
    kubeadm
        .args("init phase control-plane all --dry-run --config".split(' '))
        .arg(config);
    run(kubeadm.env("KUBEADM_INIT_DRYRUN_DIR", folder), "")
        .await
        .ok();
    // Older versions make a folder of their own under `tmp`.
    match fs::read_dir(folder.join("tmp")) {
        Ok(mut inside) => inside.next().unwrap().unwrap().path(),
        Err(_) => folder.to_owned(),
    }
}

/// The patched static pods of the apiserver, the controller manager and the scheduler.
async fn static_pods(cluster: &Cluster) -> [Value; 3] {
    let folder = tempfile::tempdir().unwrap();
    let written = write_static_pods(cluster, &kubeadm_config(cluster), folder.path()).await;
    ["apiserver", "controller-manager", "scheduler"]
        .map(|name| read_yaml(&written.join(format!("kube-{name}.yaml"))))
}

#[tokio::test]
async fn the_static_pods_are_saved_and_a_hand_edit_stops_the_guide() {
    let cluster = production().await;
    let (config, folder) = (kubeadm_config(cluster), tempfile::tempdir().unwrap());
    let manifests = write_static_pods(cluster, &config, folder.path()).await;
    let save = async || {
        let here = tempfile::tempdir().unwrap();
        let mut script = with_kubeadm(cluster, checked_out("deploy/save-static-pods"));
        let output = run(script.args([&config, &manifests]).current_dir(&here), "").await;
        let saved = fs::read_dir(&here).unwrap().next().unwrap().unwrap().path();
        (
            output,
            fs::read_to_string(saved.join("kube-apiserver.yaml")).unwrap(),
        )
    };
    let (output, original) = save().await;
    output.ok();

    let edit = "    - --encryption-provider-config=/etc/kubernetes/encryption.yaml\n";
    let edited = original.replacen("    - --etcd-", &format!("{edit}    - --etcd-"), 1);
    fs::write(manifests.join("kube-apiserver.yaml"), &edited).unwrap();
    let (output, saved) = save().await;
    assert!(
        !output.success && output.stdout.contains(edit),
        "{output:?}"
    );
    assert_eq!(saved, edited);
}

#[cfg_attr(not(feature = "etcd"), ignore = "needs the etcd feature")]
#[tokio::test]
async fn beside_the_apiserver_it_serves_the_scheduler_and_proves_freshness_from_etcd() {
    let cluster = production().await;
    let (plane, authority) = (&cluster.plane, cluster.plane.authority());
    let pods = static_pods(cluster).await;
    for pod in &pods {
        let create = Request::post("/api/v1/namespaces/kube-system/pods", pod);
        cluster
            .json(
                create
                    .query("dryRun", "All")
                    .query("fieldValidation", "Strict"),
            )
            .await;
        assert_eq!(
            pod["spec"]["hostAliases"],
            json!([{"ip": "127.0.0.1", "hostnames": ["kubernetes"]}])
        );
    }
    let containers = &pods[0]["spec"]["containers"];
    assert_eq!(containers[1]["image"], IMAGE);
    let sidecar = Container::new(cluster, &containers[1]);
    let address = sidecar
        .flag("--listen")
        .replace("127.0.0.1", "https://kubernetes");
    for pod in &pods[1..] {
        let variables = &pod["spec"]["containers"][0]["env"];
        by_name(variables, "HTTPS_PROXY");
        assert_eq!(by_name(variables, "NO_PROXY")["value"], "kubernetes,*");
        assert!(
            each(&pod["spec"]["containers"][0]["command"])
                .any(|it| *it == format!("--master={address}"))
        );
    }

    let (serving, client) = (
        authority.serving(&[]).unwrap(),
        authority.client("etcd-client", &[]).unwrap(),
    );
    for (flag, content) in [
        ("--tls-cert-file", serving.cert_pem),
        ("--tls-private-key-file", serving.key_pem),
        ("--client-ca-file", authority.pem()),
        ("--etcd-cafile", authority.pem()),
        ("--etcd-certfile", client.cert_pem),
        ("--etcd-keyfile", client.key_pem),
    ] {
        let path = sidecar.flag(flag);
        assert!(
            each(&containers[0]["command"]).any(|it| *it == format!("{flag}={path}")),
            "{flag} is not the apiserver's"
        );
        sidecar.write(path, content);
    }
    // admin.conf names the cluster's balancer, which `--server` replaces.
    let balancer = Relay::to(plane.apiserver().endpoint()).await;
    balancer.down();
    let admin = plane
        .certificate("kubernetes-admin", &["system:masters"])
        .unwrap();
    sidecar.write(
        sidecar.flag("--kubeconfig"),
        balancer.endpoint().kubeconfig(&admin).to_string(),
    );
    let _process = sidecar.start(cluster, None).await;

    let scheduler = plane.certificate("system:kube-scheduler", &[]).unwrap();
    let master = format!("--master={}", sidecar.endpoint.url());
    let _scheduler = plane
        .start_scheduler(&cluster.kubeconfig(&scheduler), &[&master])
        .unwrap();
    eventually(
        "the scheduler to watch pods through the sidecar",
        async || {
            let status = sidecar.status().await;
            let is_watched =
                |it: &Value| it["resource"] == "pods" && it["representation"] == "protobuf";
            same(each(&status["stores"]).any(is_watched), true)
        },
    )
    .await;
    let ns = cluster.namespace().await;
    Api::new(&sidecar.endpoint, &scheduler)
        .warm(ns.itself())
        .await;
}

#[tokio::test]
async fn beside_a_controller_it_serves_the_mounted_kubeconfig_across_a_restart() {
    let cluster = production().await;
    let ns = restricted_namespace(cluster).await;
    let restricted = json!({
        "runAsNonRoot": true, "allowPrivilegeEscalation": false,
        "capabilities": {"drop": ["ALL"]}, "seccompProfile": {"type": "RuntimeDefault"},
    });
    let controller = deployment("controller", 1)
        .labelled("kubeveil.io/sidecar", "true")
        .with(
            "spec.template.spec.containers",
            json!([{"name": "manager", "image": "controller", "securityContext": restricted}]),
        );
    let folder = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(checked_out("deploy/sidecar"), folder.path().join("sidecar"))
        .unwrap();
    let kustomization =
        json!({"resources": ["controller.json"], "components": ["sidecar"], "namespace": ns.name});
    fs::write(
        folder.path().join("controller.json"),
        controller.to_string(),
    )
    .unwrap();
    fs::write(
        folder.path().join("kustomization.yaml"),
        kustomization.to_string(),
    )
    .unwrap();
    let kubectl = cluster.kubectl_with(cluster.kubeconfig(&cluster.plane.admin()));
    run(kubectl.command("apply -k").arg(folder.path()), "")
        .await
        .ok();

    let pod = pod_of(cluster, &ns, "controller").await;
    assert_eq!(pod["initContainers"][0]["image"], IMAGE);
    cluster
        .create(ns.path("serviceaccounts"), named("default"))
        .await;
    let account = format!("system:serviceaccount:{}:default", ns.name);
    cluster
        .grant("User", &account, None, &[rule("list watch", "configmaps")])
        .await;
    let token = token_of(cluster, &ns, "default").await;
    let sidecar = Container::new(cluster, &pod["initContainers"][0]);
    let volume = AccountVolume::new(cluster, &ns, &token);
    let process = sidecar.start(cluster, Some(&volume)).await;

    // The controller's kubeconfig, with the paths and the port moved as the sidecar's are.
    let manager = Container::new(cluster, &pod["containers"][0]);
    manager.mount(cluster, &ns, &pod).await;
    let path = &by_name(&pod["containers"][0]["env"], "KUBECONFIG")["value"];
    let mut kubeconfig = read_yaml(&manager.path(path.as_str().unwrap()));
    let server = &mut kubeconfig["clusters"][0]["cluster"];
    assert_eq!(
        server["server"],
        format!("https://{}", sidecar.flag("--listen"))
    );
    let authority = server["certificate-authority"].as_str().unwrap();
    assert!(is_mounted(&pod["containers"][0], authority));
    let authority = fs::read_to_string(sidecar.path(authority)).unwrap();
    assert!(!authority.contains("PRIVATE"));
    *server = json!({"server": sidecar.endpoint.url(), "certificate-authority": cluster.file("ca.crt", authority)});
    kubeconfig["users"][0]["user"]["tokenFile"] = json!(cluster.file("token", token));
    let kubectl = cluster.kubectl_with(cluster.file("kubeconfig", kubeconfig.to_string()));

    drop(process);
    let _process = sidecar.start(cluster, Some(&volume)).await;
    eventually("a hit", async || {
        let listed = kubectl
            .run(format!("get --raw {}?resourceVersion=0", ns.config_maps()))
            .await
            .ok();
        assert!(listed.contains("kubeveil-sidecar"));
        same(sidecar.status().await["reads"]["hits"] != 0, true)
    })
    .await;
}
