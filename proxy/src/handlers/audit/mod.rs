//! The audit log of reads that a store answered, which the apiserver never sees.
//!
//! A read takes its place in the queue before it is answered. If there is none it is forwarded
//! instead, so a slow or full disk costs speed but no event.

mod file;

use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::Context;
use http::header::USER_AGENT;
use http::{HeaderValue, Response};
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::auth::{Attributes, Caller, Identity};
use crate::body::Body;
use crate::handlers::context::RequestContext;
use crate::handlers::error::ApiError;
use crate::request::Verb;
use crate::tasks::Tasks;
use file::LogFile;

pub(super) const AUDIT_ID: &str = "audit-id";
/// Where the apiserver cuts a User-Agent.
const MAX_HEADER: usize = 1024;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, clap::Args)]
pub struct AuditArgs {
    /// Record cached reads here as audit.k8s.io/v1 events; - is standard output
    #[arg(long, value_name = "FILE")]
    audit_log_path: Option<PathBuf>,
    /// Rotate the audit log at this many megabytes; 0 never does
    #[arg(long, value_name = "MB", default_value_t = 100)]
    audit_log_maxsize: u32,
    /// Keep this many rotated audit logs; 0 keeps all
    #[arg(long, value_name = "COUNT", default_value_t = 0)]
    audit_log_maxbackup: usize,
    /// While this many events wait to be written, reads are forwarded
    #[arg(long, value_name = "COUNT", default_value_t = 10_000)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    audit_log_batch_buffer_size: u32,
}

/// An event, which keeps its place in the queue until it is written.
struct Line {
    json: String,
    _permit: OwnedSemaphorePermit,
}

pub struct Audit {
    lines: mpsc::Sender<Line>,
    permits: Arc<Semaphore>,
    size: u32,
}

impl Audit {
    /// `None` if no log is asked for.
    pub fn open(args: AuditArgs, tasks: &Tasks) -> anyhow::Result<Option<Self>> {
        let Some(path) = args.audit_log_path else {
            return Ok(None);
        };
        let max_bytes = u64::from(args.audit_log_maxsize) << 20;
        let mut file = LogFile::open(&path, max_bytes, args.audit_log_maxbackup)
            .with_context(|| format!("--audit-log-path {}", path.display()))?;
        let (lines, queue) = mpsc::channel::<Line>();
        let write = move || {
            while let Ok(first) = queue.recv() {
                let batch: Vec<_> = std::iter::once(first)
                    .chain(queue.try_iter().take(255))
                    .collect();
                let text: String = batch.iter().flat_map(|it| [&*it.json, "\n"]).collect();
                file.append(text.as_bytes());
            }
        };
        // It ends when the log is dropped.
        tasks.run_vital("audit-log", async {
            tokio::task::spawn_blocking(write).await.is_ok()
        });
        let size = args.audit_log_batch_buffer_size;
        let permits = Arc::new(Semaphore::new(size as usize));
        Ok(Some(Self {
            lines,
            permits,
            size,
        }))
    }

    /// Starts the record of an authorized read. `None` if it cannot be recorded.
    pub async fn begin<'a>(&'a self, request: &'a RequestContext) -> Option<Record<'a>> {
        let received = Timestamp::now();
        let authenticator = &request.authorizer.authenticator;
        let info = async |caller: &Caller| authenticator.identity(caller).await;
        let (mut user, mut impersonated) = (info(&request.caller).await?, None);
        if let Some(itself) = &request.caller.impersonator {
            impersonated = Some(std::mem::replace(&mut user, info(itself).await?));
        }
        Some(Record {
            permit: self.permits.clone().try_acquire_owned().ok()?,
            id: header(request, AUDIT_ID).unwrap_or_else(|| uuid::Uuid::new_v4().to_string()),
            audit: self,
            request,
            received,
            user,
            impersonated,
        })
    }

    /// Waits a little for the queue to be written.
    pub async fn flush(&self) {
        let emptied = tokio::time::timeout(FLUSH_TIMEOUT, self.permits.acquire_many(self.size));
        if emptied.await.is_err() {
            tracing::error!("some audit events could not be written");
        }
    }
}

fn header(request: &RequestContext, name: &str) -> Option<String> {
    let value = request.head.headers.get(name)?.as_bytes();
    let text = String::from_utf8_lossy(&value[..value.len().min(MAX_HEADER)]);
    (!text.is_empty()).then(|| text.into_owned())
}

/// A read that is being answered. Dropping it records nothing.
pub struct Record<'a> {
    audit: &'a Audit,
    request: &'a RequestContext,
    permit: OwnedSemaphorePermit,
    id: String,
    received: Timestamp,
    user: Arc<Identity>,
    impersonated: Option<Arc<Identity>>,
}

impl Record<'_> {
    pub fn served(self, response: &mut Response<Body>) {
        if let Ok(id) = HeaderValue::from_str(&self.id) {
            response.headers_mut().insert(AUDIT_ID, id);
        }
        let stage = match self.request.info.verb {
            Verb::Watch => "ResponseStarted",
            _ => "ResponseComplete",
        };
        self.write(
            stage,
            json!({"metadata": {}, "code": response.status().as_u16()}),
        );
    }

    pub fn refused(self, error: &ApiError) {
        let status = error.status();
        let status = json!({
            "metadata": {}, "status": "Failure", "reason": status.reason, "code": status.code,
        });
        self.write("ResponseComplete", status);
    }

    fn write(self, stage: &str, status: Value) {
        let (request, attributes) = (self.request, Attributes::to(&self.request.info));
        let parts = [
            ("resource", attributes.resource),
            ("namespace", attributes.namespace),
            ("name", attributes.name),
            ("apiGroup", attributes.group),
            ("apiVersion", attributes.version),
        ];
        let object: Value = parts.into_iter().filter(|(_, it)| !it.is_empty()).collect();
        // As in the apiserver's log, the last is the connection's and the others are unverified.
        let forwarded_for = header(request, "x-forwarded-for").unwrap_or_default();
        let claimed = forwarded_for
            .split(',')
            .filter_map(|it| it.trim().parse().ok());
        let mut sources: Vec<_> = claimed.chain([request.client_ip]).collect();
        sources.dedup();
        let mut event = json!({
            "kind": "Event",
            "apiVersion": "audit.k8s.io/v1",
            "level": "Metadata",
            "auditID": self.id,
            "stage": stage,
            "requestURI": request.query.on(request.head.uri.path()),
            "verb": attributes.verb,
            "user": self.user.user,
            "sourceIPs": sources,
            "objectRef": object,
            "responseStatus": status,
            "requestReceivedTimestamp": format!("{:.6}", self.received),
            "stageTimestamp": format!("{:.6}", Timestamp::now()),
            "annotations": {"authorization.k8s.io/decision": "allow", "kubeveil.io/source": "cache"},
        });
        if let Some(impersonated) = self.impersonated {
            event["impersonatedUser"] = json!(impersonated.user);
        }
        if let Some(agent) = header(request, USER_AGENT.as_str()) {
            event["userAgent"] = agent.into();
        }
        // The writer lives as long as the sender.
        let _ = self.audit.lines.send(Line {
            json: event.to_string(),
            _permit: self.permit,
        });
    }
}
