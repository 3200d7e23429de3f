//! The scheduling gate, which holds a pending pod even for a scheduler that sees it.

use kubeveil_cache::wire::proto;
use serde_json::{Value, json};

use super::UNINITIALIZED;
use crate::manifest::{child, members};
use crate::{BadManifest, Manifest};

const GATES: &str = "schedulingGates";
/// Field numbers of `Pod` and `PodSpec`.
const SPEC: u32 = 2;
const NODE_NAME: u32 = 10;
const SCHEDULING_GATES: u32 = 38;

fn gates(pod: &Value) -> impl Iterator<Item = &Value> {
    pod["spec"][GATES].as_array().into_iter().flatten()
}

/// Whether `pod` has the gate.
pub fn holds(pod: &Value) -> bool {
    gates(pod).any(|gate| gate["name"] == UNINITIALIZED)
}

/// The gates that are someone else's.
pub(super) fn others(pod: &Value) -> Vec<Value> {
    let others = gates(pod).filter(|gate| gate["name"] != UNINITIALIZED);
    others.cloned().collect()
}

/// Gives a whole pod the gate, or takes it away. One that names a node cannot have any.
pub(super) fn set(pod: &mut Manifest, is_wanted: bool) -> Result<(), BadManifest> {
    match pod {
        Manifest::Json(pod) => {
            let names_node = pod["spec"]["nodeName"]
                .as_str()
                .is_some_and(|it| !it.is_empty());
            let is_wanted = is_wanted && !names_node;
            let given = &pod["spec"][GATES];
            // What is no list is left for the apiserver to refuse.
            if is_wanted != holds(pod) && (given.is_array() || given.is_null()) {
                let mut gates = others(pod);
                gates.extend(is_wanted.then(|| json!({"name": UNINITIALIZED})));
                members(child(pod, "spec")?)?.insert(GATES.to_owned(), gates.into());
            }
        }
        Manifest::Protobuf { raw, .. } => *raw = set_in_protobuf(raw, is_wanted)?,
    }
    Ok(())
}

fn set_in_protobuf(pod: &[u8], is_wanted: bool) -> Result<Vec<u8>, BadManifest> {
    let (mut spec, mut names_node, mut has_gate) = (Vec::new(), false, false);
    // A reader merges a message that occurs twice.
    for part in proto::repeated(pod, SPEC) {
        for field in proto::fields(part?.bytes) {
            let field = field?;
            let is_ours =
                field.number == SCHEDULING_GATES && proto::string(field.bytes, 1)? == UNINITIALIZED;
            if field.number == NODE_NAME {
                names_node = !field.bytes.is_empty();
            }
            has_gate |= is_ours;
            if is_wanted || !is_ours {
                spec.extend_from_slice(field.raw);
            }
        }
    }
    if is_wanted && !has_gate && !names_node {
        let mut gate = Vec::new();
        proto::put_bytes(&mut gate, 1, UNINITIALIZED.as_bytes());
        proto::put_bytes(&mut spec, SCHEDULING_GATES, &gate);
    }
    let mut edited = Vec::with_capacity(pod.len() + 64);
    proto::splice(&mut edited, pod, SPEC, |out| {
        proto::put_bytes(out, SPEC, &spec)
    })?;
    Ok(edited)
}

/// Makes a merge patch of the gated pod `stored` keep the gate, or take it away.
pub(super) fn set_in_patch(
    patch: &mut Manifest,
    is_strategic: bool,
    stored: &Value,
    is_wanted: bool,
) -> Result<(), BadManifest> {
    let Manifest::Json(value) = patch else {
        return Ok(());
    };
    match value["spec"].get(GATES) {
        None if is_wanted => {}
        Some(Value::Null) if !is_wanted => {}
        Some(Value::Null) if is_strategic => {
            let only = json!([{"name": UNINITIALIZED}, {"$patch": "replace"}]);
            *child(child(value, "spec")?, GATES)? = only;
        }
        _ if is_strategic => {
            let mut gates = others(value);
            let replaces = gates.iter().any(|gate| gate["$patch"] == "replace");
            match (is_wanted, replaces) {
                (true, true) => gates.push(json!({"name": UNINITIALIZED})),
                (false, false) => gates.push(json!({"name": UNINITIALIZED, "$patch": "delete"})),
                _ => {}
            }
            *child(child(value, "spec")?, GATES)? = gates.into();
        }
        None => *child(child(value, "spec")?, GATES)? = others(stored).into(),
        Some(_) => set(patch, is_wanted)?,
    }
    Ok(())
}
