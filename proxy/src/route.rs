//! The way of every request: who is calling, which path it takes, and what is recorded of it.

use std::sync::Arc;
use std::time::Instant;

use http::header::{CONNECTION, UPGRADE};
use http::request::Parts;
use http::{HeaderValue, Request, Response};
use kubeveil_filters::Rules;

use crate::body::Body;
use crate::call::Call;
use crate::error::Result;
use crate::forward::{Tunnel, forward};
use crate::identity::Caller;
use crate::limits::Seat;
use crate::proxy::Proxy;
use crate::read::{self, Bypass, Source};
use crate::request::{Accept, Query, Target};
use crate::server::{Peer, Tracked};
use crate::write;

pub async fn handle(
    proxy: Arc<Proxy>,
    peer: Arc<Peer>,
    request: Request<Body>,
) -> Response<Tracked> {
    let started = Instant::now();
    let mut activity = peer.begin_request();
    let (mut head, body) = request.into_parts();
    tidy_headers(&mut head, &peer);
    let query = Query::new(head.uri.query().unwrap_or(""));
    let target = Target::parse(&head.method, head.uri.path(), &query);
    let accept = Accept::of(&head.headers);
    let rules = proxy.rules();

    let (mut seat, mut source) = (None, Source::Forwarded(Bypass::Refused));
    let caller = admit(&proxy, &rules, &peer, &head, target.as_ref(), &mut seat).await;
    let (call, unrouted);
    let (result, call, accept, target) = match (caller, target) {
        (Ok(caller), Some(target)) => {
            call = Call {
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
        (Err(refusal), target) => {
            unrouted = target;
            (Err(refusal), None, &accept, unrouted.as_ref())
        }
    };
    let mut response = result.unwrap_or_else(|refusal| refusal.into_response(accept));

    let read = target.filter(|target| target.verb.is_read());
    if let Some(read) = read {
        (response.headers_mut()).append("cache-status", source.header());
        // Someone who pages through a log may pause for as long as they like.
        activity.must_keep_reading = read.carries_object();
    }
    let (source, status) = (read.map(|_| source), response.status());
    let resource = (proxy.metrics).count_request(target, source, status, started.elapsed());
    if let (Some(call), Some(Source::Forwarded(reason))) = (call, source) {
        let (path, code) = (call.head.uri.path(), status.as_u16());
        tracing::debug!(path, code, reason = reason.name(), from = %call.peer.address, "forwarded a read");
        Box::pin((proxy.metrics).count_caller(call, resource, reason, status)).await;
    }
    if let Some(tunnel) = response.extensions_mut().remove::<Tunnel>()
        && let Some(seat) = seat.take()
    {
        tokio::spawn(tunnel.run(seat));
    }
    response.map(|body| Tracked::new(body, activity, seat))
}

async fn admit(
    proxy: &Arc<Proxy>,
    rules: &Rules,
    peer: &Peer,
    head: &Parts,
    target: Option<&Target>,
    seat: &mut Option<Seat>,
) -> Result<Caller> {
    let caller = Caller::of(proxy, peer, &head.headers)?;
    let (limits, is_watch) = (
        &rules.config().limits,
        target.is_some_and(Target::is_long_running),
    );
    *seat = Some(Seat::take(proxy, limits, caller.user, is_watch)?);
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
