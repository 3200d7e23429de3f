//! What a write would make of an object, as far as that can be told without the apiserver.

use json_patch::jsonptr::Pointer;
use serde_json::Value;

use super::{BadManifest, Manifest, Payload, leading_to, patched, source};
use crate::initializers::Marks;

impl Payload {
    /// For a JSON patch that copies or moves values, one with the same effect on this version of
    /// `stored` that does not. A guard must judge, and then send, that one: a value could
    /// otherwise travel through a place that the guard leaves out, and change what it protects.
    pub fn spelled_out(&self, stored: &Value) -> Result<Option<Self>, BadManifest> {
        let Self::Operations(patch) = self else {
            return Ok(None);
        };
        if !patch.iter().any(|it| source(it).is_some()) {
            return Ok(None);
        }
        let shown = match Marks::of(&Manifest::Json(stored.clone())) {
            Some(marks) => marks.shown_on(stored)?,
            None => stored.clone(),
        };
        let outcome = Manifest::Json(patched(shown.clone(), patch)?);
        Ok(Some(Self::Operations(leading_to(&outcome, shown)?)))
    }

    /// The same write without `metadata.initializers`, which an apiserver would refuse. `None` if
    /// it does not mention that field. A JSON patch must be [spelled out](Self::spelled_out).
    pub fn without_initializers(&self) -> Option<Self> {
        let mut rest = self.clone();
        let has_changed = match &mut rest {
            Self::Operations(patch) => {
                let all = patch.len();
                let field = Pointer::from_static("/metadata/initializers");
                patch.0.retain(|it| !it.path().starts_with(field));
                patch.len() < all
            }
            other => other.manifest_mut()?.remove_initializers(),
        };
        has_changed.then_some(rest)
    }

    /// What it makes of `stored`, before defaults and webhooks. `None` if only the apiserver can
    /// tell. A strategic patch's lists replace the stored ones, which can only overstate a change.
    pub fn foresee(&self, stored: &Value) -> Option<Value> {
        let outcome = match self.without_initializers().as_ref().unwrap_or(self) {
            Self::Object(Manifest::Json(object)) => object.clone(),
            Self::Strategic(Manifest::Json(patch)) if has_directive(patch) => return None,
            Self::Merge(Manifest::Json(patch)) | Self::Strategic(Manifest::Json(patch)) => {
                let mut merged = stored.clone();
                json_patch::merge(&mut merged, patch);
                merged
            }
            Self::Operations(patch) => patched(stored.clone(), patch).ok()?,
            _ => return None,
        };
        outcome["metadata"].is_object().then_some(outcome)
    }
}

fn has_directive(patch: &Value) -> bool {
    match patch {
        Value::Object(members) => {
            (members.iter()).any(|(key, it)| key.starts_with('$') || has_directive(it))
        }
        Value::Array(items) => items.iter().any(has_directive),
        _ => false,
    }
}

/// Whether two versions of an object differ only in what controllers keep up for any object: its
/// status, its finalizers and its owners.
pub fn is_housekeeping(before: &Value, after: &Value) -> bool {
    let essence = |object: &Value| {
        let mut object = object.clone();
        let is_namespace = object["kind"] == "Namespace" && object["apiVersion"] == "v1";
        let mut leave_out = |pointer: &str, keys: &[&str]| {
            if let Some(Value::Object(members)) = object.pointer_mut(pointer) {
                members.retain(|key, _| !keys.contains(&key.as_str()));
            }
        };
        leave_out("", &["status"]);
        leave_out("/metadata", &["finalizers", "ownerReferences"]);
        leave_out(
            "/metadata",
            &["managedFields", "resourceVersion", "generation"],
        );
        if is_namespace {
            leave_out("/spec", &["finalizers"]);
        }
        object
    };
    essence(before) == essence(after)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_patch_that_keeps_doubling_the_object_is_left_to_the_apiserver() {
        let foresee = |copies: u32| {
            let copy = |n| json!({"op": "copy", "from": "/data", "path": format!("/data/{n}")});
            let patch = serde_json::from_value((0..copies).map(copy).collect()).unwrap();
            let stored = json!({"metadata": {}, "data": {"a": "x".repeat(10_000)}});
            Payload::Operations(patch).foresee(&stored)
        };
        assert!(foresee(3).is_some());
        assert!(foresee(10).is_none());
    }
}
