//! Sending what a resource's machine asks for. Each request is a stream of the inputs that it gives.

use std::sync::Arc;
use std::time::Duration;

use async_stream::{stream, try_stream};
use futures::stream::{BoxStream, once};
use futures::{FutureExt, Stream, StreamExt};
use http::header::RETRY_AFTER;
use kubeveil_cache::wire::Encoding;
use kubeveil_cache::{Snapshot, Watermark};

use super::definition::until_redefined;
use super::describe::{FillError, describe};
use super::driver::Published;
use super::machine::{End, FeedInput, Input, Loss, Request, index};
use super::view::Method;
use super::{Description, Registry};
use crate::freshness::{list_digest, probe};
use crate::request::Query;
use crate::upstream::{Events, FeedConnection, Part, Result, Upstream, UpstreamError};

pub(super) struct Requests {
    registry: Arc<Registry>,
    published: Arc<Published>,
    connections: [Arc<FeedConnection>; 2],
}

fn of_feed(
    encoding: Encoding,
    inputs: impl Stream<Item = FeedInput> + Send + 'static,
) -> BoxStream<'static, Input> {
    inputs.map(move |it| Input::Feed(encoding, it)).boxed()
}

impl Requests {
    pub fn new(registry: Arc<Registry>, published: Arc<Published>) -> Self {
        Self {
            registry,
            published,
            connections: Default::default(),
        }
    }

    pub fn send(&mut self, request: Request) -> BoxStream<'static, Input> {
        let (registry, published) = (self.registry.clone(), self.published.clone());
        let upstream = registry.services.upstream.clone();
        match request {
            Request::Describe(encoding, form) => {
                let key = published.key.encoded(encoding);
                let rules = registry
                    .services
                    .rules
                    .get()
                    .of(key.resource.name())
                    .clone();
                let room = registry.room();
                let described = async move {
                    let described = describe(&upstream, (key, form), rules, room).await;
                    described
                        .map_or_else(FeedInput::ListFailed, |it| FeedInput::Described(it.into()))
                };
                of_feed(encoding, described.into_stream())
            }
            Request::List(description, version) => {
                let encoding = description.key.encoding;
                of_feed(encoding, list(upstream, description, version))
            }
            Request::Watch {
                description,
                after,
                length,
                is_on_same_connection,
            } => {
                let encoding = description.key.encoding;
                let connection = &mut self.connections[index(encoding)];
                if !is_on_same_connection {
                    *connection = Arc::default();
                }
                let watch = watch((upstream, connection.clone()), description, after, length);
                of_feed(encoding, watch)
            }
            Request::Check(description, sample) => {
                let encoding = description.key.encoding;
                of_feed(encoding, check(upstream, description, sample).into_stream())
            }
            Request::AwaitRedefinition(description) => {
                let encoding = description.key.encoding;
                let lost = async move { until_redefined(&registry, &description).await };
                of_feed(encoding, lost.map(FeedInput::Lose).into_stream())
            }
            Request::Probe(description) => Box::pin(once(async move {
                let (key, is_namespaced) = (&description.key, description.is_namespaced);
                let version = probe(&upstream, &key.resource, is_namespaced, &key.namespace).await;
                let digest = None;
                let listed = version.map(|version| Watermark { version, digest });
                Input::Listed(Method::Probe, listed.ok())
            })),
            Request::Compare => Box::pin(once(async move {
                let listed = list_digest(&upstream, &published.key).await;
                Input::Listed(Method::Comparison, listed.ok())
            })),
            Request::Etcd => Box::pin(once(async move {
                let (resource, location) = (&published.key.resource, &published.location);
                Input::Revision(match &registry.etcd {
                    Some(etcd) => etcd.revision(&upstream, resource, location).await,
                    None => None,
                })
            })),
        }
    }
}

fn list(
    upstream: Arc<Upstream>,
    description: Arc<Description>,
    version: Option<u64>,
) -> impl Stream<Item = FeedInput> {
    let query = version.map_or_else(Query::default, |it| Query::default().at_exactly(it));
    let inputs = try_stream! {
        for await part in upstream.pages((description.key.clone(), description.form), query, None) {
            yield match part? {
                Part::EndOfPage(page, _) => FeedInput::EndOfPage(page),
                Part::Items(items) => {
                    let objects = items.iter().map(|it| description.object(it));
                    FeedInput::Items(objects.collect::<Result<_, _>>()?)
                }
            };
        }
    };
    inputs.map(|input: Result<_, FillError>| input.unwrap_or_else(FeedInput::ListFailed))
}

/// A check that fails finds nothing. The comparison beside it fails too if the apiserver is unwell.
async fn check(
    upstream: Arc<Upstream>,
    description: Arc<Description>,
    sample: Option<Arc<Snapshot>>,
) -> FeedInput {
    if let Ok(true) = description.is_outdated(&upstream).await {
        return FeedInput::Lose(Loss::DefinitionChanged);
    }
    if let Some(state) = sample
        && let Ok(true) = description.has_other_defaults(&upstream, &state).await
    {
        return FeedInput::Lose(Loss::Diverged);
    }
    FeedInput::Checked
}

fn watch(
    (upstream, connection): (Arc<Upstream>, Arc<FeedConnection>),
    description: Arc<Description>,
    after: u64,
    length: Duration,
) -> impl Stream<Item = FeedInput> {
    let seconds = length.as_secs();
    let query =
        format!("watch=1&allowWatchBookmarks=1&resourceVersion={after}&timeoutSeconds={seconds}");
    let outgoing = (description.key).request(description.form, &Query::new(query));
    let opener = upstream.clone();
    let inputs = try_stream! {
        let mut events = Events::of(opener.open_feed(outgoing, &connection).await?).await?;
        yield FeedInput::Opened;
        while let Some(first) = events.next().await? {
            // All that has arrived is published as one state. What precedes an ERROR event counts.
            let mut changes = Vec::new();
            let read = (std::iter::once(Ok(first)).chain(events.ready()))
                .try_for_each(|frame| description.change(&frame?).map(|it| changes.push(it)));
            yield FeedInput::Events(changes);
            read?;
        }
        yield FeedInput::Ended(End::Clean);
    };
    stream! {
        for await input in inputs {
            yield match input {
                Ok(input) => input,
                Err(error) => FeedInput::Ended(end_of(&upstream, error).await),
            };
        }
    }
}

async fn end_of(upstream: &Upstream, error: UpstreamError) -> End {
    tracing::debug!("a feed broke: {error}");
    match (error.code(), &error) {
        (Some(410), _) => End::Expired(oldest_in(&error.to_string())),
        (Some(404), _) => End::NotFound,
        (Some(403), _) if upstream.is_ready().await => End::Forbidden,
        (_, UpstreamError::Response(reply)) => {
            let asked = reply.headers.get(RETRY_AFTER);
            let seconds = asked.and_then(|it| it.to_str().ok()?.parse().ok());
            End::Failed(Duration::from_secs(seconds.unwrap_or(0)))
        }
        (_, error) => {
            if let UpstreamError::Unreachable(_) = error {
                // What cut this connection may have left the idle ones open and dead.
                upstream.drop_idle_connections();
            }
            End::Failed(Duration::ZERO)
        }
    }
}

/// The number in parentheses in `too old resource version: 5 (90)`.
fn oldest_in(message: &str) -> Option<u64> {
    let (_, rest) = message.rsplit_once('(')?;
    rest.split_once(')')?.0.parse().ok()
}
