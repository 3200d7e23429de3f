//! One request for a resource, with all that is known about it.

use std::net::IpAddr;
use std::sync::Arc;

use http::header::{ACCEPT_ENCODING, CONTENT_LENGTH, UPGRADE};
use http::request::Parts;
use http::{Response, StatusCode};
use kubeveil_filters::{Plan, ResourceRules, Rules};

use crate::auth::{Attributes, Authorizer, Caller};
use crate::body::Body;
use crate::handlers::error::Result;
use crate::memory::Charge;
use crate::render::Negotiated;
use crate::request::{Accept, Query, RequestInfo};
use crate::upstream::high_water::Shown;
use crate::upstream::{Reply, Upstream, UpstreamRequest};

#[derive(Clone)]
pub struct RequestContext {
    /// With `authorizer`, what it takes to act as the caller.
    pub upstream: Arc<Upstream>,
    pub authorizer: Arc<Authorizer>,
    pub client_ip: IpAddr,
    pub rules: Arc<Rules>,
    pub caller: Caller,
    pub head: Parts,
    pub info: RequestInfo,
    pub query: Query,
    pub accept: Accept,
}

impl RequestContext {
    /// The resource as `plural` or `plural.group`.
    pub fn resource(&self) -> &str {
        self.info.resource.name()
    }

    pub fn resource_rules(&self) -> &Arc<ResourceRules> {
        self.rules.of(self.resource())
    }

    pub fn is_upgrade(&self) -> bool {
        self.head.headers.contains_key(UPGRADE)
    }

    /// Raises the resource's high-water mark by what the caller is about to be shown.
    pub fn record_shown(&self, shown: Shown<'_>) {
        (self.upstream.marks).record(self.resource(), &self.info.namespace, shown);
    }

    /// An empty charge to this request.
    pub fn charge(&self) -> Charge {
        Charge::of(self.caller.credentials.share.as_ref())
    }

    /// Says how much memory in objects its reply keeps alive, for when memory is short.
    pub fn keeps_objects(&self, estimate: impl Fn() -> usize + Send + Sync + 'static) {
        if let Some(share) = &self.caller.credentials.share {
            share.keeps_objects(estimate);
        }
    }

    pub async fn may(&self, attributes: &Attributes<'_>) -> Result<bool> {
        Ok(self.authorizer.allows(&self.caller, attributes).await?)
    }

    /// Fails with the apiserver's 403 unless the caller may.
    pub async fn require(&self, attributes: &Attributes<'_>) -> Result<()> {
        Ok(self.authorizer.require(&self.caller, attributes).await?)
    }

    /// Fails with the apiserver's 403 unless the caller may make this very request.
    pub async fn authorize(&self) -> Result<()> {
        self.require(&Attributes::to(&self.info)).await
    }

    pub fn negotiate(&self, plan: &Plan) -> Result<Negotiated> {
        Negotiated::new(&self.info, &self.query, &self.accept, plan).map_err(Into::into)
    }

    /// Passes the request on as it came, and its reply back.
    pub async fn forward(&self, body: Body) -> Result<Response<Body>> {
        super::forward(&self.upstream, &self.caller, &self.head, None, body).await
    }

    /// The caller's request with another query and no body, for a reply that is not compressed.
    pub fn to_upstream(&self, query: &Query) -> UpstreamRequest {
        let mut outgoing =
            UpstreamRequest::new(self.head.method.clone(), query.on(self.head.uri.path()));
        outgoing.headers = self.head.headers.clone();
        outgoing.headers.remove(ACCEPT_ENCODING);
        outgoing.headers.remove(CONTENT_LENGTH);
        outgoing
    }

    /// As [`to_upstream`](Self::to_upstream), for a reply that a filter can read.
    pub fn negotiated(&self, negotiated: &Negotiated, query: &Query) -> UpstreamRequest {
        self.to_upstream(&negotiated.query(query))
            .accept(&negotiated.accept)
    }

    /// Sends `outgoing` as the caller.
    pub async fn open(&self, outgoing: UpstreamRequest) -> Result<Response<Body>> {
        let credentials = &self.caller.credentials;
        Ok(self.upstream.open(credentials, outgoing).await?)
    }

    /// Sends `outgoing` as the caller, and reads the whole reply.
    pub async fn fetch(&self, outgoing: UpstreamRequest) -> Result<Reply> {
        let credentials = &self.caller.credentials;
        Ok(self.upstream.fetch(credentials, outgoing).await?)
    }

    /// Reads what a filter must know to carry out this request, which its caller is not shown.
    /// Someone who may patch need not be allowed to get, so once the request itself is
    /// authorized, the proxy's own right to read stands in.
    pub async fn look_up(&self, outgoing: UpstreamRequest) -> Result<Reply> {
        let reply = self.fetch(outgoing.clone()).await?;
        if reply.status != StatusCode::FORBIDDEN {
            return Ok(reply);
        }
        self.authorize().await?;
        let own = self.upstream.fetch_own(outgoing).await?;
        Ok(if own.status == reply.status {
            reply
        } else {
            own
        })
    }
}
