//! What one user or address may hold at once.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use dashmap::DashMap;
use kubeveil_filters::config::Limits;

use crate::auth::Fingerprint;
use crate::handlers::ApiError;
use crate::services::Services;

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
}

/// The accounts of credentials and addresses. One exists only while it holds a seat.
pub struct Limiter {
    services: Arc<Services>,
    usage: DashMap<Fingerprint, Usage>,
}

/// One connection's or request's share of an account's limits, until it is dropped.
pub struct Seat {
    limiter: Arc<Limiter>,
    account: Fingerprint,
    kind: Kind,
    bytes: usize,
}

impl Limiter {
    pub fn new(services: Arc<Services>) -> Arc<Self> {
        let usage = DashMap::new();
        Arc::new(Self { services, usage })
    }

    /// `bytes` is the size of the request, which the proxy may have to hold.
    pub fn take(
        self: &Arc<Self>,
        limits: &Limits,
        account: Fingerprint,
        kind: Kind,
        bytes: usize,
    ) -> Result<Seat, ApiError> {
        let (name, limit) = kind.limit(limits);
        let max_bytes = *limits.request_bytes_per_user;
        let mut usage = self.usage.entry(account).or_default();
        if usage.seats[kind as usize] >= limit {
            return Err(ApiError::Limit(name, limit));
        }
        // A lone request always fits, or trying again would be no use.
        if bytes > 0 && usage.bytes > 0 && usage.bytes + bytes > max_bytes {
            return Err(ApiError::Limit("requestBytesPerUser", max_bytes));
        }
        usage.seats[kind as usize] += 1;
        usage.bytes += bytes;
        (self.services.shutdown.open_watches)
            .fetch_add((kind == Kind::Watch).into(), Ordering::Relaxed);
        Ok(Seat {
            limiter: self.clone(),
            account,
            kind,
            bytes,
        })
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let limiter = &self.limiter;
        (limiter.services.shutdown.open_watches)
            .fetch_sub((self.kind == Kind::Watch).into(), Ordering::Relaxed);
        limiter.usage.remove_if_mut(&self.account, |_, usage| {
            usage.seats[self.kind as usize] -= 1;
            usage.bytes -= self.bytes;
            usage.seats == [0; 3]
        });
    }
}
