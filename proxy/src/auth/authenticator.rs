//! Finding out who a request is from, at a cost that does not grow with the callers.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderValue, StatusCode};
use jiff::Timestamp;
use moka::policy::EvictionPolicy;
use moka::sync::Cache;
use parking_lot::Mutex;
use tokio::time::timeout;

use super::bearer::{bearer_token, protocol_token, remove_protocol_token, spell_scheme_plainly};
use super::caller::fingerprint_of;
use super::identity::{Identity, Verification};
use super::recent::Recent;
use super::reviews::{OnFailure, Reviews};
use super::service_accounts::ServiceAccounts;
use super::stores::Reader;
use super::token::{Token, stated_expiry};
use super::{
    AuthError, Caller, ClientCertificate, Fingerprint, KEEP, OwnToken, Result, fingerprint,
};
use crate::resource::Registry;
use crate::services::Services;
use crate::upstream::Credentials;

const MAX_CREDENTIALS: u64 = 30_000;
const FORGET_AFTER: Duration = Duration::from_secs(3600);
/// Whom a credential stands for hardly ever changes, and a name grants nothing here.
const KEEP_NAME: Duration = Duration::from_secs(600);
/// A request waits this long for the keys, and for trust in its issuer. Then it goes on unverified.
const MAX_WAIT: Duration = Duration::from_secs(1);
/// A token that the proxy cannot verify is reviewed after so many requests, which adds under 1%,
/// or after a costly one.
const REQUESTS_FOR_REVIEW: u32 = 128;

/// What is remembered of one credential.
#[derive(Default)]
pub(super) struct Credential {
    /// By its certificate or its signature.
    local: OnceLock<Arc<Identity>>,
    reviewed: Recent<Arc<Identity>>,
    /// How many of its requests have succeeded.
    accepted: AtomicU32,
    /// The apiserver has answered 401 since, so it no longer spends its user's limits.
    is_refused: AtomicBool,
    /// When it last counted as one of the callers for whom decisions are shared.
    pub counted_at: Mutex<Option<Instant>>,
}

impl Credential {
    fn identity(&self) -> Option<Arc<Identity>> {
        let local = self.local.get().filter(|it| match &it.verification {
            Verification::Signature(it) => it.has_trusted_issuer() && it.is_within_its_time(),
            _ => true,
        });
        let identity = local.cloned().or_else(|| self.reviewed.last());
        identity.filter(|_| !self.is_refused.load(Relaxed))
    }
}

pub(super) enum Standing {
    Verified,
    /// Only the apiserver can say.
    Unknown,
    /// It has expired or been refused, or what it is bound to is gone.
    Invalid,
}

pub struct Authenticator {
    services: Arc<Services>,
    pub(super) reviews: Reviews,
    own_token: Option<OwnToken>,
    pub(super) service_accounts: ServiceAccounts,
    /// Only those that have been verified or accepted, so strangers cannot fill it.
    credentials: Cache<Fingerprint, Arc<Credential>>,
}

impl Authenticator {
    pub fn new(services: Arc<Services>, own_token: Option<OwnToken>) -> Arc<Self> {
        let reviews = Reviews::new(services.clone());
        let credentials = Cache::builder().eviction_policy(EvictionPolicy::lru());
        let credentials = credentials.time_to_idle(FORGET_AFTER);
        Arc::new(Self {
            service_accounts: ServiceAccounts::new(services.clone(), reviews.clone()),
            credentials: credentials.max_capacity(MAX_CREDENTIALS).build(),
            services,
            reviews,
            own_token,
        })
    }

