//! Why a request fails, and the one place where that becomes a Kubernetes Status.

use http::header::RETRY_AFTER;
use http::{Response, StatusCode};
use kubeveil_cache::selector::BadSelector;
use kubeveil_cache::wire::Malformed;
use kubeveil_filters::{BadManifest, BadTerm, Status};

use crate::body::{self, Body};
use crate::request::Accept;
use crate::route::{MAX_HEAD_BYTES, MAX_HEADERS};
use crate::upstream::{Reply, UpstreamError};

pub type Result<T, E = ApiError> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    /// A rule's own verdict.
    #[error(transparent)]
    Rule(#[from] Status),
    /// The apiserver refused a request that was made on the caller's behalf.
    #[error("the apiserver answered {}", .0.status)]
    Response(Box<Reply>),
    #[error("kubeveil cannot reach the apiserver: {0}")]
    Upstream(#[from] UpstreamError),
    #[error("kubeveil cannot read the apiserver's reply: {0}")]
    Reply(#[from] Malformed),
    #[error(transparent)]
    Selector(#[from] BadSelector),
    #[error(transparent)]
    Term(#[from] BadTerm),
    #[error(transparent)]
    Manifest(#[from] BadManifest),
    #[error("Unauthorized")]
    Unauthenticated,
    /// The filters cannot be applied to this form of request.
    #[error("kubeveil cannot {0}")]
    Unsupported(&'static str),
    #[error("kubeveil derives labels for this request, which needs an Accept that allows JSON")]
    NotAcceptable,
    #[error("kubeveil cannot answer now: {0}")]
    Unavailable(String),
    #[error("too many requests: kubeveil's limit {0} is {1}")]
    Limit(&'static str, usize),
    #[error("Request entity too large: limit is {0}")]
    TooLarge(usize),
    #[error(
        "the request is over kubeveil's limit of {MAX_HEADERS} headers in {MAX_HEAD_BYTES} bytes"
    )]
    LargeHead,
    #[error("the request body did not arrive within kubeveil's limit clientTimeout")]
    SlowBody,
}

impl From<Reply> for ApiError {
    fn from(reply: Reply) -> Self {
        Self::Response(Box::new(reply))
    }
}

impl ApiError {
    pub fn status(&self) -> Status {
        let (code, reason) = match self {
            Self::Rule(status) => return status.clone(),
            Self::Response(reply) => return reply.failure(),
            Self::Manifest(BadManifest::MediaType(_)) => (415, "UnsupportedMediaType"),
            Self::Manifest(BadManifest::Patch(_)) => (422, "Invalid"),
            Self::Selector(_) | Self::Term(_) | Self::Manifest(_) | Self::Unsupported(_) => {
                (400, "BadRequest")
            }
            Self::Unauthenticated => (401, "Unauthorized"),
            Self::NotAcceptable => (406, "NotAcceptable"),
            Self::SlowBody => (408, "Timeout"),
            Self::TooLarge(_) => (413, "RequestEntityTooLarge"),
            Self::LargeHead => (431, "RequestEntityTooLarge"),
            Self::Limit(..) => {
                return Status::new(429, "TooManyRequests", self.to_string()).retry_after(1);
            }
            Self::Reply(_) => (502, "InternalError"),
            // No Retry-After: client-go would then repeat a write that may have happened.
            Self::Upstream(_) | Self::Unavailable(_) => (503, "ServiceUnavailable"),
        };
        Status::new(code, reason, self.to_string())
    }

    pub fn into_response(self, accept: &Accept) -> Response<Body> {
        if let Self::Response(reply) = self {
            return reply.into_response();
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
