//! Whether a caller may do something, for as few reviews as that takes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use moka::future::Cache;
use parking_lot::Mutex;

use super::decisions::{Decisions, Key, MAX_KEPT};
use super::reviews::OnFailure;
use super::sharing::Unshared;
use super::{
    Attributes, AuthError, Authenticator, AuthorizationArgs, Caller, Fingerprint, KEEP,
    impersonation,
};
use crate::memory::expiring;
use crate::resource::Registry;
use crate::upstream::Result;

/// What the apiserver has denied is not reviewed again for a read for this long.
const KEEP_DENIAL: Duration = Duration::from_secs(30);
/// A request waits this long for the proofs that a shared decision needs. Then it is reviewed.
const MAX_WAIT_FOR_PROOFS: Duration = Duration::from_secs(5);
/// A scope is reviewed for the read that is different from this many before it. A caller with
/// fewer would pay more for that than for exact reviews.
const EXACT_REVIEWS: usize = 2;
/// Each `Impersonate-*` header needs a review, and a request may have hundreds. A read that needs
/// more than this many is forwarded, and the next one goes on from there.
const IMPERSONATION_REVIEWS_PER_READ: usize = 4;

/// No request is refused by a kept denial. It goes on to the apiserver, and so the brief 403s of
/// one that is starting up leave no trace.
pub struct Authorizer {
    pub authenticator: Arc<Authenticator>,
    pub(super) decisions: Decisions,
    pub(super) denials: Cache<Key, ()>,
    /// By scope, the first few different reads in the time that a decision lasts.
    reads: Cache<Key, Arc<Mutex<Vec<Fingerprint>>>>,
}

impl Authorizer {
    pub fn new(
        args: &AuthorizationArgs,
        authenticator: Arc<Authenticator>,
        registry: Arc<Registry>,
    ) -> Arc<Self> {
        Arc::new(Self {
            decisions: Decisions::new(args, authenticator.clone(), registry),
            denials: expiring(MAX_KEPT, KEEP_DENIAL),
            reads: expiring(MAX_KEPT, KEEP),
            authenticator,
        })
    }

    /// Runs for ever.
    pub async fn run(self: Arc<Self>) {
        tokio::join!(
            self.decisions.rbac.watch(),
            self.decisions.check_samples(),
            self.decisions.sharing.check_statement(),
            self.renew_for_outage()
        );
    }

    /// Has [`why_unshared`](Self::why_unshared) go by the chain of authorizers as it is now.
    pub async fn check_chain(self: Arc<Self>) {
        self.decisions.sharing.chain().await;
    }

    /// `None` while decisions are shared among a user's credentials.
    pub fn why_unshared(&self) -> Option<Unshared> {
        self.decisions
            .sharing
            .why_unshared(self.decisions.rbac.is_watched())
    }

    /// Whether a review for `caller` is likely to serve others too.
    pub fn shares_with(&self, caller: &Caller) -> bool {
        self.decisions.sharing.count(caller)
            && matches!(self.why_unshared(), None | Some(Unshared::UnknownChain))
    }

    /// Whether the apiserver says yes. An error is its refusal to say, such as a 401.
    pub async fn allows(&self, caller: &Caller, asked: &Attributes<'_>) -> Result<bool> {
        Ok(self.can_be_reviewed(caller, OnFailure::Fail).await?
            && self.decide(caller, asked, OnFailure::Fail).await?)
    }

    /// Whether the cache may answer a get, a list or a watch. After no or an error, it is forwarded.
    pub async fn allows_read(&self, caller: &Caller, read: &Attributes<'_>) -> Result<bool> {
        let is_allowed = self.can_be_reviewed(caller, OnFailure::GoOn).await?
            && self.decide(caller, read, OnFailure::GoOn).await?;
        if is_allowed {
            self.keep_for_outage(caller, read).await;
        }
        Ok(is_allowed)
    }

    /// As [`allows`](Self::allows), with a 403 for no.
    pub async fn require(&self, caller: &Caller, asked: &Attributes<'_>) -> Result<(), AuthError> {
        if self.allows(caller, asked).await? {
            return Ok(());
        }
        let name = self.authenticator.name(caller).await;
        Err(asked.denied(&name.unwrap_or_default()))
    }