    /// Who a request is from, before any impersonation. No token is refused here: it goes to the
    /// apiserver with every question about it. `address` is the account of the client's IP.
    pub async fn authenticate(
        &self,
        certificate: &ClientCertificate,
        address: Fingerprint,
        headers: &mut HeaderMap,
    ) -> Result<Caller> {
        let mut credentials = Credentials::default();
        let minor_version = self.services.upstream.minor_version();
        let certified = match certificate {
            ClientCertificate::Valid(user) => user.impersonation(minor_version).zip(Some(user)),
            _ => None,
        };
        if let Some((named, user)) = certified {
            remove_protocol_token(headers);
            (credentials.is_own, credentials.headers) = (true, named);
            let key = fingerprint_of(&credentials);
            let known = self.entry(key);
            let identity = || Identity::new(user.info(minor_version), Verification::Certificate);
            known.local.get_or_init(|| identity().into());
            return Ok(identified(Caller::new(credentials, key), Some(known)));
        }
        if self.own_token.as_ref().is_some_and(|it| it.is_in(headers)) {
            remove_protocol_token(headers);
            return Ok(Caller::own());
        }
        spell_scheme_plainly(headers);
        let token = bearer_token(headers);
        if !matches!(certificate, ClientCertificate::Absent)
            && token.is_none()
            && protocol_token(headers).is_none()
        {
            return Err(AuthError::Unauthenticated);
        }
        if let Some(value) = headers.get(AUTHORIZATION) {
            let mut value = value.clone();
            value.set_sensitive(true);
            credentials.headers.push((AUTHORIZATION, value));
        }
        let Some(token) = token else {
            let key = fingerprint_of(&credentials);
            let mut caller = Caller::new(credentials, key);
            (caller.account, caller.is_new) = (address, true);
            return Ok(caller);
        };
        // A token is long, so it is hashed once where the header holds nothing else.
        let account = fingerprint([b"token", token]);
        let mut caller = Caller::new(credentials, account);
        let mut known = self.credentials.get(&account);
        let spelled = headers.get(AUTHORIZATION).map(HeaderValue::as_bytes);
        let is_bare = spelled.and_then(|it| it.strip_prefix(b"Bearer ")) == Some(token);
        let is_settled = |it: &Credential| it.is_refused.load(Relaxed) || it.identity().is_some();
        if !known.as_deref().is_some_and(is_settled) {
            drop(
                timeout(
                    MAX_WAIT,
                    Box::pin(self.verify(&caller, (token, is_bare), &mut known)),
                )
                .await,
            );
        }
        caller = identified(caller, known);
        if !is_bare {
            // A gateway may see another caller in it, so it shares only the user's limits.
            caller.fingerprint = fingerprint_of(&caller.credentials);
            caller.identity = None;
        }
        Ok(caller)
    }

    /// Records in `known` what a token's signature shows, if it is a ServiceAccount's.
    async fn verify(
        &self,
        caller: &Caller,
        (token, is_bare): (&[u8], bool),
        known: &mut Option<Arc<Credential>>,
    ) -> Option<()> {
        // One that works and cannot be verified must not cost a request each time.
        let is_accepted = (known.as_ref()).is_some_and(|it| it.accepted.load(Relaxed) > 0);
        let max_age = if is_accepted { KEEP_NAME } else { MAX_WAIT };
        if known.as_ref().is_none_or(|it| it.local.get().is_none()) {
            let token = Token::parse(token)?;
            let identity = self.service_accounts.verify(token, max_age).await?;
            let entry = self.entry(caller.fingerprint);
            known.insert(entry).local.get_or_init(|| identity.into());
        }
        let identity = known.as_ref()?.local.get()?;
        if let Verification::Signature(token) = &identity.verification
            && is_bare
            && !token.has_trusted_issuer()
            && token.is_within_its_time()
        {
            let (accounts, max_age) = (&self.service_accounts, max_age.max(KEEP));
            (accounts.confirm_issuer(caller, (identity, token), max_age)).await;
        }
        Some(())
    }

    /// Learns from the status of a reply whether the apiserver takes the caller's credential.
    pub fn note_reply(self: &Arc<Self>, caller: &Caller, status: StatusCode) {
        let caller = caller.impersonator.as_deref().unwrap_or(caller);
        if let Some(known) = caller.known.as_ref().filter(|_| status == 401) {
            known.is_refused.store(true, Relaxed);
        }
        if !status.is_success() || (caller.known.is_none() && !caller.is_unverified) {
            return;
        }
        let known = (caller.known.clone()).unwrap_or_else(|| self.entry(caller.account));
        known.is_refused.store(false, Relaxed);
        let count = known.accepted.fetch_add(1, Relaxed).saturating_add(1);
        let is_costly = (caller.credentials.share.as_ref()).is_some_and(|it| it.is_costly());
        // Until its account is its user's, that is tried again ever more seldom.
        if (is_costly || (count >= REQUESTS_FOR_REVIEW && count.is_power_of_two()))
            && caller.fingerprint == caller.account
        {
            let (authenticator, caller) = (self.clone(), caller.detached());
            let review = async move { authenticator.review(&caller, &known, KEEP_NAME).await };
            tokio::spawn(self.services.tasks.guard("identity", review));
        }
    }

