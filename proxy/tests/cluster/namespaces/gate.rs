//! An HTTPS relay in front of an apiserver that records requests, and can hold writes back.

use std::collections::HashMap;
use std::sync::Arc;

use http_body_util::BodyExt;
use hyper::body::Incoming;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::support::*;

#[derive(Default)]
struct State {
    /// `METHOD path` of what the apiserver has answered. Reviews and the Lease are left out.
    answered: Vec<String>,
    permits: Option<Arc<Semaphore>>,
    /// By path, the last write if that was an apply.
    last_applied: HashMap<String, Option<Value>>,
    /// Renews the Lease just before it is first given up.
    late_renewer: Option<Api>,
}

pub struct Gate {
    server: Stub,
    state: Arc<Mutex<State>>,
}

impl Gate {
    pub async fn to(cluster: &Cluster) -> Self {
        let state = Arc::<Mutex<State>>::default();
        let (client, shared) = (
            cluster.called_by(&Credential::Anonymous).client,
            state.clone(),
        );
        // In a task of its own, so that a write that got its turn is made and recorded even if its
        // sender has been killed.
        let answer = move |request| {
            let passing = tokio::spawn(pass(client.clone(), shared.clone(), request));
            async { passing.await? }
        };
        let tls = (cluster.acceptor(), cluster.plane.authority().pem());
        let server = Stub::listen(Some(tls), answer).await;
        Self { server, state }
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.server.endpoint
    }

    /// Lets `count` more writes through, and none of those that wait already. Events are not
    /// counted, nor is an apply that only repeats the last one, as the first after a crash may.
    pub fn allow(&self, count: usize) {
        self.state.lock().permits = Some(Arc::new(Semaphore::new(count)));
    }

    /// Has a renewal of the Lease land between the read and the write that give it up.
    pub fn renew_late(&self, cluster: &Cluster) {
        self.state.lock().late_renewer = Some(Api::clone(cluster));
    }

    /// Whether a write waits for its turn, which it then does with a clone of the permits.
    pub fn holds_a_write(&self) -> bool {
        let state = self.state.lock();
        (state.permits.as_ref())
            .is_some_and(|it| it.available_permits() == 0 && Arc::strong_count(it) > 1)
    }

    /// Every write so far, as `METHOD path`.
    pub fn writes(&self) -> Vec<String> {
        let answered = self.state.lock().answered.clone();
        answered
            .into_iter()
            .filter(|it| !it.starts_with("GET"))
            .collect()
    }

    /// The same without Events.
    pub fn changes(&self) -> Vec<String> {
        self.writes()
            .into_iter()
            .filter(|it| !it.ends_with("/events"))
            .collect()
    }

    pub fn reads_of(&self, path: &str) -> usize {
        let line = format!("GET {path}");
        self.state
            .lock()
            .answered
            .iter()
            .filter(|it| **it == line)
            .count()
    }
}

async fn pass(
    client: Client,
    state: Arc<Mutex<State>>,
    request: http::Request<Incoming>,
) -> anyhow::Result<http::Response<Incoming>> {
    let (head, body) = request.into_parts();
    let path = head.uri.path();
    let body = body.collect().await?.to_bytes();
    let gives_up = || String::from_utf8_lossy(&body).contains(r#""holderIdentity":"""#);
    let late_renewer = state.lock().late_renewer.take_if(|_| gives_up());
    if let Some(api) = late_renewer {
        let now = format!("{:.6}", jiff::Timestamp::now());
        api.patch(path, json!({"spec": {"renewTime": now}})).await;
    }
    let mut is_recorded = !path.ends_with("reviews") && !path.contains("/leases");
    let permits = state.lock().permits.clone();
    let mut applied = None;
    if let Some(permits) = permits
        && is_recorded
        && head.method != Method::GET
        && !path.ends_with("/events")
    {
        if head.uri.query().is_some_and(|it| it.contains("force=true")) {
            let object: Value = serde_json::from_slice(&body)?;
            applied = Some(object.with("metadata.resourceVersion", ""));
        }
        is_recorded = applied.is_none() || state.lock().last_applied.get(path) != Some(&applied);
        if is_recorded {
            permits.acquire().await?.forget();
        }
    }
    let mut request = Request::new(head.method.clone(), head.uri.to_string());
    for name in ["accept", "authorization", "content-type"] {
        if let Some(value) = head.headers.get(name) {
            request = request.header(name, value.to_str()?);
        }
    }
    request.body = body;
    let response = client.open(request).await?;
    if is_recorded {
        let mut state = state.lock();
        state.answered.push(format!("{} {path}", head.method));
        if head.method != Method::GET {
            state.last_applied.insert(path.to_owned(), applied);
        }
    }
    Ok(response)
}
