//! A whole reply of the apiserver.

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderMap, Response, StatusCode};
use http_body_util::LengthLimitError;
use kubeveil_cache::wire::{Encoding, List, Malformed};
use kubeveil_filters::Status;
use serde::de::DeserializeOwned;

use super::UpstreamError;
use crate::body::{self, Body};

/// The most that is held of one reply. A larger list must be asked for in pages.
pub const MAX_REPLY: usize = 512 << 20;

#[derive(Clone)]
pub struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
}

/// Leaves the body out, which may be a Secret.
impl std::fmt::Debug for Reply {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Reply({})", self.status)
    }
}

/// The encoding that a reply says it has.
pub fn encoding_of(headers: &HeaderMap) -> Result<Encoding, Malformed> {
    let content_type = headers
        .get(CONTENT_TYPE)
        .map_or(&[][..], |it| it.as_bytes());
    [Encoding::Json, Encoding::Protobuf]
        .into_iter()
        .find(|encoding| content_type.starts_with(encoding.media_type().as_bytes()))
        .ok_or(Malformed("content type"))
}

impl Reply {
    pub async fn collect(response: Response<Body>) -> Result<Self, UpstreamError> {
        let (head, body) = response.into_parts();
        let body = body::collect(body, MAX_REPLY).await;
        let body = body.map_err(|error| match error.is::<LengthLimitError>() {
            true => UpstreamError::TooLarge,
            false => UpstreamError::Transport(error),
        })?;
        Ok(Self {
            status: head.status,
            headers: head.headers,
            body,
        })
    }

    /// The reply if it is a success, else the reply as an error.
    pub fn success(self) -> crate::error::Result<Self> {
        match self.status.is_success() {
            true => Ok(self),
            false => Err(self.into()),
        }
    }

    /// As [`success`](Self::success), with `None` for 404.
    pub fn found(self) -> crate::error::Result<Option<Self>> {
        match self.status {
            StatusCode::NOT_FOUND => Ok(None),
            _ => self.success().map(Some),
        }
    }

    pub fn encoding(&self) -> Result<Encoding, Malformed> {
        encoding_of(&self.headers)
    }

    pub fn json<T: DeserializeOwned>(&self) -> Result<T, Malformed> {
        serde_json::from_slice(&self.body).map_err(|_| Malformed("JSON"))
    }

    pub fn list(&self) -> Result<List<'_>, Malformed> {
        List::parse(self.encoding()?, &self.body)
    }

    /// What a refusal says.
    pub fn failure(&self) -> Status {
        let status = (self.encoding().ok()).and_then(|it| Status::from_body(it, &self.body));
        let code = self.status.as_u16().into();
        (status.filter(|status| status.code == code))
            .unwrap_or_else(|| Status::new(code, "", format!("the apiserver answered {code}")))
    }

    pub fn into_response(mut self) -> Response<Body> {
        self.headers.remove(CONTENT_LENGTH);
        let mut response = Response::new(body::full(self.body));
        (*response.status_mut(), *response.headers_mut()) = (self.status, self.headers);
        response
    }
}
