//! Keys and certificates, in every form that Go's TLS reads.

pub mod trust;

use std::sync::{Arc, LazyLock};

use anyhow::{Context, anyhow, bail, ensure};
use rustls::CipherSuite::TLS13_AES_128_GCM_SHA256;
use rustls::SupportedCipherSuite;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};

use self::trust::as_end_entity;

pub static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
    let mut provider = rustls::crypto::aws_lc_rs::default_provider();
    // As the apiserver prefers. Encryption is the largest part of what a list costs.
    let is_preferred = |suite: &SupportedCipherSuite| suite.suite() == TLS13_AES_128_GCM_SHA256;
    (provider.cipher_suites).sort_by_key(|suite| !is_preferred(suite));
    provider.into()
});

pub fn certificates(pem: &[u8]) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let found = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>()?;
    ensure!(!found.is_empty(), "it holds no PEM certificate");
    Ok(found)
}

pub fn to_pem(certificate: &CertificateDer<'_>) -> String {
    let lines = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    pem::encode_config(&pem::Pem::new("CERTIFICATE", certificate.to_vec()), lines)
}

/// What presents `chain` in a handshake, and signs with the key in `key_pem`.
pub fn with_key(
    chain: Vec<CertificateDer<'static>>,
    key_pem: &[u8],
) -> anyhow::Result<Arc<SingleCertAndKey>> {
    let blocks = pem::parse_many(key_pem).map_err(|_| anyhow!("it is not valid PEM"))?;
    // The label need not name the format: Talos writes `ED25519 PRIVATE KEY` over PKCS #8.
    let block = (blocks
        .into_iter()
        .find(|it| it.tag().ends_with("PRIVATE KEY")))
    .context("it holds no PEM private key")?;
    if block.tag().starts_with("ENCRYPTED") || block.headers().get("DEK-Info").is_some() {
        bail!("the key is encrypted; decrypt it with `openssl pkey`");
    }
    let key = PrivateKeyDer::try_from(block.into_contents()).ok();
    let key = (key.and_then(|it| PROVIDER.key_provider.load_private_key(it).ok()))
        .context("the key is none of RSA (2048 to 8192 bits), P-256, P-384, P-521 and Ed25519")?;
    let leaf = as_end_entity(chain.first().context("it has no certificate")?)?;
    (CertifiedKey::new(vec![leaf], key.clone()).keys_match())
        .map_err(|_| anyhow!("the key is not that of the certificate"))?;
    Ok(Arc::new(CertifiedKey::new(chain, key).into()))
}
