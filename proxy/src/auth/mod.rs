//! Who is calling, and what they may do. Only what the apiserver has allowed is allowed here.

mod attributes;
mod authenticator;
mod authorizer;
mod bearer;
mod caller;
mod certificate;
mod chain;
mod decisions;
mod grant;
mod identity;
mod impersonation;
mod outage;
mod rbac;
mod recent;
mod reviews;
mod samples;
mod service_accounts;
mod sharing;
mod stores;
mod token;
#[cfg(test)]
mod token_checks;

use std::time::Duration;

pub use attributes::Attributes;
pub use authenticator::Authenticator;
pub use authorizer::Authorizer;
pub use bearer::OwnToken;
pub use caller::{Caller, Fingerprint, fingerprint};
pub use certificate::ClientCertificate;
pub use chain::AuthorizationArgs;
pub use identity::Identity;

use crate::upstream::UpstreamError;

/// How long an answer or a proof holds. It counts from when the question was sent, so any
/// revocation takes hold within 10 s.
const KEEP: Duration = Duration::from_secs(9);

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
