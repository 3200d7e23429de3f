//! One caller's view of one server, which fails the test when a request cannot be made.

use std::time::Duration;

use kubeveil_local::{Client, Credential, Endpoint, Protocol, Reply, Request, Watch};
use serde_json::Value;

use super::wire::protobuf_event;
use super::{Hit, Object, Source, eventually, in_time, names, same};

/// The message of the apiserver's 429 while its own cache of a resource starts, as it does after
/// every change of a CRD. It answers nothing that a test asks, so it is waited out, as client-go does.
const STARTING: &str = "storage is (re)initializing";
const STARTING_PAUSE: Duration = Duration::from_millis(50);

/// A client for tests.
#[derive(Clone)]
pub struct Api {
    /// The client underneath, for a request that may fail to connect.
    pub client: Client,
}

impl Api {
    /// Calls `endpoint` as `credential`.
    pub fn new(endpoint: &Endpoint, credential: &Credential) -> Self {
        Self {
            client: endpoint.client(credential),
        }
    }

    /// The same in a chosen HTTP version.
    pub fn speaking(protocol: Protocol, endpoint: &Endpoint, credential: &Credential) -> Self {
        Self {
            client: Client::new(endpoint, credential, protocol).unwrap(),
        }
    }

    /// The reply, whatever its status. A bare path is a GET.
    pub async fn send(&self, request: impl Into<Request>) -> Reply {
        let request = request.into();
        in_time(&request, async {
            loop {
                let reply = self.client.send(&request).await.unwrap();
                if reply.status != 429 || !reply.text().contains(STARTING) {
                    return reply;
                }
                tokio::time::sleep(STARTING_PAUSE).await;
            }
        })
        .await
    }

    /// The JSON of a reply that must be a success.
    pub async fn json(&self, request: impl Into<Request>) -> Value {
        let request = request.into();
        let reply = self.send(&request).await;
        assert!(reply.status.is_success(), "{request}: {reply:?}");
        reply.json().unwrap()
    }

    /// The names in a list or Table.
    pub async fn names(&self, request: impl Into<Request>) -> Vec<String> {
        names(&self.send(request).await)
    }

    /// Creates an object, and returns it as the server does.
    pub async fn create(&self, collection: impl Into<String>, object: Value) -> Value {
        self.json(Request::post(collection, &object)).await
    }

    /// Applies a merge patch.
    pub async fn patch(&self, path: impl Into<String>, patch: Value) -> Value {
        self.json(Request::merge_patch(path, &patch)).await
    }

    /// Deletes an object or a collection.
    pub async fn delete(&self, path: impl Into<String>) -> Value {
        self.json(Request::delete(path)).await
    }

    /// Opens a watch, adding `watch=true` unless the request asks for one. It must answer 200.
    ///
    /// Give it a resourceVersion. Without one, kube-apiserver 1.34 on an etcd below 3.4.31 ends
    /// the watch of a quiet resource with an ERROR event, `Too large resource version`.
    pub async fn watch(&self, request: impl Into<Request>) -> Events {
        let mut request = request.into();
        if !request.target.contains("watch=") && !request.target.contains("/watch/") {
            request = request.watching();
        }
        let watch = in_time(&request, async {
            loop {
                let mut watch = self.client.watch(&request).await.unwrap();
                if watch.status.is_success() {
                    return watch;
                }
                let body = format!("{:?}", watch.next_frame().await);
                assert!(
                    body.contains(STARTING),
                    "{request}: {} {body}",
                    watch.status
                );
                tokio::time::sleep(STARTING_PAUSE).await;
            }
        })
        .await;
        Events { watch, request }
    }

    /// Repeats a read until the cache answers it. Stores fill once they are read, one for each resource
    /// and encoding, and reads are forwarded until then.
    pub async fn warm(&self, request: impl Into<Request>) -> Reply {
        let request = request.into();
        eventually(format!("a hit on {request}"), async || {
            let reply = self.send(&request).await;
            Hit.check(reply.header("cache-status")).map(|()| reply)
        })
        .await
    }

    /// Repeats a list until it comes from `source` and holds exactly these names.
    pub async fn lists(
        &self,
        request: impl Into<Request>,
        source: Source,
        expected: &[&str],
    ) -> Reply {
        let request = request.into();
        eventually(&request, async || {
            let reply = self.send(&request).await;
            source.check(reply.header("cache-status"))?;
            anyhow::ensure!(reply.status.is_success(), "{reply:?}");
            same(names(&reply), expected).map(|()| reply)
        })
        .await
    }

    /// Waits until the collection `events` has one about the object `name` that says `words`.
    pub async fn has_event(&self, events: impl Into<String>, name: &str, words: &str) {
        let events = Request::get(events).fields(format!("involvedObject.name={name}"));
        eventually(format!("an Event that says {words}"), async || {
            let events = self.send(&events).await;
            events.text().contains(words).then_some(()).ok_or(events)
        })
        .await;
    }

    /// Repeats a request until it is answered with `status`.
    pub async fn answers(&self, request: impl Into<Request>, status: u16) -> Reply {
        let request = request.into();
        eventually(format!("{status} from {request}"), async || {
            let reply = self.client.send(&request).await?;
            anyhow::ensure!(reply.status == status, "{reply:?}");
            Ok(reply)
        })
        .await
    }
}

/// A watch event in either encoding.
#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    /// `ADDED`, `MODIFIED`, `DELETED`, `BOOKMARK` or `ERROR`.
    pub kind: String,
    /// Its object, in the form that [`super::decode`] gives.
    pub object: Value,
}

/// An open watch.
pub struct Events {
    /// The stream underneath, for its headers or for a read that may be cut.
    pub watch: Watch,
    request: Request,
}

impl Events {
    /// Asserts where the watch is served from.
    pub fn served(self, source: Source) -> Self {
        if let Err(error) = source.check(self.watch.header("cache-status")) {
            panic!("{}: {error}", self.request);
        }
        self
    }

    /// The next event, or `None` at a clean end.
    pub async fn next(&mut self) -> Option<Event> {
        let what = format!("an event from {}", self.request);
        let frame = in_time(what, self.watch.next_frame()).await.unwrap()?;
        let (kind, object) = if self.watch.header("content-type").contains("protobuf") {
            protobuf_event(frame)
        } else {
            let mut event: Value = serde_json::from_slice(&frame).unwrap();
            (
                event["type"].as_str().unwrap().to_owned(),
                event["object"].take(),
            )
        };
        Some(Event { kind, object })
    }

    /// The next event that is no bookmark.
    pub async fn next_change(&mut self) -> Event {
        loop {
            match self.next().await {
                Some(event) if event.kind == "BOOKMARK" => {}
                Some(event) => return event,
                None => panic!("{} ended", self.request),
            }
        }
    }

    /// Asserts the next change, and returns its object: for a Table, that of its one row.
    ///
    /// To show that something sends no event, make a visible change after it and expect that.
    pub async fn expect(&mut self, kind: &str, name: &str) -> Value {
        let event = self.next_change().await;
        let object = event
            .object
            .pointer("/rows/0/object")
            .unwrap_or(&event.object);
        assert_eq!(
            (&*event.kind, object.name()),
            (kind, name),
            "{}: {event:?}",
            self.request
        );
        object.clone()
    }

    /// Every event up to a clean end.
    pub async fn rest(&mut self) -> Vec<Event> {
        let mut events = Vec::new();
        while let Some(event) = self.next().await {
            events.push(event);
        }
        events
    }
}
