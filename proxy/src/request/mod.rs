//! Reading a request as the apiserver would: its path, its query and what it accepts.

mod accept;
mod query;
mod target;

pub use accept::{Accept, Format, Offer, View};
pub use query::{Query, name_selector};
pub use target::{Resource, Target, Verb};
