//! Reads and rewrites protobuf messages field by field, keeping the fields it does not know.

use prost::encoding::{decode_varint, encode_varint, encoded_len_varint};

use super::{Malformed, text};

const MALFORMED: Malformed = Malformed("protobuf");
pub(super) const MAGIC: &[u8] = b"k8s\0";
/// The envelope's empty `contentEncoding` and `contentType`, which the apiserver always writes.
pub(super) const ENVELOPE_TAIL: &[u8] = b"\x1a\0\x22\0";

/// Field numbers of `ObjectMeta`.
#[expect(missing_docs, reason = "each is named for its field")]
pub mod meta {
    /// Where every object keeps its `ObjectMeta`, and every list its `ListMeta`.
    pub const FIELD: u32 = 1;
    pub const NAME: u32 = 1;
    pub const GENERATE_NAME: u32 = 2;
    pub const UID: u32 = 5;
    pub const RESOURCE_VERSION: u32 = 6;
    pub const DELETION_TIMESTAMP: u32 = 9;
    pub const LABELS: u32 = 11;
    pub const ANNOTATIONS: u32 = 12;
    pub(crate) const OWNER_REFERENCES: u32 = 13;
    pub(crate) const MANAGED_FIELDS: u32 = 17;
}

/// One occurrence of a field.
#[derive(Clone, Copy, Debug)]
pub struct Field<'a> {
    /// The field's number.
    pub number: u32,
    /// Its value if it is a varint, else 0.
    pub varint: u64,
    /// Its value if it is length-delimited, else empty.
    pub bytes: &'a [u8],
    /// The whole field, tag included.
    pub raw: &'a [u8],
}

/// The fields of `message`, in order. Ends after the first error.
pub fn fields(mut message: &[u8]) -> impl Iterator<Item = Result<Field<'_>, Malformed>> {
    std::iter::from_fn(move || {
        if message.is_empty() {
            return None;
        }
        let field = first_field(message);
        message = field.map_or(&[], |field| &message[field.raw.len()..]);
        Some(field.ok_or(MALFORMED))
    })
}

pub(super) fn first_field(message: &[u8]) -> Option<Field<'_>> {
    let mut rest = message;
    let tag = decode_varint(&mut rest).ok()?;
    let (mut varint, mut bytes) = (0, &[][..]);
    match tag & 7 {
        0 => varint = decode_varint(&mut rest).ok()?,
        1 => rest = rest.get(8..)?,
        2 => {
            let length = usize::try_from(decode_varint(&mut rest).ok()?).ok()?;
            (bytes, rest) = rest.split_at_checked(length)?;
        }
        5 => rest = rest.get(4..)?,
        _ => return None,
    }
    Some(Field {
        number: u32::try_from(tag >> 3).ok()?,
        varint,
        bytes,
        raw: &message[..message.len() - rest.len()],
    })
}

/// Every occurrence of one field.
pub fn repeated(message: &[u8], number: u32) -> impl Iterator<Item = Result<Field<'_>, Malformed>> {
    fields(message).filter(move |field| !matches!(field, Ok(field) if field.number != number))
}

/// The first occurrence of a field. The apiserver writes a singular field once.
pub(crate) fn field(message: &[u8], number: u32) -> Result<Option<Field<'_>>, Malformed> {
    repeated(message, number).next().transpose()
}

/// The length-delimited value that a chain of field numbers leads to; empty if it is absent.
pub fn descend<'a>(message: &'a [u8], numbers: &[u32]) -> Result<&'a [u8], Malformed> {
    numbers.iter().try_fold(message, |message, &number| {
        Ok(field(message, number)?.map_or(&[][..], |field| field.bytes))
    })
}

/// A string field; empty if it is absent.
pub fn string(message: &[u8], number: u32) -> Result<&str, Malformed> {
    text(descend(message, &[number])?)
}

