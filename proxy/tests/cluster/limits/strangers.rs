//! No body is opened for a caller who may not write.

use crate::support::*;

const RULE: &str = "derivedLabels: [{resources: [configmaps], key: name, field: metadata.name}]";

/// A ConfigMap with so many values that parsing it takes about 400 bytes for each.
fn costly(values: usize) -> String {
    format!(
        r#"{{"metadata":{{"name":"a"}},"x":[{}[0]]}}"#,
        "[0],".repeat(values)
    )
}

#[tokio::test]
async fn a_stranger_gets_the_apiservers_refusal_where_a_writer_would_run_out_of_room() {
    let cluster = cluster().await;
    let ns = cluster.namespace().await;
    let proxy = cluster
        .proxy(format!("{RULE}\ncache: {{maxMemory: 8Mi}}"))
        .await;
    let post = |body: String| Request::new(Method::POST, ns.config_maps()).body(JSON, body);
    let strangers = [
        Credential::Anonymous,
        Credential::Token("unknown".into()),
        cluster.user().credential,
    ];
    for stranger in &strangers {
        for body in [costly(700_000), "{not JSON".to_owned()] {
            let reply = proxy.called_by(stranger).agree(post(body), Either).await;
            assert!(matches!(reply.status.as_u16(), 401 | 403), "{reply:?}");
        }
    }
    super::assert_refusal(
        &proxy.send(post(costly(700_000))).await,
        429,
        "cache.maxMemory",
    );
    assert_eq!(proxy.send(post(costly(10_000))).await.status, 201);
}

#[tokio::test]
async fn a_writer_is_reviewed_once_and_not_for_each_write() {
    let cluster = cluster().await;
    let ns = cluster.namespace().await;
    let proxy = cluster.proxy(RULE).await;
    let user = cluster
        .user_with(Some(&ns), &[rule("create patch get", "configmaps")])
        .await;
    let writer = proxy.called_by(&user.credential);
    for number in 0..5 {
        let name = format!("m{number}");
        writer.create(ns.config_maps(), config_map(&name)).await;
        writer
            .patch(
                ns.path(&format!("configmaps/{name}")),
                json!({}).labelled("k", "v"),
            )
            .await;
    }
    // A slow review makes the proxy send one of its own.
    let reviews = proxy.counted("reviews_total", &[]).await;
    assert!(matches!(reviews, 1 | 2), "{reviews}");
}
