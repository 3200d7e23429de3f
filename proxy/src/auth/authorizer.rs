//! The apiserver's decisions about callers, and for whom and how long each holds.
//!
//! - A decision holds for its own credential and request for [`KEEP`], or until RBAC revokes it.
//! - Where nothing before RBAC can deny, one about a whole scope covers every read in it.
//! - There, one that RBAC made also holds for the user's other credentials, until its grant ends.

use std::sync::Arc;
use std::time::{Duration, Instant};

use moka::future::Cache;
use parking_lot::Mutex;
use tokio::time::timeout_at;

use super::chain::{AuthorizationArgs, Chain};
use super::rbac::{CheckedGrant, Rbac};
use super::reviews::OnFailure;
use super::samples::Samples;
use super::sharing::{Sharing, Unshared};
use super::stores::Reader;
use super::{Attributes, AuthError, Authenticator, Caller, Fingerprint, KEEP, impersonation};
use crate::memory::expiring;
use crate::resource::{Forwarded, Registry};
use crate::upstream::{AUTHORIZER_LAG, Result, UpstreamError};

/// While RBAC is not watched, or has just changed and the apiserver's authorizer may lag.
const KEEP_BRIEFLY: Duration = Duration::from_millis(500);
/// What the apiserver has denied is not reviewed again for a read for this long.
const KEEP_DENIAL: Duration = Duration::from_secs(30);
/// A shared decision that nobody uses for this long is forgotten.
const KEEP_UNUSED: Duration = Duration::from_secs(3600);
/// A request waits this long for the proofs that a shared decision needs. Then it is reviewed.
const MAX_WAIT_FOR_PROOFS: Duration = Duration::from_secs(5);
const MAX_KEPT: u64 = 50_000;
/// A scope is reviewed for the read that is different from this many before it. A caller with
/// fewer would pay more for that than for exact reviews.
const EXACT_REVIEWS: usize = 2;
/// Each `Impersonate-*` header needs a review, and a request may have hundreds. A read that needs
/// more than this many is forwarded, and the next one goes on from there.
const IMPERSONATION_REVIEWS_PER_READ: usize = 4;

/// Stands for a credential or a subject of RBAC, and for what it asks.
type Key = (Fingerprint, Fingerprint);

/// That the apiserver has allowed something.
struct Decision {
    sent: Instant,
    keep: Duration,
    /// `None` if RBAC did not allow it, or the apiserver did not say so.
    grant: Option<CheckedGrant>,
}

/// No request is refused by a kept denial. It goes on to the apiserver, and so the brief 403s of
/// one that is starting up leave no trace.
pub struct Authorizer {
    pub authenticator: Arc<Authenticator>,
    pub(super) registry: Arc<Registry>,
    pub(super) sharing: Sharing,
    pub(super) samples: Samples,
    rbac: Rbac,
    by_credential: Cache<Key, Arc<Decision>>,
    by_subject: Cache<Key, Arc<Decision>>,
    denials: Cache<Key, ()>,
    /// By scope, the first few different reads in the time that a decision lasts.
    reads: Cache<Key, Arc<Mutex<Vec<Fingerprint>>>>,
}

impl Authorizer {
    pub fn new(
        args: &AuthorizationArgs,
        authenticator: Arc<Authenticator>,
        registry: Arc<Registry>,
    ) -> Arc<Self> {
        let by_subject = Cache::builder().time_to_idle(KEEP_UNUSED);
        Arc::new(Self {
            sharing: Sharing::new(
                args,
                registry.services.clone(),
                authenticator.reviews.clone(),
            ),
            samples: Samples::default(),
            rbac: Rbac::new(registry.clone()),
            by_credential: expiring(MAX_KEPT, KEEP),
            by_subject: by_subject.max_capacity(MAX_KEPT).build(),
            denials: expiring(MAX_KEPT, KEEP_DENIAL),
            reads: expiring(MAX_KEPT, KEEP),
            authenticator,
            registry,
        })
    }

    /// Runs for ever.
    pub async fn run(self: Arc<Self>) {
        tokio::join!(
            self.rbac.watch(),
            self.check_samples(),
            self.sharing.check_statement()
        );
    }

    /// Has [`why_unshared`](Self::why_unshared) go by the chain of authorizers as it is now.
    pub async fn check_chain(self: Arc<Self>) {
        self.sharing.chain().await;
    }