/// The entries of a `map<string, string>` field.
pub fn map(message: &[u8], number: u32) -> impl Iterator<Item = Result<(&str, &str), Malformed>> {
    repeated(message, number).map(|entry| {
        let entry = entry?.bytes;
        Ok((string(entry, 1)?, string(entry, 2)?))
    })
}

/// The size of a length-delimited field that holds `length` bytes.
pub(super) fn field_size(number: u32, length: usize) -> usize {
    encoded_len_varint(u64::from(number) << 3) + encoded_len_varint(length as u64) + length
}

/// Writes the tag and length of a length-delimited field.
pub(super) fn put_header(out: &mut Vec<u8>, number: u32, length: usize) {
    encode_varint(u64::from(number) << 3 | 2, out);
    encode_varint(length as u64, out);
}

/// Writes a length-delimited field.
pub fn put_bytes(out: &mut Vec<u8>, number: u32, value: &[u8]) {
    put_header(out, number, value.len());
    out.extend_from_slice(value);
}

/// Writes a varint field.
pub(super) fn put_varint(out: &mut Vec<u8>, number: u32, value: u64) {
    encode_varint(u64::from(number) << 3, out);
    encode_varint(value, out);
}

/// Writes a `map<string, string>` field.
pub fn put_map<'a>(
    out: &mut Vec<u8>,
    number: u32,
    entries: impl IntoIterator<Item = (&'a str, &'a str)>,
) {
    for (key, value) in entries {
        let length = field_size(1, key.len()) + field_size(2, value.len());
        put_header(out, number, length);
        put_bytes(out, 1, key.as_bytes());
        put_bytes(out, 2, value.as_bytes());
    }
}

/// Copies `message` to `out`, with what `put` writes in place of every occurrence of `number`.
pub fn splice(
    out: &mut Vec<u8>,
    message: &[u8],
    number: u32,
    put: impl FnOnce(&mut Vec<u8>),
) -> Result<(), Malformed> {
    let mut put = Some(put);
    for field in fields(message) {
        let field = field?;
        if let Some(put) = put.take_if(|_| field.number >= number) {
            put(out);
        }
        if field.number != number {
            out.extend_from_slice(field.raw);
        }
    }
    if let Some(put) = put {
        put(out);
    }
    Ok(())
}

/// As [`splice`], inside the message that the field `parent` holds.
pub fn splice_within(
    out: &mut Vec<u8>,
    message: &[u8],
    parent: u32,
    number: u32,
    put: impl FnOnce(&mut Vec<u8>),
) -> Result<(), Malformed> {
    let old = descend(message, &[parent])?;
    let mut new = Vec::with_capacity(old.len() + 256);
    splice(&mut new, old, number, put)?;
    splice(out, message, parent, |out| put_bytes(out, parent, &new))
}

/// The `k8s\0` wrapper that names the type of a message.
#[derive(Clone, Copy, Debug)]
pub struct Envelope<'a> {
    /// Such as `apps/v1`.
    pub api_version: &'a str,
    /// Such as `Deployment`.
    pub kind: &'a str,
    /// The message inside.
    pub raw: &'a [u8],
}

impl<'a> Envelope<'a> {
    /// Opens an envelope.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let unknown = bytes.strip_prefix(MAGIC).ok_or(MALFORMED)?;
        let type_meta = descend(unknown, &[1])?;
        Ok(Self {
            api_version: string(type_meta, 1)?,
            kind: string(type_meta, 2)?,
            raw: descend(unknown, &[2])?,
        })
    }

    /// The envelope's bytes.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut out = envelope_head(self.api_version, self.kind);
        put_bytes(&mut out, 2, self.raw);
        out.extend_from_slice(ENVELOPE_TAIL);
        out
    }
}

/// An envelope up to the field that holds its message.
pub(super) fn envelope_head(api_version: &str, kind: &str) -> Vec<u8> {
    let mut out = MAGIC.to_vec();
    // TypeMeta has the layout of a map entry: two strings, numbered 1 and 2.
    put_map(&mut out, 1, [(api_version, kind)]);
    out
}
