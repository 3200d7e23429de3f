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
        Phase::Terminating => {
            let why = format!(
                "unable to create new content in namespace {namespace} because it is being \
                 terminated"
            );
            Some(Status::forbidden(resource, name, &why).because(Cause {
                reason: "NamespaceTerminating".to_owned(),
                message: format!("namespace {namespace} is being terminated"),
                field: "metadata.namespace".to_owned(),
            }))
        }
    }
}
