//! What surrounds the objects of a store in a reply: the envelope of a get, a list or an event,
//! or that of a Table.

use std::sync::Arc;

use kubeveil_cache::wire::{Encoding, EventType, Frame, ListMeta, Malformed, Shape, json};
use kubeveil_cache::{Ingest, Object};
use serde_json::json;

use super::{Renderer, RowObject, Scratch};
use crate::namespaces::Namespaces;
use crate::table::{AgeText, Cells, Table};

pub struct Encoder {
    renderer: Renderer,
    /// For a Table, that of the objects in its rows.
    pub(super) shape: Arc<Shape>,
    rows: Option<Rows>,
}

struct Rows {
    table: Arc<Table>,
    /// Whether `includeObject` is anything but `None`.
    has_objects: bool,
    /// The time at which ages are read, which is one for all rows of a list.
    now: i64,
    has_sent_columns: bool,
    leaves_gaps: bool,
}

impl Encoder {
    /// With a `table`, it writes rows that carry `row_object`.
    pub fn new(
        renderer: Renderer,
        stored: &Arc<Shape>,
        table: Option<&Arc<Table>>,
        row_object: RowObject,
    ) -> Self {
        Self {
            shape: match renderer.cuts_to_metadata && table.is_none() {
                true => Arc::new(Shape::metadata_only(stored.encoding())),
                false => stored.clone(),
            },
            renderer,
            rows: table.map(|table| Rows {
                table: table.clone(),
                has_objects: row_object != RowObject::None,
                now: table.now(),
                has_sent_columns: false,
                leaves_gaps: false,
            }),
        }
    }

    pub fn encoding(&self) -> Encoding {
        self.shape.encoding()
    }

    pub(super) fn is_verbatim(&self) -> bool {
        self.rows.is_none() && self.renderer.is_verbatim()
    }

    /// Equal for two encoders that write the same items from the same [inputs](Self::inputs).
    pub(super) fn form(&self) -> String {
        let has_objects = self.rows.as_ref().map(|it| it.has_objects);
        format!("{:?} {has_objects:?}", self.renderer)
    }

    /// Appends numbers that change whenever the item of `object` does.
    pub(super) fn inputs(&self, object: &Object, namespaces: &Namespaces, out: &mut Vec<u64>) {
        out.push(object.version());
        if self.renderer.overlay.reads_namespaces() {
            out.push(namespaces.of(object).map_or(0, Object::version));
        }
        out.extend(self.ages(object).map(|it| it.width() as u64));
    }

    /// From now on, rows have zero bytes in place of their [ages](Self::ages). Returns whether
    /// it writes rows.
    pub(super) fn leave_gaps_for_ages(&mut self) -> bool {
        self.rows.as_mut().map(|it| it.leaves_gaps = true).is_some()
    }

