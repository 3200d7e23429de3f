//! The frames of a watch stream.

use bytes::{Buf, Bytes, BytesMut};

use super::{Encoding, Malformed, json, proto};

/// Far above the largest object that etcd stores, however it is encoded.
const MAX_FRAME: usize = 64 << 20;

/// The type of a watch event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventType {
    /// The object now matches the watch.
    Added,
    /// The object changed, and still matches.
    Modified,
    /// The object is gone, or no longer matches.
    Deleted,
    /// Every event up to the object's resourceVersion has been sent.
    Bookmark,
    /// The object is a Status, and the watch is over.
    Error,
}

impl EventType {
    fn name(self) -> &'static str {
        match self {
            Self::Added => "ADDED",
            Self::Modified => "MODIFIED",
            Self::Deleted => "DELETED",
            Self::Bookmark => "BOOKMARK",
            Self::Error => "ERROR",
        }
    }

    fn parse(name: &str) -> Result<Self, Malformed> {
        use EventType::{Added, Bookmark, Deleted, Error, Modified};
        let mut types = [Modified, Added, Deleted, Bookmark, Error].into_iter();
        let found = types.find(|kind| kind.name() == name);
        found.ok_or(Malformed("watch event type"))
    }

    /// What a watcher is told, given whether the object matched before and after a change.
    pub fn of_transition(before: bool, after: bool) -> Option<Self> {
        match (before, after) {
            (false, true) => Some(Self::Added),
            (true, true) => Some(Self::Modified),
            (true, false) => Some(Self::Deleted),
            (false, false) => None,
        }
    }
}

/// One watch event.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    /// Its type.
    pub kind: EventType,
    /// Its object, as if sent alone.
    pub object: Bytes,
}

impl Frame {
    /// Writes the event.
    pub fn write(&self, out: &mut Vec<u8>, encoding: Encoding) {
        write(out, encoding, self.kind, self.object.len(), |out| {
            out.extend_from_slice(&self.object);
        });
    }
}

pub(super) fn write(
    out: &mut Vec<u8>,
    encoding: Encoding,
    kind: EventType,
    size: usize,
    write_object: impl FnOnce(&mut Vec<u8>),
) {
    let name = kind.name().as_bytes();
    out.reserve(size + 48);
    if encoding == Encoding::Json {
        out.extend_from_slice(br#"{"type":""#);
        out.extend_from_slice(name);
        out.extend_from_slice(br#"","object":"#);
        write_object(out);
        out.extend_from_slice(b"}\n");
        return;
    }
    let extension = proto::field_size(1, size);
    let length = proto::field_size(1, name.len()) + proto::field_size(2, extension);
    out.extend_from_slice(&u32::try_from(length).unwrap_or(u32::MAX).to_be_bytes());
    proto::put_bytes(out, 1, name);
    proto::put_header(out, 2, extension);
    proto::put_header(out, 1, size);
    write_object(out);
}

/// Cuts a watch stream into events, however its chunks fall.
#[derive(Debug)]
pub struct Frames {
    encoding: Encoding,
    buffer: BytesMut,
    /// How much of `buffer` is known to hold no line end.
    searched: usize,
}

impl Frames {
    /// Starts at the beginning of a stream.
    pub fn new(encoding: Encoding) -> Self {
        Self {
            encoding,
            buffer: BytesMut::new(),
            searched: 0,
        }
    }

    /// Adds bytes from the stream.
    pub fn push(&mut self, chunk: &[u8]) {
        self.buffer.extend_from_slice(chunk);
    }

    /// Whether no part of an event is waiting for its rest.
    pub fn is_empty(&self) -> bool {
        self.buffer.is_empty()
    }

    /// The next event, if all of it has arrived.
    pub fn pop(&mut self) -> Result<Option<Frame>, Malformed> {
        let frame = match self.encoding {
            Encoding::Json => self.pop_json()?,
            Encoding::Protobuf => self.pop_protobuf()?,
        };
        if frame.is_none() && self.buffer.len() > MAX_FRAME {
            return Err(Malformed("watch event of more than 64 MiB"));
        }
        Ok(frame)
    }

    fn pop_json(&mut self) -> Result<Option<Frame>, Malformed> {
        let Some(end) = memchr::memchr(b'\n', &self.buffer[self.searched..]) else {
            self.searched = self.buffer.len();
            return Ok(None);
        };
        let length = std::mem::take(&mut self.searched) + end + 1;
        let line = self.buffer.split_to(length).freeze();
        let kind = EventType::parse(&json::string_member(&line, "type")?)?;
        let start = json::find(&line, 0, "object")?.ok_or(Malformed("watch event"))?;
        // An event has two members. With the type first, the object's end needs no search.
        let end = match line.starts_with(br#"{"type":"#) && line.ends_with(b"}}\n") {
            true => (line.len() - 2).max(start),
            false => json::value_end(&line, start)?,
        };
        let object = line.slice(start..end);
        Ok(Some(Frame { kind, object }))
    }

    fn pop_protobuf(&mut self) -> Result<Option<Frame>, Malformed> {
        let Some((length, rest)) = self.buffer.split_first_chunk() else {
            return Ok(None);
        };
        let length = u32::from_be_bytes(*length) as usize;
        if rest.len() < length {
            return Ok(None);
        }
        self.buffer.advance(4);
        let event = self.buffer.split_to(length).freeze();
        Ok(Some(Frame {
            kind: EventType::parse(proto::string(&event, 1)?)?,
            object: event.slice_ref(proto::descend(&event, &[2, 1])?),
        }))
    }
}
