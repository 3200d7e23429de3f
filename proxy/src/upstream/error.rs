//! Why a request to the apiserver failed.

use std::borrow::Cow;

use kubeveil_cache::wire::Malformed;
use kubeveil_filters::Status;

use super::{Reply, Unauthenticated};
use crate::memory::NoRoom;

pub type Result<T, E = UpstreamError> = std::result::Result<T, E>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum UpstreamError {
    #[error("kubeveil cannot reach the apiserver: {0}")]
    Unreachable(Cow<'static, str>),
    #[error(transparent)]
    Unauthenticated(#[from] Unauthenticated),
    #[error(transparent)]
    NoRoom(#[from] NoRoom),
    #[error("too many requests: this list did not get its turn in kubeveil's queue in time")]
    Queued,
    #[error("kubeveil cannot read the apiserver's reply: {0}")]
    Malformed(#[from] Malformed),
    /// The apiserver's own refusal.
    #[error("{}", .0.failure())]
    Response(Box<Reply>),
    /// The ERROR event of a watch.
    #[error(transparent)]
    Watch(Status),
    #[error("the apiserver does not serve {0}")]
    NotServed(String),
}

impl UpstreamError {
    pub const TIMEOUT: Self = Self::Unreachable(Cow::Borrowed("no answer in time"));
    pub const WATCH_ENDED: Self = Self::Unreachable(Cow::Borrowed("its watch has ended"));

    pub fn unreachable(error: &(dyn std::error::Error + 'static)) -> Self {
        Self::Unreachable(with_causes(error).into())
    }

    /// The HTTP status, if the apiserver answered with one.
    pub fn code(&self) -> Option<u16> {
        match self {
            Self::Response(reply) => Some(reply.status.as_u16()),
            Self::Watch(status) => status.code.try_into().ok(),
            Self::Unauthenticated(_) => Some(401),
            Self::NotServed(_) => Some(404),
            Self::Unreachable(_) | Self::NoRoom(_) | Self::Queued | Self::Malformed(_) => None,
        }
    }
}

/// An error and its causes in one line. Many errors quote their cause, which is then left out.
pub fn with_causes(error: &(dyn std::error::Error + 'static)) -> String {
    let causes = std::iter::successors(error.source(), |error| error.source());
    causes
        .map(ToString::to_string)
        .fold(error.to_string(), |text, cause| {
            match text.contains(&cause) {
                true => text,
                false => format!("{text}: {cause}"),
            }
        })
}

impl From<Reply> for UpstreamError {
    fn from(reply: Reply) -> Self {
        Self::Response(Box::new(reply))
    }
}
