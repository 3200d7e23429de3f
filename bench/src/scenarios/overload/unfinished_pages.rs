//! Paged lists that go on one object at a time, each from a state of its own.

use std::{convert::Infallible, time::Duration};

use anyhow::Result;
use futures::future::join_all;
use http::Method;
use kubeveil_cache::wire::Encoding;
use serde_json::Value;
use tokio::time::interval;

use super::{
    fixtures::LARGE_CONFIG_MAPS,
    reply::refusal,
    tally::{Ending, Tally},
    trial::Trial,
};
use crate::client::Connection;

/// Shorter than the writers' turn, so that some list holds every version of every object.
const PERIOD: Duration = Duration::from_secs(1);
/// A fresh list may be forwarded, and one at version 0 ignores its limit.
const FIRST_PAGE: &str = "resourceVersion=1&resourceVersionMatch=NotOlderThan";

/// Reads one page, and returns the query for the next.
async fn page(connection: &Connection, query: &str, tally: &Tally) -> Result<String, Ending> {
    let path = format!("{LARGE_CONFIG_MAPS}?limit=1&{query}");
    let reply = connection
        .share()?
        .exchange(Method::GET, &path, Encoding::Json, None)
        .await?;
    tally.saw_head(reply.headers());
    refusal(&reply).map_or(Ok(()), Err)?;
    let list: Value = serde_json::from_slice(reply.body()).unwrap_or_default();
    match list["metadata"]["continue"].as_str() {
        // The token is URL-safe base64.
        Some(token) => Ok(format!("continue={token}")),
        None => Err(Ending::Unexpected(
            "a page with no continue token".to_owned(),
        )),
    }
}

/// The query that this list goes on with, unless it is lost.
async fn step(connection: &Connection, query: String, tally: &Tally) -> Option<String> {
    tally.begin();
    let (ending, next) = match page(connection, &query, tally).await {
        Ok(next) => (Ending::Answered, Some(next)),
        Err(ending @ (Ending::TooManyRequests | Ending::Cut)) => (ending, Some(query)),
        Err(ending) => (ending, None),
    };
    tally.end(ending);
    next
}

pub async fn load(trial: &Trial<'_>) -> Result<Infallible> {
    let mut ticks = interval(PERIOD);
    let mut queries = Vec::new();
    loop {
        ticks.tick().await;
        let connection = trial.endpoint.connect().await?;
        queries.push(FIRST_PAGE.to_owned());
        let steps = queries
            .into_iter()
            .map(|query| step(&connection, query, &trial.tally));
        queries = join_all(steps).await.into_iter().flatten().collect();
    }
}
