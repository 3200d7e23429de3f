//! Reading and splicing the apiserver's encodings, without schemas.

mod document;
mod field_numbers;
mod field_path;
mod frames;
pub mod json;
mod json_skip;
mod list;
mod list_reader;
pub mod proto;
mod shape;

pub use document::{Document, Found, Owner};
pub use field_path::{BadFieldPath, FieldPath};
pub use frames::{EventType, Frame, Frames};
pub use list::{List, ListMeta};
pub use list_reader::ListReader;
pub use shape::Shape;

/// How an object is encoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Encoding {
    /// `application/json`.
    Json,
    /// `application/vnd.kubernetes.protobuf`.
    Protobuf,
}

impl Encoding {
    /// The media type of an object or a list.
    pub fn media_type(self) -> &'static str {
        match self {
            Self::Json => "application/json",
            Self::Protobuf => "application/vnd.kubernetes.protobuf",
        }
    }

    /// The media type of a watch stream.
    pub fn stream_media_type(self) -> &'static str {
        match self {
            Self::Json => "application/json",
            Self::Protobuf => "application/vnd.kubernetes.protobuf;stream=watch",
        }
    }
}

/// Bytes that are not what their encoding requires. It never quotes them: they may be a Secret's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("malformed {0}")]
pub struct Malformed(pub &'static str);

pub(crate) fn text(bytes: &[u8]) -> Result<&str, Malformed> {
    std::str::from_utf8(bytes).map_err(|_| Malformed("UTF-8"))
}
