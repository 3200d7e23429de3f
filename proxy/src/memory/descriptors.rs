//! Dividing the limit on open files, so that no client can leave feeds and probes without one.

use std::sync::LazyLock;

use rustix::process::{Resource, getrlimit, setrlimit};

/// How many sockets each use may have. The rest are for feeds, probes, files, and the few clients
/// that are accepted only to be refused.
pub struct Descriptors {
    pub clients: usize,
    /// For what is sent on behalf of clients.
    pub upstream: usize,
}

/// The first use raises the soft limit, which is usually 1,024.
pub static DESCRIPTORS: LazyLock<Descriptors> = LazyLock::new(|| {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    if let Err(error) = setrlimit(Resource::Nofile, limit) {
        tracing::warn!("cannot raise the limit on open files: {error}");
    }
    let current = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    Descriptors::within(current.min(u32::MAX.into()) as usize)
});

impl Descriptors {
    fn within(limit: usize) -> Self {
        let reserve = (limit / 4).clamp(192, 1024).min(limit / 2);
        let upstream = (limit - reserve) / 3;
        let clients = limit - reserve - upstream;
        Self { clients, upstream }
    }
}
