//! The rules of kubeveil, as decisions on values. No network.

pub mod config;
pub mod derived;
pub mod initializers;
pub mod lifecycle;
mod manifest;
mod plan;
pub mod profiles;
pub mod route;
mod rules;
mod status;

pub use manifest::{BadManifest, DuplicateKeys, Manifest, Payload, is_housekeeping};
pub use plan::{BadTerm, Plan};
pub use rules::{CONTROLLER_MANAGER, ResourceRules, Rules};
pub use status::{Cause, Details, Status};
