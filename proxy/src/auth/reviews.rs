//! Asking the apiserver, as the caller, who they are and what they may do.
//!
//! A review is a create, so it passes admission, which a read does not. A webhook that hangs or is
//! down can thus fail every review while reads work, and reads must then do without.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::Method;
use moka::future::Cache;
use serde_json::{Value, json};
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};

use super::{Attributes, Caller, Fingerprint};
use crate::memory::expiring;
use crate::services::Services;
use crate::upstream::{
    ACCESS_REVIEWS, JSON, Reply, Result, USER_REVIEWS, UpstreamError, UpstreamRequest,
};

/// A burst of new callers reaches the apiserver this many at a time, which leaves it room to write.
const AT_ONCE: usize = 8;
const TIMEOUT: Duration = Duration::from_secs(20);
/// A review that takes longer than this makes the proxy look for the cause.
const SLOW: Duration = Duration::from_millis(250);
/// How much longer than a plain read a review may take before admission is taken to hang.
const HANGING: Duration = Duration::from_millis(750);
/// How long reads do without reviews after one has failed, so that each costs one request.
const PAUSE: Duration = Duration::from_secs(2);

/// What a request does if its review fails.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OnFailure {
    Fail,
    /// It goes on without, so it does not wait for a review that is known to hang.
    GoOn,
}

#[derive(Clone)]
pub(super) struct Reviews {
    services: Arc<Services>,
    permits: Arc<Semaphore>,
    /// Whether the proxy's own reviews fail although its reads work.
    are_failing: watch::Sender<bool>,
    probing: Arc<Semaphore>,
    /// The callers whose last review failed.
    paused: Cache<Fingerprint, ()>,
}

fn unavailable() -> UpstreamError {
    UpstreamError::NotServed("reviews".to_owned())
}

impl Reviews {
    pub fn new(services: Arc<Services>) -> Self {
        Self {
            services,
            permits: Arc::new(Semaphore::new(AT_ONCE)),
            are_failing: watch::Sender::new(false),
            probing: Arc::new(Semaphore::new(1)),
            paused: expiring(10_000, PAUSE),
        }
    }

    /// When the review was sent, and whether it was allowed.
    pub async fn access(
        &self,
        caller: &Caller,
        attributes: &Attributes<'_>,
        on_failure: OnFailure,
    ) -> Result<(Instant, bool)> {
        let (sent, review) = self
            .send(caller, (ACCESS_REVIEWS, attributes.review()), on_failure)
            .await?;
        Ok((sent, review["status"]["allowed"] == true))
    }

    /// The caller's `UserInfo`.
    pub async fn user(&self, caller: &Caller, on_failure: OnFailure) -> Result<Value> {
        let (_, review) = (self.send(caller, (USER_REVIEWS, json!({})), on_failure)).await?;
        Ok(review["status"]["userInfo"].clone())
    }

    /// Lets the caller's reads do without reviews for a moment.
    pub async fn pause(&self, caller: &Caller) {
        self.paused.insert(caller.identity, ()).await;
    }

    pub fn is_paused(&self, caller: &Caller) -> bool {
        self.paused.contains_key(&caller.identity)
    }

    async fn send(
        &self,
        caller: &Caller,
        (path, review): (&str, Value),
        on_failure: OnFailure,
    ) -> Result<(Instant, Value)> {
        let goes_on = on_failure == OnFailure::GoOn;
        if goes_on && self.is_paused(caller) {
            return Err(unavailable());
        }
        let exchange = async {
            let _own_permit = match &caller.permits {
                Some(permits) => permits.reviews.acquire().await.ok(),
                None => None,
            };
            let _permit = self.permits.acquire().await;
            let (sent, mut reply) = (Instant::now(), pin!(self.post(caller, path, &review)));
            // One slow moment makes a probe find nothing, so it is repeated while the review hangs.
            loop {
                match timeout(SLOW, &mut reply).await {
                    Ok(reply) => return Ok::<_, UpstreamError>((sent, reply?)),
                    Err(_) => self.probe(),
                }
            }
        };
        let mut are_failing = self.are_failing.subscribe();
        let answer = tokio::select! {
            biased;
            _ = are_failing.wait_for(|it| *it), if goes_on => None,
            answer = timeout(TIMEOUT, exchange) => answer.ok(),
        };
        let (sent, reply) = match answer {
            None if goes_on => Err(unavailable()),
            answer => answer.unwrap_or(Err(UpstreamError::TIMEOUT)),
        }?;
        if reply.status.is_server_error() {
            self.probe();
        }
        if !reply.status.is_success() {
            self.pause(caller).await;
        }
        Ok((sent, reply.success()?.json()?))
    }

    async fn post(&self, caller: &Caller, path: &str, review: &Value) -> Result<Reply> {
        self.services.metrics.reviews.inc();
        let outgoing = UpstreamRequest::new(Method::POST, path).body(JSON, review.to_string());
        self.services
            .upstream
            .fetch(&caller.credentials, outgoing)
            .await
    }

    /// Finds out, with the proxy's own identity, whether reviews fail for all and for how long.
    /// One caller's review proves nothing, since they can make it fail.
    fn probe(&self) {
        let Ok(permit) = self.probing.clone().try_acquire_owned() else {
            return;
        };
        let reviews = self.clone();
        tokio::spawn(self.services.tasks.guard("review-probe", async move {
            let _permit = permit;
            loop {
                let are_failing = reviews.fail_while_reads_work().await;
                if reviews.are_failing.send_replace(are_failing) != are_failing && are_failing {
                    tracing::warn!(
                        "reads are forwarded while reviews fail; check the admission webhooks"
                    );
                }
                sleep(PAUSE).await;
                if !are_failing {
                    return;
                }
            }
        }));
    }

    /// An apiserver that is merely overloaded answers the read slowly too. Forwarding every read
    /// to it would be the worst thing to do.
    async fn fail_while_reads_work(&self) -> bool {
        let reads_work = async || {
            let version = self
                .services
                .upstream
                .fetch_own(UpstreamRequest::get("/version"));
            matches!(timeout(SLOW / 2, version).await, Ok(Ok(reply)) if reply.status.is_success())
        };
        let (own, review) = (Caller::own(), Attributes::LIST_NAMESPACES.review());
        let fails = async || match timeout(HANGING, self.post(&own, ACCESS_REVIEWS, &review)).await
        {
            Ok(reply) => reply.is_ok_and(|it| it.status.is_server_error()),
            Err(_) => true,
        };
        reads_work().await && fails().await && reads_work().await
    }
}
