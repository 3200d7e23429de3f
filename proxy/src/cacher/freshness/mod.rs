//! Proving that a store holds every write that finished before a read began.
//!
//! Every proof learns a version R after the read arrived, and then shows that the store has all
//! changes up to R. `docs/consistency.md` gives the argument for each.

mod api;
mod bounded;
mod cost;
#[cfg(feature = "etcd")]
mod etcd;
#[cfg(not(feature = "etcd"))]
#[path = "no_etcd.rs"]
mod etcd;
mod etcd_args;
mod traffic;

use std::sync::Arc;
use std::time::Instant;

use kubeveil_cache::Snapshot;

pub(super) use crate::tasks::batch::Batch;
pub(super) use api::BOOKMARK_WATCH_SECONDS;
pub use cost::{CROWD_WORTH_REVIEWS, Method};
pub use etcd::Etcd;
pub use etcd_args::EtcdArgs;
pub use traffic::FreshRead;

use super::{CachedResource, Cacher, Proven, Selection};
use crate::request::Verb;
use crate::upstream::Credentials;

/// The proofs that are under way for one store.
#[derive(Default)]
pub struct Proofs {
    api: api::State,
    etcd: etcd::Trust,
    traffic: traffic::Traffic,
}

impl Cacher {
    /// etcd shows changes by resource, so it can say nothing of the store of one namespace.
    pub(super) fn etcd_for(&self, cached: &CachedResource) -> Option<&Arc<Etcd>> {
        (self.etcd.as_ref()).filter(|_| cached.key.namespace.is_empty())
    }

    /// Whether a proof from etcd is to be expected.
    pub fn can_prove_by_etcd(&self, cached: &CachedResource) -> bool {
        self.etcd_for(cached).is_some_and(|it| it.may_hold(cached))
    }

    /// A snapshot with every write that finished before this call. It costs the apiserver nothing.
    pub async fn prove_by_etcd(&self, cached: &Arc<CachedResource>) -> Option<Arc<Snapshot>> {
        let (etcd, began) = (
            self.etcd_for(cached).filter(|_| cached.is_live())?,
            Instant::now(),
        );
        let outcome = etcd
            .prove(cached)
            .await
            .map(|it| ("etcd", Proven::whole(it)));
        self.conclude(cached, outcome, began).map(|it| it.snapshot)
    }

    /// The state of `selection` with every write that finished before this call.
    pub async fn prove_by_api(
        &self,
        cached: &Arc<CachedResource>,
        selection: &Selection,
        method: Method,
        caller: &Credentials,
    ) -> Option<Proven> {
        let began = Instant::now();
        let outcome = match cached.is_live() {
            true => Box::pin(api::prove(cached, selection, method, caller)).await,
            false => None,
        };
        self.conclude(cached, outcome, began)
    }

    /// The same by any proof, for a reader that cannot do without.
    pub async fn prove(
        &self,
        cached: &Arc<CachedResource>,
        selection: &Selection,
    ) -> Option<Proven> {
        if let Some(snapshot) = self.prove_by_etcd(cached).await {
            return Some(Proven::whole(snapshot));
        }
        let in_flight = self.count_in_flight(&cached.key, &selection.scope);
        let read = FreshRead {
            selection,
            load: in_flight.load(),
            verb: Verb::List,
            limit: None,
            is_verified: true,
            is_allowed: true,
            needs_store: true,
            is_filtered: false,
            may_be_bounded: false,
        };
        let method = cached.choose_proof(&read)?;
        (self.prove_by_api(cached, selection, method, Credentials::OWN)).await
    }

    /// The state at `version`, or a later one if a quiet store's position has not got there.
    pub async fn state_at(
        &self,
        cached: &Arc<CachedResource>,
        version: u64,
    ) -> Option<Arc<Snapshot>> {
        // A fill after a lost feed keeps the store, but makes its proofs anew.
        let refilled = self
            .serving(&cached.key)
            .filter(|it| Arc::ptr_eq(&it.store, &cached.store));
        let cached = refilled.as_ref().unwrap_or(cached);
        if version <= cached.store.position() {
            return cached.past_state(version).await;
        }
        let later = match cached.known_at(version) {
            Some(known) => known,
            None => self.prove(cached, &Selection::default()).await?.snapshot,
        };
        cached.store.snapshot_at(version).or(Some(later))
    }

    fn conclude(
        &self,
        cached: &CachedResource,
        outcome: Option<(&'static str, Proven)>,
        began: Instant,
    ) -> Option<Proven> {
        let outcome = outcome.filter(|_| cached.is_live());
        let proof = outcome.as_ref().map_or("none", |(proof, _)| proof);
        self.metrics.count_proof(proof, began.elapsed());
        let (_, proven) = outcome?;
        if proven.is_whole {
            cached.confirm(&proven.snapshot, began);
        }
        Some(proven)
    }
}
