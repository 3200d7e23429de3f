//! A whole reply of the apiserver.

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderMap, Response, StatusCode};
use http_body_util::BodyExt;
use kubeveil_cache::wire::{Encoding, List, Malformed};
use kubeveil_filters::Status;
use serde::de::DeserializeOwned;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::{ClientError, Result};
use crate::base::body::{self, Body};

/// The most that is held of all large replies together. Beyond it, lists must come in pages.
pub const MAX_HELD: usize = 512 << 20;
/// Up to this size a reply is bounded by its user's limit on requests instead. Any one object is.
const SMALL: usize = 4 << 20;

static HELD: Semaphore = Semaphore::const_new(MAX_HELD);

/// A body with its share of [`MAX_HELD`].
struct Held {
    bytes: Vec<u8>,
    share: Option<SemaphorePermit<'static>>,
}

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Held {
    fn push(&mut self, chunk: &[u8], budget: &'static Semaphore) -> Result<()> {
        let large_part = |size: usize| size.saturating_sub(SMALL);
        let more = large_part(self.bytes.len() + chunk.len()) - large_part(self.bytes.len());
        let more = u32::try_from(more).ok();
        let more = more.and_then(|more| budget.try_acquire_many(more).ok());
        let more = more.ok_or(ClientError::TooLarge)?;
        match &mut self.share {
            Some(share) => share.merge(more),
            None => self.share = Some(more),
        }
        self.bytes.extend_from_slice(chunk);
        Ok(())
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
    pub async fn collect(response: Response<Body>) -> Result<Self> {
        let (head, mut body) = response.into_parts();
        let (bytes, share) = (Vec::new(), None);
        let mut held = Held { bytes, share };
        while let Some(frame) = body.frame().await {
            if let Some(chunk) = frame
                .map_err(|error| ClientError::unreachable(&*error))?
                .data_ref()
            {
                held.push(chunk, &HELD)?;
            }
        }
        let body = Bytes::from_owner(held);
        Ok(Self {
            status: head.status,
            headers: head.headers,
            body,
        })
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
    pub fn succeeded_by(&self, rewritten: Vec<u8>) -> Bytes {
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
    use super::*;

    #[test]
    fn large_replies_share_one_budget_and_give_it_back() {
        static BUDGET: Semaphore = Semaphore::const_new(10);
        let hold = |size: usize| {
            let (bytes, share) = (Vec::new(), None);
            let mut held = Held { bytes, share };
            held.push(&vec![0; size], &BUDGET).map(|()| held)
        };
        let first = hold(SMALL + 8).unwrap();
        assert!(hold(SMALL).is_ok());
        assert!(hold(SMALL + 8).is_err());
        drop(first);
        assert!(hold(SMALL + 8).is_ok());
    }
}
