//! The latency that kubeveil and `kubectl proxy` add. All speak HTTP/1.1, as the latter must.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use kubeveil_cache::wire::Encoding;
use tokio::sync::mpsc;

use super::{fanout::Changer, scenario::Scenario, subjects::Subjects};
use crate::{
    check::Source,
    client::{Endpoint, Protocol},
    dataset::new_mark,
    read::Read,
    report::{Goal, Row, Server},
    session::{Session, Target},
    stats::{Latency, median},
    watch::Event,
};

const LEAST_SAMPLES: usize = 20;
const WARM_UP: usize = 5;

async fn start(session: &Session, server: Server) -> Result<Target> {
    let mut target = session.start(server).await?;
    target.endpoint = target.endpoint.with_protocol(Protocol::Http1);
    Ok(target)
}

/// Latencies of the same thing, taken direct and through a proxy at nearly the same moment.
#[derive(Default)]
pub struct Pairs {
    direct: Vec<Duration>,
    proxied: Vec<Duration>,
}

impl Pairs {
    pub async fn collect(
        time: Duration,
        mut take: impl AsyncFnMut() -> Result<[Duration; 2]>,
    ) -> Result<Self> {
        for _ in 0..WARM_UP {
            take().await?;
        }
        let (start, mut pairs) = (Instant::now(), Self::default());
        while pairs.direct.len() < LEAST_SAMPLES || start.elapsed() < time {
            let [direct, proxied] = take().await?;
            pairs.direct.push(direct);
            pairs.proxied.push(proxied);
        }
        Ok(pairs)
    }

    pub fn added_milliseconds(&self) -> f64 {
        let added = self
            .proxied
            .iter()
            .zip(&self.direct)
            .map(|(a, b)| a.as_secs_f64() - b.as_secs_f64());
        median(added.collect()) * 1e3
    }
}

async fn compare(
    session: &mut Session,
    scenario: Scenario,
    mut measure: impl AsyncFnMut(&Session, &Target, &Target) -> Result<Pairs>,
) -> Result<()> {
    let name = scenario.name();
    let direct = start(session, Server::Apiserver).await?;
    let mut added = Vec::new();
    for server in [Server::KUBEVEIL, Server::KubectlProxy] {
        session.progress.say(format_args!("{name}: {server}"));
        let pairs = async { measure(session, &direct, &start(session, server).await?).await }.await;
        let pairs = session.survive(format_args!("{name} on {server}"), pairs);
        added.push(pairs.as_ref().map(Pairs::added_milliseconds));
        for (server, samples) in pairs
            .iter()
            .flat_map(|pairs| [(Server::Apiserver, &pairs.direct), (server, &pairs.proxied)])
        {
            if session.report.row(&name, server).is_none() {
                let row = Row::new(&name, server, samples.len(), None);
                session.report.rows.push(Row {
                    latency: Some(Latency::of(samples)),
                    ..row
                });
            }
        }
    }
    let report = &mut session.report;
    report.judge(
        format!("`{name}`: added p50"),
        added[0],
        "ms",
        Goal::Under(0.5),
    );
    if let Some(rival) = added[1] {
        report.judge(
            format!("`{name}`: added p50, against kubectl proxy's"),
            added[0],
            "ms",
            Goal::Under(rival),
        );
    }
    report.note(
        &name,
        "one at a time over HTTP/1.1; only kubectl proxy is spared TLS towards the client",
    );
    Ok(())
}

/// Reads a pod's status, as no subresource is cached.
pub async fn forwarded_get(session: &mut Session, subjects: &Subjects) -> Result<()> {
    let path = format!("{}/status", subjects.pods[0]);
    let read = Read {
        source: Source::Forwarded,
        ..Read::new(session, "", path)
    };
    compare(
        session,
        Scenario::ForwardDelay,
        async |session, direct, proxy| {
            let mut sides = Vec::new();
            for target in [direct, proxy] {
                sides.push((
                    read.prepare(session, target).await?.0,
                    target.endpoint.connect().await?,
                ));
            }
            // The second of a pair finds the apiserver warm, so the two take turns at it.
            let mut order = [0, 1];
            Pairs::collect(session.settings.time, async || {
                let mut times = [Duration::ZERO; 2];
                order.reverse();
                for side in order {
                    let (load, connection) = &mut sides[side];
                    let start = Instant::now();
                    load.once(connection).await?;
                    times[side] = start.elapsed();
                }
                Ok(times)
            })
            .await
        },
    )
    .await
}

type Arrival = Result<(Instant, Event)>;

/// Times events on a thread of its own: on a shared one, two would seem to arrive together.
/// The receiver first gets `None`, once the watch is live.
fn listen(target: &Target) -> mpsc::Receiver<Option<Arrival>> {
    #[tokio::main(flavor = "current_thread")]
    async fn follow(endpoint: Endpoint, source: Source, out: mpsc::Sender<Option<Arrival>>) {
        let relay = async {
            let mut watch = Changer::watch(&endpoint, source).await?;
            let mut arrival = None;
            while out.send(arrival).await.is_ok() {
                let event = watch.next().await?;
                arrival = Some(Ok((Instant::now(), event)));
            }
            Ok(())
        };
        tokio::select! {
            Err(error) = relay => drop(out.send(Some(Err(error))).await),
            () = out.closed() => {}
        }
    }
    let (endpoint, source) = (target.endpoint.clone(), target.source(Source::Hit));
    let (sender, receiver) = mpsc::channel(1);
    std::thread::spawn(move || follow(endpoint, source, sender));
    receiver
}

pub async fn event(session: &mut Session) -> Result<()> {
    let mut changer = Changer::create(session).await?;
    compare(
        session,
        Scenario::EventDelay,
        async |session, direct, proxy| {
            proxy.fill_store("pods", Encoding::Protobuf).await?;
            let mut listeners = [listen(direct), listen(proxy)];
            for listener in &mut listeners {
                listener.recv().await.flatten().transpose()?;
            }
            Pairs::collect(session.settings.time, async || {
                let (mark, start) = (new_mark(), Instant::now());
                changer.write(&mark).await?;
                let mut times = [Duration::ZERO; 2];
                for (time, listener) in times.iter_mut().zip(&mut listeners) {
                    let (at, event) = listener
                        .recv()
                        .await
                        .flatten()
                        .context("a watcher ended")??;
                    event.must_be("MODIFIED", &mark)?;
                    *time = at - start;
                }
                Ok(times)
            })
            .await
        },
    )
    .await?;
    changer.remove().await
}
