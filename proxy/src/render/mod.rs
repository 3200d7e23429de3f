//! Turning objects into the bytes of a reply, from a snapshot or from the apiserver's own reply.

mod encoder;
mod events;
mod filter;
mod item;
mod list;
mod negotiate;
mod segments;

use kubeveil_cache::wire::Malformed;
use kubeveil_filters::BadTerm;

pub use encoder::Encoder;
pub use events::{error_event, failed_watch};
pub use filter::{Filter, Single};
pub use item::Renderer;
use item::Scratch;
pub use list::ListReply;
pub use negotiate::{Negotiated, RowObject};
pub use segments::SegmentedList;

type Result<T, E = RenderError> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum RenderError {
    #[error("kubeveil cannot read the apiserver's reply: {0}")]
    Malformed(#[from] Malformed),
    #[error(transparent)]
    Term(#[from] BadTerm),
    #[error("kubeveil filters the reply to this request, which needs an Accept that allows JSON")]
    NotAcceptable,
    #[error("kubeveil cannot select rows of a Table that carries no objects")]
    RowsWithoutObjects,
}
