//! The plain HTTP port for probes, metrics and the status report.

mod callers;
mod gauges;
mod metrics;
mod reads;
mod report;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use http::{Request, Response, StatusCode};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

pub use metrics::Metrics;
pub use report::Report;

use crate::body::{self, Body};
use crate::proxy::Proxy;
use crate::upstream::JSON;
use crate::{server, stores};

pub const DEFAULT_ADDRESS: &str = "127.0.0.1:8444";
const MAX_CONNECTIONS: usize = 64;
const TEXT: &str = "text/plain; charset=utf-8";
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Runs for ever.
pub async fn serve(proxy: Arc<Proxy>, listener: TcpListener) {
    let seats = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(seat) = seats.clone().acquire_owned().await {
        let (stream, from) = server::accept(&listener).await;
        let is_local = from.ip().to_canonical().is_loopback();
        let proxy = proxy.clone();
        let service = service_fn(move |request: Request<_>| {
            std::future::ready(Ok::<_, Infallible>(answer(
                &proxy,
                request.uri().path(),
                is_local,
            )))
        });
        let connection = (http1::Builder::new().timer(TokioTimer::new()))
            .header_read_timeout(Duration::from_secs(10))
            .serve_connection(TokioIo::new(stream), service);
        tokio::spawn(async move {
            let _ = connection.await;
            drop(seat);
        });
    }
}

fn unready(proxy: &Proxy) -> Option<String> {
    match proxy.stopping.is_cancelled() {
        true => Some("shutting down".to_owned()),
        false => stores::unready(proxy),
    }
}

fn answer(proxy: &Proxy, path: &str, is_local: bool) -> Response<Body> {
    let (status, text) = match path {
        "/metrics" => return body::ok(OPEN_METRICS, body::full(proxy.metrics.encode(proxy))),
        "/status" if is_local => {
            let report = serde_json::json!(Report::of(proxy)).to_string();
            return body::ok(JSON, body::full(report));
        }
        "/status" => (
            StatusCode::FORBIDDEN,
            "/status names users, so it is served on loopback only".to_owned(),
        ),
        "/livez" => (StatusCode::OK, "ok".to_owned()),
        "/readyz" => match unready(proxy) {
            Some(why) => (StatusCode::SERVICE_UNAVAILABLE, why),
            None => (StatusCode::OK, "ok".to_owned()),
        },
        _ => (
            StatusCode::NOT_FOUND,
            "try /livez, /readyz, /metrics or /status".to_owned(),
        ),
    };
    let mut response = body::ok(TEXT, body::full(text + "\n"));
    *response.status_mut() = status;
    response
}
