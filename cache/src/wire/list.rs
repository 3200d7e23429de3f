//! Taking a list apart, and putting it together again with other items.

use std::borrow::Cow;

use super::json::{self, Cursor};
use super::proto::{self, Envelope, meta};
use super::{Encoding, Malformed};

pub(super) const ITEMS: u32 = 2;
const REMAINING_ITEM_COUNT: u32 = 4;
const SHARD_INFO: u32 = 5;

/// The metadata of a list.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ListMeta {
    /// The list's resourceVersion; 0 if it has none that is a number.
    pub version: u64,
    /// The token for the next page; empty on the last.
    pub next: String,
    /// How many items the later pages hold.
    pub remaining: Option<u64>,
}

/// A list or a Table, as the apiserver sent it.
#[derive(Debug)]
pub struct List<'a> {
    /// Such as `apps/v1`.
    pub api_version: Cow<'a, str>,
    /// Such as `DeploymentList`.
    pub kind: Cow<'a, str>,
    /// Its version and paging.
    pub meta: ListMeta,
    /// Its items, or the rows of a Table.
    pub items: Vec<&'a [u8]>,
    pub(super) encoding: Encoding,
    /// Whether it was written from an unstructured value, as only the server of CRDs does.
    pub(super) unstructured: bool,
    bytes: &'a [u8],
}

impl<'a> List<'a> {
    /// Reads a reply's body.
    pub fn parse(encoding: Encoding, bytes: &'a [u8]) -> Result<Self, Malformed> {
        let mut list = Self {
            api_version: Cow::Borrowed(""),
            kind: Cow::Borrowed(""),
            meta: ListMeta::default(),
            items: Vec::new(),
            encoding,
            unstructured: false,
            bytes,
        };
        match encoding {
            Encoding::Json => list.read_json()?,
            Encoding::Protobuf => list.read_protobuf()?,
        }
        Ok(list)
    }

    fn read_json(&mut self) -> Result<(), Malformed> {
        let bytes = self.bytes;
        let mut cursor = Cursor::open(bytes, 0).ok_or(Malformed("list"))?;
        while let Some(entry) = cursor.next()? {
            let value = &bytes[cursor.skip(&entry)?];
            if entry.is("items") || entry.is("rows") {
                self.items = json::elements(value)?;
                self.unstructured = self.kind.is_empty();
            } else if entry.is("kind") {
                self.kind = json::string(value)?;
            } else if entry.is("apiVersion") {
                self.api_version = json::string(value)?;
            } else if entry.is("metadata") {
                let version = json::string_member(value, "resourceVersion")?;
                self.meta = ListMeta {
                    version: version.parse().unwrap_or(0),
                    next: json::string_member(value, "continue")?.into_owned(),
                    remaining: json::member(value, "remainingItemCount")?
                        .and_then(|count| serde_json::from_slice(count).ok()),
                };
            }
        }
        Ok(())
    }

    fn read_protobuf(&mut self) -> Result<(), Malformed> {
        let envelope = Envelope::parse(self.bytes)?;
        self.bytes = envelope.raw;
        self.api_version = envelope.api_version.into();
        self.kind = envelope.kind.into();
        let metadata = proto::descend(envelope.raw, &[meta::FIELD])?;
        self.meta = ListMeta {
            version: proto::string(metadata, 2)?.parse().unwrap_or(0),
            next: proto::string(metadata, 3)?.to_owned(),
            remaining: proto::field(metadata, REMAINING_ITEM_COUNT)?.map(|count| count.varint),
        };
        self.items = proto::repeated(envelope.raw, ITEMS)
            .map(|item| item.map(|item| item.bytes))
            .collect::<Result<_, _>>()?;
        Ok(())
    }

    /// Whether this is a Table, whose items are rows.
    pub fn is_table(&self) -> bool {
        self.kind == "Table" && self.api_version.starts_with("meta.k8s.io/")
    }

