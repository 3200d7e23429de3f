//! The fleet's objects: nodes, an account with its rights, and one pod and token for each node.

use std::{cell::RefCell, collections::BTreeSet};

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use http::Method;
use serde_json::{Value, json};

use crate::{
    client::{Connection, Protocol},
    dataset,
    session::Session,
};

const NAMESPACE: &str = "kubeveil-bench-fleet";
/// The name of the account, its roles and bindings, and its ConfigMap.
pub const NAME: &str = "node-agent";
const CREATED_AT_ONCE: usize = 16;

/// The agent's pod on one node.
#[derive(Clone, Default)]
pub struct AgentPod {
    /// As in [`dataset::pod_name`]. No two pods ever have the same.
    index: usize,
    pub token: String,
}

pub struct DaemonSet {
    /// The pods that are not agents.
    pub workload: usize,
    /// By node.
    pods: RefCell<Vec<AgentPod>>,
}

pub fn path(rest: &str) -> String {
    format!("/api/v1/namespaces/{NAMESPACE}/{rest}")
}

/// For writes that overlap.
pub async fn connect(session: &Session) -> Result<Connection> {
    session.admin.with_protocol(Protocol::Http2).connect().await
}

fn node(number: usize) -> Value {
    let name = dataset::node(number);
    let resources = json!({"cpu": "8", "memory": "32Gi", "pods": "110"});
    let images: Vec<_> = (0..10)
        .map(|n| json!({"names": [format!("registry.example.com/team/image-{n}@sha256:{n:064}")]}))
        .collect();
    json!({
        "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name}},
        "status": {"capacity": resources, "allocatable": resources, "images": images},
    })
}

/// It has both kinds of role and of binding, as most agents' charts do.
fn account() -> [(String, Value); 6] {
    let (rbac, metadata) = ("/apis/rbac.authorization.k8s.io/v1", json!({"name": NAME}));
    let role = |resources: &[&str]| {
        let verbs = ["get", "list", "watch"];
        let rule = json!({"apiGroups": [""], "resources": resources, "verbs": verbs});
        json!({"metadata": metadata, "rules": [rule]})
    };
    let binding = |kind: &str| {
        let subject = json!({"kind": "ServiceAccount", "namespace": NAMESPACE, "name": NAME});
        json!({"metadata": metadata, "roleRef": {"kind": kind, "name": NAME}, "subjects": [subject]})
    };
    let settings = json!({"metadata": metadata, "data": {"settings": format!("{:01000}", 0)}});
    [
        (path("serviceaccounts"), json!({"metadata": metadata})),
        (path("configmaps"), settings),
        (format!("{rbac}/clusterroles"), role(&["pods", "nodes"])),
        (
            format!("{rbac}/clusterrolebindings"),
            binding("ClusterRole"),
        ),
        (
            format!("{rbac}/namespaces/{NAMESPACE}/roles"),
            role(&["configmaps"]),
        ),
        (
            format!("{rbac}/namespaces/{NAMESPACE}/rolebindings"),
            binding("Role"),
        ),
    ]
}

impl DaemonSet {
    /// Loads a cluster of `pods`, of which `nodes` are agents.
    pub async fn create(session: &Session, pods: usize, nodes: usize) -> Result<Self> {
        let (loader, account, workload) = (session.loader(), account(), pods - nodes);
        loader.pods(workload, Some(nodes)).await?;
        loader.namespaces(&[NAMESPACE.to_owned()]).await?;
        (loader.create("nodes", 0..nodes, |n| ("/api/v1/nodes".into(), node(n)))).await?;
        (loader.create("rights", 0..account.len(), |n| account[n].clone())).await?;
        let set = Self {
            workload,
            pods: RefCell::default(),
        };
        session.progress.say("creating the agents' pods");
        let admin = connect(session).await?;
        let created =
            stream::iter(0..nodes).map(|node| set.create_pod(&admin, node, workload + node));
        let created = created.buffered(CREATED_AT_ONCE).try_collect().await?;
        set.pods.replace(created);
        Ok(set)
    }

    pub fn nodes(&self) -> usize {
        self.pods.borrow().len()
    }

    pub fn pod(&self, node: usize) -> AgentPod {
        self.pods.borrow()[node].clone()
    }

    /// The names of all pods on `node`.
    pub fn neighbours(&self, node: usize) -> BTreeSet<Vec<u8>> {
        let workload = (node..self.workload).step_by(self.nodes());
        let all = workload.chain([self.pod(node).index]);
        all.map(|index| dataset::pod_name(index).into()).collect()
    }

    async fn create_pod(&self, admin: &Connection, node: usize, index: usize) -> Result<AgentPod> {
        let (mut admin, name) = (admin.share()?, dataset::pod_name(index));
        let pod = json!({"metadata": {"name": name, "labels": {"app": NAME}}, "spec": {
            "nodeName": dataset::node(node),
            "serviceAccountName": NAME,
            "terminationGracePeriodSeconds": 0,
            "containers": [{"name": "agent", "image": "registry.example.com/team/agent:1.2.3"}],
        }});
        admin.call(Method::POST, &path("pods"), Some(&pod)).await?;
        let bound = json!({"apiVersion": "v1", "kind": "Pod", "name": name});
        let request = json!({"spec": {"boundObjectRef": bound, "expirationSeconds": 24 * 3600}});
        let tokens = path(&format!("serviceaccounts/{NAME}/token"));
        let mut issued = admin.call(Method::POST, &tokens, Some(&request)).await?;
        let token = serde_json::from_value(issued["status"]["token"].take())?;
        Ok(AgentPod { index, token })
    }

    /// What the DaemonSet's controller and the kubelet do on `node` in a rollout.
    pub async fn replace_pod(&self, admin: &Connection, node: usize) -> Result<()> {
        let old = self.pod(node).index;
        let pod = path(&format!("pods/{}", dataset::pod_name(old)));
        admin.share()?.call(Method::DELETE, &pod, None).await?;
        let new = self.create_pod(admin, node, old + self.nodes()).await?;
        self.pods.borrow_mut()[node] = new;
        Ok(())
    }
}
