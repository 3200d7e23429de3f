//! The controller's record of a namespace, kept in an annotation of that namespace.
//!
//! It is written ahead: an object is listed before it is created, and struck out after it is
//! deleted. It never suffices to delete anything, since the object must carry the marks too.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{BOOKS, STATUS};
use crate::config::Profile;
use crate::{BadManifest, Manifest, Payload};

/// By the name of the profile.
pub type Books = BTreeMap<String, Entry>;

/// How one profile stands with one namespace.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Entry {
    /// How far it has come.
    pub state: State,
    /// What is wrong, if the last attempt failed.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub error: String,
    /// What else a person should know, such as what is being waited for.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub note: String,
    /// The object that asked for the namespace, as `resource/[namespace/]name`.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub requester: String,
    /// Whether the namespace was created for that requester.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub created: bool,
    /// What each lookup found.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub lookups: BTreeMap<String, Pin>,
    /// The objects that the profile may have made.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub objects: Vec<Made>,
    /// The profile's `purge`, which must outlast the profile.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub purge: Vec<String>,
}

/// The steps of a profile in a namespace.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum State {
    /// Some of its objects may be missing.
    #[default]
    Provisioning,
    /// All of them exist.
    Ready,
    /// It is no longer requested, but keeps its objects as they are.
    Kept,
    /// Its objects are being removed.
    Retiring,
    /// They are gone.
    Retired,
}

/// The match of a lookup. It stands until the namespace asks for another, so that neither a
/// rename nor a later namesake moves the namespace.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pin {
    /// What was looked for.
    pub equals: String,
    /// What was found, as `[namespace/]name`.
    pub found: String,
}

/// An object of a profile.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Made {
    /// `plural` or `plural.group`.
    pub resource: String,
    /// The version of that group.
    pub version: String,
    /// Empty if it is cluster-scoped.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub namespace: String,
    /// Its name.
    pub name: String,
    /// A digest of what was last applied, and of the fields that kubeveil then owned.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub applied: String,
}

impl Made {
    /// Whether both are one object.
    pub fn is(&self, other: &Self) -> bool {
        (&self.resource, &self.namespace, &self.name)
            == (&other.resource, &other.namespace, &other.name)
    }
}

impl std::fmt::Display for Made {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let slash = if self.namespace.is_empty() { "" } else { "/" };
        let (resource, namespace, name) = (&self.resource, &self.namespace, &self.name);
        write!(f, "{resource} {namespace}{slash}{name}")
    }
}

impl Entry {
    /// Whether deleting `namespace` leaves something for the controller to do.
    pub fn needs_token(&self, namespace: &str) -> bool {
        !self.purge.is_empty() || self.objects.iter().any(|it| it.namespace != namespace)
    }

    /// One word for how it stands, and the details.
    pub fn summary(&self) -> (String, &str) {
        match self.error.as_str() {
            "" => (format!("{:?}", self.state), &self.note),
            error => ("Failed".to_owned(), error),
        }
    }
}

type Pairs = BTreeMap<String, String>;

/// The part of a namespace that profiles read and set.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Metadata {
    /// Its name.
    pub name: String,
    /// Its labels.
    pub labels: Pairs,
    /// Its annotations, the books among them.
    pub annotations: Pairs,
}

impl Metadata {
    /// The namespace `name` as `manifest` has it, with the label that the apiserver would add.
    pub fn of(name: &str, manifest: &Manifest) -> Self {
        let owned = |pairs: BTreeMap<&str, &str>| -> Pairs {
            (pairs.into_iter().map(|(k, v)| (k.into(), v.into()))).collect()
        };
        let mut labels = owned(manifest.labels());
        labels.insert("kubernetes.io/metadata.name".to_owned(), name.to_owned());
        Self {
            name: name.to_owned(),
            labels,
            annotations: owned(manifest.annotations()),
        }
    }

    /// Its books, or why they cannot be read.
    pub fn books(&self) -> Result<Books, String> {
        let text = self.annotations.get(BOOKS).map_or("{}", String::as_str);
        (serde_json::from_str(text)).map_err(|it| format!("the annotation {BOOKS} is broken: {it}"))
    }

