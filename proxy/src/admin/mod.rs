//! The plain HTTP port for probes, metrics and the status report.

mod freshness;
mod gauges;
mod report;

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use http::{Request, Response, StatusCode};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

pub use freshness::Freshness;
pub use report::{Report, Top};

use crate::auth::Authorizer;
use crate::body::{self, Body};
use crate::resource::Registry;
use crate::server::{self, Callers};
use crate::services::Services;
use crate::tasks::Tasks;
use crate::upstream::JSON;

pub const DEFAULT_ADDRESS: &str = "127.0.0.1:8444";
const MAX_CONNECTIONS: usize = 64;
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// A report waits this long for what it asks the apiserver.
const MAX_ASKING: Duration = Duration::from_secs(3);
const TEXT: &str = "text/plain; charset=utf-8";
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// What the admin port reports on.
pub struct Admin {
    pub services: Arc<Services>,
    pub registry: Arc<Registry>,
    pub callers: Arc<Callers>,
    pub authorizer: Arc<Authorizer>,
    /// That which serves requests.
    pub runtime: tokio::runtime::Handle,
}

/// Serves on a thread of its own, so that no probe waits behind a request.
pub fn start(admin: Arc<Admin>, listener: TcpListener) -> std::io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let entered = runtime.enter();
    let listener = Arc::new(TcpListener::from_std(listener.into_std()?)?);
    (admin.services.tasks).keep_running("admin", (admin.clone(), listener), |it| serve(it.0, it.1));
    drop(entered);
    let thread = std::thread::Builder::new().name("admin".to_owned());
    thread
        .spawn(move || runtime.block_on(std::future::pending::<()>()))
        .map(drop)
}

/// Runs for ever.
async fn serve(admin: Arc<Admin>, listener: Arc<TcpListener>) {
    let mut connections = VecDeque::<AbortOnDropHandle<_>>::new();
    loop {
        let (stream, from) = server::accept(&listener).await;
        // The oldest gives way, or idle connections could fail the probes and get the proxy killed.
        connections.retain(|connection| !connection.is_finished());
        if connections.len() >= MAX_CONNECTIONS {
            connections.pop_front();
        }
        let Ok(to) = stream.local_addr() else {
            continue;
        };
        let (admin, ends) = (admin.clone(), [from.ip(), to.ip()]);
        let service = service_fn(move |request: Request<_>| {
            let admin = admin.clone();
            async move { Ok::<_, Infallible>(answer(&admin, request.uri().path(), ends).await) }
        });
        let connection = (http1::Builder::new().timer(TokioTimer::new()))
            .header_read_timeout(IDLE_TIMEOUT)
            .serve_connection(TokioIo::new(stream), service);
        connections.push_back(AbortOnDropHandle::new(tokio::spawn(connection)));
    }
}

fn unready(admin: &Admin) -> Option<String> {
    let is_stopping = admin.services.shutdown.stopping.is_cancelled();
    let stopping = || is_stopping.then(|| "shutting down".to_owned());
    let was_reached = admin.services.upstream.outage.availability().was_reached;
    let unreached = || (!was_reached).then(|| "no apiserver has answered yet".to_owned());
    (dead_task(&admin.services.tasks).or_else(stopping))
        .or_else(unreached)
        .or_else(|| admin.registry.unready())
}

fn dead_task(tasks: &Tasks) -> Option<String> {
    tasks.dead().map(|name| format!("the task {name} has died"))
}

fn probe(failure: Option<String>) -> Response<Body> {
    match failure {
        Some(why) => text(StatusCode::SERVICE_UNAVAILABLE, &why),
        None => text(StatusCode::OK, "ok"),
    }
}

async fn answer(admin: &Admin, path: &str, ends: [IpAddr; 2]) -> Response<Body> {
    match path {
        "/livez" => probe(dead_task(&admin.services.tasks)),
        "/readyz" => probe(unready(admin)),
        "/metrics" => body::ok(OPEN_METRICS, body::full(gauges::scrape(admin))),
        "/status" | "/top" => {
            on_loopback(ends, async {
                let naming = admin.callers.clone().name_costliest(path == "/status");
                let chain = (path == "/status").then(|| admin.authorizer.clone().check_chain());
                let asking = futures::future::join(naming, OptionFuture::from(chain));
                drop(timeout(MAX_ASKING, admin.runtime.spawn(asking)).await);
                match path {
                    "/top" => json!(Top::of(admin)),
                    _ => json!(Report::of(admin)),
                }
            })
            .await
        }
        _ => text(
            StatusCode::NOT_FOUND,
            "try /livez, /readyz, /metrics, /status or /top",
        ),
    }
}

/// Both ends count, since a mesh's sidecar connects from loopback on behalf of any other pod.
async fn on_loopback(ends: [IpAddr; 2], report: impl Future<Output = Value>) -> Response<Body> {
    // A listener on `[::]` sees IPv4 clients at mapped addresses.
    match ends.iter().all(|it| it.to_canonical().is_loopback()) {
        true => body::ok(JSON, body::full(report.await.to_string())),
        false => text(
            StatusCode::FORBIDDEN,
            "this report names users, so it is served on loopback only",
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
    async fn the_death_of_a_vital_task_fails_the_probe() {
        let tasks = Tasks::new(crate::telemetry::metrics::Metrics::new());
        tasks.run_vital("done", async { true }).await.unwrap();
        assert_eq!(probe(dead_task(&tasks)).status(), 200);
        let panics = async { panic!("on purpose") };
        tasks.run_vital("server", panics).await.unwrap();
        assert_eq!(probe(dead_task(&tasks)).status(), 503);
    }

    #[tokio::test]
    async fn only_loopback_gets_the_report() {
        for (from, to, code) in [
            ("127.0.0.1", "127.0.0.1", 200),
            ("::1", "::1", 200),
            ("::ffff:127.0.0.1", "::ffff:127.0.0.1", 200),
            ("127.0.0.6", "192.0.2.1", 403),
            ("192.0.2.1", "127.0.0.1", 403),
            ("::ffff:192.0.2.1", "::ffff:127.0.0.1", 403),
            ("2001:db8::1", "2001:db8::2", 403),
        ] {
            let ends = [from, to].map(|it| it.parse().unwrap());
            let reply = on_loopback(ends, async { json!("alice") }).await;
            assert_eq!(reply.status(), code, "{from}");
            let body = reply.collect().await.unwrap().to_bytes();
            assert_eq!(body == r#""alice""#, code == 200, "{from}");
        }
    }
}
