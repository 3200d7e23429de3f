//! The apiserver's answers about callers, kept for a few seconds or until RBAC revokes them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use moka::future::Cache;
use serde_json::{Value, json};

use super::rbac::{Rbac, User};
use super::reviews::{OnFailure, Reviews};
use super::widening::{AuthorizationArgs, Widening};
use super::{Attributes, AuthError, Caller, Fingerprint, impersonation};
use crate::memory::expiring;
use crate::services::Services;
use crate::upstream::{Result, UpstreamError};

/// Counted from when the question was sent, so any revocation takes hold within 10 s.
pub(super) const KEEP: Duration = Duration::from_secs(9);
/// While RBAC is not watched, or has just changed and the apiserver's authorizer may lag.
const KEEP_BRIEFLY: Duration = Duration::from_millis(500);
/// A caller who is refused a whole scope is reviewed request by request for this long.
const KEEP_WIDE_DENIAL: Duration = Duration::from_secs(30);
/// Whom a credential stands for hardly ever changes, and grants nothing here.
const KEEP_USER: Duration = Duration::from_secs(300);
const MAX_KEPT: u64 = 100_000;
/// Each `Impersonate-*` header needs a review, and a request may have hundreds. A read that needs
/// more than this many is forwarded, and the next one goes on from there.
const IMPERSONATION_REVIEWS_PER_READ: usize = 4;

/// Whether a decision is about one request, or about every request of its verb in its scope.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Breadth {
    Exact,
    /// As `Exact`, for a read that was denied. The next one is forwarded without a review.
    Denied,
    /// Lists or watches that name no object. A rule can allow just these, by listing the empty name.
    Unnamed,
    /// Requests for one object, whatever its name.
    AnyName,
}

#[derive(Clone, Copy)]
struct Decision {
    is_allowed: bool,
    sent: Instant,
    keep: Duration,
}

/// No request is refused by a kept denial. It goes on to the apiserver, and so the brief 403s of
/// one that is starting up leave no trace.
pub struct Authorizer {
    pub(super) reviews: Reviews,
    pub(super) widening: Widening,
    rbac: Arc<Rbac>,
    decisions: Cache<Fingerprint, Decision>,
    users: Cache<Fingerprint, (Instant, Arc<Value>)>,
}

impl Authorizer {
    pub fn new(args: &AuthorizationArgs, rbac: Arc<Rbac>, services: Arc<Services>) -> Self {
        Self {
            reviews: Reviews::new(services),
            widening: Widening::new(args),
            rbac,
            decisions: expiring(MAX_KEPT, KEEP_WIDE_DENIAL),
            users: expiring(MAX_KEPT / 5, KEEP_USER),
        }
    }

    /// Whether the apiserver says yes. An error is its refusal to say, such as a 401.
    pub async fn allows(&self, caller: &Caller, attributes: &Attributes<'_>) -> Result<bool> {
        Ok(self.can_be_reviewed(caller, OnFailure::Fail).await?
            && self
                .decide(caller, attributes, Breadth::Exact, OnFailure::Fail)
                .await?)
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
        let name = self.user_name(caller).await;
        Err(attributes.denied(&name.unwrap_or_default()))
    }

