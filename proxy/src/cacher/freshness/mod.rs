//! Proving that a store holds every write that finished before a read began.
//!
//! Every proof learns a version R after the read arrived, and then shows that the store has all
//! changes up to R. `docs/consistency.md` gives the argument for each.

mod api;
mod batch;
mod demand;
#[cfg(feature = "etcd")]
mod etcd;
#[cfg(not(feature = "etcd"))]
#[path = "no_etcd.rs"]
mod etcd;
mod etcd_args;

use std::sync::Arc;
use std::time::Instant;

use kubeveil_cache::Snapshot;

pub(super) use batch::Batch;
pub use etcd::Etcd;
pub use etcd_args::EtcdArgs;

use super::{CachedResource, Cacher};

/// What a read does without a proof decides how long it waits for one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaitPolicy {
    /// Forwarding it costs no more than a probe would, so only etcd is asked.
    EtcdOnly,
    /// As `Brief`, but it is cheap to forward, so it does not wait where that has been futile.
    BriefUnlessFutile,
    /// Alone it waits a moment; in a burst, for the proof that all share.
    Brief,
    /// Forwarding it would cost a list of everything.
    Full,
}

/// The proofs that are under way for one store.
#[derive(Default)]
pub struct Proofs {
    api: api::State,
    etcd: etcd::Trust,
}

impl Cacher {
    /// A snapshot with every write that finished before this call, if that can be shown in time.
    pub async fn prove(
        &self,
        cached: &Arc<CachedResource>,
        policy: WaitPolicy,
    ) -> Option<Arc<Snapshot>> {
        if !cached.is_live() {
            return None;
        }
        let started = Instant::now();
        let mut outcome = None;
        if let Some(etcd) = &self.etcd
            && let Some(snapshot) = etcd.prove(cached).await
        {
            outcome = Some(("etcd", snapshot));
        } else if policy != WaitPolicy::EtcdOnly {
            outcome = Box::pin(api::prove(cached, policy, started)).await;
        }
        let outcome = outcome.filter(|_| cached.is_live());
        let proof = outcome.as_ref().map_or("none", |(proof, _)| proof);
        self.metrics.count_proof(proof, started.elapsed());
        outcome.map(|(_, snapshot)| snapshot)
    }

    /// Moves the position of a store that has no feed to the present, if etcd shows that its resource
    /// has not changed. Returns whether it moved.
    pub(super) async fn skip_ahead(&self, cached: &Arc<CachedResource>) -> bool {
        let position = cached.store.position();
        if let Some(etcd) = &self.etcd {
            etcd.prove(cached).await;
        }
        cached.store.position() > position
    }
}
