//! Replaces the large ConfigMaps over and over, so that whoever holds an old state holds its bytes.

use std::{cell::Cell, convert::Infallible, time::Duration};

use anyhow::Result;
use futures::future::try_join_all;
use http::Method;
use kubeveil_cache::wire::Encoding;
use tokio::time::{MissedTickBehavior, interval};

use super::{
    fixtures::{LARGE_CONFIG_MAPS, LARGE_COUNT, large_config_map, large_name},
    trial::Trial,
};
use crate::client::{Endpoint, succeeded};

const WRITERS: u32 = 4;
/// The time in which each object is replaced once. Faster writes would take both cores.
const TURN: Duration = Duration::from_secs(3);

async fn write(apiserver: &Endpoint, writes: &Cell<usize>) -> Result<Infallible> {
    let mut connection = apiserver.connect().await?;
    let mut ticks = interval(TURN * WRITERS / LARGE_COUNT as u32);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        let index = writes.replace(writes.get() + 1) % LARGE_COUNT;
        let path = format!("{LARGE_CONFIG_MAPS}/{}", large_name(index));
        let object = large_config_map(index);
        let reply = connection.exchange(Method::PUT, &path, Encoding::Protobuf, Some(&object));
        succeeded(&path, reply.await?)?;
    }
}

/// Writes for as long as the load runs.
pub async fn beside<T>(trial: &Trial<'_>, load: impl Future<Output = Result<T>>) -> Result<T> {
    let writes = Cell::new(0);
    let writers = try_join_all((0..WRITERS).map(|_| write(&trial.session.admin, &writes)));
    let outcome = tokio::select! {
        Err(error) = writers => Err(error.context("a writer")),
        outcome = load => outcome,
    };
    let turns = writes.get() as f64 / LARGE_COUNT as f64;
    trial.note(format!(
        "each large ConfigMap was replaced {turns:.1} times"
    ));
    outcome
}
