//! A read with no resourceVersion sees every write that finished before it began.

#[cfg(feature = "etcd")]
mod controllers;
#[cfg(feature = "etcd")]
mod etcd;
mod herd;
mod linearizability;
