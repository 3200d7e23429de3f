//! Broken servers and networks, with [`crate::support::Traffic`] running through each: no watcher
//! misses, repeats or reorders an event, no fresh read is stale, and no write is made twice.

mod control_plane;
mod divergence;
mod feed;
mod new_defaults;
mod outage;
mod refusals;
mod restarts;
mod several_servers;
mod shutdown;
