//! Readers of the large ConfigMaps that take the start of their reply, and then stop.

use anyhow::Result;
use futures::future::try_join_all;
use kubeveil_cache::wire::Encoding;
use tokio::time::{sleep, sleep_until, timeout_at};

use super::{
    fixtures::{LARGE_BYTES, LARGE_CONFIG_MAPS, LARGE_COUNT},
    reply::{Expected, Unread},
    trial::Trial,
};

pub const CACHED: usize = 60;
pub const FILTERED: usize = 40;

const FULL_LIST: Expected = Expected::List {
    least_bytes: LARGE_COUNT * LARGE_BYTES,
};
const WATCH_LIST: &str =
    "&watch=true&sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true";
const DERIVED_SELECTOR: &str = "&labelSelector=field.kubeveil.io/metadata.name!%3Dx";

/// What a reader adds to the query, accepts and expects.
type Kind = (&'static str, Encoding, Expected);

/// The readers start one by one, so that each meets another state, and take turns at the kinds.
async fn stall(trial: &Trial<'_>, count: usize, kinds: &[Kind]) -> Result<Vec<Unread>> {
    // The last third is for the writers to replace what the last reader holds.
    let step = trial.stage.settings.time * 2 / 3 / count as u32;
    let readers = (0..count).map(async |number| {
        sleep(step * number as u32).await;
        let (query, encoding, expected) = kinds[number % kinds.len()];
        let path = format!("{LARGE_CONFIG_MAPS}?resourceVersion=0{query}");
        let mut connection = trial.endpoint.connect().await?;
        let reply = Unread::open(&mut connection, &path, encoding, expected, &trial.tally);
        let reply = timeout_at(trial.deadline, reply).await.ok().flatten();
        sleep_until(trial.deadline).await;
        anyhow::Ok(reply)
    });
    Ok(try_join_all(readers).await?.into_iter().flatten().collect())
}

/// All in JSON, as there is no room for a second store.
pub async fn cached(trial: &Trial<'_>) -> Result<Vec<Unread>> {
    let kinds = [
        ("", Encoding::Json, FULL_LIST),
        ("&watch=true", Encoding::Json, Expected::Watch),
        ("", Encoding::Json, FULL_LIST),
        (WATCH_LIST, Encoding::Json, Expected::Watch),
    ];
    stall(trial, CACHED, &kinds).await
}

pub async fn filtered(trial: &Trial<'_>) -> Result<Vec<Unread>> {
    let kinds = [Encoding::Json, Encoding::Protobuf].map(|it| (DERIVED_SELECTOR, it, FULL_LIST));
    stall(trial, FILTERED, &kinds).await
}
