//! Measures one get or list on several servers, which take turns.

use std::time::Duration;

use anyhow::{Context, Result};
use kubeveil_cache::wire::Encoding;

use crate::{
    check::{Content, Expectation, Source},
    client::Connection,
    load::Load,
    meter::Usage,
    report::{Row, Server},
    session::{Session, Target},
    stats::Latency,
};

/// Pods that a get cycles through: few enough that their access reviews, renewed every 10 s, are a
/// small cost.
pub const WORKING_SET: usize = 32;
const FULL_LISTS_AT_ONCE: usize = 2;
/// Resource versions differ in their number of digits.
pub const SIZE_SLACK: usize = 16;
/// Each server's time is cut into this many turns, so that a slow spell of the machine hits all.
const ROUNDS: u32 = 4;
/// Latency is taken at this share of what the apiserver can serve.
const PACE: f64 = 0.5;

pub struct Read {
    pub name: String,
    pub paths: Vec<String>,
    /// What the apiserver is asked for the same objects, where it cannot answer `paths`.
    pub stand_in: Option<String>,
    /// The size of a reply that the caller has checked, where the apiserver lacks its objects.
    pub checked_size: Option<usize>,
    pub encoding: Encoding,
    pub concurrency: usize,
    pub fresh: bool,
    /// Where kubeveil's replies must come from.
    pub source: Source,
}

impl Read {
    pub fn new(session: &Session, name: impl Into<String>, path: String) -> Self {
        Self {
            name: name.into(),
            paths: vec![path],
            stand_in: None,
            checked_size: None,
            encoding: Encoding::Json,
            concurrency: session.settings.concurrency,
            fresh: false,
            source: Source::Hit,
        }
    }

    pub fn full_list(session: &Session, name: impl Into<String>) -> Self {
        let path = "/api/v1/pods?resourceVersion=0".to_owned();
        Self {
            concurrency: FULL_LISTS_AT_ONCE,
            ..Self::new(session, name, path)
        }
    }

    pub fn by_label(session: &Session, name: impl Into<String>, term: &str) -> Self {
        Self::new(
            session,
            name,
            format!("/api/v1/pods?resourceVersion=0&labelSelector={term}"),
        )
    }

    /// The same with `resourceVersion` unset.
    pub fn fresh_by_label(session: &Session, name: impl Into<String>, term: &str) -> Self {
        let path = format!("/api/v1/pods?labelSelector={term}");
        Self {
            fresh: true,
            ..Self::new(session, name, path)
        }
    }

    /// Has the target's reply compared with the apiserver's, and returns the load that repeats it.
    pub async fn prepare(&self, session: &Session, target: &Target) -> Result<(Load, usize)> {
        let path = &self.paths[0];
        // Without etcd, the proxy may forward a fresh read however warm its store is.
        let source = target.source(match self.fresh && !target.server.uses_etcd() {
            true => Source::Either,
            false => self.source,
        });
        if let Some(size) = self.checked_size {
            let expect = Expectation {
                source,
                size: size..=size,
            };
            return Ok((Load::new(self.paths.clone(), self.encoding, expect), size));
        }
        if source == Source::Hit {
            target.fill(path, self.encoding).await?;
        }
        let reply = target
            .endpoint
            .connect()
            .await?
            .fetch(path, self.encoding)
            .await?;
        let size = reply.body().len();
        if target.server != Server::Apiserver {
            let path = self.stand_in.as_ref().unwrap_or(path);
            let reference = session
                .admin
                .connect()
                .await?
                .fetch(path, self.encoding)
                .await?;
            Content::read(reply.body(), self.encoding)?
                .must_equal(&Content::read(reference.body(), self.encoding)?)?;
        }
        // A user's cluster goes on changing.
        let slack = SIZE_SLACK
            + if session.cluster.local.is_some() {
                0
            } else {
                size / 10
            };
        let expect = Expectation {
            source,
            size: size.saturating_sub(slack)..=size + slack,
        };
        Ok((Load::new(self.paths.clone(), self.encoding, expect), size))
    }

