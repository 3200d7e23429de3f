//! The TLS server of the harness's own child processes.

use std::{convert::Infallible, net::SocketAddr, path::PathBuf, sync::Arc};

use anyhow::Result;
use bytes::Bytes;
use futures::FutureExt;
use http::{Request, Response};
use hyper::{
    body::{Body, Incoming},
    service::service_fn,
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;
use tower::BoxError;

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    #[arg(long)]
    listen: SocketAddr,
    #[arg(long)]
    tls_cert_file: PathBuf,
    #[arg(long)]
    tls_private_key_file: PathBuf,
}

pub async fn serve<F, B>(
    options: Options,
    answer: impl Fn(Request<Incoming>) -> F + Clone + Send + Sync + 'static,
) -> Result<()>
where
    F: Future<Output = Response<B>> + Send + 'static,
    B: Body<Data = Bytes, Error = BoxError> + Send + 'static,
{
    let certificate = CertificateDer::from_pem_file(options.tls_cert_file)?;
    let key = PrivateKeyDer::from_pem_file(options.tls_private_key_file)?;
    let mut provider = rustls::crypto::aws_lc_rs::default_provider();
    // The suite that the apiserver and the proxy choose.
    let suite = rustls::CipherSuite::TLS13_AES_128_GCM_SHA256;
    provider.cipher_suites.retain(|it| it.suite() == suite);
    let provider = Arc::new(provider);
    let mut tls = rustls::ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![certificate], key)?;
    tls.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    let acceptor = TlsAcceptor::from(Arc::new(tls));
    let listener = TcpListener::bind(options.listen).await?;
    loop {
        let (tcp, _) = listener.accept().await?;
        tcp.set_nodelay(true)?;
        let (handshake, answer) = (acceptor.accept(tcp), answer.clone());
        let service = service_fn(move |request| answer(request).map(Ok::<_, Infallible>));
        tokio::spawn(async move {
            let io = TokioIo::new(handshake.await?);
            auto::Builder::new(TokioExecutor::new())
                .serve_connection(io, service)
                .await
        });
    }
}
