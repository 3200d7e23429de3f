//! A deletecollection whose selector has terms that the apiserver cannot evaluate.
//!
//! It becomes one deletecollection for each object that the same list shows. So it takes exactly
//! the caller's right to delete the collection, and the apiserver applies the options.

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use http::Response;
use kubeveil_cache::selector::BadSelector;
use kubeveil_cache::wire::{Encoding, ListMeta};

use crate::body::Body;
use crate::call::RequestContext;
use crate::error::{ApiError, Result};
use crate::identity::Attributes;
use crate::read::{self, Filter, Namespaces, Negotiated, POSITION};
use crate::request::{Query, name_selector};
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
pub(super) async fn by_derived_terms(
    call: &RequestContext,
    body: &Bytes,
) -> Result<Option<Response<Body>>> {
    let plan = match read::plan(call).await {
        Ok(plan) if !plan.has_derived_terms() => return Ok(None),
        // What kubeveil cannot read may go upstream only if no derived key can be in it.
        Err(ApiError::Selector(BadSelector::Syntax(_))) if !may_name_derived_key(call) => {
            return Ok(None);
        }
        plan => plan?,
    };
    call.require(&Attributes::to(&call.target)).await?;
    let filter = Filter::new(&plan, Negotiated::new(call, &plan)?);
    let stored = plan.stored_selector();

    let given = OF_LIST
        .iter()
        .filter_map(|key| Some((key, call.query.get(key)?)));
    let query = given.fold(Query::default(), |query, (key, value)| {
        query.with(key, &value)
    });
    let ask = UpstreamRequest::get(
        query
            .with("labelSelector", &stored)
            .on(call.head.uri.path()),
    );
    let listed = call.look_up(ask).await?.success()?;
    let list = listed.list()?;
    let namespaces = Namespaces::reaching(&call.proxy, &plan, Some(list.meta.version)).await?;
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

    let query = call.query.without(POSITION).with("labelSelector", &stored);
    let delete = |name: String| {
        let mut ask = filter
            .negotiated()
            .ask(call, &query.with_field_term(&name_selector(&name)));
        ask.body = body.clone();
        async move { call.fetch(ask).await?.success() }
    };
    let deletes = futures::stream::iter(names).map(delete).buffered(AT_ONCE);
    let replies: Vec<Reply> = deletes.try_collect().await?;
    let meta = ListMeta {
        remaining: None,
        ..list.meta.clone()
    };
    filter
        .list(&replies, &namespaces, Some(meta), |_| true)
        .map(Some)
}

fn may_name_derived_key(call: &RequestContext) -> bool {
    let selector = call.query.text("labelSelector");
    let mut keys = call
        .resource_rules()
        .derived_keys()
        .chain([".kubeveil.io/"]);
    keys.any(|key| selector.contains(key))
}
