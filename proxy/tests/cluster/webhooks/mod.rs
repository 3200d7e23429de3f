//! The admission webhooks, called by the real apiserver for writes that bypass the proxy.

mod initializers;
mod reviews;
mod route;
mod workloads;

use base64::prelude::{BASE64_STANDARD, Engine};

pub use route::with_token;

use crate::support::*;

pub const CONFIGURATIONS: &str =
    "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations";
pub const ROUTE: &str = "kubeveil.io/route";
const MARK: &str = "kubeveil.io/uninitialized";
const PENDING: &str = "kubeveil.io/pending-initializers";
const A: &str = "a.example.com";

/// A proxy, and its port for reviews.
async fn serving(cluster: &Cluster, config: Value) -> (Veil<'_>, Endpoint) {
    let address = ([127, 0, 0, 1], kubeveil_local::free_port().unwrap()).into();
    let options = ProxyOptions {
        config: Some(config.to_string()),
        args: vec![format!("--webhook-listen={address}")],
        ..ProxyOptions::default()
    };
    let proxy = cluster.proxy_with(options).await;
    let port = proxy.endpoint().via(address);
    (proxy, port)
}

/// Registers `path` for all that is created in the namespaces which have `label`. It is registered
/// twice, since a second review must change nothing.
async fn register(
    cluster: &Cluster,
    port: &Endpoint,
    path: &str,
    label: &str,
    failure_policy: &str,
) {
    let webhook = |name: &str| {
        json!({
            "name": format!("{name}.kubeveil.io"), "admissionReviewVersions": ["v1"], "sideEffects": "None",
            "failurePolicy": failure_policy,
            "clientConfig": {"url": format!("{}{path}", port.url()), "caBundle": BASE64_STANDARD.encode(port.ca_pem.as_ref().unwrap())},
            "namespaceSelector": {"matchExpressions": [{"key": label, "operator": "Exists"}]},
            "rules": [{"operations": ["CREATE"], "apiGroups": ["*"], "apiVersions": ["*"], "resources": ["*"], "scope": "Namespaced"}],
        })
    };
    cluster
        .create(
            CONFIGURATIONS,
            named(&unique("webhook"))
                .with("webhooks", json!([webhook("first"), webhook("second")])),
        )
        .await;
}

/// Waits until a new pod in `ns` gets `trace` from a webhook.
pub async fn until_called(cluster: &Cluster, ns: &Namespace, trace: &str) {
    eventually("the apiserver to call the webhook", async || {
        let reply = cluster
            .send(Request::post(ns.pods(), &with_token("token")).query("dryRun", "All"))
            .await;
        reply.text().contains(trace).then_some(()).ok_or(reply)
    })
    .await;
}

fn review(resource: &str, namespace: &str, object: Value) -> Value {
    json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": {
        "uid": "1", "operation": "CREATE", "namespace": namespace, "object": object,
        "resource": {"group": "", "version": "v1", "resource": resource},
        "userInfo": {"username": "somebody"},
    }})
}

/// A merge patch by which `owner` adopts an object.
pub fn owned_by(owner: &Value) -> Value {
    let reference = json!({
        "apiVersion": owner["apiVersion"], "kind": owner["kind"],
        "name": owner.name(), "uid": owner["metadata"]["uid"], "controller": true,
    });
    json!({}).with("metadata.ownerReferences", [reference])
}
