//! A sample's bytes, and the places where each pod has values of its own.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use kubeveil_cache::wire::Encoding;
use memchr::memmem;
use prost::encoding::{decode_varint, encode_varint};
use serde::Deserialize;

use super::{
    manifest::{self, COMPLETION_INDEX, POD_INDEX},
    samples::Form,
    workload::Workload,
};

/// As wide as every generated resourceVersion.
const VERSION: &str = "oooooooooo";
/// As wide as every generated age.
const AGE: &str = "ood";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Slot {
    Suffix,
    Ordinal,
    Uid,
    Version,
    VolumeSuffix,
    Node,
    HostIp,
    PodIp,
    ContainerId,
    Created,
    Started,
    Ready,
    Age,
}

pub struct Template {
    pub bytes: Vec<u8>,
    pub slots: Vec<(Slot, Range<usize>)>,
}

/// What the apiserver chose for a sample.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Assigned {
    pub name: String,
    uid: String,
    resource_version: String,
    creation_timestamp: String,
    managed_fields: [ManagedFields; 2],
}

#[derive(Deserialize)]
struct ManagedFields {
    time: String,
}

impl Assigned {
    pub fn of(json: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Object {
            metadata: Assigned,
        }
        Ok(serde_json::from_slice::<Object>(json)?.metadata)
    }
}

/// A time as text, or as the varint of its seconds. That has five bytes in this millennium.
pub fn encoded_time(time: Timestamp, encoding: Encoding) -> Vec<u8> {
    match encoding {
        Encoding::Json => time.to_string().into_bytes(),
        Encoding::Protobuf => {
            let mut varint = Vec::new();
            encode_varint(time.as_second() as u64, &mut varint);
            varint
        }
    }
}

/// A string field of a protobuf message, shorter than 128 bytes.
fn field(number: u8, text: &str) -> Vec<u8> {
    [&[number << 3 | 2, text.len() as u8], text.as_bytes()].concat()
}

fn replace(bytes: &[u8], old: &[u8], new: &[u8]) -> Result<Vec<u8>> {
    let at =
        memmem::find(bytes, old).with_context(|| format!("it lacks {}", old.escape_ascii()))?;
    Ok([&bytes[..at], new, &bytes[at + old.len()..]].concat())
}

