//! A read with no resourceVersion sees every write that finished before it began.

mod bounded;
mod cold_start;
mod controllers;
#[cfg(feature = "etcd")]
mod etcd;
mod linearizability;
mod upstream_cost;
