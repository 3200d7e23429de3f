//! The marks of an object that is being created.

use super::requested_change::{FIELD, Form, RequestedChange, field_of, raw_entry};
use super::{FAILURE, Marks, OPTED_OUT, PENDING, SINCE, UNINITIALIZED, edit, gate};
use crate::{BadManifest, Cause, Manifest};

const REVISION: &str = "deployment.kubernetes.io/revision";

/// Whether `object` sets any mark itself.
pub fn carries_marks(object: &Manifest) -> bool {
    let annotations = object.annotations();
    let has =
        |key| annotations.contains_key(key) || raw_entry(object, "annotations", key).is_some();
    object.labels().contains_key(UNINITIALIZED)
        || has(PENDING)
        || has(FAILURE)
        || field_of(object).is_some_and(|field| !field.is_null())
}

pub(super) fn drop_annotations(object: &mut Manifest) -> Result<(), BadManifest> {
    [PENDING, FAILURE, SINCE, OPTED_OUT]
        .into_iter()
        .try_for_each(|key| object.set_annotation(key, None))
}

/// Kubernetes copies a workload's annotations to its revisions, and not its labels. What they say
/// of initializers is about the workload, so it is taken off a new object of `resource`.
pub fn drop_inherited_marks(resource: &str, object: &mut Manifest) -> Result<(), BadManifest> {
    let is_revision = is_revision(resource)
        && (object.has_controller() || object.annotations().contains_key(REVISION));
    match is_revision && !object.labels().contains_key(UNINITIALIZED) {
        true => drop_annotations(object),
        false => Ok(()),
    }
}

/// The list that a new object brings along, in place of that of the rules. An empty one opts out.
pub fn own_list(object: &Manifest) -> Result<Option<Vec<String>>, Cause> {
    let requested = RequestedChange::of(object, Form::Declared, None)?;
    match requested.failure {
        None => Ok(requested.pending),
        Some(failure) => {
            let why = "may not be set on a new object";
            Err(Cause::invalid_value(
                format!("{FIELD}.result"),
                &failure,
                why,
            ))
        }
    }
}

/// Makes a new object wait for `pending`. With `takes_gate` it is a pod, and is held too.
pub fn mark_new(
    object: &mut Manifest,
    pending: Vec<String>,
    takes_gate: bool,
) -> Result<(), BadManifest> {
    let marks = Marks {
        pending,
        ..Marks::default()
    };
    edit::put(object, &marks)?;
    match takes_gate {
        true => gate::set(object, marks.hide()),
        false => Ok(()),
    }
}

/// Whether objects of `resource` get their annotations from their owner, and not from its template.
pub fn is_revision(resource: &str) -> bool {
    matches!(resource, "replicasets.apps" | "controllerrevisions.apps")
}

/// Whether `object` has a list and no label, as a revision has that was made from a pending workload.
pub fn inherits_marks(object: &Manifest) -> bool {
    object.annotations().contains_key(PENDING) && !object.labels().contains_key(UNINITIALIZED)
}

/// Notes on a new object that its creator has opted out of the initializers.
pub fn record_opt_out(object: &mut Manifest) -> Result<(), BadManifest> {
    object.set_annotation(OPTED_OUT, Some("true"))
}

/// Removes that note, which anyone can write or copy, and returns whether it was there.
pub fn take_opt_out(object: &mut Manifest) -> Result<bool, BadManifest> {
    let is_noted = object.annotations().contains_key(OPTED_OUT);
    if is_noted {
        object.set_annotation(OPTED_OUT, None)?;
    }
    Ok(is_noted)
}
