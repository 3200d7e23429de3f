//! What every day starts from: programs, files, and the objects besides the pods.

use std::{
    collections::BTreeMap,
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    path::PathBuf,
};

use anyhow::{Context, Result, ensure};
use http::Method;
use kubeveil_cache::wire::Encoding;
use kubeveil_local::{ControlPlane, Credential};
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

use crate::{
    dataset::{self, HOME},
    scenarios::sizes::Sizes,
    session::{Session, Target},
};

/// The namespace in which kubectl and Helm write.
pub const TEAM: &str = "kubeveil-bench-team";
/// The name, and label `app`, of a Deployment, a Service and a ConfigMap there.
pub const STANDING: &str = "web";
/// The only node with room for a pod. No agent watches it.
pub const SPARE_NODE: &str = "spare";

const FILES: [(&str, &str); 3] = [
    ("poller.py", include_str!("../../../everyday/poller.py")),
    (
        "chart/Chart.yaml",
        include_str!("../../../everyday/chart/Chart.yaml"),
    ),
    (
        "chart/templates/shop.yaml",
        include_str!("../../../everyday/chart/templates/shop.yaml"),
    ),
];

pub struct Fixtures<'a> {
    pub plane: &'a ControlPlane,
    pub sizes: Sizes,
    pub helm: PathBuf,
    pub python: PathBuf,
    /// Where the clients run.
    pub folder: PathBuf,
    pods_digest: u64,
}

impl<'a> Fixtures<'a> {
    pub async fn create(session: &Session, plane: &'a ControlPlane, sizes: Sizes) -> Result<Self> {
        let folder = plane.scratch().unique("everyday");
        fs::create_dir_all(folder.join("chart/templates"))?;
        for (name, text) in FILES {
            fs::write(folder.join(name), text)?;
        }
        session.loader().namespaces(&[TEAM.to_owned()]).await?;
        let mut admin = session.admin.connect().await?;
        for (path, object) in rights().into_iter().chain(standing()).chain(nodes(sizes)) {
            admin.call(Method::POST, &path, Some(&object)).await?;
        }
        Ok(Self {
            plane,
            sizes,
            helm: kubeveil_local::helm()?,
            python: kubeveil_local::python()?,
            folder,
            pods_digest: pods_digest(session).await?,
        })
    }

    pub fn kubeconfig(&self, target: &Target, credential: &Credential) -> Result<PathBuf> {
        let endpoint = match &target.running {
            Some(running) => &running.listener,
            None => self.plane.apiserver().endpoint(),
        };
        self.plane.write_kubeconfig(endpoint, credential)
    }

    /// A new home folder for a client.
    pub fn home(&self) -> PathBuf {
        self.plane.scratch().unique("home")
    }

    /// The names of the pods in the namespace of pod `index`.
    pub fn neighbours(&self, index: usize) -> Vec<String> {
        let namespace = dataset::namespace(index);
        let pods = (0..self.sizes.pods).filter(|&pod| dataset::namespace(pod) == namespace);
        pods.map(dataset::pod_name).collect()
    }

    pub async fn check_pods(&self, session: &Session) -> Result<()> {
        ensure!(
            pods_digest(session).await? == self.pods_digest,
            "a pod was added, altered or deleted"
        );
        Ok(())
    }
}

/// Covers what a controller could do to the pods, and not what the harness's changes do.
async fn pods_digest(session: &Session) -> Result<u64> {
    #[derive(Deserialize)]
    struct List<'a> {
        #[serde(borrow)]
        items: Vec<Pod<'a>>,
    }
    #[derive(Deserialize)]
    struct Pod<'a> {
        metadata: Metadata,
        #[serde(borrow)]
        spec: &'a RawValue,
        status: &'a RawValue,
    }
    #[derive(Deserialize, Hash)]
    #[serde(rename_all = "camelCase")]
    struct Metadata {
        uid: String,
        labels: Option<BTreeMap<String, String>>,
        owner_references: Option<Value>,
        deletion_timestamp: Option<String>,
    }

    let mut admin = session.admin.connect().await?;
    let reply = admin.fetch("/api/v1/pods", Encoding::Json).await?;
    let list: List = serde_json::from_slice(reply.body()).context("reading the pods")?;
    let mut hasher = DefaultHasher::new();
    for pod in list.items {
        (pod.metadata, pod.spec.get(), pod.status.get()).hash(&mut hasher);
    }
    Ok(hasher.finish())
}

/// Every account may read some more kinds, and the developer's may write in one namespace.
fn rights() -> Vec<(String, Value)> {
    let rbac = "/apis/rbac.authorization.k8s.io/v1";
    let metadata = json!({"name": TEAM});
    let rules = |resources: &[&str], verbs: &[&str]| {
        let rule = json!({"apiGroups": ["", "apps"], "resources": resources, "verbs": verbs});
        json!({"metadata": metadata, "rules": [rule]})
    };
    let binding = |kind: &str, subject: Value| {
        let role = json!({"kind": kind, "name": TEAM});
        json!({"metadata": metadata, "roleRef": role, "subjects": [subject]})
    };
    let read = ["nodes", "events", "services", "deployments", "replicasets"];
    let written = ["configmaps", "secrets", "services", "deployments"];
    let everyone = json!({"kind": "Group", "name": format!("system:serviceaccounts:{HOME}")});
    let developer =
        json!({"kind": "ServiceAccount", "namespace": HOME, "name": dataset::account(0)});
    let team = format!("{rbac}/namespaces/{TEAM}");
    vec![
        (
            format!("{rbac}/clusterroles"),
            rules(&read, &["get", "list", "watch"]),
        ),
        (
            format!("{rbac}/clusterrolebindings"),
            binding("ClusterRole", everyone),
        ),
        (format!("{team}/roles"), rules(&written, &["*"])),
        (format!("{team}/rolebindings"), binding("Role", developer)),
    ]
}

pub fn container() -> Value {
    json!({"name": "server", "image": "registry.example.com/team/server:1.2.3"})
}

/// It has no replicas, so that the pods stay the same.
pub fn deployment(name: &str) -> Value {
    let labels = json!({"app": name});
    json!({"metadata": {"name": name, "labels": labels}, "spec": {
        "replicas": 0,
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": {"containers": [container()]}},
    }})
}

fn standing() -> [(String, Value); 3] {
    let labels = json!({"app": STANDING});
    let metadata = json!({"name": STANDING, "labels": labels});
    [
        (
            format!("/apis/apps/v1/namespaces/{TEAM}/deployments"),
            deployment(STANDING),
        ),
        (
            format!("/api/v1/namespaces/{TEAM}/services"),
            json!({"metadata": metadata, "spec": {"selector": labels, "ports": [{"port": 80}]}}),
        ),
        (
            format!("/api/v1/namespaces/{TEAM}/configmaps"),
            json!({"metadata": metadata, "data": labels}),
        ),
    ]
}

fn nodes(sizes: Sizes) -> impl Iterator<Item = (String, Value)> {
    let full =
        (0..sizes.nodes()).map(|number| json!({"metadata": {"name": dataset::node(number)}}));
    let spare = json!({"metadata": {"name": SPARE_NODE}, "status": {"capacity": {"pods": "10"}}});
    full.chain([spare])
        .map(|node| ("/api/v1/nodes".to_owned(), node))
}
