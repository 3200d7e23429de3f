//! The serving certificate and the CAs of clients, which rotate without a restart.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use arc_swap::ArcSwap;

use rustls::client::danger::HandshakeSignatureValid;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{DigitallySignedStruct, DistinguishedName, ServerConfig, SignatureScheme};
use tokio_rustls::TlsAcceptor;

use super::self_signed;
use crate::auth::ClientCertificate;
use crate::config::files::{self, FileWatch};
use crate::tls::trust::{self, CaBundle, Role};
use crate::tls::{self, PROVIDER};

#[derive(Clone, Debug, clap::Args)]
pub struct TlsArgs {
    /// The serving certificate, followed by its chain [default: self-signed]
    #[arg(long, value_name = "FILE", requires = "tls_private_key_file")]
    tls_cert_file: Option<PathBuf>,
    /// The key of the serving certificate
    #[arg(long, value_name = "FILE", requires = "tls_cert_file")]
    tls_private_key_file: Option<PathBuf>,
    /// Where the self-signed certificate is kept [default: ~/.local/state/kubeveil]
    #[arg(long, value_name = "DIR")]
    cert_dir: Option<PathBuf>,
    /// Accept client certificates from these CAs, and forward their requests by impersonation
    #[arg(long, value_name = "FILE")]
    client_ca_file: Option<PathBuf>,
}

impl TlsArgs {
    /// The files that may rotate.
    pub fn files(&self) -> Vec<PathBuf> {
        let files = [
            &self.tls_cert_file,
            &self.tls_private_key_file,
            &self.client_ca_file,
        ];
        files.into_iter().flatten().cloned().collect()
    }
}

struct Material {
    config: Arc<ServerConfig>,
    chain: Vec<CertificateDer<'static>>,
    clients: Option<Arc<CaBundle>>,
}

pub struct Tls {
    args: TlsArgs,
    ip: IpAddr,
    material: ArcSwap<Material>,
}

fn certificates(flag: &str, path: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let read = || tls::certificates(&files::read(path)?);
    read().with_context(|| format!("{flag} {}", path.display()))
}

impl Material {
    fn load(args: &TlsArgs, ip: IpAddr) -> anyhow::Result<Self> {
        let (chain, key, source) = match (&args.tls_cert_file, &args.tls_private_key_file) {
            (Some(chain), Some(key)) => {
                let source = format!("--tls-private-key-file {}", key.display());
                let key = files::read(key).context(source.clone())?;
                (certificates("--tls-cert-file", chain)?, key, source)
            }
            _ => {
                let pem = self_signed::load_or_create(args.cert_dir.clone(), ip)?;
                let source = "the self-signed certificate in --cert-dir".to_owned();
                (
                    tls::certificates(&pem).context(source.clone())?,
                    pem,
                    source,
                )
            }
        };
        let clients = args
            .client_ca_file
            .as_deref()
            .map(|path| certificates("--client-ca-file", path));
        let clients = clients.transpose()?.map(CaBundle::new).map(Arc::new);
        let builder = ServerConfig::builder_with_provider(PROVIDER.clone())
            .with_safe_default_protocol_versions()?;
        let builder = match clients.clone().map(VerifiedLater) {
            Some(verifier) => builder.with_client_cert_verifier(Arc::new(verifier)),
            None => builder.with_no_client_auth(),
        };
        let mut config =
            builder.with_cert_resolver(tls::with_key(chain.clone(), &key).context(source)?);
        config.ignore_client_order = true;
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok(Self {
            config: Arc::new(config),
            chain,
            clients,
        })
    }
}

impl Tls {
    pub fn new(args: TlsArgs, ip: IpAddr) -> anyhow::Result<Self> {
        let material = ArcSwap::from_pointee(Material::load(&args, ip)?);
        Ok(Self { args, ip, material })
    }

    pub(super) fn acceptor(&self) -> TlsAcceptor {
        self.material.load().config.clone().into()
    }

    pub fn chain(&self) -> Vec<CertificateDer<'static>> {
        self.material.load().chain.clone()
    }

    /// The serving chain in PEM, for a client to trust.
    pub fn chain_pem(&self) -> String {
        self.material.load().chain.iter().map(tls::to_pem).collect()
    }

    pub(super) fn verify(&self, chain: &[CertificateDer<'_>]) -> ClientCertificate {
        let material = self.material.load();
        let (Some(clients), [leaf, rest @ ..]) = (&material.clients, chain) else {
            return ClientCertificate::Absent;
        };
        match clients.verify(leaf, rest, Role::Client, UnixTime::now()) {
            Ok(()) => ClientCertificate::read(leaf),
            Err(_) => ClientCertificate::Invalid,
        }
    }

    /// Takes up rotated files, of which `watch` tells. Runs for ever.
    pub async fn follow_rotation(self: Arc<Self>, mut watch: FileWatch) {
        loop {
            watch.changed().await;
            match Material::load(&self.args, self.ip) {
                Ok(material) => {
                    self.material.store(Arc::new(material));
                    tracing::info!("read the serving certificate and client CAs again");
                }
                Err(error) => tracing::warn!("keeping the old certificates: {error:#}"),
            }
        }
    }
}

/// The handshake proves only that the client holds its certificate's key. The chain is judged per
/// request, as the apiserver does: a bad one gets a 401 that says so, or gives way to a token.
#[derive(Debug)]
struct VerifiedLater(Arc<CaBundle>);

impl ClientCertVerifier for VerifiedLater {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &self.0.subjects
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        trust::verify_tls12(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        trust::verify_tls13(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        trust::signature_schemes()
    }
}
