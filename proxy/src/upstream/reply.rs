//! A whole reply of the apiserver.

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::response::Parts;
use http::{HeaderMap, Response, StatusCode};
use http_body_util::BodyExt;
use kubeveil_cache::wire::{Encoding, List, Malformed};
use kubeveil_filters::Status;
use serde::de::DeserializeOwned;

use super::{Result, UpstreamError, in_time};
use crate::body::{self, Body};
use crate::memory::{Charge, SMALL};

/// Any one object fits in this.
const MAX_OBJECT: usize = 4 << 20;

/// A body that counts against the budget for as long as any part of it is held.
struct Held(Vec<u8>, #[expect(dead_code, reason = "only held")] Charge);

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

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
    /// At the proxy's own expense.
    pub async fn collect(response: Response<Body>) -> Result<Self> {
        Self::collect_for(response, Charge::default(), false).await
    }

    /// The head, the encoding and the body of a success that is read as it comes. Any other reply
    /// is the error.
    pub(super) async fn stream(response: Response<Body>) -> Result<(Parts, Encoding, Body)> {
        if !response.status().is_success() {
            return Err(in_time(Self::collect(response)).await?.into());
        }
        let (head, body) = response.into_parts();
        let encoding = encoding_of(&head.headers)?;
        Ok((head, encoding, body))
    }

    /// Unless it `may_be_refused`, one object is kept even with no room, as the reply to a write must be.
    pub async fn collect_for(
        response: Response<Body>,
        mut charge: Charge,
        may_be_refused: bool,
    ) -> Result<Self> {
        let ((head, mut body), mut bytes) = (response.into_parts(), Vec::new());
        let unconditional = if may_be_refused { SMALL } else { MAX_OBJECT };
        while let Some(frame) = body.frame().await {
            let frame = frame.map_err(|error| UpstreamError::unreachable(&*error))?;
            let chunk = frame.data_ref().map_or(&[][..], |it| it);
            match bytes.len() < unconditional {
                true => charge.add(chunk.len()),
                false => charge.grow(chunk.len()).await?,
            }
            bytes.extend_from_slice(chunk);
        }
        let body = Bytes::from_owner(Held(bytes, charge));
        Ok(Self {
            status: head.status,
            headers: head.headers,
            body,
        })
    }

    /// Its body at the proxy's own expense, for keeping it beyond its caller's request.
    pub fn body_to_keep(&self) -> Bytes {
        let mut charge = Charge::default();
        charge.add(self.body.len());
        Bytes::from_owner(Held(self.body.to_vec(), charge))
    }

    /// The reply if it is a success, else the reply as an error.
    pub fn success(self) -> Result<Self> {
        match self.status.is_success() {
            true => Ok(self),
            false => Err(self.into()),
        }
    }

    /// As [`success`](Self::success), with `None` for 404.
    pub fn found(self) -> Result<Option<Self>> {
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

    /// `rewritten`, which keeps this reply's share of the memory until it has been sent.
    pub fn replace_body(&self, rewritten: Vec<u8>) -> Bytes {
        struct Successor(Vec<u8>, #[expect(dead_code, reason = "only held")] Bytes);
        impl AsRef<[u8]> for Successor {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }
        Bytes::from_owner(Successor(rewritten, self.body.clone()))
    }

    pub fn into_response(mut self) -> Response<Body> {
        self.headers.remove(CONTENT_LENGTH);
        let mut response = Response::new(body::full(self.body));
        (*response.status_mut(), *response.headers_mut()) = (self.status, self.headers);
        response
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use tokio_util::sync::CancellationToken;

    use super::*;
    use crate::memory::{Share, Stream};

    #[tokio::test]
    async fn a_kept_body_is_no_longer_charged_to_its_caller() {
        let stream = Stream {
            abort: None,
            close_connection: CancellationToken::new(),
        };
        let share = Share::new([0; 32], stream);
        let response = Response::new(body::full(Bytes::from_static(b"{}")));
        let reply = Reply::collect_for(response, Charge::of(Some(&share)), false);
        let reply = reply.await.unwrap();
        let kept = reply.body_to_keep();
        assert_eq!(Arc::strong_count(&share), 2);
        drop(reply);
        assert_eq!((Arc::strong_count(&share), &kept[..]), (1, &b"{}"[..]));
    }
}
