//! Gets, lists and watches: from a store where that is sure to be right, else from the apiserver.

mod cached;
mod compress;
mod events;
mod forwarded;
pub mod namespaces;
mod options;
mod render;
mod source;

use bytes::Bytes;
use http::Response;
use kubeveil_cache::selector::{BadSelector, parse_labels};
use kubeveil_cache::wire::{Encoding, EventType, Frame};
use kubeveil_filters::{Plan, Status};

pub use events::Events;
pub use forwarded::{Filter, Negotiated, POSITION};
pub use namespaces::Namespaces;
pub use render::Renderer;
pub use source::{Bypass, Source};

use self::namespaces::NamespaceWatch;
use self::options::Version;
use crate::body::{self, Body};
use crate::call::RequestContext;
use crate::error::{ApiError, Result};
use crate::forward::forward;
use crate::identity::Attributes;
use crate::request::Verb;
use compress::compress;

/// Why the cached path gave no answer.
enum Miss {
    Forward(Bypass),
    Refuse(ApiError),
}

impl From<Bypass> for Miss {
    fn from(reason: Bypass) -> Self {
        Self::Forward(reason)
    }
}

impl<E: Into<ApiError>> From<E> for Miss {
    fn from(error: E) -> Self {
        Self::Refuse(error.into())
    }
}

/// A read, and what it is to show.
struct Read<'a> {
    call: &'a RequestContext,
    plan: Plan,
}

/// Answers a read, and says in `source` where from, also when it fails.
pub async fn serve(
    call: &RequestContext,
    body: Body,
    source: &mut Source,
) -> Result<Response<Body>> {
    if !call.target.carries_object() {
        *source = Source::Forwarded(Bypass::Subresource);
        return Box::pin(forward(&call.proxy, &call.caller, &call.head, body)).await;
    }
    let mut plan = match plan(call).await {
        Err(ApiError::Selector(BadSelector::Syntax(_))) => {
            *source = Source::Forwarded(Bypass::Selector);
            return Box::pin(forwarded::with_invalid_selector(call, body)).await;
        }
        planned => planned?,
    };
    if call.target.verb != Verb::Get && plan.can_hide() && !sees_uninitialized(call).await? {
        plan.hide();
    }
    if plan.has_derived_terms() {
        call.proxy
            .metrics
            .count_filter("derived-labels", "selected");
    }
    let read = Read { call, plan };
    match cached::serve(&read, source).await {
        Ok(response) => Ok(response),
        Err(Miss::Refuse(error)) => Err(error),
        Err(Miss::Forward(reason)) => {
            *source = Source::Forwarded(reason);
            Box::pin(forwarded::serve(&read, body)).await
        }
    }
}

/// What the request's label selector asks for, uninitialized objects included.
pub async fn plan(call: &RequestContext) -> Result<Plan> {
    let terms = match call.target.verb {
        Verb::Get => Vec::new(),
        _ => parse_labels(&call.query.text("labelSelector"))?,
    };
    let plan = Plan::new(call.resource_rules(), call.resource(), terms)?;
    if plan.names_namespace_labels() {
        Box::pin(call.require(&Attributes::LIST_NAMESPACES)).await?;
    }
    Ok(plan)
}

async fn sees_uninitialized(call: &RequestContext) -> Result<bool> {
    if call.query.is_true("includeUninitialized") {
        return Ok(true);
    }
    if call.rules.viewers(call.resource()).next().is_none() {
        return Ok(false);
    }
    // This halves what a herd of agents costs the apiserver. The claim is not verified here, and
    // need not be: all that it can get its bearer is to be shown less.
    if let Some(account) = call.caller.claimed_service_account()
        && (call.rules.viewers(call.resource()))
            .all(|it| it.starts_with("system:") && it != account)
    {
        return Ok(false);
    }
    // Guessing wrong would hide pods from the controller manager, so a failure fails the read.
    let user = call.proxy.reviews.user(&call.proxy, &call.caller).await?;
    Ok((call.rules.viewers(call.resource())).any(|viewer| user["username"] == viewer))
}

impl Read<'_> {
    /// A watch that resumes from before a change of the rules has seen other labels.
    fn check_rules_since(&self, version: u64) -> Result<()> {
        match self.call.proxy.relabelled_at.get(self.call.resource()) {
            Some(changed) if version < *changed => Err(rules_changed().into()),
            _ => Ok(()),
        }
    }

    /// An informer that lists in pages names its last version when it lists again, and so gets
    /// exactly that state. If a watch from there is refused it would loop, so it gets 410 now.
    async fn check_relist(&self) -> Result<()> {
        let RequestContext {
            proxy,
            target,
            query,
            ..
        } = self.call;
        if target.verb == Verb::List
            && query.text("resourceVersionMatch").is_empty()
            && let Some(Version::Exactly(version)) = Version::of_first_page(query)
        {
            self.check_rules_since(version)?;
            let scope = self.plan.selector(&target.namespace, Vec::new()).namespaces;
            Box::pin(NamespaceWatch::start(
                proxy,
                &self.plan,
                scope.as_deref(),
                version,
            ))
            .await?;
        }
        Ok(())
    }

    /// The namespaces that a cluster-wide selector lists, if it does.
    fn chosen_namespaces(&self) -> Option<&[String]> {
        let chosen = self.plan.chosen_namespaces();
        chosen.filter(|names| self.call.target.namespace.is_empty() && !names.is_empty())
    }

    /// Fails with the 403 of the first namespace in which the caller may not make this read.
    async fn require_in_each(&self, namespaces: &[String], name: &str) -> Result<()> {
        for namespace in namespaces {
            if !self.is_allowed_in(namespace, name).await? {
                let access = Attributes::to(&self.call.target);
                self.call
                    .require(&Attributes {
                        namespace,
                        ..access
                    })
                    .await?;
            }
        }
        Ok(())
    }

    /// Whether the caller may make this read, in `namespace` if that is not empty. The review
    /// has the selectors that the apiserver would see, and the `name` that they require.
    async fn is_allowed_in(&self, namespace: &str, name: &str) -> Result<bool> {
        let (call, labels) = (self.call, self.plan.stored_selector());
        let fields = call.query.text("fieldSelector");
        let mut access = Attributes::to(&call.target);
        if !namespace.is_empty() {
            access.namespace = namespace;
        }
        if call.target.verb != Verb::Get && !call.target.is_legacy_watch {
            (access.name, access.field_selector, access.label_selector) = (name, &fields, &labels);
        }
        call.may(&access).await
    }
}

fn rules_changed() -> Status {
    Status::expired("the rules for derived labels have changed; list again")
}

/// The 200 of a watch that has nothing to say but `status`.
fn failed_watch(encoding: Encoding, status: &Status) -> Response<Body> {
    let chunk = Ok::<_, ApiError>(error_event(encoding, status));
    let body = body::stream(futures::stream::iter([chunk]));
    body::ok(encoding.stream_media_type(), body)
}

fn error_event(encoding: Encoding, status: &Status) -> Bytes {
    let frame = Frame {
        kind: EventType::Error,
        object: status.to_body(encoding).into(),
    };
    let mut out = Vec::new();
    frame.write(&mut out, encoding);
    out.into()
}
