//! The plain HTTP port for probes, metrics and the status report.

mod callers;
mod gauges;
mod metrics;
mod reads;
mod report;

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use http::{Request, Response, StatusCode};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

pub use metrics::Metrics;
pub use report::Report;

use crate::body::{self, Body};
use crate::proxy::Proxy;
use crate::upstream::JSON;
use crate::{server, stores};

pub const DEFAULT_ADDRESS: &str = "127.0.0.1:8444";
const MAX_CONNECTIONS: usize = 64;
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
const TEXT: &str = "text/plain; charset=utf-8";
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Runs for ever.
pub async fn serve(proxy: Arc<Proxy>, listener: TcpListener) {
    let mut connections = VecDeque::<AbortOnDropHandle<_>>::new();
    loop {
        let (stream, from) = server::accept(&listener).await;
        // The oldest gives way, or idle connections could fail the probes and get the proxy killed.
        connections.retain(|connection| !connection.is_finished());
        if connections.len() >= MAX_CONNECTIONS {
            connections.pop_front();
        }
        let proxy = proxy.clone();
        let service = service_fn(move |request: Request<_>| {
            let response = answer(&proxy, request.uri().path(), from.ip());
            std::future::ready(Ok::<_, Infallible>(response))
        });
        let connection = (http1::Builder::new().timer(TokioTimer::new()))
            .header_read_timeout(IDLE_TIMEOUT)
            .serve_connection(TokioIo::new(stream), service);
        connections.push_back(AbortOnDropHandle::new(tokio::spawn(connection)));
    }
}

fn unready(proxy: &Proxy) -> Option<String> {
    match proxy.stopping.is_cancelled() {
        true => Some("shutting down".to_owned()),
        false => stores::unready(proxy),
    }
}

fn answer(proxy: &Proxy, path: &str, from: IpAddr) -> Response<Body> {
    match path {
        "/livez" => text(StatusCode::OK, "ok"),
        "/readyz" => match unready(proxy) {
            Some(why) => text(StatusCode::SERVICE_UNAVAILABLE, &why),
            None => text(StatusCode::OK, "ok"),
        },
        "/metrics" => body::ok(OPEN_METRICS, body::full(proxy.metrics.encode(proxy))),
        "/status" => status(from, || json!(Report::of(proxy))),
        _ => text(
            StatusCode::NOT_FOUND,
            "try /livez, /readyz, /metrics or /status",
        ),
    }
}

fn status(from: IpAddr, report: impl FnOnce() -> Value) -> Response<Body> {
    // A listener on `[::]` sees IPv4 clients at mapped addresses.
    match from.to_canonical().is_loopback() {
        true => body::ok(JSON, body::full(report().to_string())),
        false => text(
            StatusCode::FORBIDDEN,
            "/status names users, so it is served on loopback only",
        ),
    }
}

fn text(status: StatusCode, line: &str) -> Response<Body> {
    let mut response = body::ok(TEXT, body::full(format!("{line}\n")));
    *response.status_mut() = status;
    response
}

#[cfg(test)]
mod tests {
    use http_body_util::BodyExt;

    use super::*;

    #[tokio::test]
    async fn only_loopback_gets_the_report() {
        for (from, code) in [
            ("127.0.0.1", 200),
            ("::1", 200),
            ("::ffff:127.0.0.1", 200),
            ("192.0.2.1", 403),
            ("::ffff:192.0.2.1", 403),
            ("2001:db8::1", 403),
        ] {
            let reply = status(from.parse().unwrap(), || json!("alice"));
            assert_eq!(reply.status(), code, "{from}");
            let body = reply.collect().await.unwrap().to_bytes();
            assert_eq!(body == r#""alice""#, code == 200, "{from}");
        }
    }
}
