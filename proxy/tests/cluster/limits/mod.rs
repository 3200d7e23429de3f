//! Past a limit the refusal names it, and nobody else pays.

mod forwarded;
mod input;
mod memory;
mod queue;
mod stalls;
mod stores;
mod strangers;
mod upstream;
mod users;

use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::support::*;

async fn limited(limits: Value) -> Veil<'static> {
    cluster().await.proxy(json!({"limits": limits})).await
}

/// A TLS connection with a small receive buffer, on which `text` has been sent.
async fn connect(proxy: &Veil<'_>, text: &str) -> TlsStream<TcpStream> {
    let endpoint = proxy.endpoint();
    let tls = TlsConnector::from(Arc::new(
        endpoint.tls_config(&Credential::Anonymous).unwrap(),
    ));
    // A busy machine can miss a short clientTimeout.
    eventually("a connection", async || {
        let socket = TcpSocket::new_v4()?;
        socket.set_recv_buffer_size(4096)?;
        let tcp = socket.connect(endpoint.address).await?;
        let mut stream = tls.connect(endpoint.address.ip().into(), tcp).await?;
        stream.write_all(text.as_bytes()).await?;
        stream.flush().await.map(|()| stream)
    })
    .await
}

/// All that comes until the connection ends, in whatever way.
async fn until_closed(mut stream: impl AsyncRead + Unpin) -> String {
    let mut bytes = Vec::new();
    let _ = in_time("the connection to end", stream.read_to_end(&mut bytes)).await;
    String::from_utf8_lossy(&bytes).into_owned()
}

/// The head of an HTTP/1.1 request, with `length` bytes of JSON to follow.
fn head(line: &str, token: &str, length: usize) -> String {
    format!(
        "{line} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\n\
         Content-Type: {JSON}\r\nContent-Length: {length}\r\n\r\n"
    )
}

#[track_caller]
fn assert_refusal(reply: &Reply, code: u16, limit: &str) {
    let status = decode(reply);
    let names_limit = status["message"]
        .as_str()
        .is_some_and(|it| it.contains(limit));
    assert!(
        reply.status == code && status["kind"] == "Status" && names_limit,
        "expected {code} naming {limit:?}: {reply:?}"
    );
}
