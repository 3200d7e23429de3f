//! Work that takes a core for longer than a moment, such as testing many objects against many terms.
//!
//! It is done in slices between which other tasks run, and so stops when its caller has gone. One
//! account does one piece of it at a time, accounts take turns, and one core is left free of it.

use std::sync::Arc;

use kubeveil_cache::selector::Selector;
use kubeveil_cache::{Object, Snapshot};

use crate::handlers::RequestContext;
use crate::upstream::{Flow, Seats};

/// What any query may do at once, in the units of [`Snapshot::scan`]: about 0.2 ms.
const FREE_EFFORT: usize = 40_000;
const SLICE_EFFORT: usize = 4 * FREE_EFFORT;
/// With more, looking them up in the indexes is costly already.
const MAX_FREE_TERMS: usize = 16;

/// Whether testing so many objects against a term takes longer than a moment.
pub(super) fn is_costly(objects: usize) -> bool {
    objects > FREE_EFFORT / 5
}

/// Waits until no other costly work of the caller's account is under way.
pub(super) async fn turn_of(request: &RequestContext) -> Seats {
    let account = request.caller.charged_account().unwrap_or_default();
    (request.upstream.queue.enter(Flow::Scans(Some(account)))).await
}

/// Shows `visit` the objects that match after the key `after`, until it returns false.
pub(super) async fn scan(
    request: &RequestContext,
    (snapshot, selector): (&Snapshot, &Selector),
    after: Option<&str>,
    mut visit: impl FnMut(&Arc<Object>) -> bool,
) {
    let mut reached = None;
    if selector.labels.len() + selector.fields.len() + selector.computed.len() <= MAX_FREE_TERMS {
        reached = snapshot.scan(selector, after, FREE_EFFORT, &mut visit);
        if reached.is_none() {
            return;
        }
    }
    let slices = async {
        let _turn = turn_of(request).await;
        loop {
            let _core = request.upstream.queue.enter(Flow::Scans(None)).await;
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
