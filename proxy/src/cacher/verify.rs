//! Comparing a store with a consistent list of metadata.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use kubeveil_cache::wire::{Encoding, List};
use kubeveil_cache::{Ingest, Snapshot};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::resource::Health;
use super::{CachedResource, Cacher, Form, StoreKey, list_pages};
use crate::base::request::Query;
use crate::client::ClientError;

/// How long the feed has to deliver what the list showed.
const CATCH_UP: Duration = Duration::from_secs(3);
/// A store whose feed delivers nothing through this many comparisons that it fails is wrong.
const MAX_STUCK: u32 = 3;

pub enum Verdict {
    /// This is the apiserver's state at a version no older than the start of the comparison.
    /// The store's position must not move to it: an object may have come and gone in between.
    Same(Arc<Snapshot>),
    Different,
    /// The list shows changes that the feed has not delivered.
    Lagging,
    Unknown,
}

pub async fn verify(cached: &CachedResource) -> Verdict {
    let store = &cached.store;
    let position_before = store.position();
    let key = StoreKey {
        resource: cached.key.resource.clone(),
        encoding: Encoding::Protobuf,
        form: Form::Metadata,
    };
    let ingest = Ingest::new(key.encoding, Vec::new(), None);
    let mut listed = HashMap::new();
    let on_page = |_: &_, list: &List<'_>| {
        for item in &list.items {
            let object = ingest.object(item)?;
            listed.insert(object.key().clone(), object.version());
        }
        Ok::<_, ClientError>(())
    };
    let Ok(version) = list_pages(&cached.upstream, &key, "", &Query::default(), on_page).await
    else {
        return Verdict::Unknown;
    };
    if version < position_before {
        return Verdict::Different;
    }
    let agrees = |snapshot: &Snapshot| {
        snapshot.len() == listed.len()
            && (snapshot.iter()).all(|it| listed.get(it.key()) == Some(&it.version()))
    };
    let deadline = Instant::now() + CATCH_UP;
    loop {
        let current = store.snapshot();
        if current.version() >= version {
            return match store.snapshot_at(version) {
                Some(then) if agrees(&then) => Verdict::Same(then),
                Some(_) => Verdict::Different,
                None => Verdict::Unknown,
            };
        }
        if agrees(&current) {
            let compared = Arc::new(Snapshot::clone(&current).at_version(version));
            cached.compared.store(Some(compared.clone()));
            return Verdict::Same(compared);
        }
        // No event that is still to come can put right a change that the position has passed.
        let is_missed = |(key, version): (&Arc<str>, &u64)| {
            *version <= current.version()
                && current.by_key(key).map(|it| it.version()) != Some(*version)
        };
        if listed.iter().any(is_missed) {
            return Verdict::Different;
        }
        if (timeout_at(deadline, store.reached(current.version() + 1)).await).is_err() {
            cached.report_lag();
            return Verdict::Lagging;
        }
    }
}

/// Compares the store with the apiserver now and then, and whenever it is unverified. Returns when
/// they differ.
pub(super) async fn until_different(cacher: &Cacher, cached: &CachedResource) {
    let mut stuck = 0;
    loop {
        let interval = *cacher.rules.get().config().cache.verify_interval;
        let unverified = async {
            while !matches!(cached.health(), Health::Unverified(_)) {
                cached.should_verify.notified().await;
            }
        };
        let _ = timeout(interval.mul_f64(0.75 + fastrand::f64() / 2.0), unverified).await;
        let (health, position) = (cached.health(), cached.store.position());
        if matches!(health, Health::Broken(_)) {
            continue;
        }
        let verdict = cached.unless_feed_breaks(verify(cached));
        match verdict.await.unwrap_or(Verdict::Unknown) {
            Verdict::Same(_) => {
                stuck = 0;
                let mut now = cached.health.lock();
                if *now == health {
                    *now = Health::Live;
                }
            }
            Verdict::Different => return,
            Verdict::Lagging => {
                stuck = if cached.store.position() == position {
                    stuck + 1
                } else {
                    0
                };
                if stuck == MAX_STUCK {
                    return;
                }
                cached.mark_unverified();
            }
            Verdict::Unknown => sleep(Duration::from_secs(1)).await,
        }
    }
}
