//! The machine and the plan against a model apiserver, in simulated time and on seeded schedules of
//! faults. Each schedule checks that no answer is stale, that no watch has a gap, that a fill keeps
//! to its room, and that the apiserver is not asked without need.

mod apiserver;
pub(super) mod cluster;
mod proxy;
mod scenarios;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::machine::{ENCODINGS, End, FeedInput, Input, Loss};
use super::plan::{Forwarded, Need};
use crate::upstream::Form;
use crate::upstream::high_water::Shown;
use apiserver::{Condition, TIMEOUT};
use proxy::{Proxy, Setup, Tally};

const SCHEDULES: u64 = 2000;
const ACTIONS: usize = 60;
const NAMES: u8 = 8;
const BOUND: Duration = Duration::from_secs(5);
const FORMS: [Form; 3] = [Form::Metadata, Form::Whole, Form::Table];

fn choose<T: Copy>(options: &[T]) -> T {
    options[fastrand::usize(..options.len())]
}

fn millis(options: &[u64]) -> Duration {
    Duration::from_millis(choose(options))
}

fn fresh(max_staleness: Duration) -> Need<'static> {
    let object = None;
    Need::Fresh {
        max_staleness,
        object,
    }
}

impl Proxy {
    fn write(&mut self, name: u8, deletes: bool, is_through_proxy: bool) -> Result<()> {
        let cluster = &mut self.apiserver.cluster;
        let write = cluster.write(name, deletes, self.now);
        if is_through_proxy && write.is_deletion {
            (self.shown).record("", Shown::Gone(&name.to_string()), self.now);
            self.deletions.push(write);
        } else if is_through_proxy {
            (self.shown).record("", Shown::Version(write.version), self.now);
            self.floor = cluster.states.len() - 1;
        }
        self.fit()
    }

    fn end_watches(&mut self, end: Option<End>) {
        (ENCODINGS.into_iter()).for_each(|it| self.apiserver.end_watch(it, end, self.now));
    }

    fn cut(&mut self) {
        self.end_watches(Some(End::Failed(Duration::ZERO)));
    }

    /// It remembers no change from before. If it was killed with its machine, connections stay open.
    fn restart(&mut self, restores: bool) -> Result<()> {
        let is_silent = fastrand::bool();
        match is_silent {
            true => self.end_watches(None),
            false => self.cut(),
        }
        self.apiserver.condition = Condition::Down;
        // No restore is done before the pings of a dead connection have failed.
        self.pass(if restores { TIMEOUT } else { Duration::ZERO } + millis(&[10, 500, 4000]))?;
        if restores {
            self.forget_watches_ahead_of_their_store();
        }
        let (apiserver, now) = (&mut self.apiserver, self.now);
        if restores {
            let revision = apiserver.cluster.revision;
            apiserver
                .cluster
                .restore(fastrand::u64(revision / 2..=revision).max(1), now);
            apiserver.etcd_start = apiserver.cluster.revision;
        }
        (apiserver.oldest, apiserver.condition) = (apiserver.cluster.revision, Condition::Up);
        Ok(())
    }

    fn random_read(&mut self) -> Result<()> {
        let (store, revision) = (
            (choose(&ENCODINGS), choose(&FORMS)),
            self.apiserver.cluster.revision,
        );
        let version = revision - fastrand::u64(..revision.min(12));
        let need = match fastrand::u8(..10) {
            0 => Need::AtLeast(choose(&[0, version])),
            1 => Need::Exactly(version),
            2 | 3 => Need::ChangesAfter(version),
            4 => Need::LINEARIZABLE,
            _ => fresh(self.setup.max_staleness),
        };
        let watches = match need {
            Need::ChangesAfter(_) => true,
            Need::Exactly(_) => false,
            _ => fastrand::bool(),
        };
        let forwarded = choose(&[Forwarded::Selection, Forwarded::Unfiltered]);
        self.read(store, need, forwarded, watches)
    }

