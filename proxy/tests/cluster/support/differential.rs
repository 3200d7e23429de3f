//! Sends one request to the apiserver and to the proxy, and holds the proxy to the same answer.

use std::ops::Deref;

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use kubeveil_local::{Reply, Request};
use serde_json::Value;

use super::{Api, Event, Events, Object, decode, eventually};

/// The `Cache-Status` of a hit by `cache.maxStaleness`.
pub const BOUNDED: &str = "kubeveil; hit; detail=bounded";

/// Where the proxy must say that an answer came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// The cache.
    Hit,
    /// The apiserver.
    Forwarded,
    /// No demand: for writes, and for errors that either may word.
    Either,
}

impl Source {
    /// Whether a `Cache-Status` header says so.
    pub fn check(self, cache_status: &str) -> Result<()> {
        let says_so = match self {
            Self::Hit => cache_status == "kubeveil; hit",
            Self::Forwarded => cache_status.starts_with("kubeveil; fwd=bypass; detail="),
            Self::Either => true,
        };
        ensure!(
            says_so,
            "Cache-Status is {cache_status:?}, expected {self:?}"
        );
        Ok(())
    }
}

/// One caller's two routes. It dereferences to the one through the proxy.
#[derive(Clone)]
pub struct Pair {
    /// Straight to the apiserver.
    pub direct: Api,
    /// Through the proxy.
    pub proxied: Api,
}

impl Pair {
    /// Asserts that status, content type and body agree, and that the proxy's answer, which it
    /// returns, came from `source`. A list's own resourceVersion moves with every write to the
    /// cluster, so it is only checked to be no older than its items.
    ///
    /// It waits for a store to fill. It tries again only where two right answers differ: a read
    /// that names a resourceVersion has shown other versions, or the apiserver's own Table has
    /// changed meanwhile, as it does with the clock.
    pub async fn agree(&self, request: impl Into<Request>, source: Source) -> Reply {
        let request = request.into();
        let may_lag = request.target.contains("resourceVersion=");
        let is_table = (request.headers.iter()).any(|(_, value)| value.contains("as=Table"));
        eventually(&request, async || {
            let direct = self.direct.send(&request).await;
            let proxied = self.proxied.send(&request).await;
            if let Err(difference) = compare(&direct, &proxied) {
                let may_differ = (may_lag && versions(&direct) != versions(&proxied))
                    || (is_table && compare(&direct, &self.direct.send(&request).await).is_err());
                assert!(may_differ, "{request}: {difference}");
                return Err(difference);
            }
            source
                .check(proxied.header("cache-status"))
                .map(|()| proxied)
        })
        .await
    }

    /// Opens a watch on both routes and asserts that the first `count` changes agree.
    pub async fn agree_on_events(
        &self,
        request: impl Into<Request>,
        source: Source,
        count: usize,
    ) -> Vec<Event> {
        let request = request.into();
        let mut direct = self.direct.watch(&request).await;
        let mut proxied = self.watch_from(&request, source).await;
        assert_eq!(
            proxied.watch.header("content-type"),
            direct.watch.header("content-type"),
            "{request}"
        );
        let mut events = Vec::new();
        for position in 0..count {
            let event = proxied.next_change().await;
            assert_eq!(
                event,
                direct.next_change().await,
                "event {position} of {request}"
            );
            events.push(event);
        }
        events
    }

    /// Opens a watch through the proxy, again and again until it is served from `source`.
    pub async fn watch_from(&self, request: impl Into<Request>, source: Source) -> Events {
        let request = request.into();
        eventually(&request, async || {
            let events = self.proxied.watch(&request).await;
            source
                .check(events.watch.header("cache-status"))
                .map(|()| events)
        })
        .await
    }
}

impl Deref for Pair {
    type Target = Api;

    fn deref(&self) -> &Api {
        &self.proxied
    }
}

/// Which state a reply shows: the versions of its objects, or else its status.
fn versions(reply: &Reply) -> Vec<String> {
    let body = comparable(reply);
    let members = (body.get("items").or(body.get("rows"))).and_then(Value::as_array);
    let version = |it: &Value| it.get("object").unwrap_or(it).version().to_owned();
    match members {
        Some(members) => members.iter().map(version).collect(),
        None => vec![reply.status.to_string(), version(&body)],
    }
}

fn compare(direct: &Reply, proxied: &Reply) -> Result<()> {
    let head = |reply: &Reply| (reply.status, reply.header("content-type").to_owned());
    ensure!(
        head(direct) == head(proxied),
        "the answers differ\napiserver: {direct:?}\n    proxy: {proxied:?}"
    );
    let (direct, proxied) = (comparable(direct), comparable(proxied));
    ensure!(
        direct == proxied,
        "the bodies differ\napiserver: {direct}\n    proxy: {proxied}"
    );
    Ok(())
}

fn comparable(reply: &Reply) -> Value {
    let content_type = reply.header("content-type");
    let readable = content_type.contains("json") || content_type.contains("protobuf");
    if !readable || reply.body.is_empty() || !reply.header("content-encoding").is_empty() {
        return reply.body.escape_ascii().to_string().into();
    }
    let mut body = decode(reply);
    if body.get("items").is_none() && body.get("rows").is_none() {
        return body;
    }
    let version = |object: &Value| object.version().parse::<u64>().ok();
    let newest = body["items"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(version)
        .max();
    assert!(
        version(&body) >= newest,
        "a list is older than its items: {reply:?}"
    );
    body["metadata"]["resourceVersion"] = version(&body).is_some().into();
    if let Some(token) = body["metadata"]["continue"]
        .as_str()
        .filter(|token| !token.is_empty())
    {
        let token: Value =
            serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(token).unwrap()).unwrap();
        // The apiserver writes and reads it with or without a leading slash.
        let start = token["start"]
            .as_str()
            .unwrap()
            .trim_start_matches('/')
            .to_owned();
        body["metadata"]["continue"] = token.with("rv", Value::Null).with("start", start);
    }
    body
}
