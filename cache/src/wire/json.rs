//! Finds values in JSON text by position, so that they can be spliced.
//!
//! It checks only as much syntax as it needs to find its way. That suits what the apiserver
//! sends; a client's body goes through `serde_json` instead.

use std::borrow::Cow;
use std::ops::Range;

use super::field_path::Segment;
use super::json_skip::composite_length;
use super::{FieldPath, Found, Malformed, text};

const MALFORMED: Malformed = Malformed("JSON");

fn skip_space(bytes: &[u8], mut at: usize) -> usize {
    while matches!(bytes.get(at), Some(b' ' | b'\n' | b'\r' | b'\t')) {
        at += 1;
    }
    at
}

/// The position after the string whose opening quote is at `start`.
#[inline]
fn string_end(bytes: &[u8], start: usize) -> Result<usize, Malformed> {
    const ONES: u64 = u64::MAX / 255;
    let marks = |word: u64, byte: u8| {
        let zero_where_equal = word ^ (ONES * u64::from(byte));
        zero_where_equal.wrapping_sub(ONES) & !zero_where_equal & (ONES << 7)
    };
    let mut at = start + 1;
    loop {
        // Eight bytes a step: most strings here are too short to repay a call to memchr.
        while let Some(word) = bytes.get(at..).and_then(<[u8]>::first_chunk) {
            let word = u64::from_le_bytes(*word);
            let found = marks(word, b'"') | marks(word, b'\\');
            if found != 0 {
                at += found.trailing_zeros() as usize / 8;
                break;
            }
            at += 8;
        }
        match bytes.get(at).ok_or(MALFORMED)? {
            b'"' => return Ok(at + 1),
            b'\\' => at += 2,
            _ => at += 1,
        }
    }
}

/// The position after the value that starts at `start`.
pub(super) fn value_end(bytes: &[u8], start: usize) -> Result<usize, Malformed> {
    match bytes.get(start).ok_or(MALFORMED)? {
        b'"' => string_end(bytes, start),
        b'{' | b'[' => Ok(start + composite_length(&bytes[start..]).ok_or(MALFORMED)?),
        _ => {
            let in_literal = |byte: &&u8| byte.is_ascii_alphanumeric() || b"+-.".contains(byte);
            match bytes[start..].iter().take_while(in_literal).count() {
                0 => Err(MALFORMED),
                length => Ok(start + length),
            }
        }
    }
}

/// Walks the members of an object or the elements of an array.
pub(super) struct Cursor<'a> {
    bytes: &'a [u8],
    at: usize,
    close: u8,
}

/// One member or element. Where its value ends is not known until someone reads or skips it.
pub(super) struct Entry<'a> {
    pub start: usize,
    /// With its quotes; empty for an element.
    pub key: &'a [u8],
    pub value: usize,
}

impl Entry<'_> {
    pub fn is(&self, key: &str) -> bool {
        let raw = self.key.get(1..self.key.len().saturating_sub(1));
        raw == Some(key.as_bytes())
            || (self.key.len() > key.len() + 2
                && self.key.contains(&b'\\')
                && string(self.key).is_ok_and(|decoded| decoded == key))
    }
}

impl<'a> Cursor<'a> {
    /// `None` if the value at `at` is neither an object nor an array.
    pub fn open(bytes: &'a [u8], at: usize) -> Option<Self> {
        let at = skip_space(bytes, at);
        let close = match bytes.get(at)? {
            b'{' => b'}',
            b'[' => b']',
            _ => return None,
        };
        let at = at + 1;
        Some(Self { bytes, at, close })
    }

    fn object(bytes: &'a [u8], at: usize) -> Result<Self, Malformed> {
        Self::open(bytes, at)
            .filter(|cursor| cursor.close == b'}')
            .ok_or(MALFORMED)
    }

