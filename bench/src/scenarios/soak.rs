//! Churn and reconnects through the proxy, and a verdict on whether anything piles up.

use std::{
    cell::Cell,
    convert::Infallible,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use futures::future::try_join_all;
use http::Method;
use kubeveil_cache::wire::Encoding;
use serde_json::json;
use tokio::time::{sleep, timeout};

use crate::{
    check::Source,
    client::{Endpoint, Protocol},
    dataset::{self, CONFIG_MAPS},
    report::{Goal, MIB, Server, ratio},
    session::{Session, Target},
    stats::median,
    watch::Watch,
};

const CLIENTS: usize = 20;
const WRITERS: usize = 2;
const PAUSE: Duration = Duration::from_millis(25);
const LONGEST_WATCH_MILLISECONDS: u64 = 1000;
const SAMPLES: u32 = 60;
/// Longer than an idle upstream connection is usually kept.
const DRAIN_LIMIT: Duration = Duration::from_secs(100);
/// Tasks and sockets that a connection pool may hold beyond those of the warm-up.
const POOL_SLACK: f64 = 4.0;

#[derive(Default)]
struct Tally {
    objects: Cell<usize>,
    watches: Cell<usize>,
    events: Cell<usize>,
}

fn bump(counter: &Cell<usize>) -> usize {
    counter.replace(counter.get() + 1)
}

/// No name or label value comes twice, so an index that forgets nothing shows.
async fn write(endpoint: &Endpoint, first: usize, tally: &Tally) -> Result<Infallible> {
    let mut connection = endpoint.connect().await?;
    loop {
        let index = first + bump(&tally.objects);
        let made = connection
            .call(Method::POST, CONFIG_MAPS, Some(&dataset::config_map(index)))
            .await?;
        let path = format!(
            "{CONFIG_MAPS}/{}",
            made["metadata"]["name"].as_str().context("no name")?
        );
        let relabel = json!({"metadata": {"labels": {"app": format!("moved-{index}")}}});
        connection
            .call(Method::PATCH, &path, Some(&relabel))
            .await?;
        connection.call(Method::DELETE, &path, None).await?;
        sleep(PAUSE).await;
    }
}

/// Connects, lists, watches for a moment and hangs up, over and over.
async fn reconnect(endpoint: Endpoint, tally: &Tally) -> Result<Infallible> {
    loop {
        let protocol = if fastrand::bool() {
            Protocol::Http1
        } else {
            Protocol::Http2
        };
        let mut connection = endpoint.with_protocol(protocol).connect().await?;
        let unique = format!("other-{}", bump(&tally.watches));
        let selector = match fastrand::u8(..3) {
            0 => format!("app%3D{unique}"),
            1 => format!("app!%3D{unique}"),
            _ => format!("field.kubeveil.io/data.app!%3D{unique}"),
        };
        let query = format!("{CONFIG_MAPS}?labelSelector={selector}");
        let page = connection
            .call(Method::GET, &format!("{query}&limit=50"), None)
            .await?;
        let version = page["metadata"]["resourceVersion"]
            .as_str()
            .context("a list has no version")?;
        let path = format!("{query}&watch=true&resourceVersion={version}");
        let mut watch = Watch::from_reply(
            connection.get(&path, Encoding::Protobuf).await?,
            Source::Either,
        )?;
        let follow = async {
            loop {
                watch.next().await?;
                bump(&tally.events);
            }
        };
        let stay = Duration::from_millis(fastrand::u64(..LONGEST_WATCH_MILLISECONDS));
        timeout(stay, follow).await.unwrap_or(anyhow::Ok(()))?;
    }
}

struct Soak<'a> {
    session: &'a Session,
    proxy: Target,
    tokens: Vec<String>,
    standing: usize,
    tally: Tally,
}

