//! The credentials that a request came with, as they are passed on.

use std::sync::atomic::Ordering;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use http::HeaderMap;
use http::header::AUTHORIZATION;
use ring::digest::{Context, SHA256};

use super::impersonation;
use crate::error::{Refusal, Result};
use crate::proxy::Proxy;
use crate::server::{ClientCertificate, Peer};
use crate::upstream::{Credentials, is_impersonation};

/// Stands for a credential or a question, so that no token is kept.
pub type Fingerprint = [u8; 32];

pub(super) fn fingerprint<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Fingerprint {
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
        let header = headers.get(AUTHORIZATION).and_then(|it| it.to_str().ok());
        header
            .and_then(|it| it.split_once(' '))
            .is_some_and(|(scheme, token)| {
                scheme.eq_ignore_ascii_case("bearer")
                    && token.starts_with("kubeveil-")
                    && fingerprint([token.as_bytes()]) == self.0
            })
    }
}

#[derive(Clone)]
pub struct Caller {
    pub credentials: Credentials,
    /// The credential, whoever it impersonates. Limits count by it.
    pub user: Fingerprint,
    /// The credential and whom it impersonates. Decisions are kept by it.
    pub identity: Fingerprint,
}

impl Caller {
    fn new(credentials: Credentials) -> Self {
        let is_own = [u8::from(credentials.is_own)];
        let headers = credentials.headers.iter();
        let parts = headers.flat_map(|(name, value)| [name.as_ref(), value.as_bytes()]);
        let user = fingerprint(std::iter::once(&is_own[..]).chain(parts));
        Self {
            credentials,
            user,
            identity: user,
        }
    }

    /// The proxy itself.
    pub fn own() -> Self {
        Self::new(Credentials::OWN.clone())
    }

    /// Who a request is from, before any impersonation. A token is not judged here: it goes to
    /// the apiserver with every question about it.
    pub fn of(proxy: &Proxy, peer: &Peer, headers: &HeaderMap) -> Result<Self> {
        let certificate = peer.certificate();
        let mut credentials = Credentials::default();
        if let ClientCertificate::Valid(user) = &certificate {
            let minor = proxy.upstream_minor.load(Ordering::Relaxed);
            credentials.is_own = true;
            credentials.headers = user.impersonation(minor).ok_or(Refusal::Unauthenticated)?;
        } else if proxy.own_token.as_ref().is_some_and(|it| it.is_in(headers)) {
            credentials.is_own = true;
        } else if let Some(value) = headers.get(AUTHORIZATION) {
            let mut value = value.clone();
            value.set_sensitive(true);
            credentials.headers.push((AUTHORIZATION, value));
        } else if matches!(certificate, ClientCertificate::Invalid) {
            return Err(Refusal::Unauthenticated);
        }
        Ok(Self::new(credentials))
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
        let user = self.user;
        Ok(Self {
            user,
            ..Self::new(self.credentials)
        })
    }

    pub fn is_anonymous(&self) -> bool {
        !self.credentials.is_own && self.credentials.headers.is_empty()
    }
}