    /// `None` while decisions are shared among a user's credentials.
    pub fn why_unshared(&self) -> Option<Unshared> {
        self.sharing.why_unshared(self.rbac.is_watched())
    }

    /// Whether a review for `caller` is likely to serve others too.
    pub fn shares_with(&self, caller: &Caller) -> bool {
        self.sharing.count(caller)
            && matches!(self.why_unshared(), None | Some(Unshared::UnknownChain))
    }

    /// Whether the apiserver says yes. An error is its refusal to say, such as a 401.
    pub async fn allows(&self, caller: &Caller, asked: &Attributes<'_>) -> Result<bool> {
        Ok(self.can_be_reviewed(caller, OnFailure::Fail).await?
            && self.decide(caller, asked, OnFailure::Fail).await?)
    }

    /// Whether the cache may answer a get, a list or a watch. After no or an error, it is forwarded.
    pub async fn allows_read(&self, caller: &Caller, read: &Attributes<'_>) -> Result<bool> {
        Ok(self.can_be_reviewed(caller, OnFailure::GoOn).await?
            && self.decide(caller, read, OnFailure::GoOn).await?)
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
        let deadline = Instant::now() + MAX_WAIT_FOR_PROOFS;
        self.is_covered(caller, asked, deadline).await
    }

    /// Records that the apiserver allowed this very request, which was `sent` as the caller's.
    pub async fn record_allowed(&self, caller: &Caller, asked: &Attributes<'_>, sent: Instant) {
        let key = (caller.fingerprint, asked.fingerprint());
        self.by_credential
            .insert(key, self.decision(sent, None))
            .await;
        self.denials.invalidate(&key).await;
    }

    /// Records that the apiserver refused this read, so that the next one costs it no review.
    pub async fn record_denied(&self, caller: &Caller, read: &Attributes<'_>) {
        self.denials
            .insert((caller.fingerprint, read.fingerprint()), ())
            .await;
    }

    async fn decide(
        &self,
        caller: &Caller,
        asked: &Attributes<'_>,
        on_failure: OnFailure,
    ) -> Result<bool> {
        let deadline = Instant::now() + MAX_WAIT_FOR_PROOFS;
        if self.is_covered(caller, asked, deadline).await {
            return Ok(true);
        }
        let review = async {
            let key = (caller.fingerprint, asked.fingerprint());
            if on_failure == OnFailure::GoOn && self.denials.contains_key(&key) {
                return Ok(false);
            }
            let _turn = self
                .authenticator
                .reviews
                .turn_of(caller, on_failure)
                .await?;
            // Those of its user who came first may have brought a decision.
            Ok(self.is_covered(caller, asked, deadline).await
                || self.review_scopes(caller, asked, on_failure).await?
                || self.review(caller, asked, on_failure).await?.is_some())
        };
        Box::pin(review).await
    }

    async fn is_covered(&self, caller: &Caller, asked: &Attributes<'_>, deadline: Instant) -> bool {
        let (is_crowd, is_trusted) = (self.sharing.count(caller), self.sharing.is_trusted());
        if self.kept(caller, asked).await.is_some() {
            return true;
        }
        for scope in asked.scopes().filter(|_| is_trusted) {
            if let Some(decision) = self.kept(caller, &scope).await
                && self.covers(&decision, &scope, asked).await
            {
                return true;
            }
        }
        let grant = || Box::pin(self.shared_grant(caller, asked, Forwarded::Object));
        let is_shared = is_crowd
            && is_trusted
            && matches!(timeout_at(deadline.into(), grant()).await, Ok(Some(_)));
        if is_shared {
            self.registry.services.metrics.shared_decisions.inc();
            self.samples.offer(caller, asked);
        }
        is_shared
    }

    /// The decision for this very credential and request, if it still holds.
    async fn kept(&self, caller: &Caller, asked: &Attributes<'_>) -> Option<Arc<Decision>> {
        let key = (caller.fingerprint, asked.fingerprint());
        let decision = self.by_credential.get(&key).await?;
        // The right to impersonate may have been granted anywhere.
        let namespace = caller.impersonator.is_none().then_some(asked.namespace);
        let (sent, age) = (decision.sent, decision.sent.elapsed());
        let is_newer =
            |change| sent > change + AUTHORIZER_LAG || (sent > change && age < KEEP_BRIEFLY);
        if age < decision.keep
            && (self.rbac.last_change(namespace).is_none_or(is_newer)
                || self.is_granted(&decision, asked))
        {
            return Some(decision);
        }
        self.by_credential.invalidate(&key).await;
        None
    }

