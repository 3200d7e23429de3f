//! What surrounds an item when it is sent alone, in a list, or in a watch event.

use std::borrow::Cow;

use serde_json::json;

use super::frames::{self, EventType};
use super::proto::{self, ENVELOPE_TAIL, Envelope, meta};
use super::{Encoding, List, ListMeta, Malformed, json};

const INITIAL_EVENTS_END: &str = "k8s.io/initial-events-end";

/// The apiserver writes three kinds of list, which differ in JSON.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Style {
    /// Items leave out their kind and apiVersion.
    BuiltIn,
    /// Items are whole, and no items is `null`.
    MetadataOnly,
    /// Items are whole, and keys are sorted.
    Custom,
}

/// The type of a store's items, learned from a list of them.
///
/// An *item* is an object in the form that it has inside a list.
#[derive(Clone, Debug)]
pub struct Shape {
    encoding: Encoding,
    style: Style,
    api_version: String,
    list_kind: String,
    /// What comes before an item that is sent alone. In JSON it replaces the opening brace.
    head: Vec<u8>,
    /// An empty object of this type, as an item.
    blank: Vec<u8>,
}

impl Shape {
    /// The shape of the items of `list`, whose kind is `kind`.
    pub fn of(list: &List<'_>, kind: &str) -> Self {
        if list.kind == "PartialObjectMetadataList" {
            return Self::metadata_only(list.encoding);
        }
        let style = match list.unstructured {
            true => Style::Custom,
            false => Style::BuiltIn,
        };
        Self::new(list.encoding, style, &list.api_version, kind, &list.kind)
    }

    /// The shape of `PartialObjectMetadata`.
    pub fn metadata_only(encoding: Encoding) -> Self {
        let (kind, list) = ("PartialObjectMetadata", "PartialObjectMetadataList");
        Self::new(encoding, Style::MetadataOnly, "meta.k8s.io/v1", kind, list)
    }

    fn new(encoding: Encoding, style: Style, api_version: &str, kind: &str, list: &str) -> Self {
        let type_meta = json!({"kind": kind, "apiVersion": api_version}).to_string();
        let (head, blank) = match (encoding, style) {
            (Encoding::Protobuf, _) => (proto::envelope_head(api_version, kind), Vec::new()),
            (_, Style::BuiltIn) => {
                let open = type_meta.trim_end_matches('}');
                (format!("{open},").into_bytes(), b"{}".to_vec())
            }
            _ => (b"{".to_vec(), type_meta.into_bytes()),
        };
        Self {
            encoding,
            style,
            api_version: api_version.to_owned(),
            list_kind: list.to_owned(),
            head,
            blank,
        }
    }

    /// The encoding of the items.
    pub fn encoding(&self) -> Encoding {
        self.encoding
    }

    /// Models bookmarks on one that the apiserver sent, which holds the type's empty fields.
    pub fn learn_bookmark(&mut self, object: &[u8]) -> Result<(), Malformed> {
        self.blank = self.item(object)?.into_owned();
        Ok(())
    }