    fn entry(&self, key: Fingerprint) -> Arc<Credential> {
        self.credentials.get_with(key, Arc::default)
    }

    /// Who an authorized caller acts as. If the proxy cannot tell, the apiserver has said so
    /// within [`KEEP`].
    pub async fn identity(&self, caller: &Caller) -> Option<Arc<Identity>> {
        match &caller.identity {
            Some(it) if !matches!(it.verification, Verification::Review) => Some(it.clone()),
            last if caller.stale_if_error.is_some() => last.clone(),
            _ => {
                self.review(caller, &self.entry(caller.fingerprint), KEEP)
                    .await
            }
        }
    }

    /// Any caller's name, unverified if it impersonates. `None` if nobody will say.
    pub async fn name(&self, caller: &Caller) -> Option<String> {
        match caller.name() {
            Some(name) => Some(name),
            None => Some(self.user(caller).await?.user.username.clone()),
        }
    }

    /// Whom a caller's credential stands for, as was shown at any time. `None` if nobody will say.
    pub async fn user(&self, caller: &Caller) -> Option<Arc<Identity>> {
        let at_hand = (caller.identity.clone()).or_else(|| caller.known.as_ref()?.identity());
        if at_hand.is_some() || caller.is_anonymous() || caller.stale_if_error.is_some() {
            return at_hand;
        }
        let _turn = self.reviews.turn_of(caller, OnFailure::GoOn).await.ok()?;
        let known = self
            .credentials
            .get(&caller.fingerprint)
            .unwrap_or_default();
        let identity = self.review(caller, &known, KEEP_NAME).await?;
        self.credentials.get_with(caller.fingerprint, || known);
        Some(identity)
    }

    async fn review(
        &self,
        caller: &Caller,
        known: &Credential,
        max_age: Duration,
    ) -> Option<Arc<Identity>> {
        let ask = || {
            let (reviews, caller) = (self.reviews.clone(), caller.detached());
            async move { Some(Arc::new(reviews.user(&caller).await.ok()?)) }
        };
        known.reviewed.get(max_age, ask).await
    }

    /// What can be said of a caller's credential without the apiserver, by stores that were proven
    /// within `max_age`.
    pub(super) fn standing(
        &self,
        caller: &Caller,
        registry: &Registry,
        max_age: Duration,
    ) -> Standing {
        let known = caller.known.as_deref();
        if known.is_some_and(|it| it.is_refused.load(Relaxed)) {
            return Standing::Invalid;
        }
        match known
            .and_then(|it| it.local.get())
            .map(|it| &it.verification)
        {
            Some(Verification::Signature(token)) => {
                self.service_accounts.standing(token, registry, max_age)
            }
            Some(Verification::Certificate) => Standing::Verified,
            _ => {
                let headers = HeaderMap::from_iter(caller.credentials.headers.clone());
                match bearer_token(&headers).and_then(stated_expiry) {
                    Some(expiry) if expiry <= Timestamp::now().as_second() as f64 => {
                        Standing::Invalid
                    }
                    _ => Standing::Unknown,
                }
            }
        }
    }

    /// Whether the apiserver would have taken the caller for `identity` within [`KEEP`].
    pub(super) async fn is_current(&self, reader: Reader<'_>, identity: &Arc<Identity>) -> bool {
        let is_verified = match &identity.verification {
            Verification::Certificate => true,
            Verification::Signature(token) => {
                (self.service_accounts.is_valid(reader, (identity, token))).await
            }
            Verification::Review => false,
        };
        if is_verified {
            return true;
        }
        let caller = reader.caller;
        let reviewed = self
            .review(caller, &self.entry(caller.fingerprint), KEEP)
            .await;
        reviewed.is_some_and(|it| identity.is_confirmed_by(&it))
    }
}

/// The caller, with what is `known` of its credential.
fn identified(mut caller: Caller, known: Option<Arc<Credential>>) -> Caller {
    let is_accepted =
        |it: &Credential| it.accepted.load(Relaxed) > 0 && !it.is_refused.load(Relaxed);
    caller.identity = known.as_ref().and_then(|it| it.identity());
    caller.account = caller.user();
    caller.is_new = !known.as_deref().is_some_and(is_accepted);
    caller.is_unverified = caller.is_new && caller.identity.is_none() && !caller.credentials.is_own;
    caller.known = known;
    caller
}
