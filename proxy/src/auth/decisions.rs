//! What the apiserver has allowed, and for whom and how long each decision holds.
//!
//! - A decision holds for its own credential and request for [`KEEP`], or until RBAC revokes it.
//! - Where nothing before RBAC can deny, one about a whole scope covers every read in it.
//! - There, one that RBAC made also holds for the user's other credentials, until its grant ends.
//! - In an outage, such a shared one holds by the last state of RBAC, and any other for a limited time.

use std::sync::Arc;
use std::time::{Duration, Instant};

use moka::future::Cache;
use moka::policy::EvictionPolicy;
use tokio::time::timeout_at;

use super::authenticator::Standing;
use super::chain::{AuthorizationArgs, Chain};
use super::rbac::{CheckedGrant, Rbac};
use super::reviews::{Answer, OnFailure};
use super::samples::Samples;
use super::sharing::Sharing;
use super::stores::Reader;
use super::{Attributes, Authenticator, Caller, Fingerprint, Identity, KEEP};
use crate::memory::expiring;
use crate::resource::{Forwarded, Registry};
use crate::upstream::{AUTHORIZER_LAG, Result, UpstreamError};

/// While RBAC is not watched, or has just changed and the apiserver's authorizer may lag.
const KEEP_BRIEFLY: Duration = Duration::from_millis(500);
pub(super) const MAX_KEPT: u64 = 50_000;

/// Stands for a credential or a subject of RBAC, and for what it asks.
pub(super) type Key = (Fingerprint, Fingerprint);

/// That the apiserver has allowed something.
pub(super) struct Decision {
    sent: Instant,
    keep: Duration,
    /// `None` if RBAC did not allow it, or the apiserver did not say so.
    pub grant: Option<CheckedGrant>,
}

pub(super) struct Decisions {
    pub authenticator: Arc<Authenticator>,
    pub registry: Arc<Registry>,
    pub sharing: Sharing,
    pub samples: Samples,
    pub rbac: Rbac,
    by_credential: Cache<Key, Arc<Decision>>,
    by_subject: Cache<Key, Arc<Decision>>,
    /// With `cache.staleIfError`, the last review of each request by each credential.
    for_outage: Cache<Key, Arc<Decision>>,
}

impl Decisions {
    pub fn new(
        args: &AuthorizationArgs,
        authenticator: Arc<Authenticator>,
        registry: Arc<Registry>,
    ) -> Self {
        let (services, reviews) = (registry.services.clone(), authenticator.reviews.clone());
        // An informer lists once, and may not do so again for weeks.
        let lasting = || {
            Cache::builder()
                .eviction_policy(EvictionPolicy::lru())
                .max_capacity(MAX_KEPT)
                .build()
        };
        Self {
            sharing: Sharing::new(args, services, reviews),
            samples: Samples::default(),
            rbac: Rbac::new(registry.clone()),
            by_credential: expiring(MAX_KEPT, KEEP),
            by_subject: lasting(),
            for_outage: lasting(),
            authenticator,
            registry,
        }
    }

    /// Records a decision that came with no reason.
    pub async fn record(&self, key: Key, sent: Instant) {
        self.by_credential
            .insert(key, self.decision(sent, None))
            .await;
    }

    /// Has the next [`review`](Self::review) ask, although the apiserver has just allowed the request.
    pub async fn forget_recorded(&self, caller: &Caller, asked: &Attributes<'_>) {
        (self
            .by_credential
            .invalidate(&(caller.fingerprint, asked.fingerprint())))
        .await;
    }

