//! Refusals that several filters give, in the apiserver's words.

use kubeveil_filters::{Cause, Manifest, Status};

use crate::handlers::{ApiError, RequestContext};

/// 409: the write was made from an earlier version of the object.
pub fn conflict(request: &RequestContext) -> Status {
    let why = "the object has been modified; please apply your changes to the latest version and \
               try again";
    Status::conflict(request.resource(), &request.info.name, why)
}

/// The 422 of `filter` about `object`.
pub fn invalid(
    request: &RequestContext,
    filter: &'static str,
    object: &Manifest,
    cause: Cause,
) -> ApiError {
    let kind = match (object.kind(), request.info.resource.group()) {
        ("", _) => request.resource().to_owned(),
        (kind, "") => kind.to_owned(),
        (kind, group) => format!("{kind}.{group}"),
    };
    ApiError::Denied(filter, Status::invalid(&kind, object.name(), cause))
}
