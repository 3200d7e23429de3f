//! Stands in for the etcd proof in a build without the `etcd` feature.

use std::sync::Arc;

use super::{EtcdArgs, Revision};
use crate::request::Resource;
use crate::tasks::Tasks;
use crate::upstream::Upstream;

pub enum Etcd {}

#[derive(Default)]
pub struct Location {}

impl Location {
    pub fn withdraw(&self) {}
}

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

    pub fn may_hold(&self, _: &Location) -> bool {
        match *self {}
    }

    pub fn last_change(&self, _: &Location) -> Option<u64> {
        match *self {}
    }

    pub async fn revision(&self, _: &Upstream, _: &Resource, _: &Location) -> Option<Revision> {
        match *self {}
    }
}
