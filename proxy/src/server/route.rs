//! The way of every request: parse it, authenticate and limit its caller, hand it to a handler,
//! and count it.

use std::sync::Arc;
use std::time::Instant;

use futures::future::AbortHandle;
use http::header::{CONNECTION, COOKIE, UPGRADE};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Request, Response, Version};
use hyper::body::Body as _;
use kubeveil_filters::Rules;

use super::limits::{Kind, Limiter, Seat};
use super::peer::Activity;
use super::{Callers, Peer, TrackedBody};
use crate::auth::{Authenticator, Authorizer, Caller};
use crate::body::Body;
use crate::gzip::compress_watch;
use crate::handlers::{
    ApiError, DiscoveryRequest, MAX_BODY, ReadHandler, RequestContext, Tunnel, WebhookHandler,
    WriteHandler, forward,
};
use crate::memory::{Charge, SMALL, Share};
use crate::request::{Accept, Query, RequestInfo};
use crate::services::Services;
use crate::telemetry::cache_status::{Bypass, Source};

/// What the apiserver allows for the request line and the headers together.
pub const MAX_HEAD_BYTES: usize = (1 << 20) + 4096;
pub const MAX_HEADERS: usize = 512;

/// The connection is closed with no reply, as the apiserver's would be. Some clients retry that for
/// ever, and exit on a 503. In HTTP/2 it would end the client's open watches too, so that gets a 503.
#[derive(Debug, thiserror::Error)]
#[error("the apiserver is down")]
pub(super) struct Unreachable;

pub struct Router {
    pub services: Arc<Services>,
    pub authenticator: Arc<Authenticator>,
    pub limiter: Arc<Limiter>,
    pub reads: Arc<ReadHandler>,
    pub writes: WriteHandler,
    pub webhooks: WebhookHandler,
    pub authorizer: Arc<Authorizer>,
    pub callers: Arc<Callers>,
}

