//! What reads and changes cost in a large store. All builds run at once, and take turns.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures::future::try_join_all;
use itertools::Itertools;
use tokio::time::interval;

use super::{
    queries::{self, QUERIES_TO_INDEX, Query},
    scan::Expected,
    upstream::{ALL_PODS, Upstream, fill},
};
use crate::{
    client::Endpoint,
    generator::Action,
    meter::Usage,
    population::Form,
    read::Read,
    report::{Mode, Row, Server},
    session::{Session, Target},
    stats::Latency,
};

const FORM: Form = Form::Json;
const LIST_ROUNDS: usize = 3;
const CHANGE_INTERVAL: Duration = Duration::from_millis(1);

/// One checked reply.
struct Timed {
    usage: Usage,
    elapsed: Duration,
    bytes: usize,
}

async fn once(proxy: &Target, endpoint: &Endpoint, query: &Query<'_>) -> Result<Timed> {
    let mut connection = endpoint.connect().await?;
    let (running, start) = (proxy.meter.start().await?, Instant::now());
    let reply = connection.get(&query.path, FORM.encoding()).await?;
    let bytes = query.expected.check(reply).await;
    let bytes = bytes.with_context(|| format!("{} on {}", query.path, proxy.server))?;
    let elapsed = start.elapsed();
    Ok(Timed {
        usage: running.stop().await?,
        elapsed,
        bytes,
    })
}

fn row(name: &str, server: Server, replies: &[Timed]) -> Row {
    let usage = Usage::of_all(&replies.iter().map(|it| it.usage).collect_vec());
    Row {
        latency: Some(Latency::of(
            &replies.iter().map(|it| it.elapsed).collect_vec(),
        )),
        reply_bytes: replies.iter().map(|it| it.bytes).max(),
        upstream_cpu_seconds: None,
        ..Row::new(name, server, replies.len(), Some(usage))
    }
}

/// The first reads scan and build an index, so they have a row of their own.
async fn small(
    session: &mut Session,
    targets: &[&Target],
    name: &str,
    query: Query<'_>,
) -> Result<()> {
    let mut size = 0;
    for proxy in targets.iter().filter(|it| it.server.is_kubeveil()) {
        let mut first = Vec::new();
        for _ in 0..QUERIES_TO_INDEX {
            first.push(once(proxy, &proxy.endpoint, &query).await?);
        }
        size = first[0].bytes;
        session
            .report
            .rows
            .push(row(&format!("{name}-first"), proxy.server, &first));
    }
    session.report.note(
        name,
        format_args!("pods in a reply: {}", query.expected.pods.len()),
    );
    let read = Read {
        checked_size: Some(size),
        ..Read::new(session, name, query.path)
    };
    read.compare(session, targets).await;
    Ok(())
}

async fn large(
    session: &mut Session,
    proxies: &[Target],
    name: &str,
    query: &Query<'_>,
    rounds: usize,
    gzip: bool,
) -> Result<()> {
    let mut replies = proxies.iter().map(|_| Vec::new()).collect_vec();
    for round in 1..=rounds {
        session
            .progress
            .say(format_args!("{name}: round {round} of {rounds}"));
        for (proxy, replies) in proxies.iter().zip(&mut replies) {
            let endpoint = if gzip {
                &proxy.endpoint.with_gzip()
            } else {
                &proxy.endpoint
            };
            replies.push(once(proxy, endpoint, query).await?);
        }
    }
    let rows = proxies
        .iter()
        .zip(&replies)
        .map(|(proxy, replies)| row(name, proxy.server, replies));
    session.report.rows.extend(rows);
    Ok(())
}

async fn lists(session: &mut Session, upstream: &Upstream, proxies: &[Target]) -> Result<()> {
    let expected = upstream.expect(FORM, upstream.population.all()).await?;
    let list = Query {
        path: ALL_PODS.to_owned(),
        expected,
    };
    large(session, proxies, "list", &list, LIST_ROUNDS, false).await?;
    session.report.judge_over_baselines("list", 1.2);

    let watch_list = Query {
        path: format!(
            "{ALL_PODS}&watch=true&sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true"
        ),
        expected: Expected {
            is_watch_list: true,
            ..list.expected
        },
    };
    let [plain, gzipped] = ["watch-list", "watch-list-gzip"];
    large(session, proxies, plain, &watch_list, 1, false).await?;
    large(session, proxies, gzipped, &watch_list, 1, true).await?;
    let report = &mut session.report;
    for proxy in proxies {
        let bytes = |name| {
            report
                .row(name, proxy.server)
                .and_then(|it| it.reply_bytes)
                .unwrap_or_default() as f64
        };
        let share = 100.0 * bytes(gzipped) / bytes(plain);
        report.figure(
            "`reads`: a WatchList that accepts gzip, in % of a plain one's bytes".into(),
            proxy.server,
            share,
            None,
        );
    }
    Ok(())
}

/// It follows the queries, so each change also keeps their indexes.
async fn changes(session: &mut Session, upstream: &Upstream, proxies: &[Target]) -> Result<()> {
    session.progress.say("change");
    let count = ((2 * session.settings.time).div_duration_f64(CHANGE_INTERVAL) as usize).max(1);
    let running = try_join_all(proxies.iter().map(|it| it.meter.start())).await?;
    let (mut ticks, mut revision) = (interval(CHANGE_INTERVAL), 0);
    for _ in 0..count {
        ticks.tick().await;
        revision = upstream.act(Action::Change(1)).await?.revision;
    }
    try_join_all(
        proxies
            .iter()
            .map(|it| upstream.await_change(it, FORM, revision)),
    )
    .await?;
    let usages = try_join_all(running.into_iter().map(|it| it.stop())).await?;
    for (proxy, usage) in proxies.iter().zip(usages) {
        upstream.check_store(proxy, FORM).await?;
        let row = Row::new("change", proxy.server, count, Some(usage));
        session.report.rows.push(Row {
            upstream_cpu_seconds: None,
            ..row
        });
    }
    Ok(())
}

pub async fn run(session: &mut Session, upstream: &Upstream) -> Result<()> {
    let (mut proxies, mut empty) = (Vec::new(), Vec::new());
    for server in session.builds(Mode::Default) {
        let proxy = upstream.proxy(session, server).await?;
        empty.push(proxy.resident_at_rest().await?);
        fill(&proxy, FORM).await?;
        proxies.push(proxy);
    }
    let floor = session.start(Server::Floor).await?;
    let targets = proxies.iter().chain([&floor]).collect_vec();

    let pod = upstream.population.never_changed();
    let get = Query {
        path: upstream.get_path(pod),
        expected: upstream.expect(FORM, [pod]).await?,
    };
    small(session, &targets, "get", get).await?;
    session.report.judge_over_floor("get", 1.3);
    small(
        session,
        &targets,
        "label",
        queries::by_label(upstream, FORM).await?,
    )
    .await?;
    session.report.judge_over_baselines("label", 1.1);
    small(
        session,
        &targets,
        "node",
        queries::by_node(upstream, FORM).await?,
    )
    .await?;
    lists(session, upstream, &proxies).await?;
    changes(session, upstream, &proxies).await?;

    for (proxy, empty) in proxies.iter().zip(empty) {
        let resident = (proxy.resident_at_rest().await? - empty) / upstream.pods() as f64;
        session.report.figure(
            "`reads`: resident bytes a pod afterwards".into(),
            proxy.server,
            resident,
            None,
        );
    }
    Ok(())
}
