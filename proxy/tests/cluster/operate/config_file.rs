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
async fn a_rule_for_a_resource_that_is_not_served_gets_a_warning() {
    let label = |resources: &[&str]| json!([{"resources": resources, "key": "k", "field": "metadata.name"}]);
    let config = json!({
        "cache": {"never": ["pods", "jobs.batch", "secret"]},
        "derivedLabels": label(&["deployments"]),
    });
    let proxy = cluster().await.proxy(config).await;
    let warned_of = async |expected: &[&str]| {
        eventually("the warnings", async || {
            let log = proxy.server.log();
            let warnings = log
                .lines()
                .filter_map(|it| it.split_once(", which the apiserver"));
            let names: Vec<_> = warnings.flat_map(|(it, _)| it.rsplit(' ').next()).collect();
            same(names, expected)
        })
        .await;
    };
    warned_of(&["secret", "deployments"]).await;

    let changed = json!({"derivedLabels": label(&["jobs.apps"])});
    std::fs::write(proxy.server.config_file().unwrap(), changed.to_string()).unwrap();
    warned_of(&["secret", "deployments", "jobs.apps"]).await;
}
