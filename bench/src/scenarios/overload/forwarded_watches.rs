//! Many watches of a resource that is never cached, and what they cost the apiserver.

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use kubeveil_cache::wire::Encoding;
use tokio::time::timeout;

use super::{
    fixtures::SECRETS,
    reply::{Expected, Unread},
    tally::Tally,
    trial::{Stage, Trial},
};
use crate::{
    client::{Endpoint, Protocol, TIMEOUT},
    meter::Meter,
    report::{Server, time},
    session::Session,
};

pub const CONNECTIONS: usize = 4;
const WATCHES: usize = 2000;
/// Each opens its watches one after another. Direct, each needs a connection of its own, as the
/// apiserver may allow only 100 streams on one.
const OPENERS: usize = 20;

/// Returns the watches that opened, and the apiserver's CPU seconds for that.
async fn open(
    endpoint: &Endpoint,
    connections: usize,
    apiserver: &Meter,
    tally: &Tally,
) -> Result<(Vec<Unread>, f64)> {
    let path = format!("{SECRETS}?watch=true&resourceVersion=0");
    let running = apiserver.start().await?;
    let connections = endpoint.connect_many(connections).await?;
    let openers = connections
        .iter()
        .cycle()
        .take(OPENERS)
        .map(async |connection| {
            let mut connection = connection.share()?;
            let mut watches = Vec::new();
            for _ in 0..WATCHES / OPENERS {
                let watch = Unread::open(
                    &mut connection,
                    &path,
                    Encoding::Json,
                    Expected::Watch,
                    tally,
                );
                watches.extend(watch.await);
            }
            anyhow::Ok(watches)
        });
    let watches = timeout(TIMEOUT, try_join_all(openers))
        .await
        .context("opening the watches")??;
    let cost = running.stop().await?.cost.context("no CPU figure")?;
    Ok((
        watches.into_iter().flatten().collect(),
        cost.at_least_zero().upstream,
    ))
}

/// Opens and closes the same watches at the apiserver, and returns a note of the cost.
pub async fn direct(session: &Session, stage: &Stage<'_>) -> Result<String> {
    let apiserver = session.start(Server::Apiserver).await?;
    let endpoint = apiserver.endpoint.with_protocol(Protocol::Http2);
    let (watches, cpu) = open(&endpoint, OPENERS, &stage.apiserver, &Tally::default()).await?;
    ensure!(
        watches.len() == WATCHES,
        "only {} direct watches opened",
        watches.len()
    );
    drop(watches);
    stage.apiserver.settle().await?;
    Ok(format!(
        "direct, opening {WATCHES} watches took {} of the apiserver's CPU",
        time(cpu)
    ))
}

pub async fn load(trial: &Trial<'_>) -> Result<Vec<Unread>> {
    let (watches, cpu) = open(
        &trial.endpoint,
        CONNECTIONS,
        &trial.stage.apiserver,
        &trial.tally,
    )
    .await?;
    trial.note(format!(
        "through the proxy, opening {} watches took {} of the apiserver's CPU, and the proxy held {} sockets",
        watches.len(),
        time(cpu),
        trial.proxy.process().sockets()?
    ));
    Ok(watches)
}
