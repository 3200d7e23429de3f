//! Writes: each filter may refuse or edit one, and then it goes to the apiserver as its caller's.
//! [`attempt`] shows the steps in order.

mod admission;
mod authorize;
mod delete_collection;
mod derived;
mod errors;
mod initializers;
mod lifecycle;
mod profiles;
mod provision;
mod request;

use std::sync::Arc;

use bytes::Bytes;
use http::header::WARNING;
use http::{Response, StatusCode};

use kubeveil_filters::{BadManifest, Plan};

pub use admission::KnownWriters;
pub(super) use admission::parsed_size;
pub use lifecycle::RecentDeletes;

use super::RequestContext;
use super::error::{ApiError, Result};
use crate::body::Body;
use crate::controllers::initializers::InitializerController;
use crate::namespaces::Namespaces;
use crate::render::{Filter, Negotiated};
use crate::request::Verb;
use crate::resource::{Need, Registry};
use crate::services::Services;
use crate::upstream::high_water::Shown;
use crate::upstream::{Reply, UpstreamError};
use request::WriteRequest;

/// The apiserver's own limit.
pub const MAX_BODY: usize = 3 << 20;
/// How often a write may lose to others before its client is told of a conflict.
const MAX_ATTEMPTS: usize = 64;

pub struct WriteHandler {
    pub services: Arc<Services>,
    pub registry: Arc<Registry>,
    pub initializers: Arc<InitializerController>,
    pub deleted_namespaces: RecentDeletes,
    pub writers: KnownWriters,
    /// Whether a create may meet the webhook `/initializers` on its way.
    pub serves_webhooks: bool,
}

/// The server has authenticated the caller.
async fn attempt(write: &mut WriteRequest<'_>) -> Result<Reply> {
    authorize::before_filters(write).await?;
    let filtered = async {
        let is_frozen = lifecycle::admit(write).await?;
        derived::admit(write).await?;
        if is_frozen {
            Box::pin(lifecycle::freeze(write)).await?;
        }
        profiles::admit(write).await?;
        initializers::admit(write).await
    };
    let follow_up = match filtered.await {
        Ok(follow_up) => follow_up,
        Err(error) => return Err(authorize::before_refusing(write, error).await),
    };
    write.report_duplicates().await?;
    let reply = write.send().await?;
    lifecycle::note_delete(write, &reply).await;
    initializers::await_release(write, follow_up, reply).await
}

impl WriteHandler {
    pub async fn serve(&self, request: &RequestContext, body: Body) -> Result<Response<Body>> {
        // These connect to something, and carry no object.
        let is_upgrade = request.is_upgrade() && hyper::body::Body::is_end_stream(&body);
        if request.info.is_long_running() || (is_upgrade && !request.info.carries_object()) {
            return request.forward(body).await;
        }
        let may_be_large = hyper::body::Body::size_hint(&body)
            .upper()
            .is_none_or(|it| it > MAX_BODY as u64);
        // A deletecollection must have its selector read, whatever its body.
        if may_be_large
            && request.info.verb != Verb::DeleteCollection
            && self.is_aggregated_without_rules(request).await
        {
            return Box::pin(self.stream(request, body)).await;
        }
        let (body, _charge) = self.writers.read_body(request, body).await?;
        if request.info.verb == Verb::DeleteCollection
            && let Some(response) =
                delete_collection::one_by_one(&self.registry, request, &body).await?
        {
            return Ok(response);
        }
        let plan = Plan::unselective(request.resource_rules());
        let has_rules = plan.derives() || plan.rules().has_initializers();
        let is_filtered =
            request.info.carries_object() && (has_rules || request.accept.drops_managed_fields());
        // Before the write: once that has happened, nothing may keep its reply from the client.
        let negotiated = is_filtered.then(|| request.negotiate(&plan)).transpose()?;
        let (namespace, need) = (&request.info.namespace, Need::LINEARIZABLE);
        let read_namespace = || Namespaces::one(&self.registry, &plan, namespace, need);
        let mut namespaces = read_namespace().await?;

        let reply = self
            .retry_on_conflict(request, body, negotiated.as_ref())
            .await?;
        let Some(filter) = negotiated.map(|it| Filter::new(request.resource(), &plan, it)) else {
            return Ok(reply.into_response());
        };
        // Auto-provision may have made the namespace since.
        if reply.status.is_success() && namespaces.named(&request.info.namespace).is_none() {
            namespaces = read_namespace().await.unwrap_or(namespaces);
        }
        let shown = match request.info.verb {
            _ if !reply.status.is_success() => return Ok(filter.refusal(reply)),
            Verb::DeleteCollection => {
                filter.list(std::slice::from_ref(&reply), &namespaces, None, |_| true)
            }
            _ => filter.object(&reply, &namespaces),
        };
        Ok(shown.unwrap_or_else(|_| reply.into_response()))
    }