    /// Records `books`, and the status that follows from them.
    pub fn set_books(&mut self, books: &Books) {
        let line = |(profile, entry): (&String, &Entry)| match entry.summary() {
            (word, "") => format!("{profile}: {word}"),
            (word, details) => format!("{profile}: {word}: {details}"),
        };
        let status: Vec<_> = books.iter().map(line).collect();
        for (key, value) in [
            (BOOKS, json!(books).to_string()),
            (STATUS, status.join("\n")),
        ] {
            put(
                &mut self.annotations,
                key,
                (!books.is_empty()).then_some(&value),
            );
        }
    }

    /// Takes the books and the status from `stored`.
    pub fn restore_books(&mut self, stored: &Self) {
        for key in [BOOKS, STATUS] {
            put(&mut self.annotations, key, stored.annotations.get(key));
        }
    }

    /// Takes the labels and annotations that `profile` sets from `stored`.
    pub fn restore(&mut self, profile: &Profile, stored: &Self) {
        for key in profile.labels.keys() {
            put(&mut self.labels, key, stored.labels.get(key));
        }
        for key in profile.annotations.keys() {
            put(&mut self.annotations, key, stored.annotations.get(key));
        }
    }

    /// The `metadata` of a merge patch that turns `stored` into this.
    pub fn patch_of(&self, stored: &Self) -> Value {
        let patch = |new: &Pairs, old: &Pairs| -> Map<_, _> {
            let keys = old.keys().chain(new.keys());
            keys.map(|key| (key.clone(), json!(new.get(key)))).collect()
        };
        json!({
            "labels": patch(&self.labels, &stored.labels),
            "annotations": patch(&self.annotations, &stored.annotations),
        })
    }

    /// Edits `payload`, which would turn `stored` into `outcome`, so that it gives this instead.
    pub fn write_into(
        &self,
        payload: &mut Payload,
        stored: &Self,
        outcome: &Self,
    ) -> Result<(), BadManifest> {
        match payload {
            Payload::Object(manifest) | Payload::Apply(manifest) => {
                for (key, value) in changes(&outcome.labels, &self.labels) {
                    manifest.set_label(key, value)?;
                }
                for (key, value) in changes(&outcome.annotations, &self.annotations) {
                    manifest.set_annotation(key, value)?;
                }
            }
            Payload::Merge(Manifest::Json(patch)) | Payload::Strategic(Manifest::Json(patch)) => {
                let metadata = crate::manifest::child(patch, "metadata")?;
                let mut maps = self.patch_of(stored);
                for key in ["labels", "annotations"] {
                    *crate::manifest::child(metadata, key)? = maps[key].take();
                }
            }
            Payload::Merge(_) | Payload::Strategic(_) => {}
            Payload::Operations(patch) => {
                let operations: Vec<_> = serde_json::from_value(json!([
                    {"op": "add", "path": "/metadata/labels", "value": self.labels},
                    {"op": "add", "path": "/metadata/annotations", "value": self.annotations},
                ]))
                .map_err(|error| BadManifest::Syntax(error.to_string()))?;
                patch.0.extend(operations);
            }
        }
        Ok(())
    }

    /// The keys that a write would have changed from `stored` in `outcome`, and that this overrules.
    pub fn overruled<'a>(&'a self, stored: &Self, outcome: &'a Self) -> Vec<&'a str> {
        let of = |own: &'a Pairs, stored: &Pairs, outcome: &'a Pairs| -> Vec<&'a str> {
            let is_overruled = |key: &&String| {
                own.get(*key) != outcome.get(*key) && stored.get(*key) != outcome.get(*key)
            };
            (outcome.keys().filter(is_overruled).map(String::as_str)).collect()
        };
        let mut keys = of(&self.labels, &stored.labels, &outcome.labels);
        keys.extend(of(
            &self.annotations,
            &stored.annotations,
            &outcome.annotations,
        ));
        keys
    }
}

fn put(pairs: &mut Pairs, key: &str, value: Option<&String>) {
    match value {
        Some(value) => pairs.insert(key.to_owned(), value.clone()),
        None => pairs.remove(key),
    };
}

fn changes<'a>(old: &'a Pairs, new: &'a Pairs) -> impl Iterator<Item = (&'a str, Option<&'a str>)> {
    let keys = old.keys().chain(new.keys());
    keys.filter(|key| old.get(*key) != new.get(*key))
        .map(|key| (key.as_str(), new.get(key).map(String::as_str)))
}
