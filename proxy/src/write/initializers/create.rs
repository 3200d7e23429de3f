//! A write that makes an object: a POST, or a PUT or an apply of a name that is free.

use std::sync::atomic::Ordering;

use http::StatusCode;
use kubeveil_filters::Manifest;
use kubeveil_filters::initializers::{
    NewObject, carries_marks, mark_new, own_list, selects_namespaces,
};
use tokio::time::Instant;

use super::{WriteRequest, denied, is_dry_run, may_initialize, refuse, wait};
use crate::call::RequestContext;
use crate::error::Result;
use crate::identity::Attributes;
use crate::initializers::{CREATE_ONLY, follow};
use crate::read::namespaces;
use crate::request::{Verb, View};
use crate::upstream::{JSON, Reply};

/// The first minor version in which scheduling gates are on.
const GATES_FROM: u32 = 27;

pub(super) async fn send(draft: &mut WriteRequest<'_>) -> Result<Reply> {
    let (call, built_in, started) = (draft.call, draft.built_in_initializer, Instant::now());
    let is_pinned = call.target.verb != Verb::Create && !is_dry_run(call);
    draft.added_precondition |= is_pinned;
    // The apiserver refuses a JSON patch here.
    let Some(object) = draft.payload_mut()?.manifest_mut() else {
        return draft.send().await;
    };
    let mut pending = initializers_of(call, object).await?;
    if let Some(first) = built_in {
        pending.retain(|name| name != first);
        pending.insert(0, first.to_owned());
    }
    let (is_pending, has_controller) = (!pending.is_empty(), object.has_controller());
    let lacks_gates = (1..GATES_FROM).contains(&call.proxy.upstream_minor.load(Ordering::Relaxed));
    mark_new(object, pending, call.resource() == "pods" && !lacks_gates)?;
    if is_pinned {
        object.set_resource_version(CREATE_ONLY)?;
    }
    if !is_pending || is_dry_run(call) {
        return draft.send().await;
    }

    let is_aware = call.query.is_true("includeUninitialized");
    // A controller that waited would have no worker left for its other objects.
    let blocks = !is_aware && !has_controller;
    let mut ask = draft.ask(&call.query);
    // The rows of a Table need not say which object they are about.
    if blocks
        && call
            .accept
            .understood()
            .any(|offer| offer.view == View::Table)
    {
        ask = ask.accept(JSON);
    }
    let headers = ask.headers.clone();
    let mut reply = call.fetch(draft.with_body(ask)).await?;
    if !reply.status.is_success() {
        return Ok(reply);
    }
    call.proxy.metrics.count_filter("initializers", "marked");
    follow(&call.proxy, &call.target.resource);
    if blocks {
        return wait::until_released(draft, reply, &headers, started).await;
    }
    if is_aware {
        reply.status = StatusCode::ACCEPTED;
    }
    Ok(reply)
}

async fn initializers_of(call: &RequestContext, object: &Manifest) -> Result<Vec<String>> {
    if carries_marks(object) {
        call.require(&Attributes::to(&call.target)).await?;
        if !may_initialize(call, object.name()).await? {
            return Err(denied(call, "", "create with initializers"));
        }
        if let Some(list) = own_list(object).map_err(|cause| refuse(call, object, cause.into()))? {
            return Ok(list);
        }
    }
    let (config, resource) = (call.rules.config(), call.resource());
    let name = &call.target.namespace;
    // Read afresh: a namespace is often labelled just before its first object is made.
    let namespace = match selects_namespaces(config, resource) && !name.is_empty() {
        true => namespaces::look_up(&call.proxy, name).await?,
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
