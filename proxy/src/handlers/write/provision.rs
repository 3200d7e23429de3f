//! Auto-provision: making the missing namespace of a create.

use std::time::Duration;

use http::{Method, StatusCode};
use kubeveil_cache::Object;
use kubeveil_filters::Status;
use kubeveil_filters::initializers::UNINITIALIZED;
use kubeveil_filters::profiles::{Live, STATUS};
use serde_json::json;

use super::request::{WriteRequest, is_dry_run};
use super::{WriteHandler, initializers, profiles};
use crate::auth::{Attributes, Caller};
use crate::handlers::context::RequestContext;
use crate::handlers::error::{ApiError, Result};
use crate::memory::Charge;
use crate::request::{Accept, Query, RequestInfo, Resource, Verb};
use crate::tasks::backoff::Backoff;
use crate::upstream::{JSON, UpstreamRequest};

/// Long enough for another replica to take over the Lease, and shorter than a client's own limit.
const MAX_WAIT: Duration = Duration::from_secs(25);

fn is_automatic(request: &RequestContext) -> bool {
    let names = &request.rules.config().namespaces.auto_provision;
    names.allow(&request.info.namespace) && request.info.subresource.is_empty()
}

/// Returns whether the namespace now exists. `request` is a create that its caller may send.
pub(super) async fn make_namespace(
    handler: &WriteHandler,
    request: &RequestContext,
) -> Result<bool> {
    // A PUT or an apply that creates needs this verb besides its own.
    let create = Attributes {
        verb: "create",
        ..Attributes::to(&request.info)
    };
    if !is_automatic(request) || is_dry_run(request) || !request.may(&create).await? {
        return Ok(false);
    }
    let name = &request.info.namespace;
    let own = own_create(request)?;
    let object = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}});
    let mut parsed = Some(Charge::default());
    let mut write = WriteRequest::new(handler, &own, object.to_string().into(), None, &mut parsed);
    profiles::admit_new(&mut write, request).await?;
    let follow_up = initializers::admit(&mut write).await?;
    let reply = write.send().await?;
    let reply = initializers::await_release(&mut write, follow_up, reply).await?;
    match reply.status {
        // Another create was first.
        StatusCode::CONFLICT => {}
        status if status.is_success() => handler
            .services
            .metrics
            .count_filter("lifecycle", "provisioned"),
        _ => {
            let why = format!("it may not make the namespace {name}: {}", reply.failure());
            return Err(ApiError::Unavailable(why));
        }
    }
    match unfinished(request).await? {
        None => Ok(true),
        Some(status) => {
            let why = format!("the namespace {name} was made, but is not ready yet: {status}");
            Err(Status::new(504, "Timeout", why).into())
        }
    }
}

/// The proxy's own create of a Namespace, which does not block.
fn own_create(request: &RequestContext) -> Result<RequestContext> {
    let (resource, query) = (
        Resource::namespaces(),
        Query::new("includeUninitialized=true"),
    );
    let outgoing =
        UpstreamRequest::new(Method::POST, query.on(&resource.path("", ""))).body(JSON, "");
    let built = http::Request::post(&outgoing.path).body(());
    let (mut head, ()) =
        (built.map_err(|error| Status::bad_request(error.to_string()))?).into_parts();
    head.headers = outgoing.headers;
    let info = RequestInfo {
        verb: Verb::Create,
        resource,
        namespace: String::new(),
        name: String::new(),
        ..request.info.clone()
    };
    Ok(RequestContext {
        caller: Caller::own(),
        accept: Accept::of(&head.headers),
        head,
        info,
        query,
        ..request.clone()
    })
}

/// Lets a create that comes just after the one that made its namespace wait for the profile's
/// objects too. It is never refused for that, since those objects may be waiting for it.
pub(super) async fn await_objects(request: &RequestContext, namespace: &Object) {
    if namespace.labels().get(UNINITIALIZED).is_some()
        && is_automatic(request)
        && request
            .may(&Attributes::to(&request.info))
            .await
            .unwrap_or(false)
    {
        let _ = Box::pin(unfinished(request)).await;
    }
}

/// Waits until the profiles have finished the namespace. Returns their status if they fail or
/// take too long.
async fn unfinished(request: &RequestContext) -> Result<Option<String>> {
    let path = Resource::namespaces().path("", &request.info.namespace);
    let time_limit = request
        .query
        .timeout()
        .map_or(MAX_WAIT, |it| it.min(MAX_WAIT));
    let (started, mut backoff) = (
        std::time::Instant::now(),
        Backoff::up_to(Duration::from_secs(1)),
    );
    loop {
        let reply = request
            .upstream
            .fetch_own(UpstreamRequest::get(&path))
            .await?;
        let namespace: Live = reply.success()?.json()?;
        if !namespace.awaits_profiles() || !namespace.is_pending() {
            return Ok(None);
        }
        let statuses = namespace.metadata().statuses().unwrap_or_default();
        if statuses.values().any(|it| !it.error.is_empty()) || started.elapsed() > time_limit {
            return Ok(Some(namespace.annotation(STATUS).to_owned()));
        }
        backoff.pause().await;
    }
}
