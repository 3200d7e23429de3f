//! One request for a resource, with all that is known about it.

use std::sync::Arc;

use http::header::{ACCEPT_ENCODING, CONTENT_LENGTH, UPGRADE};
use http::request::Parts;
use http::{Response, StatusCode};
use kubeveil_filters::{ResourceRules, Rules};

use crate::body::Body;
use crate::error::Result;
use crate::identity::{Attributes, Caller};
use crate::proxy::Proxy;
use crate::request::{Accept, Query, RequestInfo};
use crate::server::Peer;
use crate::upstream::{Reply, UpstreamRequest};

#[derive(Clone)]
pub struct RequestContext {
    pub proxy: Arc<Proxy>,
    pub peer: Arc<Peer>,
    pub rules: Arc<Rules>,
    pub caller: Caller,
    pub head: Parts,
    pub target: RequestInfo,
    pub query: Query,
    pub accept: Accept,
}

impl RequestContext {
    /// The resource as `plural` or `plural.group`.
    pub fn resource(&self) -> &str {
        self.target.resource.name()
    }

    pub fn resource_rules(&self) -> &Arc<ResourceRules> {
        self.rules.of(self.resource())
    }

    pub fn is_upgrade(&self) -> bool {
        self.head.headers.contains_key(UPGRADE)
    }

    pub async fn may(&self, access: &Attributes<'_>) -> Result<bool> {
        (self.proxy.reviews.allows(&self.proxy, &self.caller, access)).await
    }

    /// Fails with the apiserver's 403 unless the caller may.
    pub async fn require(&self, access: &Attributes<'_>) -> Result<()> {
        (self
            .proxy
            .reviews
            .require(&self.proxy, &self.caller, access))
        .await
    }

    /// The caller's request with another query and no body, for a reply that is not compressed.
    pub fn ask(&self, query: &Query) -> UpstreamRequest {
        let mut ask =
            UpstreamRequest::new(self.head.method.clone(), query.on(self.head.uri.path()));
        ask.headers = self.head.headers.clone();
        ask.headers.remove(ACCEPT_ENCODING);
        ask.headers.remove(CONTENT_LENGTH);
        ask
    }

    /// Sends `ask` as the caller.
    pub async fn open(&self, ask: UpstreamRequest) -> Result<Response<Body>> {
        Ok(self
            .proxy
            .upstream
            .open(&self.caller.credentials, ask)
            .await?)
    }

    /// Sends `ask` as the caller, and reads the whole reply.
    pub async fn fetch(&self, ask: UpstreamRequest) -> Result<Reply> {
        Ok(self
            .proxy
            .upstream
            .fetch(&self.caller.credentials, ask)
            .await?)
    }

    /// Reads what a filter must know to carry out this request, which its caller is not shown.
    /// Someone who may patch need not be allowed to get, so once the request itself is
    /// authorized, the proxy's own right to read stands in.
    pub async fn look_up(&self, ask: UpstreamRequest) -> Result<Reply> {
        let reply = self.fetch(ask.clone()).await?;
        if reply.status != StatusCode::FORBIDDEN {
            return Ok(reply);
        }
        self.require(&Attributes::to(&self.target)).await?;
        let own = self.proxy.upstream.fetch_own(ask).await?;
        Ok(if own.status == reply.status {
            reply
        } else {
            own
        })
    }
}
