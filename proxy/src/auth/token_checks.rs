//! What must hold for any token. A seeded test and a fuzz target run it.

use std::sync::LazyLock;

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::{Value, json};

use super::token::{Claims, Key, Token};

pub const HEADER: &str = r#"{"alg":"ES256","kid":"k"}"#;
pub const CLAIMS: &str = r#"{"aud":["api"],"exp":2000,"iat":1000,"iss":"issuer","jti":"1","kubernetes.io":{"namespace":"shop","pod":{"name":"web-1","uid":"p"},"serviceaccount":{"name":"web","uid":"s"}},"nbf":1000,"sub":"other"}"#;

static SIGNER: LazyLock<(EcdsaKeyPair, Key)> = LazyLock::new(|| {
    let pair = EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING).unwrap();
    let (x, y) = pair.public_key().as_ref()[1..].split_at(32);
    let [x, y] = [x, y].map(|it| URL_SAFE_NO_PAD.encode(it));
    let key = json!({"kid": "k", "alg": "ES256", "x": x, "y": y});
    (pair, serde_json::from_value(key).unwrap())
});

pub fn sign(header: &[u8], claims: &[u8]) -> String {
    let [header, claims] = [header, claims].map(|it| URL_SAFE_NO_PAD.encode(it));
    let signed = format!("{header}.{claims}");
    let signature = SIGNER.0.sign(&SystemRandom::new(), signed.as_bytes());
    format!("{signed}.{}", URL_SAFE_NO_PAD.encode(signature.unwrap()))
}

pub fn verify(token: &[u8]) -> Option<Claims> {
    Token::parse(token)?.verify(&SIGNER.1)
}

/// `original` with `length` bytes from `start` replaced.
fn splice(original: &str, (start, length): (u16, u8), bytes: &[u8]) -> Vec<u8> {
    let (before, rest) = (original.as_bytes()).split_at(usize::from(start) % original.len());
    [before, bytes, rest.get(length.into()..).unwrap_or(&[])].concat()
}

/// Puts `bytes` into a token at `place`, both after it is signed and before.
pub fn token(place: (u16, u8), bytes: &[u8]) {
    static GENUINE: LazyLock<String> = LazyLock::new(|| sign(HEADER.as_bytes(), CLAIMS.as_bytes()));
    assert!(verify(bytes).is_none());
    let altered = splice(&GENUINE, place, bytes);
    assert_eq!(verify(&altered).is_some(), altered == GENUINE.as_bytes());

    let header = splice(HEADER, place, bytes);
    if verify(sign(&header, CLAIMS.as_bytes()).as_bytes()).is_some() {
        assert!(String::from_utf8_lossy(&header).contains("256"));
    }
    let text = splice(CLAIMS, place, bytes);
    let Some(claims) = verify(sign(HEADER.as_bytes(), &text).as_bytes()) else {
        return;
    };
    // What is ignored need not be text, or a number in range.
    let Ok(json) = serde_json::from_slice::<Value>(&text) else {
        return;
    };
    let bound = &json["kubernetes.io"];
    if bound.is_object() && bound["serviceaccount"].is_object() {
        assert_eq!(bound["namespace"], claims.bound.namespace);
        assert_eq!(
            bound["serviceaccount"]["name"],
            claims.bound.serviceaccount.name
        );
        assert_eq!(bound["pod"].is_null(), claims.bound.pod.is_none());
        assert!(bound.get("secret").is_none());
        assert!(!claims.is_valid_at(json["exp"].as_i64().unwrap()));
    }
}
