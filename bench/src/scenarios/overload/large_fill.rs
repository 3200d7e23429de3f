//! One small list sets off the fill of a resource that is far larger than `maxMemory`.

use anyhow::Result;
use kubeveil_cache::wire::Encoding;
use tokio::time::sleep_until;

use super::{
    reply::{Expected, Unread},
    trial::Trial,
};

const NOTHING: &str = "/api/v1/namespaces/default/podtemplates?resourceVersion=0&labelSelector=kubeveil-bench-nothing";

async fn list(trial: &Trial<'_>) -> Result<()> {
    let mut connection = trial.endpoint.connect().await?;
    let expected = Expected::List { least_bytes: 1 };
    let reply = Unread::open(
        &mut connection,
        NOTHING,
        Encoding::Json,
        expected,
        &trial.tally,
    );
    if let Some(reply) = reply.await {
        reply.finish(&trial.tally).await;
    }
    Ok(())
}

pub async fn load(trial: &Trial<'_>) -> Result<()> {
    list(trial).await?;
    sleep_until(trial.deadline).await;
    // Its Cache-Status shows what became of the fill.
    list(trial).await
}
