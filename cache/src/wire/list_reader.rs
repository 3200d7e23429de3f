//! Taking the items out of a list as it arrives, so that no more than one is held.

use bytes::{Buf, Bytes, BytesMut};
use prost::encoding::decode_varint;

use super::list::ITEMS;
use super::{Encoding, Malformed, json, json_skip, proto};

/// Far above the largest object that etcd stores, however it is encoded.
const MAX_ITEM: usize = 64 << 20;
const MALFORMED: Malformed = Malformed("list");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Part {
    Head,
    Items,
    Tail,
}

/// Cuts a list or a Table into its items, however its chunks fall.
#[derive(Debug)]
pub struct ListReader {
    encoding: Encoding,
    buffer: BytesMut,
    part: Part,
    has_ended: bool,
    /// What was incomplete is read again only at this size, so that no item is read many times.
    retry_at: usize,
    /// What came before the items.
    head: Vec<u8>,
    has_rows: bool,
    /// In protobuf: the list's other fields, and how much of its message is still to come.
    fields: Vec<u8>,
    unread: usize,
}

impl ListReader {
    /// Starts at the beginning of a body.
    pub fn new(encoding: Encoding) -> Self {
        Self {
            encoding,
            buffer: BytesMut::new(),
            part: Part::Head,
            has_ended: false,
            retry_at: 0,
            head: Vec::new(),
            has_rows: false,
            fields: Vec::new(),
            unread: 0,
        }
    }

    /// Adds the next chunk, or with `None` says that there is no more.
    pub fn push(&mut self, chunk: Option<&[u8]>) {
        self.buffer.extend_from_slice(chunk.unwrap_or_default());
        self.has_ended = chunk.is_none();
    }

    /// The next item, if all of it has arrived.
    pub fn pop(&mut self) -> Result<Option<Bytes>, Malformed> {
        if self.buffer.len() < self.retry_at && !self.has_ended {
            return Ok(None);
        }
        let item = match self.encoding {
            Encoding::Json => self.pop_json(),
            Encoding::Protobuf => self.pop_protobuf(),
        };
        self.retry_at = if item.is_some() {
            0
        } else {
            2 * self.buffer.len()
        };
        let is_cut = self.has_ended && self.part != Part::Tail;
        match item.is_none() && (is_cut || self.buffer.len() > MAX_ITEM) {
            true => Err(MALFORMED),
            false => Ok(item),
        }
    }

    fn pop_json(&mut self) -> Option<Bytes> {
        if self.part == Part::Head {
            let find = |key| json::find(&self.buffer, 0, key).ok().flatten();
            let (items, rows) = (find("items"), find("rows"));
            let start = items.or(rows)?;
            self.part = match self.buffer.get(start)? {
                b'[' => Part::Items,
                _ => Part::Tail,
            };
            (self.head, self.has_rows) =
                (self.buffer.split_to(start + 1).to_vec(), items.is_none());
        }
        if self.part == Part::Tail {
            return None;
        }
        let is_between = |byte: &u8| *byte == b',' || byte.is_ascii_whitespace();
        (self.buffer).advance(self.buffer.iter().position(|it| !is_between(it))?);
        if self.buffer.starts_with(b"]") {
            self.part = Part::Tail;
            return None;
        }
        let length =
            json_skip::composite_length(&self.buffer).filter(|_| self.buffer.starts_with(b"{"))?;
        Some(self.buffer.split_to(length).freeze())
    }

    fn pop_protobuf(&mut self) -> Option<Bytes> {
        if self.part == Part::Head {
            let type_meta = proto::first_field(self.buffer.strip_prefix(proto::MAGIC)?)?;
            let head = proto::MAGIC.len() + type_meta.raw.len();
            let mut rest = self.buffer[head..].strip_prefix(b"\x12")?;
            self.unread = usize::try_from(decode_varint(&mut rest).ok()?).ok()?;
            self.head = self.buffer[..head].to_vec();
            self.buffer.advance(self.buffer.len() - rest.len());
            self.part = Part::Items;
        }
        while self.unread > 0 {
            let field = proto::first_field(&self.buffer[..self.unread.min(self.buffer.len())])?;
            let (number, whole, value) = (field.number, field.raw.len(), field.bytes.len());
            let mut bytes = self.buffer.split_to(whole).freeze();
            self.unread -= whole;
            if number == ITEMS {
                return Some(bytes.split_off(whole - value));
            }
            self.fields.extend_from_slice(&bytes);
        }
        self.part = Part::Tail;
        None
    }

