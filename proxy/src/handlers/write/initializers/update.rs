//! A PUT or a patch of an object that exists, or of one of its subresources.

use http::StatusCode;
use http::header::CONTENT_TYPE;
use jiff::Timestamp;
use kubeveil_filters::initializers::{Fault, Marks, PENDING, keep_released, revise_pending};
use kubeveil_filters::{Manifest, is_housekeeping};
use serde_json::Value;

use super::{
    FollowUp, WriteRequest, denied, is_dry_run, may_initialize, object_ref, refuse, start_over,
};
use crate::handlers::context::RequestContext;
use crate::handlers::error::{ApiError, Result};
use crate::upstream::{MERGE_PATCH, Reply};

pub(super) async fn admit(write: &mut WriteRequest<'_>) -> Result<FollowUp> {
    let request = write.request;
    let stored = write.stored().await?;
    let Some(manifest @ Manifest::Json(object)) = stored.as_ref().map(|it| &it.manifest) else {
        // For the apiserver's 404. Sent for real, the write might meet an object just made.
        write.query = write.query.with("dryRun", "All");
        return Ok(FollowUp::Missing);
    };
    match Marks::of(manifest) {
        Some(marks) => to_pending(write, manifest, object, &marks).await,
        None if request.info.carries_object() => to_released(write, manifest, object),
        None => Ok(FollowUp::None),
    }
}

fn to_released(
    write: &mut WriteRequest<'_>,
    stored: &Manifest,
    object: &Value,
) -> Result<FollowUp> {
    let has_own_uid = (write.payload()?.manifest()).is_some_and(|it| !it.uid().is_empty());
    let is_pinned = keep_released(write.payload_mut()?, object);
    write.added_precondition |= is_pinned.map_err(|fault| refuse(write.request, stored, fault))?;
    let uid = stored.uid().to_owned();
    Ok(if has_own_uid {
        FollowUp::None
    } else {
        FollowUp::Update { uid }
    })
}

/// The write was tied to `uid`. Each kind of write fails in its own way if that has changed.
pub(super) async fn check_uid(
    write: &mut WriteRequest<'_>,
    uid: &str,
    reply: Reply,
) -> Result<Reply> {
    let may_be_replaced =
        [StatusCode::CONFLICT, StatusCode::UNPROCESSABLE_ENTITY].contains(&reply.status);
    match may_be_replaced
        && write
            .read()
            .await?
            .is_none_or(|now| now.manifest.uid() != uid)
    {
        true => Err(start_over(write)),
        false => Ok(reply),
    }
}

async fn to_pending(
    write: &mut WriteRequest<'_>,
    stored: &Manifest,
    object: &Value,
    old: &Marks,
) -> Result<FollowUp> {
    let (request, info) = (write.request, &write.request.info);

    let is_initializer = may_initialize(request, &info.name).await?;
    if !info.carries_object() {
        return match is_initializer {
            true => Ok(FollowUp::None),
            false => Err(not_an_initializer(request)),
        };
    }
    let (is_apply, is_main) = (write.is_apply(), info.subresource.is_empty());
    let keeps_marks = is_apply || !is_main;
    let revision = match revise_pending(
        write.payload_mut()?,
        object,
        old,
        keeps_marks,
        Timestamp::now(),
    ) {
        Err(Fault::Invalid(_)) if !is_initializer => return Err(not_an_initializer(request)),
        revised => revised.map_err(|fault| refuse(request, stored, fault))?,
    };
    write.added_precondition = true;
    let moves = revision.marks != *old;

    if !is_initializer {
        if moves || revision.touches_label {
            return Err(not_an_initializer(request));
        }
        // Only the apiserver knows what a patch, the defaults and the webhooks make of the object.
        let outcome = write.dry_run().await?.success()?;
        if !is_housekeeping(object, &outcome.json()?) {
            return Err(not_an_initializer(request));
        }
    } else if moves && !is_main {
        write.warn("initializers cannot be changed through a subresource".to_owned());
    } else if revision.touches_label && revision.marks.hide() {
        write.warn(format!(
            "the object stays uninitialized while the annotation {PENDING} names an initializer"
        ));
    }
    if !moves || !is_main {
        return Ok(FollowUp::None);
    }
    write.needs_json_reply = is_apply && !is_dry_run(request);
    Ok(FollowUp::Mark(revision.marks))
}

fn not_an_initializer(request: &RequestContext) -> ApiError {
    denied(
        request,
        &request.info.name,
        "update to uninitialized resource",
    )
}

pub(super) async fn finish_marking(
    write: &WriteRequest<'_>,
    marks: &Marks,
    mut reply: Reply,
) -> Result<Reply> {
    let (request, handler) = (write.request, write.handler);
    // An apply can neither remove a field that another manager owns nor change it without force.
    // So the marks follow in a patch of their own, after the content that they release.
    if write.is_apply() {
        let patch = marks.patch(&reply.json()?).to_string();
        let outgoing = write.to_upstream(&request.query.without(&["force"]));
        let marked = request.fetch(outgoing.body(MERGE_PATCH, patch)).await?;
        // The headers stay those of the apply, with its warnings.
        let Reply { headers, body, .. } = marked.success()?;
        (reply.headers).extend(
            headers
                .get(CONTENT_TYPE)
                .map(|it| (CONTENT_TYPE, it.clone())),
        );
        reply.body = body;
    }
    if marks.failure.is_some() {
        handler.initializers.settle(object_ref(request)).await;
    } else if !marks.hide() {
        handler
            .services
            .metrics
            .count_filter("initializers", "released");
    }
    Ok(reply)
}
