//! One list from those of several namespaces at the same version.

use futures::{StreamExt, TryStreamExt};

use kubeveil_filters::Plan;

use crate::handlers::context::RequestContext;
use crate::handlers::error::{ApiError, Result};
use crate::render::Negotiated;
use crate::upstream::Reply;

const AT_ONCE: usize = 8;
/// The parameters that say which state a read is about, and how it is delivered.
pub const VERSION_AND_PAGING: &[&str] = &[
    "resourceVersion",
    "resourceVersionMatch",
    "limit",
    "continue",
    "watch",
    "sendInitialEvents",
    "allowWatchBookmarks",
    "timeoutSeconds",
];

/// Lists each namespace as the caller, at `version` or else at that of the first.
pub async fn gather(
    request: &RequestContext,
    plan: &Plan,
    negotiated: &Negotiated,
    namespaces: Vec<String>,
    version: Option<u64>,
) -> Result<Vec<Reply>> {
    let base =
        (request.query.without(VERSION_AND_PAGING)).with("labelSelector", &plan.stored_selector());
    let list = |namespace: String, version: Option<u64>| {
        let query = version.map_or(base.clone(), |version| base.at_exactly(version));

        let mut outgoing = request.negotiated(negotiated, &query);
        let query = outgoing.path.split_once('?').map_or("", |(_, query)| query);
        outgoing.path = format!("{}?{query}", request.info.resource.path(&namespace, ""));
        async move { Ok::<_, ApiError>(request.fetch(outgoing).await?.success()?) }
    };
    let (mut namespaces, mut replies, mut version) = (namespaces.into_iter(), Vec::new(), version);
    if version.is_none()
        && let Some(first) = namespaces.next()
    {
        let reply = list(first, None).await?;
        version = Some(reply.list()?.meta.version);
        replies.push(reply);
    }
    let rest = futures::stream::iter(namespaces).map(|namespace| list(namespace, version));
    replies.extend(rest.buffered(AT_ONCE).try_collect::<Vec<_>>().await?);
    Ok(replies)
}
