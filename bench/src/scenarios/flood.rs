//! One account keeps many lists of Secrets in flight, which no cache serves, while a bystander writes.

use std::{
    cell::Cell,
    convert::Infallible,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use futures::future::try_join_all;
use http::Method;
use kubeveil_cache::wire::Encoding;
use serde_json::json;
use tokio::time::sleep;

use crate::{
    agent::waited_out,
    client::{Endpoint, Protocol, next_chunk},
    dataset::{CONFIG_MAPS, HOME, new_mark},
    report::{Goal, Server, ratio},
    session::Session,
    stats::{median, quantile},
};

const SECRETS: usize = 1000;
const SECRET_BYTES: usize = 4096;
const TOKENS: usize = 10;
const STREAMS: usize = 40;
const ROUNDS: usize = 3;
const PAUSE: Duration = Duration::from_millis(20);
const SERVERS: [Server; 2] = [Server::Apiserver, Server::KUBEVEIL];

/// Lists over and over, and obeys `Retry-After`.
async fn list(endpoint: Endpoint, served: &Cell<usize>) -> Result<Infallible> {
    let mut connection = endpoint.connect().await?;
    loop {
        let start = Instant::now();
        let mut reply =
            (connection.send(Method::GET, "/api/v1/secrets", Encoding::Json, None)).await?;
        while next_chunk(reply.body_mut()).await?.is_some() {}
        if !waited_out(&reply, start).await? {
            anyhow::ensure!(reply.status().is_success(), "a list got {}", reply.status());
            served.set(served.get() + 1);
        }
    }
}

/// The milliseconds that each write took. It has a thread of its own, so that they do not include
/// the client's work for the flood.
#[tokio::main(flavor = "current_thread")]
async fn write(endpoint: Endpoint, time: Duration) -> Result<Vec<f64>> {
    let mut connection = endpoint.connect().await?;
    let object = json!({"metadata": {"name": new_mark()}});
    let made = connection
        .call(Method::POST, CONFIG_MAPS, Some(&object))
        .await?;
    let name = made["metadata"]["name"].as_str().context("no name")?;
    let (path, begun, mut times) = (format!("{CONFIG_MAPS}/{name}"), Instant::now(), Vec::new());
    while begun.elapsed() < time {
        let (patch, start) = (json!({"data": {"mark": new_mark()}}), Instant::now());
        connection.call(Method::PATCH, &path, Some(&patch)).await?;
        times.push(start.elapsed().as_secs_f64() * 1000.0);
        sleep(PAUSE).await;
    }
    connection.call(Method::DELETE, &path, None).await?;
    Ok(times)
}

/// The bystander's median and p99, and the lists that were served in a second.
async fn round(session: &Session, server: Server, time: Duration) -> Result<[f64; 3]> {
    let tokens = session.loader().tokens_of(1, TOKENS).await?;
    let (target, served) = (session.start(server).await?, Cell::new(0));
    target.meter.settle().await?;
    let endpoint = target.endpoint.with_protocol(Protocol::Http2);
    let streams = (tokens.iter().cycle().take(STREAMS))
        .map(async |token| list(endpoint.with_token(token)?, &served).await);
    let (writer, start) = (endpoint.clone(), Instant::now());
    let times = tokio::select! {
        Err(error) = try_join_all(streams) => return Err(error.context("the flood")),
        times = tokio::task::spawn_blocking(move || write(writer, time)) => times?.context("the bystander")?,
    };
    let rate = served.get() as f64 / start.elapsed().as_secs_f64();
    Ok([median(times.clone()), quantile(times, 0.99), rate])
}

pub async fn run(session: &mut Session, time: Duration) -> Result<()> {
    let (loader, secrets) = (
        session.loader(),
        format!("/api/v1/namespaces/{HOME}/secrets"),
    );
    let rules = json!([{"apiGroups": [""], "resources": ["secrets"], "verbs": ["list"]}]);
    loader.grant("kubeveil-bench-flood", rules).await?;
    let secret = |index: usize| {
        let text: String = std::iter::repeat_with(fastrand::alphanumeric)
            .take(SECRET_BYTES)
            .collect();
        let object =
            json!({"metadata": {"name": format!("secret-{index}")}, "stringData": {"key": text}});
        (secrets.clone(), object)
    };
    loader.create("Secrets", 0..SECRETS, secret).await?;

    let mut rounds = SERVERS.map(|_| Vec::new());
    for number in 1..=ROUNDS {
        for (server, rounds) in SERVERS.into_iter().zip(&mut rounds) {
            (session.progress).say(format_args!("flood, round {number}: {server}"));
            rounds.push(round(session, server, time).await?);
        }
    }
    let figure =
        |server: usize, index: usize| Vec::from_iter(rounds[server].iter().map(|it| it[index]));
    let names = [
        "a bystander's write, median ms",
        "its p99, ms",
        "lists served a second",
    ];
    for (index, name) in names.into_iter().enumerate() {
        for (position, server) in SERVERS.into_iter().enumerate() {
            (session.report).repeat(format!("`flood`: {name}"), server, figure(position, index));
        }
    }
    let [direct, proxied] = [0, 1].map(|server| Some(median(figure(server, 0))));
    let claim = "`flood`: a bystander's write, over that with the flood direct";
    (session.report).judge(claim, ratio(proxied, direct), "×", Goal::AtMost(1.5));
    let text = format!(
        "{STREAMS} streams with {TOKENS} tokens of one ServiceAccount list {SECRETS} Secrets in JSON"
    );
    session.report.note("flood", text);
    Ok(())
}
