//! Getting the store for an authorized read, which may mean waiting for its fill.

use std::sync::Arc;
use std::time::Duration;

use kubeveil_cache::selector::Selector;
use kubeveil_cache::{ComputedValue, Object};
use kubeveil_filters::BadTerm;
use tokio::time::{Instant, timeout_at};

use super::choose::{load, needs_fill};
use super::parse::Parsed;
use crate::cacher::{CachedResource, Health};
use crate::handlers::ApiError;
use crate::handlers::read::costly::turn_of;
use crate::handlers::read::options::Version;
use crate::handlers::read::{Miss, Read};
use crate::telemetry::cache_status::Bypass;

/// Three quarters of the apiserver's time-out. The rest is left for forwarding the read.
pub const FILL_TIMEOUT: Duration = Duration::from_secs(45);
/// A read that has met only one other waits no longer than this for more to come.
const WAIT_FOR_CROWD: Duration = Duration::from_millis(250);
pub(super) const CROWD: usize = 3;

pub(super) async fn store(
    read: &Read<'_>,
    parsed: &Parsed<'_>,
    chosen: Option<Arc<CachedResource>>,
) -> Result<Arc<CachedResource>, Miss> {
    let cached = match chosen {
        Some(cached) => cached,
        None => Box::pin(await_fill(read, parsed)).await?,
    };
    // Only an authorized read keeps a store from going idle.
    read.cacher().open(&cached.key)?;
    if !parsed.selector.computed.is_empty() {
        Box::pin(index(read, &cached, &parsed.selector)).await?;
    }
    Ok(cached)
}

async fn await_fill(read: &Read<'_>, parsed: &Parsed<'_>) -> Result<Arc<CachedResource>, Bypass> {
    let asked = parsed.options.timeout.map(|it| it.mul_f64(0.75));
    let deadline = Instant::from(read.arrived) + asked.unwrap_or(FILL_TIMEOUT).min(FILL_TIMEOUT);
    let is_crowd = || {
        let entry = (read.cacher()).find(&mut parsed.key.clone(), &read.request.info.namespace);
        load(read, parsed).reads >= CROWD
            || entry.is_some_and(|it| !it.may_pass_on(read.request.caller.identity))
    };
    let soon = deadline.min(Instant::now() + WAIT_FOR_CROWD);
    let cached = match usable_by(read, parsed, soon).await {
        Err(Bypass::Filling) if needs_fill(read, parsed) || is_crowd() => {
            usable_by(read, parsed, deadline).await?
        }
        settled => settled?,
    };
    parsed.check_fit(read, &cached).map(|()| cached)
}

/// The store, once it is filled and, for a fresh read, verified.
async fn usable_by(
    read: &Read<'_>,
    parsed: &Parsed<'_>,
    deadline: Instant,
) -> Result<Arc<CachedResource>, Bypass> {
    let (cacher, namespace) = (read.cacher(), &read.request.info.namespace);
    loop {
        let left = deadline.saturating_duration_since(Instant::now());
        let cached = cacher.serving_within(&parsed.key, namespace, left).await?;
        let is_unverified = matches!(cached.health(), Health::Unverified(_));
        if !is_unverified || parsed.paging.version != Version::Fresh {
            return Ok(cached);
        }
        let verified = timeout_at(deadline, cached.unless_feed_breaks(cached.until_live()));
        verified.await.map_err(|_| Bypass::Filling)?;
    }
}

/// Indexes the selector's computed labels on their first use.
async fn index(
    read: &Read<'_>,
    cached: &CachedResource,
    selector: &Selector,
) -> Result<(), ApiError> {
    for (label, _) in &selector.computed {
        if !cached.store.uses_index(label.key()) {
            let _turn = turn_of(&read.request.caller).await;
            // One at a time: concurrent readers then build their index once, and take one core at most.
            let permit = cached.indexing.clone().lock_owned().await;
            if !cached.store.uses_index(label.key()) {
                let (store, label, caller) = (cached.store.clone(), label.clone(), Arc::new(()));
                let waiting = Arc::downgrade(&caller);
                let build = move || {
                    store.index_while(&label, || waiting.strong_count() > 0);
                    drop(permit);
                };
                // Without the index, the query scans.
                let _ = tokio::task::spawn_blocking(build).await;
            }
        }
        // Objects that the caller may not read must neither fail the query nor show through it.
        let snapshot = cached.store.snapshot();
        if snapshot.names_composite(label.key()) == Some(true) {
            let readable = Selector {
                computed: Vec::new(),
                ..selector.clone()
            };
            let mut is_composite = false;
            let visit = |it: &Arc<Object>| {
                is_composite = matches!(it.computed(&**label), ComputedValue::Composite);
                !is_composite
            };
            (read
                .handler
                .costly
                .scan(&read.request.caller, (&snapshot, &readable), None, visit))
            .await;
            if is_composite {
                return Err(BadTerm::Composite(label.key().to_string()).into());
            }
        }
    }
    Ok(())
}
