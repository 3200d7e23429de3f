//! What the proxy tells of its work: metrics, and the `Cache-Status` of a reply.

pub mod cache_status;
pub mod metrics;
