//! Discovery, OpenAPI and `/version`, from the cache.
//!
//! A request costs the apiserver at most one of its own. Where the caller is not yet known to be
//! allowed, a conditional request as the caller both authorizes them and confirms the copy.

mod cache;
mod outage;

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::header::{ACCEPT, CONTENT_TYPE, ETAG, IF_NONE_MATCH, USER_AGENT};
use http::request::Parts;
use http::{HeaderMap, Method, Response, StatusCode};

use super::audit::AUDIT_ID;
use super::error::{ApiError, Result};
use super::{ReadHandler, forward, stale};
use crate::auth::{Attributes, Authorizer, Caller};
use crate::body::{self, Body};
use crate::gzip::{is_large, mark_gzipped};
use crate::request::{Query, Resource};
use crate::telemetry::cache_status::{Bypass, Source, require};
pub use cache::DiscoveryCache;
use cache::{DiscoveryDocument, DiscoveryKey, Fetched};

/// Conditions and ranges that are left to the apiserver.
const UNUSUAL: [&str; 4] = ["if-match", "if-unmodified-since", "range", "upgrade"];

/// A request for one of these documents.
pub struct DiscoveryRequest<'a> {
    head: &'a Parts,
    query: &'a Query,
    /// The group and version that it is about, if it is about one.
    pub about: Option<Resource>,
    /// Whether a CRD must show in it as soon as that is established. OpenAPI lags anyway.
    needs_proof: bool,
}

impl<'a> DiscoveryRequest<'a> {
    pub fn parse(head: &'a Parts, query: &'a Query) -> Option<Self> {
        let path = head.uri.path().strip_prefix('/')?;
        let segments: Vec<_> = path.strip_suffix('/').unwrap_or(path).split('/').collect();
        let is_plain = |it: &&str| !it.contains('%') && !matches!(*it, "" | "." | "..");
        let about = |group, version| Some(Resource::new(group, version, ""));
        let (about, needs_proof) = match segments[..] {
            _ if head.method != Method::GET || !segments.iter().all(is_plain) => return None,
            ["version" | "api"] | ["openapi", "v2" | "v3"] => (None, false),
            ["api", version] | ["openapi", "v3", "api", version] => (about("", version), false),
            ["apis"] | ["apis", _] => (None, true),
            ["apis", group, version] => {
                (about(group, version), !about(group, version)?.is_built_in())
            }
            ["openapi", "v3", "apis", group, version] => (about(group, version), false),
            _ => return None,
        };
        Some(Self {
            head,
            query,
            about,
            needs_proof,
        })
    }

    /// A request with any other parameter is forwarded.
    pub fn has_usual_query(&self) -> bool {
        self.query.has_only(&["timeout", "hash"])
            && (self.query.get("timeout").is_none() || self.query.timeout().is_some())
    }

    fn key(&self, handler: &ReadHandler, caller: &Caller) -> Result<DiscoveryKey, Bypass> {
        let (headers, path) = (&self.head.headers, self.head.uri.path());
        require(handler.services.rules.get().may_cache("*"), Bypass::Never)?;
        require(!caller.is_anonymous(), Bypass::Unauthorized)?;
        let tags = headers
            .get_all(IF_NONE_MATCH)
            .iter()
            .map(|it| it.as_bytes());
        let is_one_tag = |(position, tag): (usize, &[u8])| {
            position == 0 && tag.starts_with(b"\"") && !tag.contains(&b',')
        };
        let is_usual = tags.enumerate().all(is_one_tag)
            && !UNUSUAL.iter().any(|it| headers.contains_key(*it))
            && self.has_usual_query();
        require(is_usual, Bypass::Parameter)?;
        let is_local = (self.about.as_ref()).is_none_or(|it| handler.registry.is_local(it));
        require(is_local, Bypass::Uncacheable)?;
        let accept = headers.get(ACCEPT).cloned();
        let offers = accept.as_ref().and_then(|it| it.to_str().ok());
        let is_aggregated = offers.is_some_and(|it| it.contains("as=APIGroupDiscoveryList"));
        let names_address = path.trim_end_matches('/') == "/api" && !is_aggregated;
        Ok(DiscoveryKey {
            target: self.query.without(&["timeout"]).on(path),
            accept,
            forwarded_for: (headers.get("x-forwarded-for").cloned()).filter(|_| names_address),
        })
    }

    /// Answers it, and says in `source` where from, also when it fails.
    pub async fn serve(
        &self,
        parts: (&ReadHandler, &Authorizer),
        caller: &Caller,
        gzips: bool,
        source: &mut Source,
    ) -> Result<Response<Body>> {
        let (services, fresh) = (&parts.0.services, self.answer(parts, caller, gzips, source));
        let may_be_stale = |_: &Duration| !stale::must_be_fresh(&self.head.headers, "");
        let Some(max_age) = services.stale_if_error().filter(may_be_stale) else {
            return fresh.await;
        };
        let stale = self.answer_stale(parts, (caller, max_age), gzips);
        let (answer, stale) =
            stale::fresh_or_stale(&services.upstream.outage, Box::pin(fresh), stale).await;
        *source = stale.unwrap_or(*source);
        answer
    }

