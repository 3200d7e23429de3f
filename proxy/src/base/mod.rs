//! What every layer may use. It knows nothing of the others.

pub mod backoff;
pub mod body;
pub mod cache_status;
pub mod descriptors;
pub mod files;
pub mod high_water;
pub mod memory;
pub mod metrics;
pub mod request;
pub mod rules;
pub mod shutdown;
pub mod tasks;
pub mod tls;
pub mod trust;
