//! A write that makes an object: a POST, or a PUT or an apply of a name that is free.

use http::StatusCode;
use kubeveil_filters::Manifest;
use kubeveil_filters::initializers::{
    NewObject, carries_marks, drop_inherited_marks, mark_new, own_list, selects_namespaces,
};
use tokio::time::Instant;

use super::{FollowUp, WriteRequest, denied, is_dry_run, may_initialize, refuse, wait};
use crate::base::request::{Verb, View};
use crate::cacher::Cacher;
use crate::client::Reply;
use crate::controllers::initializers::CREATE_ONLY;
use crate::handlers::context::RequestContext;
use crate::handlers::error::Result;

/// The first minor version in which scheduling gates are on.
const GATES_FROM: u32 = 27;

pub struct Pending {
    started: Instant,
    /// Whether the reply waits for the object's release.
    blocks: bool,
}

pub(super) async fn admit(write: &mut WriteRequest<'_>) -> Result<FollowUp> {
    let (request, built_in, started) = (write.request, write.built_in_initializer, Instant::now());
    let cacher = &write.handler.cacher;
    let is_pinned = request.info.verb != Verb::Create && !is_dry_run(request);
    write.added_precondition |= is_pinned;
    // The apiserver refuses a JSON patch here.
    let Some(object) = write.payload_mut()?.manifest_mut() else {
        return Ok(FollowUp::None);
    };
    drop_inherited_marks(request.resource(), object)?;
    let mut pending = initializers_of(cacher, request, object).await?;
    if let Some(first) = built_in {
        pending.retain(|name| name != first);
        pending.insert(0, first.to_owned());
    }
    let (is_pending, has_controller) = (!pending.is_empty(), object.has_controller());
    let lacks_gates = (1..GATES_FROM).contains(&request.upstream.minor_version());
    mark_new(
        object,
        pending,
        request.resource() == "pods" && !lacks_gates,
    )?;
    if is_pinned {
        object.set_resource_version(CREATE_ONLY)?;
    }
    if !is_pending || is_dry_run(request) {
        return Ok(FollowUp::None);
    }
    // A controller that waited would have no worker left for its other objects.
    let blocks = !request.query.is_true("includeUninitialized") && !has_controller;
    // The rows of a Table need not say which object they are about.
    write.needs_json_reply = blocks && request.accept.understood().any(|it| it.view == View::Table);
    Ok(FollowUp::Create(Pending { started, blocks }))
}

impl Pending {
    pub(super) async fn finish(
        self,
        write: &mut WriteRequest<'_>,
        mut created: Reply,
    ) -> Result<Reply> {
        let (request, handler) = (write.request, write.handler);
        handler.metrics.count_filter("initializers", "marked");
        handler.initializers.watch(&request.info.resource);
        if self.blocks {
            return wait::until_released(write, created, self.started).await;
        }
        if request.query.is_true("includeUninitialized") {
            created.status = StatusCode::ACCEPTED;
        }
        Ok(created)
    }
}

async fn initializers_of(
    cacher: &Cacher,
    request: &RequestContext,
    object: &Manifest,
) -> Result<Vec<String>> {
    if carries_marks(object) {
        if !may_initialize(request, object.name()).await? {
            return Err(denied(request, "", "create with initializers"));
        }
        if let Some(list) =
            own_list(object).map_err(|cause| refuse(request, object, cause.into()))?
        {
            return Ok(list);
        }
    }
    let (config, resource) = (request.rules.config(), request.resource());
    let name = &request.info.namespace;
    // Read afresh: a namespace is often labelled just before its first object is made.
    let namespace = match selects_namespaces(config, resource) && !name.is_empty() {
        true => cacher.fetch_namespace(name).await?,
        false => None,
    };
    let newcomer = NewObject {
        resource,
        namespace: name,
        namespace_labels: namespace.as_ref().map(|it| it.labels()),
        object,
    };
    Ok(newcomer.initializers(config))
}
