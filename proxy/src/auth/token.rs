//! ServiceAccount tokens, and the keys that sign them.
//!
//! Only the form that an apiserver issues is read. Anything else gives `None`, and is left to it.

use aws_lc_rs::signature::{self, RsaPublicKeyComponents, UnparsedPublicKey};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

/// In seconds, how far the issuer's clock may be ahead. The apiserver allows twice as much.
const CLOCK_SKEW: i64 = 30;

/// A JSON Web Key.
#[derive(Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
pub struct Key {
    kid: String,
    alg: String,
    n: String,
    e: String,
    x: String,
    y: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Header {
    alg: String,
    kid: String,
    #[serde(default, rename = "typ")]
    _type: IgnoredAny,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Claims {
    pub iss: String,
    pub aud: Vec<String>,
    pub jti: Option<String>,
    /// The apiserver takes the user from here, and not from `sub`.
    #[serde(rename = "kubernetes.io")]
    pub bound: Bound,
    exp: i64,
    nbf: i64,
    iat: i64,
    #[serde(rename = "sub")]
    _subject: IgnoredAny,
}

/// The objects that a token lasts no longer than. One that names a Secret is not read.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Bound {
    pub namespace: String,
    pub serviceaccount: Reference,
    pub pod: Option<Reference>,
    /// Beside a pod, this only says where the pod runs.
    pub node: Option<Reference>,
    #[serde(default, rename = "warnafter")]
    _warn_after: IgnoredAny,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Reference {
    pub name: String,
    /// Empty for a pod's node that had no Node.
    #[serde(default)]
    pub uid: String,
}

/// A token whose signature is yet to be checked.
pub struct Token<'a> {
    header: Header,
    claims: Claims,
    signed: &'a str,
    signature: &'a str,
}

fn decode(text: &str) -> Option<Vec<u8>> {
    URL_SAFE_NO_PAD.decode(text).ok()
}

fn decode_json<T: DeserializeOwned>(text: &str) -> Option<T> {
    serde_json::from_slice(&decode(text)?).ok()
}

impl<'a> Token<'a> {
    pub fn parse(token: &'a [u8]) -> Option<Self> {
        let (signed, signature) = std::str::from_utf8(token).ok()?.rsplit_once('.')?;
        let (header, claims) = signed.split_once('.')?;
        Some(Self {
            header: decode_json(header)?,
            claims: decode_json(claims)?,
            signed,
            signature,
        })
    }

    pub fn names(&self, key: &Key) -> bool {
        key.kid == self.header.kid && key.alg == self.header.alg
    }

    /// Its claims, if `key` has signed them.
    pub fn verify(self, key: &Key) -> Option<Claims> {
        let (message, signature) = (self.signed.as_bytes(), decode(self.signature)?);
        let on_curve = |algorithm| {
            const UNCOMPRESSED: u8 = 4;
            let point = [vec![UNCOMPRESSED], decode(&key.x)?, decode(&key.y)?].concat();
            (UnparsedPublicKey::new(algorithm, point).verify(message, &signature)).ok()
        };
        match key.alg.as_str() {
            _ if !self.names(key) => None,
            "RS256" => {
                let (n, e) = (decode(&key.n)?, decode(&key.e)?);
                let algorithm = &signature::RSA_PKCS1_2048_8192_SHA256;
                (RsaPublicKeyComponents { n, e }.verify(algorithm, message, &signature)).ok()
            }
            "ES256" => on_curve(&signature::ECDSA_P256_SHA256_FIXED),
            "ES384" => on_curve(&signature::ECDSA_P384_SHA384_FIXED),
            "ES512" => on_curve(&signature::ECDSA_P521_SHA512_FIXED),
            _ => None,
        }?;
        Some(self.claims)
    }
}

/// When any JWT says that it expires, in seconds since the epoch. Nothing is verified.
pub fn stated_expiry(token: &[u8]) -> Option<f64> {
    let claims = std::str::from_utf8(token).ok()?.split('.').nth(1)?;
    decode_json::<serde_json::Value>(claims)?["exp"].as_f64()
}

impl Claims {
    /// `now` is in seconds since the epoch. The apiserver accepts a token for a minute longer.
    pub fn is_valid_at(&self, now: i64) -> bool {
        now < self.exp && self.nbf.max(self.iat) <= now.saturating_add(CLOCK_SKEW)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use crate::auth::token_checks::{CLAIMS, HEADER, sign, token, verify};

    fn is_read(header: &str, claims: &str) -> bool {
        verify(sign(header.as_bytes(), claims.as_bytes()).as_bytes()).is_some()
    }

    #[test]
    fn a_token_is_valid_only_where_the_apiserver_is_sure_to_agree() {
        let claims = verify(sign(HEADER.as_bytes(), CLAIMS.as_bytes()).as_bytes()).unwrap();
        let times = [969, 970, 1999, 2000].map(|now| claims.is_valid_at(now));
        assert_eq!(times, [false, true, true, false]);
    }

    #[test]
    fn whatever_is_unusual_is_left_to_the_apiserver() {
        assert!(is_read(HEADER, CLAIMS));
        for (usual, unusual) in [
            ("ES256", "none"),
            ("ES256", "HS256"),
            (r#""k""#, r#""other""#),
            (r#""kid""#, r#""crit":["b64"],"kid""#),
        ] {
            assert!(
                !is_read(&HEADER.replace(usual, unusual), CLAIMS),
                "{unusual}"
            );
        }
        for (usual, unusual) in [
            (r#""pod""#, r#""secret""#),
            (r#""exp":2000,"#, ""),
            (r#""exp":2000"#, r#""exp":2000,"exp":1"#),
            (r#""jti""#, r#""attestations""#),
            ("kubernetes.io", "kubernetes.io/serviceaccount/namespace"),
        ] {
            assert!(
                !is_read(HEADER, &CLAIMS.replace(usual, unusual)),
                "{unusual}"
            );
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn no_altered_token_is_verified(start: u16, length in 0..3u8, text in "[ -~]{0,2}") {
            token((start, length), text.as_bytes());
        }
    }
}
