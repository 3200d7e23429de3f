//! Asking the apiserver, as the caller, who they are and what they may do.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use http::Method;
use kubeveil_filters::Status;
use moka::future::Cache;
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::caller::fingerprint;
use super::{Caller, Fingerprint, rbac};
use crate::error::{ApiError, Result};
use crate::proxy::Proxy;
use crate::request::RequestInfo;
use crate::upstream::{JSON, UpstreamError, UpstreamRequest};

/// Counted from when the question was sent, so any revocation takes hold within 10 s.
const KEEP: Duration = Duration::from_secs(9);
/// While RBAC is not watched, or has just changed and the apiserver's authorizer may lag.
const KEEP_BRIEFLY: Duration = Duration::from_millis(500);
const AUTHORIZER_LAG: Duration = Duration::from_secs(2);
const MAX_KEPT: u64 = 100_000;
/// A herd of new callers reaches the apiserver this many at a time, which leaves it room to write.
const AT_ONCE: usize = 8;
const TIMEOUT: Duration = Duration::from_secs(20);

/// What a caller wants to do. Empty means any.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Attributes<'a> {
    pub verb: &'a str,
    pub group: &'a str,
    pub version: &'a str,
    pub resource: &'a str,
    pub subresource: &'a str,
    pub namespace: &'a str,
    pub name: &'a str,
    #[serde(skip)]
    pub field_selector: &'a str,
    #[serde(skip)]
    pub label_selector: &'a str,
}

impl<'a> Attributes<'a> {
    pub const LIST_NAMESPACES: Self = Self {
        verb: "list",
        group: "",
        version: "v1",
        resource: "namespaces",
        subresource: "",
        namespace: "",
        name: "",
        field_selector: "",
        label_selector: "",
    };

    /// What the apiserver authorizes for `target`, selectors aside.
    pub fn to(target: &'a RequestInfo) -> Self {
        let resource = &target.resource;
        Self {
            verb: target.verb.name(),
            group: resource.group(),
            version: resource.version(),
            resource: resource.plural(),
            subresource: &target.subresource,
            // A Namespace counts as being inside itself.
            namespace: match (resource.plural(), target.namespace.as_str()) {
                ("namespaces", "") => &target.name,
                (_, namespace) => namespace,
            },
            name: &target.name,
            ..Self::default()
        }
    }

    fn review(&self) -> Value {
        let mut attributes = json!(self);
        let (field, label) = (self.field_selector, self.label_selector);
        for (key, selector) in [("fieldSelector", field), ("labelSelector", label)] {
            if !selector.is_empty() {
                attributes[key] = json!({"rawSelector": selector});
            }
        }
        json!({"spec": {"resourceAttributes": attributes}})
    }

    /// The denial, in the apiserver's words.
    fn denied(&self, user: &str) -> Status {
        let (verb, group) = (self.verb, self.group);
        let resource = [self.resource, self.subresource].join("/");
        let resource = resource.trim_end_matches('/');
        let scope = match self.namespace {
            "" => "at the cluster scope".to_owned(),
            namespace => format!("in the namespace {namespace:?}"),
        };
        let why = format!(
            "User {user:?} cannot {verb} resource {resource:?} in API group {group:?} {scope}"
        );
        let qualified = [self.resource, group].join(".");
        Status::forbidden(qualified.trim_end_matches('.'), self.name, &why)
    }
}

#[derive(Clone)]
struct Kept<T> {
    answer: T,
    until: Instant,
}

/// Only what is allowed is kept. A denial goes on to the apiserver anyway, and so the brief 403s
/// of one that is starting up leave no trace.
pub struct Reviews {
    decisions: Cache<Fingerprint, Kept<bool>>,
    users: Cache<Fingerprint, Kept<Arc<Value>>>,
    /// Part of every decision's key, so that raising it forgets them all.
    epoch: AtomicU64,
    rbac_changed: Mutex<Option<Instant>>,
    turns: Semaphore,
}

impl Reviews {
    pub fn new() -> Self {
        Self {
            decisions: new_cache(),
            users: new_cache(),
            epoch: AtomicU64::new(0),
            rbac_changed: Mutex::new(None),
            turns: Semaphore::new(AT_ONCE),
        }
    }

    pub(super) fn forget_all(&self) {
        *self.rbac_changed.lock() = Some(Instant::now());
        self.epoch.fetch_add(1, Ordering::AcqRel);
    }

