//! The in-cluster configuration: two variables, and a ServiceAccount's files at a fixed path.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use super::container::Container;
use crate::support::*;

/// Shows the folder `$0` at the fixed path, to this process alone, and becomes the program.
const MOUNT: &str = r#"mount -t tmpfs tmpfs /var/run && mkdir -p /var/run/secrets/kubernetes.io &&
ln -s "$0" /var/run/secrets/kubernetes.io/serviceaccount && exec "$@""#;

fn unshared() -> Command {
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--mount", "sh", "-c", MOUNT]);
    command
}

/// A program that finds `folder` as its ServiceAccount's volume, and no kubeconfig.
pub fn in_pod(folder: &std::path::Path, program: impl AsRef<std::ffi::OsStr>) -> Command {
    let tried = unshared().args(["/", "true"]).output();
    let works = tried.as_ref().is_ok_and(|it| it.status.success());
    assert!(works, "this test needs user namespaces: {tried:?}");
    let mut command = unshared();
    command
        .arg(folder)
        .arg(program)
        .env_remove("KUBECONFIG")
        .env("HOME", folder);
    command
}

/// The files that the kubelet mounts for a ServiceAccount.
pub struct AccountVolume {
    folder: PathBuf,
    namespace: String,
    apiserver: Endpoint,
}

impl AccountVolume {
    pub fn new(cluster: &Cluster, ns: &Namespace, token: &str) -> Self {
        let volume = Self {
            folder: cluster.plane.scratch().unique("serviceaccount"),
            namespace: ns.name.clone(),
            apiserver: cluster.plane.apiserver().endpoint().clone(),
        };
        volume.rotate(token);
        for name in ["token", "ca.crt", "namespace"] {
            symlink(format!("..data/{name}"), volume.folder.join(name)).unwrap();
        }
        volume
    }

    /// As the kubelet does: it writes a new folder, and swaps a link.
    fn rotate(&self, token: &str) {
        let (files, link) = (
            self.folder.join(unique("..files")),
            self.folder.join("..new"),
        );
        fs::create_dir_all(&files).unwrap();
        fs::write(files.join("token"), token).unwrap();
        fs::write(files.join("namespace"), &self.namespace).unwrap();
        fs::write(
            files.join("ca.crt"),
            self.apiserver.ca_pem.as_ref().unwrap(),
        )
        .unwrap();
        symlink(files, &link).unwrap();
        fs::rename(link, self.folder.join("..data")).unwrap();
    }

    /// The binary, in a pod that has this volume.
    pub fn kubeveil(&self) -> Command {
        let (mut command, address) = (in_pod(&self.folder, KUBEVEIL), self.apiserver.address);
        command
            .env("KUBERNETES_SERVICE_HOST", address.ip().to_string())
            .env("KUBERNETES_SERVICE_PORT", address.port().to_string());
        command
    }
}

#[tokio::test]
async fn in_a_pod_it_is_its_service_account_and_takes_up_a_rotated_token() {
    let cluster = cluster().await;
    let ns = cluster.namespace().await;
    let (first, token) = cluster.service_account(&ns).await;
    let volume = AccountVolume::new(cluster, &ns, &token);
    let container = Container::new(
        cluster,
        &json!({
            "args": [
                "serve", "--listen=127.0.0.1:8443", "--admin-listen=0.0.0.0:8444",
                "--cert-dir=/state", "--write-kubeconfig=/state/kubeconfig",
            ],
            "readinessProbe": {"httpGet": {"path": "/readyz", "port": 8444}},
            "volumeMounts": [{"mountPath": "/state"}],
        }),
    );
    let _process = container.start(cluster, Some(&volume)).await;
    let kubectl = cluster.kubectl_with(container.path("/state/kubeconfig"));
    let whoami = "auth whoami -o jsonpath={.status.userInfo.username}";
    assert_eq!(kubectl.run(whoami).await.ok(), first);
    let namespace = "config view -o jsonpath={.contexts[0].context.namespace}";
    assert_eq!(kubectl.run(namespace).await.ok(), ns.name);

    let (second, token) = cluster.service_account(&ns).await;
    volume.rotate(&token);
    eventually("the new token to be used", async || {
        same(kubectl.run(whoami).await.stdout, second.as_str())
    })
    .await;
}
