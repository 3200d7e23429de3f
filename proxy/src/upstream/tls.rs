//! TLS towards the servers that a kubeconfig names.

use std::sync::Arc;

use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, Engine};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::sign::SingleCertAndKey;
use rustls::{ClientConfig, DigitallySignedStruct, Error, SignatureScheme};

use crate::config::files;
use crate::tls::trust::{self, CaBundle, Role};
use crate::tls::{PROVIDER, certificates};

/// What a kubeconfig gives in the field `{name}-data`, or else in the file `name`.
pub fn data_or_file(
    name: &str,
    data: Option<&str>,
    file: Option<&str>,
) -> anyhow::Result<Option<Vec<u8>>> {
    if let Some(data) = data.filter(|it| !it.is_empty()) {
        let decoded = BASE64_STANDARD.decode(data.split_whitespace().collect::<String>());
        return Ok(Some(
            decoded
                .ok()
                .with_context(|| format!("{name}-data is not base64"))?,
        ));
    }
    let read = |path| files::read(path).with_context(|| format!("{name}: cannot read {path}"));
    file.filter(|it| !it.is_empty()).map(read).transpose()
}

/// `None` for `insecure-skip-tls-verify`.
#[derive(Debug)]
pub struct ServerTrust(pub Option<CaBundle>);

impl ServerTrust {
    /// With no bundle, the machine's own CAs are trusted.
    pub fn of(bundle: Option<&[u8]>) -> anyhow::Result<Self> {
        let bundle = bundle.map(certificates).transpose()?;
        Ok(Self(Some(
            bundle.map_or_else(CaBundle::of_system, CaBundle::new),
        )))
    }

    pub fn config(
        self: &Arc<Self>,
        own: Option<Arc<SingleCertAndKey>>,
    ) -> Result<ClientConfig, Error> {
        let builder = ClientConfig::builder_with_provider(PROVIDER.clone())
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(self.clone());
        Ok(match own {
            Some(own) => builder.with_client_cert_resolver(own),
            None => builder.with_no_client_auth(),
        })
    }
}

impl ServerCertVerifier for ServerTrust {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if let Some(trust) = &self.0 {
            trust.verify(leaf, intermediates, Role::Server(name), now)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        trust::verify_tls12(message, leaf, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        trust::verify_tls13(message, leaf, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        trust::signature_schemes()
    }
}
