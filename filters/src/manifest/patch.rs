//! Applying a client's JSON patch as the apiserver would, within bounds.

use json_patch::PatchOperation::{self, Add, Copy, Move, Remove, Replace, Test};
use json_patch::jsonptr::{PointerBuf, Token};
use json_patch::{AddOperation, CopyOperation, MoveOperation, Patch, RemoveOperation};
use serde_json::Value;

use super::{BadManifest, MAX_DEPTH, Manifest, child};

/// The apiserver's own limit on what the `copy` operations of a JSON patch may add.
const MAX_COPIED: usize = 3 << 20;
/// The apiserver's own limit.
const MAX_OPERATIONS: usize = 10_000;

fn depth(value: &Value) -> usize {
    match value {
        Value::Array(elements) => 1 + elements.iter().map(depth).max().unwrap_or(0),
        Value::Object(members) => 1 + members.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

/// What `patch` makes of `object`. Each copy can double its size, and each move its depth, on
/// which everything here recurses. So both are checked before every operation.
pub(crate) fn patched(mut object: Value, patch: &Patch) -> Result<Value, BadManifest> {
    if patch.len() > MAX_OPERATIONS {
        return Err(BadManifest::Limit(
            "operations in a JSON patch",
            MAX_OPERATIONS,
        ));
    }
    let mut copied = 0;
    for (index, operation) in patch.iter().enumerate() {
        apply(&mut object, operation.clone(), &mut copied).map_err(|mut error| {
            if let BadManifest::Patch(error) = &mut error {
                error.operation = index;
            }
            error
        })?;
    }
    Ok(object)
}

fn apply(
    object: &mut Value,
    operation: PatchOperation,
    copied: &mut usize,
) -> Result<(), BadManifest> {
    let (path, from) = (operation.path().to_buf(), source(&operation).cloned());
    let from = from.map(|from| counted_from_start(&from, object, false));
    let taken = from.as_ref().and_then(|it| object.pointer(it.as_str()));
    *copied += taken.map_or(0, |it| it.to_string().len());
    if *copied > MAX_COPIED {
        return Err(BadManifest::Limit(
            "bytes that a JSON patch copies",
            MAX_COPIED,
        ));
    }
    let placed = match &operation {
        Add(it) => Some(&it.value),
        Replace(it) => Some(&it.value),
        _ => taken,
    };
    if placed.is_some_and(|it| path.count() + depth(it) > MAX_DEPTH) {
        return Err(BadManifest::Limit("levels of nesting", MAX_DEPTH));
    }
    let operation = match (operation, from) {
        // Its destination is counted in the list as the removal leaves it.
        (Move(_), Some(from)) => {
            let value = taken.cloned().unwrap_or_default();
            json_patch::patch(object, &[Remove(RemoveOperation { path: from })])?;
            Add(AddOperation { path, value })
        }
        (Copy(copy), Some(from)) => Copy(CopyOperation { from, ..copy }),
        (operation, _) => operation,
    };
    let operation = in_standard_form(operation, object);
    Ok(json_patch::patch(object, operation.as_slice())?)
}

/// Where a `copy` or a `move` takes its value from.
pub(crate) fn source(operation: &PatchOperation) -> Option<&PointerBuf> {
    match operation {
        Copy(CopyOperation { from, .. }) | Move(MoveOperation { from, .. }) => Some(from),
        _ => None,
    }
}

/// The apiserver allows more than RFC 6902, and clients rely on it: a missing member can be
/// replaced and tests as `null`, and an index can be negative. `None` if nothing is left to do.
fn in_standard_form(mut operation: PatchOperation, object: &Value) -> Option<PatchOperation> {
    let inserts = matches!(operation, Add(_) | Copy(_) | Move(_));
    let path = match &mut operation {
        Add(it) => &mut it.path,
        Remove(it) => &mut it.path,
        Replace(it) => &mut it.path,
        Test(it) => &mut it.path,
        Copy(it) => &mut it.path,
        Move(it) => &mut it.path,
    };
    *path = counted_from_start(path, object, inserts);
    let parent = path.parent().and_then(|it| object.pointer(it.as_str()));
    let is_missing =
        parent.is_some_and(Value::is_object) && object.pointer(path.as_str()).is_none();
    match operation {
        Test(it) if is_missing && it.value.is_null() => None,
        Replace(it) if is_missing => Some(Add(AddOperation {
            path: it.path,
            value: it.value,
        })),
        operation => Some(operation),
    }
}

/// `path` without negative indexes. To an operation that `inserts`, a final -1 is past the end.
fn counted_from_start(path: &PointerBuf, object: &Value, inserts: bool) -> PointerBuf {
    let (mut counted, mut value) = (PointerBuf::new(), object);
    let mut tokens = path.tokens().peekable();
    while let Some(mut token) = tokens.next() {
        value = match (value, token.encoded().parse::<isize>()) {
            (Value::Array(items), Ok(index)) => {
                let end = items.len() + usize::from(inserts && tokens.peek().is_none());
                let from_end = end.checked_add_signed(index).filter(|_| index < 0);
                if let Some(from_end) = from_end {
                    token = Token::from(from_end);
                }
                &value[from_end.unwrap_or(index.unsigned_abs())]
            }
            _ => &value[&*token.decoded()],
        };
        counted.push_back(token);
    }
    counted
}

/// The JSON patch from `base` to `outcome`. It always states the version that `outcome` has, so
/// it meets a conflict if the object has changed.
pub(crate) fn leading_to(outcome: &Manifest, mut base: Value) -> Result<Patch, BadManifest> {
    *child(child(&mut base, "metadata")?, "resourceVersion")? = Value::Null;
    Ok(match outcome {
        Manifest::Json(outcome) => json_patch::diff(&base, outcome),
        Manifest::Protobuf { .. } => Patch::default(),
    })
}
