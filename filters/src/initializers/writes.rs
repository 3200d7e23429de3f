//! Rewriting a write so that it leaves the marks as they ought to be.
//!
//! Each rewrite also ties the write to the object that it was judged against: to its version while
//! that is pending, and afterwards to its uid, since a released object never becomes pending again.

use jiff::Timestamp;
use json_patch::PatchOperation;
use serde_json::{Value, json};

use super::new_object::drop_annotations;
use super::requested_change::{FIELD, Form, RequestedChange, field_of, raw_entry};
use super::{FAILURE, Marks, PENDING, SINCE, UNINITIALIZED, edit, gate};
use crate::manifest::{child, leading_to, patched};
use crate::{BadManifest, Cause, Manifest, Payload};

const PENDING_POINTER: &str = "/metadata/annotations/kubeveil.io~1pending-initializers";

/// Why a write cannot go ahead.
#[derive(Debug)]
pub enum Fault {
    /// It asks for marks that cannot be.
    Invalid(Cause),
    /// It was made from an earlier version of the object.
    Stale,
    /// Its body cannot be read.
    Manifest(BadManifest),
}

impl From<Cause> for Fault {
    fn from(cause: Cause) -> Self {
        Self::Invalid(cause)
    }
}

impl From<BadManifest> for Fault {
    fn from(error: BadManifest) -> Self {
        Self::Manifest(error)
    }
}

/// What a write asks of a pending object's marks.
#[derive(Debug)]
pub struct Revision {
    /// The marks that it wants.
    pub marks: Marks,
    /// Whether it would have removed or changed the label, which is the proxy's alone.
    pub touches_label: bool,
}

/// Rewrites an update of the pending object `stored`, whose marks are `old`. It then leaves the
/// marks that it asks for, or with `keeps_marks` the old ones.
pub fn revise_pending(
    payload: &mut Payload,
    stored: &Value,
    old: &Marks,
    keeps_marks: bool,
    now: Timestamp,
) -> Result<Revision, Fault> {
    let revise = |body: &mut Manifest, form: Form| {
        check_version(body, stored)?;
        let requested = RequestedChange::of(body, form, Some(old))?;
        let mut marks = old.with_pending(
            requested.pending.unwrap_or_else(|| old.pending.clone()),
            now,
        );
        marks.failure = marks.failure.or(requested.failure);
        let label = body.labels().get(UNINITIALIZED).copied();
        let touches_label = match form {
            Form::Replaced | Form::Patched => label != Some("true"),
            _ => raw_entry(body, "labels", UNINITIALIZED).is_some_and(|it| it != "true"),
        };
        let written = if keeps_marks { old } else { &marks };
        if matches!(form, Form::Merge | Form::Strategic) {
            edit::put_in_patch(body, form == Form::Strategic, stored, written)?;
        } else {
            edit::put(body, written)?;
            if gate::holds(stored) {
                gate::set(body, written.hide())?;
            }
        }
        body.set_resource_version(metadata(stored, "resourceVersion"))?;
        Ok(Revision {
            marks,
            touches_label,
        })
    };
    match payload {
        Payload::Object(body) => revise(body, Form::Replaced),
        Payload::Apply(body) => revise(body, Form::Declared),
        Payload::Merge(body) => revise(body, Form::Merge),
        Payload::Strategic(body) => revise(body, Form::Strategic),
        Payload::Operations(patch) => {
            let mut outcome = patched(old.shown_on(stored)?, patch)?;
            // These put `null` in place of what is gone.
            child(child(&mut outcome, "metadata")?, "initializers")?;
            if patch.iter().any(|it| it.path().as_str() == PENDING_POINTER) {
                child(
                    child(child(&mut outcome, "metadata")?, "annotations")?,
                    PENDING,
                )?;
            }
            let mut outcome = Manifest::Json(outcome);
            let revision = revise(&mut outcome, Form::Patched)?;
            *patch = leading_to(&outcome, stored.clone())?;
            Ok(revision)
        }
    }
}

/// Rewrites an update of the released object `stored`, so that it sets no mark. Returns whether
/// that made it depend on the object's version.
pub fn keep_released(payload: &mut Payload, stored: &Value) -> Result<bool, Fault> {
    let uid = metadata(stored, "uid");
    match payload {
        Payload::Operations(patch) if patch.iter().any(may_set_marks) => {
            let outcome = patched(stored.clone(), patch)?;
            let mut outcome = Manifest::Json(outcome);
            // `kubectl rollout undo` brings back the annotations of a ReplicaSet, with what that has copied.
            let replaces_all = |it: &PatchOperation| it.path().as_str() == "/metadata/annotations";
            if outcome.kind() == "Deployment" && patch.iter().any(replaces_all) {
                drop_annotations(&mut outcome)?;
            }
            leave_unmarked(&mut outcome, stored)?;
            check_version(&outcome, stored)?;
            outcome.set_resource_version(metadata(stored, "resourceVersion"))?;
            *patch = leading_to(&outcome, stored.clone())?;
            return Ok(true);
        }
        Payload::Operations(patch) => {
            if !uid.is_empty() {
                let precondition = json!({"op": "test", "path": "/metadata/uid", "value": uid});
                patch
                    .0
                    .splice(..0, serde_json::from_value(precondition).ok());
            }
        }
        Payload::Object(body)
        | Payload::Apply(body)
        | Payload::Merge(body)
        | Payload::Strategic(body) => {
            leave_unmarked(body, stored)?;
            if body.uid().is_empty() && !uid.is_empty() {
                body.set_uid(uid)?;
            }
        }
    }
    Ok(false)
}

