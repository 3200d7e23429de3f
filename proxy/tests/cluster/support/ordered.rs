//! An HTTP/2 connection whose requests reach the server in the order in which they were made.

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http2::{self, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo};
use kubeveil_local::{Credential, Endpoint, Reply, Request};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::in_time;

/// [`super::Api`] sends each request from a task of its own, so one can overtake another.
pub struct OrderedConnection {
    url: String,
    credential: Credential,
    sender: SendRequest<Full<Bytes>>,
}

impl OrderedConnection {
    /// Connects to `endpoint`, which must serve TLS.
    pub async fn to(endpoint: &Endpoint, credential: &Credential) -> Self {
        let mut tls = endpoint.tls_config(credential).unwrap();
        tls.alpn_protocols = vec![b"h2".to_vec()];
        let tcp = TcpStream::connect(endpoint.address).await.unwrap();
        tcp.set_nodelay(true).unwrap();
        let connector = TlsConnector::from(std::sync::Arc::new(tls));
        let stream = connector.connect(endpoint.address.ip().into(), tcp).await;
        let handshake = http2::handshake(TokioExecutor::new(), TokioIo::new(stream.unwrap()));
        let (sender, connection) = handshake.await.unwrap();
        tokio::spawn(connection);
        Self {
            url: endpoint.url(),
            credential: credential.clone(),
            sender,
        }
    }

    /// Queues `request` now, whether or not its reply is awaited yet.
    pub fn send(&mut self, request: &Request) -> impl Future<Output = Reply> + use<> {
        let url = format!("{}{}", self.url, request.target);
        let mut builder = http::Request::builder().method(&request.method).uri(&url);
        if let Credential::Token(token) = &self.credential {
            builder = builder.header("authorization", format!("Bearer {token}"));
        }
        for (name, value) in &request.headers {
            builder = builder.header(name, value);
        }
        let body = Full::new(request.body.clone());
        let response = self.sender.send_request(builder.body(body).unwrap());
        in_time(url, async {
            let (head, body) = response.await.unwrap().into_parts();
            Reply {
                status: head.status,
                version: head.version,
                headers: head.headers,
                body: body.collect().await.unwrap().to_bytes(),
            }
        })
    }
}