    /// A review shows that a token may impersonate for creating that review. That says the same of
    /// any other request only with the unconstrained verb `impersonate` (KEP 5284). Callers with a
    /// certificate were held to that verb as they were authenticated.
    pub(super) async fn can_be_reviewed(
        &self,
        caller: &Caller,
        on_failure: OnFailure,
    ) -> Result<bool> {
        let Some(impersonator) =
            (caller.impersonator.as_deref()).filter(|it| !it.credentials.is_own)
        else {
            return Ok(true);
        };
        let Ok(needed) = impersonation::needed_rights(&caller.credentials.headers) else {
            return Ok(false);
        };
        if on_failure == OnFailure::GoOn && self.reviews.is_paused(caller) {
            return Ok(false);
        }
        let mut reviewed = 0;
        for right in &needed {
            let right = right.attributes();
            if Box::pin(self.has_allowed(impersonator, &right)).await {
                continue;
            }
            if on_failure == OnFailure::GoOn && reviewed == IMPERSONATION_REVIEWS_PER_READ {
                return Ok(false);
            }
            reviewed += 1;
            if !Box::pin(self.decide(impersonator, &right, Breadth::Exact, on_failure)).await? {
                self.reviews.pause(caller).await;
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether a decision that is at hand allows it.
    pub async fn has_allowed(&self, caller: &Caller, attributes: &Attributes<'_>) -> bool {
        self.kept(caller, attributes, Breadth::Exact).await == Some(true)
    }

    /// Records that the apiserver allowed this very request, which was `sent` as the caller's.
    pub async fn record_allowed(
        &self,
        caller: &Caller,
        attributes: &Attributes<'_>,
        sent: Instant,
    ) {
        let key = |breadth| attributes.key(caller, breadth);
        let decision = self.decision(true, sent, Breadth::Exact);
        self.decisions.insert(key(Breadth::Exact), decision).await;
        self.decisions.invalidate(&key(Breadth::Denied)).await;
    }

    /// Records that the apiserver refused this read, so that the next one costs it no review.
    pub async fn record_denied(&self, caller: &Caller, read: &Attributes<'_>) {
        let decision = self.decision(false, Instant::now(), Breadth::Denied);
        let key = read.key(caller, Breadth::Denied);
        self.decisions.insert(key, decision).await;
    }

    pub(super) async fn kept(
        &self,
        caller: &Caller,
        attributes: &Attributes<'_>,
        breadth: Breadth,
    ) -> Option<bool> {
        let key = attributes.key(caller, breadth);
        let decision = self.decisions.get(&key).await?;
        if self.holds(decision, caller, attributes).await {
            return Some(decision.is_allowed);
        }
        self.decisions.invalidate(&key).await;
        None
    }

    /// The kept decision, or else one new decision for all who ask at the same time.
    pub(super) async fn decide(
        &self,
        caller: &Caller,
        attributes: &Attributes<'_>,
        breadth: Breadth,
        on_failure: OnFailure,
    ) -> Result<bool> {
        let arrived = Instant::now();
        loop {
            if let Some(is_allowed) = self.kept(caller, attributes, breadth).await {
                return Ok(is_allowed);
            }
            let review = async {
                let (sent, is_allowed) = match breadth {
                    Breadth::Exact | Breadth::Denied | Breadth::Unnamed => {
                        self.reviews.access(caller, attributes, on_failure).await?
                    }
                    Breadth::AnyName => self.review_any_name(caller, attributes).await?,
                };
                Ok::<_, UpstreamError>(self.decision(is_allowed, sent, breadth))
            };
            let shared = self
                .decisions
                .try_get_with(attributes.key(caller, breadth), review);
            let decision = Box::pin(shared).await.map_err(Arc::unwrap_or_clone)?;
            // A review that was under way may predate a revocation, and is then judged as if kept.
            if decision.sent >= arrived || !decision.is_allowed {
                return Ok(decision.is_allowed);
            }
        }
    }

    fn decision(&self, is_allowed: bool, sent: Instant, breadth: Breadth) -> Decision {
        let keep = match (is_allowed, breadth) {
            (true, _) if self.rbac.is_watched() => KEEP,
            (true, _) => KEEP_BRIEFLY,
            (false, Breadth::Exact) => Duration::ZERO,
            (false, _) => KEEP_WIDE_DENIAL,
        };
        Decision {
            is_allowed,
            sent,
            keep,
        }
    }

    async fn holds(
        &self,
        decision: Decision,
        caller: &Caller,
        attributes: &Attributes<'_>,
    ) -> bool {
        let age = decision.sent.elapsed();
        if age >= decision.keep || !decision.is_allowed {
            return age < decision.keep;
        }
        let mut revocations = self.rbac.revocations_that_may_postdate(decision.sent);
        revocations.retain(|it| it.at >= decision.sent || age >= KEEP_BRIEFLY);
        // Its right to impersonate may have been granted anywhere.
        if caller.impersonator.is_some() {
            return revocations.is_empty();
        }
        revocations.retain(|it| it.concerns(attributes));
        if revocations.is_empty() || revocations.iter().any(|it| it.is_for_everyone()) {
            return revocations.is_empty();
        }
        let user = Box::pin(self.subject(caller)).await;
        user.is_some_and(|user| !revocations.iter().any(|it| it.is_for(&user)))
    }

    /// Who RBAC takes the caller for. A token's claims do not tell: the apiserver may map those of
    /// another cluster's ServiceAccount to any name and groups.
    async fn subject(&self, caller: &Caller) -> Option<User> {
        if let Some(user) = caller.impersonated_user() {
            return Some(user);
        }
        let info = self.user_info(caller, KEEP_USER).await?;
        serde_json::from_value((*info).clone()).ok()
    }

    /// The caller's name, unverified if their credential states it. `None` if nobody will say.
    pub async fn user_name(&self, caller: &Caller) -> Option<String> {
        match caller.stated_name() {
            Some(name) => Some(name),
            None => Some(self.subject(caller).await?.username),
        }
    }

    /// The caller's `UserInfo`, as the apiserver gave it within `max_age`.
    pub async fn user_info(&self, caller: &Caller, max_age: Duration) -> Option<Arc<Value>> {
        if caller.is_anonymous() {
            let groups = ["system:unauthenticated"];
            return Some(json!({"username": "system:anonymous", "groups": groups}).into());
        }
        let kept = self.users.get(&caller.identity).await;
        let (_, info) = match kept.filter(|(since, _)| since.elapsed() < max_age) {
            Some(kept) => kept,
            None => {
                self.users.invalidate(&caller.identity).await;
                let review = async {
                    let since = Instant::now();
                    let info = self.reviews.user(caller, OnFailure::GoOn).await.ok()?;
                    Some((since, Arc::new(info)))
                };
                Box::pin(self.users.optionally_get_with(caller.identity, review)).await?
            }
        };
        Some(info)
    }
}
