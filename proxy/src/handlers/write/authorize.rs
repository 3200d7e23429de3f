//! Authorizing a write.
//!
//! The apiserver authorizes whatever is sent on, so a review of every write would only double its
//! work. The proxy asks for one where the apiserver's own check would come too late or never.

use kubeveil_filters::BadManifest;

use super::{WriteRequest, profiles};
use crate::auth::Attributes;
use crate::handlers::error::{ApiError, Result};

/// For a write whose filters will read with the proxy's own rights.
pub(super) async fn before_filters(write: &mut WriteRequest<'_>) -> Result<()> {
    if profiles::creates_namespace(write).await? {
        // An apply that creates needs this verb besides its own.
        let create = Attributes {
            verb: "create",
            ..Attributes::to(&write.request.info)
        };
        write.request.authorize().await?;
        write.request.require(&create).await?;
    }
    Ok(())
}

/// A filter's refusal tells of objects and rules, so a caller who may not make the write gets the
/// apiserver's 403 in its place.
pub(super) async fn before_refusing(write: &WriteRequest<'_>, error: ApiError) -> ApiError {
    let is_refusal = match &error {
        // The write will start over.
        ApiError::Status(status) => !(status.code == 409 && write.added_precondition),
        other => matches!(
            other,
            ApiError::Denied(..) | ApiError::Manifest(BadManifest::Patch(_))
        ),
    };
    if is_refusal && let Err(forbidden) = write.request.authorize().await {
        return forbidden;
    }
    if let ApiError::Denied(filter, _) = &error {
        write
            .handler
            .services
            .metrics
            .count_filter(filter, "refused");
    }
    error
}