    async fn answer_stale(
        &self,
        (handler, authorizer): (&ReadHandler, &Authorizer),
        (caller, max_age): (&Caller, Duration),
        gzips: bool,
    ) -> Option<Response<Body>> {
        let (documents, caller) = (&handler.documents, stale::caller(caller, max_age)?);
        let kept = documents
            .acceptable(self.key(handler, &caller).ok()?)
            .await?;
        let attributes = Attributes::of_path(self.head.uri.path());
        let proven_at = documents.proven_at(&kept, self.needs_proof);
        let is_usable = !kept.is_too_large && proven_at.elapsed() <= max_age;
        (is_usable && authorizer.has_allowed(&caller, &attributes).await).then_some(())?;
        let mut response = self.respond(kept, gzips).await;
        stale::warn(&mut response, proven_at);
        Some(response)
    }

    async fn answer(
        &self,
        (handler, authorizer): (&ReadHandler, &Authorizer),
        caller: &Caller,
        gzips: bool,
        source: &mut Source,
    ) -> Result<Response<Body>> {
        let (documents, key) = (&handler.documents, self.key(handler, caller));
        let kept = match &key {
            Ok(key) => documents.document(key).await,
            Err(_) => None,
        };
        let is_too_large = kept.as_ref().is_some_and(|it| it.is_too_large);
        let key = match key {
            Ok(key) if !is_too_large => key,
            unusable => {
                *source = Source::Forwarded(unusable.err().unwrap_or(Bypass::MaxMemory));
                let upstream = &handler.services.upstream;
                let sent = forward(upstream, caller, self.head, None, body::full(""));
                return handler.limits.apply(caller, (self.head, None), sent).await;
            }
        };
        *source = Source::Forwarded(kept.as_ref().map_or(Bypass::Filling, |_| Bypass::Unproven));
        let attributes = Attributes::of_path(self.head.uri.path());
        // The audit log here has no such events, so with one the apiserver must see each request.
        let answer = match kept.as_ref().filter(|_| handler.audit.is_none()) {
            Some(kept) => {
                self.reuse((documents, authorizer), (caller, &attributes), &key, kept)
                    .await?
            }
            None => None,
        };
        let fetched = match answer {
            Some(answer) => answer,
            None => {
                let _in_flight = handler.limits.admit(caller, (self.head, None)).await?;
                let sent = Instant::now();
                let fetched = documents
                    .fetch_document(&key, kept, &caller.credentials, self.audited_headers())
                    .await?;
                authorizer.record_allowed(caller, &attributes, sent).await;
                fetched
            }
        };
        if fetched.is_unchanged {
            *source = Source::Hit;
        }
        let mut response = self.respond(fetched.document, gzips).await;
        response.headers_mut().extend(fetched.own_headers);
        Ok(response)
    }

    /// The copy that is `kept`, or its successor. `None` if the caller must ask the apiserver.
    async fn reuse(
        &self,
        (documents, authorizer): (&Arc<DiscoveryCache>, &Authorizer),
        (caller, attributes): (&Caller, &Attributes<'_>),
        key: &DiscoveryKey,
        kept: &Arc<DiscoveryDocument>,
    ) -> Result<Option<Fetched>> {
        let is_allowed = authorizer.has_allowed(caller, attributes).await;
        // A review costs the apiserver less than sending it again, or than asking for each token.
        let tries_cache =
            is_allowed || !kept.headers.contains_key(ETAG) || authorizer.shares_with(caller);
        if tries_cache && documents.is_current(kept, self.needs_proof).await {
            let is_allowed =
                is_allowed || matches!(authorizer.allows_read(caller, attributes).await, Ok(true));
            return Ok(is_allowed.then(|| Fetched {
                document: kept.clone(),
                is_unchanged: true,
                own_headers: HeaderMap::new(),
            }));
        }
        if !is_allowed {
            return Ok(None);
        }
        match documents.revalidate(key, kept).await {
            // An apiserver in trouble must not be asked twice. Its reply was the proxy's.
            Some(Err(error)) if error.code().is_none_or(|it| it == 429 || it >= 500) => {
                Err(ApiError::from(error).status().into())
            }
            fetched => Ok(fetched.and_then(Result::ok)),
        }
    }

    /// The request's headers that the apiserver's audit log records.
    fn audited_headers(&self) -> HeaderMap {
        let audited = [USER_AGENT.as_str(), AUDIT_ID, "x-forwarded-for"];
        (self.head.headers.iter())
            .filter(|(name, _)| audited.contains(&name.as_str()))
            .map(|(name, value)| (name.clone(), value.clone()))
            .collect()
    }

    async fn respond(&self, document: Arc<DiscoveryDocument>, gzips: bool) -> Response<Body> {
        let mut response = Response::new(body::full(document.body.clone()));
        *response.headers_mut() = document.headers.clone();
        let tag = document.headers.get(ETAG);
        if tag.is_some() && tag == self.head.headers.get(IF_NONE_MATCH) {
            response.headers_mut().remove(CONTENT_TYPE);
            *response.status_mut() = StatusCode::NOT_MODIFIED;
            return response.map(|_| body::full(""));
        }
        if gzips
            && is_large(document.body.len())
            && let Ok(gzipped) = tokio::task::spawn_blocking(move || document.gzipped()).await
        {
            return mark_gzipped(response.map(|_| body::full(gzipped)));
        }
        response
    }
}
