//! Decides whether a reply is the right one. It shares no parser with the proxy.

use std::{collections::BTreeMap, ops::RangeInclusive};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use kubeveil_cache::wire::Encoding;
use prost::Message;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json, value::RawValue};

use crate::dataset::DERIVED_LABEL;

/// How many objects of a list are compared in full.
const SAMPLE: usize = 50;

/// Where a reply must say that it came from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    Hit,
    Forwarded,
    /// The proxy may choose, but has to say which.
    Either,
    /// The server is not kubeveil.
    Unmarked,
}

impl Source {
    fn of(headers: &HeaderMap) -> Self {
        match headers.get("cache-status").map(|value| value.as_bytes()) {
            Some(b"kubeveil; hit" | b"kubeveil; hit; detail=bounded") => Self::Hit,
            Some(other) if other.starts_with(b"kubeveil; fwd=") => Self::Forwarded,
            _ => Self::Unmarked,
        }
    }

    /// Checks a reply's head, and says whether it was a cache hit.
    pub fn check(self, status: StatusCode, headers: &HeaderMap) -> Result<bool> {
        ensure!(status == StatusCode::OK, "status {status}");
        let found = Self::of(headers);
        ensure!(
            found == self || (self == Self::Either && found != Self::Unmarked),
            "wanted {self:?}, got Cache-Status {:?}",
            headers.get("cache-status")
        );
        Ok(found == Self::Hit)
    }
}

pub fn is_hit(headers: &HeaderMap) -> bool {
    Source::of(headers) == Source::Hit
}

/// What every reply of a measurement must look like.
#[derive(Clone, Debug)]
pub struct Expectation {
    pub source: Source,
    pub size: RangeInclusive<usize>,
}

impl Expectation {
    pub fn check(&self, status: StatusCode, headers: &HeaderMap, size: usize) -> Result<bool> {
        let hit = self.source.check(status, headers)?;
        ensure!(
            self.size.contains(&size),
            "{size} bytes, not within {:?}",
            self.size
        );
        Ok(hit)
    }
}

/// A reply's objects: how many, and an even sample, without the labels that the proxy derives.
#[derive(Debug)]
pub struct Content {
    pub count: usize,
    sample: Vec<Value>,
}

impl Content {
    pub fn read(body: &Bytes, encoding: Encoding) -> Result<Self> {
        match encoding {
            Encoding::Json => {
                let list: JsonList = serde_json::from_slice(body)?;
                let items = list
                    .items
                    .map_or_else(|| serde_json::from_slice(body).map(|one| vec![one]), Ok)?;
                Self::sample(&items, |item| Ok(serde_json::from_str(item.get())?))
            }
            Encoding::Protobuf => Self::sample(&protobuf_items(body)?, |item| {
                let Object {
                    metadata,
                    spec,
                    status,
                } = Object::decode(item.clone())?;
                let metadata = metadata.context("an object has no metadata")?;
                Ok(json!({"metadata": metadata, "spec": spec, "status": status}))
            }),
        }
    }

    fn sample<T>(items: &[T], decode: impl Fn(&T) -> Result<Value>) -> Result<Self> {
        let step = items.len().div_ceil(SAMPLE).max(1);
        let mut sample = items
            .iter()
            .step_by(step)
            .map(decode)
            .collect::<Result<Vec<_>>>()?;
        for object in &mut sample {
            if let Some(Value::Object(labels)) = object.pointer_mut("/metadata/labels") {
                labels.retain(|key, _| {
                    key != DERIVED_LABEL && !key.starts_with("field.kubeveil.io/")
                });
            }
        }
        Ok(Self {
            count: items.len(),
            sample,
        })
    }

    pub fn must_equal(&self, reference: &Self) -> Result<()> {
        let Self { count, sample } = reference;
        ensure!(
            self.count == *count,
            "{} objects, but the apiserver has {count}",
            self.count
        );
        for (found, wanted) in self.sample.iter().zip(sample) {
            ensure!(
                found == wanted,
                "{} differs from the apiserver's",
                wanted["metadata"]["name"]
            );
        }
        Ok(())
    }
}

pub fn protobuf_items(list: &Bytes) -> Result<Vec<Bytes>> {
    ensure!(
        list.starts_with(b"k8s\0"),
        "the reply is not Kubernetes protobuf"
    );
    Ok(ProtobufList::decode(Envelope::decode(list.slice(4..))?.raw)?.items)
}

#[derive(Deserialize)]
struct JsonList<'a> {
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
}

#[derive(Message)]
struct Envelope {
    #[prost(bytes = "bytes", tag = "2")]
    raw: Bytes,
}

#[derive(Message)]
struct ProtobufList {
    #[prost(bytes = "bytes", repeated, tag = "2")]
    items: Vec<Bytes>,
}

