//! Reading and changing the objects that wait for initializers.
//!
//! Every change is made from a fresh read and states the version that it read. So any number of
//! replicas may do the same work at once, and none needs to lead or to remember anything.

mod birth;
mod controller;
mod owners;

use http::{Method, StatusCode};
use jiff::Timestamp;
use kubeveil_filters::initializers::{Marks, PendingObject, UNINITIALIZED};
use serde_json::{Value, json};

pub use controller::InitializerController;
pub use owners::BACK_OFF;

use crate::controllers::api::Api;
use crate::controllers::{ControllerError, Result};
use crate::request::{Query, Resource, View};
use crate::upstream::{JSON, MERGE_PATCH, Upstream, UpstreamRequest};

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
        let object = Api(upstream).get(&self.path()).await?.map(|it| it.0);
        Ok(object.and_then(|it| PendingObject::of(&it).map(|waiting| (it, waiting))))
    }

    /// Whether `object` was still as it had been read, and so now has these marks.
    async fn mark(self, upstream: &Upstream, object: &Value, marks: &Marks) -> Result<bool> {
        let outgoing = UpstreamRequest::new(Method::PATCH, self.path() + "?fieldManager=kubeveil");
        let patch = marks.patch(object).to_string();
        won(upstream, outgoing.body(MERGE_PATCH, patch)).await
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
        _ => Ok(reply.success().map(|_| true)?),
    }
}

fn contended(object_ref: ObjectRef<'_>) -> ControllerError {
    let ObjectRef { resource, name, .. } = object_ref;
    ControllerError::Contended(format!("{} {name:?}", resource.name()))
}

/// Gives a hidden object the marks that `change` makes of its own, and returns those. `None` if
/// there is no such object, or if `change` leaves it alone.
pub async fn amend(
    upstream: &Upstream,
    object_ref: ObjectRef<'_>,
    change: impl Fn(&Marks) -> Option<Marks>,
) -> Result<Option<Marks>> {
    for _ in 0..MAX_ROUNDS {
        let Some((object, waiting)) = object_ref.read(upstream).await? else {
            return Ok(None);
        };
        let Some(marks) = change(&waiting.marks) else {
            return Ok(None);
        };
        if object_ref.mark(upstream, &object, &marks).await? {
            return Ok(Some(marks));
        }
    }
    Err(contended(object_ref))
}

/// Completes `initializer` on one object, which releases it if no other is left. Returns the marks
/// that remain, or `None` if the object is gone or does not wait for `initializer`.
pub async fn complete(
    upstream: &Upstream,
    object_ref: ObjectRef<'_>,
    initializer: &str,
) -> Result<Option<Marks>> {
    amend(upstream, object_ref, |marks| {
        let waits = marks.pending.iter().any(|name| name == initializer);
        waits.then(|| marks.without(initializer, Timestamp::now()))
    })
    .await
}

/// Shows `visit` the metadata of each hidden object in `namespace` (empty for all).
pub async fn list_hidden(
    upstream: &Upstream,
    resource: &Resource,
    namespace: &str,
    mut visit: impl FnMut(&Value, PendingObject),
) -> Result<()> {
    let first = (Query::default().with("labelSelector", UNINITIALIZED)).with("limit", PAGE);
    let mut query = first.clone();
    loop {
        let outgoing = UpstreamRequest::get(query.on(&resource.path(namespace, "")))
            .accept_view(View::MetadataList);
        let list: Value = upstream.fetch_own(outgoing).await?.success()?.json()?;
        for object in list["items"].as_array().into_iter().flatten() {
            if let Some(waiting) = PendingObject::of(object) {
                visit(object, waiting);
            }
        }
        match list["metadata"]["continue"].as_str().unwrap_or("") {
            "" => return Ok(()),
            token => query = first.with("continue", token),
        }
    }
}
