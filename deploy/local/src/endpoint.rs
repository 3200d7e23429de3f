//! Where a server listens, who calls it, and the kubeconfig that joins the two.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};
use serde_json::{Value, json};

use crate::{Certificate, Client, Protocol};

/// How a caller proves who it is.
#[derive(Clone, Debug)]
pub enum Credential {
    /// It does not.
    Anonymous,
    /// A bearer token.
    Token(String),
    /// A client certificate.
    Certificate(Certificate),
}

/// A server on loopback.
#[derive(Clone, Debug)]
pub struct Endpoint {
    /// Where it listens.
    pub address: SocketAddr,
    /// The authority behind its certificate, as PEM. Without one it speaks plain HTTP.
    pub ca_pem: Option<String>,
}

impl Endpoint {
    pub(crate) fn on_free_port(ca_pem: Option<String>) -> Result<Self> {
        Ok(Self {
            address: ([127, 0, 0, 1], crate::free_port()?).into(),
            ca_pem,
        })
    }

    /// The same server, reached through a TCP relay at `address`.
    pub fn via(&self, address: SocketAddr) -> Self {
        Self {
            address,
            ..self.clone()
        }
    }

    /// Its URL, with no trailing slash.
    pub fn url(&self) -> String {
        let scheme = if self.ca_pem.is_some() {
            "https"
        } else {
            "http"
        };
        format!("{scheme}://{}", self.address)
    }

    /// A client that speaks HTTP/2 over TLS, and HTTP/1.1 without.
    ///
    /// # Panics
    /// If the authority or the client certificate is not valid PEM.
    pub fn client(&self, credential: &Credential) -> Client {
        let protocol = if self.ca_pem.is_some() {
            Protocol::Http2
        } else {
            Protocol::Http1
        };
        Client::new(self, credential, protocol).expect("certificates are well formed")
    }

    /// TLS settings that trust this server and present the caller's certificate. ALPN is left empty.
    pub fn tls_config(&self, credential: &Credential) -> Result<ClientConfig> {
        let mut roots = RootCertStore::empty();
        for authority in
            CertificateDer::pem_slice_iter(self.ca_pem.as_deref().unwrap_or("").as_bytes())
        {
            roots.add(authority?)?;
        }
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots);
        Ok(match credential {
            Credential::Certificate(certificate) => builder.with_client_auth_cert(
                CertificateDer::pem_slice_iter(certificate.cert_pem.as_bytes())
                    .collect::<Result<_, _>>()?,
                PrivateKeyDer::from_pem_slice(certificate.key_pem.as_bytes())?,
            )?,
            Credential::Anonymous | Credential::Token(_) => builder.with_no_client_auth(),
        })
    }

    /// A kubeconfig whose one cluster, user and context are each named `local`.
    pub fn kubeconfig(&self, credential: &Credential) -> Value {
        let user = match credential {
            Credential::Anonymous => json!({}),
            Credential::Token(token) => json!({"token": token}),
            Credential::Certificate(certificate) => json!({
                "client-certificate-data": BASE64_STANDARD.encode(&certificate.cert_pem),
                "client-key-data": BASE64_STANDARD.encode(&certificate.key_pem),
            }),
        };
        let mut cluster = json!({"server": self.url()});
        if let Some(authority) = &self.ca_pem {
            cluster["certificate-authority-data"] = BASE64_STANDARD.encode(authority).into();
        }
        json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "local", "cluster": cluster}],
            "users": [{"name": "local", "user": user}],
            "contexts": [{"name": "local", "context": {"cluster": "local", "user": "local"}}],
            "current-context": "local",
        })
    }
}
