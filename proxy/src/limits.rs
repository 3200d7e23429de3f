//! What one user may hold at once.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use dashmap::DashMap;
use tokio::sync::Semaphore;

use crate::error::{Refusal, Result};
use crate::identity::Fingerprint;
use crate::proxy::Proxy;

/// Access reviews of one user that are with the apiserver at once. Fewer than all users have
/// together, so that one user's queue is nobody else's.
const REVIEWS_PER_USER: usize = 4;

#[derive(Default)]
struct Usage {
    requests: usize,
    watches: usize,
    reviews: Option<Arc<Semaphore>>,
}

impl Usage {
    fn count(&mut self, is_watch: bool) -> &mut usize {
        match is_watch {
            true => &mut self.watches,
            false => &mut self.requests,
        }
    }
}

/// Holds an entry only for a credential with a request in flight.
#[derive(Default)]
pub struct Users {
    usage: DashMap<Fingerprint, Usage>,
    open_watches: AtomicU32,
}

impl Users {
    pub fn open_watches(&self) -> u32 {
        self.open_watches.load(Ordering::Relaxed)
    }

    pub fn review_turns(&self, user: &Fingerprint) -> Option<Arc<Semaphore>> {
        let mut usage = self.usage.get_mut(user)?;
        let new = || Arc::new(Semaphore::new(REVIEWS_PER_USER));
        Some(usage.reviews.get_or_insert_with(new).clone())
    }
}

/// One request's share of its user's limit, until its reply has been sent.
pub struct Seat {
    proxy: Arc<Proxy>,
    user: Fingerprint,
    is_watch: bool,
}

impl Seat {
    pub fn take(
        proxy: &Arc<Proxy>,
        limits: &kubeveil_filters::config::Limits,
        user: Fingerprint,
        is_watch: bool,
    ) -> Result<Self> {
        let (name, limit) = match is_watch {
            true => ("watchesPerUser", limits.watches_per_user.get()),
            false => ("requestsPerUser", limits.requests_per_user.get()),
        };
        let mut usage = proxy.users.usage.entry(user).or_default();
        let count = usage.count(is_watch);
        if *count >= limit {
            return Err(Refusal::Limit(name, limit));
        }
        *count += 1;
        (proxy.users.open_watches).fetch_add(is_watch.into(), Ordering::Relaxed);
        Ok(Self {
            proxy: proxy.clone(),
            user,
            is_watch,
        })
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let users = &self.proxy.users;
        (users.open_watches).fetch_sub(self.is_watch.into(), Ordering::Relaxed);
        users.usage.remove_if_mut(&self.user, |_, usage| {
            *usage.count(self.is_watch) -= 1;
            usage.requests + usage.watches == 0
        });
    }
}
