//! A node agent, which follows the pods of one node by WatchList as client-go does.

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use http::{Response, StatusCode, header};
use kubeveil_cache::wire::Encoding;
use tokio::time::sleep;

use crate::{
    check::Source,
    client::{Connection, TIMEOUT},
    dataset::{self, NODE_SIZE},
    watch::{Event, Watch},
};

/// Waits as long as a 429 says, as client-go does, and says whether the reply was one.
pub async fn waited_out<B>(reply: &Response<B>, start: Instant) -> Result<bool> {
    if reply.status() != StatusCode::TOO_MANY_REQUESTS {
        return Ok(false);
    }
    ensure!(start.elapsed() < TIMEOUT, "still refused after {TIMEOUT:?}");
    let pause = reply
        .headers()
        .get(header::RETRY_AFTER)
        .context("a 429 without Retry-After")?;
    sleep(Duration::from_secs(pause.to_str()?.parse()?)).await;
    Ok(true)
}

/// The watch and its first event.
pub async fn start_watch_list(
    connection: &mut Connection,
    node: usize,
    source: Source,
    start: Instant,
) -> Result<(Watch, Event)> {
    let node = dataset::node(node);
    let path = format!(
        "/api/v1/pods?watch=true&sendInitialEvents=true&resourceVersionMatch=NotOlderThan\
         &allowWatchBookmarks=true&fieldSelector=spec.nodeName%3D{node}"
    );
    loop {
        let reply = connection.get(&path, Encoding::Protobuf).await?;
        if !waited_out(&reply, start).await? {
            let mut watch = Watch::from_reply(reply, source)?;
            let first = watch.next_or_error().await?;
            // client-go starts again at once.
            if !first.says_cache_is_behind() || start.elapsed() > TIMEOUT {
                return Ok((watch, first));
            }
        }
    }
}

/// Starts the WatchList and reads its initial pods, each of which is shown to `seen`.
pub async fn watch_node(
    connection: &mut Connection,
    node: usize,
    source: Source,
    start: Instant,
    mut seen: impl FnMut(&Event),
) -> Result<Watch> {
    let (mut watch, mut event) = start_watch_list(connection, node, source, start).await?;
    let node = dataset::node(node);
    let mut names = HashSet::new();
    for _ in 0..NODE_SIZE {
        event.must_be("ADDED", &node)?;
        let name = event.pod_name().context("an event holds no pod")?;
        ensure!(names.insert(name.to_vec()), "a pod of {node} came twice");
        seen(&event);
        event = watch.next().await?;
    }
    event.must_be("BOOKMARK", "k8s.io/initial-events-end")?;
    Ok(watch)
}