/// Puts placeholders where the apiserver's values have another width than the generated ones.
fn widened(item: &[u8], form: Form, assigned: &Assigned) -> Result<Vec<u8>> {
    let versions = [&*assigned.resource_version, VERSION];
    if form.encoding() == Encoding::Protobuf {
        // The metadata is the first field.
        let mut rest = &item[1..];
        let length = decode_varint(&mut rest)? as usize;
        let [old, new] = versions.map(|it| [field(5, &assigned.uid), field(6, it)].concat());
        let metadata = replace(&rest[..length], &old, &new)?;
        let mut bytes = vec![item[0]];
        encode_varint(metadata.len() as u64, &mut bytes);
        return Ok([&bytes, &metadata, &rest[length..]].concat());
    }
    let [old, new] = versions.map(|it| format!(r#""resourceVersion":"{it}""#));
    let bytes = replace(item, old.as_bytes(), new.as_bytes())?;
    if form != Form::Table {
        return Ok(bytes);
    }
    #[derive(Deserialize)]
    struct Row {
        cells: Vec<String>,
    }
    let cells = serde_json::from_slice::<Row>(item)?.cells;
    let [old, new] = [cells.get(4).context("it has no age")?, AGE].map(|it| format!(r#","{it}","#));
    replace(&bytes, old.as_bytes(), new.as_bytes())
}

impl Template {
    pub fn new(item: &[u8], form: Form, workload: &Workload, assigned: &Assigned) -> Result<Self> {
        let mut template = Self {
            bytes: widened(item, form, assigned)?,
            slots: Vec::new(),
        };
        let encoding = form.encoding();
        let time = |text: &str| anyhow::Ok(encoded_time(text.parse()?, encoding));
        // In protobuf, the tag of a time's seconds.
        let before_time: &[u8] = if encoding == Encoding::Json {
            b""
        } else {
            b"\x08"
        };

        // These may be equal, so only their order tells them apart.
        let [spec, status] = &assigned.managed_fields;
        let mut from = 0;
        for (slot, text) in [
            (Slot::Created, &assigned.creation_timestamp),
            (Slot::Created, &spec.time),
            (Slot::Ready, &status.time),
        ] {
            let place = template
                .places(before_time, &time(text)?)
                .into_iter()
                .find(|it| it.start >= from);
            let place = place.with_context(|| format!("it lacks the time {text}"))?;
            from = place.end;
            template.slots.push((slot, place));
        }
        for (slot, text) in [
            (Slot::Created, manifest::CREATED),
            (Slot::Started, manifest::STARTED),
            (Slot::Ready, manifest::READY),
        ] {
            template.mark(slot, before_time, &time(text)?);
        }
        for (slot, before, text) in [
            (Slot::Suffix, "-", manifest::SUFFIX),
            (Slot::VolumeSuffix, "-", manifest::VOLUME_SUFFIX),
            (Slot::Uid, "", &assigned.uid),
            (Slot::Version, "", VERSION),
            (Slot::Node, "", manifest::NODE),
            (Slot::HostIp, "", manifest::HOST_IP),
            (Slot::PodIp, "", manifest::POD_IP),
            (Slot::ContainerId, "", manifest::CONTAINER_ID),
            (Slot::Age, ",\"", AGE),
        ] {
            template.mark(slot, before.as_bytes(), text.as_bytes());
        }
        if workload.has_ordinals() {
            let ordinal = manifest::ordinal(workload);
            let between = match encoding {
                Encoding::Json => br#"":""#.to_vec(),
                Encoding::Protobuf => field(2, &ordinal)[..2].to_vec(),
            };
            let keys = [POD_INDEX, COMPLETION_INDEX].map(|key| [key.as_bytes(), &between].concat());
            for before in keys
                .into_iter()
                .chain([format!("{}-", workload.name).into()])
            {
                template.mark(Slot::Ordinal, &before, ordinal.as_bytes());
            }
        }
        let is_named = template
            .slots
            .iter()
            .any(|it| matches!(it.0, Slot::Suffix | Slot::Ordinal));
        ensure!(is_named, "its name has no placeholder");
        Ok(template)
    }

    /// Where `value` follows `before`.
    fn places(&self, before: &[u8], value: &[u8]) -> Vec<Range<usize>> {
        let whole = [before, value].concat();
        let found = memmem::find_iter(&self.bytes, &whole);
        found
            .map(|at| at + before.len()..at + whole.len())
            .collect()
    }

    fn mark(&mut self, slot: Slot, before: &[u8], value: &[u8]) {
        let places = self.places(before, value);
        self.slots.extend(places.into_iter().map(|it| (slot, it)));
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn equal_times_and_short_values_are_told_apart_by_their_place() {
        let all = Workload::all();
        let workload = all.iter().find(|it| it.has_ordinals()).unwrap();
        let (ordinal, time) = (manifest::ordinal(workload), "2030-01-01T00:00:00Z");
        let item = json!({"metadata": {
            "name": format!("{}-{ordinal}", workload.name), "uid": "u-1", "resourceVersion": "7",
            "creationTimestamp": time, "labels": {POD_INDEX: ordinal, "other": ordinal, "count": "7"},
            "managedFields": [{"time": time}, {"time": time}],
        }});
        let item = item.to_string().into_bytes();
        let mut template =
            Template::new(&item, Form::Json, workload, &Assigned::of(&item).unwrap()).unwrap();
        template.slots.sort_by_key(|it| it.1.start);
        let slots: Vec<_> = template.slots.iter().map(|it| it.0).collect();
        use Slot::*;
        assert_eq!(
            slots,
            [Ordinal, Uid, Version, Created, Ordinal, Created, Ready]
        );
    }
}
