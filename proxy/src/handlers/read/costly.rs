//! Work that takes a core for longer than a moment, such as testing many objects against many terms.
//!
//! It is done in slices between which other tasks run, and so stops when its caller has gone. One
//! account does one piece of it at a time, and accounts take turns.

use std::sync::Arc;

use kubeveil_cache::selector::Selector;
use kubeveil_cache::{Object, Snapshot};
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::auth::Caller;

/// What any query may do at once, in the units of [`Snapshot::scan`]: about 0.2 ms.
const FREE_EFFORT: usize = 40_000;
const SLICE_EFFORT: usize = 4 * FREE_EFFORT;
/// With more, looking them up in the indexes is costly already.
const MAX_FREE_TERMS: usize = 16;

/// All cores but one may do such work.
pub struct CostlyWork(Semaphore);

impl Default for CostlyWork {
    fn default() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self(Semaphore::new((cores - 1).max(1)))
    }
}

/// Waits until no other costly work of the caller's account is under way.
pub(super) async fn turn_of(caller: &Caller) -> Option<SemaphorePermit<'_>> {
    caller.permits.as_ref()?.costly_work.acquire().await.ok()
}

impl CostlyWork {
    /// Shows `visit` the objects that match after the key `after`, until it returns false.
    pub(super) async fn scan(
        &self,
        caller: &Caller,
        (snapshot, selector): (&Snapshot, &Selector),
        after: Option<&str>,
        mut visit: impl FnMut(&Arc<Object>) -> bool,
    ) {
        let mut reached = None;
        if selector.labels.len() + selector.fields.len() + selector.computed.len() <= MAX_FREE_TERMS
        {
            reached = snapshot.scan(selector, after, FREE_EFFORT, &mut visit);
            if reached.is_none() {
                return;
            }
        }
        let slices = async {
            let _turn = turn_of(caller).await;
            loop {
                let _core = self.0.acquire().await;
                let after = reached.as_deref().or(after);
                reached = snapshot.scan(selector, after, SLICE_EFFORT, &mut visit);
                // Also after the last, or the account's next query would follow with no pause.
                tokio::task::yield_now().await;
                if reached.is_none() {
                    return;
                }
            }
        };
        Box::pin(slices).await;
    }
}
