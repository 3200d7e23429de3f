//! What the request line alone says about whether a store could answer a read.

use http::HeaderMap;
use kubeveil_cache::selector::parse_labels;
use kubeveil_filters::Rules;

use super::options::{Options, Version, VersionAndPaging};
use crate::handlers::stale::must_be_fresh;
use crate::request::{Query, RequestInfo};
use crate::telemetry::cache_status::{Bypass, require};

/// The read's options, or the reason why it is always forwarded.
pub(super) fn options(info: &RequestInfo, query: &Query, rules: &Rules) -> Result<Options, Bypass> {
    require(info.subresource.is_empty(), Bypass::Subresource)?;
    require(info.is_canonical, Bypass::Path)?;
    require(rules.may_cache(info.resource.name()), Bypass::Never)?;
    Options::parse(info, query)
}

/// Whether a filled store answers such a read under `cache.maxStaleness`, if its caller is allowed
/// and its headers are the usual ones.
pub fn check_cacheable(info: &RequestInfo, query: &Query, rules: &Rules) -> Result<(), Bypass> {
    options(info, query, rules)?;
    parse_labels(&query.text("labelSelector")).map_err(|_| Bypass::Selector)?;
    let paging = VersionAndPaging::parse(info, query).ok_or(Bypass::Parameter)?;
    let is_linearizable =
        paging.version == Version::Fresh && must_be_fresh(&HeaderMap::new(), info.resource.name());
    require(!is_linearizable, Bypass::Unproven)
}
