//! Runs one case: starts its proxy, puts the load and the bystander on it, and follows its memory.

use std::{
    cell::{Cell, RefCell},
    convert::Infallible,
    time::Duration,
};

use anyhow::{Context, Error, Result, bail, ensure};
use futures::future::join_all;
use kubeveil_cache::wire::Encoding;
use tokio::time::{Instant, sleep, sleep_until};

use super::{
    bystander,
    case::Case,
    costly_selectors, forwarded_watches, large_fill,
    reply::Unread,
    slow_readers, strangers,
    tally::Tally,
    trial::{Stage, Trial},
    unfinished_pages, writers,
};
use crate::{
    client::Protocol,
    report::{Overload, Server},
    servers::{Launch, Running},
    session::Session,
};

const SAMPLE_PERIOD: Duration = Duration::from_millis(50);
/// A proxy this far above its bound has failed, and could take the machine with it.
const RUNAWAY_BYTES: u64 = 2 << 30;
/// A dying process closes its sockets a moment before its exit status can be had.
const EXIT_DELAY: Duration = Duration::from_millis(500);

pub struct Findings {
    pub row: Overload,
    pub notes: Vec<String>,
    /// Why the case ended early.
    pub fault: Option<Error>,
}

impl Trial<'_> {
    /// Goes on until the deadline at least, and returns the replies that are still open.
    async fn load(&self, case: Case) -> Result<Vec<Unread>> {
        let nothing_open = |()| Vec::new();
        let unread = match case {
            Case::LargeFill => large_fill::load(self).await.map(nothing_open),
            Case::UnfinishedPages => {
                let load = self.until_deadline(unfinished_pages::load(self));
                writers::beside(self, load).await.map(nothing_open)
            }
            Case::SlowReaders | Case::CgroupDefault => {
                writers::beside(self, slow_readers::cached(self)).await
            }
            Case::SlowFiltered => slow_readers::filtered(self).await,
            Case::Strangers => strangers::load(self).await.map(nothing_open),
            Case::ForwardedWatches => forwarded_watches::load(self).await,
            Case::CostlySelectors => {
                let load = self.until_deadline(costly_selectors::load(self));
                load.await.map(nothing_open)
            }
        }?;
        sleep_until(self.deadline).await;
        Ok(unread)
    }

    async fn until_deadline(&self, load: impl Future<Output = Result<Infallible>>) -> Result<()> {
        tokio::select! {
            Err(error) = load => Err(error),
            () = sleep_until(self.deadline) => Ok(()),
        }
    }
}

/// Follows the proxy's peak memory, which `/proc` forgets when the process is killed.
struct Watchdog<'a> {
    proxy: &'a Running,
    bound: u64,
    peak: Cell<u64>,
}

impl Watchdog<'_> {
    fn sample(&self) -> Result<()> {
        let peak = self.proxy.process().peak_bytes()?;
        self.peak.set(peak.max(self.peak.get()));
        ensure!(
            peak < self.bound + RUNAWAY_BYTES,
            "stopped with the proxy at {} MiB",
            peak >> 20
        );
        Ok(())
    }

    /// Does the work, unless the proxy ends or runs away first.
    async fn guard<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let watch = async {
            loop {
                if let Err(error) = self.sample() {
                    break error;
                }
                sleep(SAMPLE_PERIOD).await;
            }
        };
        let outcome = tokio::select! {
            outcome = work => outcome.and_then(|value| self.sample().map(|()| value)),
            error = watch => Err(error),
        };
        if outcome.is_err() {
            sleep(EXIT_DELAY).await;
            if let Some(status) = self.proxy.exit_status()? {
                bail!("the proxy ended with {status}");
            }
        }
        outcome
    }
}

pub async fn run(session: &Session, stage: &Stage<'_>, case: Case) -> Result<Findings> {
    let (name, settings) = (case.name(), stage.settings);
    let bound = case.bound(settings);
    stage.apiserver.settle().await?;
    // Declared before the proxy, so that it is empty when it is removed.
    let cgroup = settings
        .cgroups
        .map(|it| it.limited(&name, bound))
        .transpose()?;
    let launch = Launch {
        configuration: Some(case.configuration(settings)),
        cgroup: cgroup.as_ref(),
        ..Launch::default()
    };
    let target = session.launch(Server::KUBEVEIL, launch).await?;
    let proxy = target.running.as_ref().context("no proxy")?;
    let watchdog = Watchdog {
        proxy,
        bound,
        peak: Cell::new(0),
    };

    let mut notes = Vec::new();
    let prepare = async {
        target.fill(bystander::READ, Encoding::Json).await?;
        match case {
            Case::UnfinishedPages
            | Case::SlowReaders
            | Case::CgroupDefault
            | Case::CostlySelectors => {
                target.fill_store("configmaps", Encoding::Json).await?;
            }
            Case::ForwardedWatches => notes.push(forwarded_watches::direct(session, stage).await?),
            Case::LargeFill | Case::SlowFiltered | Case::Strangers => {}
        }
        bystander::arrive(proxy, &stage.bystander_token).await
    };
    let visit = watchdog.guard(prepare).await.context("before the load")?;

    let trial = Trial {
        session,
        stage,
        proxy,
        endpoint: target.endpoint.with_protocol(Protocol::Http2),
        tally: Tally::default(),
        deadline: Instant::now() + settings.time,
        notes: RefCell::new(notes),
    };
    let unread = watchdog.guard(trial.load(case)).await;
    let (bystander, first_failure) = visit.leave().await?;
    // Only now, as reading on takes more of the machine than the load did.
    let fault = match unread {
        Ok(unread) => {
            let endings = join_all(unread.into_iter().map(|it| it.finish(&trial.tally)));
            watchdog.guard(async { Ok(endings.await) }).await.err()
        }
        Err(fault) => Some(fault),
    };

    let mut notes = trial.notes.take();
    notes.extend(trial.tally.notes());
    notes.extend(first_failure.map(|error| format!("the bystander failed first with: {error:#}")));
    let row = Overload {
        case: name,
        peak_bytes: watchdog.peak.get(),
        bound_bytes: bound,
        bystander,
        requests: trial.tally.endings(),
    };
    Ok(Findings { row, notes, fault })
}
