//! Format 1 of the marks. These literals are in users' clusters, so they never change.

use super::*;

#[tokio::test]
async fn marks_of_format_1_are_read() {
    let (cluster, proxy, ns) = setup().await;
    let gates = json!([{"name": "kubeveil.io/uninitialized"}]);
    let pending = pod("x")
        .labelled("kubeveil.io/uninitialized", "true")
        .annotated(
            "kubeveil.io/pending-initializers",
            "no-rule.example.com,b.example.com",
        )
        .annotated("kubeveil.io/pending-since", "2020-01-02T03:04:05.678Z")
        .with("spec.schedulingGates", gates.clone());
    cluster.create(ns.pods(), pending).await;

    // Only its annotation says that the first initializer's time is long over.
    let path = ns.path("pods/x");
    let shown = eventually("the first initializer to be passed over", async || {
        let shown = proxy.json(&path).await;
        let expected = json!({"pending": [{"name": "b.example.com"}]});
        same(&shown["metadata"]["initializers"], &expected).map(|()| shown.clone())
    })
    .await;
    assert_eq!(proxy.names(ns.pods()).await, [""; 0]);
    assert_eq!(shown["spec"]["schedulingGates"], gates);
    let released = proxy.patch(&path, field(&[])).await;
    assert_eq!(waits_for(&released), None);

    let status = r#"{"kind":"Status","apiVersion":"v1","status":"Failure","message":"no","reason":"Conflict","code":409}"#;
    for (name, failure, code) in [("words", "no", 403), ("status", status, 409)] {
        let path = ns.path(&format!("configmaps/{name}"));
        let create = Request::post(ns.config_maps(), &config_map(name));
        let create = blocked(proxy, create, &path).await;
        let refusal = json!({}).annotated("kubeveil.io/initializer-failure", failure);
        cluster.patch(&path, refusal).await;
        assert_eq!(create.await.unwrap().status, code);
    }
}
