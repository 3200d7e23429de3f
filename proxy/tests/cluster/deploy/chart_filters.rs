//! The chart's rights for initializers and namespace profiles, and its admission policy.

use super::chart::Release;
use super::{production, restricted_namespace};
use crate::support::*;

const HIDDEN: &str = "kubeveil.io/uninitialized";
const PENDING: &str = "kubeveil.io/pending-initializers";

fn has_admission_policies(cluster: &Cluster) -> bool {
    cluster.plane.binaries().version().unwrap() >= [1, 30, 0]
}

fn pending(object: Value) -> Value {
    object
        .labelled(HIDDEN, "true")
        .annotated(PENDING, "a.example.com")
}

#[tokio::test]
async fn the_admission_policy_demands_the_initialize_verb_round_the_proxy() {
    let cluster = production().await;
    if !has_admission_policies(cluster) {
        return;
    }
    let ns = restricted_namespace(cluster).await;
    let values = json!({
        "config": {"initializers": [{"name": "a.example.com", "resources": ["services", "priorityclasses.scheduling.k8s.io"]}]},
        "admissionPolicy": {"enabled": true},
    });
    let _release = Release::install(cluster, &ns, values).await;
    let service = |name| named(name).with("spec", json!({"ports": [{"port": 80}]}));
    cluster
        .create(ns.path("services"), pending(service("pending")))
        .await;
    cluster
        .create(ns.path("services"), service("released"))
        .await;
    let classes = "/apis/scheduling.k8s.io/v1/priorityclasses";
    cluster.create(classes, pending(named(&ns.name))).await;
    let resources = "services services/status priorityclasses.scheduling.k8s.io";
    let editor = cluster.user_with(None, &[rule("patch", resources)]).await;
    let initializer = cluster
        .user_with(None, &[rule("patch initialize", resources)])
        .await;
    let [editor, initializer] = [editor, initializer].map(|it| cluster.called_by(&it.credential));
    let patch = |path: &str, change: Value| {
        Request::merge_patch(ns.path(&format!("services/{path}")), &change).query("dryRun", "All")
    };

    let guarded = [
        patch("pending", json!({}).labelled(HIDDEN, Value::Null)),
        patch("pending", json!({}).annotated(PENDING, "")),
        patch("pending", json!({"spec": {"sessionAffinity": "ClientIP"}})),
        patch("pending/status", json!({}).annotated(PENDING, "")),
        patch("released", pending(json!({}))),
        Request::merge_patch(
            format!("{classes}/{}", ns.name),
            &json!({"description": "new"}),
        )
        .query("dryRun", "All"),
    ];
    for change in &guarded {
        let refusal = editor.answers(change, 403).await;
        assert!(
            refusal.text().contains("needs the verb"),
            "{change}: {refusal:?}"
        );
        initializer.json(change).await;
    }
    let condition = json!({"type": "Seen", "status": "True", "reason": "Test", "message": "", "lastTransitionTime": "2020-01-01T00:00:00Z"});
    for free in [
        patch(
            "pending",
            json!({"metadata": {"finalizers": ["example.com/hold"]}}),
        ),
        patch(
            "pending/status",
            json!({"status": {"conditions": [condition]}}),
        ),
        patch("released", json!({"spec": {"sessionAffinity": "ClientIP"}})),
    ] {
        editor.json(free).await;
    }
}