    async fn is_aggregated_without_rules(&self, request: &RequestContext) -> bool {
        let (resource, rules) = (&request.info.resource, request.resource_rules());
        !rules.has_initializers()
            && rules.derived_keys().next().is_none()
            && (self
                .registry
                .may_be_aggregated(resource, lifecycle::MAX_WAIT))
            .await
    }

    /// An aggregated API has its own limit on a body, so only the namespace is judged here.
    async fn stream(&self, request: &RequestContext, body: Body) -> Result<Response<Body>> {
        let mut parsed = None;
        let mut write = WriteRequest::new(self, request, Bytes::new(), None, &mut parsed);
        if lifecycle::admit(&mut write).await? {
            lifecycle::freeze(&mut write).await?;
        }
        let response = request.forward(body).await?;
        // While APIServices are not known, a custom resource is taken for such an API too.
        if response.status().is_success() {
            request.record_shown(Shown::Unknown);
        }
        Ok(response)
    }

    /// Starts over when a write that a filter tied to one version loses to another write. A
    /// conflict that comes again at the same version is the client's own.
    async fn retry_on_conflict(
        &self,
        request: &RequestContext,
        body: Bytes,
        negotiated: Option<&Negotiated>,
    ) -> Result<Reply> {
        let (mut attempts, mut lost_at, mut parsed) = (0, None, None);
        loop {
            let mut write = WriteRequest::new(self, request, body.clone(), negotiated, &mut parsed);
            let outcome = attempt(&mut write).await;
            if matches!(outcome, Err(ApiError::Unadmitted)) {
                if !self.writers.contains(request) {
                    self.writers.admit(request).await?;
                }
                let mut charge = request.charge();
                charge.grow(admission::parsed_size(&body)).await?;
                parsed = Some(charge);
                continue;
            }
            attempts += 1;
            let is_conflict = match &outcome {
                Ok(reply) => reply.status == StatusCode::CONFLICT,
                Err(error) => error.status().code == 409,
            };
            if is_conflict && write.added_precondition && attempts < MAX_ATTEMPTS {
                let version = write.version_read();
                if lost_at.replace(version.clone()) != Some(version) {
                    continue;
                }
            }
            let mut reply = match outcome {
                Err(ApiError::Manifest(error @ BadManifest::Syntax(_))) => {
                    return Err(explain(request, body, error).await);
                }
                // What the apiserver said to a dry run, it would have said to the write.
                Err(ApiError::Upstream(UpstreamError::Response(reply))) => *reply,
                outcome => outcome?,
            };
            if reply.status.is_success() && !self.writers.contains(request) {
                self.writers.insert(request).await;
            }
            for warning in write.warnings() {
                reply.headers.append(WARNING, warning);
            }
            return Ok(reply);
        }
    }
}

/// A body that a filter cannot read is never written. If a dry run shows that the apiserver
/// refuses it too, the client gets the apiserver's words.
async fn explain(request: &RequestContext, body: Bytes, error: BadManifest) -> ApiError {
    let mut outgoing = request.to_upstream(&request.query.with("dryRun", "All"));
    outgoing.body = body;
    match request.fetch(outgoing).await {
        Ok(reply) if reply.status.is_client_error() => UpstreamError::from(reply).into(),
        _ => error.into(),
    }
}
