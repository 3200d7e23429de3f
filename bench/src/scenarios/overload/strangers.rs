//! Anonymous writes whose bodies take far more memory parsed than as text.

use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use futures::future::join_all;
use http::{Method, StatusCode};
use kubeveil_cache::wire::Encoding;
use tokio::time::{Instant, sleep};

use super::{
    reply::refusal,
    tally::{Ending, Tally},
    trial::Trial,
};
use crate::{
    client::{Connection, Protocol},
    dataset::CONFIG_MAPS,
};

/// As many as `limits.requestBytesPerUser` admits.
pub const AT_ONCE: usize = 85;
/// Just under the limit on a body.
const BODY_BYTES: usize = (3 << 20) - 1024;
/// Lets the proxy release one wave, so that the next is not refused for its size.
const PAUSE: Duration = Duration::from_millis(250);

async fn post(mut connection: Connection, body: Bytes, tally: &Tally) {
    tally.begin();
    let reply = connection.send(Method::POST, CONFIG_MAPS, Encoding::Json, Some(body));
    tally.end(match reply.await {
        Ok(reply) => match reply.status() {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Ending::Answered,
            status => refusal(&reply).unwrap_or(Ending::Unexpected(format!("status {status}"))),
        },
        Err(error) => error.into(),
    });
}

/// The last wave is awaited, as every request must get its answer.
pub async fn load(trial: &Trial<'_>) -> Result<()> {
    let anonymous = trial.proxy.endpoint.with_protocol(Protocol::Http2);
    let body = Bytes::from(format!(r#"{{"x":[{}[0]]}}"#, "[0],".repeat(BODY_BYTES / 4)));
    while Instant::now() < trial.deadline {
        let connections = anonymous.connect_many(AT_ONCE).await?;
        join_all(
            connections
                .into_iter()
                .map(|it| post(it, body.clone(), &trial.tally)),
        )
        .await;
        sleep(PAUSE).await;
    }
    Ok(())
}
