//! Wire formats, selectors and the sharded watch cache. No network.
//!
//! Objects stay the bytes that the apiserver sent: [`wire`] reads and splices them without a
//! schema. An [`Ingest`] turns bytes into an [`Object`] once per change, a [`Store`] keeps the
//! objects of one resource, and readers take a [`Snapshot`] or a [`Watcher`] from it.

mod fields;
mod object;
mod pairs;
pub mod selector;
mod store;
mod token;
pub mod wire;

pub use object::{Computed, ComputedValue, Derive, Edit, Ingest, Object, live_bytes};
pub use pairs::Pairs;
pub use store::{
    Change, Digest, Ending, Event, Inconsistent, Notice, Page, Snapshot, Store, StoreStats, TooOld,
    Watcher, Watermark,
};
pub use token::ContinueToken;
