//! Every agent starts a WatchList of its node at once: first alone, for the cost, and then while
//! someone else makes small writes, for their latency.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures::future::try_join_all;
use http::Method;
use kubeveil_cache::wire::Encoding;
use serde_json::json;
use tokio::{sync::oneshot, task::JoinSet, time::interval};

use super::{Scale, Scenario, fanout::new_mark};
use crate::{
    agent::{Served, waited_out, watch_node},
    check::Source,
    client::{Connection, Endpoint, Protocol, succeeded},
    dataset,
    meter::Usage,
    report::{Goal, Report, Row, Server, ratio},
    session::{Session, Target},
    stats::Latency,
    watch::Watch,
};

const WRITES: &str = "agents-write";
const WRITES_A_SECOND: u32 = 50;
/// At 100 streams each, they hold the writes of a 20 s stall.
const WRITE_CONNECTIONS: usize = 10;
/// Enough for a p99.
const LEAST_WRITES: usize = 100;
/// A start that is soon over is repeated, up to this many times in all.
const MOST_STARTS: usize = 3;

/// Agents that are connected to a server and have sent no request yet.
struct Agents {
    connections: Vec<Connection>,
    nodes: usize,
    source: Source,
    /// Held open until this is dropped, as real agents would.
    watches: Vec<Watch>,
}

impl Agents {
    async fn connect(session: &Session, server: Server, scale: Scale) -> Result<(Target, Self)> {
        let target = session.start_with_gzip(server).await?;
        target.fill_pods(Encoding::Protobuf).await?;
        let mut connections = Vec::new();
        // The apiserver remembers a token for 10 s, which would favour whoever comes second.
        for token in session.loader().tokens_of(1, scale.agents()).await? {
            connections.push(target.endpoint.with_token(&token)?.connect().await?);
        }
        let agents = Self {
            connections,
            nodes: scale.nodes(),
            source: target.source(Source::Either),
            watches: Vec::new(),
        };
        Ok((target, agents))
    }

    async fn start(&mut self) -> Result<Vec<Served>> {
        let start = Instant::now();
        let agents = self.connections.iter_mut().enumerate();
        let agents = agents.map(|(n, connection)| {
            watch_node(connection, n % self.nodes, self.source, start, |_| ())
        });
        let served;
        (served, self.watches) = try_join_all(agents).await?.into_iter().unzip();
        Ok(served)
    }
}

/// Not in the home namespace, whose ConfigMaps are counted.
fn written_collection() -> String {
    format!("/api/v1/namespaces/{}/configmaps", dataset::namespace(0))
}

/// Creates an object of its own: overlapping updates of one would queue behind each other.
async fn write_once(mut connection: Connection) -> Result<Duration> {
    let (path, start) = (written_collection(), Instant::now());
    let object = json!({"metadata": {"name": new_mark()}});
    loop {
        let reply = connection
            .exchange(Method::POST, &path, Encoding::Json, Some(&object))
            .await?;
        if !waited_out(&reply, start).await? {
            return succeeded(&path, reply).map(|_| start.elapsed());
        }
    }
}

/// Starts writes at a fixed rate, whether or not earlier ones have ended. It has a thread of its
/// own, so that their latency does not include the client's work for the agents.
#[tokio::main(flavor = "current_thread")]
async fn write_steadily(
    endpoint: Endpoint,
    connected: oneshot::Sender<()>,
    mut stop: oneshot::Receiver<()>,
) -> Result<Vec<Duration>> {
    let connections = endpoint.connect_many(WRITE_CONNECTIONS).await?;
    write_once(connections[0].share()?).await?;
    let _ = connected.send(());
    let mut ticks = interval(Duration::from_secs(1) / WRITES_A_SECOND);
    let mut writes = JoinSet::new();
    for connection in connections.iter().cycle() {
        tokio::select! {
            biased;
            _ = ticks.tick() => drop(writes.spawn(write_once(connection.share()?))),
            _ = &mut stop => break,
        }
    }
    writes.join_all().await.into_iter().collect()
}

