//! The controllers, which act with the proxy's own identity.

mod api;
mod events;
pub mod initializers;
mod label_rules;
pub mod profiles;
mod route;

use kubeveil_cache::wire::Malformed;
use kubeveil_filters::Status;

pub use api::{Api, FIELD_MANAGER};
pub use label_rules::LabelRules;
pub use route::Routing;

use crate::auth::AuthError;
use crate::upstream::UpstreamError;

type Result<T, E = ControllerError> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum ControllerError {
    #[error(transparent)]
    Upstream(#[from] UpstreamError),
    /// The caller may not have what a lookup found.
    #[error(transparent)]
    Auth(#[from] AuthError),
    /// A profile's own verdict.
    #[error(transparent)]
    Unmet(Status),
    /// A fault that no request reported.
    #[error("{0}")]
    Invalid(String),
    #[error("kubeveil cannot answer now: {0} keeps changing")]
    Contended(String),
    /// A failure with one object of a profile.
    #[error("{0}: {1}")]
    Object(String, Box<Self>),
}

impl ControllerError {
    fn invalid(message: impl ToString) -> Self {
        Self::Invalid(message.to_string())
    }

    fn about(self, object: impl ToString) -> Self {
        Self::Object(object.to_string(), Box::new(self))
    }

    /// Whether someone else wrote in between, which is no fault.
    fn is_conflict(&self) -> bool {
        match self {
            Self::Upstream(error) => error.code() == Some(409),
            Self::Object(_, error) => error.is_conflict(),
            _ => false,
        }
    }
}

impl From<Malformed> for ControllerError {
    fn from(error: Malformed) -> Self {
        Self::Upstream(error.into())
    }
}
