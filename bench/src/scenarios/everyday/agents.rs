//! Node agents start one after another, make a few gets, and follow their pods to the day's end.

use std::{collections::BTreeSet, time::Instant};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use kubeveil_cache::wire::Encoding;
use memchr::memmem;

use super::day::{Clock, Day};
use crate::{agent::watch_node, check::Source, dataset, scenarios::sizes::Sizes};

const PER_NODE: usize = 2;
/// Gets of pods, besides one of its node.
const POD_GETS: usize = 2;

pub fn count(sizes: Sizes) -> usize {
    sizes.nodes() * PER_NODE
}

pub async fn work(day: &Day<'_>, clock: Clock) -> Result<()> {
    let tokens = day.agent_tokens.iter().enumerate();
    try_join_all(tokens.map(async |(number, token)| {
        // All have started by the middle of the day.
        clock
            .wait_for_step(number, 2 * day.agent_tokens.len())
            .await;
        let outcome = agent(day, number, token).await;
        outcome.with_context(|| format!("agent {number}"))
    }))
    .await
    .map(drop)
}

async fn agent(day: &Day<'_>, number: usize, token: &str) -> Result<()> {
    let (changes, nodes) = (&day.changes, day.fixtures.sizes.nodes());
    let (node, source) = (number % nodes, day.target.source(Source::Either));
    let mut connection = day.target.endpoint.with_token(token)?.connect().await?;

    let ours = |change: &usize| changes.pod(*change) % nodes == node;
    let mut awaited: BTreeSet<_> = changes.numbers.clone().filter(ours).collect();
    let mut watch = watch_node(&mut connection, node, source, Instant::now(), |event| {
        for held in changes.found_in(event.object()) {
            awaited.retain(|&change| change > held || changes.pod(change) != changes.pod(held));
        }
    })
    .await?;

    let pods = (0..POD_GETS).map(|turn| dataset::pod_path(number + turn * PER_NODE * nodes));
    for path in pods.chain([format!("/api/v1/nodes/{}", dataset::node(node))]) {
        let reply = connection.fetch(&path, Encoding::Protobuf).await?;
        source.check(reply.status(), reply.headers())?;
        let name = path.rsplit('/').next().unwrap_or_default();
        ensure!(
            memmem::find(reply.body(), name.as_bytes()).is_some(),
            "{path} gave another object"
        );
    }

    while !awaited.is_empty() {
        let event = watch.next().await?;
        if event.is("BOOKMARK") {
            continue;
        }
        event.must_be("MODIFIED", &dataset::node(node))?;
        let found = changes.found_in(event.object());
        ensure!(
            found.first().is_some_and(|change| awaited.remove(change)),
            "an event came twice, or is none of the day's changes"
        );
    }
    Ok(())
}
