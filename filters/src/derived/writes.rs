//! Keeping derived labels out of writes, and stored labels of the same key in etcd.

use std::collections::BTreeMap;

use json_patch::{Patch, PatchOperation};
use serde_json::Value;

use super::BuiltIn;
use crate::manifest::{child, leading_to, members, patched, source};
use crate::{BadManifest, Manifest, Payload, ResourceRules};

/// Each one rewrites the whole body.
const MAX_RESTORED: usize = 64;

/// Labels by key.
pub type Labels = BTreeMap<String, String>;

/// The label keys that are derived for one resource: its configured ones, and all built-in ones.
#[derive(Clone, Copy, Debug)]
pub struct DerivedKeys<'a>(pub &'a ResourceRules);

impl DerivedKeys<'_> {
    /// Whether `key` is one of them.
    pub fn contains(self, key: &str) -> bool {
        BuiltIn::owns(key) || self.is_configured(key)
    }

    /// Whether `key` is a configured one.
    pub fn is_configured(self, key: &str) -> bool {
        self.0.derived_keys().any(|derived| derived == key)
    }

    /// Whether any is configured.
    pub fn are_configured(self) -> bool {
        self.0.derived_keys().next().is_some()
    }

    /// Whether a body in any encoding may name a built-in key. Most do not, and stay unopened.
    pub fn may_occur_in(body: &[u8]) -> bool {
        memchr::memmem::find(body, b".kubeveil.io").is_some()
    }

    /// The derived labels that `manifest` sets.
    pub fn set_by(self, manifest: &Manifest) -> Labels {
        let derived = manifest
            .labels()
            .into_iter()
            .filter(|(key, _)| self.contains(key));
        derived
            .map(|(key, value)| (key.into(), value.into()))
            .collect()
    }

    /// Whether [`restore`](Self::restore) has anything to do.
    pub fn are_touched_by(self, payload: &Payload) -> bool {
        match payload {
            Payload::Object(it) => self.are_configured() || !self.set_by(it).is_empty(),
            Payload::Apply(it) => !self.set_by(it).is_empty(),
            Payload::Merge(Manifest::Json(patch)) | Payload::Strategic(Manifest::Json(patch)) => {
                match patch["metadata"].get("labels") {
                    Some(Value::Object(labels)) => {
                        (labels.keys()).any(|key| self.contains(key) || key == "$patch")
                    }
                    Some(_) => self.are_configured(),
                    None => self.are_configured() && patch["metadata"]["$patch"] == "replace",
                }
            }
            Payload::Operations(patch) => patch.iter().any(|operation| {
                // The stored object may lack the map that its derived labels make it show.
                let reaches_labels = |path: &str| {
                    "/metadata/labels".starts_with(path) || path.starts_with("/metadata/labels/")
                };
                pointers(operation).any(reaches_labels)
            }),
            Payload::Merge(_) | Payload::Strategic(_) => false,
        }
    }

    /// Edits an update so that it leaves derived keys as `stored` has them. A JSON patch must be
    /// [resolved](Self::resolve) instead.
    pub fn restore(self, payload: &mut Payload, stored: &Labels) -> Result<(), BadManifest> {
        let kept = || stored.iter().filter(|(key, _)| self.contains(key));
        match payload {
            Payload::Object(object) => self.restore_object(object, stored)?,
            // A manager that leaves a key out gives it up, which would erase what it once stored.
            Payload::Apply(object) => {
                let set = self.set_by(object);
                restore_keys(object, &set, set.keys(), stored)?;
            }
            Payload::Merge(Manifest::Json(patch)) | Payload::Strategic(Manifest::Json(patch)) => {
                let metadata = child(patch, "metadata")?;
                let mut replaces = metadata["$patch"] == "replace";
                let labels = child(metadata, "labels")?;
                let clears = !replaces && (labels.is_null() || labels["$patch"] == "delete");
                replaces |= labels["$patch"] == "replace";
                let labels = members(labels)?;
                if clears {
                    *labels = stored
                        .keys()
                        .map(|key| (key.clone(), Value::Null))
                        .collect();
                }
                labels.retain(|key, _| !self.contains(key));
                if replaces {
                    labels.extend(kept().map(|(key, value)| (key.clone(), value.as_str().into())));
                }
            }
            Payload::Merge(_) | Payload::Strategic(_) | Payload::Operations(_) => {}
        }
        Ok(())
    }

    fn restore_object(self, object: &mut Manifest, stored: &Labels) -> Result<(), BadManifest> {
        let set = self.set_by(object);
        let lost = (stored.keys()).filter(|key| self.contains(key) && !set.contains_key(*key));
        restore_keys(object, &set, set.keys().chain(lost), stored)
    }

    /// Rewrites a JSON patch that was written against `shown` into one with the same effect on
    /// `stored`, less its effect on derived labels. Also returns what it would have made of
    /// `shown`. The new patch fails with a conflict if the object has changed since.
    pub fn resolve(
        self,
        patch: &Patch,
        shown: &Value,
        stored: &Value,
    ) -> Result<(Patch, Manifest), BadManifest> {
        let intended = Manifest::Json(patched(shown.clone(), patch)?);
        let stored_object = Manifest::Json(stored.clone());
        let labels = stored_object.labels().into_iter();
        let labels = labels
            .map(|(key, value)| (key.into(), value.into()))
            .collect();
        let mut result = intended.clone();
        self.restore_object(&mut result, &labels)?;

        let mut base = stored.clone();
        // Shown but not stored; the diff has it only if the patch changed it.
        if let Some(initializers) = shown["metadata"].get("initializers") {
            *child(child(&mut base, "metadata")?, "initializers")? = initializers.clone();
        }
        Ok((leading_to(&result, base)?, intended))
    }
}

/// Gives each of `keys` its stored value in `object`, which has `set` now.
fn restore_keys<'a>(
    object: &mut Manifest,
    set: &Labels,
    keys: impl Iterator<Item = &'a String>,
    stored: &Labels,
) -> Result<(), BadManifest> {
    let differing = keys.filter(|key| set.get(*key) != stored.get(*key));
    for (count, key) in differing.enumerate() {
        if count == MAX_RESTORED {
            return Err(BadManifest::Limit(
                "derived labels in a write",
                MAX_RESTORED,
            ));
        }
        object.set_label(key, stored.get(key).map(String::as_str))?;
    }
    Ok(())
}

/// The places that an operation reads or writes.
fn pointers(operation: &PatchOperation) -> impl Iterator<Item = &str> {
    let from = source(operation).map(|from| from.as_str());
    std::iter::once(operation.path().as_str()).chain(from)
}
