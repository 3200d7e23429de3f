//! A PUT or a patch of an object that exists, or of one of its subresources.

use http::StatusCode;
use jiff::Timestamp;
use kubeveil_filters::initializers::{Fault, Marks, PENDING, keep_released, revise_pending};
use kubeveil_filters::{Manifest, is_housekeeping};
use serde_json::Value;

use super::{WriteRequest, denied, is_dry_run, may_initialize, place, refuse, start_over};
use crate::call::RequestContext;
use crate::error::{ApiError, Result};
use crate::identity::Attributes;
use crate::initializers::{MERGE_PATCH, settle};
use crate::upstream::{JSON, Reply};

pub(super) async fn send(draft: &mut WriteRequest<'_>) -> Result<Reply> {
    let call = draft.call;
    let stored = draft.stored().await?;
    let Some(manifest @ Manifest::Json(object)) = stored.as_ref().map(|it| &it.manifest) else {
        // For the apiserver's 404. Sent for real, the write might meet an object just made.
        let ask = draft.with_body(draft.ask(&call.query.with("dryRun", "All")));
        let reply = call.fetch(ask).await?;
        return Ok(match reply.status.is_success() {
            true => start_over(draft),
            false => reply,
        });
    };
    match Marks::of(manifest) {
        Some(marks) => to_pending(draft, manifest, object, &marks).await,
        None if call.target.carries_object() => to_released(draft, manifest, object).await,
        None => draft.send().await,
    }
}

async fn to_released(
    draft: &mut WriteRequest<'_>,
    stored: &Manifest,
    object: &Value,
) -> Result<Reply> {
    let call = draft.call;
    let has_own_uid = (draft.payload()?.manifest()).is_some_and(|it| !it.uid().is_empty());
    match keep_released(draft.payload_mut()?, object) {
        Ok(is_pinned) => draft.added_precondition |= is_pinned,
        Err(fault) => {
            call.require(&Attributes::to(&call.target)).await?;
            return Err(refuse(call, stored, fault));
        }
    }
    let reply = draft.send().await?;
    // Each kind of write fails in its own way on a uid that is not the object's.
    let is_replaced = matches!(
        reply.status,
        StatusCode::CONFLICT | StatusCode::UNPROCESSABLE_ENTITY
    ) && !has_own_uid
        && draft
            .read()
            .await?
            .is_none_or(|now| now.manifest.uid() != stored.uid());
    Ok(if is_replaced {
        start_over(draft)
    } else {
        reply
    })
}

async fn to_pending(
    draft: &mut WriteRequest<'_>,
    stored: &Manifest,
    object: &Value,
    old: &Marks,
) -> Result<Reply> {
    let (call, target) = (draft.call, &draft.call.target);
    call.require(&Attributes::to(target)).await?;
    let is_initializer = may_initialize(call, &target.name).await?;
    if !target.carries_object() {
        return match is_initializer {
            true => draft.send().await,
            false => Err(not_an_initializer(call)),
        };
    }
    let (is_apply, is_main) = (draft.is_apply(), target.subresource.is_empty());
    let keeps_marks = is_apply || !is_main;
    let revision = match revise_pending(
        draft.payload_mut()?,
        object,
        old,
        keeps_marks,
        Timestamp::now(),
    ) {
        Err(Fault::Invalid(_)) if !is_initializer => return Err(not_an_initializer(call)),
        revised => revised.map_err(|fault| refuse(call, stored, fault))?,
    };
    draft.added_precondition = true;
    let moves = revision.marks != *old;

    if !is_initializer {
        if moves || revision.touches_label {
            return Err(not_an_initializer(call));
        }
        // Only the apiserver knows what a patch, the defaults and the webhooks make of the object.
        let outcome = draft.dry_run().await?;
        if !outcome.status.is_success() {
            return Ok(outcome);
        }
        if !is_housekeeping(object, &outcome.json()?) {
            return Err(not_an_initializer(call));
        }
    } else if moves && !is_main {
        draft.warn("initializers cannot be changed through a subresource".to_owned());
    } else if revision.touches_label && revision.marks.hide() {
        draft.warn(format!(
            "the object stays uninitialized while the annotation {PENDING} names an initializer"
        ));
    }
    if !moves || !is_main {
        return draft.send().await;
    }

    let reply = match is_apply && !is_dry_run(call) {
        true => apply_then_mark(draft, &revision.marks).await?,
        false => draft.send().await?,
    };
    if reply.status.is_success() && !is_dry_run(call) {
        if revision.marks.failure.is_some() {
            settle(&call.proxy, place(call)).await;
        } else if !revision.marks.hide() {
            call.proxy.metrics.count_filter("initializers", "released");
        }
    }
    Ok(reply)
}

fn not_an_initializer(call: &RequestContext) -> ApiError {
    denied(call, &call.target.name, "update to uninitialized resource")
}

/// An apply can neither remove a field that another manager owns nor change it without force. So
/// the marks follow in a patch of their own, after the content that they vouch for.
async fn apply_then_mark(draft: &WriteRequest<'_>, marks: &Marks) -> Result<Reply> {
    let call = draft.call;
    let applied = call
        .fetch(draft.with_body(call.ask(&call.query).accept(JSON)))
        .await?;
    if !applied.status.is_success() {
        return Ok(applied);
    }
    let patch = marks.patch(&applied.json()?).to_string();
    let ask = draft.ask(&call.query.without(&["force"]));
    call.fetch(ask.body(MERGE_PATCH, patch)).await
}
