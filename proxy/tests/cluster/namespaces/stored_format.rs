//! Format 1 of what profiles store. These literals are in users' clusters, so they never change.

use super::projects::{joining, members, outside, scenario};
use super::*;

const STATUSES_OF_FORMAT_1: &str = r#"{
  "project": {
    "state": "Provisioning",
    "error": "the last attempt failed",
    "lookups": {"project": {"equals": "Navy", "found": "HOME/p-1", "later": 1}},
    "objects": [
      {"resource": "rolebindings.rbac.authorization.k8s.io", "version": "v1", "namespace": "NAME",
       "name": "project-members", "applied": "0123456789abcdef", "later": 2},
      {"resource": "configmaps", "version": "v1", "namespace": "HOME", "name": "dropped"},
      {"resource": "configmaps", "version": "v1", "namespace": "HOME", "name": "by-hand"}
    ],
    "later": {"any": ["shape"]}
  },
  "kept": {
    "state": "Kept",
    "note": "waiting for the namespace next",
    "requester": "platforms.example.com/HOME/main",
    "created": true,
    "objects": [{"resource": "configmaps", "version": "v1", "namespace": "HOME", "name": "kept"}],
    "purge": ["secrets"]
  },
  "ready": {"state": "Ready"},
  "retiring": {"state": "Retiring"},
  "retired": {"state": "Retired"}
}"#;

fn statuses_of(namespace: &Value) -> Value {
    serde_json::from_str(namespace.annotation("kubeveil.io/profiles").unwrap()).unwrap()
}

#[tokio::test]
async fn statuses_of_format_1_are_acted_on_and_keep_the_fields_of_a_later_release() {
    let mut scenario = scenario().await;
    scenario
        .rights
        .push(rule("list deletecollection", "secrets"));
    let (cluster, home, ns) = (scenario.cluster, &scenario.home, scenario.ns("a"));
    let text = STATUSES_OF_FORMAT_1
        .replace("HOME", &home.name)
        .replace("NAME", &ns.name);
    let given: Value = serde_json::from_str(&text).unwrap();
    // No project is called Navy any more, so only the status can say which it was.
    let namespace = joining(&ns, "Navy")
        .labelled("kubeveil.io/uninitialized", "true")
        .annotated("kubeveil.io/pending-initializers", "profiles.kubeveil.io")
        .annotated("kubeveil.io/profiles", text)
        .with("spec.finalizers", ["kubernetes", "kubeveil.io/profiles"]);
    cluster.create(NAMESPACES, namespace).await;
    cluster.create(ns.path("secrets"), named("purged")).await;
    let made = |name: &str, profile: &str| {
        config_map(name)
            .labelled("kubeveil.io/profile", profile)
            .labelled("kubeveil.io/for-namespace", &*ns.name)
    };
    for object in [
        made("dropped", "project"),
        made("by-hand", "project").labelled("kubeveil.io/managed-by-hand", "true"),
        made("kept", "kept"),
    ] {
        cluster.create(home.config_maps(), object).await;
    }

    let proxy = scenario.proxy().await;
    let released = eventually("the release", async || {
        let namespace = cluster.json(ns.itself()).await;
        same(namespace.label("kubeveil.io/uninitialized"), None).map(|()| namespace)
    })
    .await;
    assert_eq!(released.label("project-id"), Some("p-1"));
    assert_eq!(
        released.annotation("kubeveil.io/profile-status").unwrap(),
        "kept: Kept: waiting for the namespace next\nproject: Ready\nready: Ready\n\
         retired: Retired\nretiring: Retiring"
    );
    assert!(scenario.exists(members(&ns)).await);
    assert!(!scenario.exists(home.path("configmaps/dropped")).await);
    let statuses = statuses_of(&released);
    for kept in [
        "/kept",
        "/project/later",
        "/project/lookups",
        "/project/objects/0/later",
    ] {
        assert_eq!(statuses.pointer(kept), given.pointer(kept), "{kept}");
    }

    // The write path rewrites the status too.
    let moved = proxy
        .patch(ns.itself(), json!({}).labelled("project", "Red"))
        .await;
    let mut expected = statuses;
    let found = format!("{}/p-2", home.name);
    expected["project"]["lookups"]["project"] = json!({"equals": "Red", "found": found});
    assert_eq!(statuses_of(&moved), expected);

    cluster.delete(ns.itself()).await;
    eventually("the finalizer to go", async || {
        same(
            cluster.json(ns.itself()).await["spec"]["finalizers"].take(),
            json!(["kubernetes"]),
        )
    })
    .await;
    assert_eq!(cluster.names(home.config_maps()).await, ["by-hand"]);
    assert!(!scenario.exists(ns.path("secrets/purged")).await);
    assert!(!scenario.exists(outside(&scenario, &ns)).await);
}

#[tokio::test]
async fn statuses_that_cannot_be_read_are_left_alone_and_still_guard_the_profiles_labels() {
    let mut scenario = scenario().await;
    scenario.profile()["adopt"] = true.into();
    let (statuses, ns) = (r#"{"project":{"state":"Later"}}"#, scenario.ns("a"));
    let namespace = joining(&ns, "Blue").labelled("project-id", "p-1");
    scenario
        .cluster
        .create(NAMESPACES, namespace.annotated(STATUSES, statuses))
        .await;
    let proxy = scenario.proxy().await;
    for patch in [
        json!({}).labelled("project-id", "forged"),
        json!({}).labelled("project", "Red"),
    ] {
        let after = proxy.patch(ns.itself(), patch).await;
        assert_eq!(
            (after.label("project-id"), after.annotation(STATUSES)),
            (Some("p-1"), Some(statuses))
        );
    }
}
