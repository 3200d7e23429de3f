//! How many updates a second one store takes from a synthetic feed, while it is being read.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use kubeveil_cache::{
    Change, Store, Watcher,
    wire::{Encoding, EventType, Frames},
};

use crate::{
    dataset::APP_SIZE,
    report::{Goal, Report},
    synthetic::{Pods, Versioned},
};

/// Events applied together, as from one read of a busy connection: about 64 KiB.
const BATCH: usize = 12;
/// One update in this many moves its pod in a label index.
const RELABEL_EVERY: usize = 10;
/// Coprime with any round number of pods, so updates visit them all, in no helpful order.
const STRIDE: usize = 7919;

/// Two passes over the pods as watch frames. The second undoes the first's relabels.
fn frames(pods: &Pods) -> Vec<Versioned> {
    let frame = |turn: usize| {
        let relabelled = turn < pods.count && turn.is_multiple_of(RELABEL_EVERY);
        let item = pods.item(
            turn * STRIDE % pods.count,
            if relabelled { "canary" } else { "stable" },
        );
        let mut frame = Vec::new();
        pods.shape
            .write_event(&mut frame, EventType::Modified, &item);
        Versioned::new(frame)
    };
    (0..2 * pods.count).map(frame).collect()
}

/// All that a feed does once its bytes are off the network. Returns the updates and their time.
fn feed(
    pods: &Pods,
    store: &Store,
    mut script: Vec<Versioned>,
    time: Duration,
) -> Result<(usize, Duration)> {
    let mut stream = Frames::new(pods.shape.encoding());
    let (start, first) = (Instant::now(), store.position() + 1);
    let (mut updates, length) = (0, script.len());
    while updates == 0 || start.elapsed() < time {
        for _ in 0..BATCH {
            stream.push(script[updates % length].at(first + updates as u64));
            updates += 1;
        }
        let mut changes = Vec::with_capacity(BATCH);
        while let Some(frame) = stream.pop()? {
            changes.push(Change::Put(std::sync::Arc::new(
                pods.ingest.object(&pods.shape.item(&frame.object)?)?,
            )));
        }
        store.apply(changes)?;
    }
    Ok((updates, start.elapsed()))
}

fn drain(watchers: &[Watcher]) -> usize {
    watchers
        .iter()
        .map(|watcher| std::iter::from_fn(|| watcher.try_next()).count())
        .sum()
}

/// Updates a second, and the reader's lists a second.
fn measure(count: usize, encoding: Encoding, time: Duration) -> Result<(f64, f64)> {
    let pods = Pods::new(count, encoding)?;
    let (store, script) = (pods.store()?, frames(&pods));
    let watchers =
        (0..pods.nodes()).map(|node| store.watch(Pods::on_node(node), store.position()).ok());
    let watchers: Vec<_> = watchers
        .collect::<Option<_>>()
        .context("a watch from now was too old")?;

    thread::scope(|scope| {
        let writer = scope.spawn(|| feed(&pods, &store, script, time));
        let (mut lists, mut delivered, mut body) = (0, 0, Vec::new());
        while !writer.is_finished() {
            let page = store
                .snapshot()
                .select(&Pods::of_app(lists * STRIDE % count), None, None);
            ensure!(
                page.objects.len() == APP_SIZE,
                "a query found {} pods",
                page.objects.len()
            );
            body.clear();
            pods.write_list(&mut body, &page.objects);
            lists += 1;
            delivered += drain(std::slice::from_ref(&watchers[lists % watchers.len()]));
        }
        let (updates, elapsed) = writer.join().map_err(|_| anyhow!("the feed panicked"))??;
        delivered += drain(&watchers);
        ensure!(
            delivered == updates,
            "watchers got {delivered} of {updates} updates"
        );
        Ok((
            updates as f64 / elapsed.as_secs_f64(),
            lists as f64 / elapsed.as_secs_f64(),
        ))
    })
}

pub fn run(report: &mut Report, count: usize, time: Duration) -> Result<()> {
    for encoding in [Encoding::Protobuf, Encoding::Json] {
        let (updates, lists) = measure(count, encoding, time)?;
        let claim = format!("Updates a second into one store of {count} pods, {encoding:?}");
        report.judge(claim, Some(updates), "", Goal::AtLeast(100_000.0));
        report.note("feed", format_args!(
            "{encoding:?}: one thread parses, derives and applies {BATCH} events at a time; another \
             made {lists:.0} lists of {APP_SIZE} pods a second and drained a watcher for each node"
        ));
    }
    Ok(())
}
