//! The credentials that a request came with, as they are passed on.

use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::digest::{Context, SHA256};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use futures::{StreamExt, TryStreamExt};
use http::header::{AUTHORIZATION, SEC_WEBSOCKET_PROTOCOL};
use http::{HeaderMap, HeaderValue};
use moka::future::Cache;
use tokio::sync::Semaphore;

use super::impersonation::Right;
use super::rbac::User;
use super::{AuthError, Authorizer, ClientCertificate, Result, impersonation};
use crate::upstream::{Credentials, Upstream, is_impersonation};

const MAX_ACCEPTED: u64 = 200_000;
/// Of one request's `Impersonate-*` headers.
const REVIEWS_AT_ONCE: usize = 8;
const PROTOCOL_PREFIX: &str = "base64url.bearer.authorization.k8s.io.";
const ACCEPTED_FOR: Duration = Duration::from_secs(2 * 3600);

/// Stands for a credential or a question, so that no token is kept.
pub type Fingerprint = [u8; 32];

pub fn fingerprint<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Fingerprint {
    let mut hash = Context::new(&SHA256);
    for part in parts {
        hash.update(&(part.len() as u32).to_le_bytes());
        hash.update(part);
    }
    let mut fingerprint = Fingerprint::default();
    fingerprint.copy_from_slice(hash.finish().as_ref());
    fingerprint
}

/// Recognises the token of `--write-kubeconfig`.
pub struct OwnToken(Fingerprint);

impl OwnToken {
    /// A new random token, and what recognises it.
    pub fn generate() -> anyhow::Result<(String, Self)> {
        let random = aws_lc_rs::rand::generate::<[u8; 32]>(&aws_lc_rs::rand::SystemRandom::new());
        let random = random.map_err(|_| anyhow::anyhow!("the system gives no random numbers"))?;
        let token = format!("kubeveil-{}", URL_SAFE_NO_PAD.encode(random.expose()));
        let known = Self(fingerprint([token.as_bytes()]));
        Ok((token, known))
    }

    /// Compares digests, so the time that it takes tells nothing about the token.
    fn is_in(&self, headers: &HeaderMap) -> bool {
        let is_own =
            |token: &[u8]| token.starts_with(b"kubeveil-") && fingerprint([token]) == self.0;
        match bearer_token(headers) {
            Some(token) => is_own(token),
            None => protocol_token(headers).is_some_and(|token| is_own(&token)),
        }
    }
}

fn protocols(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    let lists = headers
        .get_all(SEC_WEBSOCKET_PROTOCOL)
        .iter()
        .flat_map(HeaderValue::to_str);
    lists.flat_map(|list| list.split(',')).map(str::trim)
}

/// A browser can set no header on a WebSocket, and names its token as a protocol.
fn protocol_token(headers: &HeaderMap) -> Option<Vec<u8>> {
    let mut tokens = protocols(headers).filter_map(|it| it.strip_prefix(PROTOCOL_PREFIX));
    let (token, None) = (tokens.next()?, tokens.next()) else {
        return None;
    };
    URL_SAFE_NO_PAD.decode(token).ok()
}

/// The apiserver does the same with a token that it has accepted.
fn remove_protocol_token(headers: &mut HeaderMap) {
    if protocols(headers).any(|it| it.starts_with(PROTOCOL_PREFIX)) {
        let others: Vec<_> = protocols(headers)
            .filter(|it| !it.starts_with(PROTOCOL_PREFIX))
            .collect();
        let others = HeaderValue::try_from(others.join(","))
            .ok()
            .filter(|it| !it.is_empty());
        headers.remove(SEC_WEBSOCKET_PROTOCOL);
        headers.extend(others.map(|it| (SEC_WEBSOCKET_PROTOCOL, it)));
    }
}

/// The token as the apiserver finds it, which allows many spellings of the header.
fn bearer_token(headers: &HeaderMap) -> Option<&[u8]> {
    let header = headers.get(AUTHORIZATION)?.to_str().ok()?;
    let mut words = header.trim().split(' ');
    let (scheme, token) = (words.next()?, words.next()?);
    (scheme.eq_ignore_ascii_case("bearer") && !token.is_empty()).then_some(token.as_bytes())
}

