//! A request to the apiserver, and whom it is from.

use std::sync::Arc;

use bytes::Bytes;
use http::header::{ACCEPT, CONTENT_TYPE, USER_AGENT};
use http::{HeaderMap, HeaderName, HeaderValue, Method};

use crate::memory::Share;
use crate::request::{Format, Offer, View};

pub const JSON: &str = "application/json";
pub const MERGE_PATCH: &str = "application/merge-patch+json";
const AGENT: &str = concat!("kubeveil/", env!("CARGO_PKG_VERSION"));

/// Whom the apiserver will take a request to be from.
#[derive(Clone, Default)]
pub struct Credentials {
    /// Whether the proxy's own credentials go along.
    pub is_own: bool,
    /// `Authorization` and `Impersonate-*`.
    pub headers: Vec<(HeaderName, HeaderValue)>,
    /// Who pays for the memory that replies take. `None` for the proxy itself.
    pub share: Option<Arc<Share>>,
}

impl Credentials {
    pub const OWN: &Self = &Self {
        is_own: true,
        headers: Vec::new(),
        share: None,
    };
}

/// By whom they stand for.
impl std::hash::Hash for Credentials {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        (self.is_own, &self.headers).hash(state);
    }
}

pub fn is_impersonation(name: &HeaderName) -> bool {
    name.as_str().starts_with("impersonate-")
}

/// A request that the proxy makes up itself.
#[derive(Clone)]
pub struct UpstreamRequest {
    pub method: Method,
    /// With its query.
    pub path: String,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl UpstreamRequest {
    /// Asks for JSON.
    pub fn new(method: Method, path: impl Into<String>) -> Self {
        let headers = [(ACCEPT, JSON), (USER_AGENT, AGENT)]
            .map(|(name, value)| (name, HeaderValue::from_static(value)));
        Self {
            method,
            path: path.into(),
            headers: HeaderMap::from_iter(headers),
            body: Bytes::new(),
        }
    }

    pub fn get(path: impl Into<String>) -> Self {
        Self::new(Method::GET, path)
    }

    #[must_use]
    pub fn accept(mut self, media_types: &str) -> Self {
        if let Ok(value) = HeaderValue::from_str(media_types) {
            self.headers.insert(ACCEPT, value);
        }
        self
    }

    /// Asks for this view in JSON, or else for whole objects: an aggregated API may lack the view.
    #[must_use]
    pub fn accept_view(self, view: View) -> Self {
        self.accept(&format!(
            "{},{JSON}",
            Offer::new(Format::Json, view).header()
        ))
    }

    #[must_use]
    pub fn body(mut self, content_type: &'static str, body: impl Into<Bytes>) -> Self {
        (self.headers).insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        self.body = body.into();
        self
    }
}
