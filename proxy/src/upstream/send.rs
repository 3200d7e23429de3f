//! Sending one request: to which server, on which connection, and when again.
//!
//! Only a read is ever repeated once it may have reached a server.

use std::error::Error;
use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use futures::StreamExt;
use http::header::{CONTENT_LENGTH, UPGRADE};
use http::{HeaderMap, Method, Request, Response, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Body as _;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use super::headers::{identify, remove_hop_headers};
use super::queue::List;
use super::renewal::Cause;
use super::servers::{CHECK_INTERVAL, Readiness, Server};
use super::transport::{NoDescriptor, Transport};
use super::{
    Credentials, FeedConnection, REQUEST_TIMEOUT, Reply, Result, Unauthenticated, Upstream,
    UpstreamError, UpstreamRequest, in_time,
};
use crate::body::{self, Body, BoxError};
use crate::memory::Share;
use crate::request::{Query, RequestInfo, Verb};

pub const ACCESS_REVIEWS: &str = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews";
pub const SUBJECT_REVIEWS: &str = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
pub const USER_REVIEWS: &str = "/apis/authentication.k8s.io/v1/selfsubjectreviews";
pub const RULES_REVIEWS: &str = "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews";
const FEED_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(15);
const GIVEN_UP: &str = "it has stopped answering";

/// Whose work a request is.
#[derive(Clone, Copy)]
pub(super) enum Purpose<'a> {
    Client,
    Own,
    Feed(&'a FeedConnection),
}

enum Content {
    /// It can be sent again.
    Whole(Bytes),
    Stream(Option<Body>),
}

impl Content {
    fn take(&mut self) -> Body {
        match self {
            Self::Whole(bytes) => body::full(bytes.clone()),
            Self::Stream(body) => body.take().unwrap_or_else(|| body::full("")),
        }
    }
}

#[derive(Clone)]
pub(super) struct Failure {
    cause: Arc<dyn Error + Send + Sync>,
    /// No connection was made, so the server has seen nothing.
    is_unsent: bool,
}

impl Failure {
    pub fn new(cause: impl Into<BoxError>) -> Self {
        Self {
            cause: cause.into().into(),
            is_unsent: false,
        }
    }
}

impl From<hyper_util::client::legacy::Error> for Failure {
    fn from(error: hyper_util::client::legacy::Error) -> Self {
        Self {
            is_unsent: error.is_connect(),
            ..Self::new(error)
        }
    }
}

/// Whether it only asks about its caller, and so changes nothing.
fn is_review(method: &Method, target: &str) -> bool {
    let path = target.split_once('?').map_or(target, |(path, _)| path);
    method == Method::POST && [ACCESS_REVIEWS, RULES_REVIEWS, USER_REVIEWS].contains(&path)
}

fn is_watch(path: &str) -> bool {
    let (path, query) = path.split_once('?').unwrap_or((path, ""));
    (query.contains("watch") || path.contains("/watch/"))
        && RequestInfo::parse(&Method::GET, path, &Query::new(query))
            .is_some_and(|it| it.verb == Verb::Watch)
}

fn address(server: &Server, path: &str, request: &mut Request<()>) -> Result<()> {
    let uri = [&server.base, "/", path.strip_prefix('/').unwrap_or(path)].concat();
    *request.uri_mut() =
        (uri.parse::<http::Uri>()).map_err(|error| UpstreamError::unreachable(&error))?;
    Ok(())
}

/// A body that fails when its server is given up, so that its reader goes on with another.
fn until_given_up(body: Body, given_up: CancellationToken) -> Body {
    let mut chunks = body.into_data_stream();
    body::stream::<BoxError>(async_stream::try_stream! {
        while let Some(chunk) = given_up.run_until_cancelled(chunks.next()).await.ok_or(GIVEN_UP)? {
            yield chunk?;
        }
    })
}

impl Upstream {
    /// Sends a client's request, and returns when the head of the reply is in.
    pub async fn send(
        &self,
        credentials: &Credentials,
        head: (Method, &str, HeaderMap),
        body: Body,
    ) -> Result<Response<Body>> {
        let content = match body.is_end_stream() {
            true => Content::Whole(Bytes::new()),
            false => Content::Stream(Some(body)),
        };
        (self.exchange(credentials, Purpose::Client, head, content)).await
    }

    /// As [`send`](Self::send), with a body that can be sent again.
    pub async fn open(
        &self,
        credentials: &Credentials,
        outgoing: UpstreamRequest,
    ) -> Result<Response<Body>> {
        self.open_for(Purpose::Client, credentials, outgoing).await
    }

    pub(super) async fn open_for(
        &self,
        purpose: Purpose<'_>,
        credentials: &Credentials,
        outgoing: UpstreamRequest,
    ) -> Result<Response<Body>> {
        let head = (outgoing.method, outgoing.path.as_str(), outgoing.headers);
        let opened = self.exchange(credentials, purpose, head, Content::Whole(outgoing.body));
        match purpose {
            Purpose::Client => opened.await,
            _ => in_time(opened).await,
        }
    }

    /// Opens a watch of the proxy's own.
    pub async fn open_feed(
        &self,
        outgoing: UpstreamRequest,
        connection: &FeedConnection,
    ) -> Result<Response<Body>> {
        let opened = self.open_for(Purpose::Feed(connection), Credentials::OWN, outgoing);
        (timeout(FEED_TIMEOUT, opened).await).unwrap_or(Err(UpstreamError::TIMEOUT))
    }

    pub(super) async fn check(&self, server: &Server) -> Readiness {
        let transport = self.renewal.transport.load_full();
        let outgoing = UpstreamRequest::get("/readyz");
        let send = || server.fetch(&transport, Credentials::OWN, outgoing.clone());
        // A kept connection may be dead, and so may one of a balancer's backends.
        let reply = match send().await {
            Err(_) => send().await,
            reply => reply,
        };
        reply.map_or(Readiness::Down, |it| Readiness::of(&it))
    }

    /// Has the servers checked if `sent` is slow or fails.
    async fn minding_outage(
        &self,
        sent: impl Future<Output = Result<Response<Body>, Failure>>,
    ) -> Result<Response<Body>, Failure> {
        let mut sent = pin!(sent);
        let outcome = loop {
            match timeout(CHECK_INTERVAL, &mut sent).await {
                Ok(outcome) => break outcome,
                Err(_) => self.outage.suspicion.notify_one(),
            }
        };
        match &outcome {
            Ok(response) if !response.status().is_server_error() => self.outage.note_reached(),
            _ => self.outage.suspicion.notify_one(),
        }
        outcome
    }

    async fn exchange(
        &self,
        credentials: &Credentials,
        purpose: Purpose<'_>,
        (method, path, mut headers): (Method, &str, HeaderMap),
        mut content: Content,
    ) -> Result<Response<Body>> {
        // Callers share connections, so none may say where a request ends.
        let length = match &content {
            Content::Whole(bytes) => Some(bytes.len() as u64),
            Content::Stream(body) => body.as_ref().and_then(|it| it.size_hint().exact()),
        };
        if let (Some(_), Some(length)) = (headers.remove(CONTENT_LENGTH), length) {
            headers.insert(CONTENT_LENGTH, length.into());
        }
        let is_whole = matches!(content, Content::Whole(_));
        let is_get = method == Method::GET && length == Some(0) && !headers.contains_key(UPGRADE);
        let is_review = is_whole && is_review(&method, path);
        let list =
            (credentials.share.as_ref()).and_then(|it| Some((List::parse(&method, path)?, it)));
        let seated = match list {
            Some((list, share)) => Some(Box::pin(self.queue.seat(list, share)).await?),
            None => None,
        };
        let mut transport = self.renewal.transport_for(credentials.is_own).await;
        let (mut request, mut may_renew) = (Request::new(()), credentials.is_own);
        *request.headers_mut() = identify(&transport, credentials, headers);
        *request.method_mut() = method;
        // The apiserver ends an HTTP/2 connection that has carried an anonymous request.
        let is_shared =
            is_get && is_watch(path) && (credentials.is_own || !credentials.headers.is_empty());
        let (servers, mut retries) = (self.servers.all().len(), 0);
        let mut response = loop {
            let server = self.servers.choose(!matches!(purpose, Purpose::Client));
            address(server, path, &mut request)?;
            let body = content.take();
            let sent = async {
                server.ensure_authenticates(&transport, credentials).await?;
                let way = (credentials, purpose, is_shared);
                attempt(&transport, way, &request, body).await
            };
            let sent = self.minding_outage(sent);
            let wait = credentials.share.as_deref().map(Share::wait_for_upstream);
            let outcome = match servers > 1 && (is_get || is_review) {
                false => sent.await,
                true => {
                    let given_up = server.given_up();
                    let outcome = given_up.run_until_cancelled(Box::pin(sent)).await;
                    let outcome = outcome.unwrap_or_else(|| Err(Failure::new(GIVEN_UP)));
                    outcome.map(|response| response.map(|body| until_given_up(body, given_up)))
                }
            };
            drop(wait);
            let failure = match outcome {
                Ok(response) if response.status() == StatusCode::UNAUTHORIZED && may_renew => {
                    may_renew = false;
                    // Nothing was done, so even a write may go again with a new credential.
                    match Box::pin(self.renewal.renew(&transport, Cause::Refusal)).await {
                        Some(renewed) if is_whole => transport = renewed,
                        _ => break response,
                    }
                    let headers = std::mem::take(request.headers_mut());
                    *request.headers_mut() = identify(&transport, credentials, headers);
                    continue;
                }
                Ok(response) => break response,
                Err(failure) => failure,
            };
            if let Some(refusal) = failure.cause.downcast_ref::<Unauthenticated>() {
                return Err((*refusal).into());
            }
            // That says nothing of the server, and no other would do better.
            if anyhow::Chain::new(&*failure.cause).any(|it| it.is::<NoDescriptor>()) {
                return Err(UpstreamError::unreachable(&*failure.cause));
            }
            if failure.is_unsent {
                (self.servers).set_readiness(server, Readiness::Down, Instant::now());
            }
            // A kept connection may turn out dead, and so may a server.
            let is_safe = match failure.is_unsent {
                true => is_whole && servers > 1,
                false => (is_get || is_review) && !matches!(purpose, Purpose::Feed(_)),
            };
            retries += 1;
            if !is_safe || retries > servers + usize::from(is_shared) {
                return Err(UpstreamError::unreachable(&*failure.cause));
            }
        };

        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            remove_hop_headers(response.headers_mut());
        }
        Ok(match seated {
            Some(list) => list.answered(response),
            None => response,
        })
    }
}