    fn is_granted(&self, decision: &Decision, asked: &Attributes<'_>) -> bool {
        (decision.grant.as_ref()).is_some_and(|it| self.rbac.check(it, asked).is_some())
    }

    /// A webhook can deny single names or selectors, and allow all but some. ABAC can allow the
    /// cluster's scope and no namespace.
    async fn covers(
        &self,
        decision: &Decision,
        scope: &Attributes<'_>,
        read: &Attributes<'_>,
    ) -> bool {
        match self.sharing.chain().await {
            Chain::NoWebhook if scope.namespace == read.namespace => true,
            chain => chain.lets_rbac_decide() && self.is_granted(decision, scope),
        }
    }

    /// The versions of the binding and the role by which any of the user's credentials was allowed
    /// this. All that it rests on has been shown within [`KEEP`]. `otherwise` limits a proof's cost.
    pub(super) async fn shared_grant(
        &self,
        caller: &Caller,
        asked: &Attributes<'_>,
        otherwise: Forwarded,
    ) -> Option<[u64; 2]> {
        let (identity, registry) = (caller.identity.as_ref()?, &self.registry);
        let reader = Reader {
            registry,
            caller,
            otherwise,
        };
        for scope in asked.scopes().chain([*asked]) {
            let key = (identity.subject, scope.fingerprint());
            let decision = self.by_subject.get(&key).await;
            let Some(decision) = decision.filter(|it| self.is_granted(it, &scope)) else {
                continue;
            };
            let grant = decision.grant.as_ref()?;
            let is_proven = self.sharing.chain().await.lets_rbac_decide()
                && (decision.sent.elapsed() < KEEP
                    || self.rbac.is_proven(reader, &grant.grant).await)
                && self.authenticator.is_current(reader, identity).await;
            // A proof may have brought the change that ends it.
            return self.rbac.check(grant, &scope).filter(|_| is_proven);
        }
        None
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
            .filter(|_| self.sharing.count(caller));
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
                || !self.sharing.is_trusted()
                || !self.sharing.chain().await.lets_rbac_decide()
            {
                continue;
            }
            match self.review(caller, &scope, on_failure).await? {
                Some(decision) if self.covers(&decision, &scope, read).await => return Ok(true),
                // The event of a new binding may be on its way.
                Some(decision) if decision.grant.is_some() && self.rbac.is_watched() => {}
                _ => self.denials.insert(key, ()).await,
            }
        }
        Ok(false)
    }

    /// One new decision for all who ask the same with one credential. `None` is a denial.
    async fn review(
        &self,
        caller: &Caller,
        asked: &Attributes<'_>,
        on_failure: OnFailure,
    ) -> Result<Option<Arc<Decision>>> {
        let (arrived, question) = (Instant::now(), asked.fingerprint());
        let review = async || {
            let answer = self.authenticator.reviews.access(caller, asked, on_failure);
            let answer = answer.await.map_err(Some)?;
            if !answer.is_allowed {
                return Err(None::<UpstreamError>);
            }
            // Whoever impersonates needs that right too.
            let grant = answer.grant.filter(|_| caller.impersonator.is_none());
            let granted = caller.identity.as_ref().zip(grant.as_ref());
            let subject =
                granted.and_then(|(it, grant)| grant.is_for(&it.user).then_some(it.subject));
            let decision = self.decision(answer.sent, grant.map(Into::into));
            if let Some(subject) = subject {
                self.by_subject
                    .insert((subject, question), decision.clone())
                    .await;
            }
            Ok(decision)
        };
        loop {
            let joined = self
                .by_credential
                .try_get_with((caller.fingerprint, question), review());
            match Box::pin(joined).await.map_err(Arc::unwrap_or_clone) {
                Ok(decision) if decision.sent >= arrived => return Ok(Some(decision)),
                Err(error) => return error.map_or(Ok(None), Err),
                Ok(_) => {}
            }
            // A review that was under way may predate a revocation, and is then judged as if kept.
            if let Some(decision) = self.kept(caller, asked).await {
                return Ok(Some(decision));
            }
        }
    }

    fn decision(&self, sent: Instant, grant: Option<CheckedGrant>) -> Arc<Decision> {
        let keep = if self.rbac.is_watched() {
            KEEP
        } else {
            KEEP_BRIEFLY
        };
        Arc::new(Decision { sent, keep, grant })
    }
}