/// Returns the agents' row and the number of refusals.
async fn cost(session: &Session, server: Server, scale: Scale) -> Result<(Row, usize)> {
    let (mut served, mut usages, mut elapsed) = (Vec::new(), Vec::new(), Duration::ZERO);
    while usages.is_empty() || (elapsed < session.settings.time && usages.len() < MOST_STARTS) {
        let (target, mut agents) = Agents::connect(session, server, scale).await?;
        let running = target.meter.start().await?;
        let start = Instant::now();
        served.extend(agents.start().await?);
        elapsed += start.elapsed();
        usages.push(running.stop().await?);
    }
    let waits: Vec<_> = served.iter().map(|one| one.after).collect();
    let hits = served.iter().filter(|one| one.hit).count();
    let usage = Usage::of_all(&usages);
    let row = session.report.no_shorter_than_direct(Row {
        per_second: Some(served.len() as f64 / elapsed.as_secs_f64()),
        latency: Some(Latency::of(&waits)),
        reply_bytes: served.iter().map(|one| one.bytes).min(),
        hit_share: Some(hits as f64 / served.len() as f64),
        ..Row::new(&Scenario::Agents.name(), server, served.len(), Some(usage))
    })?;
    Ok((row, served.iter().map(|one| one.refusals).sum()))
}

/// Returns the writer's row and the number of the agents' refusals.
async fn writes(session: &Session, server: Server, scale: Scale) -> Result<(Row, usize)> {
    let (mut latencies, mut refusals) = (Vec::new(), 0);
    for _ in 0..MOST_STARTS {
        let (target, mut agents) = Agents::connect(session, server, scale).await?;
        target.meter.settle().await?;
        let ((connected, is_connected), (stop, stopped)) = (oneshot::channel(), oneshot::channel());
        let endpoint = target.endpoint.with_protocol(Protocol::Http2);
        let writer =
            tokio::task::spawn_blocking(move || write_steadily(endpoint, connected, stopped));
        // A writer that fails says why when it is joined.
        let _ = is_connected.await;
        refusals += agents
            .start()
            .await?
            .iter()
            .map(|one| one.refusals)
            .sum::<usize>();
        drop(stop);
        latencies.extend(writer.await?.context("the writer")?);
        let mut admin = session.admin.connect().await?;
        admin
            .call(Method::DELETE, &written_collection(), None)
            .await?;
        if latencies.len() >= LEAST_WRITES {
            break;
        }
    }
    let row = Row {
        paced_per_second: Some(WRITES_A_SECOND.into()),
        latency: Some(Latency::of(&latencies)),
        ..Row::new(WRITES, server, latencies.len(), None)
    };
    Ok((row, refusals))
}

pub async fn run(session: &mut Session, scale: Scale) -> Result<()> {
    let name = Scenario::Agents.name();
    let text = "agents, each with its own connection and token of one ServiceAccount, protobuf, accepting gzip; CPU is for one agent";
    session
        .report
        .note(&name, format_args!("{} {text}", scale.agents()));
    let text = "creates of a ConfigMap, through the same server, while the agents start again";
    session.report.note(WRITES, text);

    for server in [
        Server::Apiserver,
        Server::WITH_MAX_STALENESS,
        Server::WITH_ETCD,
    ] {
        let mut refusals = Some(0);
        for part in [&name, WRITES] {
            session.progress.say(format_args!("{part}: {server}"));
            let measured = match part {
                WRITES => writes(session, server, scale).await,
                _ => cost(session, server, scale).await,
            };
            let measured = session.survive(format_args!("{part} on {server}"), measured);
            let (row, more) = measured.unzip();
            session.report.rows.extend(row);
            refusals = refusals.zip(more).map(|(sum, more)| sum + more);
        }
        judge(&mut session.report, server, refusals);
    }

    // The agents' rows stand together in the table, and the writer's after them.
    session
        .report
        .rows
        .sort_by_key(|row| row.scenario == WRITES);
    Ok(())
}

fn judge(report: &mut Report, server: Server, refusals: Option<usize>) {
    let name = Scenario::Agents.name();
    if server == Server::Apiserver {
        if let Some(count) = refusals {
            report.note(
                &name,
                format_args!("{server} refused an agent {count} times"),
            );
        }
        return;
    }
    report.judge_saving(&name, server, 25.0);
    let claim = format!("`{name}`: refusals by {server}");
    report.judge(
        claim,
        refusals.map(|count| count as f64),
        "",
        Goal::AtMost(0.0),
    );
    let p99 = |server| Some(report.row(WRITES, server)?.latency?.p99_seconds);
    let lower = ratio(p99(Server::Apiserver), p99(server));
    let claim = format!("`{WRITES}`: lower p99 with {server}");
    report.judge(claim, lower, "×", Goal::AtLeast(10.0));
}
