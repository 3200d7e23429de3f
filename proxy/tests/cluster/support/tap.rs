//! An HTTP relay on loopback that tampers with the watches of one resource, and counts requests.
//!
//! A [`super::Relay`] delays a feed and a proof alike, so by the time the proof arrives the feed has
//! caught up. This one lets the feed fall behind alone.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use http::Response;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use kubeveil_local::{Client, Credential, Endpoint, Request, Watch};
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::{JSON, Stub};

const EVENTS_IN_FLIGHT: usize = 1024;

type Body = UnsyncBoxBody<Bytes, anyhow::Error>;

#[derive(Clone, Copy, Default)]
struct Faults {
    delay: Duration,
    /// The delay of feeds, on top of that of all watches.
    feed_delay: Duration,
    refusal: Option<u16>,
    history_start: u64,
    lost: Option<&'static str>,
    /// What is in the bodies of the creates that wait.
    held_writes: Option<&'static str>,
    held_lists: &'static [&'static str],
    cuts: u64,
    /// Whether the last of them was a clean end.
    ends_cleanly: bool,
}

struct Shared {
    apiserver: Client,
    plural: String,
    faults: watch::Sender<Faults>,
    requests: Mutex<Vec<(Instant, String)>>,
    /// Each open watch holds a clone.
    watches: Arc<()>,
}

/// An HTTP/1.1 front of an apiserver. It runs on the test's runtime until it is dropped.
pub struct Tap {
    server: Stub,
    shared: Arc<Shared>,
}

impl Tap {
    /// What is in the URL of a feed, and of no client's watch.
    pub const FEED: &str = "?watch=1&allowWatchBookmarks=1&resourceVersion=";

    /// Faults and counts concern the paths that end in `plural`. All else passes.
    pub async fn on(plural: &str, apiserver: &Endpoint) -> Self {
        let shared = Arc::new(Shared {
            apiserver: apiserver.client(&Credential::Anonymous),
            plural: plural.to_owned(),
            faults: watch::Sender::default(),
            requests: Mutex::default(),
            watches: Arc::new(()),
        });
        let served = shared.clone();
        let answer = move |request| answer(served.clone(), request);
        let server = Stub::listen(Some(super::tls::self_signed()), answer).await;
        Self { server, shared }
    }

    /// The apiserver, as reached through the tap.
    pub fn endpoint(&self) -> &Endpoint {
        &self.server.endpoint
    }

    /// Delivers events this much later.
    pub fn delay(&self, delay: Duration) {
        self.shared.faults.send_modify(|it| it.delay = delay);
    }

    /// The same for the proxy's feeds alone.
    pub fn delay_feeds(&self, delay: Duration) {
        self.shared.faults.send_modify(|it| it.feed_delay = delay);
    }

    /// Breaks the open watches off.
    pub fn cut(&self) {
        (self.shared.faults).send_modify(|it| (it.cuts, it.ends_cleanly) = (it.cuts + 1, false));
    }

    /// Ends the open watches cleanly, as a gateway does.
    pub fn end(&self) {
        (self.shared.faults).send_modify(|it| (it.cuts, it.ends_cleanly) = (it.cuts + 1, true));
    }

    /// Answers new watches with this status, or with `None` lets them through again.
    /// A 429 has `Retry-After: 1`.
    pub fn refuse(&self, status: Option<u16>) {
        self.shared.faults.send_modify(|it| it.refusal = status);
    }

    /// Answers a new watch from before `version` with 410.
    pub fn forget_before(&self, version: &str) {
        (self.shared.faults).send_modify(|it| it.history_start = version.parse().unwrap());
    }

    /// Drops every event that contains `text`.
    pub fn lose(&self, text: &'static str) {
        self.shared.faults.send_modify(|it| it.lost = Some(text));
    }

    /// Keeps creates waiting, or lets them go on.
    pub fn hold_writes(&self, holds: bool) {
        (self.shared.faults).send_modify(|it| it.held_writes = holds.then_some(""));
    }

    /// Keeps creates waiting whose body contains `text`.
    pub fn hold_writes_of(&self, text: &'static str) {
        (self.shared.faults).send_modify(|it| it.held_writes = Some(text));
    }

    /// Keeps lists waiting whose URL contains one of `texts`, and lets all others go on.
    pub fn hold_lists(&self, texts: &'static [&'static str]) {
        self.shared.faults.send_modify(|it| it.held_lists = texts);
    }

    /// When each request came whose `METHOD path?query` contains `text`.
    pub fn requests(&self, text: &str) -> Vec<Instant> {
        let requests = self.shared.requests.lock();
        let found = requests.iter().filter(|(_, line)| line.contains(text));
        found.map(|(at, _)| *at).collect()
    }

    /// How many watches are open.
    pub fn open_watches(&self) -> usize {
        Arc::strong_count(&self.shared.watches) - 1
    }
}