    /// Whether one of them allows it. It waits for the proofs that this takes until `deadline`.
    pub async fn is_covered(
        &self,
        caller: &Caller,
        asked: &Attributes<'_>,
        deadline: Instant,
    ) -> bool {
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
    pub async fn covers(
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
    pub async fn shared_grant(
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

    /// Whether one of them would allow it in an outage, by stores that were proven within `stale_if_error`.
    ///
    /// A decision also shows that its credential was good, and whom it stood for. So it must be
    /// younger than `max_age`, unless those stores show that much, and RBAC's allow too.
    pub async fn outlasts_outage(
        &self,
        caller: &Caller,
        asked: &Attributes<'_>,
        [max_age, stale_if_error]: [Duration; 2],
    ) -> bool {
        let identity = match (self.authenticator).standing(caller, &self.registry, stale_if_error) {
            Standing::Invalid => return false,
            Standing::Verified => caller.identity.as_deref(),
            Standing::Unknown => None,
        };
        let chain = match self.sharing.is_trusted() {
            true => self.sharing.last_chain(),
            false => Chain::Unknown,
        };
        let is_granted = |decision: &Decision, scope| {
            (self.rbac).check_last(decision.grant.as_ref()?, &scope, stale_if_error)
        };
        for scope in asked.scopes().chain([*asked]) {
            let question = scope.fingerprint();
            if let Some(identity) = identity.filter(|_| chain.lets_rbac_decide())
                && let Some(shared) = self.by_subject.get(&(identity.subject, question)).await
                && is_granted(&shared, scope) == Some(true)
            {
                return true;
            }
            let own = self.for_outage.get(&(caller.fingerprint, question)).await;
            let Some(own) = own.filter(|it| it.sent.elapsed() < max_age) else {
                continue;
            };
            let is_exact = scope == *asked
                || (chain == Chain::NoWebhook && scope.namespace == asked.namespace);
            if is_granted(&own, scope)
                .map_or(is_exact, |it| it && (is_exact || chain.lets_rbac_decide()))
            {
                // Its user may not have been known when it was made.
                self.share(identity, question, &own).await;
                return true;
            }
        }
        false
    }

    /// The apiserver has refused this credential's request.
    pub async fn forget(&self, caller: &Caller, asked: &Attributes<'_>) {
        for scope in asked.scopes().chain([*asked]) {
            (self
                .for_outage
                .invalidate(&(caller.fingerprint, scope.fingerprint())))
            .await;
        }
    }

    /// One new decision for all who ask the same with one credential. `None` is a denial.
    pub async fn review(
        &self,
        caller: &Caller,
        asked: &Attributes<'_>,
        on_failure: OnFailure,
    ) -> Result<Option<Arc<Decision>>> {
        let (arrived, question) = (Instant::now(), asked.fingerprint());
        let key = (caller.fingerprint, question);
        let review = async || {
            let answer = self.authenticator.reviews.access(caller, asked, on_failure);
            let answer = answer.await.map_err(Some)?;
            if !answer.is_allowed {
                self.forget(caller, asked).await;
                return Err(None::<UpstreamError>);
            }
            // Whoever impersonates needs that right too.
            let grant = answer.grant.filter(|_| caller.impersonator.is_none());
            let decision = self.decision(answer.sent, grant.map(Into::into));
            (self.share(caller.identity.as_deref(), question, &decision)).await;
            if self.registry.services.stale_if_error().is_some() {
                self.for_outage.insert(key, decision.clone()).await;
            }
            Ok(decision)
        };
        loop {
            let joined = self.by_credential.try_get_with(key, review());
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

    /// Whether a shared decision allows `user` this, for which the proxy asks if there is none.
    pub async fn review_user(&self, user: &Identity, asked: &Attributes<'_>) -> bool {
        let key = (user.subject, asked.fingerprint());
        if (self.by_subject.get(&key).await).is_some_and(|it| self.is_granted(&it, asked)) {
            return true;
        }
        let answer = self
            .authenticator
            .reviews
            .access_of(&user.user, asked)
            .await;
        let answer = answer.inspect_err(|error| tracing::warn!("cache.preauthorize: {error}"));
        let Ok(Answer {
            sent,
            is_allowed: true,
            grant: Some(grant),
        }) = answer
        else {
            return false;
        };
        let decision = self.decision(sent, Some(grant.into()));
        self.share(Some(user), key.1, &decision).await && self.is_granted(&decision, asked)
    }

    /// Keeps `decision` for all credentials of `user`, if its grant is to them. Returns whether it is.
    async fn share(
        &self,
        user: Option<&Identity>,
        question: Fingerprint,
        decision: &Arc<Decision>,
    ) -> bool {
        let user = user
            .filter(|user| (decision.grant.as_ref()).is_some_and(|it| it.grant.is_for(&user.user)));
        if let Some(user) = user {
            self.by_subject
                .insert((user.subject, question), decision.clone())
                .await;
        }
        user.is_some()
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
