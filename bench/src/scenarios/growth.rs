//! How cost and memory grow with the store. The objects are ConfigMaps, which load quickly.

use std::time::Duration;

use anyhow::Result;
use kubeveil_cache::wire::Encoding;

use crate::{
    dataset,
    read::Read,
    report::{Goal, MIB, Server, ratio},
    session::Session,
};

const RESOURCE: &str = "configmaps";
const LISTS_AT_ONCE: usize = 20;
/// What "flat" and "linear" allow for noise and for CPU caches that no longer hold the store.
const TOLERANCE: Goal = Goal::AtMost(1.5);

struct Step {
    size: usize,
    fill_seconds: f64,
    /// Over those of the empty proxy.
    resident_bytes: f64,
    added_by_lists: f64,
}

async fn step(session: &mut Session, size: usize) -> Result<Step> {
    session.loader().config_maps(size).await?;
    let direct = session.start(Server::Apiserver).await?;
    let proxy = session.start(Server::KUBEVEIL).await?;
    let empty = proxy.resident_at_rest().await?;
    let fill_seconds = proxy
        .fill_store(RESOURCE, Encoding::Json)
        .await?
        .as_secs_f64();
    let filled = proxy.resident_at_rest().await?;

    // Before any other read, whose freed buffers these would reuse.
    let list = Read::full_list(session, format!("list-{size}"), RESOURCE);
    proxy.process()?.reset_peak()?;
    let (load, _) = list.prepare(session, &proxy).await?;
    load.saturate(
        &mut proxy.endpoint.connect_many(LISTS_AT_ONCE).await?,
        Duration::ZERO,
    )
    .await?;
    let added_by_lists = proxy.process()?.peak_bytes()? as f64 - filled;

    let app = dataset::app(0);
    let label = Read::by_label(
        session,
        format!("label-{size}"),
        RESOURCE,
        &format!("app%3D{app}"),
    );
    let term = format!("field.kubeveil.io/data.app%3D{app}");
    let derived = Read {
        stand_in: label.paths.first().cloned(),
        ..Read::by_label(session, format!("derived-{size}"), RESOURCE, &term)
    };
    label.compare(session, &[&direct, &proxy]).await;
    derived.compare(session, &[&proxy]).await;
    list.compare(session, &[&direct, &proxy]).await;

    let resident_bytes = filled - empty;
    let (held, added) = (resident_bytes / MIB, added_by_lists / MIB);
    session.report.notes.push(format!(
        "{size} objects: filled in {fill_seconds:.2} s, held in {held:.1} MiB; \
         {LISTS_AT_ONCE} full lists at once added {added:.1} MiB"
    ));
    Ok(Step {
        size,
        fill_seconds,
        resident_bytes,
        added_by_lists,
    })
}

pub async fn run(session: &mut Session, largest: usize) -> Result<()> {
    session
        .report
        .describe("objects", format_args!("up to {largest} ConfigMaps"));
    let small = step(session, largest / 100).await?;
    let middle = step(session, largest / 10).await?;
    let large = step(session, largest).await?;

    let report = &mut session.report;
    let growth = |read: &str, from: &Step| {
        let cpu = |step: &Step| report.cpu(&format!("{read}-{}", step.size), Server::KUBEVEIL);
        ratio(cpu(&large), cpu(from))
    };
    let flat = ["label", "derived"].map(|read| (read, growth(read, &small)));
    let linear = [
        ("CPU of a full list", growth("list", &middle)),
        ("fill time", Some(large.fill_seconds / middle.fill_seconds)),
        ("memory", Some(large.resident_bytes / middle.resident_bytes)),
    ];
    for (read, growth) in flat {
        report.judge(
            format!(
                "Flat: CPU of a {read} query, {largest} objects over {}",
                small.size
            ),
            growth,
            "×",
            TOLERANCE,
        );
    }
    let times_larger = Some(large.size as f64 / middle.size as f64);
    for (what, growth) in linear {
        let claim = format!(
            "Linear: {what} for each object, {largest} objects over {}",
            middle.size
        );
        report.judge(claim, ratio(growth, times_larger), "×", TOLERANCE);
    }
    let claim = format!("Memory added by {LISTS_AT_ONCE} full lists at once");
    report.judge(
        claim,
        Some(large.added_by_lists / MIB),
        "MiB",
        Goal::Under(50.0),
    );
    Ok(())
}
