//! One list, or one row of a watch, from several small lists at the same version.

use futures::{StreamExt, TryStreamExt};
use kubeveil_cache::Object;
use kubeveil_cache::wire::{Encoding, EventType, Frame, ListMeta, json};
use kubeveil_filters::Plan;

use crate::base::request::name_selector;
use crate::cacher::Namespaces;
use crate::cacher::PROBE_NAME;
use crate::client::Reply;
use crate::handlers::context::RequestContext;
use crate::handlers::error::{ApiError, Result};
use crate::render::{Filter, Negotiated};

const AT_ONCE: usize = 8;
/// The parameters that say which state a read is about, and how it is delivered.
pub const POSITION: &[&str] = &[
    "resourceVersion",
    "resourceVersionMatch",
    "limit",
    "continue",
    "watch",
    "sendInitialEvents",
    "allowWatchBookmarks",
    "timeoutSeconds",
];

/// A namespace, or one name in it.
pub struct Part {
    namespace: String,
    name: Option<String>,
}

impl Part {
    pub fn namespace(namespace: &str) -> Self {
        let namespace = namespace.to_owned();
        Self {
            namespace,
            name: None,
        }
    }

    pub fn object(object: &Object) -> Self {
        let name = Some(object.name().to_owned());
        Self {
            name,
            ..Self::namespace(object.namespace())
        }
    }

    /// One key that is unlikely to exist, for the sake of the list around it.
    pub fn nothing(namespace: &str) -> Self {
        let name = Some(PROBE_NAME.to_owned());
        Self {
            name,
            ..Self::namespace(namespace)
        }
    }
}

/// Lists each part as the caller, at `version` or else at that of the first.
pub async fn gather(
    request: &RequestContext,
    plan: &Plan,
    negotiated: &Negotiated,
    parts: Vec<Part>,
    version: Option<u64>,
) -> Result<Vec<Reply>> {
    let base = (request.query.without(POSITION)).with("labelSelector", &plan.stored_selector());
    let list = |part: Part, version: Option<u64>| {
        let mut query = version.map_or(base.clone(), |version| base.at_exactly(version));
        if let Some(name) = &part.name {
            query = query.with_field_term(&name_selector(name));
        }
        let mut outgoing = request.negotiated(negotiated, &query);
        let query = outgoing.path.split_once('?').map_or("", |(_, query)| query);
        outgoing.path = format!(
            "{}?{query}",
            request.info.resource.path(&part.namespace, "")
        );
        async move { Ok::<_, ApiError>(request.fetch(outgoing).await?.success()?) }
    };
    let (mut parts, mut replies, mut version) = (parts.into_iter(), Vec::new(), version);
    if version.is_none()
        && let Some(first) = parts.next()
    {
        let reply = list(first, None).await?;
        version = Some(reply.list()?.meta.version);
        replies.push(reply);
    }
    let rest = futures::stream::iter(parts).map(|part| list(part, version));
    replies.extend(rest.buffered(AT_ONCE).try_collect::<Vec<_>>().await?);
    Ok(replies)
}

/// Renders the events of a store as rows, for a Table watch that the apiserver cannot serve.
pub struct Rows {
    request: RequestContext,
    filter: Filter,
    has_sent_columns: bool,
}

impl Rows {
    pub fn new(request: &RequestContext, plan: &Plan) -> Result<Self> {
        Ok(Self {
            request: request.clone(),
            filter: Filter::new(plan, request.negotiate(plan)?),
            has_sent_columns: false,
        })
    }

    pub async fn write_event(
        &mut self,
        out: &mut Vec<u8>,
        kind: EventType,
        object: &Object,
        version: u64,
        namespaces: &Namespaces,
    ) -> Result<()> {
        let (filter, part) = (&self.filter, vec![Part::object(object)]);
        // What leaves a watch is shown as it was just before.
        let then = version - u64::from(kind == EventType::Deleted);
        for reply in gather(
            &self.request,
            &filter.plan,
            filter.negotiated(),
            part,
            Some(then),
        )
        .await?
        {
            let table = reply.list()?;
            let mut rows = Vec::new();
            for row in &table.items {
                if let Some(rendered) = filter.object_of_row(row)? {
                    let rendered = rendered.at_version(object.version())?;
                    rows.push(filter.row(row, &rendered, namespaces)?);
                }
            }
            let meta = ListMeta {
                version: object.version(),
                ..ListMeta::default()
            };
            let mut table = table.rebuild(&meta, &rows)?;
            if std::mem::replace(&mut self.has_sent_columns, true) {
                table = json::with_member(&table, "columnDefinitions", Some(b"null"))?;
            }
            let object = table.trim_ascii_end().to_vec().into();
            Frame { kind, object }.write(out, Encoding::Json);
        }
        Ok(())
    }
}
