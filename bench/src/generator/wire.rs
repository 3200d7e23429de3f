//! Puts items into lists, objects and events, as kube-apiserver does.

use kubeveil_cache::wire::Encoding;
use prost::encoding::{encode_varint, encoded_len_varint};
use serde_json::{Value, json};

use crate::population::Form;

/// What a page says of itself.
pub struct Page<'a> {
    pub form: Form,
    pub version: u64,
    /// The continue token and the count of the remaining items, unless it is the last.
    pub next: Option<(String, usize)>,
    pub columns: &'a str,
}

/// The start of a protobuf field whose value has `length` bytes.
fn field_head(number: u8, length: usize) -> Vec<u8> {
    let mut head = vec![number << 3 | 2];
    encode_varint(length as u64, &mut head);
    head
}

fn field(number: u8, value: impl AsRef<[u8]>) -> Vec<u8> {
    [&field_head(number, value.as_ref().len()), value.as_ref()].concat()
}

/// All that comes before a protobuf message of `length` bytes.
fn envelope((api_version, kind): (&str, &str), length: usize) -> Vec<u8> {
    let type_meta = [field(1, api_version), field(2, kind)].concat();
    [
        b"k8s\0".to_vec(),
        field(1, type_meta),
        field_head(2, length),
    ]
    .concat()
}

/// The empty `contentEncoding` and `contentType`.
const ENVELOPE_END: &[u8] = b"\x1a\0\x22\0";

impl Page<'_> {
    /// All that comes before the first item, given the size of each.
    pub fn head(&self, sizes: impl Iterator<Item = usize>) -> Vec<u8> {
        let (api_version, kind) = self.form.list_type();
        if self.form.encoding() == Encoding::Protobuf {
            let mut metadata = [field(1, ""), field(2, self.version.to_string())].concat();
            if let Some((token, remaining)) = &self.next {
                metadata.extend(field(3, token));
                metadata.push(4 << 3);
                encode_varint(*remaining as u64, &mut metadata);
            }
            let metadata = field(1, metadata);
            let items: usize = sizes.map(|it| 1 + encoded_len_varint(it as u64) + it).sum();
            return [
                envelope((api_version, kind), metadata.len() + items),
                metadata,
            ]
            .concat();
        }
        let mut metadata = json!({"resourceVersion": self.version.to_string()});
        if let Some((token, remaining)) = &self.next {
            metadata["continue"] = json!(token);
            metadata["remainingItemCount"] = json!(remaining);
        }
        let items = match self.form {
            Form::Table => format!(r#""columnDefinitions":{},"rows""#, self.columns),
            _ => r#""items""#.to_owned(),
        };
        format!(r#"{{"kind":"{kind}","apiVersion":"{api_version}","metadata":{metadata},{items}:["#)
            .into()
    }

    pub fn write_item(&self, out: &mut Vec<u8>, item: &[u8], is_first: bool) {
        match self.form.encoding() {
            Encoding::Protobuf => out.extend(field_head(2, item.len())),
            Encoding::Json => out.extend((!is_first).then_some(b',')),
        }
        out.extend_from_slice(item);
    }

    pub fn tail(&self) -> &'static [u8] {
        match self.form.encoding() {
            Encoding::Protobuf => ENVELOPE_END,
            Encoding::Json => b"]}\n",
        }
    }
}

/// An item as the reply to a get, or as the object of an event.
pub fn object(form: Form, item: &[u8], version: u64) -> Vec<u8> {
    let protobuf = |kind| {
        [
            &envelope((form.list_type().0, kind), item.len()),
            item,
            ENVELOPE_END,
        ]
        .concat()
    };
    match form {
        Form::Json => [br#"{"kind":"Pod","apiVersion":"v1","#, &item[1..]].concat(),
        Form::JsonMetadata => item.to_vec(),
        Form::Protobuf => protobuf("Pod"),
        Form::ProtobufMetadata => protobuf("PartialObjectMetadata"),
        Form::Table => {
            let page = Page {
                form,
                version,
                next: None,
                columns: "null",
            };
            [&page.head(std::iter::empty()), item, b"]}"].concat()
        }
    }
}

pub fn event(encoding: Encoding, kind: &str, object: &[u8]) -> Vec<u8> {
    match encoding {
        Encoding::Json => [
            format!(r#"{{"type":"{kind}","object":"#).as_bytes(),
            object,
            b"}\n",
        ]
        .concat(),
        Encoding::Protobuf => {
            let event = [field(1, kind), field(2, field(1, object))].concat();
            [&(event.len() as u32).to_be_bytes()[..], &event].concat()
        }
    }
}

pub fn bookmark(form: Form, version: u64) -> Vec<u8> {
    let metadata = json!({"resourceVersion": version.to_string()});
    let typed =
        |api_version, kind| json!({"kind": kind, "apiVersion": api_version, "metadata": metadata});
    let text = |value: Value| value.to_string().into_bytes();
    let item = match form {
        Form::Json => text(json!({"metadata": metadata})),
        Form::JsonMetadata => text(typed("meta.k8s.io/v1", "PartialObjectMetadata")),
        Form::Table => text(json!({"cells": [], "object": typed("v1", "Pod")})),
        Form::Protobuf | Form::ProtobufMetadata => field(1, field(6, version.to_string())),
    };
    event(form.encoding(), "BOOKMARK", &object(form, &item, version))
}

/// The event that ends a watch from before the history.
pub fn expired(encoding: Encoding, asked: u64, oldest: u64) -> Vec<u8> {
    let message = format!("too old resource version: {asked} ({oldest})");
    let status = match encoding {
        Encoding::Json => json!({
            "kind": "Status", "apiVersion": "v1", "metadata": {},
            "status": "Failure", "message": message, "reason": "Expired", "code": 410,
        })
        .to_string()
        .into_bytes(),
        Encoding::Protobuf => {
            let mut status = [
                field(2, "Failure"),
                field(3, message),
                field(4, "Expired"),
                vec![6 << 3],
            ]
            .concat();
            encode_varint(410, &mut status);
            [
                &envelope(("v1", "Status"), status.len()),
                &status,
                ENVELOPE_END,
            ]
            .concat()
        }
    };
    event(encoding, "ERROR", &status)
}