    fn random_fault(&mut self) -> Result<()> {
        let (apiserver, encoding) = (&mut self.apiserver, choose(&ENCODINGS));
        match fastrand::u8(..14) {
            0 => self.cut(),
            1 => apiserver.end_watch(encoding, choose(&[None, Some(End::Clean)]), self.now),
            2 => apiserver.lag = millis(&[0, 100, 1000, 8000]),
            3 => apiserver.page_time = millis(&[0, 300, 3000]),
            4 => apiserver.condition = choose(&[Condition::WithoutEtcd, Condition::Stalled]),
            5 => {
                apiserver.condition = choose(&[Condition::Down, Condition::FailingWatches]);
                self.cut();
            }
            6 => apiserver.oldest = apiserver.cluster.revision,
            7 => self.restart(false)?,
            8 => self.restart(true)?,
            9 => apiserver.etcd_start = apiserver.cluster.revision,
            10 => {
                let loss = choose(&[Loss::Evicted, Loss::RulesChanged, Loss::Expired]);
                self.step(Input::Feed(encoding, FeedInput::Lose(loss)))?;
            }
            _ => self.heal(),
        }
        Ok(())
    }

    fn heal(&mut self) {
        let apiserver = &mut self.apiserver;
        apiserver.condition = Condition::Up;
        (apiserver.lag, apiserver.page_time) = (Duration::ZERO, Duration::ZERO);
    }
}

fn run(seed: u64, trusts_pings: bool) -> Result<Tally> {
    fastrand::seed(seed);
    let setup = Setup {
        max_staleness: choose(&[Duration::ZERO, BOUND, BOUND]),
        has_etcd: choose(&[false, false, true]),
        is_large: fastrand::bool(),
        room: choose(&[usize::MAX, usize::MAX, 5000]),
        trusts_pings,
    };
    // Later than now, so that a bound can be taken off it.
    let mut proxy = Proxy::new(setup, Instant::now() + BOUND);
    proxy.apiserver.sends_bookmarks = choose(&[true, true, true, false]);
    (0..NAMES / 2).try_for_each(|name| proxy.write(name, false, false))?;
    let (started, mut faults) = (proxy.now, 0);
    for _ in 0..ACTIONS {
        match fastrand::u8(..20) {
            0..6 if proxy.apiserver.condition != Condition::Down => {
                proxy.write(
                    fastrand::u8(..NAMES),
                    fastrand::bool(),
                    fastrand::u8(..4) == 0,
                )?;
            }
            0..8 => proxy.apiserver.cluster.revision += 1,
            8..18 => proxy.random_read()?,
            _ => {
                faults += 1;
                proxy.random_fault()?;
            }
        }
        proxy.pass(millis(&[1, 1, 10, 10, 100, 100, 500, 1000, 3000]))?;
    }
    let seconds = (proxy.now - started).as_secs() as usize;
    let (requests, reads) = (proxy.apiserver.requests, proxy.tally.reads);
    ensure!(
        requests <= 2 * reads + 10 * faults + seconds,
        "{requests} requests for {reads} reads and {faults} faults in {seconds} s"
    );

    proxy.heal();
    proxy.setup.room = usize::MAX;
    proxy.pass(Duration::from_secs(70))?;
    ensure!(proxy.is_idle(), "a read still waits");
    proxy.check_watches_are_current()?;
    let before = proxy.apiserver.requests;
    proxy.pass(Duration::from_secs(60))?;
    ensure!(
        proxy.apiserver.requests == before,
        "it asks while nobody reads"
    );

    // The first read may only open the store again.
    let mut proven = 0;
    for _ in 0..2 {
        proven = proxy.tally.proven;
        let store = (ENCODINGS[seed as usize % 2], Form::Table);
        proxy.read(store, Need::LINEARIZABLE, Forwarded::Unfiltered, false)?;
        proxy.pass(Duration::from_secs(5))?;
    }
    ensure!(proxy.tally.proven > proven, "it has not recovered");
    Ok(proxy.tally)
}

#[test]
fn no_schedule_of_faults_breaks_an_invariant() {
    let mut totals = [0; 6];
    for seed in 0..SCHEDULES {
        let it = run(seed, false)
            .with_context(|| format!("seed {seed}"))
            .unwrap();
        let counts = [
            it.proven,
            it.bounded,
            it.events,
            it.resumed_from_past,
            it.relists,
            it.widenings,
        ];
        (totals.iter_mut().zip(counts)).for_each(|(total, count)| *total += count);
    }
    // A proxy that forwarded everything would break none either.
    assert!(
        totals.iter().all(|it| *it > SCHEDULES as usize / 10),
        "{totals:?}"
    );
}

#[test]
fn taking_an_answered_ping_for_a_proof_is_caught() {
    let caught = (0..SCHEDULES).find_map(|seed| run(seed, true).err());
    let caught = caught.unwrap().to_string();
    assert!(caught.starts_with("a stale answer"), "{caught}");
}
