//! Small objects to create, and short ways to read and change them.

use serde_json::{Value, json};

/// An object with only a name. The apiserver takes a built-in kind from the path.
pub fn named(name: &str) -> Value {
    json!({"metadata": {"name": name}})
}

/// A ConfigMap with one key.
pub fn config_map(name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": {"key": "value"}})
}

/// An unscheduled pod with one container, which is deleted at once since no kubelet would confirm it.
pub fn pod(name: &str) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": {"name": name},
        "spec": {"terminationGracePeriodSeconds": 0, "containers": [{"name": "main", "image": "pause"}]},
    })
}

/// A Deployment whose pods are labelled `app=NAME`.
pub fn deployment(name: &str, replicas: u32) -> Value {
    let labels = json!({"app": name});
    json!({
        "apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name},
        "spec": {
            "replicas": replicas,
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": pod(name)["spec"]},
        },
    })
}

/// A JSON value seen as a Kubernetes object. `json!({}).labelled(..)` makes a merge patch.
pub trait Object: Sized {
    /// Sets the field at a dotted path.
    fn with(self, path: &str, value: impl Into<Value>) -> Self;
    /// Sets a label.
    fn labelled(self, key: &str, value: impl Into<Value>) -> Self;
    /// Sets an annotation.
    fn annotated(self, key: &str, value: impl Into<Value>) -> Self;
    /// Its name, or the empty string.
    fn name(&self) -> &str;
    /// Its resourceVersion, or the empty string.
    fn version(&self) -> &str;
    /// One of its labels.
    fn label(&self, key: &str) -> Option<&str>;
    /// One of its annotations.
    fn annotation(&self, key: &str) -> Option<&str>;
}

impl Object for Value {
    fn with(mut self, path: &str, value: impl Into<Value>) -> Self {
        *path
            .split('.')
            .fold(&mut self, |parent, key| &mut parent[key]) = value.into();
        self
    }

    fn labelled(mut self, key: &str, value: impl Into<Value>) -> Self {
        self["metadata"]["labels"][key] = value.into();
        self
    }

    fn annotated(mut self, key: &str, value: impl Into<Value>) -> Self {
        self["metadata"]["annotations"][key] = value.into();
        self
    }

    fn name(&self) -> &str {
        self["metadata"]["name"].as_str().unwrap_or("")
    }

    fn version(&self) -> &str {
        self["metadata"]["resourceVersion"].as_str().unwrap_or("")
    }

    fn label(&self, key: &str) -> Option<&str> {
        self["metadata"]["labels"][key].as_str()
    }

    fn annotation(&self, key: &str) -> Option<&str> {
        self["metadata"]["annotations"][key].as_str()
    }
}
