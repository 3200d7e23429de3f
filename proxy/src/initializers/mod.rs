//! The upkeep of pending objects, with the proxy's own identity.
//!
//! Every change is made from a fresh read and states the version that it read. So any number of
//! replicas may do the same work at once, and none needs to lead or to remember anything.

mod discovery;
mod follow;
mod metrics;

use http::{Method, StatusCode};
use jiff::Timestamp;
use kubeveil_filters::initializers::{Marks, PendingObject, ReconcileAction, UNINITIALIZED};
use serde_json::{Value, json};

pub use discovery::{Watchable, watchable};
pub use follow::{Followed, follow, keep_up};
pub use metrics::Metrics;

use crate::error::{ApiError, Result};
use crate::proxy::Proxy;
use crate::request::{Query, Resource};
use crate::upstream::{JSON, Upstream, UpstreamRequest};

pub const MERGE_PATCH: &str = "application/merge-patch+json";
/// No object has this version, and a PUT or an apply that creates ignores it. So a write that
/// states it can only create.
pub const CREATE_ONLY: &str = "1";
/// How often one object is read and written before others get their turn.
const MAX_ROUNDS: usize = 8;
const PAGE: &str = "500";

/// Where an object is.
#[derive(Clone, Copy)]
pub struct ObjectRef<'a> {
    pub resource: &'a Resource,
    /// Empty if it is cluster-scoped.
    pub namespace: &'a str,
    pub name: &'a str,
}

impl<'a> ObjectRef<'a> {
    pub fn of(resource: &'a Resource, object: &'a Value) -> Self {
        let text = |key: &str| object["metadata"][key].as_str().unwrap_or("");
        Self {
            resource,
            namespace: text("namespace"),
            name: text("name"),
        }
    }

    fn path(self) -> String {
        self.resource.path(self.namespace, self.name)
    }

    /// The object, if it is there and hidden.
    pub async fn read(self, upstream: &Upstream) -> Result<Option<(Value, PendingObject)>> {
        let Some(reply) = upstream
            .fetch_own(UpstreamRequest::get(self.path()))
            .await?
            .found()?
        else {
            return Ok(None);
        };
        let object = reply.json()?;
        Ok(PendingObject::of(&object).map(|waiting| (object, waiting)))
    }

    /// Whether `object` was still as it had been read, and so now has these marks.
    async fn mark(self, upstream: &Upstream, object: &Value, marks: &Marks) -> Result<bool> {
        let ask = UpstreamRequest::new(Method::PATCH, self.path() + "?fieldManager=kubeveil");
        won(
            upstream,
            ask.body(MERGE_PATCH, marks.patch(object).to_string()),
        )
        .await
    }

    /// Whether `object` was still as it had been read, and so is now deleted.
    async fn delete(self, upstream: &Upstream, object: &Value) -> Result<bool> {
        won(upstream, delete_unchanged(&self.path(), object)).await
    }
}

/// A delete that fails if `object` has changed since it was read.
pub fn delete_unchanged(path: &str, object: &Value) -> UpstreamRequest {
    let metadata = &object["metadata"];
    let options = json!({
        "propagationPolicy": "Background",
        "preconditions": {"uid": metadata["uid"], "resourceVersion": metadata["resourceVersion"]},
    });
    UpstreamRequest::new(Method::DELETE, path).body(JSON, options.to_string())
}

async fn won(upstream: &Upstream, write: UpstreamRequest) -> Result<bool> {
    let reply = upstream.fetch_own(write).await?;
    match reply.status {
        StatusCode::CONFLICT | StatusCode::NOT_FOUND => Ok(false),
        _ => reply.success().map(|_| true),
    }
}

fn contended(place: ObjectRef<'_>) -> ApiError {
    let (resource, name) = (place.resource.name(), place.name);
    ApiError::Unavailable(format!("{resource} {name:?} keeps changing"))
}

