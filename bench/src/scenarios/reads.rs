//! Gets and lists: the same request to each server in turn.

use anyhow::Result;

use super::{Scenario, subjects::Subjects};
use crate::{
    check::{Content, Expectation, Source},
    client::Encoding,
    dataset::DERIVED_LABEL,
    load::Load,
    report::{Goal, Row, Server, ratio},
    session::{Session, Target},
    stats::Latency,
};

/// Few enough that their access reviews, renewed every 10 s, are a small cost.
const WORKING_SET: usize = 32;
const FRESH_GETS_AT_ONCE: usize = 32;
const FULL_LISTS_AT_ONCE: usize = 2;
/// Resource versions differ in their number of digits.
const SIZE_SLACK: usize = 16;
/// Latency is taken at this share of what the apiserver can serve.
const PACE: f64 = 0.5;

pub struct Read {
    pub name: String,
    pub paths: Vec<String>,
    /// What the apiserver is asked for the same objects, where it cannot answer `paths`.
    pub stand_in: Option<String>,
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
            encoding: Encoding::Json,
            concurrency: session.settings.concurrency,
            fresh: false,
            source: Source::Hit,
        }
    }

    pub fn full_list(session: &Session, name: impl Into<String>, resource: &str) -> Self {
        let path = format!("/api/v1/{resource}?resourceVersion=0");
        Self {
            concurrency: FULL_LISTS_AT_ONCE,
            ..Self::new(session, name, path)
        }
    }

    pub fn by_label(
        session: &Session,
        name: impl Into<String>,
        resource: &str,
        term: &str,
    ) -> Self {
        Self::new(
            session,
            name,
            format!("/api/v1/{resource}?resourceVersion=0&labelSelector={term}"),
        )
    }

    /// `None` if the cluster has nothing to ask it about, or the scenario is no read of pods.
    fn of(session: &Session, subjects: &Subjects, scenario: Scenario) -> Option<Self> {
        let name = scenario.name();
        let by_label = |term: &str| Self::by_label(session, &name, "pods", term);
        let derived = |key: &str| {
            let stand_in = by_label(subjects.label.as_ref()?).paths.pop();
            Some(Self {
                stand_in,
                ..by_label(&format!("{key}%3D{}", subjects.app.as_ref()?))
            })
        };
        let gets = |count: usize, query: &str| Self {
            paths: subjects
                .pods
                .iter()
                .take(count)
                .map(|pod| format!("{pod}{query}"))
                .collect(),
            ..Self::new(session, &name, String::new())
        };
        Some(match scenario {
            Scenario::ListJson => Self::full_list(session, &name, "pods"),
            Scenario::ListProtobuf => Self {
                encoding: Encoding::Protobuf,
                ..Self::full_list(session, &name, "pods")
            },
            Scenario::Node => {
                let node = subjects.node.as_ref()?;
                let path =
                    format!("/api/v1/pods?resourceVersion=0&fieldSelector=spec.nodeName%3D{node}");
                Self {
                    encoding: Encoding::Protobuf,
                    ..Self::new(session, &name, path)
                }
            }
            Scenario::Label => by_label(subjects.label.as_ref()?),
            Scenario::LabelFresh => {
                let path = format!("/api/v1/pods?labelSelector={}", subjects.label.as_ref()?);
                Self {
                    fresh: true,
                    ..Self::new(session, &name, path)
                }
            }
            Scenario::DerivedField => derived("field.kubeveil.io/spec.subdomain")?,
            Scenario::DerivedRule => derived(DERIVED_LABEL)?,
            Scenario::Get => gets(WORKING_SET, "?resourceVersion=0"),
            Scenario::GetFresh => Self {
                fresh: true,
                concurrency: FRESH_GETS_AT_ONCE,
                ..gets(WORKING_SET, "")
            },
            Scenario::GetSpread => gets(usize::MAX, "?resourceVersion=0"),
            _ => return None,
        })
    }

    /// Has the target's reply compared with the apiserver's, and returns the load that repeats it.
    pub async fn prepare(&self, session: &Session, target: &Target) -> Result<(Load, usize)> {
        let path = &self.paths[0];
        let source = match target.server {
            Server::Kubeveil if self.fresh => Source::Either,
            _ => target.source(self.source),
        };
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

    /// CPU and throughput at full speed, then latency at the rate that `pace` makes of that.
    async fn measure(
        &self,
        session: &Session,
        target: &Target,
        (load, size): (Load, usize),
        pace: impl Fn(f64) -> Option<f64>,
    ) -> Result<Row> {
        let time = session.settings.time;
        let mut connections = target.endpoint.connect_many(self.concurrency).await?;
        for _ in 1..self.paths.len().min(WORKING_SET) {
            load.once(&mut connections[0]).await?;
        }
        load.saturate(&mut connections, time / 10).await?;
        let running = target.meter.start().await?;
        let (count, elapsed) = load.saturate(&mut connections, time).await?;
        let mut row = Row::new(
            &self.name,
            target.server,
            count,
            Some(running.stop().await?),
        );
        if session.cluster.local.is_none() {
            row.upstream_cpu_seconds = None;
        }
        let per_second = count as f64 / elapsed.as_secs_f64();
        row.per_second = Some(per_second);
        row.paced_per_second = pace(per_second);
        if let Some(rate) = row.paced_per_second {
            row.latency = Some(Latency::of(
                &load.pace(&mut connections, rate, time / 2).await?,
            ));
        }
        Ok(Row {
            reply_bytes: Some(size),
            hit_share: Some(load.hit_share()),
            ..row
        })
    }

    /// Adds a row for each target. The floor sends as many bytes as the server before it.
    pub async fn compare(&self, session: &mut Session, targets: &[&Target]) {
        let mut rate = None;
        let mut size = None;
        for target in targets {
            session
                .progress
                .say(format_args!("{}: {}", self.name, target.server));
            let row = async {
                let load = match (target.server, size) {
                    (Server::Floor, Some(size)) => {
                        let expect = Expectation {
                            source: Source::Unmarked,
                            size: size..=size,
                        };
                        (
                            Load::new(vec![format!("/{size}")], self.encoding, expect),
                            size,
                        )
                    }
                    _ => self.prepare(session, target).await?,
                };
                let pace = |most| match target.server {
                    Server::Apiserver => Some(most * PACE),
                    _ => rate,
                };
                self.measure(session, target, load, pace).await
            };
            let row = row.await;
            if let Some(row) =
                session.survive(format_args!("{} on {}", self.name, target.server), row)
            {
                (rate, size) = (row.paced_per_second, row.reply_bytes);
                session.report.rows.push(row);
            }
        }
    }
}

