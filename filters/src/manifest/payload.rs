//! The kinds of body that a write can have, by media type.

use serde_json::Value;

use super::{BadManifest, DuplicateKeys, Manifest, json, syntax, yaml};

/// What a create, an update or a patch carries.
#[derive(Clone, Debug, PartialEq)]
pub enum Payload {
    /// The whole object of a POST or a PUT.
    Object(Manifest),
    /// A server-side apply. Always JSON.
    Apply(Manifest),
    /// A JSON merge patch. Always JSON.
    Merge(Manifest),
    /// A strategic merge patch. Always JSON.
    Strategic(Manifest),
    /// A JSON patch.
    Operations(json_patch::Patch),
}

impl Payload {
    /// Reads a body by its `Content-Type`. YAML becomes JSON.
    pub fn parse(content_type: &str, body: &[u8]) -> Result<Self, BadManifest> {
        Ok(Self::read(content_type, body, DuplicateKeys::LastWins)?.0)
    }

    /// As [`parse`](Self::parse), with `duplicates` for a whole object in JSON. Also returns whether
    /// the apiserver might read it otherwise, as when a key occurs twice.
    pub fn read(
        content_type: &str,
        body: &[u8],
        duplicates: DuplicateKeys,
    ) -> Result<(Self, bool), BadManifest> {
        let as_map = || json::parse(body, DuplicateKeys::LastWins);
        // Most clients send an apply as JSON, which is far quicker to read as such.
        let as_yaml = || as_map().or_else(|_| yaml::parse(body));
        let media_type = content_type.split(';').next().unwrap_or("").trim();
        let (kind, read): (fn(Manifest) -> Self, _) = match media_type.to_ascii_lowercase().as_str()
        {
            "" | "application/json" => (Self::Object, json::parse(body, duplicates)),
            "application/yaml" => (Self::Object, as_yaml()),
            "application/apply-patch+yaml" => (Self::Apply, as_yaml()),
            "application/merge-patch+json" => (Self::Merge, as_map()),
            "application/strategic-merge-patch+json" => (Self::Strategic, as_map()),
            "application/vnd.kubernetes.protobuf" => {
                return Ok((Self::Object(Manifest::from_protobuf(body)?), false));
            }
            "application/json-patch+json" => {
                let (patch, is_ambiguous) = as_map()?;
                let patch = serde_json::from_value(patch).map_err(syntax)?;
                return Ok((Self::Operations(patch), is_ambiguous));
            }
            _ => return Err(BadManifest::MediaType(media_type.to_owned())),
        };
        match read? {
            (object @ Value::Object(_), is_ambiguous) => {
                Ok((kind(Manifest::Json(object)), is_ambiguous))
            }
            _ => Err(syntax("it is not an object")),
        }
    }

    /// The `Content-Type` and the body to send.
    pub fn encode(&self) -> (&'static str, Vec<u8>) {
        match self {
            Self::Object(manifest) => (manifest.encoding().media_type(), manifest.encode()),
            Self::Apply(manifest) => ("application/apply-patch+yaml", yaml_safe(manifest.encode())),
            Self::Merge(patch) => ("application/merge-patch+json", patch.encode()),
            Self::Strategic(patch) => ("application/strategic-merge-patch+json", patch.encode()),
            Self::Operations(patch) => ("application/json-patch+json", patch.to_string().into()),
        }
    }

    /// The object or the part of one that it holds; a JSON patch has none.
    pub fn manifest(&self) -> Option<&Manifest> {
        match self {
            Self::Object(it) | Self::Apply(it) | Self::Merge(it) | Self::Strategic(it) => Some(it),
            Self::Operations(_) => None,
        }
    }

    /// As [`manifest`](Self::manifest), to edit.
    pub fn manifest_mut(&mut self) -> Option<&mut Manifest> {
        match self {
            Self::Object(it) | Self::Apply(it) | Self::Merge(it) | Self::Strategic(it) => Some(it),
            Self::Operations(_) => None,
        }
    }
}

/// Escapes the characters that JSON allows raw but that a YAML reader refuses or takes for a line
/// break. They can only stand inside strings.
fn yaml_safe(json: Vec<u8>) -> Vec<u8> {
    let mut safe = String::with_capacity(json.len());
    for c in String::from_utf8_lossy(&json).chars() {
        match c {
            '\u{7f}'..='\u{9f}'
            | '\u{2028}'
            | '\u{2029}'
            | '\u{feff}'
            | '\u{fffe}'
            | '\u{ffff}' => {
                safe.push_str(&format!("\\u{:04x}", u32::from(c)));
            }
            _ => safe.push(c),
        }
    }
    safe.into_bytes()
}
