//! Why a request fails, and the one place where any layer's error becomes a Kubernetes Status.
//!
//! It is here and not in `server`, because a watch that fails midway sends its Status as an event.

use http::header::RETRY_AFTER;
use http::{Response, StatusCode};
use kubeveil_cache::selector::BadSelector;
use kubeveil_cache::wire::Malformed;
use kubeveil_filters::{BadManifest, BadTerm, Status};

use crate::auth::AuthError;
use crate::body::{self, Body};
use crate::controllers::ControllerError;
use crate::memory::NoRoom;
use crate::namespaces::NamespacesError;
use crate::render::RenderError;
use crate::request::Accept;
use crate::upstream::UpstreamError;

pub type Result<T, E = ApiError> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    /// An answer in the apiserver's own words.
    #[error(transparent)]
    Status(#[from] Status),
    /// The named filter refuses a write. Only a caller who may make that write is told.
    #[error("{1}")]
    Denied(&'static str, Status),
    #[error(transparent)]
    Upstream(#[from] UpstreamError),
    #[error(transparent)]
    Auth(#[from] AuthError),
    #[error(transparent)]
    Namespaces(#[from] NamespacesError),
    #[error(transparent)]
    Render(#[from] RenderError),
    #[error(transparent)]
    Controller(#[from] ControllerError),
    #[error(transparent)]
    Selector(#[from] BadSelector),
    #[error(transparent)]
    Term(#[from] BadTerm),
    #[error(transparent)]
    Manifest(#[from] BadManifest),
    /// The filters cannot be applied to this form of request.
    #[error("kubeveil cannot {0}")]
    Unsupported(&'static str),
    #[error("kubeveil cannot answer now: {0}")]
    Unavailable(String),
    #[error("too many requests: kubeveil's limit {0} is {1}")]
    Limit(&'static str, usize),
    /// With the seconds after which to try again.
    #[error("too many requests: over kubeveil's rule {0} in limits.forwarded")]
    Rule(String, i32),
    #[error("Request entity too large: limit is {0}")]
    TooLarge(usize),
    #[error("the request is over kubeveil's limit of {headers} headers in {bytes} bytes")]
    LargeHead { headers: usize, bytes: usize },
    #[error("the request body did not arrive within kubeveil's limit clientTimeout")]
    SlowBody,
    /// The write starts over once it is admitted, so no client gets this.
    #[error("a filter opened the body before the write was admitted")]
    Unadmitted,
}

impl From<Malformed> for ApiError {
    fn from(error: Malformed) -> Self {
        Self::Upstream(error.into())
    }
}

impl From<NoRoom> for ApiError {
    fn from(error: NoRoom) -> Self {
        Self::Upstream(error.into())
    }
}

impl ApiError {
    /// The failed request to the apiserver that is behind it, if any is.
    pub fn upstream(&self) -> Option<&UpstreamError> {
        use ControllerError::{Auth, Upstream};
        match self {
            Self::Upstream(error) | Self::Auth(AuthError::Review(error)) => Some(error),
            Self::Controller(Upstream(error) | Auth(AuthError::Review(error))) => Some(error),
            _ => None,
        }
    }

    /// The proxy's own limit that has refused it with 429, as reports and metrics name it.
    pub fn limit(&self) -> Option<String> {
        Some(match self {
            Self::Limit(name, _) => (*name).to_owned(),
            Self::Rule(name, _) => format!("forwarded/{name}"),
            Self::Upstream(UpstreamError::NoRoom(_)) => "maxMemory".to_owned(),
            Self::Upstream(UpstreamError::Queued) => "queue".to_owned(),
            _ => return None,
        })
    }

    pub fn status(&self) -> Status {
        use ControllerError::{Auth, Contended, Invalid, Object, Unmet, Upstream};
        match self.upstream() {
            Some(UpstreamError::Response(reply)) => return reply.failure(),
            Some(UpstreamError::Watch(status)) => return status.clone(),
            _ => {}
        }
        let too_many =
            |after| Status::new(429, "TooManyRequests", self.to_string()).retry_after(after);
        let (code, reason) = match self {
            Self::Status(it) | Self::Denied(_, it) | Self::Controller(Unmet(it)) => {
                return it.clone();
            }
            Self::Auth(error) | Self::Controller(Auth(error)) => match error {
                AuthError::Forbidden {
                    resource,
                    name,
                    why,
                } => return Status::forbidden(resource, name, why),
                AuthError::Unauthenticated => (401, "Unauthorized"),
                AuthError::BadImpersonation(_) => (400, "BadRequest"),
                AuthError::Review(error) => of_upstream(error),
            },
            Self::Limit(..) | Self::Upstream(UpstreamError::NoRoom(_) | UpstreamError::Queued) => {
                return too_many(1);
            }
            Self::Rule(_, seconds) => return too_many(*seconds),
            Self::Upstream(error) | Self::Controller(Upstream(error)) => of_upstream(error),
            Self::Manifest(BadManifest::MediaType(_)) => (415, "UnsupportedMediaType"),
            Self::Manifest(BadManifest::Patch(_)) | Self::Controller(Invalid(_) | Object(..)) => {
                (422, "Invalid")
            }
            Self::Render(RenderError::NotAcceptable) => (406, "NotAcceptable"),
            Self::Render(RenderError::Malformed(_)) => (502, "InternalError"),
            Self::Selector(_) | Self::Term(_) | Self::Manifest(_) => (400, "BadRequest"),
            Self::Render(_) | Self::Unsupported(_) => (400, "BadRequest"),
            Self::Namespaces(NamespacesError::Relabelled) => (410, "Expired"),
            Self::Namespaces(_) | Self::Controller(Contended(_)) | Self::Unavailable(_) => {
                UNAVAILABLE
            }
            Self::SlowBody => (408, "Timeout"),
            Self::TooLarge(_) => (413, "RequestEntityTooLarge"),
            Self::LargeHead { .. } => (431, "RequestEntityTooLarge"),
            Self::Unadmitted => (500, "InternalError"),
        };
        Status::new(code, reason, self.to_string())
    }

    pub fn into_response(self, accept: &Accept) -> Response<Body> {
        if let Some(UpstreamError::Response(reply)) = self.upstream() {
            return reply.clone().into_response();
        }
        let status = self.status();
        let format = accept.format_of_errors();
        let bytes = format.finish(status.to_body(format.encoding()));
        let mut response = body::ok(format.media_type(), body::full(bytes));
        let code = u16::try_from(status.code).ok().filter(|code| *code >= 400);
        *response.status_mut() = code
            .and_then(|code| StatusCode::from_u16(code).ok())
            .unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        if let Some(seconds) = status.details.and_then(|it| it.retry_after_seconds) {
            response.headers_mut().insert(RETRY_AFTER, seconds.into());
        }
        response
    }
}

/// With no Retry-After: client-go would then repeat a write that may have happened.
const UNAVAILABLE: (i32, &str) = (503, "ServiceUnavailable");

fn of_upstream(error: &UpstreamError) -> (i32, &'static str) {
    match error {
        UpstreamError::Unauthenticated(_) => (401, "Unauthorized"),
        UpstreamError::Malformed(_) => (502, "InternalError"),
        UpstreamError::NotServed(_) => (422, "Invalid"),
        _ => UNAVAILABLE,
    }
}
