//! A read with no resourceVersion sees every write that finished before it began.

mod concurrent_reads;
#[cfg(feature = "etcd")]
mod controllers;
#[cfg(feature = "etcd")]
mod etcd;
mod linearizability;
