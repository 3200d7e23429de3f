//! What a write must pass before its body costs anything: its caller's right, and room in the budget.

use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use http::StatusCode;
use http::header::CONTENT_LENGTH;
use http_body_util::BodyExt;
use kubeveil_filters::BadManifest;
use moka::future::Cache;
use tokio::time::{Instant, timeout_at};

use super::MAX_BODY;
use crate::auth::{Attributes, Fingerprint, fingerprint};
use crate::body::{Body, CHUNK};
use crate::handlers::RequestContext;
use crate::handlers::error::{ApiError, Result};
use crate::memory::Charge;
use crate::request::Verb;
use crate::upstream::UpstreamError;

/// A larger body is read only once this very write is authorized.
const MAX_UNREVIEWED: usize = CHUNK;
/// The memory of one value in a parsed body, with the copies that the filters make.
const PER_VALUE: usize = 200;
/// What the aliases of a YAML body may add to it.
const ALIAS_VALUES: usize = 40_000;

/// Who has lately been allowed to write to which resource. A review of each of their writes would
/// double the apiserver's requests, so their small bodies are opened without one. That grants
/// nothing: the apiserver still authorizes the write.
pub struct KnownWriters(Cache<Fingerprint, ()>);

impl Default for KnownWriters {
    fn default() -> Self {
        let cache = Cache::builder().max_capacity(50_000);
        Self(cache.time_to_live(Duration::from_secs(600)).build())
    }
}

fn writer_of(request: &RequestContext) -> Fingerprint {
    fingerprint([
        &request.caller.fingerprint[..],
        request.resource().as_bytes(),
    ])
}

impl KnownWriters {
    pub(super) fn contains(&self, request: &RequestContext) -> bool {
        self.0.contains_key(&writer_of(request))
    }

    pub(super) async fn insert(&self, request: &RequestContext) {
        self.0.insert(writer_of(request), ()).await;
    }

    /// Fails with the apiserver's own 401 or 403 unless the caller may make this write.
    pub(super) async fn admit(&self, request: &RequestContext) -> Result<()> {
        let is_anonymous = request.caller.is_anonymous();
        if is_anonymous || !matches!(request.may(&Attributes::to(&request.info)).await, Ok(true)) {
            if matches!(request.info.verb, Verb::Delete | Verb::DeleteCollection) {
                return request.authorize().await;
            }
            // The apiserver authorizes before it reads a body, and no write can succeed without one.
            let probe = request.to_upstream(&request.query.with("dryRun", "All"));
            let reply = request.fetch(probe).await?;
            let is_refused = [
                StatusCode::UNAUTHORIZED,
                StatusCode::FORBIDDEN,
                StatusCode::TOO_MANY_REQUESTS,
            ];
            if is_refused.contains(&reply.status) {
                return Err(UpstreamError::from(reply).into());
            }
        }
        self.insert(request).await;
        Ok(())
    }

    /// The body, which counts against the budget until the charge is dropped.
    pub(super) async fn read_body(
        &self,
        request: &RequestContext,
        body: Body,
    ) -> Result<(Bytes, Charge)> {
        let stated = request.head.headers.get(CONTENT_LENGTH);
        let stated = stated.and_then(|it| it.to_str().ok()?.parse::<usize>().ok());
        if stated.is_some_and(|it| it > 4 * MAX_BODY) {
            return Err(ApiError::TooLarge(MAX_BODY));
        }
        let deadline = Instant::now() + *request.rules.config().limits.client_timeout;
        let mut chunks = body.into_data_stream();
        let mut next = async || match timeout_at(deadline, chunks.next()).await {
            Ok(chunk) => chunk
                .transpose()
                .map_err(|it| BadManifest::Syntax(it.to_string()).into()),
            Err(_) => Err(ApiError::SlowBody),
        };
        let (mut bytes, mut charge, mut is_admitted) = (Vec::new(), request.charge(), false);
        let refusal = loop {
            let Some(chunk) = next().await? else {
                return Ok((bytes.into(), charge));
            };
            let size = bytes.len() + chunk.len();
            if size.max(stated.unwrap_or(0)) > MAX_UNREVIEWED
                && !std::mem::replace(&mut is_admitted, true)
            {
                // All at once, so that no two bodies each wait for the other's room.
                let reserve = async {
                    self.admit(request).await?;
                    Ok(charge
                        .grow(stated.unwrap_or(MAX_BODY).min(MAX_BODY))
                        .await?)
                };
                if let Err(refusal) = reserve.await {
                    break refusal;
                }
                bytes.reserve(stated.unwrap_or(0).min(MAX_BODY));
            }
            if size > MAX_BODY {
                break ApiError::TooLarge(MAX_BODY);
            }
            charge.add(size.saturating_sub(charge.bytes()));
            bytes.extend_from_slice(&chunk);
        };
        // The rest is read and dropped, so that a client which is still sending sees the refusal.
        drop((bytes, charge));
        let mut dropped = 0;
        while dropped < 4 * MAX_BODY
            && let Ok(Some(chunk)) = next().await
        {
            dropped += chunk.len();
        }
        Err(refusal)
    }
}

/// About how much memory `body` takes once a filter has parsed it.
pub fn parsed_size(body: &[u8]) -> usize {
    let count = |bytes: &[u8]| body.iter().filter(|it| bytes.contains(it)).count();
    let occurrences = |text: &str| memchr::memmem::find_iter(body, text).count();
    let values = match body.trim_ascii_start().first() {
        _ if body.starts_with(b"k8s\0") => 0,
        // What is in strings is counted too, which errs on the safe side.
        Some(b'{' | b'[') => count(b"[{,:"),
        _ => {
            count(b"[{,:\n")
                + occurrences("- ")
                + occurrences("? ")
                + ALIAS_VALUES * occurrences(" &").min(1)
        }
    };
    4 * body.len() + PER_VALUE * values
}
