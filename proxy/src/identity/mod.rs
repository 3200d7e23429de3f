//! Who is calling, and what they may do. The apiserver decides both.

mod caller;
mod certificate;
mod impersonation;
mod rbac;
mod reviews;

pub use caller::{Caller, Fingerprint, OwnToken, fingerprint};
pub use certificate::CertificateUser;
pub use rbac::follow_rbac;
pub use reviews::{Attributes, Reviews};
