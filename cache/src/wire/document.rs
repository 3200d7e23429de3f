//! One encoded object: reading its values and splicing its metadata.

use std::borrow::Cow;

use super::json::{self, Cursor};
use super::proto::{self, meta};
use super::{Encoding, FieldPath, Malformed};
use crate::Pairs;

/// What a path leads to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Found<'a> {
    /// Nothing, or `null`.
    Absent,
    /// A string, number or boolean, as text.
    Scalar(Cow<'a, str>),
    /// A map or a list.
    Composite,
}

impl Found<'_> {
    /// The text of a scalar.
    pub fn scalar(&self) -> Option<&str> {
        match self {
            Self::Scalar(text) => Some(text),
            Self::Absent | Self::Composite => None,
        }
    }
}

/// The owner reference that has `controller` set.
#[derive(Debug, PartialEq, Eq)]
pub struct Owner<'a> {
    /// Such as `apps/v1`.
    pub api_version: Cow<'a, str>,
    /// Such as `ReplicaSet`.
    pub kind: Cow<'a, str>,
    /// The owner's name.
    pub name: Cow<'a, str>,
    /// The owner's uid.
    pub uid: Cow<'a, str>,
}

/// An object as JSON text, or as a protobuf message without its envelope.
#[derive(Clone, Copy, Debug)]
pub struct Document<'a> {
    /// How `bytes` is encoded.
    pub encoding: Encoding,
    /// The object.
    pub bytes: &'a [u8],
}

impl<'a> Document<'a> {
    /// Takes `bytes` as they are; they are checked as they are read.
    pub fn new(encoding: Encoding, bytes: &'a [u8]) -> Self {
        Self { encoding, bytes }
    }