    /// For a list with no items: what goes before and after items that take `size` bytes. In JSON
    /// they come first, under [`ListReader::opening`](super::ListReader::opening), so that
    /// nothing need be known before them.
    pub fn ends(&self, size: usize) -> Result<(Vec<u8>, Vec<u8>), Malformed> {
        if self.encoding == Encoding::Json {
            let key = if self.is_table() { "rows" } else { "items" };
            let rest = json::with_member(self.bytes.trim_ascii(), key, None)?;
            return Ok((
                Vec::new(),
                [b"],", rest.get(1..).unwrap_or_default(), b"\n"].concat(),
            ));
        }
        let mut head = proto::envelope_head(&self.api_version, &self.kind);
        proto::put_header(&mut head, 2, self.bytes.len() + size);
        head.extend_from_slice(self.bytes);
        Ok((head, proto::ENVELOPE_TAIL.to_vec()))
    }

    /// The same list with other items and paging. All else that it holds is kept.
    pub fn rebuild(&self, meta: &ListMeta, items: &[Vec<u8>]) -> Result<Vec<u8>, Malformed> {
        self.rebuild_as_shard(meta, None, items)
    }

    /// As [`rebuild`](Self::rebuild), with `shard` as the selector in `metadata.shardInfo`.
    pub fn rebuild_as_shard(
        &self,
        meta: &ListMeta,
        shard: Option<&str>,
        items: &[Vec<u8>],
    ) -> Result<Vec<u8>, Malformed> {
        let is_changed = *meta != self.meta || shard.is_some();
        let metadata = is_changed.then(|| meta.encode(self.encoding, shard));
        if self.encoding == Encoding::Json {
            let array = [&b"["[..], &items.join(&b","[..]), b"]"].concat();
            let key = if self.is_table() { "rows" } else { "items" };
            let mut list = Cow::Borrowed(self.bytes);
            if !(items.is_empty() && self.items.is_empty()) {
                list = json::with_member(&list, key, Some(&array))?.into();
            }
            if let Some(metadata) = metadata {
                list = json::with_member(&list, "metadata", Some(&metadata))?.into();
            }
            return Ok(list.into_owned());
        }
        let mut raw = Vec::with_capacity(self.bytes.len());
        proto::splice(&mut raw, self.bytes, ITEMS, |out| {
            for item in items {
                proto::put_bytes(out, ITEMS, item);
            }
        })?;
        if let Some(metadata) = metadata {
            let old = std::mem::take(&mut raw);
            proto::splice(&mut raw, &old, meta::FIELD, |out| {
                proto::put_bytes(out, meta::FIELD, &metadata);
            })?;
        }
        let envelope = Envelope {
            api_version: &self.api_version,
            kind: &self.kind,
            raw: &raw,
        };
        Ok(envelope.to_vec())
    }
}

impl ListMeta {
    pub(super) fn encode(&self, encoding: Encoding, shard: Option<&str>) -> Vec<u8> {
        let mut out = Vec::with_capacity(48 + self.next.len());
        if encoding == Encoding::Protobuf {
            proto::put_bytes(&mut out, 1, b"");
            proto::put_bytes(&mut out, 2, self.version.to_string().as_bytes());
            proto::put_bytes(&mut out, 3, self.next.as_bytes());
            if let Some(remaining) = self.remaining {
                proto::put_varint(&mut out, REMAINING_ITEM_COUNT, remaining);
            }
            if let Some(selector) = shard {
                proto::put_header(&mut out, SHARD_INFO, proto::field_size(1, selector.len()));
                proto::put_bytes(&mut out, 1, selector.as_bytes());
            }
            return out;
        }
        out.extend(format!(r#"{{"resourceVersion":"{}""#, self.version).bytes());
        if !self.next.is_empty() {
            out.extend_from_slice(br#","continue":"#);
            json::put_string(&mut out, &self.next);
        }
        if let Some(remaining) = self.remaining {
            out.extend(format!(r#","remainingItemCount":{remaining}"#).bytes());
        }
        if let Some(selector) = shard {
            out.extend_from_slice(br#","shardInfo":{"selector":"#);
            json::put_string(&mut out, selector);
            out.push(b'}');
        }
        out.push(b'}');
        out
    }
}
