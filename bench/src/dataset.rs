//! The objects that the benchmark reads. Names have a fixed width, so replies have a fixed size.

use std::{cell::Cell, ops::Range};

use anyhow::Result;
use futures::future::try_join_all;
use http::{Method, StatusCode};
use kubeveil_cache::wire::Encoding;
use serde_json::{Value, json};

use crate::{
    client::{Endpoint, succeeded},
    progress::Progress,
};

/// Holds the ServiceAccounts and ConfigMaps. It is also the label on every namespace made here.
pub const HOME: &str = "kubeveil-bench";
pub const CONFIG_MAPS: &str = "/api/v1/namespaces/kubeveil-bench/configmaps";
/// Derived by the configured rule, with the same value as the stored label `app`.
pub const DERIVED_LABEL: &str = "example.com/app";
/// An annotation of 64 characters on every pod.
pub const CHECKSUM: &str = "example.com/checksum";
/// How many objects share a value of the label `app`.
pub const APP_SIZE: usize = 20;
pub const NODE_SIZE: usize = 100;
pub const POD_PREFIX: &str = "pod-";
pub const POD_DIGITS: usize = 6;
const NAMESPACES: usize = 20;
const WRITERS: usize = 16;

/// The proxy's rules. An initializer rule lets it delete overdue pods, so a user's cluster gets none.
pub fn proxy_configuration(own_cluster: bool) -> Value {
    let initializer =
        own_cluster.then(|| json!({"name": "sidecar.example.com", "resources": ["pods"]}));
    json!({
        "derivedLabels": [{"resources": ["pods"], "key": DERIVED_LABEL, "field": "spec.subdomain"}],
        "initializers": initializer.as_slice(),
    })
}

pub fn app(index: usize) -> String {
    format!("bench-{:05}", index / APP_SIZE)
}

pub fn node(number: usize) -> String {
    format!("node-{number:04}")
}

pub fn namespace(index: usize) -> String {
    format!("{HOME}-{:02}", index / APP_SIZE % NAMESPACES)
}

pub fn pod_collection(index: usize) -> String {
    format!("/api/v1/namespaces/{}/pods", namespace(index))
}

pub fn pod_name(index: usize) -> String {
    format!("{POD_PREFIX}{index:0POD_DIGITS$}")
}

pub fn pod_path(index: usize) -> String {
    format!("{}/{}", pod_collection(index), pod_name(index))
}

/// About 5 kB as JSON, once the apiserver has added defaults and managed fields.
pub fn pod(index: usize, node_name: Option<String>) -> Value {
    let env: Vec<_> = (0..18)
        .map(|n| json!({"name": format!("SETTING_{n:02}"), "value": format!("value-{index:06}-{n:024}")}))
        .collect();
    json!({
        "metadata": {
            "name": pod_name(index),
            "labels": {"app": app(index), "tier": "backend", "release": "stable"},
            "annotations": {CHECKSUM: format!("{index:064x}")},
        },
        "spec": {
            "nodeName": node_name,
            // No scheduler answers to this name, so nothing runs on a real cluster.
            "schedulerName": HOME,
            "subdomain": app(index),
            "automountServiceAccountToken": false,
            "containers": [{
                "name": "server",
                "image": "registry.example.com/team/server:1.2.3",
                "env": env,
                "ports": [{"name": "http", "containerPort": 8080}],
                "resources": {
                    "requests": {"cpu": "100m", "memory": "128Mi"},
                    "limits": {"memory": "256Mi"},
                },
                "readinessProbe": {"httpGet": {"path": "/ready", "port": "http"}},
                "volumeMounts": [{"name": "scratch", "mountPath": "/scratch"}],
            }],
            "volumes": [{"name": "scratch", "emptyDir": {}}],
        },
    })
}

pub fn config_map(index: usize) -> Value {
    json!({
        "metadata": {"name": format!("map-{index:06}"), "labels": {"app": app(index)}},
        "data": {"app": app(index), "text": format!("{index:0400}")},
    })
}

/// A text that no earlier write has used.
pub fn new_mark() -> String {
    format!("{:016x}", fastrand::u64(..))
}

pub fn account(number: usize) -> String {
    format!("agent-{number:04}")
}

/// Creates objects. One that exists already is left alone, so a load can be repeated.
pub struct Loader<'a> {
    pub admin: &'a Endpoint,
    pub progress: &'a Progress,
}

