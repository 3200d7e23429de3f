//! Every agent starts a WatchList of its node at once, while someone else makes small writes.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use http::{Method, StatusCode, header};
use serde_json::json;
use tokio::{sync::oneshot, time::sleep};

use super::{Scale, Scenario};
use crate::{
    check::Source,
    client::{Connection, Encoding, Endpoint, PATIENCE},
    dataset::{self, CONFIG_MAPS, NODE_SIZE},
    report::{Goal, Row, Server, ratio},
    session::Session,
    stats::Latency,
    watch::Watch,
};

const WRITES: &str = "herd-write";
const WRITE_PAUSE: Duration = Duration::from_millis(20);

struct Served {
    /// Held open until the whole herd is served, as an agent would.
    watch: Watch,
    after: Duration,
    refusals: usize,
}

async fn agent(
    connection: &mut Connection,
    node: usize,
    source: Source,
    start: Instant,
) -> Result<Served> {
    let node = dataset::node(node);
    let path = format!(
        "/api/v1/pods?watch=true&sendInitialEvents=true&resourceVersionMatch=NotOlderThan\
         &allowWatchBookmarks=true&fieldSelector=spec.nodeName%3D{node}"
    );
    let mut refusals = 0;
    let mut watch = loop {
        let reply = connection.get(&path, Encoding::Protobuf).await?;
        if reply.status() != StatusCode::TOO_MANY_REQUESTS {
            break Watch::from_reply(reply, source)?;
        }
        ensure!(
            start.elapsed() < PATIENCE,
            "an agent was refused {refusals} times"
        );
        refusals += 1;
        let pause = reply
            .headers()
            .get(header::RETRY_AFTER)
            .context("a 429 without Retry-After")?;
        sleep(Duration::from_secs(pause.to_str()?.parse()?)).await;
    };
    for _ in 0..NODE_SIZE {
        watch.expect("ADDED", &node).await?;
    }
    watch
        .expect("BOOKMARK", "k8s.io/initial-events-end")
        .await?;
    Ok(Served {
        watch,
        after: start.elapsed(),
        refusals,
    })
}

/// Has a thread of its own, so that its latency does not include the client's work on the herd.
#[tokio::main(flavor = "current_thread")]
async fn write(
    endpoint: Endpoint,
    connected: oneshot::Sender<()>,
    mut stop: oneshot::Receiver<()>,
) -> Result<Vec<Duration>> {
    let mut connection = endpoint.connect().await?;
    let path = format!("{CONFIG_MAPS}/{WRITES}");
    let mut patch = async || {
        let (start, body) = (
            Instant::now(),
            json!({"data": {"mark": fastrand::u64(..).to_string()}}),
        );
        connection
            .call(Method::PATCH, &path, Some(&body))
            .await
            .map(|_| start.elapsed())
    };
    patch().await?;
    let _ = connected.send(());
    let mut latencies = vec![patch().await?];
    while tokio::time::timeout(WRITE_PAUSE, &mut stop).await.is_err() {
        latencies.push(patch().await?);
    }
    Ok(latencies)
}

/// Returns the herd's row, the writer's row and the number of refusals.
async fn measure(
    session: &Session,
    server: Server,
    agents: &[String],
    scale: Scale,
) -> Result<(Row, Row, usize)> {
    let target = session.start(server).await?;
    target.fill_store("pods", Encoding::Protobuf).await?;
    let mut connections = Vec::new();
    for token in agents {
        connections.push(target.endpoint.with_token(token)?.connect().await?);
    }

    let running = target.meter.start().await?;
    let ((connected, is_connected), (stop, stopped)) = (oneshot::channel(), oneshot::channel());
    let endpoint = target.endpoint.clone();
    let writer = tokio::task::spawn_blocking(move || write(endpoint, connected, stopped));
    // A writer that fails says why when it is joined.
    let _ = is_connected.await;
    let (source, start) = (target.source(Source::Either), Instant::now());
    let herd = connections.iter_mut().enumerate();
    let served = try_join_all(
        herd.map(|(n, connection)| agent(connection, n % scale.nodes(), source, start)),
    )
    .await?;
    let elapsed = start.elapsed();
    drop(stop);
    let writes = writer.await?.context("the writer")?;
    let usage = running.stop().await?;

    let waits: Vec<_> = served.iter().map(|one| one.after).collect();
    let hits = served.iter().filter(|one| one.watch.hit).count();
    let herd = Row {
        per_second: Some(served.len() as f64 / elapsed.as_secs_f64()),
        latency: Some(Latency::of(&waits)),
        hit_share: Some(hits as f64 / served.len() as f64),
        ..Row::new(&Scenario::Herd.name(), server, served.len(), Some(usage))
    };
    let writes = Row {
        latency: Some(Latency::of(&writes)),
        ..Row::new(WRITES, server, writes.len(), None)
    };
    Ok((herd, writes, served.iter().map(|one| one.refusals).sum()))
}

pub async fn run(session: &mut Session, scale: Scale) -> Result<()> {
    let name = Scenario::Herd.name();
    let object = json!({"metadata": {"name": WRITES}});
    session
        .admin
        .connect()
        .await?
        .exchange(Method::POST, CONFIG_MAPS, Encoding::Json, Some(&object))
        .await?;
    let text = "agents, each with its own token and connection, protobuf; CPU is for one agent \
                and includes the writer, who uses the same server as the herd";
    session
        .report
        .note(&name, format_args!("{} {text}", scale.agents()));

    let mut writes = Vec::new();
    for server in [Server::Apiserver, Server::Kubeveil, Server::KubeveilEtcd] {
        session.progress.say(format_args!("{name}: {server}"));
        // The apiserver remembers a token for 10 s, which would favour whoever comes second.
        let tokens = session.loader().tokens(1..scale.agents() + 1).await?;
        let measured = measure(session, server, &tokens, scale).await;
        let refusals = session
            .survive(format_args!("{name} on {server}"), measured)
            .map(|(herd, write, refusals)| {
                session.report.rows.push(herd);
                writes.push(write);
                refusals as f64
            });
        let report = &mut session.report;
        if server == Server::Apiserver {
            report.notes.extend(
                refusals.map(|count| format!("`{name}`: {server} answered 429 {count} times")),
            );
            continue;
        }
        let p99 = |server| {
            Some(
                writes
                    .iter()
                    .find(|row| row.server == server)?
                    .latency?
                    .p99_seconds,
            )
        };
        report.judge_saving(&name, server, 10.0);
        report.judge(
            format!("`{name}`: refusals by {server}"),
            refusals,
            "",
            Goal::AtMost(0.0),
        );
        let lower = ratio(p99(Server::Apiserver), p99(server));
        report.judge(
            format!("`{WRITES}`: lower p99 with {server}"),
            lower,
            "×",
            Goal::AtLeast(10.0),
        );
    }
    session.report.rows.extend(writes);
    Ok(())
}