    /// A review shows that a token may impersonate for creating that review. That says the same of
    /// any other request only with the unconstrained verb `impersonate` (KEP 5284). Callers with a
    /// certificate were held to that verb as they were authenticated.
    async fn can_be_reviewed(&self, caller: &Caller, on_failure: OnFailure) -> Result<bool> {
        let Some(impersonator) =
            (caller.impersonator.as_deref()).filter(|it| !it.credentials.is_own)
        else {
            return Ok(true);
        };
        let Ok(needed) = impersonation::needed_rights(&caller.credentials.headers) else {
            return Ok(false);
        };
        let reviews = &self.authenticator.reviews;
        if on_failure == OnFailure::GoOn && reviews.is_paused(caller) {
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
            if !Box::pin(self.decide(impersonator, &right, on_failure)).await? {
                reviews.pause(caller).await;
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether a decision that is at hand allows it.
    pub async fn has_allowed(&self, caller: &Caller, asked: &Attributes<'_>) -> bool {
        self.is_covered(caller, asked, Instant::now() + MAX_WAIT_FOR_PROOFS)
            .await
    }

    async fn is_covered(&self, caller: &Caller, asked: &Attributes<'_>, deadline: Instant) -> bool {
        let Some(max_age) = caller.stale_if_error else {
            return self.decisions.is_covered(caller, asked, deadline).await;
        };
        // A decision's age counts until the outage began, since it could not be renewed after that.
        let availability = (self.decisions.registry.services.upstream.outage).availability();
        let down_for = availability
            .down_since
            .map_or(Duration::ZERO, |it| it.elapsed());
        Box::pin((self.decisions).outlasts_outage(caller, asked, [max_age + down_for, max_age]))
            .await
    }

    /// Records that the apiserver allowed this very request, which was `sent` as the caller's.
    pub async fn record_allowed(&self, caller: &Caller, asked: &Attributes<'_>, sent: Instant) {
        let key = (caller.fingerprint, asked.fingerprint());
        self.decisions.record(key, sent).await;
        self.denials.invalidate(&key).await;
        self.keep_for_outage(caller, asked).await;
    }

    /// Records that the apiserver refused this read, so that the next one costs it no review.
    pub async fn record_denied(&self, caller: &Caller, read: &Attributes<'_>) {
        self.decisions.forget(caller, read).await;
        (self
            .denials
            .insert((caller.fingerprint, read.fingerprint()), ()))
        .await;
    }

    async fn decide(
        &self,
        caller: &Caller,
        asked: &Attributes<'_>,
        on_failure: OnFailure,
    ) -> Result<bool> {
        let deadline = Instant::now() + MAX_WAIT_FOR_PROOFS;
        let is_covered = || self.is_covered(caller, asked, deadline);
        Ok(is_covered().await
            || (caller.stale_if_error.is_none()
                && Box::pin(self.review(caller, asked, on_failure, is_covered)).await?))
    }

    /// Asks the apiserver, unless those of its user who came first have brought a decision.
    pub(super) async fn review<F: Future<Output = bool>>(
        &self,
        caller: &Caller,
        asked: &Attributes<'_>,
        on_failure: OnFailure,
        is_covered: impl Fn() -> F,
    ) -> Result<bool> {
        let key = (caller.fingerprint, asked.fingerprint());
        if on_failure == OnFailure::GoOn && self.denials.contains_key(&key) {
            return Ok(false);
        }
        let reviews = &self.authenticator.reviews;
        let _turn = reviews.turn_of(caller, on_failure).await?;
        Ok(is_covered().await
            || self.review_scopes(caller, asked, on_failure).await?
            || (self.decisions.review(caller, asked, on_failure).await?).is_some())
    }

    /// Asks about the whole cluster and then the namespace, once there have been enough reads there.
    async fn review_scopes(
        &self,
        caller: &Caller,
        read: &Attributes<'_>,
        on_failure: OnFailure,
    ) -> Result<bool> {
        let identity = caller
            .identity
            .as_ref()
            .filter(|_| self.decisions.sharing.count(caller));
        let reader = identity.map_or(caller.fingerprint, |it| it.subject);
        for scope in read.scopes() {
            let key = (reader, scope.fingerprint());
            let reads = self.reads.entry(key).or_default().await.into_value();
            let is_worthwhile = {
                let (mut reads, read) = (reads.lock(), read.fingerprint());
                if reads.len() <= EXACT_REVIEWS && !reads.contains(&read) {
                    reads.push(read);
                }
                reads.len() > EXACT_REVIEWS
            };
            if !is_worthwhile
                || self.denials.contains_key(&key)
                || !self.decisions.sharing.is_trusted()
                || !self.decisions.sharing.chain().await.lets_rbac_decide()
            {
                continue;
            }
            match self.decisions.review(caller, &scope, on_failure).await? {
                Some(decision) if self.decisions.covers(&decision, &scope, read).await => {
                    return Ok(true);
                }
                // The event of a new binding may be on its way.
                Some(decision) if decision.grant.is_some() && self.decisions.rbac.is_watched() => {}
                _ => self.denials.insert(key, ()).await,
            }
        }
        Ok(false)
    }
}
