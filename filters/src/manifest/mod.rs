//! The body of a write, opened far enough to read and edit its metadata.
//!
//! JSON is held as a plain tree and protobuf as bytes, so no field is lost. It is read as the
//! apiserver reads it, so what is judged is what would be stored.

mod json;
mod outcome;
mod patch;
mod payload;
mod yaml;

use std::collections::BTreeMap;

use kubeveil_cache::wire::proto::{self, Envelope, meta};
use kubeveil_cache::wire::{Document, Encoding, Malformed, Owner};
use serde_json::{Map, Value};

pub use json::DuplicateKeys;
pub use outcome::is_housekeeping;
pub(crate) use patch::{leading_to, patched, source};
pub use payload::Payload;

/// What `serde_json` reads.
const MAX_DEPTH: usize = 128;
/// Field numbers of `Pod` and `PodSpec`.
const POD_SPEC: u32 = 2;
const SCHEDULER_NAME: u32 = 19;

/// A body that cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum BadManifest {
    /// The media type is none that kubeveil reads.
    #[error("kubeveil cannot read a body of type {0:?}; send JSON, YAML or protobuf")]
    MediaType(String),
    /// The body does not parse.
    #[error("the request body is malformed: {0}")]
    Syntax(String),
    /// It would take too much to work on.
    #[error("the request is over kubeveil's limit of {1} {0}")]
    Limit(&'static str, usize),
    /// A JSON patch does not fit the object.
    #[error("the patch cannot be applied: {0}")]
    Patch(#[from] json_patch::PatchError),
}

impl From<Malformed> for BadManifest {
    fn from(error: Malformed) -> Self {
        Self::Syntax(error.to_string())
    }
}

fn syntax(error: impl std::fmt::Display) -> BadManifest {
    // serde_json does not say what its limit is.
    let depth = "kubeveil's limit on depth is 128, and is";
    BadManifest::Syntax(error.to_string().replace("recursion limit", depth))
}

/// An object, or a merge patch of one.
#[derive(Clone, Debug, PartialEq)]
pub enum Manifest {
    /// From JSON or YAML.
    Json(Value),
    /// From protobuf.
    Protobuf {
        /// Such as `apps/v1`.
        api_version: String,
        /// Such as `Deployment`.
        kind: String,
        /// The message, whose metadata occurs once and is well formed.
        raw: Vec<u8>,
    },
}

impl Manifest {
    /// Reads an object as the apiserver sends it.
    pub fn parse(encoding: Encoding, body: &[u8]) -> Result<Self, BadManifest> {
        match encoding {
            Encoding::Json => Self::from_json(body),
            Encoding::Protobuf => Self::from_protobuf(body),
        }
    }

    /// Reads a JSON object.
    fn from_json(body: &[u8]) -> Result<Self, BadManifest> {
        let members: Map<_, _> = serde_json::from_slice(body).map_err(syntax)?;
        Ok(Self::Json(members.into()))
    }

    fn from_protobuf(body: &[u8]) -> Result<Self, BadManifest> {
        let envelope = Envelope::parse(body)?;
        // A reader takes the last of several messages, and `envelope` holds the first.
        if proto::repeated(&body[4..], 2).count() > 1 {
            return Err(Malformed("protobuf envelope").into());
        }
        let mut metadata = Vec::new();
        for part in proto::repeated(envelope.raw, meta::FIELD) {
            metadata.extend_from_slice(part?.bytes);
        }
        for number in [meta::LABELS, meta::ANNOTATIONS] {
            for entry in proto::repeated(&metadata, number) {
                let entry = entry?.bytes;
                if [1, 2]
                    .iter()
                    .any(|&n| proto::repeated(entry, n).count() > 1)
                {
                    return Err(Malformed("protobuf map").into());
                }
            }
            proto::map(&metadata, number).try_for_each(|entry| entry.map(drop))?;
        }
        let mut raw = Vec::with_capacity(envelope.raw.len());
        proto::splice(&mut raw, envelope.raw, meta::FIELD, |out| {
            proto::put_bytes(out, meta::FIELD, &metadata);
        })?;
        Ok(Self::Protobuf {
            api_version: envelope.api_version.to_owned(),
            kind: envelope.kind.to_owned(),
            raw,
        })
    }

    /// How [`encode`](Self::encode) writes it.
    fn encoding(&self) -> Encoding {
        match self {
            Self::Json(_) => Encoding::Json,
            Self::Protobuf { .. } => Encoding::Protobuf,
        }
    }

    /// Its bytes, as the body of a request.
    fn encode(&self) -> Vec<u8> {
        match self {
            Self::Json(value) => value.to_string().into_bytes(),
            Self::Protobuf {
                api_version,
                kind,
                raw,
            } => Envelope {
                api_version,
                kind,
                raw,
            }
            .to_vec(),
        }
    }

    /// Its kind; empty if it does not say.
    pub fn kind(&self) -> &str {
        match self {
            Self::Json(value) => value["kind"].as_str().unwrap_or(""),
            Self::Protobuf { kind, .. } => kind,
        }
    }

    fn metadata_string(&self, name: &str, number: u32) -> &str {
        match self {
            Self::Json(value) => value["metadata"][name].as_str(),
            Self::Protobuf { raw, .. } => (proto::descend(raw, &[meta::FIELD]).ok())
                .and_then(|metadata| proto::repeated(metadata, number).last()?.ok())
                .and_then(|field| std::str::from_utf8(field.bytes).ok()),
        }
        .unwrap_or("")
    }

    /// `metadata.name`, or empty.
    pub fn name(&self) -> &str {
        self.metadata_string("name", meta::NAME)
    }

    /// `metadata.generateName`, or empty.
    pub fn generate_name(&self) -> &str {
        self.metadata_string("generateName", meta::GENERATE_NAME)
    }

    /// `metadata.resourceVersion`, or empty.
    pub fn resource_version(&self) -> &str {
        self.metadata_string("resourceVersion", meta::RESOURCE_VERSION)
    }

    /// `metadata.uid`, or empty.
    pub fn uid(&self) -> &str {
        self.metadata_string("uid", meta::UID)
    }

    /// Sets `metadata.name`.
    pub fn set_name(&mut self, name: &str) -> Result<(), BadManifest> {
        self.set_metadata_string("name", meta::NAME, name)
    }

    /// Makes the write depend on the object's version.
    pub fn set_resource_version(&mut self, version: &str) -> Result<(), BadManifest> {
        self.set_metadata_string("resourceVersion", meta::RESOURCE_VERSION, version)
    }

    /// Makes the write depend on the object's uid.
    pub(crate) fn set_uid(&mut self, uid: &str) -> Result<(), BadManifest> {
        self.set_metadata_string("uid", meta::UID, uid)
    }

    fn set_metadata_string(
        &mut self,
        name: &str,
        number: u32,
        value: &str,
    ) -> Result<(), BadManifest> {
        match self {
            Self::Json(object) => *child(child(object, "metadata")?, name)? = value.into(),
            Self::Protobuf { raw, .. } => {
                let mut edited = Vec::with_capacity(raw.len() + 64);
                proto::splice_within(&mut edited, raw, meta::FIELD, number, |out| {
                    proto::put_bytes(out, number, value.as_bytes());
                })?;
                *raw = edited;
            }
        }
        Ok(())
    }

    /// Removes `metadata.initializers`, which no apiserver of today stores, and returns whether
    /// it was there.
    pub(crate) fn remove_initializers(&mut self) -> bool {
        let Self::Json(value) = self else {
            return false;
        };
        let metadata = value.get_mut("metadata").and_then(Value::as_object_mut);
        metadata.is_some_and(|it| it.shift_remove("initializers").is_some())
    }

    /// Whether it has a `deletionTimestamp`.
    pub fn is_being_deleted(&self) -> bool {
        match self {
            Self::Json(value) => !value["metadata"]["deletionTimestamp"].is_null(),
            Self::Protobuf { raw, .. } => {
                proto::descend(raw, &[meta::FIELD, meta::DELETION_TIMESTAMP])
                    .is_ok_and(|time| !time.is_empty())
            }
        }
    }

    /// Whether it was made from an object that an apiserver has shown, and not written by hand.
    pub fn is_copy(&self) -> bool {
        // `kubectl debug` keeps nothing of a pod but its spec, where the defaults give it away.
        let has_defaults = match self {
            Self::Json(pod) => pod["spec"]["schedulerName"].is_string(),
            Self::Protobuf { raw, .. } => {
                (proto::descend(raw, &[POD_SPEC, SCHEDULER_NAME])).is_ok_and(|it| !it.is_empty())
            }
        };
        !self.uid().is_empty()
            || self.labels().contains_key("velero.io/backup-name")
            || (self.kind() == "Pod" && has_defaults && !self.has_controller())
    }

    /// Whether it names a controlling owner.
    pub fn has_controller(&self) -> bool {
        self.controller().is_some()
    }

    /// Its controlling owner.
    pub fn controller(&self) -> Option<Owner<'_>> {
        let value = match self {
            Self::Json(value) => value,
            Self::Protobuf { raw, .. } => {
                return Document::new(Encoding::Protobuf, raw).controller().ok()?;
            }
        };
        let mut owners = value["metadata"]["ownerReferences"].as_array()?.iter();
        let owner = owners.find(|owner| owner["controller"] == true)?;
        let text = |key: &str| owner[key].as_str().unwrap_or("").into();
        Some(Owner {
            api_version: text("apiVersion"),
            kind: text("kind"),
            name: text("name"),
            uid: text("uid"),
        })
    }

    /// The labels that it sets.
    pub(crate) fn labels(&self) -> BTreeMap<&str, &str> {
        self.string_map("labels", meta::LABELS)
    }

    /// The annotations that it sets.
    pub(crate) fn annotations(&self) -> BTreeMap<&str, &str> {
        self.string_map("annotations", meta::ANNOTATIONS)
    }

    fn string_map(&self, name: &str, number: u32) -> BTreeMap<&str, &str> {
        match self {
            Self::Json(value) => (value["metadata"][name].as_object().into_iter().flatten())
                .filter_map(|(key, value)| Some((key.as_str(), value.as_str()?)))
                .collect(),
            Self::Protobuf { raw, .. } => (proto::descend(raw, &[meta::FIELD]).into_iter())
                .flat_map(|metadata| proto::map(metadata, number).flatten())
                .collect(),
        }
    }

    /// Sets a label, or with `None` leaves it out.
    pub fn set_label(&mut self, key: &str, value: Option<&str>) -> Result<(), BadManifest> {
        self.set_entry("labels", meta::LABELS, key, value)
    }

    /// Sets an annotation, or with `None` leaves it out.
    pub(crate) fn set_annotation(
        &mut self,
        key: &str,
        value: Option<&str>,
    ) -> Result<(), BadManifest> {
        self.set_entry("annotations", meta::ANNOTATIONS, key, value)
    }

    fn set_entry(
        &mut self,
        name: &str,
        number: u32,
        key: &str,
        value: Option<&str>,
    ) -> Result<(), BadManifest> {
        match (self, value) {
            (Self::Json(object), Some(value)) => {
                let map = members(child(child(object, "metadata")?, name)?)?;
                map.insert(key.to_owned(), value.into());
            }
            (Self::Json(object), None) => {
                let map = object.get_mut("metadata").and_then(|it| it.get_mut(name));
                map.and_then(Value::as_object_mut)
                    .map(|map| map.shift_remove(key));
            }
            (Self::Protobuf { raw, .. }, _) => {
                let metadata = proto::descend(raw, &[meta::FIELD])?;
                let mut map: BTreeMap<_, _> = proto::map(metadata, number).flatten().collect();
                match value {
                    Some(value) => map.insert(key, value),
                    None => map.remove(key),
                };
                let mut edited = Vec::with_capacity(raw.len() + 128);
                proto::splice_within(&mut edited, raw, meta::FIELD, number, |out| {
                    proto::put_map(out, number, map);
                })?;
                *raw = edited;
            }
        }
        Ok(())
    }
}

/// The members of a JSON object; `null` becomes an empty one.
pub(crate) fn members(value: &mut Value) -> Result<&mut Map<String, Value>, BadManifest> {
    if value.is_null() {
        *value = Map::new().into();
    }
    (value.as_object_mut()).ok_or_else(|| syntax("a value in its metadata is not an object"))
}

/// The member `key` of a JSON object, added as `null` if it is missing.
pub(crate) fn child<'a>(value: &'a mut Value, key: &str) -> Result<&'a mut Value, BadManifest> {
    Ok(members(value)?.entry(key).or_insert(Value::Null))
}
