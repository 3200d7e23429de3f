//! Auto-provision: making the missing namespace of a create.

use std::time::Duration;

use http::{Method, StatusCode};
use kubeveil_cache::Object;
use kubeveil_filters::Status;
use kubeveil_filters::initializers::UNINITIALIZED;
use kubeveil_filters::profiles::{Live, STATUS};
use serde_json::json;

use super::draft::{WriteRequest, is_dry_run};
use super::{initializers, profiles};
use crate::backoff::Backoff;
use crate::call::RequestContext;
use crate::error::{ApiError, Result};
use crate::identity::{Attributes, Caller};
use crate::request::{Accept, Query, RequestInfo, Resource, Verb};
use crate::upstream::{JSON, UpstreamRequest};

/// Long enough for another replica to take over the Lease, and shorter than a client's own limit.
const PATIENCE: Duration = Duration::from_secs(25);

fn is_automatic(call: &RequestContext) -> bool {
    let names = &call.rules.config().namespaces.auto_provision;
    names.allow(&call.target.namespace) && call.target.subresource.is_empty()
}

/// Returns whether the namespace now exists. `call` is a create that its caller may send.
pub(super) async fn make_namespace(call: &RequestContext) -> Result<bool> {
    // A PUT or an apply that creates needs this verb besides its own.
    let create = Attributes {
        verb: "create",
        ..Attributes::to(&call.target)
    };
    if !is_automatic(call) || is_dry_run(call) || !call.may(&create).await? {
        return Ok(false);
    }
    let name = &call.target.namespace;
    let own = own_create(call)?;
    let object = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}});
    let mut draft = WriteRequest::new(&own, object.to_string().into(), None);
    profiles::admit_new(&mut draft, call).await?;
    let reply = initializers::send(&mut draft).await?;
    match reply.status {
        // Another create was first.
        StatusCode::CONFLICT => {}
        status if status.is_success() => {
            call.proxy.metrics.count_filter("lifecycle", "provisioned")
        }
        _ => {
            let why = format!("it may not make the namespace {name}: {}", reply.failure());
            return Err(ApiError::Unavailable(why));
        }
    }
    match unfinished(call).await? {
        None => Ok(true),
        Some(status) => {
            let why = format!("the namespace {name} was made, but is not ready yet: {status}");
            Err(Status::new(504, "Timeout", why).into())
        }
    }
}

/// The proxy's own create of a Namespace, which does not block.
fn own_create(call: &RequestContext) -> Result<RequestContext> {
    let (resource, query) = (
        Resource::namespaces(),
        Query::new("includeUninitialized=true"),
    );
    let ask = UpstreamRequest::new(Method::POST, query.on(&resource.path("", ""))).body(JSON, "");
    let request = http::Request::post(&ask.path).body(());
    let (mut head, ()) =
        (request.map_err(|error| Status::bad_request(error.to_string()))?).into_parts();
    head.headers = ask.headers;
    let target = RequestInfo {
        verb: Verb::Create,
        resource,
        namespace: String::new(),
        name: String::new(),
        ..call.target.clone()
    };
    Ok(RequestContext {
        caller: Caller::own(),
        accept: Accept::of(&head.headers),
        head,
        target,
        query,
        ..call.clone()
    })
}

/// Lets a create that comes just after the one that made its namespace wait for the profile's
/// objects too. It is never refused for that, since those objects may be waiting for it.
pub(super) async fn await_objects(call: &RequestContext, namespace: &Object) {
    if namespace.labels().get(UNINITIALIZED).is_some()
        && is_automatic(call)
        && call
            .may(&Attributes::to(&call.target))
            .await
            .unwrap_or(false)
    {
        let _ = Box::pin(unfinished(call)).await;
    }
}

/// Waits until the profiles have finished the namespace. Returns their status if they fail or
/// take too long.
async fn unfinished(call: &RequestContext) -> Result<Option<String>> {
    let path = Resource::namespaces().path("", &call.target.namespace);
    let patience = call.query.timeout().map_or(PATIENCE, |it| it.min(PATIENCE));
    let (started, mut backoff) = (
        std::time::Instant::now(),
        Backoff::up_to(Duration::from_secs(1)),
    );
    loop {
        let reply = call
            .proxy
            .upstream
            .fetch_own(UpstreamRequest::get(&path))
            .await?;
        let namespace: Live = reply.success()?.json()?;
        if !namespace.awaits_profiles() || !namespace.is_pending() {
            return Ok(None);
        }
        let statuses = namespace.metadata().statuses().unwrap_or_default();
        if statuses.values().any(|it| !it.error.is_empty()) || started.elapsed() > patience {
            return Ok(Some(namespace.annotation(STATUS).to_owned()));
        }
        backoff.pause().await;
    }
}