fn leave_unmarked(body: &mut Manifest, stored: &Value) -> Result<(), Fault> {
    // Annotations from a write that bypassed the proxy do nothing without the label, and may stay.
    let is_new = |key: &&str| {
        let old = stored["metadata"]["annotations"][*key].as_str();
        old.is_none()
            || body
                .annotations()
                .get(key)
                .is_some_and(|it| Some(*it) != old)
    };
    let new: Vec<_> = [PENDING, FAILURE, SINCE]
        .into_iter()
        .filter(is_new)
        .collect();
    let is_set = |key| {
        new.contains(&key) && (body.annotations().get(key)).is_some_and(|it| !it.trim().is_empty())
    };
    let is_blank = |field: &Value| {
        let is_empty = |value: &Value| value.is_null() || *value == json!([]);
        field.is_null()
            || field
                .as_object()
                .is_some_and(|it| it.values().all(is_empty))
    };
    if body.labels().contains_key(UNINITIALIZED)
        || is_set(PENDING)
        || is_set(FAILURE)
        || !field_of(body).is_none_or(is_blank)
    {
        // An initializer that lost a race expects a conflict, on which it reads again.
        check_version(body, stored)?;
        let why = "field is immutable once initialization has completed";
        return Err(Cause::invalid_value(FIELD, "null", why).into());
    }
    body.remove_initializers();
    // In a whole object, the apiserver would read a `null` here as an empty value.
    body.set_label(UNINITIALIZED, None)?;
    Ok(new
        .into_iter()
        .try_for_each(|key| body.set_annotation(key, None))?)
}

fn may_set_marks(operation: &PatchOperation) -> bool {
    let path = operation.path().as_str();
    let holds_marks = matches!(
        path,
        "" | "/metadata" | "/metadata/labels" | "/metadata/annotations"
    );
    let value = match operation {
        PatchOperation::Add(it) => Some(&it.value),
        PatchOperation::Replace(it) => Some(&it.value),
        PatchOperation::Copy(_) | PatchOperation::Move(_) => None,
        PatchOperation::Remove(_) | PatchOperation::Test(_) => return false,
    };
    let names_mark =
        |text: String| text.contains("kubeveil.io/") || text.contains("\"initializers\"");
    path.starts_with("/metadata/initializers")
        || (path.starts_with("/metadata/") && path.contains("/kubeveil.io~1"))
        || (holds_marks && value.map(Value::to_string).is_none_or(names_mark))
}

fn metadata<'a>(object: &'a Value, name: &str) -> &'a str {
    object["metadata"][name].as_str().unwrap_or("")
}

fn check_version(body: &Manifest, stored: &Value) -> Result<(), Fault> {
    match body.resource_version() {
        "" | "0" => Ok(()),
        version if version == metadata(stored, "resourceVersion") => Ok(()),
        _ => Err(Fault::Stale),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The outcome of a write that was judged against `judged`, and then met `met`.
    fn outcome(content_type: &str, body: &Value, judged: &Value, met: &Value) -> Option<Value> {
        let mut payload = Payload::parse(content_type, body.to_string().as_bytes()).unwrap();
        match Marks::of(&Manifest::Json(judged.clone())) {
            Some(old) => {
                drop(revise_pending(&mut payload, judged, &old, false, Timestamp::MIN).unwrap())
            }
            None => drop(keep_released(&mut payload, judged).unwrap()),
        }
        match payload {
            Payload::Operations(patch) => patched(met.clone(), &patch).ok(),
            other => {
                let mut merged = met.clone();
                json_patch::merge(
                    &mut merged,
                    &serde_json::from_slice(&other.encode().1).unwrap(),
                );
                Some(merged)
            }
        }
    }

    #[test]
    fn a_write_does_not_fit_any_object_but_the_one_it_was_judged_against() {
        let object = |uid: &str, version: &str, label: &str| {
            let labels = json!({label: "true"});
            json!({"metadata": {"uid": uid, "resourceVersion": version, "labels": labels}})
        };
        let met = object("new", "9", UNINITIALIZED);
        let unlabel = json!({"metadata": {"labels": null}});
        let remove = json!([{"op": "remove", "path": "/metadata/labels"}]);
        for (judged, field) in [
            (object("old", "5", "app"), "uid"),
            (object("new", "8", UNINITIALIZED), "resourceVersion"),
        ] {
            for (content_type, body) in [
                ("application/json", &unlabel),
                ("application/apply-patch+yaml", &unlabel),
                ("application/merge-patch+json", &unlabel),
                ("application/strategic-merge-patch+json", &unlabel),
                ("application/json-patch+json", &remove),
            ] {
                assert!(outcome(content_type, body, &judged, &judged).is_some());
                // The apiserver refuses an outcome whose uid or version is not the stored one.
                let fits = outcome(content_type, body, &judged, &met)
                    .is_some_and(|it| it["metadata"][field] == met["metadata"][field]);
                assert!(!fits, "{content_type} by {field}");
            }
        }
    }
}
