//! The gets and lists that are measured, and their targets.

use anyhow::Result;
use futures::future::try_join_all;
use kubeveil_cache::wire::Encoding;

use super::{scenario::Scenario, subjects::Subjects};
use crate::{
    dataset::DERIVED_LABEL,
    read::{Read, WORKING_SET},
    report::{Goal, Mode, Server, ratio},
    session::{Session, Target},
};

pub const FRESH_GETS_AT_ONCE: usize = 32;

/// `None` if the cluster has no pod that suits it, or the scenario is no read of pods.
fn read_for(session: &Session, subjects: &Subjects, scenario: Scenario) -> Option<Read> {
    let name = scenario.name();
    let by_label = |term: &str| Read::by_label(session, &name, term);
    let derived = |key: &str| {
        let stand_in = by_label(subjects.label.as_ref()?).paths.pop();
        Some(Read {
            stand_in,
            ..by_label(&format!("{key}%3D{}", subjects.app.as_ref()?))
        })
    };
    let gets = |query: &str| Read {
        paths: subjects
            .pods
            .iter()
            .take(WORKING_SET)
            .map(|pod| format!("{pod}{query}"))
            .collect(),
        ..Read::new(session, &name, String::new())
    };
    Some(match scenario {
        Scenario::ListJson => Read::full_list(session, &name),
        Scenario::ListProtobuf => Read {
            encoding: Encoding::Protobuf,
            ..Read::full_list(session, &name)
        },
        Scenario::Node => {
            let node = subjects.node.as_ref()?;
            let path =
                format!("/api/v1/pods?resourceVersion=0&fieldSelector=spec.nodeName%3D{node}");
            Read {
                encoding: Encoding::Protobuf,
                ..Read::new(session, &name, path)
            }
        }
        Scenario::Label => by_label(subjects.label.as_ref()?),
        Scenario::LabelFresh => Read::fresh_by_label(session, &name, subjects.label.as_ref()?),
        Scenario::DerivedField => derived("field.kubeveil.io/spec.subdomain")?,
        Scenario::DerivedRule => derived(DERIVED_LABEL)?,
        Scenario::Get => gets("?resourceVersion=0"),
        Scenario::GetFresh => Read {
            fresh: true,
            concurrency: FRESH_GETS_AT_ONCE,
            ..gets("")
        },
        _ => return None,
    })
}

async fn start_builds(session: &Session, mode: Mode) -> Result<Vec<Target>> {
    try_join_all(session.builds(mode).into_iter().map(|it| session.start(it))).await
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
    ] {
        if chosen.contains(&scenario) || (scenario == Label && derived) {
            match read_for(session, subjects, scenario) {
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
    let proxies = start_builds(session, Mode::Default).await?;
    let floor = session.start(Server::Floor).await?;
    let mut with_etcd = Vec::new();
    if session.cluster.local.is_some() && reads.iter().any(|(_, read)| read.fresh) {
        let started = start_builds(session, Mode::Etcd).await;
        with_etcd = session.survive("fresh reads", started).unwrap_or_default();
    }
    for (scenario, read) in reads {
        let mut targets = Vec::from_iter(&proxies);
        targets.extend(with_etcd.iter().filter(|_| read.fresh));
        for proxy in &targets {
            proxy.fill_store("pods", read.encoding).await?;
        }
        if read.stand_in.is_none() {
            targets.insert(0, &direct);
            targets.extend((!read.fresh || with_etcd.is_empty()).then_some(&floor));
        }
        read.compare(session, &targets).await;
        judge(session, scenario, &read);
    }
    Ok(())
}

fn judge(session: &mut Session, scenario: Scenario, read: &Read) {
    use Scenario::*;
    let (report, name) = (&mut session.report, &read.name);
    match scenario {
        ListJson => report.judge_saving(name, Server::KUBEVEIL, 15.0),
        ListProtobuf | Node => report.judge_saving(name, Server::KUBEVEIL, 10.0),
        Label => report.judge_saving(name, Server::KUBEVEIL, 50.0),
        LabelFresh => report.judge_saving(name, Server::WITH_ETCD, 20.0),
        Get => report.judge_saving(name, Server::KUBEVEIL, 8.0),
        GetFresh => report.judge_saving(name, Server::WITH_ETCD, 5.0),
        DerivedField | DerivedRule => {
            let over = ratio(
                report.cpu(name, Server::KUBEVEIL),
                report.cpu(&Label.name(), Server::KUBEVEIL),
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
    match scenario {
        ListJson | ListProtobuf => report.judge_over_baselines(name, 1.2),
        Label => report.judge_over_baselines(name, 1.1),
        Get => report.judge_over_floor(name, 1.3),
        _ => {}
    }
    if matches!(scenario, Get | GetFresh) {
        let (pods, lanes) = (read.paths.len(), read.concurrency);
        report.note(
            name,
            format_args!("a working set of {pods} pods, {lanes} at once"),
        );
    }
}
