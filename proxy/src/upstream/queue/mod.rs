//! The fair queue before the apiserver.
//!
//! Work takes seats in one flow after another, its user's own first. Each flow lets work in in
//! order, and a user's own flows let few through, so users take turns in those that they share.
//! What takes no seat never waits: gets, writes, watches, Leases, and the proxy's feeds and proofs.

mod lists;

use std::sync::{Arc, LazyLock};

use dashmap::DashMap;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub(super) use lists::List;
use lists::{COSTLY, Estimates};

static CORES: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));

/// Stands for a user, or for a credential or an address while the user is not known.
type Account = [u8; 32];

/// Work that shares a number of seats. An account of `None` stands for all users together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Flow {
    /// The next list of a resource, which waits for its seats. The resource is a hash.
    NextList(Account, u64),
    ListsOf(Account, u64),
    Lists(Option<Account>),
    /// New callers have flows of their own, so that a crowd of them holds up nobody else.
    Reviews {
        of: Option<Account>,
        is_new: bool,
    },
    /// The AdmissionReviews that are being judged.
    Admission,
    /// Queries that take one of the proxy's own cores for longer than a moment.
    Scans(Option<Account>),
}

impl Flow {
    fn seats(self) -> u32 {
        match self {
            Self::NextList(..) | Self::Scans(Some(_)) => 1,
            Self::ListsOf(..) => 2 * COSTLY,
            // So a resource that hangs leaves its user room for the others.
            Self::Lists(Some(_)) => 4 * COSTLY,
            Self::Lists(None) => 8 * COSTLY,
            Self::Reviews { .. } => 8,
            Self::Admission => 64,
            Self::Scans(None) => (*CORES as u32 - 1).max(1),
        }
    }
}

/// A flow exists only while work sits or waits in it.
#[derive(Clone, Default)]
pub struct Queue {
    flows: Arc<DashMap<Flow, Arc<Semaphore>>>,
    estimates: Estimates,
}

/// Taken until it is dropped.
pub struct Seats {
    flows: Arc<DashMap<Flow, Arc<Semaphore>>>,
    flow: Flow,
    permit: Option<OwnedSemaphorePermit>,
}

impl Queue {
    /// Waits for one seat.
    pub async fn enter(&self, flow: Flow) -> Seats {
        self.take(flow, 1).await
    }

    async fn take(&self, flow: Flow, count: u32) -> Seats {
        // Made first, so that it also clears up after work that gives up waiting.
        let mut seats = Seats {
            flows: self.flows.clone(),
            flow,
            permit: None,
        };
        let new = || Semaphore::new(flow.seats() as usize).into();
        let free = self.flows.entry(flow).or_insert_with(new).clone();
        seats.permit = free.acquire_many_owned(count).await.ok();
        seats
    }
}

impl Drop for Seats {
    fn drop(&mut self) {
        self.permit = None;
        (self.flows).remove_if(&self.flow, |_, free| Arc::strong_count(free) == 1);
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_flow_holds_up_no_other_and_leaves_nothing_behind() {
        let (queue, flow) = (Queue::default(), |user| Flow::Scans(Some([user; 32])));
        let first = queue.enter(flow(1)).now_or_never().unwrap();
        assert!(queue.enter(flow(1)).now_or_never().is_none());
        assert!(queue.enter(flow(2)).now_or_never().is_some());
        let mut waiting = Box::pin(queue.enter(flow(1)));
        assert!((&mut waiting).now_or_never().is_none());
        drop((first, waiting));
        assert!(queue.flows.is_empty());
    }
}
