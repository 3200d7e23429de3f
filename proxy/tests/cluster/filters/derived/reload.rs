//! A changed configuration file takes effect without a restart.

use crate::filters::{on_both_paths, proxy_for};
use crate::support::*;

on_both_paths!(
    changed_rules_take_effect_and_a_bad_file_changes_nothing,
    a_first_rule_ends_the_watches_that_had_none,
);

async fn changed_rules_take_effect_and_a_bad_file_changes_nothing(source: Source) {
    let cluster = cluster().await;
    let (crd, ns) = (cluster.crd().await, cluster.namespace().await);
    let widget = crd
        .object("a")
        .with("spec", json!({"size": 1, "colour": "red"}));
    cluster.create(crd.within(&ns), widget).await;
    cluster
        .create(
            crd.within(&ns),
            crd.object("hidden")
                .labelled("kubeveil.io/uninitialized", "true")
                .annotated("kubeveil.io/pending-initializers", "a.example.com"),
        )
        .await;
    let rules = |field: &str| json!({"derivedLabels": [{"resources": [crd.resource], "key": "k", "field": field}]});
    let proxy = proxy_for(source, &crd.resource, rules("spec.size")).await;
    let file = proxy.server.config_file().unwrap();
    let mut config: Value = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
    let reloads = async |result: &str, count: u32| {
        let line = format!("kubeveil_config_reloads_total{{result=\"{result}\"}} {count}");
        let metrics = async || {
            proxy
                .admin_port()
                .send("/metrics")
                .await
                .text()
                .contains(&line)
        };
        eventually(&line, async || same(metrics().await, true)).await;
    };
    let list = Request::get(crd.within(&ns));
    let listed = decode(
        &proxy
            .lists(list.clone().labels("k=1"), source, &["a"])
            .await,
    );
    let watch = list.clone().at(listed.version());
    let mut events = proxy.watch(&watch).await.served(source);

    std::fs::write(file, "derivedLabels: [{key: k}]").unwrap();
    reloads("rejected", 1).await;
    assert!(proxy.server.log_tail().contains("keeping the old rules"));
    cluster
        .patch(
            format!("{}/a", crd.within(&ns)),
            json!({"spec": {"size": 2}}),
        )
        .await;
    assert_eq!(events.expect("MODIFIED", "a").await.label("k"), Some("2"));

    config["derivedLabels"] = rules("spec.colour")["derivedLabels"].take();
    std::fs::write(file, config.to_string()).unwrap();
    reloads("applied", 1).await;
    assert_eq!(events.next_change().await.object["code"], 410);
    assert_eq!(
        proxy.watch(watch).await.next_change().await.object["code"],
        410
    );
    proxy
        .lists(list.clone().labels("k=red"), source, &["a"])
        .await;

    assert_eq!(proxy.names(&list).await, ["a", "hidden"]);
    config["initializers"] = json!([{"name": "a.example.com", "resources": [crd.resource]}]);
    std::fs::write(file, config.to_string()).unwrap();
    proxy.lists(list.at("0"), source, &["a"]).await;
}

async fn a_first_rule_ends_the_watches_that_had_none(source: Source) {
    let cluster = cluster().await;
    let (crd, ns) = (cluster.crd().await, cluster.namespace().await);
    let proxy = proxy_for(source, &crd.resource, json!({})).await;
    let list = Request::get(crd.within(&ns)).at("0");
    let listed = decode(&proxy.lists(&list, source, &[]).await);
    let watch = Request::get(crd.within(&ns)).at(listed.version());
    let mut events = proxy.watch(watch).await.served(source);
    cluster.create(crd.within(&ns), crd.object("a")).await;
    events.expect("ADDED", "a").await;
    let rule = json!({"resources": [crd.resource], "key": "k", "field": "metadata.name"});
    let config = json!({"derivedLabels": [rule]}).to_string();
    std::fs::write(proxy.server.config_file().unwrap(), config).unwrap();
    assert_eq!(events.next_change().await.object["code"], 410);
    assert_eq!(events.rest().await, []);
}
