//! Fresh label queries of pods while no pod changes, but the cluster's revision moves.
//!
//! No event then tells the proxy that its store is current, and its readers must not wait for one.

use std::{
    convert::Infallible,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use http::Method;
use serde_json::json;
use tokio::time::{MissedTickBehavior, interval};

use super::{scenario::Scenario, subjects::Subjects};
use crate::{
    client::Connection,
    counters::{Counters, Series},
    dataset::{self, new_mark},
    read::Read,
    report::{Goal, Report, Row, Server},
    session::{Session, Target},
    stats::Latency,
};

const CLIENTS: usize = 16;
const WRITES_A_SECOND: u32 = 5;

async fn write_steadily(admin: &mut Connection, path: &str) -> Result<Infallible> {
    let mut ticks = interval(Duration::from_secs(1) / WRITES_A_SECOND);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        let patch = json!({"data": {"mark": new_mark()}});
        admin.call(Method::PATCH, path, Some(&patch)).await?;
    }
}

fn is_write(series: Series) -> bool {
    ["verb", "resource"].map(|name| series.label(name)) == ["PATCH", "configmaps"]
}

/// Returns the row, and how many requests reached the apiserver.
async fn time_reads(session: &Session, target: &Target, read: &Read) -> Result<(Row, u64)> {
    let time = session.settings.time;
    let (load, size) = read.prepare(session, target).await?;
    let mut connections = target.endpoint.connect_many(CLIENTS).await?;
    load.saturate(&mut connections, time / 10).await?;

    target.meter.settle().await?;
    let apiserver = Counters::read(&session.admin).await?;
    let proxy = Counters::of_proxy(target).await?;
    let start = Instant::now();
    let latencies = load.time_each(&mut connections, time).await?;
    let elapsed = start.elapsed();
    let apiserver = Counters::read(&session.admin).await?.since(&apiserver);
    let proxy = Counters::of_proxy(target).await?.since(&proxy);

    let row = Row {
        per_second: Some(latencies.len() as f64 / elapsed.as_secs_f64()),
        latency: Some(Latency::of(&latencies)),
        reply_bytes: Some(size),
        hit_share: proxy.hit_share(|series| series.label("resource") == "pods"),
        ..Row::new(&read.name, target.server, latencies.len(), None)
    };
    let reached = apiserver.apiserver_requests(|series| !is_write(series));
    Ok((row, reached))
}

async fn measure(
    session: &Session,
    server: Server,
    read: &Read,
    written: &str,
) -> Result<(Row, u64)> {
    let target = session.start(server).await?;
    target.fill_pods(read.encoding).await?;
    let mut admin = session.admin.connect().await?;
    tokio::select! {
        measured = time_reads(session, &target, read) => measured,
        Err(error) = write_steadily(&mut admin, written) => Err(error.context("the writer")),
    }
}

fn record(report: &mut Report, row: Row, reached: u64) {
    let Row { server, count, .. } = row;
    let name = &row.scenario;
    report.count(format!("`{name}`: reads"), server, count as u64);
    report.count(format!("`{name}`: reached the apiserver"), server, reached);
    let each = reached as f64 / count as f64;
    report.note(
        name,
        format_args!("with {server}, {each:.3} requests reached the apiserver for each read"),
    );
    report.rows.push(row);
}

fn judge(report: &mut Report, name: &str) {
    let median = |server| Some(report.row(name, server)?.latency?.p50_seconds * 1e3);
    let (direct, proxied) = (median(Server::Apiserver), median(Server::KUBEVEIL));
    report.judge(
        format!("`{name}`: median latency, against twice the direct one plus 20 ms"),
        direct.and(proxied),
        "ms",
        Goal::AtMost(2.0 * direct.unwrap_or_default() + 20.0),
    );
}

pub async fn run(session: &mut Session, subjects: &Subjects) -> Result<()> {
    let name = Scenario::QuietReaders.name();
    let label = subjects.label.as_ref().context("no pod has a label")?;
    let read = Read::fresh_by_label(session, &name, label);
    session.report.note(
        &name,
        format_args!(
            "{CLIENTS} clients repeat a fresh label query of pods, while a ConfigMap is patched \
             {WRITES_A_SECOND} times a second"
        ),
    );

    // Not in the home namespace, whose ConfigMaps are counted.
    let collection = format!("/api/v1/namespaces/{}/configmaps", dataset::namespace(0));
    let mark = new_mark();
    let (object, written) = (
        json!({"metadata": {"name": mark}}),
        format!("{collection}/{mark}"),
    );
    let mut admin = session.admin.connect().await?;
    admin.call(Method::POST, &collection, Some(&object)).await?;
    for server in [Server::Apiserver, Server::KUBEVEIL] {
        session.progress.say(format_args!("{name}: {server}"));
        let measured = measure(session, server, &read, &written).await;
        if let Some((row, reached)) = session.survive(format_args!("{name} on {server}"), measured)
        {
            record(&mut session.report, row, reached);
        }
    }
    judge(&mut session.report, &name);
    admin.call(Method::DELETE, &written, None).await.map(drop)
}
