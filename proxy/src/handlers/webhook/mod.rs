//! The admission webhooks, which reach the requests that bypass the proxy.
//!
//! Anyone can send a review. So answering one writes nothing, and an answer quotes only the review.

mod initializers;
mod route;

use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures::StreamExt;
use http::{Method, Request, Response};
use http_body_util::BodyExt;
use k8s_openapi::api::authentication::v1::UserInfo;
use kubeveil_cache::wire::Encoding;
use kubeveil_filters::config::Name;
use kubeveil_filters::{Manifest, Status};
use rustls::pki_types::CertificateDer;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};

use super::error::{ApiError, Result};
use super::write::parsed_size;
use crate::auth::Authorizer;
use crate::body::{self, Body};
use crate::controllers::Routing;
use crate::controllers::initializers::InitializerController;
use crate::memory::Charge;
use crate::request::Resource;
use crate::resource::Registry;
use crate::services::Services;
use crate::telemetry::metrics::is_plain;
use crate::upstream::JSON;

const API_VERSION: &str = "admission.k8s.io/v1";
const KIND: &str = "AdmissionReview";
/// An object of 3 MiB in protobuf is larger in JSON.
const MAX_REVIEW: usize = 7 << 20;
/// Below the 10 s that the apiserver waits by default.
const TIME_LIMIT: Duration = Duration::from_secs(8);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct AdmissionReview {
    api_version: String,
    kind: String,
    request: AdmissionRequest,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct AdmissionRequest {
    uid: String,
    operation: String,
    resource: GroupVersionResource,
    #[serde(default)]
    sub_resource: String,
    #[serde(default)]
    namespace: String,
    #[serde(default)]
    user_info: UserInfo,
    #[serde(default)]
    object: Value,
    #[serde(default)]
    old_object: Value,
}

#[derive(Deserialize)]
struct GroupVersionResource {
    #[serde(default)]
    group: String,
    version: String,
    resource: String,
}

impl AdmissionRequest {
    fn parse(body: &[u8]) -> Result<Self, Status> {
        let malformed = |why: &str| {
            Status::bad_request(format!("the AdmissionReview is malformed: {why:.200}"))
        };
        let review: AdmissionReview =
            serde_json::from_slice(body).map_err(|it| malformed(&it.to_string()))?;
        let request = review.request;
        if (&*review.api_version, &*review.kind) != (API_VERSION, KIND) {
            Err(malformed("it is no AdmissionReview of admission.k8s.io/v1"))
        } else if request.uid.is_empty() {
            Err(malformed("request.uid is empty"))
        } else if !is_plain(request.resource().name())
            || !(request.namespace.is_empty() || Name::is_legal(&request.namespace))
        {
            Err(malformed(
                "request.resource or request.namespace is no legal name",
            ))
        } else if request.creates() && !request.object.is_object() {
            Err(malformed("request.object is no object"))
        } else {
            Ok(request)
        }
    }

    fn creates(&self) -> bool {
        self.operation == "CREATE" && self.sub_resource.is_empty()
    }

    /// Whether it gives an object that exists another controlling owner.
    fn adopts(&self) -> bool {
        let controller =
            |it: &Value| Some(Manifest::Json(it.clone()).controller()?.uid.to_string());
        self.operation == "UPDATE"
            && controller(&self.object).is_some_and(|new| Some(new) != controller(&self.old_object))
    }

    fn resource(&self) -> Resource {
        let it = &self.resource;
        Resource::new(&it.group, &it.version, &it.resource)
    }
}

enum Verdict {
    Unchanged,
    /// The object is to be stored so, and its creator gets these warnings.
    Changed(Value, Vec<String>),
    Refused(Status),
}

impl Verdict {
    fn answer(self, request: &AdmissionRequest) -> Value {
        let mut response =
            json!({"uid": request.uid, "allowed": !matches!(self, Self::Refused(_))});
        match self {
            Self::Changed(object, warnings) => {
                if object != request.object {
                    let patch = json_patch::diff(&request.object, &object);
                    response["patchType"] = "JSONPatch".into();
                    response["patch"] = BASE64_STANDARD.encode(patch.to_string()).into();
                }
                if !warnings.is_empty() {
                    response["warnings"] = warnings.into();
                }
            }
            Self::Unchanged => {}
            Self::Refused(status) => {
                response["status"] =
                    serde_json::from_slice(&status.to_body(Encoding::Json)).unwrap_or_default()
            }
        }
        json!({"apiVersion": API_VERSION, "kind": KIND, "response": response})
    }
}

pub struct WebhookHandler {
    pub services: Arc<Services>,
    pub authorizer: Arc<Authorizer>,
    pub registry: Arc<Registry>,
    pub initializers: Arc<InitializerController>,
    pub routing: Arc<Routing>,
    /// The certificate that the proxy serves now.
    pub serving_chain: Box<dyn Fn() -> Vec<CertificateDer<'static>> + Send + Sync>,
}

impl WebhookHandler {
    /// An error leaves the outcome to the webhook's failure policy.
    pub async fn serve(
        &self,
        request: Request<Body>,
        mut charge: Charge,
    ) -> Result<Response<Body>> {
        let (deadline, (head, body)) = (Instant::now() + TIME_LIMIT, request.into_parts());
        let is_route = match (head.uri.path(), &head.method) {
            ("/route", &Method::POST) => true,
            ("/initializers", &Method::POST) => false,
            ("/route" | "/initializers", _) => {
                return Err(Status::new(405, "MethodNotAllowed", "a review is a POST").into());
            }
            _ => return Err(Status::new(404, "NotFound", "try /initializers or /route").into()),
        };
        let too_slow = |_| {
            let message = format!("the review did not arrive within {TIME_LIMIT:?}");
            Status::new(408, "Timeout", message)
        };
        let body = timeout_at(deadline, read(body, &mut charge))
            .await
            .map_err(too_slow)??;
        charge.grow(parsed_size(&body)).await?;
        let request = AdmissionRequest::parse(&body)?;
        let judged = timeout_at(deadline, async {
            match is_route {
                true if request.creates() => self.route(&request).await,
                false if request.creates() || request.adopts() => self.initialize(&request).await,
                _ => Ok(Verdict::Unchanged),
            }
        });
        let verdict = match judged
            .await
            .unwrap_or_else(|_| Err(ApiError::Unavailable("the apiserver is slow".to_owned())))
        {
            Ok(verdict) => verdict,
            Err(error @ ApiError::Manifest(_)) => return Err(error),
            Err(error) => {
                tracing::warn!("cannot answer a review at {}: {error}", head.uri.path());
                return Err(ApiError::Unavailable("its log has the cause".to_owned()));
            }
        };
        let answer = verdict.answer(&request).to_string();
        Ok(body::ok(JSON, body::full(answer)))
    }
}

async fn read(body: Body, charge: &mut Charge) -> Result<Vec<u8>> {
    let (mut chunks, mut bytes) = (body.into_data_stream(), Vec::new());
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(|error| Status::bad_request(error.to_string()))?;
        if bytes.len() + chunk.len() > MAX_REVIEW {
            return Err(ApiError::TooLarge(MAX_REVIEW));
        }
        charge.grow(chunk.len()).await?;
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes)
}
