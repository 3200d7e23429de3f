//! The way of every request: who is calling, which path it takes, and what is recorded of it.

use std::sync::Arc;
use std::time::Instant;

use http::header::{CONNECTION, UPGRADE};
use http::request::Parts;
use http::{HeaderValue, Request, Response};
use hyper::body::Body as _;
use kubeveil_filters::Rules;

use crate::body::Body;
use crate::call::RequestContext;
use crate::error::{ApiError, Result};
use crate::forward::{Tunnel, forward};
use crate::identity::Caller;
use crate::limits::{Kind, Seat};
use crate::proxy::Proxy;
use crate::read::{self, Bypass, Source};
use crate::request::{Accept, Query, RequestInfo};
use crate::server::{Peer, TrackedBody};
use crate::write;

/// What the apiserver allows for the request line and the headers together.
pub const MAX_HEAD_BYTES: usize = (1 << 20) + 4096;
pub const MAX_HEADERS: usize = 512;

pub async fn handle(
    proxy: Arc<Proxy>,
    peer: Arc<Peer>,
    request: Request<Body>,
) -> Response<TrackedBody> {
    let started = Instant::now();
    let mut activity = peer.begin_request();
    let (mut head, body) = request.into_parts();
    tidy_headers(&mut head, &peer);
    let query = Query::new(head.uri.query().unwrap_or(""));
    let target = RequestInfo::parse(&head.method, head.uri.path(), &query);
    let accept = Accept::of(&head.headers);
    let rules = proxy.rules();

    let (mut seats, mut source) = (Seats::default(), Source::Forwarded(Bypass::Refused));
    let claim = Claim::of(&head, target.as_ref(), &body);
    let caller = admit(&proxy, &rules, &peer, &head, claim, &mut seats).await;
    let newcomer = (caller.as_ref().ok()).and_then(|it| it.sponsor.map(|_| it.user));
    let (call, unrouted);
    let (result, call, accept, target) = match (caller, target) {
        (Ok(caller), Some(target)) => {
            call = RequestContext {
                proxy: proxy.clone(),
                peer,
                rules,
                caller,
                head,
                target,
                query,
                accept,
            };
            let result = match call.target.verb.is_read() {
                true => read::serve(&call, body, &mut source).await,
                false => Box::pin(write::serve(&call, body)).await,
            };
            (result, Some(&call), &call.accept, Some(&call.target))
        }
        (Ok(caller), None) => {
            let result = Box::pin(forward(&proxy, &caller, &head, body)).await;
            (result, None, &accept, None)
        }
        (Err(error), target) => {
            unrouted = target;
            (Err(error), None, &accept, unrouted.as_ref())
        }
    };
    let mut response = result.unwrap_or_else(|error| error.into_response(accept));

    let read = target.filter(|target| target.verb.is_read());
    if read.is_some() {
        (response.headers_mut()).append("cache-status", source.header());
    }
    let (source, status) = (read.map(|_| source), response.status());
    let resource = (proxy.metrics).count_request(target, source, status, started.elapsed());
    if let (Some(call), Some(Source::Forwarded(reason))) = (call, source) {
        let (path, code) = (call.head.uri.path(), status.as_u16());
        tracing::debug!(path, code, reason = reason.name(), from = %call.peer.address, "forwarded a read");
        Box::pin((proxy.metrics).count_caller(call, resource, reason, status)).await;
    }
    // Someone who pages through a log may pause for as long as they like.
    let is_stream = target.is_some_and(|it| it.is_long_running() && !it.carries_object());
    activity.must_keep_reading = !(is_stream && status.is_success());
    if let Some(user) = newcomer.filter(|_| status.is_success()) {
        Box::pin(proxy.users.accept(user)).await;
    }
    let mut seat = seats.own;
    if let Some(tunnel) = response.extensions_mut().remove::<Tunnel>()
        && let Some(seat) = seat.take()
    {
        tokio::spawn(tunnel.run(seat));
    }
    response.map(|body| TrackedBody::new(body, activity, seat))
}

/// What a request takes of its user's limits.
struct Claim {
    kind: Kind,
    head_bytes: usize,
    body_bytes: usize,
}

impl Claim {
    fn of(head: &Parts, target: Option<&RequestInfo>, body: &Body) -> Self {
        let headers = head.headers.iter();
        let of_headers = headers.map(|(name, value)| name.as_str().len() + value.len());
        let of_uri = head.uri.path_and_query().map_or(0, |it| it.as_str().len());
        let stated = body.size_hint().upper().unwrap_or(u64::MAX);
        let of_body = stated.min(write::MAX_BODY as u64) as usize;
        Self {
            kind: match target.is_some_and(RequestInfo::is_long_running) {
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
    sponsors: Option<Seat>,
}

async fn admit(
    proxy: &Arc<Proxy>,
    rules: &Rules,
    peer: &Peer,
    head: &Parts,
    claim: Claim,
    seats: &mut Seats,
) -> Result<Caller> {
    if claim.head_bytes > MAX_HEAD_BYTES || head.headers.len() > MAX_HEADERS {
        return Err(ApiError::LargeHead);
    }
    let caller = Caller::of(proxy, peer, &head.headers)?;
    let bytes = claim.head_bytes + claim.body_bytes;
    let take = |account, kind| Seat::take(proxy, &rules.config().limits, account, kind, bytes);
    seats.own = Some(take(caller.user, claim.kind)?);
    if let Some(sponsor) = caller.sponsor {
        seats.sponsors = Some(take(sponsor, Kind::Request)?);
    }
    if proxy.upstream.could_leave_prefix(head.uri.path()) {
        return Err(ApiError::Unsupported("pass on a path with . or .. in it"));
    }
    caller.impersonate(proxy, &head.headers).await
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
