//! Filtered lists that have just found no room.
//!
//! The apiserver has done its work by then, and clients repeat a request after a 429.

use std::time::Duration;

use moka::future::Cache;

use crate::auth::{Fingerprint, fingerprint};
use crate::handlers::context::RequestContext;
use crate::handlers::error::{ApiError, Result};
use crate::memory::{NoRoom, expiring};
use crate::render::Negotiated;
use crate::upstream::UpstreamError;

/// As long as client-go's retries of one request take.
const KEEP: Duration = Duration::from_secs(10);

pub struct TooLarge(Cache<Fingerprint, ()>);

impl Default for TooLarge {
    fn default() -> Self {
        Self(expiring(1024, KEEP))
    }
}

impl TooLarge {
    /// Awaits `list`, unless the same `request` has just failed for lack of room.
    pub(super) async fn unless_known<T>(
        &self,
        request: &RequestContext,
        negotiated: &Negotiated,
        list: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let target = (request.query.without(&["resourceVersion"])).on(request.head.uri.path());
        let key = fingerprint([
            &request.caller.fingerprint,
            target.as_bytes(),
            negotiated.accept.as_bytes(),
            &[negotiated.is_yaml.into()],
        ]);
        if self.0.contains_key(&key) {
            return Err(NoRoom.into());
        }
        let listed = list.await;
        if let Err(ApiError::Upstream(UpstreamError::NoRoom(_))) = listed {
            self.0.insert(key, ()).await;
        }
        listed
    }
}
