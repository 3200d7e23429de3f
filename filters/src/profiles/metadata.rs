//! The labels and annotations of a namespace, and the edits that bring a write into line with them.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::{ProfileStatus, ProfileStatuses, STATUS, STATUSES};
use crate::config::Profile;
use crate::manifest::child;
use crate::{BadManifest, Manifest, Payload};

type Pairs = BTreeMap<String, String>;

/// The part of a namespace that profiles read and set.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Metadata {
    /// Its name.
    pub name: String,
    /// Its labels.
    pub labels: Pairs,
    /// Its annotations, including the one that stores the profile statuses.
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

    /// Its profile statuses, or why they cannot be read.
    pub fn statuses(&self) -> Result<ProfileStatuses, String> {
        // The apiserver stores a `null` as the empty string.
        let text = self.annotations.get(STATUSES).filter(|it| !it.is_empty());
        let text = text.map_or("{}", String::as_str);
        (serde_json::from_str(text))
            .map_err(|it| format!("the annotation {STATUSES} is broken: {it}"))
    }

    /// Records `statuses`, and the summary for people that follows from them.
    pub fn set_statuses(&mut self, statuses: &ProfileStatuses) {
        let line = |(profile, status): (&String, &ProfileStatus)| match status.summary() {
            (word, "") => format!("{profile}: {word}"),
            (word, details) => format!("{profile}: {word}: {details}"),
        };
        let summary: Vec<_> = statuses.iter().map(line).collect();
        for (key, value) in [
            (STATUSES, json!(statuses).to_string()),
            (STATUS, summary.join("\n")),
        ] {
            put(
                &mut self.annotations,
                key,
                (!statuses.is_empty()).then_some(&value),
            );
        }
    }

    /// Takes the profile statuses and their summary from `stored`.
    pub fn restore_statuses(&mut self, stored: &Self) {
        for key in [STATUSES, STATUS] {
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
                let metadata = child(patch, "metadata")?;
                let mut maps = self.patch_of(stored);
                for key in ["labels", "annotations"] {
                    *child(metadata, key)? = maps[key].take();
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
