//! Stands in for the etcd proof in a build without the `etcd` feature.

use std::sync::Arc;

use kubeveil_cache::Snapshot;

use super::EtcdArgs;
use crate::cacher::CachedResource;
use crate::tasks::Tasks;

pub enum Etcd {}

#[derive(Default)]
pub(super) struct Trust;

impl Etcd {
    pub fn start(_: EtcdArgs, _: &Tasks) -> anyhow::Result<Arc<Self>> {
        anyhow::bail!(
            "--etcd-servers needs a build with the etcd feature: install protoc, then run \
             `cargo install --locked --features etcd --path proxy`"
        )
    }

    pub fn is_connected(&self) -> bool {
        match *self {}
    }

    pub fn may_hold(&self, _: &CachedResource) -> bool {
        match *self {}
    }

    pub fn note_lag(&self, _: &CachedResource) {
        match *self {}
    }

    pub async fn verify_storage(&self, _: &Arc<CachedResource>) {
        match *self {}
    }

    pub(super) async fn prove(&self, cached: &Arc<CachedResource>) -> Option<Arc<Snapshot>> {
        let Trust = cached.proofs.etcd;
        match *self {}
    }
}
