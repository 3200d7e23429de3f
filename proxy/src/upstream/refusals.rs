//! The proxy's own reads that the apiserver has refused.
//!
//! Stores and controllers try again and again. Their attempts are answered from here, so the
//! apiserver is asked again only when RBAC changes or after minutes.

use std::time::{Duration, Instant};

use http::{Method, Response, StatusCode};
use moka::future::Cache;
use parking_lot::Mutex;

use super::send::Purpose;
use super::servers::Readiness;
use super::{Credentials, Reply, Result, Upstream, UpstreamRequest, in_time};
use crate::body::Body;
use crate::memory::expiring;
use crate::request::Query;

/// How long the apiserver's authorizer may take to act on a change that the proxy has seen.
pub const AUTHORIZER_LAG: Duration = Duration::from_secs(2);
const KEEP: Duration = Duration::from_secs(180);
const MAX_KEPT: u64 = 10_000;

pub(super) struct Refusals {
    /// With the time at which each was asked.
    kept: Cache<String, (Instant, Reply)>,
    rbac_changed_at: Mutex<Option<Instant>>,
    is_ready: Cache<(), bool>,
}

impl Default for Refusals {
    fn default() -> Self {
        Self {
            kept: expiring(MAX_KEPT, KEEP),
            rbac_changed_at: Mutex::default(),
            is_ready: expiring(1, Duration::from_secs(1)),
        }
    }
}

/// What RBAC goes by. A field selector can name an object.
fn key(target: &str) -> String {
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let query = Query::new(query);
    let (watch, fields) = (query.flag("watch"), query.text("fieldSelector"));
    format!("{path} {watch:?} {fields}")
}

impl Upstream {
    /// Lets refused reads be asked again.
    pub fn note_rbac_change(&self) {
        *self.refusals.rbac_changed_at.lock() = Some(Instant::now());
    }

    /// As [`open`](Self::open), with the proxy's own identity.
    pub async fn open_own(&self, outgoing: UpstreamRequest) -> Result<Response<Body>> {
        let open = |outgoing| self.open_for(Purpose::Own, Credentials::OWN, outgoing);
        self.unless_refused(outgoing, open).await
    }

    pub(super) async fn unless_refused<F: Future<Output = Result<Response<Body>>>>(
        &self,
        outgoing: UpstreamRequest,
        open: impl FnOnce(UpstreamRequest) -> F,
    ) -> Result<Response<Body>> {
        if outgoing.method != Method::GET {
            return open(outgoing).await;
        }
        let (refusals, key) = (&self.refusals, key(&outgoing.path));
        if let Some((asked, reply)) = refusals.kept.get(&key).await {
            let changed = *refusals.rbac_changed_at.lock();
            let is_outdated = changed.is_some_and(|it| asked < it + AUTHORIZER_LAG);
            if !is_outdated || asked.elapsed() < AUTHORIZER_LAG / 4 {
                return Ok(reply.into_response());
            }
        }
        let (asked, response) = (Instant::now(), open(outgoing).await?);
        if response.status() != StatusCode::FORBIDDEN {
            refusals.kept.invalidate(&key).await;
            return Ok(response);
        }
        let reply = in_time(Reply::collect(response)).await?;
        if Box::pin(self.is_ready()).await {
            refusals.kept.insert(key, (asked, reply.clone())).await;
        }
        Ok(reply.into_response())
    }

    /// An apiserver that is starting denies everyone until it has read RBAC.
    pub async fn is_ready(&self) -> bool {
        let ask = async { self.check(self.servers.choose(true)).await == Readiness::Ready };
        self.refusals.is_ready.get_with((), ask).await
    }
}