    pub(super) fn ages<'a>(&self, object: &'a Object) -> impl Iterator<Item = AgeText> + use<'a> {
        let now = self.rows.as_ref().map(|it| it.now);
        now.into_iter().flat_map(|now| Cells::of(object).ages(now))
    }

    /// Writes one item of a list.
    pub(super) fn write_item(
        &self,
        out: &mut Vec<u8>,
        (object, is_first): (&Object, bool),
        namespaces: &Namespaces,
        scratch: &mut Scratch,
    ) -> Result<(), Malformed> {
        let Some(rows) = &self.rows else {
            let item = self.renderer.item(object, namespaces, scratch)?;
            self.shape.write_list_item(out, item, is_first);
            return Ok(());
        };
        self.shape.write_list_item(out, b"", is_first);
        Cells::of(object).write(out, rows.now, rows.leaves_gaps);
        let item = rows
            .has_objects
            .then(|| self.renderer.item(object, namespaces, scratch));
        match item.transpose()? {
            None => out.extend_from_slice(b"null"),
            Some(item) if self.renderer.cuts_to_metadata => out.extend_from_slice(item),
            Some(item) => self.shape.write_object(out, item),
        }
        out.push(b'}');
        Ok(())
    }

    /// What comes before and after the items of a list. JSON needs to know of `items_size` only
    /// whether it is 0.
    pub(super) fn list_ends(
        &self,
        meta: &ListMeta,
        shard: Option<&str>,
        items_size: usize,
    ) -> (Vec<u8>, Vec<u8>) {
        let Some(rows @ Rows { table, .. }) = &self.rows else {
            return self.shape.shard_ends(meta, shard, items_size);
        };
        let mut metadata = json!({"resourceVersion": meta.version.to_string()});
        if !meta.next.is_empty() {
            metadata["continue"] = meta.next.as_str().into();
        }
        if let Some(remaining) = meta.remaining {
            metadata["remainingItemCount"] = remaining.into();
        }
        let head = format!(
            r#"{{"kind":"Table","apiVersion":"meta.k8s.io/v1","metadata":{metadata},"columnDefinitions":"#
        );
        let columns: &[u8] = match rows.has_sent_columns {
            true => b"null",
            false => &table.columns,
        };
        let (open, tail): (&[u8], &[u8]) = match items_size {
            0 => (&table.no_rows, b"}\n"),
            _ => (b"[", b"]}\n"),
        };
        let head = [head.as_bytes(), columns, br#","rows":"#, open].concat();
        (head, tail.to_vec())
    }

    /// The body of a get.
    pub fn object(&self, object: &Object, namespaces: &Namespaces) -> Result<Vec<u8>, Malformed> {
        let mut scratch = Scratch::default();
        if self.rows.is_none() {
            let item = self.renderer.item(object, namespaces, &mut scratch)?;
            return Ok(self.shape.object(item));
        }
        let meta = ListMeta {
            version: object.version(),
            ..ListMeta::default()
        };
        let (mut body, tail) = self.list_ends(&meta, None, 1);
        self.write_item(&mut body, (object, true), namespaces, &mut scratch)?;
        body.extend(tail);
        Ok(body)
    }

    pub fn write_event(
        &mut self,
        out: &mut Vec<u8>,
        kind: EventType,
        object: &Object,
        namespaces: &Namespaces,
    ) -> Result<(), Malformed> {
        let Some(rows) = &mut self.rows else {
            let mut scratch = Scratch::default();
            let item = self.renderer.item(object, namespaces, &mut scratch)?;
            self.shape.write_event(out, kind, item);
            return Ok(());
        };
        rows.now = rows.table.now();
        let mut table = self.object(object, namespaces)?;
        table.pop_if(|byte| *byte == b'\n');
        let object = table.into();
        Frame { kind, object }.write(out, Encoding::Json);
        self.omit_columns();
        Ok(())
    }

    /// A watch of a Table gets the columns with its first event only.
    pub fn omit_columns(&mut self) {
        self.rows
            .iter_mut()
            .for_each(|it| it.has_sent_columns = true);
    }

    /// `ends_initial` marks the bookmark that closes a WatchList's initial state.
    pub fn write_bookmark(
        &mut self,
        out: &mut Vec<u8>,
        version: u64,
        ends_initial: bool,
    ) -> Result<(), Malformed> {
        let Some(rows) = &mut self.rows else {
            return self.shape.write_bookmark(out, version, ends_initial);
        };
        let blank = rows.table.bookmark.as_ref().ok_or(Malformed("bookmark"))?;
        let mut metadata = json!({"resourceVersion": version.to_string()});
        if ends_initial {
            metadata["annotations"] = json!({"k8s.io/initial-events-end": "true"});
        }
        let metadata = metadata.to_string().into_bytes();
        let item = json::with_member(blank.item().bytes(), "metadata", Some(&metadata))?;
        let object = Ingest::new(Encoding::Json, Vec::new(), None).object(&item)?;
        // The annotation must reach even a client that asked for no objects.
        let mut encoder = Self {
            renderer: Renderer::bare(self.renderer.cuts_to_metadata),
            shape: self.shape.clone(),
            rows: Some(Rows {
                table: rows.table.clone(),
                has_objects: rows.has_objects || ends_initial,
                ..*rows
            }),
        };
        let object = object.with_attachment(blank.attachment());
        rows.has_sent_columns = true;
        encoder.write_event(out, EventType::Bookmark, &object, &Namespaces::default())
    }
}
