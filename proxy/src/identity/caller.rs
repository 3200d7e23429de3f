//! The credentials that a request came with, as they are passed on.

use std::sync::atomic::Ordering;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderValue};
use ring::digest::{Context, SHA256};

use super::impersonation;
use crate::error::{ApiError, Result};
use crate::proxy::Proxy;
use crate::server::{ClientCertificate, Peer};
use crate::upstream::{Credentials, is_impersonation};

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
        let random = ring::rand::generate::<[u8; 32]>(&ring::rand::SystemRandom::new());
        let random = random.map_err(|_| anyhow::anyhow!("the system gives no random numbers"))?;
        let token = format!("kubeveil-{}", URL_SAFE_NO_PAD.encode(random.expose()));
        let known = Self(fingerprint([token.as_bytes()]));
        Ok((token, known))
    }

    /// Compares digests, so the time that it takes tells nothing about the token.
    fn is_in(&self, headers: &HeaderMap) -> bool {
        bearer_token(headers)
            .is_some_and(|token| token.starts_with(b"kubeveil-") && fingerprint([token]) == self.0)
    }
}

/// The token as the apiserver finds it, which allows many spellings of the header.
fn bearer_token(headers: &HeaderMap) -> Option<&[u8]> {
    let header = headers.get(AUTHORIZATION)?.to_str().ok()?;
    let mut words = header.trim().split(' ');
    let (scheme, token) = (words.next()?, words.next()?);
    (scheme.eq_ignore_ascii_case("bearer") && !token.is_empty()).then_some(token.as_bytes())
}

#[derive(Clone)]
pub struct Caller {
    pub credentials: Credentials,
    /// The account that limits count by: the credential, whoever it impersonates, or for want of
    /// one the client's address.
    pub user: Fingerprint,
    /// The client's address, which answers for a token until the apiserver has accepted it.
    pub sponsor: Option<Fingerprint>,
    /// The credential and whom it impersonates. Decisions are kept by it.
    pub identity: Fingerprint,
}

fn identity_of(credentials: &Credentials) -> Fingerprint {
    let is_own = [u8::from(credentials.is_own)];
    let headers = credentials.headers.iter();
    let parts = headers.flat_map(|(name, value)| [name.as_ref(), value.as_bytes()]);
    fingerprint(std::iter::once(&is_own[..]).chain(parts))
}

impl Caller {
    /// The proxy itself.
    pub fn own() -> Self {
        let identity = identity_of(Credentials::OWN);
        Self {
            credentials: Credentials::OWN.clone(),
            user: identity,
            sponsor: None,
            identity,
        }
    }

    /// Who a request is from, before any impersonation. A token is not judged here: it goes to
    /// the apiserver with every question about it.
    pub fn of(proxy: &Proxy, peer: &Peer, headers: &HeaderMap) -> Result<Self> {
        let (certificate, token) = (peer.certificate(), bearer_token(headers));
        let mut credentials = Credentials::default();
        if let ClientCertificate::Valid(user) = &certificate {
            let minor = proxy.upstream_minor.load(Ordering::Relaxed);
            credentials.is_own = true;
            credentials.headers = user.impersonation(minor).ok_or(ApiError::Unauthenticated)?;
        } else if proxy.own_token.as_ref().is_some_and(|it| it.is_in(headers)) {
            credentials.is_own = true;
        } else if matches!(certificate, ClientCertificate::Invalid) && token.is_none() {
            return Err(ApiError::Unauthenticated);
        } else if let Some(value) = headers.get(AUTHORIZATION) {
            let mut value = value.clone();
            value.set_sensitive(true);
            credentials.headers.push((AUTHORIZATION, value));
        }
        let (user, sponsor) = match token {
            _ if credentials.is_own => (identity_of(&credentials), None),
            None => (peer.account, None),
            Some(token) => {
                let user = fingerprint([b"token", token]);
                let is_new = !proxy.users.is_accepted(&user);
                (user, is_new.then_some(peer.account))
            }
        };
        // A token is long, so it is hashed once where the header holds nothing else.
        let spelled = headers.get(AUTHORIZATION).map(HeaderValue::as_bytes);
        let is_bare =
            token.is_some() && spelled.and_then(|it| it.strip_prefix(b"Bearer ")) == token;
        let identity = match credentials.is_own || is_bare {
            true => user,
            false => identity_of(&credentials),
        };
        Ok(Self {
            credentials,
            user,
            sponsor,
            identity,
        })
    }

    /// Takes on the request's `Impersonate-*` headers.
    pub async fn impersonate(mut self, proxy: &Proxy, headers: &HeaderMap) -> Result<Self> {
        let asked = headers.iter().filter(|(name, _)| is_impersonation(name));
        let asked: Vec<_> = asked.map(|(name, v)| (name.clone(), v.clone())).collect();
        if asked.is_empty() {
            return Ok(self);
        }
        if self.credentials.is_own {
            // The apiserver would judge these by the proxy's rights, so they are judged here.
            Box::pin(impersonation::authorize(proxy, &self, &asked)).await?;
            self.credentials.headers.clear();
        }
        self.credentials.headers.extend(asked);
        self.identity = identity_of(&self.credentials);
        Ok(self)
    }

    /// The ServiceAccount that the caller's token says it is for, unless they impersonate.
    pub fn claimed_service_account(&self) -> Option<String> {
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

    pub fn is_anonymous(&self) -> bool {
        !self.credentials.is_own && self.credentials.headers.is_empty()
    }
}