    /// Whether the apiserver says yes. An error is its refusal to say, such as a 401.
    pub async fn allows(
        &self,
        proxy: &Proxy,
        caller: &Caller,
        access: &Attributes<'_>,
    ) -> Result<bool> {
        let epoch = self.epoch.load(Ordering::Acquire).to_le_bytes();
        let asked = [
            access.verb,
            access.group,
            access.version,
            access.resource,
            access.subresource,
            access.namespace,
            access.name,
            access.field_selector,
            access.label_selector,
        ];
        let who = [&caller.identity[..], &epoch];
        let key = fingerprint(who.into_iter().chain(asked.map(str::as_bytes)));
        let decide = async || {
            let path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews";
            let (sent, status) = self.ask(proxy, caller, path, access.review()).await?;
            let changed = *self.rbac_changed.lock();
            let is_settled = changed.is_none_or(|changed| changed + AUTHORIZER_LAG < sent);
            let answer = status["allowed"] == true;
            let keep = match answer {
                true if is_settled && rbac::is_followed(proxy) => KEEP,
                true => KEEP_BRIEFLY,
                false => Duration::ZERO,
            };
            let until = sent + keep;
            Ok(Kept { answer, until })
        };
        kept_or(&self.decisions, key, decide).await
    }

    /// As [`allows`](Self::allows), with a 403 for no.
    pub async fn require(
        &self,
        proxy: &Proxy,
        caller: &Caller,
        access: &Attributes<'_>,
    ) -> Result<()> {
        if self.allows(proxy, caller, access).await? {
            return Ok(());
        }
        let user = self.user(proxy, caller).await.unwrap_or_default();
        Err(access
            .denied(user["username"].as_str().unwrap_or(""))
            .into())
    }

    /// The caller's `UserInfo`; null if the apiserver is too old to say (before 1.28).
    pub async fn user(&self, proxy: &Proxy, caller: &Caller) -> Result<Arc<Value>> {
        if caller.is_anonymous() {
            let groups = ["system:unauthenticated"];
            return Ok(json!({"username": "system:anonymous", "groups": groups}).into());
        }
        let look_up = async || {
            let path = "/apis/authentication.k8s.io/v1/selfsubjectreviews";
            let (sent, mut status) = match self.ask(proxy, caller, path, json!({})).await {
                Err(ApiError::Response(reply)) if reply.status == 404 => {
                    (Instant::now(), json!({}))
                }
                other => other?,
            };
            let answer = status.get_mut("userInfo").map(Value::take);
            let (answer, until) = (Arc::new(answer.unwrap_or_default()), sent + KEEP);
            Ok(Kept { answer, until })
        };
        kept_or(&self.users, caller.identity, look_up).await
    }

    /// When the review was sent, and its status.
    async fn ask(
        &self,
        proxy: &Proxy,
        caller: &Caller,
        path: &str,
        review: Value,
    ) -> Result<(Instant, Value)> {
        let ask = UpstreamRequest::new(Method::POST, path).body(JSON, review.to_string());
        let in_turn = async {
            let own_turns = (proxy.users).review_turns(&caller.sponsor.unwrap_or(caller.user));
            let _own_turn = match &own_turns {
                Some(turns) => turns.acquire().await.ok(),
                None => None,
            };
            let _turn = self.turns.acquire().await;
            let sent = Instant::now();
            proxy.metrics.reviews.inc();
            let reply = proxy.upstream.fetch(&caller.credentials, ask).await?;
            let mut review: Value = reply.success()?.json()?;
            let status = review.get_mut("status").map(Value::take);
            Ok((sent, status.unwrap_or_default()))
        };
        let answer = tokio::time::timeout(TIMEOUT, in_turn).await;
        answer.map_err(|_| UpstreamError::Timeout)?
    }
}

fn new_cache<T: Clone + Send + Sync + 'static>() -> Cache<Fingerprint, Kept<T>> {
    let builder = Cache::builder().max_capacity(MAX_KEPT).time_to_live(KEEP);
    builder.build()
}

/// The kept answer, or else one new answer for all who ask at the same time.
async fn kept_or<T, F>(
    cache: &Cache<Fingerprint, Kept<T>>,
    key: Fingerprint,
    ask: impl FnOnce() -> F,
) -> Result<T>
where
    T: Clone + Send + Sync + 'static,
    F: Future<Output = Result<Kept<T>>>,
{
    match cache.get(&key).await {
        Some(kept) if kept.until > Instant::now() => return Ok(kept.answer),
        Some(_) => cache.invalidate(&key).await,
        None => {}
    }
    let kept = Box::pin(cache.try_get_with(key, ask())).await;
    let shared =
        |error: Arc<ApiError>| Arc::try_unwrap(error).unwrap_or_else(|e| e.status().into());
    kept.map(|kept| kept.answer).map_err(shared)
}
