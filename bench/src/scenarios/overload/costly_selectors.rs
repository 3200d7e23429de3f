//! One user's lists, each of which has every object checked against a long label selector.

use std::{convert::Infallible, time::Duration};

use anyhow::Result;
use futures::future::{select_all, try_join_all};
use itertools::Itertools;
use kubeveil_cache::wire::Encoding;
use tokio::time::sleep;

use super::{
    reply::{Expected, Unread},
    tally::Tally,
    trial::Trial,
};
use crate::{
    client::Connection,
    dataset::{self, CONFIG_MAPS},
};

/// Several, as the proxy gives one connection one core at most.
pub const CONNECTIONS: usize = 8;
const IN_FLIGHT: usize = 256;
const TERMS: usize = 250;
/// Shorter than any Retry-After, to keep the pressure on without spinning.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_millis(250);

/// All objects but one app's meet it. They have the key, so no term can be skipped; and no
/// selector comes twice, so no result can be reused.
fn selector() -> String {
    let mark = fastrand::u32(..);
    let absent = (1..TERMS).map(|term| format!("other-{mark:x}-{term}"));
    absent
        .chain([dataset::app(0)])
        .map(|value| format!("app!%3D{value}"))
        .join(",")
}

async fn list_until_closed(connection: &Connection, tally: &Tally) -> Result<()> {
    let mut connection = connection.share()?;
    let expected = Expected::List { least_bytes: 1 };
    while !connection.is_closed() {
        let path = format!(
            "{CONFIG_MAPS}?resourceVersion=0&labelSelector={}",
            selector()
        );
        match Unread::open(&mut connection, &path, Encoding::Json, expected, tally).await {
            Some(reply) => reply.finish(tally).await,
            None => sleep(PAUSE_AFTER_REFUSAL).await,
        }
    }
    Ok(())
}

async fn keep_connection_busy(trial: &Trial<'_>) -> Result<Infallible> {
    loop {
        let connection = trial.endpoint.connect().await?;
        let streams =
            (0..IN_FLIGHT / CONNECTIONS).map(|_| list_until_closed(&connection, &trial.tally));
        try_join_all(streams).await?;
    }
}

pub async fn load(trial: &Trial<'_>) -> Result<Infallible> {
    let objects = trial.stage.settings.small_objects;
    trial.note(format!("each list selects from {objects} ConfigMaps"));
    let connections = (0..CONNECTIONS).map(|_| Box::pin(keep_connection_busy(trial)));
    select_all(connections).await.0
}
