//! A write that makes an object: a POST, or a PUT or an apply of a name that is free.

use http::StatusCode;
use kubeveil_filters::Manifest;
use kubeveil_filters::initializers::{
    carries_marks, drop_inherited_marks, mark_new, own_list, record_opt_out, take_opt_out,
};
use tokio::time::Instant;

use super::{FollowUp, WriteRequest, denied, is_dry_run, may_initialize, refuse, wait};
use crate::request::{Verb, View};

use crate::controllers::initializers::CREATE_ONLY;
use crate::handlers::context::RequestContext;
use crate::handlers::error::{ApiError, Result};
use crate::handlers::new_object;
use crate::upstream::Reply;

pub struct Pending {
    started: Instant,
    /// Whether the reply waits for the object's release.
    blocks: bool,
}

pub(super) async fn admit(write: &mut WriteRequest<'_>) -> Result<FollowUp> {
    let (request, built_in, started) = (write.request, write.built_in_initializer, Instant::now());
    let (handler, resource) = (write.handler, request.resource());
    let is_pinned = request.info.verb != Verb::Create && !is_dry_run(request);
    write.added_precondition |= is_pinned;
    // The apiserver refuses a JSON patch here.
    let Some(object) = write.payload_mut()?.manifest_mut() else {
        return Ok(FollowUp::None);
    };
    drop_inherited_marks(resource, object)?;
    take_opt_out(object)?;
    let own = allowed_list(request, object).await?;
    if handler.serves_webhooks && own.as_ref().is_some_and(Vec::is_empty) {
        record_opt_out(object)?;
    }
    let mut pending = match own {
        Some(list) => list,
        None => {
            new_object::by_rules(
                &handler.registry,
                &request.rules,
                resource,
                &request.info.namespace,
                object,
            )
            .await?
        }
    };
    if let Some(first) = built_in {
        pending.retain(|name| name != first);
        pending.insert(0, first.to_owned());
    }
    let (is_pending, has_controller) = (!pending.is_empty(), object.has_controller());
    if is_pending
        && let Some(cause) = handler
            .initializers
            .owners
            .recent_refusal(resource, object)
            .await
    {
        return Err(ApiError::Denied(
            "initializers",
            new_object::back_off(resource, object, &cause),
        ));
    }
    mark_new(object, pending, resource == "pods")?;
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
        handler
            .services
            .metrics
            .count_filter("initializers", "marked");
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

/// The list that `object` brings along, if its creator may.
async fn allowed_list(request: &RequestContext, object: &Manifest) -> Result<Option<Vec<String>>> {
    if !carries_marks(object) {
        return Ok(None);
    }
    if !may_initialize(request, object.name()).await? {
        return Err(denied(request, "", "create with initializers"));
    }
    own_list(object).map_err(|cause| refuse(request, object, cause.into()))
}