impl Server {
    /// Sends one small request of the proxy's to this very server.
    pub(super) async fn fetch(
        &self,
        transport: &Transport,
        credentials: &Credentials,
        outgoing: UpstreamRequest,
    ) -> Result<Reply, Failure> {
        let mut head = Request::new(());
        address(self, &outgoing.path, &mut head).map_err(Failure::new)?;
        *head.method_mut() = outgoing.method;
        *head.headers_mut() = identify(transport, credentials, outgoing.headers);
        let pool = match credentials.is_own {
            true => &transport.reserved,
            false => &transport.bare.requests,
        };
        let exchange = async {
            let response = pool
                .request(head.map(|()| body::full(outgoing.body)))
                .await?;
            (Reply::collect(response.map(body::boxed)).await).map_err(Failure::new)
        };
        (timeout(REQUEST_TIMEOUT, exchange).await).map_err(Failure::new)?
    }
}

async fn attempt(
    transport: &Arc<Transport>,
    (credentials, purpose, is_shared): (&Credentials, Purpose<'_>, bool),
    head: &Request<()>,
    body: Body,
) -> Result<Response<Body>, Failure> {
    let pools = match credentials.is_own {
        true => &transport.own,
        false => &transport.bare,
    };
    if is_shared
        && !matches!(purpose, Purpose::Feed(_))
        && let Some(response) =
            (Box::pin(pools.watches.request(head)).await).map_err(Failure::new)?
    {
        return Ok(response);
    }
    let request = head.clone().map(|()| body);
    let response = match purpose {
        Purpose::Client => pools.requests.request(request),
        Purpose::Own => transport.reserved.request(request),
        Purpose::Feed(connection) => connection.request(transport, request),
    };
    Ok(response.await?.map(body::boxed))
}