/// What one account may do at once, so that its queue holds up nobody else.
pub struct Permits {
    /// Reviews that are with the apiserver. They are fewer than the limit for all.
    pub reviews: Semaphore,
    pub costly_work: Semaphore,
}

impl Default for Permits {
    fn default() -> Self {
        Self {
            reviews: Semaphore::new(4),
            costly_work: Semaphore::new(1),
        }
    }
}

#[derive(Clone)]
pub struct Caller {
    pub credentials: Credentials,
    /// The account that limits count by: the credential, whoever it impersonates, or for want of
    /// one the client's address.
    pub account: Fingerprint,
    /// Whether the apiserver has yet to accept its token. Anyone can make up tokens, so until then
    /// its requests count against the client's address too.
    pub is_unverified: bool,
    pub permits: Option<Arc<Permits>>,
    /// Who it is without its `Impersonate-*` headers, if it sent any.
    pub impersonator: Option<Box<Caller>>,
    /// The credential and whom it impersonates. Decisions are kept by it.
    pub identity: Fingerprint,
}

fn identity_of(credentials: &Credentials) -> Fingerprint {
    let is_own = [u8::from(credentials.is_own)];
    let headers = credentials.headers.iter();
    let parts = headers.flat_map(|(name, value)| [name.as_ref(), value.as_bytes()]);
    fingerprint(std::iter::once(&is_own[..]).chain(parts))
}

pub struct Authenticator {
    upstream: Arc<Upstream>,
    own_token: Option<OwnToken>,
    /// The tokens that the apiserver has lately accepted. That grants no right.
    accepted: Cache<Fingerprint, ()>,
}

impl Authenticator {
    pub fn new(upstream: Arc<Upstream>, own_token: Option<OwnToken>) -> Self {
        let accepted = Cache::builder().max_capacity(MAX_ACCEPTED);
        let accepted = accepted.time_to_live(ACCEPTED_FOR).build();
        Self {
            upstream,
            own_token,
            accepted,
        }
    }

    /// Who a request is from, before any impersonation. A token is not judged here: it goes to
    /// the apiserver with every question about it. `address` is the account of the client's IP.
    pub fn authenticate(
        &self,
        certificate: &ClientCertificate,
        address: Fingerprint,
        headers: &mut HeaderMap,
    ) -> Result<Caller> {
        let mut credentials = Credentials::default();
        let named = match certificate {
            ClientCertificate::Valid(user) => user.impersonation(self.upstream.minor_version()),
            _ => None,
        };
        if named.is_some() || self.own_token.as_ref().is_some_and(|it| it.is_in(headers)) {
            (credentials.is_own, credentials.headers) = (true, named.unwrap_or_default());
            remove_protocol_token(headers);
        } else if !matches!(certificate, ClientCertificate::Absent)
            && bearer_token(headers).is_none()
            && protocol_token(headers).is_none()
        {
            return Err(AuthError::Unauthenticated);
        } else if let Some(value) = headers.get(AUTHORIZATION) {
            let mut value = value.clone();
            value.set_sensitive(true);
            credentials.headers.push((AUTHORIZATION, value));
        }
        let Some(token) = bearer_token(headers).filter(|_| !credentials.is_own) else {
            let identity = identity_of(&credentials);
            let account = if credentials.is_own {
                identity
            } else {
                address
            };
            return Ok(Caller::new(credentials, account, identity));
        };
        let account = fingerprint([b"token", token]);
        // A token is long, so it is hashed once where the header holds nothing else.
        let spelled = headers.get(AUTHORIZATION).map(HeaderValue::as_bytes);
        let is_bare = spelled.and_then(|it| it.strip_prefix(b"Bearer ")) == Some(token);
        let identity = if is_bare {
            account
        } else {
            identity_of(&credentials)
        };
        Ok(Caller {
            is_unverified: !self.accepted.contains_key(&account),
            ..Caller::new(credentials, account, identity)
        })
    }

    /// Records that a request with the token of `account` succeeded.
    pub async fn accept(&self, account: Fingerprint) {
        self.accepted.insert(account, ()).await;
    }
}