impl Router {
    pub(super) async fn handle(
        &self,
        peer: Arc<Peer>,
        abort: Option<AbortHandle>,
        request: Request<Body>,
    ) -> Result<Response<TrackedBody>, Unreachable> {
        let (started, version) = (Instant::now(), request.version());
        let mut activity = peer.begin_request(abort);
        let (mut head, body) = request.into_parts();
        tidy_headers(&mut head, &peer);
        let query = Query::new(head.uri.query().unwrap_or(""));
        let info = RequestInfo::parse(&head.method, head.uri.path(), &query);
        let (accept, rules) = (Accept::of(&head.headers), self.services.rules.get());

        let mut seats = Seats::default();
        let is_read = info.as_ref().is_some_and(|it| it.verb.is_read());
        let claim = Claim::of(&head, info.as_ref(), &body);
        let mut caller = self.authenticate(&peer, &mut head, &claim).await;
        let admitted = match &mut caller {
            Ok(caller) => {
                let on = (&*peer, &activity);
                self.admit(&rules, on, (caller, &head), claim, &mut seats)
                    .await
            }
            Err(_) => Ok(()),
        };
        let (request, unrouted, other);
        let (address, mut open, limits) = (peer.address.ip(), None, &self.reads.limits);
        let (result, accept, info) = match (caller, info) {
            (Ok(caller), Some(info)) => {
                let gzips =
                    (self.reads.gzip).take_accept_encoding(address, (&mut head, &info), &query);
                request = RequestContext {
                    upstream: self.services.upstream.clone(),
                    authorizer: self.authorizer.clone(),
                    client_ip: address,
                    rules,
                    caller,
                    head,
                    info,
                    query,
                    accept,
                };
                let asked = (&request.head, Some(&request.info));
                let open = open.insert(self.callers.open(&request.caller, asked, address));
                let result = match (admitted, is_read.then(|| open.begin_read())) {
                    (Err(error), _) => Err(error),
                    (_, Some(source)) => self.reads.serve(&request, body, source).await,
                    (_, None) => {
                        let write = self.writes.serve(&request, body);
                        Box::pin(limits.apply(&request.caller, asked, write)).await
                    }
                };
                let result = result.map(|it| if gzips { compress_watch(it) } else { it });
                (result, &request.accept, Some(&request.info))
            }
            (Ok(caller), None) => {
                other = (caller, head);
                let (caller, head) = &other;
                let open = open.insert(self.callers.open(caller, (head, None), address));
                let discovery = DiscoveryRequest::parse(head, &query);
                let result = match (admitted, discovery.map(|it| (it, open.begin_read()))) {
                    (Err(error), _) => Err(error),
                    (_, Some((discovery, source))) => {
                        let gzips = self.reads.gzip.apply_to(address, &head.headers);
                        let parts = (&*self.reads, &*self.authorizer);
                        Box::pin(discovery.serve(parts, caller, gzips, source)).await
                    }
                    (_, None) => {
                        let sent = forward(&self.services.upstream, caller, head, None, body);
                        Box::pin(limits.apply(caller, (head, None), sent)).await
                    }
                };
                (result, &accept, None)
            }
            (Err(error), info) => {
                unrouted = info;
                (Err(error), &accept, unrouted.as_ref())
            }
        };
        let limit = result.as_ref().err().and_then(ApiError::limit);
        let is_unavailable = result.as_ref().is_err_and(|it| it.status().code == 503);
        let mut response = result.unwrap_or_else(|error| error.into_response(accept));

        let throttled = limit.as_ref().map(|_| Source::Throttled);
        if let (Some(open), Some(limit)) = (&mut open, limit) {
            self.services.metrics.count_throttled(&limit, false);
            (open.source, open.limit) = (open.source.and(throttled), Some(limit));
        }
        let refused = is_read.then_some(Source::Forwarded(Bypass::Refused));
        let (source, status) = (
            open.as_ref().map_or(refused, |it| it.source),
            response.status(),
        );
        if let Some(source) = source {
            (response.headers_mut()).append("cache-status", source.header());
        }
        (self.services.metrics).count_request(
            info,
            throttled.or(source),
            status,
            started.elapsed(),
        );
        if let (Some(open), Some(Source::Forwarded(reason))) = (&open, source) {
            let (path, code) = (open.head.uri.path(), status.as_u16());
            tracing::debug!(path, code, reason = reason.name(), from = %peer.address, "forwarded a read");
        }
        let row = open.as_mut().and_then(|it| it.close(Some(status)));
        let outage = &self.services.upstream.outage;
        // Before any apiserver has answered, the cause may be a wrong setting, which a Status names.
        if is_unavailable && outage.availability().was_reached && Box::pin(outage.confirm()).await {
            // Another replica may have what this one lacks, or still reach the apiserver.
            peer.go_away.cancel();
            if version < Version::HTTP_2 {
                return Err(Unreachable);
            }
        }
        // Someone who pages through a log may pause for as long as they like.
        let is_stream = info.is_some_and(|it| it.is_long_running() && !it.carries_object());
        activity.must_keep_reading = !(is_stream && status.is_success());
        if let Some(open) = &open {
            self.authenticator.note_reply(open.caller, status);
        }
        let mut seat = seats.own;
        if let Some(tunnel) = response.extensions_mut().remove::<Tunnel>() {
            let (seat, row) = (seat.take(), row.clone());
            tokio::spawn(self.services.tasks.guard("tunnel", async {
                tunnel
                    .run(move |sent| row.iter().for_each(|it| it.add_bytes(sent.len())))
                    .await;
                drop(seat);
            }));
        }
        Ok(
            response
                .map(|body| TrackedBody::new(body, activity, seat, seats.share).counted_in(row)),
        )
    }

    /// The sender of an AdmissionReview is not authenticated, so its address is charged for it.
    pub(super) async fn review(
        &self,
        peer: Arc<Peer>,
        abort: Option<AbortHandle>,
        request: Request<Body>,
    ) -> Response<TrackedBody> {
        let (activity, rules) = (peer.begin_request(abort), self.services.rules.get());
        let (share, mut seat) = (Share::new(peer.account, activity.stream()), None);
        let answer = async {
            let limits = &rules.config().limits;
            seat = Some(self.limiter.take(limits, peer.account, Kind::Request, 0)?);
            self.webhooks.serve(request, Charge::of(Some(&share))).await
        };
        let response = answer
            .await
            .unwrap_or_else(|error| error.into_response(&Accept::of(&HeaderMap::new())));
        response.map(|body| TrackedBody::new(body, activity, seat, Some(share)))
    }