    /// The value at `path`. In protobuf, a path without field numbers is absent.
    pub fn read(&self, path: &FieldPath) -> Result<Found<'a>, Malformed> {
        Ok(self.read_all(&[path])?.pop().unwrap_or(Found::Absent))
    }

    /// The values at `paths`, from one pass over JSON.
    pub fn read_all(&self, paths: &[&FieldPath]) -> Result<Vec<Found<'a>>, Malformed> {
        match self.encoding {
            Encoding::Json => json::read_paths(self.bytes, paths),
            Encoding::Protobuf => paths
                .iter()
                .map(|path| match path.route() {
                    Some(route) => route.read(self.bytes),
                    None => Ok(Found::Absent),
                })
                .collect(),
        }
    }

    /// The object's labels.
    pub fn labels(&self) -> Result<Pairs, Malformed> {
        self.string_map("labels", meta::LABELS)
    }

    /// The object's annotations.
    pub fn annotations(&self) -> Result<Pairs, Malformed> {
        self.string_map("annotations", meta::ANNOTATIONS)
    }

    fn string_map(&self, name: &str, number: u32) -> Result<Pairs, Malformed> {
        if self.encoding == Encoding::Protobuf {
            return proto::map(self.metadata()?, number).collect();
        }
        let mut entries = Vec::with_capacity(16);
        if let Some(start) = self.in_json_metadata(name)?
            && let Some(mut cursor) = Cursor::open(self.bytes, start)
        {
            while let Some(entry) = cursor.next()? {
                let value = &self.bytes[cursor.skip(&entry)?];
                entries.push((json::string(entry.key)?, json::string(value)?));
            }
        }
        Ok(entries.into_iter().collect())
    }

    /// The controlling owner, if there is one.
    pub fn controller(&self) -> Result<Option<Owner<'a>>, Malformed> {
        if self.encoding == Encoding::Protobuf {
            for owner in proto::repeated(self.metadata()?, meta::OWNER_REFERENCES) {
                let owner = owner?.bytes;
                if proto::field(owner, 6)?.is_some_and(|controller| controller.varint != 0) {
                    return Ok(Some(Owner {
                        api_version: proto::string(owner, 5)?.into(),
                        kind: proto::string(owner, 1)?.into(),
                        name: proto::string(owner, 3)?.into(),
                        uid: proto::string(owner, 4)?.into(),
                    }));
                }
            }
            return Ok(None);
        }
        let Some(start) = self.in_json_metadata("ownerReferences")? else {
            return Ok(None);
        };
        for owner in json::elements(&self.bytes[start..])? {
            if json::member(owner, "controller")? == Some(b"true") {
                return Ok(Some(Owner {
                    api_version: json::string_member(owner, "apiVersion")?,
                    kind: json::string_member(owner, "kind")?,
                    name: json::string_member(owner, "name")?,
                    uid: json::string_member(owner, "uid")?,
                }));
            }
        }
        Ok(None)
    }

    /// Where a member of the metadata begins. The items of an aggregated API may have no metadata.
    fn in_json_metadata(&self, name: &str) -> Result<Option<usize>, Malformed> {
        match json::find(self.bytes, 0, "metadata")? {
            Some(start) if self.bytes.get(start) == Some(&b'{') => {
                json::find(self.bytes, start, name)
            }
            _ => Ok(None),
        }
    }

    fn json_metadata(&self) -> Result<usize, Malformed> {
        json::find(self.bytes, 0, "metadata")?.ok_or(Malformed("object without metadata"))
    }

    fn metadata(&self) -> Result<&'a [u8], Malformed> {
        match self.encoding {
            Encoding::Json => {
                let start = self.json_metadata()?;
                Ok(&self.bytes[start..json::value_end(self.bytes, start)?])
            }
            Encoding::Protobuf => proto::descend(self.bytes, &[meta::FIELD]),
        }
    }

    /// Writes the object with exactly these labels, which are sorted by key.
    pub fn write_with_labels<'l>(
        &self,
        out: &mut Vec<u8>,
        labels: impl Iterator<Item = (&'l str, &'l str)>,
    ) -> Result<(), Malformed> {
        self.write_with_string_map(out, ("labels", meta::LABELS), labels)
    }

    /// Writes the object without these annotations.
    pub fn write_without_annotations(
        &self,
        out: &mut Vec<u8>,
        keys: &[&str],
    ) -> Result<(), Malformed> {
        let annotations = self.annotations()?;
        let kept = annotations.iter().filter(|(key, _)| !keys.contains(key));
        self.write_with_string_map(out, ("annotations", meta::ANNOTATIONS), kept)
    }

    fn write_with_string_map<'l>(
        &self,
        out: &mut Vec<u8>,
        (name, number): (&str, u32),
        entries: impl Iterator<Item = (&'l str, &'l str)>,
    ) -> Result<(), Malformed> {
        if self.encoding == Encoding::Protobuf {
            return proto::splice_within(out, self.bytes, meta::FIELD, number, |out| {
                proto::put_map(out, number, entries);
            });
        }
        let mut map = Vec::with_capacity(512);
        for (key, value) in entries {
            map.push(if map.is_empty() { b'{' } else { b',' });
            json::put_string(&mut map, key);
            map.push(b':');
            json::put_string(&mut map, value);
        }
        map.push(b'}');
        self.write_with_json_member(out, name, (map.len() > 1).then_some(&map))
    }

    /// Writes a JSON object with one member of its metadata set or removed.
    pub(crate) fn write_with_json_member(
        &self,
        out: &mut Vec<u8>,
        name: &str,
        value: Option<&[u8]>,
    ) -> Result<(), Malformed> {
        json::splice_member(out, self.bytes, self.json_metadata()?, name, value)
    }

    /// Writes the object without `metadata.managedFields`.
    pub fn write_without_managed_fields(&self, out: &mut Vec<u8>) -> Result<(), Malformed> {
        match self.encoding {
            Encoding::Json => {
                let dropped = self.write_with_json_member(out, "managedFields", None);
                if dropped.is_err() && self.in_json_metadata("managedFields")?.is_none() {
                    out.extend_from_slice(self.bytes);
                    return Ok(());
                }
                dropped
            }
            Encoding::Protobuf => {
                proto::splice_within(out, self.bytes, meta::FIELD, meta::MANAGED_FIELDS, |_| {})
            }
        }
    }

    /// The object at another resourceVersion.
    pub(crate) fn with_version(&self, version: u64) -> Result<Vec<u8>, Malformed> {
        let mut out = Vec::with_capacity(self.bytes.len() + 8);
        let number = meta::RESOURCE_VERSION;
        match self.encoding {
            Encoding::Json => {
                let quoted = format!("\"{version}\"");
                self.write_with_json_member(&mut out, "resourceVersion", Some(quoted.as_bytes()))
            }
            Encoding::Protobuf => {
                proto::splice_within(&mut out, self.bytes, meta::FIELD, number, |out| {
                    proto::put_bytes(out, number, version.to_string().as_bytes());
                })
            }
        }?;
        Ok(out)
    }

    /// Writes the object as a `PartialObjectMetadata` of `meta.k8s.io/v1`.
    pub fn write_metadata_only(&self, out: &mut Vec<u8>) -> Result<(), Malformed> {
        let metadata = self.metadata()?;
        match self.encoding {
            Encoding::Json => {
                out.extend_from_slice(
                    br#"{"kind":"PartialObjectMetadata","apiVersion":"meta.k8s.io/v1","metadata":"#,
                );
                out.extend_from_slice(metadata);
                out.push(b'}');
            }
            Encoding::Protobuf => proto::put_bytes(out, meta::FIELD, metadata),
        }
        Ok(())
    }
}