    /// After `Some`, the caller must [`skip`](Self::skip) the value or set `at` past it.
    pub fn next(&mut self) -> Result<Option<Entry<'a>>, Malformed> {
        let mut start = skip_space(self.bytes, self.at);
        match *self.bytes.get(start).ok_or(MALFORMED)? {
            b',' => start = skip_space(self.bytes, start + 1),
            byte if byte == self.close => {
                self.at = start + 1;
                return Ok(None);
            }
            _ => {}
        }
        if self.close == b']' {
            let (key, value) = (&[][..], start);
            return Ok(Some(Entry { start, key, value }));
        }
        if self.bytes.get(start) != Some(&b'"') {
            return Err(MALFORMED);
        }
        let key_end = string_end(self.bytes, start)?;
        let colon = skip_space(self.bytes, key_end);
        if self.bytes.get(colon) != Some(&b':') {
            return Err(MALFORMED);
        }
        let key = &self.bytes[start..key_end];
        let value = skip_space(self.bytes, colon + 1);
        Ok(Some(Entry { start, key, value }))
    }

    pub fn skip(&mut self, entry: &Entry<'_>) -> Result<Range<usize>, Malformed> {
        self.at = value_end(self.bytes, entry.value)?;
        Ok(entry.value..self.at)
    }

    fn seek(&mut self, key: &str) -> Result<Option<Entry<'a>>, Malformed> {
        while let Some(entry) = self.next()? {
            if entry.is(key) {
                return Ok(Some(entry));
            }
            self.skip(&entry)?;
        }
        Ok(None)
    }
}

/// Where the value of `key` starts, in the object at `at`.
pub(super) fn find(bytes: &[u8], at: usize, key: &str) -> Result<Option<usize>, Malformed> {
    let entry = Cursor::object(bytes, at)?.seek(key)?;
    Ok(entry.map(|entry| entry.value))
}

/// The text of the member `key` of `object`.
pub fn member<'a>(object: &'a [u8], key: &str) -> Result<Option<&'a [u8]>, Malformed> {
    find(object, 0, key)?
        .map(|start| Ok(&object[start..value_end(object, start)?]))
        .transpose()
}

/// The string member `key` of `object`; empty if there is none.
pub fn string_member<'a>(object: &'a [u8], key: &str) -> Result<Cow<'a, str>, Malformed> {
    match member(object, key)? {
        Some(value @ [b'"', ..]) => string(value),
        _ => Ok(Cow::Borrowed("")),
    }
}

/// The texts of the elements of `array`; none for `null`.
pub fn elements(array: &[u8]) -> Result<Vec<&[u8]>, Malformed> {
    let mut elements = Vec::new();
    if let Some(mut cursor) = Cursor::open(array, 0) {
        while let Some(entry) = cursor.next()? {
            elements.push(&array[cursor.skip(&entry)?]);
        }
    }
    Ok(elements)
}

pub(super) fn string(quoted: &[u8]) -> Result<Cow<'_, str>, Malformed> {
    match quoted {
        [b'"', plain @ .., b'"'] if !plain.contains(&b'\\') => text(plain).map(Cow::Borrowed),
        _ => serde_json::from_slice(quoted).map_err(|_| MALFORMED),
    }
}

pub(super) fn put_string(out: &mut Vec<u8>, value: &str) {
    // Writing a string to a Vec cannot fail.
    let _ = serde_json::to_writer(out, value);
}

