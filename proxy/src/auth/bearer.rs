//! Finding a request's token where the apiserver would.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use http::header::{AUTHORIZATION, SEC_WEBSOCKET_PROTOCOL};
use http::{HeaderMap, HeaderValue};

use super::{Fingerprint, fingerprint};

const PROTOCOL_PREFIX: &str = "base64url.bearer.authorization.k8s.io.";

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
    pub(super) fn is_in(&self, headers: &HeaderMap) -> bool {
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
pub(super) fn protocol_token(headers: &HeaderMap) -> Option<Vec<u8>> {
    let mut tokens = protocols(headers).filter_map(|it| it.strip_prefix(PROTOCOL_PREFIX));
    let (token, None) = (tokens.next()?, tokens.next()) else {
        return None;
    };
    URL_SAFE_NO_PAD.decode(token).ok()
}

/// The apiserver does the same with a token that it has accepted.
pub(super) fn remove_protocol_token(headers: &mut HeaderMap) {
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

/// Python's client writes `bearer`. In the usual spelling, a gateway sees the same caller as the proxy.
pub(super) fn spell_scheme_plainly(headers: &mut HeaderMap) {
    if let Some(value) = headers.get_mut(AUTHORIZATION)
        && let Some(token) = value.as_bytes().strip_prefix(b"bearer ")
        && let Ok(plain) = HeaderValue::from_bytes(&[b"Bearer ", token].concat())
    {
        *value = plain;
    }
}

/// The token as the apiserver finds it, which allows many spellings of the header.
pub(super) fn bearer_token(headers: &HeaderMap) -> Option<&[u8]> {
    let header = headers.get(AUTHORIZATION)?.as_bytes().trim_ascii();
    let (scheme, rest) = header.split_at_checked("bearer ".len())?;
    let token = &rest[..memchr::memchr(b' ', rest).unwrap_or(rest.len())];
    (scheme.eq_ignore_ascii_case(b"bearer ") && !token.is_empty() && header.is_ascii())
        .then_some(token)
}