/// Gives a hidden object the marks that `change` makes of its own, and returns those. `None` if
/// there is no such object, or if `change` leaves it alone.
pub async fn amend(
    upstream: &Upstream,
    place: ObjectRef<'_>,
    change: impl Fn(&Marks) -> Option<Marks>,
) -> Result<Option<Marks>> {
    for _ in 0..MAX_ROUNDS {
        let Some((object, waiting)) = place.read(upstream).await? else {
            return Ok(None);
        };
        let Some(marks) = change(&waiting.marks) else {
            return Ok(None);
        };
        if place.mark(upstream, &object, &marks).await? {
            return Ok(Some(marks));
        }
    }
    Err(contended(place))
}

/// Completes `initializer` on one object, which releases it if no other is left. Returns the marks
/// that remain, or `None` if the object is gone or does not wait for `initializer`.
pub async fn complete(
    upstream: &Upstream,
    place: ObjectRef<'_>,
    initializer: &str,
) -> Result<Option<Marks>> {
    amend(upstream, place, |marks| {
        let waits = marks.pending.iter().any(|name| name == initializer);
        waits.then(|| marks.without(initializer, Timestamp::now()))
    })
    .await
}

/// Does all that is due for one object. A failure is only logged: the next round tries again.
pub async fn settle(proxy: &Proxy, place: ObjectRef<'_>) {
    if let Err(error) = reconcile_until_done(proxy, place).await {
        proxy.metrics.count_filter("initializers", "upkeep-failed");
        tracing::warn!("cannot keep up {}: {}", place.path(), error.status());
    }
}

async fn reconcile_until_done(proxy: &Proxy, place: ObjectRef<'_>) -> Result<()> {
    let (upstream, resource) = (&proxy.upstream, place.resource.name());
    for _ in 0..MAX_ROUNDS {
        let Some((object, waiting)) = place.read(upstream).await? else {
            return Ok(());
        };
        let rules = proxy.rules();
        match waiting.next_action(rules.config(), resource, Timestamp::now()) {
            None => return Ok(()),
            Some(ReconcileAction::Unhide) => {
                if place.mark(upstream, &object, &Marks::default()).await? {
                    proxy.metrics.count_filter("initializers", "unhidden");
                }
            }
            Some(ReconcileAction::Delete) => {
                if place.delete(upstream, &object).await? {
                    proxy.metrics.count_filter("initializers", "deleted");
                }
            }
            Some(ReconcileAction::TimeOut(name, marks)) => {
                if place.mark(upstream, &object, &marks).await? {
                    tracing::warn!("the initializer {name} timed out on {}", place.path());
                    let metrics = &proxy.metrics.initializers;
                    metrics.count_timeout(&rules, &name, marks.failure.is_some());
                }
            }
        }
    }
    Err(contended(place))
}

fn hidden_only() -> Query {
    Query::default().with("labelSelector", UNINITIALIZED)
}

/// Shows `visit` the metadata of each hidden object in `namespace` (empty for all), and returns the
/// list's version. Unless `is_fresh`, the apiserver may answer from its cache.
pub async fn list_hidden(
    upstream: &Upstream,
    resource: &Resource,
    namespace: &str,
    is_fresh: bool,
    mut visit: impl FnMut(&Value, PendingObject),
) -> Result<String> {
    let paged = hidden_only().with("limit", PAGE);
    let mut query = paged.with("resourceVersion", if is_fresh { "" } else { "0" });
    loop {
        let ask = UpstreamRequest::get(query.on(&resource.path(namespace, ""))).accept(
            "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json",
        );
        let list: Value = upstream.fetch_own(ask).await?.success()?.json()?;
        for object in list["items"].as_array().into_iter().flatten() {
            if let Some(waiting) = PendingObject::of(object) {
                visit(object, waiting);
            }
        }
        let text = |key: &str| list["metadata"][key].as_str().unwrap_or("");
        match text("continue") {
            "" => return Ok(text("resourceVersion").to_owned()),
            token => query = paged.with("continue", token),
        }
    }
}