#[derive(Message)]
struct Object {
    #[prost(message, optional, tag = "1")]
    metadata: Option<Metadata>,
    #[prost(bytes = "vec", tag = "2")]
    spec: Vec<u8>,
    #[prost(bytes = "vec", tag = "3")]
    status: Vec<u8>,
}

#[derive(Message, Serialize)]
struct Metadata {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    generate_name: String,
    #[prost(string, tag = "3")]
    namespace: String,
    #[prost(string, tag = "5")]
    uid: String,
    #[prost(string, tag = "6")]
    resource_version: String,
    #[prost(int64, tag = "7")]
    generation: i64,
    #[prost(bytes = "vec", tag = "8")]
    creation_timestamp: Vec<u8>,
    #[prost(btree_map = "string, string", tag = "11")]
    labels: BTreeMap<String, String>,
    #[prost(btree_map = "string, string", tag = "12")]
    annotations: BTreeMap<String, String>,
    #[prost(bytes = "vec", repeated, tag = "13")]
    owner_references: Vec<Vec<u8>>,
    #[prost(string, repeated, tag = "14")]
    finalizers: Vec<String>,
    #[prost(bytes = "vec", repeated, tag = "17")]
    managed_fields: Vec<Vec<u8>>,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn marked(value: &str) -> HeaderMap {
        HeaderMap::from_iter([("cache-status".parse().unwrap(), value.parse().unwrap())])
    }

    fn json_list(items: Value) -> Content {
        Content::read(&json!({"items": items}).to_string().into(), Encoding::Json).unwrap()
    }

    fn protobuf_list(spec: &[u8], managed_fields: &[u8]) -> Content {
        let object = Object {
            metadata: Some(Metadata {
                managed_fields: vec![managed_fields.to_vec()],
                ..Metadata::default()
            }),
            spec: spec.to_vec(),
            status: Vec::new(),
        };
        let list = ProtobufList {
            items: vec![object.encode_to_vec().into()],
        };
        let envelope = Envelope {
            raw: list.encode_to_vec().into(),
        }
        .encode_to_vec();
        Content::read(
            &[b"k8s\0", &envelope[..]].concat().into(),
            Encoding::Protobuf,
        )
        .unwrap()
    }

    #[test]
    fn a_refused_short_or_forwarded_reply_is_no_hit() {
        let expect = Expectation {
            source: Source::Hit,
            size: 90..=110,
        };
        let (hit, forwarded) = (
            marked("kubeveil; hit"),
            marked("kubeveil; fwd=bypass; detail=x"),
        );
        assert!(expect.check(StatusCode::OK, &hit, 100).unwrap());
        assert!(expect.check(StatusCode::FORBIDDEN, &hit, 100).is_err());
        assert!(expect.check(StatusCode::OK, &hit, 89).is_err());
        assert!(expect.check(StatusCode::OK, &forwarded, 100).is_err());
        assert!(!Source::Either.check(StatusCode::OK, &forwarded).unwrap());
        assert!(
            Source::Either
                .check(StatusCode::OK, &HeaderMap::new())
                .is_err()
        );
    }

    #[test]
    fn a_reply_of_bounded_staleness_is_a_hit() {
        let bounded = marked("kubeveil; hit; detail=bounded");
        assert!(Source::Hit.check(StatusCode::OK, &bounded).unwrap());
        assert!(Source::Either.check(StatusCode::OK, &bounded).unwrap());
        assert!(Source::Forwarded.check(StatusCode::OK, &bounded).is_err());
    }

    #[test]
    fn lists_may_differ_only_by_derived_labels() {
        let stored = json!({"metadata": {"name": "a", "labels": {"app": "x"}}, "spec": 1});
        let reference = json_list(json!([stored]));
        let mut served = stored.clone();
        served["metadata"]["labels"][DERIVED_LABEL] = json!("x");
        served["metadata"]["labels"]["field.kubeveil.io/spec"] = json!("1");
        json_list(json!([served])).must_equal(&reference).unwrap();
        served["spec"] = json!(2);
        assert!(json_list(json!([served])).must_equal(&reference).is_err());
        assert!(
            json_list(json!([stored, stored]))
                .must_equal(&reference)
                .is_err()
        );
    }

    #[test]
    fn a_changed_spec_or_lost_metadata_in_protobuf_is_noticed() {
        let reference = protobuf_list(b"a", b"m");
        protobuf_list(b"a", b"m").must_equal(&reference).unwrap();
        assert!(protobuf_list(b"b", b"m").must_equal(&reference).is_err());
        assert!(protobuf_list(b"a", b"").must_equal(&reference).is_err());
    }
}
