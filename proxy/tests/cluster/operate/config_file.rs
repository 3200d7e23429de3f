//! No way of handing over the configuration loses its rules unnoticed.

use tokio::process::Command;

use crate::support::*;

#[tokio::test]
async fn a_configuration_from_a_pipe_is_read() {
    let cluster = cluster().await;
    let mut serve = Command::new(KUBEVEIL);
    serve.args(["serve", "--config=/dev/stdin", "--kubeconfig"]);
    // So that it ends whether or not it has seen the mistake.
    serve.arg(cluster.plane.scratch().unique("absent"));
    let refusal = run(&mut serve, "cach: {}").await.failed();
    assert!(refusal.contains("unknown field `cach`"), "{refusal}");
}

#[tokio::test]
async fn an_emptied_file_leaves_the_rules_in_force() {
    let proxy = cluster().await.proxy("cache: {maxMemory: 1Gi}").await;
    let limit_after = async |text: &str, result: &str| {
        std::fs::write(proxy.server.config_file().unwrap(), text).unwrap();
        eventually(result, async || {
            same(proxy.counted("config_reloads_total", &[result]).await, 1)
        })
        .await;
        proxy.admin_port().json("/status").await["maxMemoryBytes"].as_u64()
    };
    assert_eq!(limit_after("", "result=rejected").await, Some(1 << 30));
    assert_eq!(limit_after("{}", "result=applied").await, Some(2 << 30));
}

#[tokio::test]
async fn a_list_of_resources_that_are_never_cached_adds_to_secrets_and_events() {
    let cluster = cluster().await;
    let ns = cluster.namespace().await;
    for (cache, never) in [
        ("{never: [configmaps]}", "configmaps secrets events"),
        ("{never: []}", "secrets events"),
        ("{never: [cm], allow: [secret]}", "configmaps events"),
    ] {
        let proxy = cluster.proxy(format!("cache: {cache}")).await;
        for plural in ["configmaps", "secrets", "events"] {
            let reply = proxy.send(Request::get(ns.path(plural)).at("0")).await;
            let is_never = reply.header("cache-status").ends_with("detail=never");
            assert_eq!(is_never, never.contains(plural), "{cache} {plural}");
        }
    }
}
