//! An object as the apiserver returned it.

use kubeveil_cache::wire::{Document, Encoding, FieldPath};
use serde_json::Value;

use super::{INITIALIZER, MADE_BY, MADE_FOR, MANAGED_BY_HAND, Metadata};
use crate::Manifest;
use crate::initializers::{PENDING, UNINITIALIZED};

/// An object in JSON. What it lacks reads as the empty string.
#[derive(Clone, Debug, PartialEq, serde::Deserialize)]
pub struct Live(pub Value);

impl Live {
    /// A string in its metadata, such as `uid`.
    pub fn meta(&self, key: &str) -> &str {
        self.0["metadata"][key].as_str().unwrap_or("")
    }

    /// Its name.
    pub fn name(&self) -> &str {
        self.meta("name")
    }

    /// `namespace/name`, or the name alone.
    pub fn key(&self) -> String {
        match self.meta("namespace") {
            "" => self.name().to_owned(),
            namespace => format!("{namespace}/{}", self.name()),
        }
    }

    /// One of its labels.
    pub fn label(&self, key: &str) -> &str {
        self.0["metadata"]["labels"][key].as_str().unwrap_or("")
    }

    /// One of its annotations.
    pub fn annotation(&self, key: &str) -> &str {
        let annotations = &self.0["metadata"]["annotations"];
        annotations[key].as_str().unwrap_or("")
    }

    /// The scalar at `path`, as text.
    pub fn field(&self, path: &FieldPath) -> String {
        let json = self.0.to_string();
        let found = Document::new(Encoding::Json, json.as_bytes()).read(path);
        let text = found.as_ref().ok().and_then(|found| found.scalar());
        text.unwrap_or("").to_owned()
    }

    /// Whether its deletion has begun.
    pub fn is_deleting(&self) -> bool {
        !self.meta("deletionTimestamp").is_empty()
    }

    /// Whether initializers have yet to finish it.
    pub fn is_pending(&self) -> bool {
        !self.label(UNINITIALIZED).is_empty()
    }

    /// Whether it is a Namespace that the built-in initializer has yet to finish.
    pub fn awaits_profiles(&self) -> bool {
        let mut pending = self.annotation(PENDING).split(',');
        pending.any(|name| name.trim() == INITIALIZER)
    }

    /// What profiles read and set of a Namespace.
    pub fn metadata(&self) -> Metadata {
        Metadata::of(self.name(), &Manifest::Json(self.0.clone()))
    }

    /// Whether a person has taken it over.
    fn is_by_hand(&self) -> bool {
        [
            self.label(MANAGED_BY_HAND),
            self.annotation(MANAGED_BY_HAND),
        ]
        .contains(&"true")
    }

    /// Whether `profile` made it for `namespace`, and may still change or delete it.
    pub fn belongs_to(&self, profile: &str, namespace: &str) -> bool {
        (self.label(MADE_BY), self.label(MADE_FOR)) == (profile, namespace) && !self.is_by_hand()
    }
}
