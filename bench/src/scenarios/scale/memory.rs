//! What a store takes to fill and to hold, and what fits in `cache.maxMemory`.

use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::upstream::{Upstream, fill, has_store, try_fill};
use crate::{
    counters::gauge,
    population::Form,
    report::{Goal, MIB, Server},
    session::{Session, Target},
};

/// The chart's default.
const CHART_MAX_MEMORY: usize = 1 << 30;
/// Less than a pod's key, UID and container ID take.
const TOO_FEW_BYTES_A_POD: usize = 64;
/// Room for a first page.
const LEAST_MAX_MEMORY: usize = 4 << 20;

/// The bytes that are resident, and those that the proxy counts.
async fn held(proxy: &Target) -> Result<(f64, f64)> {
    let admin = proxy.admin().context("no admin port")?;
    Ok((
        proxy.resident_at_rest().await?,
        gauge(admin, "kubeveil_memory_used_bytes").await?,
    ))
}

pub async fn stores(session: &mut Session, upstream: &Upstream, server: Server) -> Result<()> {
    store(session, upstream, server, Form::Json).await?;
    store(session, upstream, server, Form::Protobuf).await
}

async fn store(
    session: &mut Session,
    upstream: &Upstream,
    server: Server,
    form: Form,
) -> Result<()> {
    let proxy = upstream.proxy(session, server).await?;
    let empty = held(&proxy).await?;
    let (running, start) = (proxy.meter.start().await?, Instant::now());
    fill(&proxy, form).await?;
    let elapsed = start.elapsed();
    let usage = running.stop().await?;
    let filled = held(&proxy).await?;
    upstream.check_store(&proxy, form).await?;

    let (report, pods) = (&mut session.report, upstream.pods() as f64);
    let (resident, counted) = ((filled.0 - empty.0) / pods, (filled.1 - empty.1) / pods);
    let cpu = usage.cost.unwrap_or_default().front * 1e6 / pods;
    for (what, value, goal) in [
        ("resident bytes a pod", resident, Some(Goal::AtMost(2048.0))),
        ("counted bytes a pod", counted, None),
        (
            "the count's error, in % of resident",
            100.0 * (counted / resident - 1.0).abs(),
            Some(Goal::AtMost(20.0)),
        ),
        (
            "CPU seconds of the fill, for a million pods",
            cpu,
            Some(Goal::AtMost(25.0)),
        ),
        ("seconds of the fill", elapsed.as_secs_f64(), None),
        (
            "peak MiB in the fill",
            usage.peak_bytes.unwrap_or_default() as f64 / MIB,
            None,
        ),
    ] {
        report.figure(format!("`memory`, {form:?}: {what}"), server, value, goal);
    }
    Ok(())
}

pub async fn too_large(session: &mut Session, upstream: &Upstream, server: Server) -> Result<()> {
    let max_memory = LEAST_MAX_MEMORY.max(upstream.pods() * TOO_FEW_BYTES_A_POD);
    let proxy = upstream.proxy_within(session, server, max_memory).await?;
    let before = upstream.state().await?.pages;
    ensure!(
        !try_fill(&proxy, Form::Json).await?,
        "the pods fit in {max_memory} bytes; give more --pods"
    );
    proxy.meter.settle().await?;
    let pages = upstream.state().await?.pages - before;
    let what = format!(
        "`too-large`: pages read of a fill that cannot fit in {:.0} MiB",
        max_memory as f64 / MIB
    );
    session
        .report
        .figure(what, server, pages as f64, Some(Goal::AtMost(1.0)));
    Ok(())
}

pub async fn all_forms(session: &mut Session, upstream: &Upstream, server: Server) -> Result<()> {
    let forms = [Form::Json, Form::Protobuf, Form::Table];
    let proxy = upstream
        .proxy_within(session, server, CHART_MAX_MEMORY)
        .await?;
    for form in forms {
        try_fill(&proxy, form).await?;
    }
    // A later fill may have evicted an earlier store, and one that is filled again does not count.
    let (mut served, pages) = (0.0, upstream.state().await?.pages);
    for form in forms {
        if has_store(&proxy, form).await? {
            let checked = upstream.check_store(&proxy, form).await;
            checked.with_context(|| format!("{form:?}"))?;
            served += f64::from(upstream.state().await?.pages == pages);
        }
    }
    let peak = proxy.process()?.peak_bytes()? as f64 / MIB;
    let name = format!("`all-forms`, {} pods in 1Gi", upstream.pods());
    let what = format!("{name}: how many of JSON, protobuf and Table are hits");
    session.report.figure(
        what,
        server,
        served,
        Some(Goal::AtLeast(forms.len() as f64)),
    );
    session
        .report
        .figure(format!("{name}: peak MiB"), server, peak, None);
    Ok(())
}
