//! The Kubernetes `Status` of a failure.

use kubeveil_cache::wire::Encoding;
use kubeveil_cache::wire::proto::Envelope;
use prost::Message;
use serde::{Deserialize, Serialize};

/// A refusal, in the apiserver's form. Field tags are those of its protobuf message, and
/// `required` writes empty fields too, as the apiserver does.
#[derive(Clone, PartialEq, Eq, Message, Serialize, Deserialize, thiserror::Error)]
#[serde(default)]
#[error("{message}")]
pub struct Status {
    /// For people.
    #[prost(string, required, tag = "3")]
    pub message: String,
    /// For programs, such as `NotFound`.
    #[prost(string, required, tag = "4")]
    #[serde(skip_serializing_if = "String::is_empty")]
    pub reason: String,
    /// What it is about.
    #[prost(message, optional, boxed, tag = "5")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub details: Option<Box<Details>>,
    /// The HTTP status.
    #[prost(int32, tag = "6")]
    pub code: i32,
}

/// The object that a [`Status`] is about.
#[derive(Clone, PartialEq, Eq, Message, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Details {
    /// Its name.
    #[prost(string, required, tag = "1")]
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) name: String,
    /// Its API group.
    #[prost(string, required, tag = "2")]
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) group: String,
    /// Its resource or, for `Invalid`, its kind.
    #[prost(string, required, tag = "3")]
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) kind: String,
    /// What is wrong with it.
    #[prost(message, repeated, tag = "4")]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) causes: Vec<Cause>,
    /// When to try again.
    #[prost(int32, optional, tag = "5")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry_after_seconds: Option<i32>,
    /// Its UID.
    #[prost(string, required, tag = "6")]
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) uid: String,
}

/// One cause of a failure.
#[derive(Clone, PartialEq, Eq, Message, Serialize, Deserialize)]
#[serde(default)]
pub struct Cause {
    /// For programs, such as `FieldValueInvalid`.
    #[prost(string, required, tag = "1")]
    pub(crate) reason: String,
    /// For people.
    #[prost(string, required, tag = "2")]
    pub(crate) message: String,
    /// The path of the field at fault.
    #[prost(string, required, tag = "3")]
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) field: String,
}

impl Cause {
    /// `value` is not allowed in `field`, because of `why`.
    pub fn invalid_value(field: impl Into<String>, value: &str, why: &str) -> Self {
        Self {
            reason: "FieldValueInvalid".to_owned(),
            message: format!("Invalid value: {value:?}: {why}"),
            field: field.into(),
        }
    }
}

impl Status {
    /// A failure without details.
    pub fn new(code: i32, reason: &str, message: impl Into<String>) -> Self {
        Self {
            message: message.into(),
            reason: reason.to_owned(),
            details: None,
            code,
        }
    }

    /// 400.
    pub fn bad_request(message: impl Into<String>) -> Self {
        Self::new(400, "BadRequest", message)
    }

    /// 403 for an object of `resource` (`plural[.group]`); `name` may be empty.
    pub fn forbidden(resource: &str, name: &str, why: &str) -> Self {
        let message = match name {
            "" => format!("{resource} is forbidden: {why}"),
            _ => format!("{resource} {name:?} is forbidden: {why}"),
        };
        Self::new(403, "Forbidden", message).about(resource, name)
    }

    /// 404 for an object of `resource` (`plural[.group]`).
    pub fn not_found(resource: &str, name: &str) -> Self {
        Self::new(404, "NotFound", format!("{resource} {name:?} not found")).about(resource, name)
    }

    /// 409 for an object of `resource` (`plural[.group]`).
    pub fn conflict(resource: &str, name: &str, why: &str) -> Self {
        let message = format!("Operation cannot be fulfilled on {resource} {name:?}: {why}");
        Self::new(409, "Conflict", message).about(resource, name)
    }

    /// 410, after which a client lists again.
    pub fn expired(message: impl Into<String>) -> Self {
        Self::new(410, "Expired", message)
    }

    /// 422 for an object of `kind` (`Kind[.group]`).
    pub fn invalid(kind: &str, name: &str, cause: Cause) -> Self {
        let (field, why) = (&cause.field, &cause.message);
        let message = format!("{kind} {name:?} is invalid: {field}: {why}");
        (Self::new(422, "Invalid", message).about(kind, name)).because(cause)
    }

    fn about(mut self, resource: &str, name: &str) -> Self {
        let (kind, group) = resource.split_once('.').unwrap_or((resource, ""));
        let details = self.details.get_or_insert_default();
        (details.name, details.group, details.kind) = (name.into(), group.into(), kind.into());
        self
    }

    /// Adds a cause.
    #[must_use]
    pub(crate) fn because(mut self, cause: Cause) -> Self {
        self.details.get_or_insert_default().causes.push(cause);
        self
    }

    /// Tells the client when to try again.
    #[must_use]
    pub fn retry_after(mut self, seconds: i32) -> Self {
        self.details.get_or_insert_default().retry_after_seconds = Some(seconds);
        self
    }

    /// Reads the body of a refusal, or the object of an ERROR event.
    pub fn from_body(encoding: Encoding, body: &[u8]) -> Option<Self> {
        match encoding {
            Encoding::Json => serde_json::from_slice(body).ok(),
            Encoding::Protobuf => Self::decode(Envelope::parse(body).ok()?.raw).ok(),
        }
    }

    /// The body of a refusal, or the object of an ERROR event.
    pub fn to_body(&self, encoding: Encoding) -> Vec<u8> {
        if encoding == Encoding::Json {
            let head = br#"{"kind":"Status","apiVersion":"v1","metadata":{},"status":"Failure","#;
            let members = serde_json::to_vec(self).unwrap_or_default();
            return [head, members.get(1..).unwrap_or(b"}")].concat();
        }
        let mut raw = b"\x0a\x06\x0a\0\x12\0\x1a\0\x12\x07Failure".to_vec();
        let mut status = self.clone();
        if let Some(details) = &mut status.details {
            details.retry_after_seconds.get_or_insert(0);
        }
        raw.extend(status.encode_to_vec());
        let envelope = Envelope {
            api_version: "v1",
            kind: "Status",
            raw: &raw,
        };
        envelope.to_vec()
    }
}
