//! Work that takes a core for longer than a moment, such as testing many objects against many terms.
//!
//! It is done in slices between which other tasks run, and so stops when its caller has gone. One
//! account does one piece of it at a time, accounts take turns, and one core is left free of it.

use crate::handlers::RequestContext;
use crate::upstream::{Flow, Seats};

/// What any query may do at once, in the units of [`kubeveil_cache::Snapshot::scan`]: about 0.2 ms.
const FREE_EFFORT: usize = 40_000;
const SLICE_EFFORT: usize = 4 * FREE_EFFORT;

/// Waits until no other costly work of the caller's account is under way.
pub(super) async fn turn_of(request: &RequestContext) -> Seats {
    let account = request.caller.charged_account().unwrap_or_default();
    (request.upstream.queue.enter(Flow::Scans(Some(account)))).await
}

/// Calls `slice` with the effort that it may spend, for as long as it returns that more is to do.
pub(super) async fn in_slices(
    request: &RequestContext,
    is_first_free: bool,
    mut slice: impl FnMut(usize) -> bool,
) {
    if is_first_free && !slice(FREE_EFFORT) {
        return;
    }
    let slices = async {
        let _turn = turn_of(request).await;
        loop {
            let _core = request.upstream.queue.enter(Flow::Scans(None)).await;
            let goes_on = slice(SLICE_EFFORT);
            // Also after the last, or the account's next query would follow with no pause.
            tokio::task::yield_now().await;
            if !goes_on {
                return;
            }
        }
    };
    Box::pin(slices).await;
}