    /// Whether the items are the rows of a Table. It is known from the first item on.
    pub fn has_rows(&self) -> bool {
        self.has_rows
    }

    /// What a JSON list begins with, if [`List::ends`](super::List::ends) closes it.
    pub fn opening(&self) -> &'static [u8] {
        match self.has_rows {
            true => br#"{"rows":["#,
            false => br#"{"items":["#,
        }
    }

    /// Once the last item has been taken: the list without its items.
    pub fn rest(&self) -> Vec<u8> {
        let mut list = self.head.clone();
        if self.encoding == Encoding::Protobuf {
            proto::put_bytes(&mut list, 2, &self.fields);
        }
        list.extend_from_slice(&self.buffer);
        list
    }
}

#[cfg(test)]
mod tests {
    use super::super::{List, ListMeta, Shape};
    use super::*;

    fn read(
        encoding: Encoding,
        body: &[u8],
        chunk: usize,
    ) -> Result<(Vec<Bytes>, ListReader), Malformed> {
        let (mut reader, mut items) = (ListReader::new(encoding), Vec::new());
        for chunk in body.chunks(chunk).map(Some).chain([None]) {
            reader.push(chunk);
            while let Some(item) = reader.pop()? {
                items.push(item);
            }
        }
        Ok((items, reader))
    }

    #[test]
    fn any_chunks_give_the_items_and_the_rest_of_a_whole_list_and_a_cut_one_fails() {
        let meta = ListMeta {
            version: 7,
            next: "more".into(),
            remaining: Some(3),
        };
        let protobuf =
            Shape::metadata_only(Encoding::Protobuf).list(&meta, &[vec![10, 0], vec![b'x'; 300]]);
        let json: [&[u8]; 4] = [
            br#"{"kind":"PodList","apiVersion":"v1","metadata":{"resourceVersion":"7"},"items":[{"a":"]}"},{"b":[{}]}]}"#,
            br#"{"apiVersion":"a/v1","items":[ {"items":[1]} , {} ],"kind":"WidgetList","metadata":{"continue":"x"}}"#,
            br#"{"kind":"Table","apiVersion":"meta.k8s.io/v1","columnDefinitions":[{"name":"items"}],"rows":[{"cells":[]}]}"#,
            br#"{"kind":"PodList","metadata":{},"items":null}"#,
        ];
        let bodies = json.map(|it| (Encoding::Json, it));
        for (encoding, body) in bodies
            .into_iter()
            .chain([(Encoding::Protobuf, &protobuf[..])])
        {
            let whole = List::parse(encoding, body).unwrap();
            for chunk in 1..=body.len() {
                let (items, reader) = read(encoding, body, chunk).unwrap();
                assert_eq!(items, whole.items);
                let rest = reader.rest();
                let rest = List::parse(encoding, &rest).unwrap();
                assert_eq!(
                    (&rest.kind, &rest.meta, rest.items.len()),
                    (&whole.kind, &whole.meta, 0)
                );

                let mut middle = Vec::new();
                match encoding {
                    Encoding::Json => middle = [reader.opening(), &items.join(&b","[..])].concat(),
                    Encoding::Protobuf => items
                        .iter()
                        .for_each(|it| proto::put_bytes(&mut middle, ITEMS, it)),
                }
                let (head, tail) = rest.ends(middle.len()).unwrap();
                let again = [head, middle, tail].concat();
                let again = List::parse(encoding, &again).unwrap();
                assert_eq!(
                    (&again.kind, &again.meta, &again.items),
                    (&whole.kind, &whole.meta, &whole.items)
                );
            }
            for length in 0..body.len() - proto::ENVELOPE_TAIL.len() {
                let rest = read(encoding, &body[..length], 5).map(|it| it.1.rest());
                assert!(
                    rest.is_err() || List::parse(encoding, &rest.unwrap()).is_err(),
                    "{length}"
                );
            }
        }
    }
}
