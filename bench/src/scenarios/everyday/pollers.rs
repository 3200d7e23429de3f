//! Scripts that poll with the official Python client. Each checks its own answers.

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use itertools::Itertools;
use serde_json::json;

use super::{
    day::Day,
    fixtures::{STANDING, TEAM},
};
use crate::dataset::{self, APP_SIZE};

pub const COUNT: usize = 3;
/// The rest of the day is for Python to start.
const POLLING_SHARE: f64 = 0.9;

pub async fn work(day: &Day<'_>) -> Result<()> {
    let (fixtures, polls) = (day.fixtures, day.plan.polls);
    let kubeconfigs = day.poller_kubeconfigs.iter().enumerate();
    try_join_all(kubeconfigs.map(async |(number, kubeconfig)| {
        let first = number * APP_SIZE;
        let plan = json!({
            "namespace": dataset::namespace(first),
            "namespace_pods": fixtures.neighbours(first).len(),
            "app": dataset::app(first),
            "app_pods": (first..first + APP_SIZE).map(dataset::pod_name).collect_vec(),
            "team": TEAM,
            "name": STANDING,
            "polls": polls,
            "seconds": day.plan.length().as_secs_f64() * POLLING_SHARE,
        });
        let (plan, home) = (plan.to_string(), fixtures.home());
        let printed = day.run(&fixtures.python, ["poller.py", &plan], kubeconfig, &home);
        let printed = printed.await.context("a Python poller")?;
        ensure!(
            printed.trim() == polls.to_string(),
            "a Python poller printed {printed:?}"
        );
        Ok(())
    }))
    .await
    .map(drop)
}