impl Loader<'_> {
    pub async fn create(
        &self,
        what: &str,
        indexes: Range<usize>,
        object: impl Fn(usize) -> (String, Value),
    ) -> Result<()> {
        let bar = self
            .progress
            .count(&format!("creating {what}"), indexes.len());
        let next = Cell::new(indexes.start);
        let writer = async || {
            let mut connection = self.admin.connect().await?;
            while next.get() < indexes.end {
                let (path, body) = object(next.replace(next.get() + 1));
                // Protobuf is the cheaper reply for the apiserver to write.
                let reply = connection
                    .exchange(Method::POST, &path, Encoding::Protobuf, Some(&body))
                    .await?;
                if reply.status() != StatusCode::CONFLICT {
                    succeeded(&path, reply)?;
                }
                bar.inc(1);
            }
            anyhow::Ok(())
        };
        try_join_all((0..WRITERS.min(indexes.len())).map(|_| writer())).await?;
        Ok(())
    }

    pub async fn namespaces(&self, names: &[String]) -> Result<()> {
        self.create("namespaces", 0..names.len(), |n| {
            let metadata = json!({"name": names[n], "labels": {HOME: "true"}});
            (
                "/api/v1/namespaces".to_owned(),
                json!({"metadata": metadata}),
            )
        })
        .await?;
        // Admission wants this account before a pod, and no controller may be there to make it.
        self.create("default accounts", 0..names.len(), |n| {
            let path = format!("/api/v1/namespaces/{}/serviceaccounts", names[n]);
            (path, json!({"metadata": {"name": "default"}}))
        })
        .await
    }

    /// With `nodes` unset the pods are unbound, as a real cluster deletes pods of unknown nodes.
    pub async fn pods(&self, count: usize, nodes: Option<usize>) -> Result<()> {
        self.namespaces(
            &(0..NAMESPACES)
                .map(|n| namespace(n * APP_SIZE))
                .collect::<Vec<_>>(),
        )
        .await?;
        self.create("pods", 0..count, |index| {
            (
                pod_collection(index),
                pod(index, nodes.map(|nodes| node(index % nodes))),
            )
        })
        .await
    }

    /// Brings the ConfigMaps of the home namespace up to `count`.
    pub async fn config_maps(&self, count: usize) -> Result<()> {
        let path = format!("{CONFIG_MAPS}?limit=1");
        let page = self
            .admin
            .connect()
            .await?
            .call(Method::GET, &path, None)
            .await?;
        let present = page["items"].as_array().map_or(0, Vec::len)
            + page["metadata"]["remainingItemCount"]
                .as_u64()
                .unwrap_or_default() as usize;
        // An interrupted load leaves gaps among its last few.
        let from = if present < count {
            present.saturating_sub(10 * WRITERS)
        } else {
            count
        };
        self.create("ConfigMaps", from..count, |index| {
            (CONFIG_MAPS.to_owned(), config_map(index))
        })
        .await
    }

    /// Lets the accounts of the home namespace read what the benchmark reads, and write ConfigMaps.
    pub async fn rights(&self) -> Result<()> {
        self.namespaces(&[HOME.to_owned()]).await?;
        let rules = json!([
            {
                "apiGroups": [""],
                "resources": ["pods", "pods/status", "configmaps", "namespaces"],
                "verbs": ["get", "list", "watch"],
            },
            {"apiGroups": [""], "resources": ["configmaps"], "verbs": ["create", "patch", "delete"]},
        ]);
        self.grant(HOME, rules).await
    }

    /// Binds a new ClusterRole to the accounts of the home namespace.
    pub async fn grant(&self, name: &str, rules: Value) -> Result<()> {
        let role = json!({"metadata": {"name": name}, "rules": rules});
        let binding = json!({
            "metadata": {"name": name},
            "roleRef": {"kind": "ClusterRole", "name": name},
            "subjects": [{"kind": "Group", "name": format!("system:serviceaccounts:{HOME}")}],
        });
        let objects = [("clusterroles", role), ("clusterrolebindings", binding)];
        self.create("rights", 0..objects.len(), |n| {
            (
                format!("/apis/rbac.authorization.k8s.io/v1/{}", objects[n].0),
                objects[n].1.clone(),
            )
        })
        .await
    }

    /// Makes a ServiceAccount for each number, and returns their tokens.
    pub async fn tokens(&self, numbers: Range<usize>) -> Result<Vec<String>> {
        self.issue(numbers, 1).await
    }

    /// So many tokens of one ServiceAccount, as the pods of a DaemonSet have.
    pub async fn tokens_of(&self, number: usize, count: usize) -> Result<Vec<String>> {
        self.issue(number..number + 1, count).await
    }

    async fn issue(&self, numbers: Range<usize>, each: usize) -> Result<Vec<String>> {
        let accounts = format!("/api/v1/namespaces/{HOME}/serviceaccounts");
        self.create("accounts", numbers.clone(), |n| {
            (accounts.clone(), json!({"metadata": {"name": account(n)}}))
        })
        .await?;
        let mut connection = self.admin.connect().await?;
        let mut tokens = Vec::new();
        for number in numbers.flat_map(|it| std::iter::repeat_n(it, each)) {
            // Before 1.30, nothing else tells two tokens of one second apart.
            let seconds = 7 * 24 * 3600 + tokens.len();
            let request = json!({"spec": {"expirationSeconds": seconds}});
            let path = format!("{accounts}/{}/token", account(number));
            let mut reply = connection.call(Method::POST, &path, Some(&request)).await?;
            tokens.push(serde_json::from_value(reply["status"]["token"].take())?);
        }
        Ok(tokens)
    }
}
