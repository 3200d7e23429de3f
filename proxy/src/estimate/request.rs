//! What the proxy would make of the request in an event.

use http::Method;
use jiff::Timestamp;
use kubeveil_filters::Rules;
use kubeveil_filters::config::{Name, is_vital};
use serde::Serialize;

use super::event::Event;
use crate::handlers::{DiscoveryRequest, check_cacheable};
use crate::request::{Query, RequestInfo, Resource};
use crate::server::{product, verb_and_resource};
use crate::telemetry::cache_status::Bypass;
use crate::telemetry::metrics::is_plain;

pub const SERVICE_ACCOUNT: &str = "system:serviceaccount:";
/// How the names of its users begin, also on EKS and AKS.
const CONTROL_PLANE: [&str; 3] = ["system:", "eks:", "aksService"];
const MAX_USER_LENGTH: usize = 400;

/// Where a caller runs, which decides how it could come to call the proxy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Origin {
    /// They can be routed.
    Pods,
    /// Kubelets and the control plane.
    Kubernetes,
    /// People, and programs with a kubeconfig.
    Others,
}

/// The requests of one row.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub struct Caller {
    pub user: String,
    pub agent: String,
    pub verb: &'static str,
    pub resource: String,
    pub origin: Origin,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Hit,
    /// No rule should hold it, since workloads fail if it is late: a subresource such as a status,
    /// a review, or one Lease.
    Vital,
    Forwarded,
}

pub struct Request {
    pub caller: Caller,
    /// By the request line alone.
    pub expected: Outcome,
    /// By the apiserver's status too.
    pub outcome: Outcome,
    /// Why it is no hit, if it is a read.
    pub reason: Option<&'static str>,
    pub is_long_running: bool,
    pub received: Option<Timestamp>,
    pub seconds: f64,
}

impl Request {
    pub fn judge(event: &Event, rules: &Rules) -> Self {
        let (path, query) = (event.request_uri.split_once('?')).unwrap_or((&event.request_uri, ""));
        let (method, query) = (method_of(&event.verb), Query::new(query));
        let info = RequestInfo::parse(&method, path, &query);
        let cacheable = match &info {
            Some(info) => (info.verb.is_read()).then(|| {
                check_cacheable(info, &query, rules).and_then(|()| check_local(&info.resource))
            }),
            None => judge_discovery(method, path, &query),
        };
        let (user, agent) = (event.username(), event.user_agent.as_deref().unwrap_or(""));
        let cacheable = cacheable.map(|it| match user {
            "" | "system:anonymous" => it.and(Err(Bypass::Unauthorized)),
            _ => it,
        });
        let by_line = cacheable.map(|it| it.map_err(Bypass::name));
        let by_status = by_line.map(|it| it.and(check_status(event.code())));
        // The apiserver's calls to itself and the proxy's own never go through the proxy.
        let is_own = user == "system:apiserver" || agent.starts_with("kubeveil/");
        let (verb, resource) = verb_and_resource(info.as_ref(), cacheable.is_some());
        let is_subresource = info.as_ref().is_some_and(|it| !it.subresource.is_empty());
        let outcome = |cacheable| match cacheable {
            _ if is_own => Outcome::Vital,
            Some(Ok(())) => Outcome::Hit,
            _ if is_subresource || is_vital(verb, resource) => Outcome::Vital,
            _ => Outcome::Forwarded,
        };
        Self {
            caller: Caller {
                user: user[..user.floor_char_boundary(MAX_USER_LENGTH)].to_owned(),
                agent: product(agent).to_owned(),
                verb,
                resource: (if is_plain(resource) {
                    resource
                } else {
                    "other"
                })
                .to_owned(),
                origin: origin_of(event),
            },
            expected: outcome(by_line),
            outcome: outcome(by_status),
            reason: by_status.and_then(Result::err),
            is_long_running: info.as_ref().is_some_and(RequestInfo::is_long_running),
            received: event.request_received_timestamp,
            seconds: event.seconds(),
        }
    }
}

/// The namespace of a user who is a ServiceAccount.
pub fn namespace_of(user: &str) -> Option<&str> {
    let (namespace, _) = user.strip_prefix(SERVICE_ACCOUNT)?.split_once(':')?;
    Name::is_legal(namespace).then_some(namespace)
}

fn origin_of(event: &Event) -> Origin {
    match namespace_of(event.username()) {
        // The controller manager has a ServiceAccount there for each of its controllers.
        Some("kube-system") if !event.names_pod() => Origin::Kubernetes,
        Some(_) => Origin::Pods,
        None if event.username() == "system:anonymous" => Origin::Others,
        None if CONTROL_PLANE
            .iter()
            .any(|it| event.username().starts_with(it)) =>
        {
            Origin::Kubernetes
        }
        None => Origin::Others,
    }
}

/// The verb of a request that is for no resource is its method in lower case.
fn method_of(verb: &str) -> Method {
    match verb {
        "get" | "list" | "watch" => Method::GET,
        "create" | "post" => Method::POST,
        "update" | "put" => Method::PUT,
        "patch" => Method::PATCH,
        "delete" | "deletecollection" => Method::DELETE,
        _ => Method::OPTIONS,
    }
}

/// `None` if it is no request for discovery.
fn judge_discovery(method: Method, path: &str, query: &Query) -> Option<Result<(), Bypass>> {
    let request = http::Request::builder().method(method).uri(path);
    let (head, ()) = request.body(()).ok()?.into_parts();
    let discovery = DiscoveryRequest::parse(&head, query)?;
    Some(match discovery.has_usual_query() {
        true => discovery.about.as_ref().map_or(Ok(()), check_local),
        false => Err(Bypass::Parameter),
    })
}

/// Only the cluster knows all its aggregated APIs. Those for metrics are so everywhere.
fn check_local(resource: &Resource) -> Result<(), Bypass> {
    match resource.group().ends_with("metrics.k8s.io") {
        true => Err(Bypass::Uncacheable),
        false => Ok(()),
    }
}

/// A refusal is left to the apiserver. Its overload is no refusal, and a hit would escape that.
fn check_status(code: Option<u16>) -> Result<(), &'static str> {
    match code {
        Some(101) => Err(Bypass::Upgrade.name()),
        Some(401 | 403) => Err(Bypass::Unauthorized.name()),
        // No bound covers a NotFound.
        Some(404) => Err("not-found"),
        Some(410) => Err(Bypass::History.name()),
        Some(400..=428) => Err(Bypass::Parameter.name()),
        _ => Ok(()),
    }
}
