//! Who is calling, and what they may do. The apiserver decides both.

mod attributes;
mod authorizer;
mod caller;
mod certificate;
mod impersonation;
mod rbac;
mod reviews;
mod widening;

pub use attributes::Attributes;
pub use authorizer::Authorizer;
pub use caller::{Authenticator, Caller, Fingerprint, OwnToken, Permits, fingerprint};
pub use certificate::ClientCertificate;
pub use rbac::Rbac;
pub use widening::AuthorizationArgs;

use crate::upstream::UpstreamError;

type Result<T, E = AuthError> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum AuthError {
    #[error("Unauthorized")]
    Unauthenticated,
    #[error("{why}")]
    Forbidden {
        resource: String,
        name: String,
        why: String,
    },
    #[error("kubeveil cannot {0}")]
    BadImpersonation(&'static str),
    /// The apiserver would not say.
    #[error(transparent)]
    Review(#[from] UpstreamError),
}
