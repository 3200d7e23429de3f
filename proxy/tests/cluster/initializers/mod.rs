//! Initializers, from the create to the release. What lists and watches show is in `filters`.

mod bodies;
mod controllers;
mod creates;
mod defaults;
mod marking;
mod pods;
mod reconciliation;
mod stored_format;
mod tools;
mod updates;
mod verb;

use tokio::sync::OnceCell;
use tokio::task::JoinHandle;

use crate::support::*;

const MARK: &str = "kubeveil.io/uninitialized";
const PENDING: &str = "kubeveil.io/pending-initializers";
const FAILURE: &str = "kubeveil.io/initializer-failure";
const A: &str = "a.example.com";
const B: &str = "b.example.com";
const BOTH: &str = "a.example.com,b.example.com";

fn rules() -> Value {
    let resources = ["configmaps", "pods", "leases.coordination.k8s.io"];
    json!({"initializers": [
        {"name": A, "resources": resources, "timeout": "1h"},
        {"name": B, "resources": resources, "timeout": "1h"},
    ]})
}

/// A new namespace, behind a proxy at which ConfigMaps, pods and Leases wait for A and then B.
async fn setup() -> (&'static Cluster, &'static Veil<'static>, Namespace) {
    static PROXY: OnceCell<Veil> = OnceCell::const_new();
    let cluster = cluster().await;
    let proxy = PROXY.get_or_init(|| cluster.proxy(rules())).await;
    (cluster, proxy, cluster.namespace().await)
}

fn aware(request: impl Into<Request>) -> Request {
    request.into().query("includeUninitialized", "true")
}

/// Creates an object without waiting for its initializers, and returns its path.
async fn create_pending(api: &Api, collection: String, object: Value) -> String {
    let created = expect(api, aware(Request::post(&collection, &object)), 202).await;
    format!("{collection}/{}", created.name())
}

/// Sends a create that blocks, and returns once the object at `path` is stored.
async fn blocked(api: &Api, create: Request, path: &str) -> JoinHandle<Reply> {
    let creator = api.clone();
    let create = tokio::spawn(async move { creator.send(create.query("timeout", "60s")).await });
    api.answers(path, 200).await;
    create
}

/// The body of a reply that must have this status.
async fn expect(api: &Api, request: impl Into<Request>, status: u16) -> Value {
    let request = request.into();
    let reply = api.send(&request).await;
    let body = String::from_utf8_lossy(&request.body);
    assert_eq!(reply.status, status, "{request} {body}: {reply:?}");
    decode(&reply)
}

/// Asserts a refusal whose message contains `words`.
async fn refused(api: &Api, request: Request, status: u16, words: &str) {
    let body = expect(api, &request, status).await;
    assert!(
        body["message"].as_str().unwrap().contains(words),
        "{request}: {body}"
    );
}

/// The list of an object, or `None` if it is released and no trace of the marks is left.
#[track_caller]
fn waits_for(object: &Value) -> Option<&str> {
    if object.label(MARK).is_none() {
        assert!(!object.to_string().contains("kubeveil.io/"), "{object}");
        assert!(object["metadata"]["initializers"].is_null(), "{object}");
    }
    object.annotation(PENDING)
}

/// A merge patch that sets the list by its annotation.
fn list(names: &str) -> Value {
    json!({}).annotated(PENDING, names)
}

/// `metadata.initializers.pending`.
fn entries(names: &[&str]) -> Value {
    names.iter().map(|name| json!({"name": name})).collect()
}

/// A merge patch that sets the list by its field.
fn field(names: &[&str]) -> Value {
    json!({}).with("metadata.initializers.pending", entries(names))
}

fn strategic(path: &str, patch: &Value) -> Request {
    Request::new(Method::PATCH, path)
        .body("application/strategic-merge-patch+json", patch.to_string())
}

fn json_patch(path: &str, operations: Value) -> Request {
    Request::new(Method::PATCH, path).body("application/json-patch+json", operations.to_string())
}

/// `object` in protobuf, as the apiserver would store it in `collection`.
async fn in_protobuf(cluster: &Cluster, collection: &str, object: &Value) -> Request {
    let dry_run = Request::post(collection, object).query("dryRun", "All");
    let reply = cluster.send(dry_run.accept(PROTOBUF)).await;
    assert_eq!(reply.status, 201, "{reply:?}");
    Request::new(Method::POST, collection).body(PROTOBUF, reply.body)
}

/// Waits until the metrics have this line.
async fn reports(proxy: &Veil<'_>, line: &str) {
    eventually(line, async || {
        let metrics = proxy.admin_port().send("/metrics").await;
        same(metrics.text().lines().any(|it| it == line), true)
    })
    .await;
}
