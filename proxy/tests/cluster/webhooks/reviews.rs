//! What anyone who can reach the port gets.

use super::*;

#[tokio::test]
async fn a_review_is_checked_and_bounded_and_writes_nothing() {
    let cluster = cluster().await;
    let ns = cluster.namespace().await;
    let (_proxy, port) = serving(cluster, json!({"initializers": [{"name": A, "resources": ["pods"], "timeout": "1h", "objectSelector": ns.name}]})).await;
    let stranger = Api::new(&port, &Credential::Anonymous);
    let good = review("pods", &ns.name, pod("a").labelled(&ns.name, ""));
    for path in ["/initializers", "/route"] {
        let raw = |body: String| Request::new(Method::POST, path).body(JSON, body);
        let with =
            |field: &str, value: Value| Request::post(path, &good.clone().with(field, value));
        for (request, status) in [
            (Request::post(path, &good), 200),
            (with("request.operation", json!("DELETE")), 200),
            (raw(String::new()), 400),
            (raw("{}".into()), 400),
            (raw("[".repeat(10_000)), 400),
            (with("apiVersion", json!("admission.k8s.io/v1beta1")), 400),
            (with("request", Value::Null), 400),
            (with("request.uid", json!("")), 400),
            (with("request.object", json!("pod")), 400),
            (with("request.namespace", json!("../secrets")), 400),
            (raw(" ".repeat((7 << 20) + 1)), 413),
            (Request::get(path), 405),
            (Request::get(ns.pods()), 404),
        ] {
            assert_eq!(
                stranger.send(&request).await.status,
                status,
                "{request} {:.200}",
                String::from_utf8_lossy(&request.body)
            );
        }
    }
    for field in [
        "metadata",
        "metadata.ownerReferences",
        "metadata.annotations",
        "spec",
    ] {
        for value in [json!(1), json!([1]), json!([{"controller": true}])] {
            let odd = good.clone().with(&format!("request.object.{field}"), value);
            let status = stranger
                .send(Request::post("/initializers", &odd))
                .await
                .status;
            assert!(status == 200 || status == 400, "{odd}: {status}");
        }
    }
    let answer = stranger.create("/initializers", good).await;
    assert_eq!(
        (&answer["response"]["uid"], &answer["response"]["patchType"]),
        (&json!("1"), &json!("JSONPatch"))
    );
    assert!(cluster.names(ns.pods()).await.is_empty());
}
