//! One pod changes again and again, and many clients watch it, each on its own connection.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures::future::{try_join, try_join_all};
use http::Method;
use kubeveil_cache::wire::Encoding;
use serde_json::json;

use super::scenario::Scenario;
use crate::{
    check::Source,
    client::{Connection, Endpoint, succeeded},
    dataset::{self, new_mark},
    meter::{Cost, Meter, Usage},
    report::{Row, Server},
    session::Session,
    stats::Latency,
    watch::Watch,
};

const LEAST_EVENTS: usize = 10;
const BARE_TRIES: usize = 3;
const BARE_WRITES: usize = 20;
/// Beyond any that is loaded.
const POD: usize = 999_999;

/// Changes one pod, straight at the apiserver.
pub struct Changer {
    connection: Connection,
}

impl Changer {
    /// A pod of its own, so that those which are read keep their size.
    pub async fn create(session: &Session) -> Result<Self> {
        let mut changer = Self {
            connection: session.admin.connect().await?,
        };
        changer.remove().await?;
        let pod = dataset::pod(POD, None);
        changer
            .connection
            .call(Method::POST, &dataset::pod_collection(POD), Some(&pod))
            .await?;
        Ok(changer)
    }

    pub async fn remove(&mut self) -> Result<()> {
        self.connection
            .exchange(
                Method::DELETE,
                &dataset::pod_path(POD),
                Encoding::Json,
                None,
            )
            .await?;
        Ok(())
    }

    pub async fn watch(endpoint: &Endpoint, source: Source) -> Result<Watch> {
        let (collection, name) = (dataset::pod_collection(POD), dataset::pod_name(POD));
        Watch::one_object(&mut endpoint.connect().await?, &collection, &name, source).await
    }

    /// Puts `mark` on the pod.
    pub async fn write(&mut self, mark: &str) -> Result<()> {
        let patch = json!({"metadata": {"annotations": {"example.com/mark": mark}}});
        let path = dataset::pod_path(POD);
        let reply =
            self.connection
                .exchange(Method::PATCH, &path, Encoding::Protobuf, Some(&patch));
        succeeded(&path, reply.await?).map(drop)
    }

    /// Returns, for each watcher, the time from the start of a write to its arrival, and its size.
    async fn change(&mut self, watches: &mut [Watch]) -> Result<Vec<(Duration, usize)>> {
        let (mark, start) = (new_mark(), Instant::now());
        let arrivals = watches.iter_mut().map(async |watch| {
            let event = watch.expect("MODIFIED", &mark).await?;
            Ok((start.elapsed(), event.size()))
        });
        Ok(try_join(try_join_all(arrivals), self.write(&mark)).await?.0)
    }

    /// The cost of a write that nobody watches: the least of a few tries, as one garbage
    /// collection would swamp it.
    async fn bare_cost(&mut self, meter: &Meter) -> Result<Cost> {
        let mut costs = Vec::new();
        for _ in 0..BARE_TRIES {
            let running = meter.start().await?;
            for _ in 0..BARE_WRITES {
                self.write(&new_mark()).await?;
            }
            costs.extend(running.stop().await?.cost);
        }
        let least = costs
            .into_iter()
            .min_by(|a, b| a.total().total_cmp(&b.total()));
        Ok(least.unwrap_or_default().per(BARE_WRITES))
    }
}

pub async fn run(session: &mut Session, agents: &[String]) -> Result<()> {
    let name = Scenario::Fanout.name();
    let mut changer = Changer::create(session).await?;
    let write = changer.bare_cost(&session.meter).await?;
    for server in [Server::Apiserver, Server::KUBEVEIL] {
        session.progress.say(format_args!("{name}: {server}"));
        let row = measure(session, server, &mut changer, write, agents).await;
        let row = row.and_then(|row| session.report.no_shorter_than_direct(row));
        let row = session.survive(format_args!("{name} on {server}"), row);
        session.report.rows.extend(row);
    }
    session.report.judge_saving(&name, Server::KUBEVEIL, 3.0);
    let text = "watchers, protobuf; CPU is for one event to one watcher, less the cost of the same \
                writes with no watcher and no proxy; latency is from the start of the write";
    session
        .report
        .note(&name, format_args!("{} {text}", agents.len()));
    changer.remove().await
}

async fn measure(
    session: &Session,
    server: Server,
    changer: &mut Changer,
    write: Cost,
    agents: &[String],
) -> Result<Row> {
    let target = session.start(server).await?;
    target.fill_store("pods", Encoding::Protobuf).await?;
    let mut watches = Vec::new();
    for token in agents {
        watches.push(
            Changer::watch(
                &target.endpoint.with_token(token)?,
                target.source(Source::Hit),
            )
            .await?,
        );
    }
    changer.change(&mut watches).await?;

    let running = target.meter.start().await?;
    let start = Instant::now();
    let (mut events, mut arrivals) = (0, Vec::new());
    // One event at a time, so that no server gains by sending several in one write.
    while events < LEAST_EVENTS || start.elapsed() < session.settings.time {
        arrivals.extend(changer.change(&mut watches).await?);
        events += 1;
    }
    let per_second = arrivals.len() as f64 / start.elapsed().as_secs_f64();
    let usage = running.stop().await?;

    let (latencies, sizes): (Vec<_>, Vec<_>) = arrivals.into_iter().unzip();
    let cost = usage.cost.map(|cost| cost.per(events).less(write));
    let usage = Usage { cost, ..usage };
    Ok(Row {
        count: latencies.len(),
        reply_bytes: sizes.into_iter().min(),
        per_second: Some(per_second),
        latency: Some(Latency::of(&latencies)),
        ..Row::new(&Scenario::Fanout.name(), server, agents.len(), Some(usage))
    })
}
