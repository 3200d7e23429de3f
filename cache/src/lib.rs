//! Wire formats, selectors and the sharded watch cache. No network.
//!
//! Objects stay the bytes that the apiserver sent: [`wire`] reads and splices them without a
//! schema. An [`Ingest`] turns bytes into an [`Object`] once per change, a [`Compressor`] makes
//! that small, a [`Store`] keeps the objects of one resource, and readers take a [`Snapshot`] or a
//! [`Watcher`] from it.

mod compressor;
mod derived;
mod ingest;
mod memory;
mod object;
mod pairs;
pub mod selector;
mod store;
mod token;
pub mod wire;

pub use compressor::Compressor;
pub use derived::{Computed, ComputedValue, Derive, Edit};
pub use ingest::Ingest;
pub use memory::live_bytes;
pub use object::{Item, Object};
pub use pairs::{Pairs, SharedPairs};
pub use store::{
    Change, Digest, Ending, Event, Inconsistent, IndexKey, Notice, Page, Scan, Snapshot, Store,
    StoreStats, TooOld, Watcher, Watermark,
};
pub use token::ContinueToken;
