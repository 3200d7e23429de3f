//! What the state of a namespace allows.

use kubeveil_cache::wire::{Document, FieldPath, Malformed};

use crate::{Cause, Status};

/// Where a namespace is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// It does not exist.
    Missing,
    /// It takes new content.
    Active,
    /// It is being deleted.
    Terminating,
}

impl Phase {
    /// The phase of a Namespace in JSON, whose metadata is enough.
    pub fn of(namespace: Document<'_>) -> Result<Self, Malformed> {
        let deleted = namespace.read(&FieldPath::of(["metadata", "deletionTimestamp"]))?;
        Ok(deleted.scalar().map_or(Self::Active, |_| Self::Terminating))
    }
}

/// The apiserver's own refusal of a create of `name` in `namespace`, if its phase calls for one.
pub fn refuse_create(phase: Phase, namespace: &str, resource: &str, name: &str) -> Option<Status> {
    match phase {
        Phase::Active => None,
        Phase::Missing => Some(Status::not_found("namespaces", namespace)),
        Phase::Terminating => Some(terminating("create new", namespace, resource, name)),
    }
}

/// The refusal of an update in a terminating namespace that is no part of its clean-up.
pub fn refuse_update(namespace: &str, resource: &str, name: &str) -> Status {
    terminating("update", namespace, resource, name)
}

fn terminating(action: &str, namespace: &str, resource: &str, name: &str) -> Status {
    let why = format!(
        "unable to {action} content in namespace {namespace} because it is being terminated"
    );
    Status::forbidden(resource, name, &why).because(Cause {
        reason: "NamespaceTerminating".to_owned(),
        message: format!("namespace {namespace} is being terminated"),
        field: "metadata.namespace".to_owned(),
    })
}

/// The apiserver's own refusal to delete `namespace`, if a cluster cannot do without it.
pub fn refuse_delete(namespace: &str) -> Option<Status> {
    matches!(namespace, "default" | "kube-system" | "kube-public")
        .then(|| Status::forbidden("namespaces", namespace, "this namespace may not be deleted"))
}

/// Whether a PUT of a free name creates an object of this built-in, namespaced resource.
pub fn is_created_by_put(resource: &str) -> bool {
    matches!(
        resource,
        "endpoints"
            | "events"
            | "events.events.k8s.io"
            | "leasecandidates.coordination.k8s.io"
            | "leases.coordination.k8s.io"
            | "limitranges"
            | "rolebindings.rbac.authorization.k8s.io"
            | "roles.rbac.authorization.k8s.io"
            | "services"
    )
}
