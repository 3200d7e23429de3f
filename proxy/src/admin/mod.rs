//! The plain HTTP port for probes and metrics.

mod metrics;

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

use crate::body::{self, Body};
use crate::proxy::Proxy;
use crate::{server, stores};

const MAX_CONNECTIONS: usize = 64;
const TEXT: &str = "text/plain; charset=utf-8";
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Runs for ever.
pub async fn serve(proxy: Arc<Proxy>, listener: TcpListener) {
    let seats = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(seat) = seats.clone().acquire_owned().await {
        let (stream, _) = server::accept(&listener).await;
        let proxy = proxy.clone();
        let service = service_fn(move |request: Request<_>| {
            std::future::ready(Ok::<_, Infallible>(answer(&proxy, request.uri().path())))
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

fn answer(proxy: &Proxy, path: &str) -> Response<Body> {
    let stopping = || {
        proxy
            .stopping
            .is_cancelled()
            .then(|| "shutting down".to_owned())
    };
    let (status, text) = match path {
        "/metrics" => return body::ok(OPEN_METRICS, body::full(proxy.metrics.encode(proxy))),
        "/livez" => (StatusCode::OK, "ok".to_owned()),
        "/readyz" => match stopping().or_else(|| stores::unready(proxy)) {
            Some(why) => (StatusCode::SERVICE_UNAVAILABLE, why),
            None => (StatusCode::OK, "ok".to_owned()),
        },
        _ => (
            StatusCode::NOT_FOUND,
            "try /livez, /readyz or /metrics".to_owned(),
        ),
    };
    let mut response = body::ok(TEXT, body::full(text + "\n"));
    *response.status_mut() = status;
    response
}
