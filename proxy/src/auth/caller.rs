//! The credentials that a request came with, as they are passed on.

use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use futures::{StreamExt, TryStreamExt};
use http::{HeaderMap, HeaderValue};

use super::authenticator::Credential;
use super::identity::Identity;
use super::impersonation::Right;
use super::{Authorizer, Result, impersonation};
use crate::upstream::{Credentials, is_impersonation};

/// How many rights to impersonate are asked about before the first answer is in.
const AT_ONCE: usize = 8;

/// Stands for a credential or a question, so that no token is kept.
pub type Fingerprint = [u8; 32];

pub fn fingerprint<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Fingerprint {
    // Gathered first, since each call into the library costs more than copying a short part.
    let mut text = Vec::with_capacity(256);
    for part in parts {
        text.extend((part.len() as u32).to_le_bytes());
        text.extend_from_slice(part);
    }
    let mut fingerprint = Fingerprint::default();
    fingerprint.copy_from_slice(digest(&SHA256, &text).as_ref());
    fingerprint
}

#[derive(Clone)]
pub struct Caller {
    pub credentials: Credentials,
    /// Stands for the credential and whom it impersonates.
    pub fingerprint: Fingerprint,
    /// `None` until it has been verified, and for a caller who impersonates.
    pub identity: Option<Arc<Identity>>,
    /// What limits count by, whoever it impersonates: the user, or else the credential, or for
    /// want of one the client's address.
    pub account: Fingerprint,
    /// Whether its token has had no request answered yet.
    pub(super) is_new: bool,
    /// What is remembered of its credential, unless it impersonates.
    pub(super) known: Option<Arc<Credential>>,
    /// Anyone can make up tokens. So until its token is verified or accepted, its requests count
    /// against the client's address too.
    pub is_unverified: bool,
    /// Set for an answer in an outage: nothing is asked about it, and what was proven so recently holds.
    pub stale_if_error: Option<Duration>,
    /// Who it is without its `Impersonate-*` headers, if it sent any.
    pub impersonator: Option<Box<Caller>>,
}

pub(super) fn fingerprint_of(credentials: &Credentials) -> Fingerprint {
    let is_own = [u8::from(credentials.is_own)];
    let headers = credentials.headers.iter();
    let parts = headers.flat_map(|(name, value)| [name.as_ref(), value.as_bytes()]);
    fingerprint(std::iter::once(&is_own[..]).chain(parts))
}

impl Caller {
    pub(super) fn new(credentials: Credentials, fingerprint: Fingerprint) -> Self {
        Self {
            credentials,
            fingerprint,
            identity: None,
            account: fingerprint,
            is_new: false,
            known: None,
            is_unverified: false,
            stale_if_error: None,
            impersonator: None,
        }
    }

    /// The proxy itself.
    pub fn own() -> Self {
        Self::new(Credentials::OWN.clone(), fingerprint_of(Credentials::OWN))
    }

    /// Takes on the request's `Impersonate-*` headers.
    pub async fn impersonate(
        &mut self,
        authorizer: &Authorizer,
        headers: &HeaderMap,
    ) -> Result<()> {
        let asked = headers.iter().filter(|(name, _)| is_impersonation(name));
        let asked: Vec<_> = asked.map(|(name, v)| (name.clone(), v.clone())).collect();
        if asked.is_empty() {
            return Ok(());
        }
        let impersonator = Box::new(self.clone());
        if self.credentials.is_own {
            // The apiserver would judge these by the proxy's rights, so they are judged here.
            let rights = impersonation::needed_rights(&asked)?;
            let require = async |right: &Right<'_>| {
                authorizer.require(&impersonator, &right.attributes()).await
            };
            let reviews: Vec<_> = rights.iter().map(require).collect();
            // In order, so that the first refusal is the one that the apiserver would give.
            futures::stream::iter(reviews)
                .buffered(AT_ONCE)
                .try_collect::<()>()
                .await?;
            self.credentials.headers.clear();
        }
        self.credentials.headers.extend(asked);
        self.fingerprint = fingerprint_of(&self.credentials);
        (self.identity, self.known, self.impersonator) = (None, None, Some(impersonator));
        Ok(())
    }

    /// Its name, if that takes no review. Whom it impersonates is not verified here.
    pub fn name(&self) -> Option<String> {
        let verified = (self.identity.as_ref()).map(|it| it.user.username.clone());
        let mut headers = self.credentials.headers.iter();
        let anonymous = || self.is_anonymous().then(|| "system:anonymous".to_owned());
        verified.or_else(anonymous).or_else(|| {
            let (_, name) = headers.find(|(name, _)| name == "impersonate-user")?;
            Some(String::from_utf8_lossy(name.as_bytes()).into_owned())
        })
    }

    /// Stands for the user that it acts as, or for its credential while that user is not known.
    pub fn user(&self) -> Fingerprint {
        (self.identity.as_ref()).map_or(self.fingerprint, |it| it.account)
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
        Self {
            credentials,
            impersonator: None,
            ..self.clone()
        }
    }

    /// Whom its request is charged to, and queues as. `None` outside a client's request.
    pub fn charged_account(&self) -> Option<Fingerprint> {
        self.credentials.share.as_ref().map(|it| it.account)
    }

    pub fn is_anonymous(&self) -> bool {
        !self.credentials.is_own && self.credentials.headers.is_empty()
    }
}
