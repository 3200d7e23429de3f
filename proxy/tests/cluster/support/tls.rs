//! TLS for the tests' own servers.

use std::sync::{Arc, LazyLock};

use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::TlsAcceptor;

pub fn acceptor(certificate: CertificateDer<'static>, key: PrivateKeyDer<'static>) -> TlsAcceptor {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let tls = rustls::ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![certificate], key);
    Arc::new(tls.unwrap()).into()
}

/// For loopback, with the certificate that its clients must trust. It is the same for all servers.
pub fn self_signed() -> (TlsAcceptor, String) {
    static SHARED: LazyLock<(TlsAcceptor, String)> = LazyLock::new(|| {
        let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        let key = made.signing_key.serialize_der().try_into().unwrap();
        (acceptor(made.cert.der().clone(), key), made.cert.pem())
    });
    SHARED.clone()
}
