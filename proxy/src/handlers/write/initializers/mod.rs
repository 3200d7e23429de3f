//! The last filter of a write: marking a new object, and guarding the marks of one that exists.

mod create;
mod update;
mod wait;

use kubeveil_filters::initializers::{
    Fault, Marks, UNINITIALIZED, carries_marks, may_have_pending_owner,
};
use kubeveil_filters::{Cause, Manifest};

use super::errors::{conflict, invalid};
use super::request::{WriteRequest, is_dry_run};
use crate::auth::Attributes;
use crate::controllers::initializers::{ObjectRef, list_hidden};
use crate::handlers::context::RequestContext;
use crate::handlers::error::{ApiError, Result};
use crate::handlers::new_object::{check_owner, needs_initialize};
use crate::request::Verb;
use crate::upstream::Reply;

/// What is left to do once the apiserver has answered.
pub(super) enum FollowUp {
    None,
    /// A pending object is created.
    Create(create::Pending),
    /// The object is updated, and is not pending.
    Update {
        uid: String,
    },
    /// An initializer gives the object these marks.
    Mark(Marks),
    /// The write is sent as a dry run, since its object was not found.
    Missing,
    Delete,
}

pub(super) async fn admit(write: &mut WriteRequest<'_>) -> Result<FollowUp> {
    let (request, info) = (write.request, &write.request.info);
    if is_binding(request) && request.rules.of("pods").has_initializers() {
        return admit_binding(write).map(|()| FollowUp::None);
    }
    // The controller manager sees pending workloads. It would start their pods, or adopt running
    // ones, which a refusal of the workload would then delete.
    if info.subresource.is_empty()
        && may_have_pending_owner(request.rules.config(), request.resource())
        && (info.verb == Verb::Create
            || (info.verb == Verb::Patch && write.mentions("ownerReferences")))
    {
        let (controller, place) = (
            &write.handler.initializers,
            (request.resource(), &*info.namespace),
        );
        if let Some(object) = write.payload()?.manifest() {
            Box::pin(check_owner(controller, &request.rules, place, object)).await?;
        }
    }
    match info.verb {
        _ if !request.resource_rules().has_initializers() => Ok(FollowUp::None),
        // A POST creates a custom resource even if its path ends in a name.
        Verb::Create if info.subresource.is_empty() => Box::pin(create::admit(write)).await,
        Verb::Update | Verb::Patch if !info.name.is_empty() => match write.creates().await? {
            true => Box::pin(create::admit(write)).await,
            false => Box::pin(update::admit(write)).await,
        },
        Verb::Delete | Verb::DeleteCollection => Ok(FollowUp::Delete),
        _ => Ok(FollowUp::None),
    }
}

/// The reply for the client. That of a create may wait until its object is released.
pub(super) async fn await_release(
    write: &mut WriteRequest<'_>,
    follow_up: FollowUp,
    reply: Reply,
) -> Result<Reply> {
    match follow_up {
        FollowUp::Update { uid } => Box::pin(update::check_uid(write, &uid, reply)).await,
        _ if !reply.status.is_success() => Ok(reply),
        FollowUp::Missing => Err(start_over(write)),
        _ if is_dry_run(write.request) => Ok(reply),
        FollowUp::Create(pending) => Box::pin(pending.finish(write, reply)).await,
        FollowUp::Mark(marks) => Box::pin(update::finish_marking(write, &marks, reply)).await,
        FollowUp::Delete => {
            Box::pin(unhide_deleted(write, &reply)).await;
            Ok(reply)
        }
        FollowUp::None => Ok(reply),
    }
}

fn is_binding(request: &RequestContext) -> bool {
    request.info.verb == Verb::Create
        && matches!(
            (request.resource(), request.info.subresource.as_str()),
            ("bindings", "") | ("pods", "binding")
        )
}

/// The apiserver copies a Binding's annotations, and in some versions its labels, to the pod.
fn admit_binding(write: &mut WriteRequest<'_>) -> Result<()> {
    let request = write.request;
    if let Some(binding) = write.payload_mut()?.manifest_mut() {
        if carries_marks(binding) {
            let why = "a Binding may not carry the marks of initializers";
            let cause = Cause::invalid_value("metadata", "kubeveil.io/", why);
            return Err(refuse(request, binding, cause.into()));
        }
        binding.set_label(UNINITIALIZED, None)?;
    }
    Ok(())
}

/// The controller would get to it in a moment. But whoever deletes and then lists, as the namespace
/// controller does, would take an object that a finalizer holds for gone.
async fn unhide_deleted(write: &WriteRequest<'_>, reply: &Reply) {
    let (request, info, controller) = (
        write.request,
        &write.request.info,
        &write.handler.initializers,
    );
    if memchr::memmem::find(&reply.body, UNINITIALIZED.as_bytes()).is_none() {
        return;
    }
    if info.verb == Verb::Delete {
        return controller.settle(object_ref(request)).await;
    }
    let mut remaining = Vec::new();
    let listed = list_hidden(
        &request.upstream,
        &info.resource,
        &info.namespace,
        |it, _| {
            if !it["metadata"]["deletionTimestamp"].is_null() {
                remaining.push(it.clone());
            }
        },
    );
    if let Err(error) = listed.await {
        tracing::warn!("cannot un-hide deleted {}: {error}", request.resource());
    }
    for object in &remaining {
        controller
            .settle(ObjectRef::of(&info.resource, object))
            .await;
    }
}

fn object_ref(request: &RequestContext) -> ObjectRef<'_> {
    ObjectRef {
        resource: &request.info.resource,
        namespace: &request.info.namespace,
        name: &request.info.name,
    }
}

/// Whether the caller holds the verb `initialize` on the object `name`.
async fn may_initialize(request: &RequestContext, name: &str) -> Result<bool> {
    let attributes = Attributes {
        verb: "initialize",
        subresource: "",
        name,
        ..Attributes::to(&request.info)
    };
    request.may(&attributes).await
}

fn denied(request: &RequestContext, name: &str, what: &str) -> ApiError {
    ApiError::Denied(
        "initializers",
        needs_initialize(request.resource(), name, what),
    )
}

/// The object is no longer the one that was judged, so the write starts over.
fn start_over(write: &mut WriteRequest<'_>) -> ApiError {
    write.added_precondition = true;
    conflict(write.request).into()
}

fn refuse(request: &RequestContext, object: &Manifest, fault: Fault) -> ApiError {
    match fault {
        Fault::Invalid(cause) => invalid(request, "initializers", object, cause),
        Fault::Stale => conflict(request).into(),
        Fault::Manifest(error) => error.into(),
    }
}
