//! The memory of an idle watch, in a proxy that has done nothing else.

use anyhow::Result;
use kubeveil_cache::wire::Encoding;

use super::scenario::Scenario;
use crate::{
    check::Source,
    client::Protocol,
    dataset::HOME,
    report::{Goal, Server},
    session::Session,
    watch::Watch,
};

const WATCH_CONNECTIONS: usize = 50;
/// As many as kube-apiserver allows.
const WATCHES_A_CONNECTION: usize = 100;

/// The KiB that one idle watch adds, with so many on each agent's connection. It watches a
/// namespace: that store is small, so no memory freed by its fill hides the watches.
async fn idle_kibibytes(session: &Session, agents: &[String], each: usize) -> Result<f64> {
    let proxy = session.start(Server::KUBEVEIL).await?;
    proxy
        .fill("/api/v1/namespaces?resourceVersion=0", Encoding::Protobuf)
        .await?;
    let endpoint = proxy.endpoint.with_protocol(Protocol::Http2);
    let before = proxy.resident_at_rest().await?;
    let mut watches = Vec::new();
    for token in agents {
        let mut connection = endpoint.with_token(token)?.connect().await?;
        for _ in 0..each {
            watches.push(
                Watch::one_object(&mut connection, "/api/v1/namespaces", HOME, Source::Hit).await?,
            );
        }
    }
    Ok((proxy.resident_at_rest().await? - before) / watches.len() as f64 / 1024.0)
}

pub async fn run(session: &mut Session, agents: &[String]) -> Result<()> {
    let name = Scenario::IdleWatch.name();
    session.progress.say(&name);
    let few = &agents[..WATCH_CONNECTIONS.min(agents.len())];
    let shared = idle_kibibytes(session, few, WATCHES_A_CONNECTION).await?;
    let alone = idle_kibibytes(session, agents, 1).await?;
    let report = &mut session.report;
    report.judge(
        format!("`{name}`: memory of one"),
        Some(shared),
        "KiB",
        Goal::AtMost(8.0),
    );
    report.note(
        &name,
        format_args!(
            "{WATCHES_A_CONNECTION} watches on each of {} HTTP/2 connections, whose memory is included; \
             each of {} watches with a connection and a token of its own takes {alone:.1} KiB",
            few.len(),
            agents.len()
        ),
    );
    Ok(())
}
