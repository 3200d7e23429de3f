//! The last step of a write: marking a new object, and guarding the marks of one that exists.
//!
//! A body that is judged here is always sent on as it was read, never byte for byte. Otherwise a
//! key that occurs twice could show kubeveil one thing and the apiserver another.

mod create;
mod update;
mod wait;

use http::HeaderValue;
use http::header::CONTENT_TYPE;
use kubeveil_cache::wire::Encoding;
use kubeveil_filters::initializers::{Fault, UNINITIALIZED, carries_marks};
use kubeveil_filters::{Cause, Manifest, Status};

use super::draft::{WriteRequest, is_dry_run};
use super::errors::{conflict, invalid};
use crate::call::RequestContext;
use crate::error::{ApiError, Result};
use crate::identity::Attributes;
use crate::initializers::{ObjectRef, list_hidden, settle};
use crate::request::Verb;
use crate::upstream::{JSON, Reply};

/// Sends the write. The reply to a create may wait until its object is released.
pub(super) async fn send(draft: &mut WriteRequest<'_>) -> Result<Reply> {
    let (call, target) = (draft.call, &draft.call.target);
    if is_binding(call) && call.rules.of("pods").has_initializers() {
        return send_binding(draft).await;
    }
    if !call.resource_rules().has_initializers() {
        return draft.send().await;
    }
    match target.verb {
        // A POST creates a custom resource even if its path ends in a name.
        Verb::Create if target.subresource.is_empty() => Box::pin(create::send(draft)).await,
        Verb::Update | Verb::Patch if !target.name.is_empty() => match draft.creates().await? {
            true => Box::pin(create::send(draft)).await,
            false => Box::pin(update::send(draft)).await,
        },
        Verb::Delete | Verb::DeleteCollection => {
            let reply = draft.send().await?;
            Box::pin(unhide_deleted(call, &reply)).await;
            Ok(reply)
        }
        _ => draft.send().await,
    }
}

fn is_binding(call: &RequestContext) -> bool {
    call.target.verb == Verb::Create
        && matches!(
            (call.resource(), call.target.subresource.as_str()),
            ("bindings", "") | ("pods", "binding")
        )
}

/// The apiserver copies a Binding's annotations, and in some versions its labels, to the pod.
async fn send_binding(draft: &mut WriteRequest<'_>) -> Result<Reply> {
    let call = draft.call;
    if let Some(binding) = draft.payload_mut()?.manifest_mut() {
        if carries_marks(binding) {
            call.require(&Attributes::to(&call.target)).await?;
            let why = "a Binding may not carry the marks of initializers";
            let cause = Cause::invalid_value("metadata", "kubeveil.io/", why);
            return Err(refuse(call, binding, cause.into()));
        }
        binding.set_label(UNINITIALIZED, None)?;
    }
    draft.send().await
}

/// Upkeep would get to it in a moment. But whoever deletes and then lists, as the namespace
/// controller does, would take an object that a finalizer holds for gone.
async fn unhide_deleted(call: &RequestContext, reply: &Reply) {
    let (proxy, target) = (&call.proxy, &call.target);
    if !reply.status.is_success()
        || is_dry_run(call)
        || memchr::memmem::find(&reply.body, UNINITIALIZED.as_bytes()).is_none()
    {
        return;
    }
    if target.verb == Verb::Delete {
        return settle(proxy, place(call)).await;
    }
    let mut remaining = Vec::new();
    let listed = list_hidden(
        &proxy.upstream,
        &target.resource,
        &target.namespace,
        true,
        |it, _| {
            if !it["metadata"]["deletionTimestamp"].is_null() {
                remaining.push(it.clone());
            }
        },
    );
    if let Err(error) = listed.await {
        tracing::warn!(
            "cannot un-hide deleted {}: {}",
            call.resource(),
            error.status()
        );
    }
    for object in &remaining {
        settle(proxy, ObjectRef::of(&target.resource, object)).await;
    }
}

fn place(call: &RequestContext) -> ObjectRef<'_> {
    ObjectRef {
        resource: &call.target.resource,
        namespace: &call.target.namespace,
        name: &call.target.name,
    }
}

/// Whether the caller holds the verb `initialize` on the object `name`.
async fn may_initialize(call: &RequestContext, name: &str) -> Result<bool> {
    let access = Attributes {
        verb: "initialize",
        subresource: "",
        name,
        ..Attributes::to(&call.target)
    };
    call.may(&access).await
}

fn denied(call: &RequestContext, name: &str, what: &str) -> ApiError {
    call.proxy.metrics.count_filter("initializers", "refused");
    let why = format!("{what} denied: it needs the verb \"initialize\"");
    Status::forbidden(call.resource(), name, &why).into()
}

/// The object is no longer the one that was judged, so the write starts over.
fn start_over(draft: &mut WriteRequest<'_>) -> Reply {
    draft.added_precondition = true;
    Reply {
        status: http::StatusCode::CONFLICT,
        headers: [(CONTENT_TYPE, HeaderValue::from_static(JSON))]
            .into_iter()
            .collect(),
        body: conflict(draft.call).to_body(Encoding::Json).into(),
    }
}

fn refuse(call: &RequestContext, object: &Manifest, fault: Fault) -> ApiError {
    match fault {
        Fault::Invalid(cause) => invalid(call, "initializers", object, cause).into(),
        Fault::Stale => conflict(call).into(),
        Fault::Manifest(error) => error.into(),
    }
}
