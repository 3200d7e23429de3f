//! The questions from whose answers a store is proven current: to etcd if it is there, and
//! otherwise to the API.

mod api;
#[cfg(feature = "etcd")]
mod etcd;
#[cfg(not(feature = "etcd"))]
#[path = "no_etcd.rs"]
mod etcd;
mod etcd_args;

pub use api::{COMPARISON_PAGE, PROBE_NAME, list_digest, probe, probe_query};
pub use etcd::{Etcd, Location};
pub use etcd_args::EtcdArgs;

/// What etcd knows of one resource.
#[derive(Clone, Copy, Debug)]
pub struct Revision {
    /// That of the cluster, read after the question was asked.
    pub current: u64,
    /// The resource has not changed after `unchanged_since`, up to `seen`, which is no older.
    pub seen: u64,
    pub unchanged_since: u64,
    /// Whether it changed at `unchanged_since`. If not, the watch of etcd began there.
    pub has_changed: bool,
}
