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
async fn a_release_enforces_time_outs_under_its_own_policy() {
    let cluster = production().await;
    let (ns, crd) = (restricted_namespace(cluster).await, cluster.crd().await);
    let slow = |outcome: &str| {
        json!({
            "name": format!("{}.example.com", outcome.to_lowercase()), "resources": [crd.resource],
            "objectSelector": format!("outcome={outcome}"), "timeout": "1s", "onTimeout": outcome,
        })
    };
    let values = json!({
        "config": {"initializers": [slow("Ignore"), slow("Fail")]},
        "admissionPolicy": {"enabled": has_admission_policies(cluster)},
    });
    let release = Release::install(cluster, &ns, values).await;
    let user = cluster
        .user_with(Some(&ns), &[rule("create", &crd.resource)])
        .await;
    let proxy = release.called_by(&user.credential);

    let kept = proxy
        .create(
            crd.within(&ns),
            crd.object("kept").labelled("outcome", "Ignore"),
        )
        .await;
    assert_eq!(kept.label(HIDDEN), None);
    let doomed = Request::post(
        crd.within(&ns),
        &crd.object("doomed").labelled("outcome", "Fail"),
    );
    assert!(!proxy.send(doomed).await.status.is_success());
    cluster
        .answers(format!("{}/doomed", crd.within(&ns)), 404)
        .await;
    release.lacked_nothing().await;
}

#[tokio::test]
async fn the_admission_policy_demands_the_initialize_verb_of_clients_that_bypass_the_proxy() {
    let cluster = production().await;
    if !has_admission_policies(cluster) {
        return;
    }
    let ns = restricted_namespace(cluster).await;
    let values = json!({
        "config": {"initializers": [{"name": "a.example.com", "resources": ["services", "priorityclasses.scheduling.k8s.io"]}]},
        "admissionPolicy": {"enabled": true},
        "webhooks": {"initializers": {"enabled": false}},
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

#[tokio::test]
async fn a_release_carries_out_profiles_under_its_own_policy() {
    let cluster = production().await;
    let (home, crd) = (restricted_namespace(cluster).await, cluster.crd().await);
    let [team, auto, asked, next] = ["team", "auto", "asked", "asked"]
        .map(|it| Namespace::named(&format!("{}-{}", home.name, unique(it))));
    let rbac = "rbac.authorization.k8s.io/v1";
    let object =
        |api: &str, kind: &str, name: &str| named(name).with("apiVersion", api).with("kind", kind);
    let binding = |kind: &str, name: &str| {
        object(rbac, "RoleBinding", name)
            .with(
                "roleRef",
                json!({"apiGroup": "rbac.authorization.k8s.io", "kind": kind, "name": name}),
            )
            .with(
                "subjects",
                json!([{"kind": "Group", "name": "{{ namespace.metadata.name }}"}]),
            )
    };
    let profiles = json!([{
        "name": "team", "names": [team.name],
        "lookups": {"project": {"resource": crd.resource, "field": "spec.title", "equals": "Shop"}},
        "annotations": {"project": "{{ project.metadata.name }}"},
        "objects": [
            object(rbac, "Role", "reader").with("rules", json!([rule("get", "secrets")])),
            binding("Role", "reader"),
            binding("ClusterRole", "cluster-admin"),
            object("networking.k8s.io/v1", "NetworkPolicy", "closed").with("spec.podSelector", json!({})),
            object("v1", "ConfigMap", "outside").with("metadata.namespace", home.name.as_str()),
        ],
        "purge": ["services"],
    }, {
        "name": "asked", "names": [asked.name, next.name],
        "requestedBy": {"resource": crd.resource, "field": "spec.namespace"},
        "objects": [object("v1", "ServiceAccount", "runner")],
    }]);
    let values = json!({
        "rbac": {"cache": []},
        "config": {"namespaces": {"autoProvision": [auto.name], "profiles": profiles}},
        "admissionPolicy": {"enabled": has_admission_policies(cluster)},
    });
    let project = crd
        .object("p-1")
        .with("spec", json!({"title": "Shop", "namespace": asked.name}));
    cluster.create(crd.within(&home), project).await;
    let release = Release::install(cluster, &home, values).await;
    let proxy = release.called_by(&cluster.plane.admin());

    proxy.create(auto.config_maps(), config_map("first")).await;
    let made = proxy.create("/api/v1/namespaces", named(&team.name)).await;
    assert_eq!(
        (made.annotation("project"), made.label(HIDDEN)),
        (Some("p-1"), None)
    );
    assert_eq!(
        cluster.names(team.path_in(rbac, "rolebindings")).await,
        ["cluster-admin", "reader"]
    );
    cluster.json(home.path("configmaps/outside")).await;
    cluster
        .create(
            team.path("services"),
            named("web").with("spec.clusterIP", "None"),
        )
        .await;
    cluster.delete(team.itself()).await;
    cluster.answers(home.path("configmaps/outside"), 404).await;
    assert!(cluster.names(team.path("services")).await.is_empty());
    eventually("its token to go", async || {
        same(
            cluster.json(team.itself()).await["spec"]["finalizers"].take(),
            json!(["kubernetes"]),
        )
    })
    .await;

    cluster
        .answers(asked.path("serviceaccounts/runner"), 200)
        .await;
    cluster
        .patch(
            format!("{}/p-1", crd.within(&home)),
            json!({"spec": {"namespace": next.name}}),
        )
        .await;
    cluster
        .answers(next.path("serviceaccounts/runner"), 200)
        .await;
    cluster
        .answers(asked.path("serviceaccounts/runner"), 404)
        .await;
    release.lacked_nothing().await;
    let own = cluster.called_by(&release.account);
    assert_eq!(own.send(Request::delete(auto.itself())).await.status, 403);
    assert_eq!(own.send(home.path("secrets")).await.status, 403);
}
