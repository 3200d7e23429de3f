//! The paths of namespaces and custom resources.

use serde_json::{Value, json};

/// The paths in a namespace.
#[derive(Clone, Debug)]
pub struct Namespace {
    /// Its name.
    pub name: String,
}

impl Namespace {
    /// The paths of a namespace that need not exist.
    pub fn named(name: &str) -> Self {
        Self {
            name: name.to_owned(),
        }
    }

    /// The Namespace object itself.
    pub fn itself(&self) -> String {
        format!("/api/v1/namespaces/{}", self.name)
    }

    /// A path of the core group, such as `pods/a/status`.
    pub fn path(&self, rest: &str) -> String {
        format!("{}/{rest}", self.itself())
    }

    /// A path of another group: `path_in("apps/v1", "deployments")`.
    pub fn path_in(&self, api_version: &str, rest: &str) -> String {
        format!("/apis/{api_version}/namespaces/{}/{rest}", self.name)
    }

    /// Its pods.
    pub fn pods(&self) -> String {
        self.path("pods")
    }

    /// Its ConfigMaps.
    pub fn config_maps(&self) -> String {
        self.path("configmaps")
    }
}

/// A custom resource that is being served.
pub struct Crd {
    /// `plural.group`: the definition's name, and the resource's name in a configuration.
    pub resource: String,
    /// `group/version`.
    pub api_version: String,
    /// The plural.
    pub plural: String,
    /// The kind.
    pub kind: String,
}

impl Crd {
    /// The collection of CustomResourceDefinitions.
    pub const DEFINITIONS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";

    /// Its collection across all namespaces.
    pub fn everywhere(&self) -> String {
        format!("/apis/{}/{}", self.api_version, self.plural)
    }

    /// Its collection in one namespace.
    pub fn within(&self, namespace: &Namespace) -> String {
        namespace.path_in(&self.api_version, &self.plural)
    }

    /// An object of this kind.
    pub fn object(&self, name: &str) -> Value {
        json!({"apiVersion": self.api_version, "kind": self.kind, "metadata": {"name": name}})
    }
}
