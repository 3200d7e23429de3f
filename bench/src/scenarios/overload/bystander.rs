//! Another user's small cached reads, and a kubelet's probes, while the proxy is overloaded.

use std::time::Duration;

use anyhow::{Context, Error, Result};
use futures::{FutureExt, StreamExt, stream};
use kubeveil_cache::wire::Encoding;
use tokio::{
    runtime::Builder,
    sync::oneshot,
    task::{JoinHandle, spawn_blocking},
    time::{interval, timeout},
};

use crate::{
    check::is_hit,
    client::{Endpoint, Protocol},
    report::Bystander,
    servers::Running,
    stats::Latency,
};

/// No load reads this resource, so its store is small in every case.
pub const READ: &str = "/api/v1/namespaces?resourceVersion=0";
/// One for reads and one for a probe.
pub const CONNECTIONS: usize = 2;
const READ_PERIOD: Duration = Duration::from_millis(50);
const PROBE_PERIOD: Duration = Duration::from_millis(100);
const PATIENCE: Duration = Duration::from_secs(5);

/// The figures, and the first failure.
type Seen = (Bystander, Option<Error>);

/// A bystander at work, until this is dropped.
pub struct Visit {
    stop: oneshot::Sender<()>,
    thread: JoinHandle<Result<Seen>>,
}

impl Visit {
    pub async fn leave(self) -> Result<Seen> {
        drop(self.stop);
        self.thread.await?
    }
}

/// Sends on time whether or not earlier requests have ended, so that a stall shows in full.
async fn repeat<T>(
    period: Duration,
    stop: impl Future,
    request: impl AsyncFn() -> Result<T>,
) -> (Vec<Duration>, Vec<Result<T>>) {
    let request = &request;
    let ticks = stream::unfold(interval(period), |mut ticks| async move {
        Some((ticks.tick().await, ticks))
    });
    let timed = ticks.take_until(stop).map(|due| async move {
        let outcome = timeout(PATIENCE, request()).await.context("no answer");
        (due.elapsed(), outcome.flatten())
    });
    timed.buffer_unordered(usize::MAX).unzip().await
}

async fn observe(
    reader: Endpoint,
    admin: Endpoint,
    ready: oneshot::Sender<()>,
    stop: oneshot::Receiver<()>,
) -> Result<Seen> {
    let mut connection = reader.connect().await?;
    // This pays for the token's first access review.
    connection.fetch(READ, Encoding::Json).await?;
    let _ = ready.send(());

    let read = async || {
        let reply = connection.share()?.fetch(READ, Encoding::Json).await?;
        Ok(is_hit(reply.headers()))
    };
    let probe = async || admin.connect().await?.fetch("/livez", Encoding::Json).await;
    let stop = stop.shared();
    let ((read_times, reads), (probe_times, probes)) = tokio::join!(
        repeat(READ_PERIOD, stop.clone(), read),
        repeat(PROBE_PERIOD, stop, probe)
    );

    let forwarded = reads.iter().filter(|it| matches!(it, Ok(false))).count();
    let failed_probes = probes
        .into_iter()
        .filter_map(|it| it.context("/livez").err());
    let failures: Vec<_> = reads
        .into_iter()
        .filter_map(Result::err)
        .chain(failed_probes)
        .collect();
    let figures = Bystander {
        latency: Latency::of(&read_times),
        forwarded,
        failures: failures.len(),
        livez_max_seconds: probe_times
            .into_iter()
            .max()
            .unwrap_or_default()
            .as_secs_f64(),
    };
    Ok((figures, failures.into_iter().next()))
}

/// Returns once the first read is answered.
pub async fn arrive(proxy: &Running, token: &str) -> Result<Visit> {
    let reader = proxy
        .endpoint
        .with_token(token)?
        .with_protocol(Protocol::Http2);
    let admin = proxy.admin.clone().context("no admin port")?;
    let (ready, is_ready) = oneshot::channel();
    let (stop, is_stopped) = oneshot::channel();
    // On the load's thread it would measure the harness's own queue.
    let thread = spawn_blocking(move || {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(observe(reader, admin, ready, is_stopped))
    });
    if let Err(gone) = is_ready.await {
        let cause = thread.await?.err().unwrap_or(gone.into());
        return Err(cause.context("the bystander's first read"));
    }
    Ok(Visit { stop, thread })
}