impl Caller {
    fn new(credentials: Credentials, account: Fingerprint, identity: Fingerprint) -> Self {
        Self {
            credentials,
            account,
            is_unverified: false,
            permits: None,
            impersonator: None,
            identity,
        }
    }

    /// The proxy itself.
    pub fn own() -> Self {
        let identity = identity_of(Credentials::OWN);
        Self::new(Credentials::OWN.clone(), identity, identity)
    }

    /// Takes on the request's `Impersonate-*` headers.
    pub async fn impersonate(
        mut self,
        authorizer: &Authorizer,
        headers: &HeaderMap,
    ) -> Result<Self> {
        let asked = headers.iter().filter(|(name, _)| is_impersonation(name));
        let asked: Vec<_> = asked.map(|(name, v)| (name.clone(), v.clone())).collect();
        if asked.is_empty() {
            return Ok(self);
        }
        let impersonator = Box::new(self.clone());
        if self.credentials.is_own {
            // The apiserver would judge these by the proxy's rights, so they are judged here.
            let rights = impersonation::needed_rights(&asked)?;
            let require =
                async |right: &Right<'_>| authorizer.require(&self, &right.attributes()).await;
            let reviews: Vec<_> = rights.iter().map(require).collect();
            // In order, so that the first refusal is the one that the apiserver would give.
            futures::stream::iter(reviews)
                .buffered(REVIEWS_AT_ONCE)
                .try_collect::<()>()
                .await?;
            self.credentials.headers.clear();
        }
        self.credentials.headers.extend(asked);
        (self.identity, self.impersonator) = (identity_of(&self.credentials), Some(impersonator));
        Ok(self)
    }

    /// Whom the caller's headers name. Nothing here verifies that, so it must grant nothing.
    pub(super) fn impersonated_user(&self) -> Option<User> {
        let values = |header: &'static str| {
            let all = (self.credentials.headers.iter()).filter(move |(name, _)| name == header);
            all.map(|(_, value)| String::from_utf8_lossy(value.as_bytes()).into_owned())
        };
        let username = values("impersonate-user").next()?;
        let mut groups: Vec<_> = values("impersonate-group").collect();
        groups.push("system:authenticated".to_owned());
        let account = username.strip_prefix("system:serviceaccount:");
        if let Some((namespace, _)) = account.and_then(|it| it.split_once(':')) {
            groups.push("system:serviceaccounts".to_owned());
            groups.push(format!("system:serviceaccounts:{namespace}"));
        }
        Some(User { username, groups })
    }

    /// The ServiceAccount that the caller's token says it is for.
    pub(super) fn claimed_service_account(&self) -> Option<String> {
        #[derive(serde::Deserialize)]
        struct Claims {
            sub: String,
        }
        let (false, [(name, value)]) = (self.credentials.is_own, &self.credentials.headers[..])
        else {
            return None;
        };
        let payload = value.as_bytes().split(|byte| *byte == b'.').nth(1);
        let payload = URL_SAFE_NO_PAD
            .decode(payload.filter(|_| name == AUTHORIZATION)?)
            .ok()?;
        let claims: Claims = serde_json::from_slice(&payload).ok()?;
        Some(claims.sub).filter(|name| name.starts_with("system:serviceaccount:"))
    }

    /// Its name, if its credential states it. A token's claim is not verified here.
    pub fn stated_name(&self) -> Option<String> {
        (self.claimed_service_account()).or_else(|| Some(self.impersonated_user()?.username))
    }

    /// The same caller, which keeps nothing of its request or its connection alive.
    pub fn detached(&self) -> Self {
        let copy = |(name, value): &(http::HeaderName, HeaderValue)| {
            let mut value = HeaderValue::from_bytes(value.as_bytes()).ok()?;
            value.set_sensitive(true);
            Some((name.clone(), value))
        };
        let credentials = Credentials {
            is_own: self.credentials.is_own,
            headers: self.credentials.headers.iter().filter_map(copy).collect(),
            share: None,
        };
        Self::new(credentials, self.account, self.identity)
    }

    pub fn is_anonymous(&self) -> bool {
        !self.credentials.is_own && self.credentials.headers.is_empty()
    }
}
