//! A deletecollection with a derived selector or a shard, which the apiserver cannot evaluate.
//!
//! It becomes one deletecollection for each object that the same list shows. So it takes exactly
//! the caller's right to delete the collection, and the apiserver applies the options.

use std::sync::Arc;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use http::Response;
use kubeveil_cache::selector::BadSelector;
use kubeveil_cache::wire::{Encoding, ListMeta};

use crate::body::Body;
use crate::handlers::context::RequestContext;
use crate::handlers::error::{ApiError, Result};
use crate::handlers::read::{self, VERSION_AND_PAGING};
use crate::namespaces::{Namespaces, reach};
use crate::render::Filter;
use crate::request::{Query, ShardSelector, name_selector};
use crate::resource::{Need, Registry};
use crate::upstream::{Reply, UpstreamRequest};

/// No object can have it: a name may not hold a percent sign.
const NO_NAME: &str = "%";
const AT_ONCE: usize = 4;
const OF_LIST: [&str; 5] = [
    "fieldSelector",
    "resourceVersion",
    "resourceVersionMatch",
    "limit",
    "continue",
];

/// `None` if the apiserver can do it alone.
pub(super) async fn one_by_one(
    registry: &Arc<Registry>,
    request: &RequestContext,
    body: &Bytes,
) -> Result<Option<Response<Body>>> {
    let has_shard = !request.query.text("shardSelector").is_empty();
    if has_shard && ShardSelector::of(&request.info, &request.query).is_none() {
        // An apiserver that ignores it would delete everything.
        return Err(ApiError::Unsupported("read this shardSelector"));
    }
    let plan = match read::plan(request).await {
        Ok(plan) if !plan.has_derived_terms() && !has_shard => return Ok(None),
        // What kubeveil cannot read may go upstream only if no derived key can be in it.
        Err(ApiError::Selector(BadSelector::Syntax(_)))
            if !has_shard && !may_name_derived_key(request) =>
        {
            return Ok(None);
        }
        plan => plan?,
    };
    request.authorize().await?;
    let filter = Filter::new(request.resource(), &plan, request.negotiate(&plan)?);
    let stored = plan.stored_selector();

    let given = OF_LIST
        .iter()
        .filter_map(|key| Some((key, request.query.get(key)?)));
    let query = given.fold(Query::default(), |query, (key, value)| {
        query.with(key, &value)
    });
    let target = (query.with("labelSelector", &stored)).on(request.head.uri.path());
    let listed = (request.look_up(UpstreamRequest::get(target)).await?).success()?;
    let list = listed.list()?;
    let namespaces = match plan.overlay().reads_namespaces() {
        true => reach(registry, &request.info.namespace, Need::LINEARIZABLE).await?,
        false => Namespaces::default(),
    };
    let mut names = Vec::new();
    for item in &list.items {
        let object = filter.ingest(Encoding::Json, item)?;
        if filter.keeps(&object, &namespaces)? {
            names.push(object.name().to_owned());
        }
    }
    if names.is_empty() {
        // For the apiserver's empty list, or its refusal of the options or the path.
        names.push(NO_NAME.to_owned());
    }

    let query = request
        .query
        .without(VERSION_AND_PAGING)
        .with("labelSelector", &stored);
    let delete = |name: String| {
        let mut outgoing = request.negotiated(
            filter.negotiated(),
            &query.with_field_term(&name_selector(&name)),
        );
        outgoing.body = body.clone();
        async move { Ok::<_, ApiError>(request.fetch(outgoing).await?.success()?) }
    };
    let deletes = futures::stream::iter(names).map(delete).buffered(AT_ONCE);
    let replies: Vec<Reply> = deletes.try_collect().await?;
    let meta = ListMeta {
        remaining: None,
        ..list.meta.clone()
    };
    Ok(Some(filter.list(
        &replies,
        &namespaces,
        Some(meta),
        |_| true,
    )?))
}

fn may_name_derived_key(request: &RequestContext) -> bool {
    let selector = request.query.text("labelSelector");
    let mut keys = request
        .resource_rules()
        .derived_keys()
        .chain([".kubeveil.io/"]);
    keys.any(|key| selector.contains(key))
}
