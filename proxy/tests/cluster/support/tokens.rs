//! ServiceAccount tokens with any claims, signed as an apiserver would sign them.

use std::path::Path;

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{self, EcdsaKeyPair, RsaKeyPair};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::pki_types::pem::PemObject;
use serde_json::{Value, json};

use super::{Cluster, Credential, Namespace, Object, named, pod, unique};

const ISSUER: &str = "https://kubernetes.default.svc";

/// A private key of ServiceAccount tokens.
pub struct Signer {
    key: PrivatePkcs8KeyDer<'static>,
    /// That of its tokens.
    pub header: Value,
}

fn encode(bytes: impl AsRef<[u8]>) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(bytes)
}

impl Signer {
    /// The key in `file`, which is the one that `cluster` publishes for `algorithm`.
    pub async fn new(cluster: &Cluster, file: &Path, algorithm: &str) -> Self {
        let published = cluster
            .json(super::Request::get("/openid/v1/jwks").accept("*/*"))
            .await;
        let mut keys = published["keys"].as_array().unwrap().iter();
        let key = keys.find(|it| it["alg"] == algorithm).unwrap();
        Self {
            key: PrivatePkcs8KeyDer::from_pem_file(file).unwrap(),
            header: json!({"alg": algorithm, "kid": key["kid"]}),
        }
    }

    /// A token with these claims.
    pub fn sign(&self, claims: &Value) -> String {
        let signed = [&self.header, claims]
            .map(|it| encode(it.to_string()))
            .join(".");
        let (key, random) = (self.key.secret_pkcs8_der(), SystemRandom::new());
        let on_curve = |algorithm| {
            let key = EcdsaKeyPair::from_pkcs8(algorithm, key).unwrap();
            encode(key.sign(&random, signed.as_bytes()).unwrap())
        };
        let signature = match self.header["alg"].as_str().unwrap() {
            "ES256" => on_curve(&signature::ECDSA_P256_SHA256_FIXED_SIGNING),
            "ES384" => on_curve(&signature::ECDSA_P384_SHA384_FIXED_SIGNING),
            "ES512" => on_curve(&signature::ECDSA_P521_SHA512_FIXED_SIGNING),
            _ => {
                let key = RsaKeyPair::from_pkcs8(key).unwrap();
                let mut out = vec![0; key.public_modulus_len()];
                (key.sign(
                    &signature::RSA_PKCS1_SHA256,
                    &random,
                    signed.as_bytes(),
                    &mut out,
                ))
                .unwrap();
                encode(out)
            }
        };
        format!("{signed}.{signature}")
    }
}

/// The claims of a new token of `account`, bound to the objects that `bound` has by their kind.
pub fn claims(account: &Value, bound: &[(&str, &Value)]) -> Value {
    let (now, namespace) = (
        jiff::Timestamp::now().as_second(),
        &account["metadata"]["namespace"],
    );
    let reference = |it: &Value| json!({"name": it.name(), "uid": it["metadata"]["uid"]});
    let mut private = json!({"namespace": namespace, "serviceaccount": reference(account)});
    for (kind, object) in bound {
        private[kind] = reference(object);
    }
    json!({
        "iss": ISSUER, "aud": [ISSUER], "iat": now, "nbf": now, "exp": now + 3600,
        "jti": unique("token"), "kubernetes.io": private,
        "sub": format!("system:serviceaccount:{}:{}", namespace.as_str().unwrap(), account.name()),
    })
}

/// A ServiceAccount, and pods that run as it.
pub struct DaemonSet {
    /// The account's user name.
    pub user: String,
    /// The path of each pod, and the token that the apiserver has bound to it.
    pub pods: Vec<(String, Credential)>,
}

impl Cluster {
    /// The key that its apiserver signs with.
    pub async fn signer(&self) -> Signer {
        Signer::new(self, self.plane.service_account_key(), "RS256").await
    }

    /// A new account in `ns`, with so many pods.
    pub async fn daemon_set(&self, ns: &Namespace, size: usize) -> DaemonSet {
        let (accounts, account) = (ns.path("serviceaccounts"), unique("agent"));
        self.create(&accounts, named(&account)).await;
        let mut pods = Vec::new();
        for name in (0..size).map(|number| format!("{account}-{number}")) {
            self.create(
                ns.pods(),
                pod(&name).with("spec.serviceAccountName", &*account),
            )
            .await;
            let bound = json!({"apiVersion": "v1", "kind": "Pod", "name": name});
            let request = json!({"spec": {"boundObjectRef": bound}});
            let issued = self
                .create(format!("{accounts}/{account}/token"), request)
                .await;
            let token = issued["status"]["token"].as_str().unwrap().to_owned();
            pods.push((format!("{}/{name}", ns.pods()), Credential::Token(token)));
        }
        let user = format!("system:serviceaccount:{}:{account}", ns.name);
        DaemonSet { user, pods }
    }
}
