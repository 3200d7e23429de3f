//! Answering requests: reads, writes, and what passes through untouched.

mod audit;
mod context;
mod discovery;
mod error;
mod forward;
mod limits;
mod new_object;
mod read;
mod stale;
mod webhook;
mod write;

pub use audit::{Audit, AuditArgs};
pub use context::RequestContext;
pub use discovery::{DiscoveryCache, DiscoveryRequest};
pub use error::ApiError;
pub use forward::{Tunnel, forward};
pub use limits::ForwardedLimits;
pub use read::{ReadHandler, check_cacheable};
pub use webhook::WebhookHandler;
pub use write::{KnownWriters, MAX_BODY, RecentDeletes, WriteHandler};