/// Runs those of the chosen scenarios that read pods.
pub async fn pods(session: &mut Session, subjects: &Subjects, chosen: &[Scenario]) -> Result<()> {
    use Scenario::*;
    let derived = chosen.contains(&DerivedField) || chosen.contains(&DerivedRule);
    let mut reads = Vec::new();
    for scenario in [
        ListJson,
        ListProtobuf,
        Node,
        Label,
        DerivedField,
        DerivedRule,
        LabelFresh,
        Get,
        GetFresh,
        GetSpread,
    ] {
        if chosen.contains(&scenario) || (scenario == Label && derived) {
            match Read::of(session, subjects, scenario) {
                Some(read) => reads.push((scenario, read)),
                None => session
                    .report
                    .note(&scenario.name(), "skipped, as no pod suits it"),
            }
        }
    }
    if reads.is_empty() {
        return Ok(());
    }

    let direct = session.start(Server::Apiserver).await?;
    let proxy = session.start(Server::Kubeveil).await?;
    let floor = session.start(Server::Floor).await?;
    let mut with_etcd = None;
    if session.cluster.local.is_some() && reads.iter().any(|(_, read)| read.fresh) {
        let started = session.start(Server::KubeveilEtcd).await;
        with_etcd = session.survive("fresh reads", started);
    }
    for (scenario, read) in reads {
        proxy.fill_store("pods", read.encoding).await?;
        let targets = match (scenario, &with_etcd) {
            (DerivedField | DerivedRule, _) => vec![&proxy],
            (GetSpread, _) => vec![&direct, &proxy],
            (LabelFresh | GetFresh, Some(with_etcd)) => {
                with_etcd.fill_store("pods", read.encoding).await?;
                vec![&direct, &proxy, with_etcd]
            }
            _ => vec![&direct, &proxy, &floor],
        };
        read.compare(session, &targets).await;
        judge(session, scenario, &read);
    }
    Ok(())
}

fn judge(session: &mut Session, scenario: Scenario, read: &Read) {
    use Scenario::*;
    let (report, name) = (&mut session.report, &read.name);
    match scenario {
        ListJson => report.judge_saving(name, Server::Kubeveil, 15.0),
        ListProtobuf | Node => report.judge_saving(name, Server::Kubeveil, 10.0),
        Label => report.judge_saving(name, Server::Kubeveil, 50.0),
        LabelFresh => report.judge_saving(name, Server::KubeveilEtcd, 20.0),
        Get => report.judge_saving(name, Server::Kubeveil, 8.0),
        GetFresh => report.judge_saving(name, Server::KubeveilEtcd, 5.0),
        DerivedField | DerivedRule => {
            let over = ratio(
                report.cpu(name, Server::Kubeveil),
                report.cpu(&Label.name(), Server::Kubeveil),
            );
            report.judge(
                format!("`{name}`: CPU over that of `label`"),
                over,
                "×",
                Goal::AtMost(1.5),
            );
        }
        _ => {}
    }
    if matches!(scenario, Get | GetFresh | GetSpread) {
        let (pods, lanes) = (read.paths.len(), read.concurrency);
        let text = "each distinct request needs its own access review every 10 s";
        report.note(
            name,
            format_args!("a working set of {pods} pods, {lanes} at once; {text}"),
        );
    }
}

pub async fn no_match(session: &mut Session, count: usize) -> Result<()> {
    session.loader().config_maps(count).await?;
    let direct = session.start(Server::Apiserver).await?;
    let proxy = session.start(Server::Kubeveil).await?;
    let floor = session.start(Server::Floor).await?;
    let read = Read::by_label(
        session,
        Scenario::NoMatch.name(),
        "configmaps",
        "app%3Dabsent",
    );
    proxy.fill_store("configmaps", read.encoding).await?;
    read.compare(session, &[&direct, &proxy, &floor]).await;
    session
        .report
        .judge_saving(&read.name, Server::Kubeveil, 500.0);
    session
        .report
        .note(&read.name, format_args!("{count} ConfigMaps"));
    Ok(())
}
