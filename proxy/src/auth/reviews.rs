//! Asking the apiserver, as the caller, who they are and what they may do.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use http::Method;
use moka::future::Cache;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::caller::fingerprint;
use super::{Attributes, AuthError, Caller, Fingerprint, rbac};
use crate::base::metrics::Metrics;
use crate::cacher::Cacher;
use crate::client::{ClientError, JSON, Result, Upstream, UpstreamRequest};

/// Counted from when the question was sent, so any revocation takes hold within 10 s.
const KEEP: Duration = Duration::from_secs(9);
/// While RBAC is not watched, or has just changed and the apiserver's authorizer may lag.
const KEEP_BRIEFLY: Duration = Duration::from_millis(500);
const AUTHORIZER_LAG: Duration = Duration::from_secs(2);
const MAX_KEPT: u64 = 100_000;
/// A burst of new callers reaches the apiserver this many at a time, which leaves it room to write.
const AT_ONCE: usize = 8;
const TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone)]
struct Expiring<T> {
    answer: T,
    until: Instant,
}

/// Only what is allowed is kept. A denial goes on to the apiserver anyway, and so the brief 403s
/// of one that is starting up leave no trace.
pub struct Reviews {
    upstream: Arc<Upstream>,
    pub(super) cacher: Arc<Cacher>,
    metrics: Arc<Metrics>,
    decisions: Cache<Fingerprint, Expiring<bool>>,
    users: Cache<Fingerprint, Expiring<Arc<Value>>>,
    /// Part of every decision's key, so that raising it forgets them all.
    epoch: AtomicU64,
    rbac_changed: Mutex<Option<Instant>>,
    permits: Semaphore,
}

impl Reviews {
    pub fn new(upstream: Arc<Upstream>, cacher: Arc<Cacher>, metrics: Arc<Metrics>) -> Self {
        Self {
            upstream,
            cacher,
            metrics,
            decisions: new_cache(),
            users: new_cache(),
            epoch: AtomicU64::new(0),
            rbac_changed: Mutex::new(None),
            permits: Semaphore::new(AT_ONCE),
        }
    }

    pub(super) fn forget_all(&self) {
        *self.rbac_changed.lock() = Some(Instant::now());
        self.epoch.fetch_add(1, Ordering::AcqRel);
    }

    /// Whether the apiserver says yes. An error is its refusal to say, such as a 401.
    pub async fn allows(&self, caller: &Caller, attributes: &Attributes<'_>) -> Result<bool> {
        let epoch = self.epoch.load(Ordering::Acquire).to_le_bytes();
        let asked = [
            attributes.verb,
            attributes.group,
            attributes.version,
            attributes.resource,
            attributes.subresource,
            attributes.namespace,
            attributes.name,
            attributes.field_selector,
            attributes.label_selector,
        ];
        let who = [&caller.identity[..], &epoch];
        let key = fingerprint(who.into_iter().chain(asked.map(str::as_bytes)));
        let decide = async || {
            let path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews";
            let (sent, status) = self.send(caller, path, attributes.review()).await?;
            let changed = *self.rbac_changed.lock();
            let is_settled = changed.is_none_or(|changed| changed + AUTHORIZER_LAG < sent);
            let answer = status["allowed"] == true;
            let keep = match answer {
                true if is_settled && rbac::is_watched(&self.cacher) => KEEP,
                true => KEEP_BRIEFLY,
                false => Duration::ZERO,
            };
            let until = sent + keep;
            Ok(Expiring { answer, until })
        };
        cached_or(&self.decisions, key, decide).await
    }

    /// As [`allows`](Self::allows), with a 403 for no.
    pub async fn require(
        &self,
        caller: &Caller,
        attributes: &Attributes<'_>,
    ) -> Result<(), AuthError> {
        if self.allows(caller, attributes).await? {
            return Ok(());
        }
        let user = self.user(caller).await.unwrap_or_default();
        Err(attributes.denied(user["username"].as_str().unwrap_or("")))
    }

    /// The caller's `UserInfo`; null if the apiserver is too old to say (before 1.28).
    pub async fn user(&self, caller: &Caller) -> Result<Arc<Value>> {
        if caller.is_anonymous() {
            let groups = ["system:unauthenticated"];
            return Ok(json!({"username": "system:anonymous", "groups": groups}).into());
        }
        let look_up = async || {
            let path = "/apis/authentication.k8s.io/v1/selfsubjectreviews";
            let (sent, mut status) = match self.send(caller, path, json!({})).await {
                Err(ClientError::Response(reply)) if reply.status == 404 => {
                    (Instant::now(), json!({}))
                }
                other => other?,
            };
            let answer = status.get_mut("userInfo").map(Value::take);
            let (answer, until) = (Arc::new(answer.unwrap_or_default()), sent + KEEP);
            Ok(Expiring { answer, until })
        };
        cached_or(&self.users, caller.identity, look_up).await
    }

    /// When the review was sent, and its status.
    async fn send(&self, caller: &Caller, path: &str, review: Value) -> Result<(Instant, Value)> {
        let outgoing = UpstreamRequest::new(Method::POST, path).body(JSON, review.to_string());
        let in_turn = async {
            let _own_permit = match &caller.review_permits {
                Some(permits) => permits.acquire().await.ok(),
                None => None,
            };
            let _permit = self.permits.acquire().await;
            let sent = Instant::now();
            self.metrics.reviews.inc();
            let reply = self.upstream.fetch(&caller.credentials, outgoing).await?;
            let mut review: Value = reply.success()?.json()?;
            let status = review.get_mut("status").map(Value::take);
            Ok((sent, status.unwrap_or_default()))
        };
        let answer = tokio::time::timeout(TIMEOUT, in_turn).await;
        answer.map_err(|_| ClientError::TIMEOUT)?
    }
}

fn new_cache<T: Clone + Send + Sync + 'static>() -> Cache<Fingerprint, Expiring<T>> {
    let builder = Cache::builder().max_capacity(MAX_KEPT).time_to_live(KEEP);
    builder.build()
}

/// The kept answer, or else one new answer for all who ask at the same time.
async fn cached_or<T, F>(
    cache: &Cache<Fingerprint, Expiring<T>>,
    key: Fingerprint,
    compute: impl FnOnce() -> F,
) -> Result<T>
where
    T: Clone + Send + Sync + 'static,
    F: Future<Output = Result<Expiring<T>>>,
{
    match cache.get(&key).await {
        Some(cached) if cached.until > Instant::now() => return Ok(cached.answer),
        Some(_) => cache.invalidate(&key).await,
        None => {}
    }
    let cached = Box::pin(cache.try_get_with(key, compute())).await;

    cached
        .map(|cached| cached.answer)
        .map_err(Arc::unwrap_or_clone)
}
