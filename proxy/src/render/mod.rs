//! Turning objects into the bytes of a reply, from a snapshot or from the apiserver's own reply.

mod events;
mod filter;
mod gzip;
mod item;
mod list;
mod negotiate;

use kubeveil_cache::wire::Malformed;
use kubeveil_filters::BadTerm;

pub use events::{error_event, failed_watch};
pub use filter::{Filter, Single};
pub use gzip::compress;
pub use item::{Renderer, Scratch};
pub use list::ListBody;
pub use negotiate::Negotiated;

type Result<T, E = RenderError> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum RenderError {
    #[error("kubeveil cannot read the apiserver's reply: {0}")]
    Malformed(#[from] Malformed),
    #[error(transparent)]
    Term(#[from] BadTerm),
    #[error("kubeveil derives labels for this request, which needs an Accept that allows JSON")]
    NotAcceptable,
    #[error("kubeveil cannot select rows of a Table that carries no objects")]
    RowsWithoutObjects,
}
