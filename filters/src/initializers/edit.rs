//! Putting marks into the body of a write.

use serde_json::Value;

use super::{Marks, gate};
use crate::manifest::{child, members};
use crate::{BadManifest, Manifest};

/// Gives a whole object exactly these marks.
pub(super) fn put(object: &mut Manifest, marks: &Marks) -> Result<(), BadManifest> {
    object.remove_initializers();
    for (key, value) in marks.labels() {
        object.set_label(key, value.as_deref())?;
    }
    for (key, value) in marks.annotations() {
        object.set_annotation(key, value.as_deref())?;
    }
    Ok(())
}

/// Makes a merge patch of `stored` leave it with exactly these marks.
pub(super) fn put_in_patch(
    patch: &mut Manifest,
    is_strategic: bool,
    stored: &Value,
    marks: &Marks,
) -> Result<(), BadManifest> {
    patch.remove_initializers();
    if let Manifest::Json(patch) = patch {
        put_entries(patch, is_strategic, stored, "labels", &marks.labels())?;
        put_entries(
            patch,
            is_strategic,
            stored,
            "annotations",
            &marks.annotations(),
        )?;
    }
    match gate::holds(stored) {
        true => gate::set_in_patch(patch, is_strategic, stored, marks.hide()),
        false => Ok(()),
    }
}

fn put_entries(
    patch: &mut Value,
    is_strategic: bool,
    stored: &Value,
    name: &str,
    entries: &[(&str, Option<String>)],
) -> Result<(), BadManifest> {
    let old = &stored["metadata"][name];
    let has_directive = |value: &Value, word: &str| is_strategic && value["$patch"] == word;
    let given = patch["metadata"].get(name);
    let replaces = [&*patch, &patch["metadata"], &patch["metadata"][name]]
        .iter()
        .any(|level| has_directive(level, "replace"));
    let clears = !replaces && given.is_some_and(|it| it.is_null() || has_directive(it, "delete"));
    let map = members(child(child(patch, "metadata")?, name)?)?;
    if clears {
        // Key by key, so that the marks can be left out of it.
        let keys = old.as_object().into_iter().flat_map(|old| old.keys());
        *map = keys.map(|key| (key.clone(), Value::Null)).collect();
    }
    for (key, value) in entries {
        match value {
            None if replaces || old[key].is_null() => map.shift_remove(*key),
            value => map.insert((*key).to_owned(), value.clone().into()),
        };
    }
    Ok(())
}
