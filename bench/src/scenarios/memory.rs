//! Resident memory, each time of a proxy that has done nothing else.

use anyhow::Result;
use kubeveil_cache::wire::Encoding;

use super::Scenario;
use crate::{
    check::Source,
    client::Protocol,
    dataset::HOME,
    read::Read,
    report::{Goal, MIB, Server},
    session::Session,
    watch::Watch,
};

const WATCH_CONNECTIONS: usize = 50;
/// As many as kube-apiserver allows.
const WATCHES_A_CONNECTION: usize = 100;

pub async fn resident(session: &mut Session) -> Result<()> {
    let name = Scenario::Memory.name();
    session.progress.say(&name);
    let proxy = session.start(Server::KUBEVEIL).await?;
    let fill = proxy
        .fill_store("pods", Encoding::Json)
        .await?
        .as_secs_f64();
    let (_, size) = Read::full_list(session, &name, "pods")
        .prepare(session, &proxy)
        .await?;
    let size = size as f64 / MIB;
    let resident = proxy.resident_at_rest().await? / MIB;
    let peak = proxy.process()?.peak_bytes()? as f64 / MIB;
    let claim = format!("`{name}`: resident, with {size:.1} MiB of JSON cached");
    session.report.judge(
        claim,
        Some(resident),
        "MiB",
        Goal::AtMost(1.5 * size + 30.0),
    );
    session.report.note(
        &name,
        format_args!("the fill took {fill:.2} s and peaked at {peak:.0} MiB"),
    );
    Ok(())
}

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

pub async fn idle_watch(session: &mut Session, agents: &[String]) -> Result<()> {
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
