//! The reads that are waiting for a store or a proof, or have been forwarded for want of one.
//!
//! They are counted apart from the stores, since a crowd can come before its store exists.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Cacher, Scope, StoreKey};

#[derive(Default)]
pub(super) struct Demand(Mutex<HashMap<StoreKey, Reads>>);

#[derive(Default)]
struct Reads {
    all: usize,
    by_scope: HashMap<Scope, usize>,
}

/// The reads of one store that are in flight, the one that asks included.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub reads: usize,
    /// Those with the same scope.
    pub alike: usize,
}

/// Counts one read until it is dropped.
pub struct InFlight {
    demand: Arc<Demand>,
    key: StoreKey,
    scope: Scope,
}

impl Cacher {
    pub fn count_in_flight(&self, key: &StoreKey, scope: &Scope) -> InFlight {
        let mut stores = self.demand.0.lock();
        let reads = stores.entry(key.clone()).or_default();
        reads.all += 1;
        *reads.by_scope.entry(scope.clone()).or_default() += 1;
        InFlight {
            demand: self.demand.clone(),
            key: key.clone(),
            scope: scope.clone(),
        }
    }
}

impl InFlight {
    pub fn load(&self) -> Load {
        let stores = self.demand.0.lock();
        let reads = stores.get(&self.key);
        let alike = reads.and_then(|it| it.by_scope.get(&self.scope));
        Load {
            reads: reads.map_or(1, |it| it.all),
            alike: alike.copied().unwrap_or(1),
        }
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        let mut stores = self.demand.0.lock();
        let Some(reads) = stores.get_mut(&self.key) else {
            return;
        };
        reads.all -= 1;
        match reads.by_scope.get_mut(&self.scope) {
            Some(alike @ 2..) => *alike -= 1,
            _ => drop(reads.by_scope.remove(&self.scope)),
        }
        if reads.all == 0 {
            stores.remove(&self.key);
        }
    }
}
