//! A request that is yet to be counted for its caller.

use std::net::IpAddr;
use std::sync::Arc;

use http::StatusCode;
use http::request::Parts;

use super::{Callers, Row};
use crate::auth::Caller;
use crate::request::RequestInfo;
use crate::telemetry::cache_status::{Bypass, Source};

/// It counts even if it is dropped unanswered: the costliest requests are those whose clients give up.
pub struct OpenRequest<'a> {
    /// `None` once it has been counted.
    callers: Option<&'a Callers>,
    pub caller: &'a Caller,
    pub head: &'a Parts,
    /// `None` if it is not for a resource.
    pub(super) info: Option<&'a RequestInfo>,
    pub(super) address: IpAddr,
    /// `None` unless it is a read.
    pub source: Option<Source>,
    /// The limit that has refused it.
    pub limit: Option<String>,
}

impl Callers {
    pub fn open<'a>(
        &'a self,
        caller: &'a Caller,
        (head, info): (&'a Parts, Option<&'a RequestInfo>),
        address: IpAddr,
    ) -> OpenRequest<'a> {
        OpenRequest {
            callers: Some(self),
            caller,
            head,
            info,
            address,
            source: None,
            limit: None,
        }
    }
}

impl OpenRequest<'_> {
    /// Takes it for a read, and returns where its handler says how it was answered.
    pub fn begin_read(&mut self) -> &mut Source {
        self.source.insert(Source::Forwarded(Bypass::Refused))
    }

    /// Returns the row to which the bytes of the reply belong.
    pub fn close(&mut self, status: Option<StatusCode>) -> Option<Arc<Row>> {
        self.callers.take()?.count(self, status)
    }

    /// Whom it counts for. `None` if nothing shows that its token is real: anyone can make one up,
    /// and claim any name in it.
    pub(super) fn sender(&self, status: Option<StatusCode>) -> Option<&Caller> {
        let was_allowed = status.is_some_and(|it| matches!(it.as_u16(), ..400 | 404 | 409 | 422));
        if was_allowed {
            return Some(self.caller);
        }
        let is_known = !self.caller.is_unverified || status == Some(StatusCode::FORBIDDEN);
        // It may be the impersonation that was refused.
        is_known.then(|| self.caller.impersonator.as_deref().unwrap_or(self.caller))
    }
}

impl Drop for OpenRequest<'_> {
    fn drop(&mut self) {
        self.close(None);
    }
}
