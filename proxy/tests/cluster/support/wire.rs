//! Reads replies in either encoding, with none of the proxy's own code.

use std::collections::BTreeMap;

use bytes::Bytes;
use kubeveil_local::Reply;
use prost::Message;
use serde_json::{Value, json};

use super::Object;

/// The media type of JSON.
pub const JSON: &str = "application/json";
/// The media type of protobuf.
pub const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";
/// What `kubectl get` asks for.
pub const TABLE: &str = "application/json;as=Table;v=v1;g=meta.k8s.io";

const MAGIC: &[u8] = b"k8s\0";

/// A reply as JSON. A protobuf object becomes its type, its common metadata, and all its bytes
/// in `protobuf`, so two are equal only if they were encoded alike.
pub fn decode(reply: &Reply) -> Value {
    match reply.body.starts_with(MAGIC) {
        true => enveloped(&reply.body),
        false => reply.json().unwrap(),
    }
}

/// The objects of a successful list or Table.
pub fn items(reply: &Reply) -> Vec<Value> {
    assert!(reply.status.is_success(), "{reply:?}");
    let list = decode(reply);
    let (members, each) = if list["kind"] == "Table" {
        ("rows", "/object")
    } else {
        ("items", "")
    };
    let members = list
        .get(members)
        .unwrap_or_else(|| panic!("not a list: {reply:?}"));
    members
        .as_array()
        .into_iter()
        .flatten()
        .map(|member| member.pointer(each).unwrap().clone())
        .collect()
}

/// The names in a successful list or Table, in order.
pub fn names(reply: &Reply) -> Vec<String> {
    items(reply)
        .iter()
        .map(|item| item.name().to_owned())
        .collect()
}

/// A protobuf watch event's type and object.
pub(super) fn protobuf_event(frame: Bytes) -> (String, Value) {
    let event = WatchEvent::decode(frame).unwrap();
    (event.kind, enveloped(&event.object.unwrap().raw))
}

fn enveloped(bytes: &[u8]) -> Value {
    let envelope = Unknown::decode(bytes.strip_prefix(MAGIC).expect("the protobuf magic")).unwrap();
    let TypeMeta { api_version, kind } = envelope.type_meta.unwrap();
    let body = if kind == "Status" {
        let Status {
            message,
            reason,
            code,
        } = Status::decode(&*envelope.raw).unwrap();
        json!({"message": message, "reason": reason, "code": code, "protobuf": escaped(&envelope.raw)})
    } else if kind.ends_with("List") {
        let List { metadata, items } = List::decode(&*envelope.raw).unwrap();
        let ListMeta {
            resource_version,
            next,
            remaining,
        } = metadata.unwrap_or_default();
        json!({
            "metadata": {"resourceVersion": resource_version, "continue": next, "remainingItemCount": remaining},
            "items": items.iter().map(|item| object(item)).collect::<Vec<_>>(),
        })
    } else {
        object(&envelope.raw)
    };
    body.with("apiVersion", api_version).with("kind", kind)
}

fn object(raw: &[u8]) -> Value {
    let meta = Stored::decode(raw).unwrap().metadata.unwrap_or_default();
    json!({
        "metadata": {
            "name": meta.name, "namespace": meta.namespace, "resourceVersion": meta.resource_version,
            "labels": meta.labels, "annotations": meta.annotations,
        },
        "protobuf": escaped(raw),
    })
}

fn escaped(bytes: &[u8]) -> String {
    bytes.escape_ascii().to_string()
}

#[derive(Message)]
struct Unknown {
    #[prost(message, tag = 1)]
    type_meta: Option<TypeMeta>,
    #[prost(bytes, tag = 2)]
    raw: Vec<u8>,
}

#[derive(Message)]
struct TypeMeta {
    #[prost(string, tag = 1)]
    api_version: String,
    #[prost(string, tag = 2)]
    kind: String,
}

#[derive(Message)]
struct List {
    #[prost(message, tag = 1)]
    metadata: Option<ListMeta>,
    #[prost(bytes, repeated, tag = 2)]
    items: Vec<Vec<u8>>,
}

#[derive(Message)]
struct ListMeta {
    #[prost(string, tag = 2)]
    resource_version: String,
    #[prost(string, tag = 3)]
    next: String,
    #[prost(int64, optional, tag = 4)]
    remaining: Option<i64>,
}

#[derive(Message)]
struct Stored {
    #[prost(message, tag = 1)]
    metadata: Option<ObjectMeta>,
}

#[derive(Message)]
struct ObjectMeta {
    #[prost(string, tag = 1)]
    name: String,
    #[prost(string, tag = 3)]
    namespace: String,
    #[prost(string, tag = 6)]
    resource_version: String,
    #[prost(btree_map = "string, string", tag = 11)]
    labels: BTreeMap<String, String>,
    #[prost(btree_map = "string, string", tag = 12)]
    annotations: BTreeMap<String, String>,
}

#[derive(Message)]
struct Status {
    #[prost(string, tag = 3)]
    message: String,
    #[prost(string, tag = 4)]
    reason: String,
    #[prost(int32, tag = 6)]
    code: i32,
}

#[derive(Message)]
struct WatchEvent {
    #[prost(string, tag = 1)]
    kind: String,
    #[prost(message, tag = 2)]
    object: Option<RawExtension>,
}

#[derive(Message)]
struct RawExtension {
    #[prost(bytes, tag = 1)]
    raw: Vec<u8>,
}
