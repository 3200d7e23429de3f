//! Labels that are worked out when a reply is written, not when an object is stored.

use std::sync::Arc;

use kubeveil_cache::wire::{Document, FieldPath, Found};
use kubeveil_cache::{Computed, ComputedValue, Object};

use super::label_value;
use crate::BadTerm;

/// Whether `path` is a map or a list in every object that has it.
pub(crate) fn is_never_scalar(path: &FieldPath) -> bool {
    let path = path.to_string();
    let in_metadata = path.strip_prefix("metadata.").unwrap_or("");
    path == "metadata"
        || matches!(
            in_metadata,
            "labels" | "annotations" | "ownerReferences" | "finalizers" | "managedFields"
        )
}

#[derive(Clone, Debug, PartialEq)]
enum Part {
    Field(FieldPath),
    OwnerKind,
    OwnerName,
    OwnerUid,
}

/// A label that follows from the object alone.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ObjectLabel {
    key: Arc<str>,
    part: Part,
}

impl ObjectLabel {
    /// The field that it reads, if it reads one.
    pub fn path(&self) -> Option<&FieldPath> {
        match &self.part {
            Part::Field(path) => Some(path),
            _ => None,
        }
    }
}

impl Computed for ObjectLabel {
    fn key(&self) -> &Arc<str> {
        &self.key
    }

    fn compute(&self, object: Document<'_>) -> ComputedValue {
        let owner = || object.controller().ok().flatten();
        let text = match &self.part {
            Part::Field(path) => match object.read(path) {
                Ok(Found::Scalar(text)) => Some(text),
                Ok(Found::Composite) => return ComputedValue::Composite,
                Ok(Found::Absent) | Err(_) => None,
            },
            Part::OwnerKind => owner().map(|owner| owner.kind),
            Part::OwnerName => owner().map(|owner| owner.name),
            Part::OwnerUid => owner().map(|owner| owner.uid),
        };
        text.map_or(ComputedValue::Absent, |text| {
            ComputedValue::Label(label_value(&text).into())
        })
    }
}

/// A label that follows from the object's namespace.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct NamespaceLabel {
    key: String,
    of_namespace: ObjectLabel,
}

impl NamespaceLabel {
    pub(crate) fn from_label(key: &str, label: &str) -> Self {
        Self::new(key, FieldPath::of(["metadata", "labels", label]))
    }

    pub(crate) fn from_annotation(key: &str, annotation: &str) -> Self {
        Self::new(key, FieldPath::annotation(annotation))
    }

    fn new(key: &str, path: FieldPath) -> Self {
        Self {
            key: key.to_owned(),
            // Named for its source: two resources may give one key different sources.
            of_namespace: ObjectLabel {
                key: path.to_string().into(),
                part: Part::Field(path),
            },
        }
    }

    /// The label's key.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// The path in a Namespace that it is read from.
    pub fn source(&self) -> &str {
        &self.of_namespace.key
    }

    /// Its value for the objects in `namespace`.
    pub fn value(&self, namespace: Option<&Object>) -> ComputedValue {
        namespace.map_or(ComputedValue::Absent, |it| it.computed(&self.of_namespace))
    }
}

/// A selector key that needs no configuration.
pub(crate) enum BuiltIn {
    Object(ObjectLabel),
    Namespace(NamespaceLabel),
}

impl BuiltIn {
    /// Whether `key` is in the domains that such keys own.
    pub fn owns(key: &str) -> bool {
        (key.split_once('/')).is_some_and(|(domain, _)| domain.ends_with(".kubeveil.io"))
    }

    /// The meaning of a key that [`owns`](Self::owns) accepts, for objects of `resource`.
    pub fn parse(key: &str, resource: &str) -> Result<Self, BadTerm> {
        let part = match key.split_once(".kubeveil.io/") {
            Some(("namespace", label)) => {
                return Ok(Self::Namespace(NamespaceLabel::from_label(key, label)));
            }
            Some(("owner", "kind")) => Part::OwnerKind,
            Some(("owner", "name")) => Part::OwnerName,
            Some(("owner", "uid")) => Part::OwnerUid,
            Some(("field", path)) => match FieldPath::parse(path)? {
                path if is_never_scalar(&path) => return Err(BadTerm::Composite(key.to_owned())),
                path => Part::Field(path.in_resource(resource)),
            },
            _ => return Err(BadTerm::UnknownKey(key.to_owned())),
        };
        let key = key.into();
        Ok(Self::Object(ObjectLabel { key, part }))
    }
}
