//! Paths to values inside an object.

use std::fmt;

use super::field_numbers::{self, Route};

const MAX_SEGMENTS: usize = 32;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Segment {
    Key(String),
    Index(usize),
}

/// A path such as `spec.containers[0].image` or `spec.nodeSelector["example.com/disk"]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FieldPath {
    segments: Vec<Segment>,
    route: Option<Route>,
}

/// Why a path could not be read.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("invalid field path {path:?}: {cause}")]
pub struct BadFieldPath {
    path: String,
    cause: &'static str,
}

impl FieldPath {
    /// Reads a path: keys joined by dots, `[N]` for an element, `["KEY"]` for a key with dots.
    pub fn parse(path: &str) -> Result<Self, BadFieldPath> {
        let bad = |cause| BadFieldPath {
            path: path.to_owned(),
            cause,
        };
        let mut segments = Vec::new();
        let mut rest = path.strip_prefix('.').unwrap_or(path);
        while segments.is_empty() || !rest.is_empty() {
            if let Some(inside) = rest.strip_prefix('[') {
                let (inside, after) = inside.split_once(']').ok_or_else(|| bad("unclosed ["))?;
                let quoted = ['"', '\'']
                    .iter()
                    .find_map(|&quote| inside.strip_prefix(quote)?.strip_suffix(quote));
                segments.push(match (quoted, inside.parse()) {
                    (Some(key), _) => Segment::Key(key.to_owned()),
                    (None, Ok(index)) => Segment::Index(index),
                    _ => return Err(bad("brackets hold a list index or a quoted key")),
                });
                rest = after;
                continue;
            }
            if !segments.is_empty() {
                rest = rest.strip_prefix('.').ok_or_else(|| bad("missing dot"))?;
            }
            let (key, after) = rest.split_at(rest.find(['.', '[']).unwrap_or(rest.len()));
            if key.is_empty() {
                return Err(bad("empty key"));
            }
            // Typographic quotes and dashes come with text that is pasted from a document.
            let is_special = |c: char| match c.is_ascii() {
                true => c.is_whitespace() || "]{}\\\"'`*$".contains(c),
                false => !c.is_alphanumeric(),
            };
            if key.contains(is_special) {
                return Err(bad(
                    "a key has quotes or other special characters; write such a key as [\"KEY\"]",
                ));
            }
            segments.push(Segment::Key(key.to_owned()));
            rest = after;
        }
        if segments.len() > MAX_SEGMENTS {
            return Err(bad("more than 32 segments"));
        }
        Ok(Self::new(segments))
    }

    /// The path through these keys, taken as they are.
    pub fn of<'a>(keys: impl IntoIterator<Item = &'a str>) -> Self {
        let keys = keys.into_iter().take(MAX_SEGMENTS);
        Self::new(keys.map(|key| Segment::Key(key.to_owned())).collect())
    }

    /// The path to an annotation.
    pub fn annotation(key: &str) -> Self {
        Self::of(["metadata", "annotations", key])
    }

    fn new(segments: Vec<Segment>) -> Self {
        let route = field_numbers::route("", &segments);
        Self { segments, route }
    }

    /// The same path, with the field numbers that it has in `resource` (`plural[.group]`).
    #[must_use]
    pub fn in_resource(mut self, resource: &str) -> Self {
        self.route = field_numbers::route(resource, &self.segments);
        self
    }

    /// Whether the value can be read from protobuf.
    pub fn has_field_numbers(&self) -> bool {
        self.route.is_some()
    }

    /// Whether a metadata-only object holds the value.
    pub fn is_in_metadata(&self) -> bool {
        matches!(self.segments.first(), Some(Segment::Key(key)) if key == "metadata")
    }

    pub(super) fn segments(&self) -> &[Segment] {
        &self.segments
    }

    pub(super) fn route(&self) -> Option<&Route> {
        self.route.as_ref()
    }
}

impl fmt::Display for FieldPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, segment) in self.segments.iter().enumerate() {
            match segment {
                Segment::Index(index) => write!(f, "[{index}]")?,
                Segment::Key(key) if key.contains('.') => write!(f, "[\"{key}\"]")?,
                Segment::Key(key) if position == 0 => f.write_str(key)?,
                Segment::Key(key) => write!(f, ".{key}")?,
            }
        }
        Ok(())
    }
}