    /// The floor sends `size_before` bytes, as the server before it did.
    async fn warm_up<'a>(
        &self,
        session: &Session,
        target: &'a Target,
        size_before: Option<usize>,
    ) -> Result<Trial<'a>> {
        let (load, size) = if target.server == Server::Floor {
            let size = size_before.context("no other server gave a reply to match")?;
            let expect = Expectation {
                source: Source::Unmarked,
                size: size..=size,
            };
            (
                Load::new(vec![format!("/{size}")], self.encoding, expect),
                size,
            )
        } else {
            self.prepare(session, target).await?
        };
        let mut connections = target.endpoint.connect_many(self.concurrency).await?;
        for _ in 1..self.paths.len().min(WORKING_SET) {
            load.once(&mut connections[0]).await?;
        }
        load.saturate(&mut connections, session.settings.time / 10)
            .await?;
        Ok(Trial {
            target,
            load,
            size,
            connections,
            count: 0,
            elapsed: Duration::ZERO,
            usages: Vec::new(),
        })
    }

    /// Adds a row for each target: CPU and throughput at full speed, then latency at one rate.
    pub async fn compare(&self, session: &mut Session, targets: &[&Target]) {
        let time = session.settings.time;
        let on = |target: &Target| format!("{} on {}", self.name, target.server);
        let mut trials: Vec<Trial> = Vec::new();
        for target in targets {
            let size = trials.last().map(|trial| trial.size);
            let trial = self.warm_up(session, target, size).await;
            trials.extend(session.survive(on(target), trial));
        }
        for round in 1..=ROUNDS {
            session
                .progress
                .say(format_args!("{}: round {round} of {ROUNDS}", self.name));
            // Whoever follows the apiserver finds the machine at its busiest, so that passes round.
            if let Some(others @ [_, ..]) = trials.get_mut(1..) {
                others.rotate_left(1);
            }
            for trial in std::mem::take(&mut trials) {
                trials.extend(session.survive(on(trial.target), trial.round(time / ROUNDS).await));
            }
        }
        trials.sort_by_key(|trial| {
            targets
                .iter()
                .position(|it| it.server == trial.target.server)
        });
        let direct = trials
            .iter()
            .find(|trial| trial.target.server == Server::Apiserver);
        let rate = direct.map(|trial| trial.per_second() * PACE);
        for trial in trials {
            let what = on(trial.target);
            let row = trial.finish(&self.name, rate, time / 2).await;
            if let Some(mut row) = session.survive(what, row) {
                if !session.meter.sees_upstream() {
                    row.upstream_cpu_seconds = None;
                }
                session.report.rows.push(row);
            }
        }
    }
}

/// One server's part in a comparison.
struct Trial<'a> {
    target: &'a Target,
    load: Load,
    size: usize,
    connections: Vec<Connection>,
    count: usize,
    elapsed: Duration,
    usages: Vec<Usage>,
}

impl Trial<'_> {
    async fn round(mut self, time: Duration) -> Result<Self> {
        let running = self.target.meter.start().await?;
        let (count, elapsed) = self.load.saturate(&mut self.connections, time).await?;
        self.usages.push(running.stop().await?);
        self.count += count;
        self.elapsed += elapsed;
        Ok(self)
    }

    fn per_second(&self) -> f64 {
        self.count as f64 / self.elapsed.as_secs_f64()
    }

    async fn finish(mut self, name: &str, rate: Option<f64>, time: Duration) -> Result<Row> {
        let mut latency = None;
        if let Some(rate) = rate {
            let samples = self.load.pace(&mut self.connections, rate, time).await?;
            latency = Some(Latency::of(&samples));
        }
        let usage = Usage::of_all(&self.usages);
        Ok(Row {
            per_second: Some(self.per_second()),
            paced_per_second: rate,
            latency,
            reply_bytes: Some(self.size),
            hit_share: Some(self.load.hit_share()),
            ..Row::new(name, self.target.server, self.count, Some(usage))
        })
    }
}
