//! `/initializers` and the write path agree on every new object.

use super::*;

#[tokio::test]
async fn a_create_gets_the_same_marks_on_either_route() {
    let cluster = cluster().await;
    let label = unique("webhook");
    let rule_for = |name: &str| json!({"name": name, "resources": ["pods", "configmaps"], "namespaceSelector": label, "timeout": "1h"});
    let profile =
        json!({"name": "p", "names": [format!("{label}-*")], "objects": [config_map("own")]});
    let config = json!({
        "initializers": [rule_for(A), rule_for("b.example.com")],
        "namespaces": {"profiles": [profile], "controller": {"leaseName": label}},
    });
    let (proxy, port) = serving(cluster, config).await;
    register(cluster, &port, "/initializers", &label, "Fail").await;
    let ns = cluster
        .namespace_from(named(&unique("test")).labelled(&label, ""))
        .await;
    until_called(cluster, &ns, MARK).await;
    let plain = cluster
        .user_with(Some(&ns), &[rule("create", "pods")])
        .await;
    let trusted = cluster
        .user_with(Some(&ns), &[rule("initialize create", "pods")])
        .await;

    let both = Ok(Some("a.example.com,b.example.com"));
    let own = |list: &str| pod("").annotated(PENDING, list);
    let claims_opt_out = pod("").annotated("kubeveil.io/initializers-skipped", "true");
    for (caller, object, expected) in [
        (&plain, pod(""), both),
        (&plain, own(""), Err(403)),
        (&plain, own("c.example.com"), Err(403)),
        (&plain, claims_opt_out, both),
        (&trusted, own(""), Ok(None)),
        (&trusted, own("c.example.com"), Ok(Some("c.example.com"))),
        (&trusted, own("c"), Err(422)),
    ] {
        let routes = proxy.called_by(&caller.credential);
        for api in [&routes.direct, &routes.proxied] {
            let object = object.clone().with("metadata.name", unique("pod"));
            let reply = api
                .send(Request::post(ns.pods(), &object).query("includeUninitialized", "true"))
                .await;
            let stored = decode(&reply);
            let outcome = match reply.status.is_success() {
                true => Ok(stored.annotation(PENDING)),
                false => Err(reply.status.as_u16()),
            };
            assert_eq!(outcome, expected, "{object}: {reply:?}");
            let is_pending = matches!(outcome, Ok(Some(_)));
            assert_eq!(stored.label(MARK).is_some(), is_pending);
            let gates = is_pending.then(|| json!([{"name": MARK}]));
            assert_eq!(stored["spec"].get("schedulingGates"), gates.as_ref());
        }
    }

    // What the proxy makes for itself waits for nobody, though `admin` is its identity too.
    let made = proxy
        .create(
            "/api/v1/namespaces",
            named(&unique(&label)).labelled(&label, ""),
        )
        .await;
    let made = Namespace::named(made.name());
    assert_eq!(
        cluster.json(made.path("configmaps/own")).await.label(MARK),
        None
    );
    assert!(
        cluster
            .create(made.config_maps(), config_map("admins"))
            .await
            .label(MARK)
            .is_some()
    );
}
