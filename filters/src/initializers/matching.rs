//! Which initializers a new object waits for.

use kubeveil_cache::SharedPairs;
use kubeveil_cache::wire::proto;

use crate::Manifest;
use crate::config::{Config, Initializer};

pub(crate) const MIRROR_POD: &str = "kubernetes.io/config.mirror";
const HELM_RELEASE: &str = "helm.sh/release.v1";
/// The field number of a Secret's `type`.
const SECRET_TYPE: u32 = 3;

/// Questions and commands that are posted like objects, but never stored.
pub(crate) fn is_never_stored(resource: &str) -> bool {
    let group = resource.split_once('.').map_or("", |(_, group)| group);
    matches!(group, "authentication.k8s.io" | "authorization.k8s.io")
        || matches!(resource, "bindings" | "componentstatuses")
}

/// What a cluster needs in order to run an initializer at all.
fn is_spared_by_wildcard(resource: &str) -> bool {
    resource.ends_with(".rbac.authorization.k8s.io")
        || matches!(
            resource,
            "leases.coordination.k8s.io"
                | "events"
                | "events.events.k8s.io"
                | "nodes"
                | "customresourcedefinitions.apiextensions.k8s.io"
                | "mutatingwebhookconfigurations.admissionregistration.k8s.io"
                | "validatingwebhookconfigurations.admissionregistration.k8s.io"
        )
}

fn names(rule: &Initializer, resource: &str) -> bool {
    rule.resources.iter().any(|pattern| pattern.0 == resource)
}

/// The initializers that are configured for `resource`, in order.
pub(super) fn rules_of<'a>(
    config: &'a Config,
    resource: &str,
) -> impl Iterator<Item = &'a Initializer> {
    config.initializers.0.iter().filter(move |rule| {
        (names(rule, resource) || (names(rule, "*") && !is_spared_by_wildcard(resource)))
            && !is_never_stored(resource)
    })
}

/// Whether the marks act on `resource`.
pub(crate) fn has_rule(config: &Config, resource: &str) -> bool {
    rules_of(config, resource).next().is_some()
        || (resource == "namespaces" && !config.namespaces.profiles.is_empty())
}

/// Whether the controller manager makes objects of `resource` for owners that can be pending.
pub fn may_have_pending_owner(config: &Config, resource: &str) -> bool {
    let owners: &[&str] = match resource {
        "replicasets.apps" => &["deployments.apps"],
        "controllerrevisions.apps" => &["statefulsets.apps", "daemonsets.apps"],
        "jobs.batch" => &["cronjobs.batch"],
        "pods" => &[
            "replicasets.apps",
            "replicationcontrollers",
            "statefulsets.apps",
            "daemonsets.apps",
            "jobs.batch",
        ],
        _ => &[],
    };
    owners.iter().any(|owner| has_rule(config, owner))
}

/// Whether a new object of `resource` is judged by the labels of its namespace.
pub fn selects_namespaces(config: &Config, resource: &str) -> bool {
    rules_of(config, resource).any(|rule| rule.namespace_selector.is_some())
}

/// An object that is about to be created.
#[derive(Clone, Copy, Debug)]
pub struct NewObject<'a> {
    /// As `plural` or `plural.group`.
    pub resource: &'a str,
    /// Empty if it is cluster-scoped.
    pub namespace: &'a str,
    /// The labels of that namespace. Only a rule with a `namespaceSelector` needs them.
    pub namespace_labels: Option<SharedPairs<'a>>,
    /// The object.
    pub object: &'a Manifest,
}

impl NewObject<'_> {
    /// The initializers that the rules make it wait for, in order and each once.
    pub fn initializers(&self, config: &Config) -> Vec<String> {
        let mut pending = Vec::new();
        if self.resource == "pods" && self.object.annotations().contains_key(MIRROR_POD) {
            return pending;
        }
        for rule in rules_of(config, self.resource) {
            if self.meets(rule) && !pending.contains(&rule.name.0) {
                pending.push(rule.name.0.clone());
            }
        }
        pending
    }

    fn meets(&self, rule: &Initializer) -> bool {
        let labels = self.object.labels();
        // As for admission webhooks, a Namespace is judged as its own namespace.
        let is_namespace = self.resource == "namespaces";
        let namespace = match is_namespace {
            true => self.object.name(),
            false => self.namespace,
        };
        let of_namespace = |key: &str| match key {
            "kubernetes.io/metadata.name" => Some(namespace),
            _ if is_namespace => labels.get(key).copied(),
            _ => self.namespace_labels?.get(key),
        };
        let is_chosen = match &rule.namespace_selector {
            None => true,
            // Whoever selects namespaces does not mean `*` to reach what is in none of them.
            Some(_) if self.namespace.is_empty() && !names(rule, self.resource) => false,
            Some(selector) => {
                (self.namespace.is_empty() && !is_namespace) || selector.matches(of_namespace)
            }
        };
        is_chosen
            && !rule.exempts(namespace)
            && (rule.object_selector.as_ref())
                .is_none_or(|selector| selector.matches(|key| labels.get(key).copied()))
            && (names(rule, self.resource) || !self.is_helm_release())
    }

    fn is_helm_release(&self) -> bool {
        self.resource == "secrets"
            && match self.object {
                Manifest::Json(secret) => secret["type"] == HELM_RELEASE,
                Manifest::Protobuf { raw, .. } => {
                    proto::string(raw, SECRET_TYPE).is_ok_and(|it| it == HELM_RELEASE)
                }
            }
    }
}
