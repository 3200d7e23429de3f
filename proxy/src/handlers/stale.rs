//! `cache.staleIfError`: answering a read from the last state while the apiserver is down.

use std::pin::pin;
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::FusedFuture;
use http::header::{CACHE_CONTROL, WARNING};
use http::{HeaderMap, HeaderValue, Response};
use kubeveil_filters::config::LEASES;

use super::error::Result;
use crate::auth::Caller;
use crate::body::Body;
use crate::telemetry::cache_status::Source;
use crate::upstream::Outage;

/// Whether a read of `resource` must be linearizable, whatever the configuration allows.
pub fn must_be_fresh(headers: &HeaderMap, resource: &str) -> bool {
    let values = headers.get_all(CACHE_CONTROL).iter();
    let mut directives = values.flat_map(|it| it.to_str().unwrap_or("").split(','));
    // Two holders of one Lease must never both believe it.
    resource == LEASES || directives.any(|it| it.trim().eq_ignore_ascii_case("no-cache"))
}

/// The caller, as one for whom the apiserver is not asked. `None` if it impersonates, since no
/// decision says that it still may.
pub fn caller(caller: &Caller, max_age: Duration) -> Option<Caller> {
    let mut stale = caller.impersonator.is_none().then(|| caller.clone())?;
    stale.stale_if_error = Some(max_age);
    Some(stale)
}

/// Says in `response` how old it may be.
pub fn warn(response: &mut Response<Body>, proven_at: Instant) {
    let age = proven_at.elapsed().as_secs() + 1;
    let text =
        format!("299 - \"kubeveil cannot reach the apiserver; this answer is up to {age}s old\"");
    (response.headers_mut()).extend(HeaderValue::try_from(text).ok().map(|it| (WARNING, it)));
}

/// The answer of `fresh`, or that of `stale` if there is an outage or one begins meanwhile. Then it
/// comes with its source. What `stale` cannot answer is left to the apiserver as ever.
pub async fn fresh_or_stale(
    outage: &Outage,
    fresh: impl Future<Output = Result<Response<Body>>>,
    stale: impl Future<Output = Option<Response<Body>>>,
) -> (Result<Response<Body>>, Option<Source>) {
    let mut stale = pin!(outage.until(true).then(|()| stale).fuse());
    let served = |response| (Ok(response), Some(Source::Stale));
    if outage.is_on()
        && let Some(response) = until_recovery(outage, &mut stale).await
    {
        return served(response);
    }
    let answer = tokio::select! {
        biased;
        answer = fresh => answer,
        Some(response) = &mut stale => return served(response),
    };
    let has_failed = match &answer {
        Ok(response) => response.status().is_server_error(),
        Err(error) => error.status().code >= 500,
    };
    if has_failed
        && !stale.is_terminated()
        && outage.confirm().await
        && let Some(response) = until_recovery(outage, stale).await
    {
        return served(response);
    }
    (answer, None)
}

async fn until_recovery<T>(outage: &Outage, work: impl Future<Output = Option<T>>) -> Option<T> {
    tokio::select! {
        biased;
        done = work => done,
        () = outage.until(false) => None,
    }
}
