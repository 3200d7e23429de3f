//! The items of a list that the apiserver sends, one at a time.

use bytes::Bytes;
use http::Response;
use http::response::Parts;
use http_body_util::BodyExt;
use kubeveil_cache::wire::{Encoding, ListReader};

use super::{Reply, Result, UpstreamError, in_time};
use crate::body::Body;

pub struct Items {
    pub head: Parts,
    pub encoding: Encoding,
    pub reader: ListReader,
    /// `None` once it has ended.
    body: Option<Body>,
}

impl Items {
    /// Fails with the apiserver's own reply unless that is a success.
    pub async fn of(response: Response<Body>) -> Result<Self> {
        let (head, encoding, body) = Reply::stream(response).await?;
        Ok(Self {
            head,
            encoding,
            reader: ListReader::new(encoding),
            body: Some(body),
        })
    }

    /// `None` after the last.
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        loop {
            let item = self.reader.pop()?;
            let (None, Some(body)) = (&item, &mut self.body) else {
                return Ok(item);
            };
            let frame = async {
                (body.frame().await.transpose()).map_err(|it| UpstreamError::unreachable(&*it))
            };
            match in_time(frame).await? {
                Some(frame) => self
                    .reader
                    .push(Some(frame.data_ref().map_or(&[], |it| it))),
                None => {
                    self.reader.push(None);
                    self.body = None;
                }
            }
        }
    }

    /// After the last item: the reply as it would be with none.
    pub fn rest(&self) -> Reply {
        Reply {
            status: self.head.status,
            headers: self.head.headers.clone(),
            body: self.reader.rest().into(),
        }
    }
}
