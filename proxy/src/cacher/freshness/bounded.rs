//! Reads with no proof, by `cache.maxStaleness`.

use std::sync::Arc;
use std::time::Duration;

use kubeveil_cache::Snapshot;
use tokio::time::{Instant, timeout_at};

use crate::cacher::{CachedResource, Cacher, StoreKey};
use crate::upstream::high_water::{HighWaterMark, Shortfall};

/// The event of a write comes a moment after its reply. A read waits this long for it.
const EVENT_DELAY: Duration = Duration::from_millis(50);

impl Cacher {
    /// `None` if every fresh read of this store needs a proof.
    pub(in crate::cacher) fn high_water_mark(
        &self,
        key: &StoreKey,
        max_staleness: Duration,
    ) -> Option<Arc<HighWaterMark>> {
        (!max_staleness.is_zero() && key.may_be_bounded())
            .then(|| (self.upstream.marks).track(key.resource.name(), &key.namespace))
    }
}

impl CachedResource {
    /// A state that is no older than anything that this replica has shown, from a feed that has
    /// been alive within `max_staleness`.
    pub async fn bounded(&self, max_staleness: Duration) -> Option<Arc<Snapshot>> {
        let mark = self.mark.load_full()?;
        let heard = (*self.connection_heard.lock()).max(*self.confirmed_at.lock());
        if !self.is_live() || heard.elapsed().max(self.lag()) > max_staleness {
            return None;
        }
        let deadline = Instant::now() + EVENT_DELAY;
        loop {
            let (position, newest) = (self.store.position(), self.newest());
            match mark.admit(&newest) {
                Ok(version) if version == newest.version() => return Some(newest),
                Ok(version) => return Some(Snapshot::clone(&newest).at_version(version).into()),
                Err(Shortfall::NeedsProof) => return None,
                Err(Shortfall::Behind) => {
                    let moved = timeout_at(deadline, self.store.reached(position + 1));
                    Box::pin(moved).await.ok()?;
                }
            }
        }
    }
}
