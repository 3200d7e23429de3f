//! Refusals that several filters give, in the apiserver's words.

use kubeveil_filters::{Cause, Manifest, Status};

use crate::call::RequestContext;

/// 409: the write was made from an earlier version of the object.
pub fn conflict(call: &RequestContext) -> Status {
    let why = "the object has been modified; please apply your changes to the latest version and \
               try again";
    Status::conflict(call.resource(), &call.target.name, why)
}

/// 422 about `object`, counted as a refusal of `filter`.
pub fn invalid(
    call: &RequestContext,
    filter: &'static str,
    object: &Manifest,
    cause: Cause,
) -> Status {
    call.proxy.metrics.count_filter(filter, "refused");
    let kind = match (object.kind(), call.target.resource.group()) {
        ("", _) => call.resource().to_owned(),
        (kind, "") => kind.to_owned(),
        (kind, group) => format!("{kind}.{group}"),
    };
    Status::invalid(&kind, object.name(), cause)
}
