//! One client overloads a new proxy, which must keep to its memory bound and go on serving others.

mod bystander;
mod case;
mod costly_selectors;
mod fixtures;
mod forwarded_watches;
mod large_fill;
mod reply;
mod runner;
mod settings;
mod slow_readers;
mod strangers;
mod tally;
mod trial;
mod unfinished_pages;
mod writers;

use anyhow::{Context, Result};

pub use self::{case::Case, settings::Settings};
use self::{runner::Findings, trial::Stage};
use crate::{
    meter::Meter,
    report::{Goal, MIB, Report},
    session::Session,
};

const BYSTANDER_MEDIAN_MILLISECONDS: f64 = 100.0;

fn record(report: &mut Report, case: Case, Findings { row, notes, .. }: Findings) {
    let name = &row.case;
    let mut judge = |claim: &str, measured: f64, unit, goal| {
        report.judge(format!("`{name}`: {claim}"), Some(measured), unit, goal);
    };
    let (peak, bound) = (row.peak_bytes as f64 / MIB, row.bound_bytes as f64 / MIB);
    judge("peak resident memory", peak, "MiB", Goal::AtMost(bound));
    judge(
        "the bystander's median",
        row.bystander.latency.p50_seconds * 1e3,
        "ms",
        Goal::Under(BYSTANDER_MEDIAN_MILLISECONDS),
    );
    let none = Goal::AtMost(0.0);
    judge(
        "the bystander's failures",
        row.bystander.failures as f64,
        "",
        none,
    );
    let requests = row.requests;
    if case == Case::Strangers {
        let others =
            requests.too_many_requests + requests.gone + requests.cut + requests.unexpected;
        judge("requests without a 401 or 403", others as f64, "", none);
    } else {
        judge("unexpected endings", requests.unexpected as f64, "", none);
    }
    for note in notes {
        report.note(name, note);
    }
    report.overload.push(row);
}

pub async fn run(session: &mut Session, cases: &[Case], settings: &Settings<'_>) -> Result<()> {
    fixtures::rights(&session.loader()).await?;
    let token = session.loader().tokens(1..2).await?.pop();
    let local = session.cluster.local.as_ref();
    let apiserver = local.context("no control plane of our own")?.apiserver;
    let stage = Stage {
        settings,
        bystander_token: token.context("no token")?,
        apiserver: Meter::for_control_plane(vec![apiserver]).await?,
    };
    let limit = if settings.cgroups.is_some() {
        "under"
    } else {
        "without"
    };
    session.report.describe(
        "overload",
        format_args!("{:?} for each case, {limit} a cgroup limit", settings.time),
    );

    let mut loaded = Vec::new();
    for &case in cases {
        let name = case.name();
        if let Some(fixture) = case.fixture().filter(|it| !loaded.contains(it)) {
            fixture.load(&session.loader(), settings).await?;
            loaded.push(fixture);
        }
        session.progress.say(&name);
        let findings = runner::run(session, &stage, case).await;
        if let Some(mut findings) = session.survive(&name, findings) {
            // The figures up to a fault show what led to it.
            session.survive(&name, findings.fault.take().map_or(Ok(()), Err));
            record(&mut session.report, case, findings);
        }
    }
    Ok(())
}
