//! Applying a client's JSON patch within bounds.

use serde_json::Value;

use super::BadManifest;

/// The apiserver's own limit on what the `copy` operations of a JSON patch may add.
const MAX_COPIED: usize = 3 << 20;
/// The apiserver's own limit.
const MAX_OPERATIONS: usize = 10_000;
/// What `serde_json` reads.
const MAX_DEPTH: usize = 128;

fn depth(value: &Value) -> usize {
    match value {
        Value::Array(elements) => 1 + elements.iter().map(depth).max().unwrap_or(0),
        Value::Object(members) => 1 + members.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

/// What `patch` makes of `object`. Each copy can double its size, and each move its depth, on
/// which everything here recurses. So both are checked before every operation.
pub(crate) fn patched(mut object: Value, patch: &json_patch::Patch) -> Result<Value, BadManifest> {
    use json_patch::PatchOperation::{Add, Copy, Move, Remove, Replace, Test};
    if patch.len() > MAX_OPERATIONS {
        return Err(BadManifest::Limit(
            "operations in a JSON patch",
            MAX_OPERATIONS,
        ));
    }
    let mut copied = 0;
    for (index, operation) in patch.iter().enumerate() {
        let placed = match operation {
            Add(it) => Some(&it.value),
            Replace(it) => Some(&it.value),
            Copy(json_patch::CopyOperation { from, .. })
            | Move(json_patch::MoveOperation { from, .. }) => {
                let value = object.pointer(from.as_str());
                copied += value.map_or(0, |it| it.to_string().len());
                value
            }
            Remove(_) | Test(_) => None,
        };
        if copied > MAX_COPIED {
            return Err(BadManifest::Limit(
                "bytes that a JSON patch copies",
                MAX_COPIED,
            ));
        }
        if placed.is_some_and(|it| operation.path().count() + depth(it) > MAX_DEPTH) {
            return Err(BadManifest::Limit("levels of nesting", MAX_DEPTH));
        }
        json_patch::patch(&mut object, std::slice::from_ref(operation)).map_err(|mut error| {
            error.operation = index;
            error
        })?;
    }
    Ok(object)
}
