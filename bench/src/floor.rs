//! The floor: a bare hyper and rustls server that answers `/N` with N bytes.

use std::{convert::Infallible, net::SocketAddr, path::PathBuf, sync::Arc};

use anyhow::Result;
use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{Either, Full, StreamBody};
use hyper::{
    body::{Frame, Incoming},
    service::service_fn,
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

static CHUNK: [u8; 256 << 10] = [0; _];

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

pub async fn serve(options: Options) -> Result<()> {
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
        let handshake = acceptor.accept(tcp);
        tokio::spawn(async move {
            let io = TokioIo::new(handshake.await?);
            auto::Builder::new(TokioExecutor::new())
                .serve_connection(io, service_fn(answer))
                .await
        });
    }
}

async fn answer(
    request: Request<Incoming>,
) -> Result<Response<impl hyper::body::Body<Data = Bytes, Error = tower::BoxError>>, Infallible> {
    let size: usize = request
        .uri()
        .path()
        .trim_start_matches('/')
        .parse()
        .unwrap_or_default();
    let piece = move |offset: usize| Bytes::from_static(&CHUNK[..CHUNK.len().min(size - offset)]);
    Ok(Response::new(if size <= CHUNK.len() {
        Either::Left(Full::new(piece(0)))
    } else {
        let frames = (0..size).step_by(CHUNK.len()).map(piece).map(Frame::data);
        Either::Right(StreamBody::new(futures::stream::iter(
            frames.map(Ok::<_, Infallible>),
        )))
    }))
}
