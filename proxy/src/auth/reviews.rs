//! Asking the apiserver, as the caller, who they are and what they may do.
//!
//! A review is a create, so it passes admission, which a read does not. A webhook that hangs or is
//! down can thus fail every review while reads work, and reads must then do without.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::OptionFuture;
use http::Method;
use moka::future::Cache;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};

use super::grant::Grant;
use super::identity::{Identity, UserInfo, Verification};
use super::{Attributes, Caller, Fingerprint};
use crate::memory::expiring;
use crate::services::Services;
use crate::upstream::{
    ACCESS_REVIEWS, Flow, JSON, RULES_REVIEWS, Reply, Result, SUBJECT_REVIEWS, Seats, USER_REVIEWS,
    UpstreamError, UpstreamRequest,
};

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

pub(super) struct Answer {
    pub sent: Instant,
    pub is_allowed: bool,
    pub grant: Option<Grant>,
}

impl Answer {
    fn of((sent, status): (Instant, Value)) -> Self {
        Self {
            sent,
            is_allowed: status["allowed"] == true,
            grant: status["reason"].as_str().and_then(Grant::parse),
        }
    }
}

#[derive(Clone)]
pub(super) struct Reviews {
    services: Arc<Services>,
    /// Whether the proxy's own reviews fail although its reads work.
    are_failing: watch::Sender<bool>,
    probing: Arc<Semaphore>,
    /// The callers whose last review of a kind failed.
    paused: Cache<(Fingerprint, &'static str), ()>,
}

fn unavailable() -> UpstreamError {
    UpstreamError::NotServed("reviews".to_owned())
}

impl Reviews {
    pub fn new(services: Arc<Services>) -> Self {
        Self {
            services,
            are_failing: watch::Sender::new(false),
            probing: Arc::new(Semaphore::new(1)),
            paused: expiring(10_000, PAUSE),
        }
    }

    /// Waits until the caller's account has room for another review. So few of one account's are
    /// in the queue for all that another's is soon at its head.
    pub async fn turn_of(&self, caller: &Caller, on_failure: OnFailure) -> Result<Option<Seats>> {
        let turn = caller
            .charged_account()
            .map(|it| self.enter(Some(it), caller));
        self.in_time(OptionFuture::from(turn), on_failure).await
    }

    async fn enter(&self, of: Option<Fingerprint>, caller: &Caller) -> Seats {
        let is_new = caller.is_new;
        (self
            .services
            .upstream
            .queue
            .enter(Flow::Reviews { of, is_new }))
        .await
    }

    async fn in_time<T>(&self, work: impl Future<Output = T>, on_failure: OnFailure) -> Result<T> {
        let (mut are_failing, goes_on) =
            (self.are_failing.subscribe(), on_failure == OnFailure::GoOn);
        let outcome = tokio::select! {
            biased;
            _ = are_failing.wait_for(|it| *it), if goes_on => None,
            outcome = timeout(TIMEOUT, work) => outcome.ok(),
        };
        outcome.ok_or_else(|| {
            if goes_on {
                unavailable()
            } else {
                UpstreamError::TIMEOUT
            }
        })
    }

    pub async fn access(
        &self,
        caller: &Caller,
        asked: &Attributes<'_>,
        on_failure: OnFailure,
    ) -> Result<Answer> {
        let review = (ACCESS_REVIEWS, asked.review());
        self.send(caller, review, on_failure).await.map(Answer::of)
    }

    /// The same about another user, with the proxy's own identity.
    pub async fn access_of(&self, user: &UserInfo, asked: &Attributes<'_>) -> Result<Answer> {
        let mut review = asked.review();
        (review["spec"]["user"], review["spec"]["groups"]) =
            (json!(user.username), json!(user.groups));
        let review = (SUBJECT_REVIEWS, review);
        (self.send(&Caller::own(), review, OnFailure::GoOn).await).map(Answer::of)
    }

    pub async fn user(&self, caller: &Caller) -> Result<Identity> {
        let review = (USER_REVIEWS, json!({}));
        let (_, status) = self.send(caller, review, OnFailure::GoOn).await?;
        let user = UserInfo::deserialize(&status["userInfo"]).map_err(|_| unavailable())?;
        Ok(Identity::new(user, Verification::Review))
    }

    /// The status of a review of the proxy's own rules in `namespace`.
    pub async fn rules(&self, namespace: &str) -> Result<Value> {
        let review = (RULES_REVIEWS, json!({"spec": {"namespace": namespace}}));
        Ok(self.send(&Caller::own(), review, OnFailure::GoOn).await?.1)
    }

    /// Lets the caller's reads do without access reviews for a moment.
    pub async fn pause(&self, caller: &Caller) {
        (self.paused.insert((caller.fingerprint, ACCESS_REVIEWS), ())).await;
    }

    pub fn is_paused(&self, caller: &Caller) -> bool {
        (self.paused).contains_key(&(caller.fingerprint, ACCESS_REVIEWS))
    }

    /// When the review was sent, and its status.
    async fn send(
        &self,
        caller: &Caller,
        (path, review): (&'static str, Value),
        on_failure: OnFailure,
    ) -> Result<(Instant, Value)> {
        let kind = (caller.fingerprint, path);
        if on_failure == OnFailure::GoOn && self.paused.contains_key(&kind) {
            return Err(unavailable());
        }
        let exchange = async {
            let mut seat = Some(self.enter(None, caller).await);
            let (sent, mut reply) = (Instant::now(), pin!(self.post(caller, path, &review)));
            // One slow moment makes a probe find nothing, so it is repeated while the review hangs.
            loop {
                if let Ok(reply) = timeout(SLOW, &mut reply).await {
                    return Ok::<_, UpstreamError>((sent, reply?));
                }
                // A caller can make its own reviews hang, and must not keep the others' waiting.
                drop(seat.take());
                self.probe();
            }
        };
        let (sent, reply) = self.in_time(exchange, on_failure).await??;
        if reply.status.is_server_error() {
            self.probe();
        }
        if !reply.status.is_success() {
            self.paused.insert(kind, ()).await;
        }
        if reply.status == 401 {
            self.pause(caller).await;
        }
        let mut review: Value = reply.success()?.json()?;
        Ok((
            sent,
            review
                .get_mut("status")
                .map(Value::take)
                .unwrap_or_default(),
        ))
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
