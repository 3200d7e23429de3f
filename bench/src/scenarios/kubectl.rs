//! Real kubectl asks for 20 pods by a field. Without the proxy it has to fetch the full Table.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use kubeveil_cache::wire::Encoding;
use tokio::process::Command;

use super::{Scale, Scenario};
use crate::{
    dataset::{self, APP_SIZE},
    report::{Row, Server},
    session::Session,
    stats::Latency,
};

const LEAST_RUNS: usize = 2;

async fn measure(session: &Session, server: Server, selector: &str, rows: usize) -> Result<Row> {
    let target = session.start(server).await?;
    target.fill_store("pods", Encoding::Json).await?;
    let folder = tempfile::tempdir()?;
    let kubeconfig = target
        .running
        .as_ref()
        .map_or(&session.cluster.kubeconfig, |running| &running.kubeconfig);
    let mut command = Command::new(&session.cluster.kubectl);
    command.args([
        "get",
        "pods",
        "-A",
        "--no-headers",
        "--disable-compression",
        "-l",
        selector,
    ]);
    command
        .arg("--kubeconfig")
        .arg(kubeconfig)
        .arg("--cache-dir")
        .arg(folder.path());
    command.args(session.token.iter().map(|token| format!("--token={token}")));
    let mut get = async || -> Result<Duration> {
        let start = Instant::now();
        let output = command.output().await?;
        ensure!(
            output.status.success(),
            "kubectl: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        let lines = String::from_utf8(output.stdout)?.lines().count();
        ensure!(lines == rows, "kubectl printed {lines} pods, not {rows}");
        Ok(start.elapsed())
    };
    // This one fills kubectl's discovery cache.
    get().await?;

    let running = target.meter.start().await?;
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.len() < LEAST_RUNS || start.elapsed() < session.settings.time {
        times.push(get().await?);
    }
    let row = Row::new(
        &Scenario::Kubectl.name(),
        server,
        times.len(),
        Some(running.stop().await?),
    );
    Ok(Row {
        latency: Some(Latency::of(&times)),
        ..row
    })
}

pub async fn run(session: &mut Session, scale: Scale) -> Result<()> {
    let name = Scenario::Kubectl.name();
    let derived = format!("field.kubeveil.io/spec.subdomain={}", dataset::app(0));
    for (server, selector, rows) in [
        (Server::Apiserver, "", scale.pods),
        (Server::Kubeveil, &derived, APP_SIZE),
    ] {
        session.progress.say(format_args!("{name}: {server}"));
        let row = measure(session, server, selector, rows).await;
        let row = session.survive(format_args!("{name} on {server}"), row);
        session.report.rows.extend(row);
    }
    session.report.judge_saving(&name, Server::Kubeveil, 10.0);
    session.report.note(
        &name,
        "CPU is the servers' for one run of kubectl, TLS handshake included",
    );
    Ok(())
}
