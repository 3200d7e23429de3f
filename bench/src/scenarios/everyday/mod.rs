//! Real programs do the same day's work on each server, while pods change.
//!
//! A short, unmeasured pass with other tokens warms the apiserver, and fills the stores that the
//! proxy chooses to fill. The checks are the same in every mode, so a stale answer to the get
//! after an apply is a fault with `maxStaleness` too.

mod agents;
mod cleanup;
mod controllers;
mod crowd;
mod day;
mod fixtures;
mod helm;
mod kubectl;
mod pollers;
mod results;
mod work;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use kubeveil_cache::wire::Encoding;
use kubeveil_local::ControlPlane;

use self::{
    day::{Day, NAME, Plan, SERVERS},
    fixtures::Fixtures,
    results::Measured,
};
use super::{estimate::AuditLog, sizes::Sizes, subjects::Subjects};
use crate::{changes::Changes, counters::Counters, report::Server, session::Session};

pub const DAY_SECONDS: usize = 48;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Part {
    /// The day's work
    Day,
    /// A start under a crowd of fresh lists
    Crowd,
}

async fn measure(
    session: &Session,
    fixtures: &Fixtures<'_>,
    server: Server,
    seconds: usize,
) -> Result<Measured> {
    let target = session.start_with_gzip(server).await?;
    for encoding in [Encoding::Json, Encoding::Protobuf] {
        target.fill_pods(encoding).await?;
    }
    session
        .progress
        .say(format_args!("{NAME}: warming up {server}"));
    let warm_up = Day::prepare(session, fixtures, &target, Plan::WARM_UP).await?;
    warm_up.work().await.context("warming up")?;

    session.progress.say(format_args!("{NAME}: {server}"));
    let day = Day::prepare(session, fixtures, &target, Plan::whole(seconds)).await?;
    // The apiserver counts a watch when it ends, so those of the warm-up must have.
    target.meter.settle().await?;
    let proxy = Counters::of_proxy(&target).await?;
    let apiserver = Counters::read(&session.admin).await?;
    let running = target.meter.start().await?;
    let start = Instant::now();
    day.work().await?;
    let elapsed = start.elapsed();
    let measured = Measured {
        server,
        elapsed,
        usage: running.stop().await?,
        changes: day.changes.numbers.len() as u64,
        proxy: Counters::of_proxy(&target).await?.since(&proxy),
        apiserver: Counters::read(&session.admin).await?.since(&apiserver),
    };
    let patches = measured.pod_patches();
    ensure!(
        patches == measured.changes,
        "the apiserver counted {patches} patches of pods, not {}",
        measured.changes
    );
    fixtures.check_pods(session).await?;
    Ok(measured)
}

/// The CPU seconds that a day's changes cost with no client and no proxy, from a part of a day.
async fn changes_alone(session: &Session, sizes: Sizes, day_seconds: usize) -> Result<f64> {
    session
        .progress
        .say(format_args!("{NAME}: the changes alone"));
    let seconds = day_seconds.div_ceil(SERVERS.len() + 1);
    let running = session.meter.start().await?;
    Changes::new(sizes.pods, seconds)
        .make(&session.admin, Duration::from_secs(seconds as u64))
        .await?;
    let cost = running.stop().await?.cost.unwrap_or_default();
    Ok(cost.total() * day_seconds as f64 / seconds as f64)
}

async fn days(
    session: &mut Session,
    plane: &ControlPlane,
    sizes: Sizes,
    seconds: usize,
) -> Result<()> {
    let fixtures = Fixtures::create(session, plane, sizes).await?;
    session.calibrate().await?;

    // Sampled around every day, as the machine's speed drifts.
    let mut alone = vec![changes_alone(session, sizes, seconds).await?];
    let mut days = Vec::new();
    for server in SERVERS {
        let day = measure(session, &fixtures, server, seconds).await;
        days.extend(session.survive(format_args!("{NAME} on {server}"), day));
        alone.push(changes_alone(session, sizes, seconds).await?);
    }
    results::record(&mut session.report, &days, &alone, sizes, seconds);
    Ok(())
}

/// The crowd comes last, as its full lists swell the apiserver.
pub async fn run(
    session: &mut Session,
    plane: &ControlPlane,
    seconds: usize,
    only: Option<Part>,
) -> Result<()> {
    let sizes = Sizes::of(&Subjects::find(session).await?, &mut session.report);
    match only {
        Some(Part::Crowd) => session.calibrate().await?,
        _ => days(session, plane, sizes, seconds).await?,
    }
    if only != Some(Part::Day) {
        crowd::run(session, sizes).await;
    }
    Ok(())
}

/// One day direct, and one through a proxy that is not warmed up.
pub async fn check_estimate(
    session: &mut Session,
    plane: &ControlPlane,
    sizes: Sizes,
    log: &AuditLog,
) -> Result<()> {
    let fixtures = Fixtures::create(session, plane, sizes).await?;
    let work = async |session: &Session, server| {
        let target = session.start_with_gzip(server).await?;
        let day = Day::prepare(session, &fixtures, &target, Plan::whole(DAY_SECONDS)).await?;
        day.work().await?;
        Counters::of_proxy(&target).await
    };
    log.compare(session, NAME, work).await
}