    async fn authenticate(
        &self,
        peer: &Peer,
        head: &mut Parts,
        claim: &Claim,
    ) -> Result<Caller, ApiError> {
        let (headers, bytes) = (MAX_HEADERS, MAX_HEAD_BYTES);
        if claim.head_bytes > bytes || head.headers.len() > headers {
            return Err(ApiError::LargeHead { headers, bytes });
        }
        let certificate = peer.certificate();
        Ok((self.authenticator)
            .authenticate(&certificate, peer.account, &mut head.headers)
            .await?)
    }

    /// Takes the request's part of its caller's limits, and takes on whom it impersonates.
    async fn admit(
        &self,
        rules: &Rules,
        (peer, activity): (&Peer, &Activity),
        (caller, head): (&mut Caller, &Parts),
        claim: Claim,
        seats: &mut Seats,
    ) -> Result<(), ApiError> {
        let (limits, bytes) = (&rules.config().limits, claim.head_bytes + claim.body_bytes);
        let take = |account, kind| self.limiter.take(limits, account, kind, bytes);
        let mut charged = caller.account;
        seats.own = Some(take(charged, claim.kind)?);
        if caller.is_unverified {
            charged = peer.account;
            seats.of_address = Some(take(charged, Kind::Request)?);
        }
        let share = Share::new(charged, activity.stream());
        caller.credentials.share = Some(share.clone());
        // With no room, this is where the account that holds most is refused.
        let large_head = match claim.head_bytes {
            ..=SMALL => 0,
            bytes => 2 * bytes,
        };
        seats._head = Some(seats.share.insert(share).reserve(large_head).await?);
        if self.services.upstream.could_leave_prefix(head.uri.path()) {
            return Err(ApiError::Unsupported("pass on a path with . or .. in it"));
        }
        Ok(caller.impersonate(&self.authorizer, &head.headers).await?)
    }
}

/// What a request takes of its user's limits.
struct Claim {
    kind: Kind,
    head_bytes: usize,
    body_bytes: usize,
}

impl Claim {
    fn of(head: &Parts, info: Option<&RequestInfo>, body: &Body) -> Self {
        let headers = head.headers.iter();
        let of_headers = headers.map(|(name, value)| name.as_str().len() + value.len());
        let of_uri = head.uri.path_and_query().map_or(0, |it| it.as_str().len());
        let stated = body.size_hint().upper().unwrap_or(u64::MAX);
        let of_body = stated.min(MAX_BODY as u64) as usize;
        Self {
            kind: match info.is_some_and(RequestInfo::is_long_running) {
                true => Kind::Watch,
                false => Kind::Request,
            },
            head_bytes: of_uri + of_headers.sum::<usize>(),
            body_bytes: of_body,
        }
    }
}

#[derive(Default)]
struct Seats {
    /// Held until the reply has been sent.
    own: Option<Seat>,
    /// Held until the reply begins.
    of_address: Option<Seat>,
    _head: Option<Charge>,
    share: Option<Arc<Share>>,
}

fn tidy_headers(head: &mut Parts, peer: &Peer) {
    let headers = &mut head.headers;
    // `Upgrade` means nothing unless `Connection` names it, and forwarding would add that.
    let names_upgrade = |value: &HeaderValue| {
        (value.to_str()).is_ok_and(|value| value.to_ascii_lowercase().contains("upgrade"))
    };
    if headers.contains_key(UPGRADE) && !headers.get_all(CONNECTION).iter().any(names_upgrade) {
        headers.remove(UPGRADE);
    }
    // HTTP/2 may split the header, and HTTP/1.1 may not (RFC 9113, 8.2.3).
    if head.version == Version::HTTP_2 && headers.get_all(COOKIE).iter().count() > 1 {
        let crumbs: Vec<_> = headers
            .get_all(COOKIE)
            .iter()
            .map(HeaderValue::as_bytes)
            .collect();
        if let Ok(joined) = HeaderValue::from_bytes(&crumbs.join(&b"; "[..])) {
            headers.insert(COOKIE, joined);
        }
    }
    // For the apiserver's audit log, which reads the first of these headers only.
    let forwarded_for = match headers.get("x-forwarded-for") {
        Some(earlier) => {
            let both = [earlier.as_bytes(), b", ", peer.address_header.as_bytes()].concat();
            HeaderValue::from_bytes(&both).unwrap_or_else(|_| peer.address_header.clone())
        }
        None => peer.address_header.clone(),
    };
    headers.insert("x-forwarded-for", forwarded_for);
}
