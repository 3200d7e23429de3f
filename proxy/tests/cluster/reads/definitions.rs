//! CustomResourceDefinitions that are created, changed and deleted while their objects are cached.

use crate::support::*;

/// `spec.versions` with one version, whose `spec` has these properties.
fn versions(properties: Value, selectable: &[&str]) -> Value {
    let spec = json!({"type": "object", "properties": properties});
    let selectable: Vec<_> = selectable
        .iter()
        .map(|it| json!({"jsonPath": it}))
        .collect();
    json!([{
        "name": "v1", "served": true, "storage": true, "selectableFields": selectable,
        "schema": {"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}},
    }])
}

fn definition_of(crd: &Crd) -> String {
    format!("{}/{}", Crd::DEFINITIONS, crd.resource)
}

#[tokio::test]
async fn selectable_fields_select_alike_and_follow_the_definition() {
    let (cluster, proxy) = shared_with_etcd().await;
    let properties = json!({
        "colour": {"type": "string"}, "size": {"type": "integer"}, "round": {"type": "boolean"},
    });
    let first = versions(properties.clone(), &[".spec.colour", ".spec.size"]);
    let (ns, crd) = (
        cluster.namespace().await,
        cluster.crd_with(|it| it.with("spec.versions", first)).await,
    );
    for (name, spec) in [
        ("a", json!({"colour": "red", "size": 3, "round": true})),
        ("b", json!({"colour": "", "size": 0, "round": false})),
        ("c", json!({})),
    ] {
        cluster
            .create(crd.within(&ns), crd.object(name).with("spec", spec))
            .await;
    }
    let list = Request::get(crd.within(&ns)).at("0");
    proxy.lists(&list, Hit, &["a", "b", "c"]).await;
    // Before 1.31 the apiserver drops `selectableFields`, and refuses every such selector.
    let stored = cluster.json(definition_of(&crd)).await;
    let has_fields = stored
        .pointer("/spec/versions/0/selectableFields")
        .is_some();
    let check = async |selector: &str, expected: Option<&[&str]>| {
        let list = list.clone().fields(selector);
        if let Some(expected) = expected.filter(|_| has_fields) {
            proxy.answers(&list, 200).await;
            assert_eq!(
                names(&proxy.agree(&list, Hit).await),
                expected,
                "{selector}"
            );
        } else {
            proxy.answers(&list, 400).await;
            proxy.agree(&list, Forwarded).await;
        }
    };
    check("spec.colour=red", Some(&["a"])).await;
    check("spec.colour=", Some(&["b", "c"])).await;
    check("spec.size=0", Some(&["b"])).await;
    check("spec.size!=3,spec.size!=", Some(&["b"])).await;
    check("spec.round=true", None).await;

    let second = versions(properties, &[".spec.round"]);
    cluster
        .patch(definition_of(&crd), json!({}).with("spec.versions", second))
        .await;
    check("spec.round=false", Some(&["b"])).await;
    check("spec.round=", Some(&["c"])).await;
    check("spec.colour=red", None).await;
}

#[tokio::test]
async fn a_new_schema_shows_in_objects_that_have_not_changed() {
    let (cluster, proxy) = shared_with_etcd().await;
    let (ns, crd) = (cluster.namespace().await, cluster.crd().await);
    cluster
        .create(crd.within(&ns), crd.object("a").with("spec.old", 1))
        .await;
    let list = Request::get(crd.within(&ns));
    let start = decode(&proxy.lists(list.clone().at("0"), Hit, &["a"]).await);
    let mut events = proxy
        .watch_from(list.clone().at(start.version()), Hit)
        .await;

    let defaulting = versions(json!({"new": {"type": "string", "default": "yes"}}), &[]);
    cluster
        .patch(
            definition_of(&crd),
            json!({}).with("spec.versions", defaulting),
        )
        .await;
    assert_eq!(events.rest().await, []);
    eventually("the default, and the pruning", async || {
        let reply = proxy.warm(list.clone().at("0")).await;
        same(&items(&reply)[0]["spec"], &json!({"new": "yes"}))
    })
    .await;
    proxy.agree(list, FRESH).await;
}

#[tokio::test]
async fn a_definition_can_be_deleted_and_made_again_in_another_scope() {
    let (cluster, proxy) = shared_with_etcd().await;
    let (ns, crd) = (cluster.namespace().await, cluster.crd().await);
    cluster.create(crd.within(&ns), crd.object("a")).await;
    let list = Request::get(crd.everywhere());
    let start = decode(&proxy.lists(list.clone().at("0"), Hit, &["a"]).await);
    let mut events = proxy
        .watch_from(list.clone().at(start.version()), Hit)
        .await;

    let mut definition = cluster.delete(definition_of(&crd)).await;
    events.expect("DELETED", "a").await;
    assert_eq!(events.rest().await, []);
    proxy.answers(list.clone().at("0"), 404).await;
    assert_eq!(proxy.agree(&list, Forwarded).await.status, 404);

    let again = named(&crd.resource).with("spec", definition["spec"].take());
    cluster
        .create(Crd::DEFINITIONS, again.with("spec.scope", "Cluster"))
        .await;
    cluster
        .answers(Request::post(crd.everywhere(), &crd.object("b")), 201)
        .await;
    proxy.lists(list.clone().at("0"), Hit, &["b"]).await;
    proxy.agree(list, FRESH).await;
    assert_eq!(proxy.agree(crd.within(&ns), Forwarded).await.status, 404);
}
