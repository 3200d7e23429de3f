//! A request as a value, so that the same one can go to several servers.

use std::fmt;

use bytes::Bytes;
use http::Method;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

/// An HTTP request without its server. A bare path converts to a GET.
#[derive(Clone, Debug)]
pub struct Request {
    /// The method.
    pub method: Method,
    /// The path and query, sent as they are.
    pub target: String,
    /// Headers in order. A name may repeat.
    pub headers: Vec<(String, String)>,
    /// The body.
    pub body: Bytes,
}

impl Request {
    /// A request with no headers and no body.
    pub fn new(method: Method, target: impl Into<String>) -> Self {
        Self {
            method,
            target: target.into(),
            headers: Vec::new(),
            body: Bytes::new(),
        }
    }

    /// A GET.
    pub fn get(target: impl Into<String>) -> Self {
        Self::new(Method::GET, target)
    }

    /// A DELETE.
    pub fn delete(target: impl Into<String>) -> Self {
        Self::new(Method::DELETE, target)
    }

    /// A POST of JSON.
    pub fn post(target: impl Into<String>, object: &Value) -> Self {
        Self::new(Method::POST, target).body("application/json", object.to_string())
    }

    /// A PUT of JSON.
    pub fn put(target: impl Into<String>, object: &Value) -> Self {
        Self::new(Method::PUT, target).body("application/json", object.to_string())
    }

    /// A JSON merge patch.
    pub fn merge_patch(target: impl Into<String>, patch: &Value) -> Self {
        Self::new(Method::PATCH, target).body("application/merge-patch+json", patch.to_string())
    }

    /// A server-side apply by the field manager `manager`.
    pub fn apply(target: impl Into<String>, manager: &str, object: &Value) -> Self {
        Self::new(Method::PATCH, target)
            .query("fieldManager", manager)
            .body("application/apply-patch+yaml", object.to_string())
    }

    /// Adds a query parameter, escaping its value.
    pub fn query(mut self, name: &str, value: impl AsRef<str>) -> Self {
        let separator = if self.target.contains('?') { '&' } else { '?' };
        let value = utf8_percent_encode(value.as_ref(), NON_ALPHANUMERIC);
        self.target = format!("{}{separator}{name}={value}", self.target);
        self
    }

    /// Adds a `labelSelector`.
    pub fn labels(self, selector: impl AsRef<str>) -> Self {
        self.query("labelSelector", selector)
    }

    /// Adds a `fieldSelector`.
    pub fn fields(self, selector: impl AsRef<str>) -> Self {
        self.query("fieldSelector", selector)
    }

    /// Adds a `resourceVersion`.
    pub fn at(self, resource_version: impl AsRef<str>) -> Self {
        self.query("resourceVersion", resource_version)
    }

    /// Adds `watch=true`.
    pub fn watching(self) -> Self {
        self.query("watch", "true")
    }

    /// Makes it a WatchList, as client-go sends one.
    pub fn watch_list(self) -> Self {
        self.watching()
            .query("sendInitialEvents", "true")
            .query("resourceVersionMatch", "NotOlderThan")
            .query("allowWatchBookmarks", "true")
    }

    /// Adds a header.
    pub fn header(mut self, name: &str, value: impl Into<String>) -> Self {
        self.headers.push((name.to_owned(), value.into()));
        self
    }

    /// Adds an `Accept` header.
    pub fn accept(self, media_type: &str) -> Self {
        self.header("accept", media_type)
    }

    /// Sets the body and its type.
    pub fn body(mut self, content_type: &str, body: impl Into<Bytes>) -> Self {
        self.body = body.into();
        self.headers.retain(|(name, _)| name != "content-type");
        self.header("content-type", content_type)
    }
}

impl<T: AsRef<str>> From<T> for Request {
    fn from(target: T) -> Self {
        Self::get(target.as_ref())
    }
}

impl From<&Request> for Request {
    fn from(request: &Request) -> Self {
        request.clone()
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.method, self.target)?;
        self.headers
            .iter()
            .try_for_each(|(name, value)| write!(f, " [{name}: {value}]"))
    }
}
