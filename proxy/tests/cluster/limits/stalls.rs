//! A client that trickles or stops reading is dropped, and nobody else waits.

use std::time::Duration;

use http_body_util::{BodyExt, Empty};
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use super::{assert_refusal, connect, head, limited, until_closed};
use crate::support::*;

/// Sends a GET over HTTP/2 and takes one byte of the reply. The task ends with the connection.
pub(super) async fn unread_stream(
    proxy: &Veil<'_>,
    token: &str,
    path: &str,
) -> impl Future + use<> {
    let (mut sender, connection) = http2::Builder::new(TokioExecutor::new())
        .initial_stream_window_size(1)
        .handshake(TokioIo::new(connect(proxy, "").await))
        .await
        .unwrap();
    let connection = tokio::spawn(connection);
    let request = http::Request::get(format!("{}{path}", proxy.endpoint().url()))
        .header("authorization", format!("Bearer {token}"))
        .body(Empty::<bytes::Bytes>::new());
    let reply = in_time(path, sender.send_request(request.unwrap()))
        .await
        .unwrap();
    async move { (connection.await, reply, sender) }
}

#[tokio::test]
async fn a_client_that_never_finishes_its_request_is_dropped() {
    let proxy = limited(json!({"clientTimeout": "2s"})).await;
    let silent = TcpStream::connect(proxy.endpoint().address).await.unwrap();
    let trickle = async {
        let mut stream = connect(&proxy, "GET /version HTTP/1.1\r\nX-Slow: ").await;
        while stream.write_all(b"x").await.is_ok() && stream.flush().await.is_ok() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    let token = cluster().await.plane.token("admin");
    let create = head("POST /api/v1/namespaces/default/configmaps", &token, 100) + "{";
    let short_body = eventually("a 408", async || {
        let reply = until_closed(connect(&proxy, &create).await).await;
        let says_why = reply.starts_with("HTTP/1.1 408") && reply.contains("clientTimeout");
        says_why.then_some(()).ok_or(reply)
    });
    let others = proxy.answers("/version", 200);
    tokio::join!(
        until_closed(silent),
        in_time("the drop", trickle),
        short_body,
        others
    );
}

#[tokio::test]
async fn a_client_that_stops_reading_is_dropped_and_its_slots_are_freed() {
    let cluster = cluster().await;
    let (crd, ns) = (cluster.crd().await, cluster.namespace().await);
    let limits = json!({"clientTimeout": "3s", "watchesPerUser": 1, "requestsPerUser": 1});
    let proxy = limited(limits).await;
    let (widgets, large) = (crd.within(&ns), "x".repeat(1 << 20));
    cluster
        .create(&widgets, crd.object("large").with("spec.text", large))
        .await;
    let list = Request::get(&widgets).at("0");
    let mut healthy = proxy.watch_from(&list, Either).await;
    healthy.expect("ADDED", "large").await;
    let token_of_reader = async || {
        let user = cluster
            .user_with(Some(&ns), &[rule("list watch", &crd.resource)])
            .await;
        proxy
            .called_by(&user.credential)
            .answers("/version", 200)
            .await;
        cluster.plane.token(&user.name)
    };
    let tokens = [token_of_reader().await, token_of_reader().await];

    // More replies than the sockets hold, and a watch that HTTP/2's flow control holds back.
    let lists = head(&format!("GET {}", list.target), &tokens[0], 0).repeat(32);
    let _at_the_socket = connect(&proxy, &lists).await;
    let watch = list.clone().watching().query("timeoutSeconds", "600");
    let in_flow_control = unread_stream(&proxy, &tokens[1], &watch.target).await;
    cluster.create(&widgets, crd.object("next")).await;
    healthy.expect("ADDED", "next").await;

    in_time("the stalled watch to be cut", in_flow_control).await;
    eventually("both to be dropped", async || {
        let metrics = proxy.admin_port().send("/metrics").await;
        same(metrics.text().contains("dropped_clients_total 2"), true)
    })
    .await;
    let [lister, watcher] = tokens.map(|token| proxy.called_by(&Credential::Token(token)));
    lister.answers(&list, 200).await;
    watcher
        .answers(list.watching().query("timeoutSeconds", "1"), 200)
        .await;
}

#[tokio::test]
async fn an_unread_stream_is_reset_and_its_connection_goes_on() {
    let widgets = Widgets::create(4, 500_000).await;
    let proxy = limited(json!({"clientTimeout": "2s"})).await;
    let list = widgets.list().at("0");
    proxy.warm(&list).await;
    let (mut sender, connection) = http2::Builder::new(TokioExecutor::new())
        .initial_stream_window_size(1 << 16)
        .handshake(TokioIo::new(connect(&proxy, "").await))
        .await
        .unwrap();
    tokio::spawn(connection);
    let mut get = async |read: Request| {
        let request = http::Request::get(format!("{}{}", proxy.endpoint().url(), read.target))
            .header(
                "authorization",
                format!("Bearer {}", widgets.cluster.plane.token("admin")),
            )
            .body(Empty::<bytes::Bytes>::new());
        sender
            .send_request(request.unwrap())
            .await
            .unwrap()
            .into_body()
    };
    let mut healthy = get(list.clone().labels("later").watching()).await;
    let unread = get(list).await;
    eventually("the reset", async || {
        same(proxy.counted("dropped_clients_total", &[]).await, 1)
    })
    .await;
    assert!(in_time("its end", unread.collect()).await.is_err());
    widgets
        .cluster
        .create(
            widgets.path(),
            widgets.crd.object("new").labelled("later", ""),
        )
        .await;
    let frame = in_time("an event", healthy.frame()).await.unwrap().unwrap();
    assert!(frame.data_ref().unwrap().starts_with(br#"{"type":"ADDED""#));
}

#[tokio::test]
async fn an_unread_reply_counts_against_its_user() {
    let cluster = cluster().await;
    let proxy = limited(json!({"requestsPerUser": 1, "clientTimeout": "5m"})).await;
    let user = cluster.user();
    let _unread = unread_stream(&proxy, &cluster.plane.token(&user.name), "/version").await;
    let reply = proxy.called_by(&user.credential).send("/version").await;
    assert_refusal(&reply, 429, "requestsPerUser is 1");
}
