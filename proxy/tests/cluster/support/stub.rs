//! An HTTP server on loopback whose behaviour a test gives as a function.

use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::Result;
use http::Response;
use http_body_util::{BodyExt, Either as EitherBody, Full};
use hyper::body::{Body, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use kubeveil_local::{Credential, Endpoint, Reply, Request};
use serde_json::Value;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;
use tokio_util::task::AbortOnDropHandle;

use super::{Cluster, JSON};

/// It runs on the test's runtime until it is dropped.
pub struct Stub {
    /// Where clients reach it.
    pub endpoint: Endpoint,
    _accepting: AbortOnDropHandle<()>,
}

impl Stub {
    /// Answers each JSON body with another.
    pub async fn webhook(answer: impl Fn(Value) -> Value + Send + Sync + 'static) -> Self {
        Self::serve(None, move |request| {
            let body = answer(serde_json::from_slice(&request.body).unwrap());
            let response = Response::builder().header("content-type", JSON);
            std::future::ready(response.body(body.to_string()).map_err(Into::into))
        })
        .await
    }

    /// Answers over TLS with a status and JSON. Its certificate is from the authority of `cluster`.
    pub async fn with_tls(
        cluster: &Cluster,
        answer: impl Fn(Request) -> (u16, Value) + Send + Sync + 'static,
    ) -> Self {
        let tls = (cluster.acceptor(), cluster.plane.authority().pem());
        Self::serve(Some(tls), move |request| {
            let (status, body) = answer(request);
            let response = Response::builder()
                .status(status)
                .header("content-type", JSON);
            std::future::ready(response.body(body.to_string()).map_err(Into::into))
        })
        .await
    }

    /// Passes each request on to `apiserver`, as `change` leaves it.
    pub async fn in_front_of(
        apiserver: &Endpoint,
        change: impl Fn(&mut Request) + Send + Sync + 'static,
    ) -> Self {
        Self::gateway(true, apiserver, change).await
    }

    /// The same, with or without TLS.
    pub async fn gateway(
        has_tls: bool,
        apiserver: &Endpoint,
        change: impl Fn(&mut Request) + Send + Sync + 'static,
    ) -> Self {
        let apiserver = apiserver.client(&Credential::Anonymous);
        Self::serve(has_tls.then(super::tls::self_signed), move |mut request| {
            change(&mut request);
            let apiserver = apiserver.clone();
            async move { apiserver.open(request).await }
        })
        .await
    }

    /// The same over TLS, with the reply to each request whose target has `text`, and is no watch,
    /// as `change` leaves it. An error cuts the connection.
    pub async fn changing_replies(
        apiserver: &Endpoint,
        text: &'static str,
        change: impl Fn(&mut Reply) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let (apiserver, change) = (apiserver.client(&Credential::Anonymous), Arc::new(change));
        Self::serve(Some(super::tls::self_signed()), move |request| {
            let (apiserver, change) = (apiserver.clone(), change.clone());
            async move {
                if !request.target.contains(text) || request.target.contains("watch=") {
                    return Ok(apiserver.open(request).await?.map(EitherBody::Left));
                }
                let mut reply = apiserver.send(&request).await?;
                change(&mut reply)?;
                reply.headers.remove("content-length");
                let mut response = Response::new(EitherBody::Right(Full::new(reply.body)));
                (*response.status_mut(), *response.headers_mut()) = (reply.status, reply.headers);
                Ok(response)
            }
        })
        .await
    }

    async fn serve<F, B>(
        tls: Option<(TlsAcceptor, String)>,
        answer: impl Fn(Request) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Response<B>>> + Send + 'static,
        B: Body<Data: Send, Error: Into<Box<dyn std::error::Error + Send + Sync>>> + Send + 'static,
    {
        let answer = Arc::new(answer);
        Self::listen(tls, move |request| {
            let answer = answer.clone();
            async move { answer(read(request).await?).await }
        })
        .await
    }

    /// Answers each request as it came. `tls` has the certificate that clients must trust.
    pub async fn listen<F, B>(
        tls: Option<(TlsAcceptor, String)>,
        answer: impl Fn(http::Request<Incoming>) -> F + Clone + Send + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Response<B>>> + Send + 'static,
        B: Body<Data: Send, Error: Into<Box<dyn std::error::Error + Send + Sync>>> + Send + 'static,
    {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let (address, (acceptor, ca_pem)) = (listener.local_addr().unwrap(), tls.unzip());
        let accepting = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                let (stream, _) = listener.accept().await.unwrap();
                stream.set_nodelay(true).unwrap();
                let service = service_fn(answer.clone());
                let acceptor = acceptor.clone();
                connections.spawn(async move {
                    let stream = match acceptor {
                        Some(acceptor) => Either::Left(acceptor.accept(stream).await.ok()?),
                        None => Either::Right(stream),
                    };
                    http1::Builder::new()
                        .serve_connection(TokioIo::new(stream), service)
                        .await
                        .ok()
                });
            }
        });
        Self {
            endpoint: Endpoint { address, ca_pem },
            _accepting: AbortOnDropHandle::new(accepting),
        }
    }
}

async fn read(request: http::Request<Incoming>) -> Result<Request> {
    let (head, body) = request.into_parts();
    let mut request = Request::new(head.method, head.uri.to_string());
    request.body = body.collect().await?.to_bytes();
    for (name, value) in head.headers.iter().filter(|(name, _)| *name != "host") {
        request = request.header(name.as_str(), value.to_str()?);
    }
    Ok(request)
}