async fn answer(shared: Arc<Shared>, request: http::Request<Incoming>) -> Result<Response<Body>> {
    let (head, body) = request.into_parts();
    let mut request = Request::new(head.method.clone(), head.uri.to_string());
    request.body = body.collect().await?.to_bytes();
    for (name, value) in head.headers.iter().filter(|(name, _)| *name != "host") {
        request = request.header(name.as_str(), value.to_str()?);
    }
    let parameter = |key: &str| {
        let mut pairs = head.uri.query()?.split('&');
        pairs.find_map(|pair| pair.strip_prefix(key)?.strip_prefix('='))
    };
    let is_tapped = head.uri.path().ends_with(&shared.plural);
    if is_tapped {
        let line = format!("{} {}", head.method, head.uri);
        shared.requests.lock().push((Instant::now(), line));
    }
    if is_tapped && head.method == http::Method::POST {
        let mut faults = shared.faults.subscribe();
        let body = String::from_utf8_lossy(&request.body);
        let is_held = |it: &Faults| it.held_writes.is_some_and(|text| body.contains(text));
        faults.wait_for(|it| !is_held(it)).await?;
    }
    if is_tapped && head.method == http::Method::GET && parameter("watch").is_none() {
        let is_held = |it: &Faults| (it.held_lists.iter()).any(|it| request.target.contains(it));
        let mut faults = shared.faults.subscribe();
        faults.wait_for(|it| !is_held(it)).await?;
    }
    if !is_tapped || parameter("watch").is_none() {
        return pass(&shared, request).await;
    }

    let faults = *shared.faults.borrow();
    let from = parameter("resourceVersion").and_then(|it| it.parse().ok());
    let (from, oldest) = (from.unwrap_or(0), faults.history_start);
    let is_forgotten = (1..oldest).contains(&from);
    let expired = json!({
        "kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Failure",
        "message": format!("too old resource version: {from} ({oldest})"),
        "reason": "Expired", "code": 410,
    });
    let wants_json = head.headers.get("accept").is_none_or(|it| it == JSON);
    let (status, text) = match faults.refusal {
        Some(status) => (status, "refused by the tap".to_owned()),
        // The apiserver uses both forms.
        None if is_forgotten && wants_json => {
            (200, json!({"type": "ERROR", "object": expired}).to_string())
        }
        None if is_forgotten => (410, expired.to_string()),
        None => {
            let watch = shared.apiserver.watch(&request).await?;
            if !watch.status.is_success() {
                // A refusal is no stream of events, so it is fetched again and passed on whole.
                return pass(&shared, request).await;
            }
            let mut response = Response::builder().status(watch.status);
            response = response.header("content-type", watch.header("content-type"));
            let is_feed = request.target.contains(Tap::FEED);
            let events = tampered(shared, watch, is_feed, faults.cuts).map_ok(Frame::data);
            return Ok(response.body(StreamBody::new(events).boxed_unsync())?);
        }
    };
    let mut response = Response::builder()
        .status(status)
        .header("content-type", JSON);
    if status == 429 {
        response = response.header("retry-after", "1");
    }
    Ok(response.body(Full::from(text + "\n").map_err(Into::into).boxed_unsync())?)
}

async fn pass(shared: &Shared, request: Request) -> Result<Response<Body>> {
    let response = shared.apiserver.open(request).await?;
    Ok(response.map(|body| body.map_err(Into::into).boxed_unsync()))
}

fn tampered(
    shared: Arc<Shared>,
    watch: Watch,
    is_feed: bool,
    cuts: u64,
) -> impl Stream<Item = Result<Bytes>> {
    let open = shared.watches.clone();
    let events = stream::try_unfold((watch, open), |(mut watch, open)| async {
        let Some(mut event) = watch.next_frame().await? else {
            return anyhow::Ok(None);
        };
        if watch.header("content-type").contains("protobuf") {
            let length = u32::try_from(event.len())?.to_be_bytes();
            event = [&length[..], &event].concat().into();
        }
        Ok(Some((event, (watch, open))))
    });
    let changes = shared.faults.subscribe();
    let delayed = events.map_ok(move |event| {
        let Faults {
            delay,
            feed_delay,
            lost,
            ..
        } = *shared.faults.borrow();
        let is_lost = lost.is_some_and(|text| String::from_utf8_lossy(&event).contains(text));
        let due = sleep(delay + feed_delay * u32::from(is_feed));
        async move {
            due.await;
            Ok(if is_lost { Bytes::new() } else { event })
        }
    });
    let delayed = Box::pin(delayed.try_buffered(EVENTS_IN_FLIGHT));
    stream::unfold(
        (delayed, changes),
        move |(mut events, mut changes)| async move {
            let next = tokio::select! {
                biased;
                cut = changes.wait_for(|it| it.cuts != cuts) => match cut {
                    Ok(cut) if cut.ends_cleanly => return None,
                    _ => Err(anyhow::anyhow!("cut by the tap")),
                },
                event = events.next() => event?,
            };
            Some((next, (events, changes)))
        },
    )
}
