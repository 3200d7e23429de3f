//! What one user may hold at once.
//!
//! Anyone can make up tokens, so a credential has an account of its own only once the apiserver
//! has accepted it. Until then its requests also count against the address that they come from.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use dashmap::DashMap;
use kubeveil_filters::config::Limits;
use moka::future::Cache;
use tokio::sync::Semaphore;

use crate::error::{ApiError, Result};
use crate::identity::Fingerprint;
use crate::proxy::Proxy;

/// Access reviews of one account that are with the apiserver at once. Fewer than all have
/// together, so that one user's queue is nobody else's.
const REVIEWS_PER_USER: usize = 4;
const MAX_ACCEPTED: u64 = 200_000;
const ACCEPTED_FOR: Duration = Duration::from_secs(2 * 3600);

/// What a seat is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Connection,
    /// Or anything else that the apiserver would hold open without a time limit.
    Watch,
    Request,
}

impl Kind {
    fn limit(self, limits: &Limits) -> (&'static str, usize) {
        let (name, limit) = match self {
            Self::Connection => ("connectionsPerAddress", limits.connections_per_address),
            Self::Watch => ("watchesPerUser", limits.watches_per_user),
            Self::Request => ("requestsPerUser", limits.requests_per_user),
        };
        (name, limit.get())
    }
}

#[derive(Default)]
struct Usage {
    /// By [`Kind`].
    seats: [usize; 3],
    bytes: usize,
    reviews: Option<Arc<Semaphore>>,
}

/// The accounts of credentials and addresses. One exists only while it holds a seat.
pub struct Users {
    usage: DashMap<Fingerprint, Usage>,
    accepted: Cache<Fingerprint, ()>,
    open_watches: AtomicU32,
}

impl Default for Users {
    fn default() -> Self {
        let accepted = Cache::builder().max_capacity(MAX_ACCEPTED);
        Self {
            usage: DashMap::new(),
            accepted: accepted.time_to_live(ACCEPTED_FOR).build(),
            open_watches: AtomicU32::new(0),
        }
    }
}

impl Users {
    pub fn open_watches(&self) -> u32 {
        self.open_watches.load(Ordering::Relaxed)
    }

    /// Whether the apiserver has lately accepted this credential. It grants no right.
    pub fn is_accepted(&self, user: &Fingerprint) -> bool {
        self.accepted.contains_key(user)
    }

    pub async fn accept(&self, user: Fingerprint) {
        self.accepted.insert(user, ()).await;
    }

    pub fn review_turns(&self, account: &Fingerprint) -> Option<Arc<Semaphore>> {
        let mut usage = self.usage.get_mut(account)?;
        let new = || Arc::new(Semaphore::new(REVIEWS_PER_USER));
        Some(usage.reviews.get_or_insert_with(new).clone())
    }
}

/// One connection's or request's share of an account's limits, until it is dropped.
pub struct Seat {
    proxy: Arc<Proxy>,
    account: Fingerprint,
    kind: Kind,
    bytes: usize,
}

impl Seat {
    /// `bytes` is the size of the request, which the proxy may have to hold.
    pub fn take(
        proxy: &Arc<Proxy>,
        limits: &Limits,
        account: Fingerprint,
        kind: Kind,
        bytes: usize,
    ) -> Result<Self> {
        let (name, limit) = kind.limit(limits);
        let max_bytes = *limits.request_bytes_per_user;
        let mut usage = proxy.users.usage.entry(account).or_default();
        if usage.seats[kind as usize] >= limit {
            return Err(ApiError::Limit(name, limit));
        }
        // A lone request always fits, or trying again would be no use.
        if bytes > 0 && usage.bytes > 0 && usage.bytes + bytes > max_bytes {
            return Err(ApiError::Limit("requestBytesPerUser", max_bytes));
        }
        usage.seats[kind as usize] += 1;
        usage.bytes += bytes;
        (proxy.users.open_watches).fetch_add((kind == Kind::Watch).into(), Ordering::Relaxed);
        Ok(Self {
            proxy: proxy.clone(),
            account,
            kind,
            bytes,
        })
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let users = &self.proxy.users;
        (users.open_watches).fetch_sub((self.kind == Kind::Watch).into(), Ordering::Relaxed);
        users.usage.remove_if_mut(&self.account, |_, usage| {
            usage.seats[self.kind as usize] -= 1;
            usage.bytes -= self.bytes;
            usage.seats == [0; 3]
        });
    }
}
