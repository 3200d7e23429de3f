//! Single faults, and what each may cost the apiserver.

use std::time::{Duration, Instant};

use anyhow::Result;
use kubeveil_cache::wire::Encoding;

use super::apiserver::Condition;
use super::proxy::{Proxy, Setup};
use super::{BOUND, NAMES, fresh};
use crate::resource::machine::{End, Input};
use crate::resource::plan::{Forwarded, Need};
use crate::upstream::Form;

const STORE: (Encoding, Form) = (Encoding::Json, Form::Whole);

fn seconds(count: f64) -> Duration {
    Duration::from_secs_f64(count)
}

fn cold() -> Result<Proxy> {
    fastrand::seed(1);
    let setup = Setup {
        max_staleness: BOUND,
        has_etcd: false,
        is_large: true,
        room: usize::MAX,
        trusts_pings: false,
    };
    let mut proxy = Proxy::new(setup, Instant::now() + BOUND);
    (0..NAMES).try_for_each(|name| proxy.write(name, false, false))?;
    Ok(proxy)
}

/// With one store that is filled and watched, and nothing counted so far.
fn warm() -> Result<Proxy> {
    let mut proxy = cold()?;
    proxy.read(STORE, fresh(BOUND), Forwarded::Unfiltered, true)?;
    proxy.pass(seconds(1.0))?;
    (proxy.apiserver.requests, proxy.apiserver.lists) = (0, 0);
    proxy.tally = Default::default();
    Ok(proxy)
}

impl Proxy {
    /// Reads ten times a second, and writes as often to the resource or else to another.
    fn work(&mut self, time: f64, need: Option<Need<'static>>, is_busy: bool) -> Result<()> {
        for _ in 0..(time * 10.0) as usize {
            match is_busy {
                true => self.write(0, false, false)?,
                false => self.apiserver.cluster.revision += 1,
            }
            need.map_or(Ok(()), |it| {
                self.read(STORE, it, Forwarded::Selection, false)
            })?;
            self.pass(seconds(0.1))?;
        }
        Ok(())
    }
}

#[test]
fn bounded_reads_cost_two_requests_in_half_the_bound_at_most_and_no_list() -> Result<()> {
    for (is_busy, requests) in [(true, 24), (false, 48)] {
        let mut proxy = warm()?;
        proxy.work(60.0, Some(fresh(BOUND)), is_busy)?;
        assert_eq!((proxy.tally.bounded, proxy.apiserver.lists), (600, 0));
        assert!(
            proxy.apiserver.requests <= requests,
            "{}",
            proxy.apiserver.requests
        );
    }
    Ok(())
}

#[test]
fn without_etcd_behind_the_apiserver_bounded_hits_end_with_the_bound() -> Result<()> {
    let mut proxy = warm()?;
    proxy.apiserver.condition = Condition::WithoutEtcd;
    proxy.work(60.0, Some(fresh(BOUND)), true)?;
    assert!((1..=50).contains(&proxy.tally.bounded), "{:?}", proxy.tally);
    Ok(())
}

#[test]
fn a_feed_that_is_refused_by_its_first_event_ends_reads_at_version_0() -> Result<()> {
    let mut proxy = warm()?;
    proxy.apiserver.condition = Condition::FailingWatches;
    proxy.cut();
    // Each answer is checked against the time of the last watch.
    proxy.work(60.0, Some(Need::AtLeast(0)), true)?;
    assert_eq!(proxy.apiserver.lists, 0);
    Ok(())
}

#[test]
fn a_cut_costs_one_list_which_serves_those_who_wait() -> Result<()> {
    let mut proxy = warm()?;
    proxy.apiserver.page_time = seconds(8.0);
    proxy.cut();
    proxy.work(1.0, None, true)?;
    for _ in 0..4 {
        proxy.read(STORE, fresh(BOUND), Forwarded::Everything, false)?;
    }
    proxy.work(20.0, None, true)?;
    assert_eq!((proxy.tally.bounded, proxy.apiserver.lists), (4, 1));
    Ok(())
}

#[test]
fn a_store_outlasts_any_outage_but_not_a_feed_that_fails_alone() -> Result<()> {
    for is_outage in [true, false] {
        let mut proxy = warm()?;
        proxy.apiserver.condition = Condition::Down;
        proxy.availability.down_since = is_outage.then_some(proxy.now);
        proxy.cut();
        proxy.pass(seconds(3600.0))?;
        proxy.heal();
        proxy.availability.recovered_at = proxy.availability.down_since.take().map(|_| proxy.now);
        proxy.step(Input::Tick)?;
        proxy.work(1.0, None, true)?;
        assert_eq!(proxy.tally.events, if is_outage { 10 } else { 0 });
    }
    Ok(())
}

#[test]
fn a_gateway_that_ends_watches_costs_no_list() -> Result<()> {
    let mut proxy = warm()?;
    for _ in 0..5 {
        proxy.end_watches(Some(End::Clean));
        proxy.work(60.0, None, true)?;
    }
    assert_eq!((proxy.tally.events, proxy.apiserver.lists), (3000, 0));
    Ok(())
}

#[test]
fn a_fill_may_take_longer_than_the_apiserver_remembers_changes() -> Result<()> {
    let mut proxy = cold()?;
    proxy.apiserver.page_time = seconds(5.0);
    proxy.read(STORE, Need::AtLeast(0), Forwarded::Unfiltered, true)?;
    for _ in 0..20 {
        proxy.work(1.0, None, true)?;
        proxy.apiserver.oldest = proxy.apiserver.cluster.revision;
    }
    proxy.check_watches_are_current()?;
    assert!(proxy.tally.events > 0 && proxy.apiserver.lists == 1);
    Ok(())
}

#[test]
fn a_wider_form_costs_one_list_and_no_watcher_an_event() -> Result<()> {
    let mut proxy = warm()?;
    proxy.apiserver.page_time = seconds(1.0);
    let table = (Encoding::Json, Form::Table);
    proxy.read(table, Need::AtLeast(0), Forwarded::Unfiltered, false)?;
    proxy.work(5.0, None, true)?;
    let (tally, lists) = (&proxy.tally, proxy.apiserver.lists);
    assert_eq!((tally.widenings, tally.events, lists), (1, 50, 1));
    Ok(())
}

#[test]
fn a_watcher_that_saw_more_than_its_store_does_not_outlast_a_restore() -> Result<()> {
    let mut proxy = warm()?;
    let backup = proxy.apiserver.cluster.revision;
    proxy.apiserver.condition = Condition::Stalled;
    proxy.write(0, true, false)?;
    proxy.read(
        STORE,
        Need::ChangesAfter(backup + 1),
        Forwarded::Selection,
        true,
    )?;
    proxy.cut();
    proxy.apiserver.cluster.restore(backup, proxy.now);
    proxy.heal();
    proxy.pass(seconds(5.0))?;
    proxy.check_watches_are_current()
}

#[test]
fn a_stalled_feed_is_opened_again_before_its_store_is_given_up() -> Result<()> {
    let mut proxy = warm()?;
    proxy.apiserver.condition = Condition::Stalled;
    proxy.work(20.0, Some(fresh(BOUND)), true)?;
    proxy.heal();
    proxy.pass(seconds(5.0))?;
    assert_eq!((proxy.tally.events, proxy.tally.relists), (200, 0));
    Ok(())
}