    /// The item inside an object that came alone.
    pub fn item<'a>(&self, object: &'a [u8]) -> Result<Cow<'a, [u8]>, Malformed> {
        match (self.encoding, self.style) {
            (Encoding::Protobuf, _) => Ok(Envelope::parse(object)?.raw.into()),
            (_, Style::BuiltIn) => object
                .strip_prefix(self.head.as_slice())
                .map(|members| [b"{", members].concat().into())
                .ok_or(Malformed("object of another kind")),
            _ => Ok(object.into()),
        }
    }

    fn object_size(&self, item: &[u8]) -> usize {
        self.head.len()
            + match self.encoding {
                Encoding::Json => item.len().saturating_sub(1),
                Encoding::Protobuf => proto::field_size(2, item.len()) + ENVELOPE_TAIL.len(),
            }
    }

    /// Writes an item as it is sent alone, with its kind.
    pub fn write_object(&self, out: &mut Vec<u8>, item: &[u8]) {
        out.extend_from_slice(&self.head);
        match self.encoding {
            Encoding::Json => out.extend_from_slice(item.get(1..).unwrap_or_default()),
            Encoding::Protobuf => {
                proto::put_bytes(out, 2, item);
                out.extend_from_slice(ENVELOPE_TAIL);
            }
        }
    }

    /// The body of a get.
    pub fn object(&self, item: &[u8]) -> Vec<u8> {
        let mut out = Vec::with_capacity(self.object_size(item) + 1);
        self.write_object(&mut out, item);
        if self.encoding == Encoding::Json {
            out.push(b'\n');
        }
        out
    }

    /// Writes one frame of a watch.
    pub fn write_event(&self, out: &mut Vec<u8>, kind: EventType, item: &[u8]) {
        frames::write(out, self.encoding, kind, self.object_size(item), |out| {
            self.write_object(out, item);
        });
    }

    /// Writes a bookmark; `ends_initial` marks the one that closes a WatchList's initial state.
    pub fn write_bookmark(
        &self,
        out: &mut Vec<u8>,
        version: u64,
        ends_initial: bool,
    ) -> Result<(), Malformed> {
        let version = version.to_string();
        let mut item = Vec::new();
        if self.encoding == Encoding::Json {
            let mut metadata = json!({"resourceVersion": version});
            if ends_initial {
                metadata["annotations"] = json!({INITIAL_EVENTS_END: "true"});
            }
            let metadata = metadata.to_string();
            item = json::with_member(&self.blank, "metadata", Some(metadata.as_bytes()))?;
        } else {
            let mut metadata = Vec::new();
            proto::put_bytes(&mut metadata, meta::RESOURCE_VERSION, version.as_bytes());
            let annotation = ends_initial.then_some((INITIAL_EVENTS_END, "true"));
            proto::put_map(&mut metadata, meta::ANNOTATIONS, annotation);
            proto::splice(&mut item, &self.blank, meta::FIELD, |out| {
                proto::put_bytes(out, meta::FIELD, &metadata);
            })?;
        }
        self.write_event(out, EventType::Bookmark, &item);
        Ok(())
    }

    /// How many bytes [`write_list_item`](Self::write_list_item) writes for an item of `length`.
    pub fn list_item_size(&self, length: usize, first: bool) -> usize {
        match self.encoding {
            Encoding::Json => length + usize::from(!first),
            Encoding::Protobuf => proto::field_size(2, length),
        }
    }

    /// Writes one item of a list.
    pub fn write_list_item(&self, out: &mut Vec<u8>, item: &[u8], first: bool) {
        match self.encoding {
            Encoding::Json if first => {}
            Encoding::Json => out.push(b','),
            Encoding::Protobuf => proto::put_header(out, 2, item.len()),
        }
        out.extend_from_slice(item);
    }

    /// What comes before and after the items of a list, which take `items_size` bytes in all.
    pub fn list_ends(&self, list: &ListMeta, items_size: usize) -> (Vec<u8>, Vec<u8>) {
        self.shard_ends(list, None, items_size)
    }

    /// As [`list_ends`](Self::list_ends), with `shard` as the selector in `metadata.shardInfo`.
    /// A list of metadata leaves that out, as the apiserver's does.
    pub fn shard_ends(
        &self,
        list: &ListMeta,
        shard: Option<&str>,
        items_size: usize,
    ) -> (Vec<u8>, Vec<u8>) {
        let shard = shard.filter(|_| self.style != Style::MetadataOnly);
        if self.encoding == Encoding::Protobuf {
            let metadata = list.encode(self.encoding, shard);
            let mut head = proto::envelope_head(&self.api_version, &self.list_kind);
            let size = proto::field_size(meta::FIELD, metadata.len()) + items_size;
            proto::put_header(&mut head, 2, size);
            proto::put_bytes(&mut head, meta::FIELD, &metadata);
            return (head, ENVELOPE_TAIL.to_vec());
        }
        let mut head = Vec::with_capacity(160);
        if self.style == Style::Custom {
            head.extend_from_slice(br#"{"apiVersion":"#);
            json::put_string(&mut head, &self.api_version);
            head.extend_from_slice(br#","items":["#);
            let mut metadata = json!({"continue": list.next});
            if let Some(remaining) = list.remaining {
                metadata["remainingItemCount"] = remaining.into();
            }
            metadata["resourceVersion"] = list.version.to_string().into();
            if let Some(selector) = shard {
                metadata["shardInfo"] = json!({"selector": selector});
            }
            let kind = json!(self.list_kind);
            let tail = format!("],\"kind\":{kind},\"metadata\":{metadata}}}\n");
            return (head, tail.into_bytes());
        }
        head.extend_from_slice(br#"{"kind":"#);
        json::put_string(&mut head, &self.list_kind);
        head.extend_from_slice(br#","apiVersion":"#);
        json::put_string(&mut head, &self.api_version);
        head.extend_from_slice(br#","metadata":"#);
        head.extend(list.encode(self.encoding, shard));
        head.extend_from_slice(br#","items":"#);
        if items_size == 0 && self.style == Style::MetadataOnly {
            return (head, b"null}\n".to_vec());
        }
        head.push(b'[');
        (head, b"]}\n".to_vec())
    }

    /// A whole list in one buffer.
    pub fn list(&self, list: &ListMeta, items: &[Vec<u8>]) -> Vec<u8> {
        let mut body = Vec::new();
        for (position, item) in items.iter().enumerate() {
            self.write_list_item(&mut body, item, position == 0);
        }
        let (head, tail) = self.list_ends(list, body.len());
        [head, body, tail].concat()
    }
}