impl Soak<'_> {
    /// Runs the load, and returns the proxy's resident MiB at even steps.
    async fn churn(&self, time: Duration, samples: u32) -> Result<Vec<f64>> {
        let endpoint = &self.proxy.endpoint;
        let writers =
            try_join_all((0..WRITERS).map(|_| write(endpoint, self.standing, &self.tally)));
        let clients = self
            .tokens
            .iter()
            .map(async |token| reconnect(endpoint.with_token(token)?, &self.tally).await);
        let observe = async {
            let mut resident = Vec::new();
            for sample in 1..=samples {
                sleep(time / samples).await;
                let now = self.proxy.process()?.resident_bytes()? as f64 / MIB;
                resident.push(now);
                if sample % 5 == 0 {
                    let [tasks, sockets] = self.held().await?;
                    self.session.progress.say(format_args!(
                        "{now:.1} MiB, {tasks} tasks, {sockets} sockets"
                    ));
                }
            }
            Ok(resident)
        };
        tokio::select! {
            Err(error) = writers => Err(error.context("a writer")),
            Err(error) = try_join_all(clients) => Err(error.context("a watcher")),
            resident = observe => resident,
        }
    }

    /// The proxy's tasks and sockets.
    async fn held(&self) -> Result<[f64; 2]> {
        let admin = self
            .proxy
            .running
            .as_ref()
            .and_then(|running| running.admin.as_ref());
        let mut connection = admin.context("no admin port")?.connect().await?;
        let metrics = connection.fetch("/metrics", Encoding::Json).await?;
        let tasks = str::from_utf8(metrics.body())?
            .lines()
            .find_map(|line| line.strip_prefix("kubeveil_tasks "));
        let tasks = tasks
            .context("/metrics has no kubeveil_tasks")?
            .trim()
            .parse()?;
        Ok([tasks, self.proxy.process()?.sockets()? as f64])
    }

    /// How many more tasks and sockets than `before` remain once the clients have left.
    async fn left_over(&self, before: [f64; 2]) -> Result<[f64; 2]> {
        let start = Instant::now();
        loop {
            sleep(Duration::from_secs(1)).await;
            let now = self.held().await?;
            let more = [now[0] - before[0], now[1] - before[1]];
            if more.iter().all(|&more| more <= POOL_SLACK) || start.elapsed() > DRAIN_LIMIT {
                return Ok(more);
            }
        }
    }
}

/// The last quarter's median over the third's. The first half is for history and caches to fill.
fn late_growth(resident: &[f64]) -> Option<f64> {
    let mut quarters = resident
        .rchunks((resident.len() / 4).max(1))
        .map(|quarter| median(quarter.to_vec()));
    ratio(quarters.next(), quarters.next())
}

pub async fn run(session: &mut Session, standing: usize, time: Duration) -> Result<()> {
    session.loader().config_maps(standing).await?;
    let tokens = session.loader().tokens(1..CLIENTS + 1).await?;
    let proxy = session.start(Server::WITH_ETCD).await?;
    for encoding in [Encoding::Json, Encoding::Protobuf] {
        proxy.fill_store("configmaps", encoding).await?;
    }
    let soak = Soak {
        session,
        proxy,
        tokens,
        standing,
        tally: Tally::default(),
    };
    soak.churn(Duration::from_secs(2), 1)
        .await
        .context("warming up")?;
    sleep(Duration::from_secs(2)).await;
    let before = soak.held().await?;
    let resident = soak.churn(time, SAMPLES).await?;
    let [tasks, sockets] = soak.left_over(before).await?;

    let Tally {
        objects,
        watches,
        events,
    } = soak.tally;
    let report = &mut session.report;
    report.describe("objects", format_args!("{standing} standing ConfigMaps"));
    report.judge(
        "Resident memory, last quarter over third",
        late_growth(&resident),
        "×",
        Goal::AtMost(1.05),
    );
    report.judge("Tasks left over", Some(tasks), "", Goal::AtMost(POOL_SLACK));
    report.judge(
        "Sockets left over",
        Some(sockets),
        "",
        Goal::AtMost(POOL_SLACK),
    );
    report.judge(
        "Events delivered",
        Some(events.get() as f64),
        "",
        Goal::AtLeast(objects.get() as f64),
    );
    let (objects, watches) = (objects.get(), watches.get());
    report.note(
        "soak",
        format_args!(
            "in {time:?}, {objects} objects came, changed and went, and {watches} clients connected"
        ),
    );
    report.note(
        "soak",
        format_args!("tasks and sockets at rest before: {before:?}; resident MiB: {resident:.1?}"),
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_leak_shows_and_an_early_rise_does_not() {
        assert_eq!(
            late_growth(&[10.0, 20.0, 30.0, 40.0, 50.0, 50.0, 50.0, 50.0]),
            Some(1.0)
        );
        assert_eq!(
            late_growth(&[10.0, 20.0, 30.0, 40.0, 50.0, 60.0, 70.0, 80.0]),
            Some(1.4)
        );
    }
}
