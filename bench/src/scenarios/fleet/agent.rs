//! One agent, from its start until its pod is deleted.

use std::{collections::BTreeSet, ops::Range, time::Duration};

use anyhow::{Context, Result, ensure};
use kubeveil_cache::wire::Encoding;
use memchr::memmem;
use tokio::time::{Instant, sleep_until};

use super::daemon_set::{self, DaemonSet};
use crate::{
    agent::{start_watch_list, waited_out},
    check::Source,
    client::Connection,
    dataset,
    session::Target,
    watch::Event,
};

pub const POLL_INTERVAL: Duration = Duration::from_secs(15);

/// Its reads go by the `life` that was planned, so a slow server gets no fewer of them.
pub async fn run(
    set: &DaemonSet,
    target: &Target,
    node: usize,
    life: Range<Instant>,
) -> Result<()> {
    let source = target.source(Source::Either);
    let endpoint = target.endpoint.with_token(&set.pod(node).token)?;
    let mut connection = endpoint.connect().await?;
    let started = std::time::Instant::now();
    let (mut watch, mut event) = start_watch_list(&mut connection, node, source, started).await?;
    let (mut pods, expected) = (BTreeSet::new(), set.neighbours(node));
    while !event.is("BOOKMARK") {
        apply(&event, &mut pods)?;
        event = watch.next().await?;
    }
    event.must_be("BOOKMARK", "k8s.io/initial-events-end")?;
    // With a bound, its own pod may come as an event.
    while pods != expected {
        apply(&watch.next().await?, &mut pods)?;
    }

    let follow = async {
        loop {
            apply(&watch.next().await?, &mut pods)?;
            ensure!(pods == expected, "a pod came or went");
        }
    };
    let poll = async {
        let node = dataset::node(node);
        let settings = daemon_set::path(&format!("configmaps/{}", daemon_set::NAME));
        let times = (0..).map(|turn| life.start + POLL_INTERVAL * turn);
        for time in times.take_while(|time| *time < life.end) {
            sleep_until(time).await;
            get(&mut connection, &format!("/api/v1/nodes/{node}"), source).await?;
            get(&mut connection, &settings, source).await?;
        }
        sleep_until(life.end).await;
        Ok(())
    };
    tokio::select! {
        failed = follow => failed,
        ended = poll => ended,
    }
}

fn apply(event: &Event, pods: &mut BTreeSet<Vec<u8>>) -> Result<()> {
    if event.is("BOOKMARK") {
        return Ok(());
    }
    let name = event.pod_name().context("an event holds no pod")?;
    let fits = match () {
        _ if event.is("ADDED") => pods.insert(name.to_vec()),
        _ if event.is("DELETED") => pods.remove(name),
        _ => event.is("MODIFIED") && pods.contains(name),
    };
    ensure!(fits, "an event came twice, or before its pod");
    Ok(())
}

async fn get(connection: &mut Connection, path: &str, source: Source) -> Result<()> {
    let start = std::time::Instant::now();
    loop {
        let reply = connection.exchange(http::Method::GET, path, Encoding::Protobuf, None);
        let reply = reply.await?;
        if !waited_out(&reply, start).await? {
            source.check(reply.status(), reply.headers())?;
            let name = path.rsplit('/').next().unwrap_or_default();
            let has_name = memmem::find(reply.body(), name.as_bytes()).is_some();
            ensure!(has_name, "{path} gave another object");
            return Ok(());
        }
    }
}
