//! A fresh get of each pod, once, so that no access decision about one name is used twice.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use kubeveil_cache::wire::Encoding;
use memchr::memmem;

use super::{reads::FRESH_GETS_AT_ONCE, scenario::Scenario, subjects::Subjects};
use crate::{
    check::{Content, Source},
    client::Connection,
    report::{Row, Server},
    session::Session,
    stats::Latency,
};

/// How many of the pods are compared in full with the apiserver's, afterwards.
const SAMPLE: usize = 50;

/// Returns how long it took, and whether it was a hit.
async fn get(connection: &mut Connection, path: &str, source: Source) -> Result<(Duration, bool)> {
    let start = Instant::now();
    let reply = connection.fetch(path, Encoding::Json).await?;
    let hit = source.check(reply.status(), reply.headers());
    let name = path.rsplit('/').next().unwrap_or_default();
    let field = format!(r#""name":"{name}""#);
    ensure!(
        memmem::find(reply.body(), field.as_bytes()).is_some(),
        "{path} gave another object"
    );
    Ok((start.elapsed(), hit.with_context(|| path.to_owned())?))
}

async fn measure(session: &Session, server: Server, paths: &[String]) -> Result<Row> {
    let target = session.start(server).await?;
    target.fill_pods(Encoding::Json).await?;
    let source = target.source(match server.uses_etcd() {
        true => Source::Hit,
        false => Source::Either,
    });
    let mut connections = target.endpoint.connect_many(FRESH_GETS_AT_ONCE).await?;

    let running = target.meter.start().await?;
    let start = Instant::now();
    let lanes = connections.iter_mut().enumerate();
    let lanes = lanes.map(async |(lane, connection)| {
        let mut gets = Vec::new();
        for path in paths.iter().skip(lane).step_by(FRESH_GETS_AT_ONCE) {
            gets.push(get(connection, path, source).await?);
        }
        anyhow::Ok(gets)
    });
    let (times, hits): (Vec<_>, Vec<_>) = try_join_all(lanes).await?.concat().into_iter().unzip();
    let elapsed = start.elapsed();
    let usage = running.stop().await?;

    let mut admin = session.admin.connect().await?;
    for path in paths.iter().step_by(paths.len().div_ceil(SAMPLE)) {
        let reply = connections[0].fetch(path, Encoding::Json).await?;
        let reference = admin.fetch(path, Encoding::Json).await?;
        Content::read(reply.body(), Encoding::Json)?
            .must_equal(&Content::read(reference.body(), Encoding::Json)?)?;
    }
    let count = paths.len();
    let mut row = Row {
        per_second: Some(count as f64 / elapsed.as_secs_f64()),
        latency: Some(Latency::of(&times)),
        hit_share: Some(hits.iter().filter(|&&hit| hit).count() as f64 / count as f64),
        ..Row::new(&Scenario::GetSpread.name(), server, count, Some(usage))
    };
    if session.cluster.local.is_none() {
        row.upstream_cpu_seconds = None;
    }
    Ok(row)
}

pub async fn run(session: &mut Session, subjects: &Subjects) -> Result<()> {
    let name = Scenario::GetSpread.name();
    let proxy = match session.cluster.local {
        Some(_) => Server::WITH_ETCD,
        None => Server::KUBEVEIL,
    };
    for server in [Server::Apiserver, proxy] {
        session.progress.say(format_args!("{name}: {server}"));
        let row = measure(session, server, &subjects.pods).await;
        let row = session.survive(format_args!("{name} on {server}"), row);
        session.report.rows.extend(row);
    }
    session.report.judge_saving(&name, Server::WITH_ETCD, 6.0);
    let count = subjects.pods.len();
    session.report.note(
        &name,
        format_args!(
            "fresh gets of {count} distinct names, {FRESH_GETS_AT_ONCE} at once, \
             by one caller who may also list pods"
        ),
    );
    Ok(())
}