/// Copies `bytes` to `out` with the member `key` of the object at `at` set, or removed.
pub(super) fn splice_member(
    out: &mut Vec<u8>,
    bytes: &[u8],
    at: usize,
    key: &str,
    value: Option<&[u8]>,
) -> Result<(), Malformed> {
    let mut cursor = Cursor::object(bytes, at)?;
    let inside = cursor.at;
    let rest = match (cursor.seek(key)?, value) {
        (Some(entry), Some(value)) => {
            out.extend_from_slice(&bytes[..entry.value]);
            out.extend_from_slice(value);
            cursor.skip(&entry)?.end
        }
        (Some(entry), None) => {
            let before = bytes[..entry.start].trim_ascii_end();
            let after = skip_space(bytes, cursor.skip(&entry)?.end);
            let not_first = before.strip_suffix(b",");
            out.extend_from_slice(not_first.unwrap_or(before));
            after + usize::from(not_first.is_none() && bytes.get(after) == Some(&b','))
        }
        (None, Some(value)) => {
            out.extend_from_slice(&bytes[..inside]);
            put_string(out, key);
            out.push(b':');
            out.extend_from_slice(value);
            if bytes.get(skip_space(bytes, inside)) != Some(&b'}') {
                out.push(b',');
            }
            inside
        }
        (None, None) => 0,
    };
    out.extend_from_slice(&bytes[rest..]);
    Ok(())
}

/// `object` with its member `key` set to the JSON text `value`, or removed.
pub fn with_member(object: &[u8], key: &str, value: Option<&[u8]>) -> Result<Vec<u8>, Malformed> {
    let mut out = Vec::with_capacity(object.len());
    splice_member(&mut out, object, 0, key, value)?;
    Ok(out)
}

/// Reads every path in one pass, and stops as soon as the last is settled.
pub(super) fn read_paths<'a>(
    bytes: &'a [u8],
    paths: &[&FieldPath],
) -> Result<Vec<Found<'a>>, Malformed> {
    let mut found = vec![Found::Absent; paths.len()];
    for (paths, found) in paths.chunks(64).zip(found.chunks_mut(64)) {
        let unsettled = u64::MAX >> (64 - paths.len());
        let mut walk = Walk {
            bytes,
            paths,
            found,
            unsettled,
        };
        walk.value(skip_space(bytes, 0), 0, unsettled)?;
    }
    Ok(found)
}

/// Sets of paths are bit masks. Recursion goes no deeper than the longest path.
struct Walk<'a, 'w> {
    bytes: &'a [u8],
    paths: &'w [&'w FieldPath],
    found: &'w mut [Found<'a>],
    unsettled: u64,
}

fn bits(mut mask: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let bit = (mask != 0).then(|| mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        bit
    })
}

impl Walk<'_, '_> {
    /// Visits the value that the first `depth` segments of the `active` paths lead to.
    /// Returns its end, which means nothing once all paths are settled.
    fn value(&mut self, start: usize, depth: usize, active: u64) -> Result<usize, Malformed> {
        let Some(mut cursor) = Cursor::open(self.bytes, start) else {
            let end = value_end(self.bytes, start)?;
            for path in bits(active).filter(|&path| self.paths[path].segments().len() == depth) {
                self.found[path] = match &self.bytes[start..end] {
                    b"null" => Found::Absent,
                    quoted @ [b'"', ..] => Found::Scalar(string(quoted)?),
                    literal => Found::Scalar(Cow::Borrowed(text(literal)?)),
                };
            }
            self.unsettled &= !active;
            return Ok(end);
        };
        let is_array = cursor.close == b']';
        for path in bits(active) {
            let next = self.paths[path].segments().get(depth);
            if next.is_none_or(|next| is_array && matches!(next, Segment::Key(_))) {
                self.found[path] = Found::Composite;
                self.unsettled &= !(1 << path);
            }
        }
        let mut index = 0;
        while self.unsettled != 0
            && let Some(entry) = cursor.next()?
        {
            let entering = bits(active & self.unsettled)
                .filter(|&path| match self.paths[path].segments().get(depth) {
                    Some(Segment::Key(key)) => entry.is(key),
                    Some(Segment::Index(wanted)) => is_array && *wanted == index,
                    None => false,
                })
                .fold(0, |mask, path| mask | 1 << path);
            cursor.at = match entering {
                0 => value_end(self.bytes, entry.value)?,
                _ => self.value(entry.value, depth + 1, entering)?,
            };
            index += 1;
        }
        self.unsettled &= !active;
        Ok(cursor.at)
    }
}
