//! A watcher that resumes after a restart gets 410 unless its labels are known to be the same.

use super::relabels::expect_gone;
use crate::support::*;

const RECORD: &str = "configmaps/kubeveil-derived-labels";

fn rules(widgets: &Widgets, field: &str) -> String {
    json!({"derivedLabels": [{"resources": [widgets.crd.resource], "key": "k", "field": field}]})
        .to_string()
}

/// A proxy that calls as `identity`, and whose own namespace is that of the widgets.
fn options(widgets: &Widgets, identity: &Credential, config: String) -> ProxyOptions {
    let mut kubeconfig = widgets
        .cluster
        .plane
        .apiserver()
        .endpoint()
        .kubeconfig(identity);
    kubeconfig["contexts"][0]["context"]["namespace"] = widgets.ns.name.clone().into();
    ProxyOptions {
        config: Some(config),
        kubeconfig: Some(widgets.cluster.file("kubeconfig", kubeconfig.to_string())),
        ..ProxyOptions::default()
    }
}

async fn proxy_with(widgets: &Widgets, field: &str) -> Veil<'static> {
    let options = options(
        widgets,
        &widgets.cluster.plane.admin(),
        rules(widgets, field),
    );
    widgets.cluster.proxy_with(options).await
}

/// Lists, restarts the proxy with `config`, and watches from that list.
async fn resume_with(widgets: &Widgets, proxy: &Veil<'_>, config: &str) -> Events {
    let listed = proxy.json(widgets.list()).await;
    proxy.server.kill();
    widgets
        .patch("w0", json!({}).labelled("change", unique("change")))
        .await;
    std::fs::write(proxy.server.config_file().unwrap(), config).unwrap();
    proxy.server.restart().await.unwrap();
    proxy.watch(widgets.list().at(listed.version())).await
}

#[tokio::test]
async fn only_a_changed_or_removed_rule_makes_a_watcher_list_again() {
    let widgets = Widgets::create(1, 10).await;
    let proxy = proxy_with(&widgets, "metadata.name").await;
    for config in [rules(&widgets, "spec.text"), "{}".to_owned()] {
        expect_gone(resume_with(&widgets, &proxy, &config).await).await;
        resume_with(&widgets, &proxy, &config)
            .await
            .expect("MODIFIED", "w0")
            .await;
    }
}

#[tokio::test]
async fn a_proxy_that_may_keep_no_record_makes_every_watcher_list_again_once() {
    let widgets = Widgets::create(1, 10).await;
    let reader = rule("get list watch", "*").with("apiGroups", ["*"]);
    let identity = widgets.cluster.user_with(None, &[reader]).await.credential;
    let config = rules(&widgets, "metadata.name");
    let proxy = widgets
        .cluster
        .proxy_with(options(&widgets, &identity, config.clone()))
        .await;
    expect_gone(resume_with(&widgets, &proxy, &config).await).await;

    let listed = proxy.json(widgets.list()).await;
    let mut events = proxy.watch(widgets.list().at(listed.version())).await;
    widgets.patch("w0", json!({}).labelled("last", "yes")).await;
    events.expect("MODIFIED", "w0").await;
}

/// This literal is in users' clusters, so it never changes.
#[tokio::test]
async fn a_record_of_format_1_is_read() {
    let widgets = Widgets::create(1, 10).await;
    let before = widgets.write_elsewhere().await;
    let digest = "55750e5fb1f7a973611cdb9fe9519b1dc09b39d36cd0a8574f5dc1949e0d5f49";
    let entry = format!(r#"{{"digest":"{digest}","since":{before},"port":8443}}"#);
    let record =
        named("kubeveil-derived-labels").with("data", json!({&widgets.crd.resource: entry}));
    widgets
        .cluster
        .create(widgets.ns.config_maps(), record)
        .await;
    widgets
        .patch("w0", json!({}).labelled("after", "yes"))
        .await;

    let proxy = proxy_with(&widgets, "metadata.name").await;
    proxy
        .watch(widgets.list().at(before))
        .await
        .expect("MODIFIED", "w0")
        .await;
}

#[tokio::test]
async fn a_replica_that_is_replaced_by_one_with_other_rules_ends_its_watches_with_410() {
    let widgets = Widgets::create(1, 10).await;
    let old = proxy_with(&widgets, "metadata.name").await;
    let mut events = old.watch_from(widgets.list().at("0"), Hit).await;
    events.expect("ADDED", "w0").await;
    // Replicas have one port, each at its own address.
    let (port, resource) = (old.endpoint().address.port(), &widgets.crd.resource);
    let entry = json!({"digest": "other", "since": 1, "port": port}).to_string();
    widgets
        .cluster
        .patch(widgets.ns.path(RECORD), json!({"data": {resource: entry}}))
        .await;
    old.server.terminate().unwrap();
    expect_gone(events).await;
}

#[tokio::test]
async fn watches_resume_after_a_rule_is_removed_although_the_record_cannot_be_kept() {
    let widgets = Widgets::create(1, 10).await;
    let apiserver = widgets.cluster.plane.apiserver().endpoint();
    let failing = Stub::changing_replies(apiserver, "kubeveil-derived-labels", |reply| {
        reply.status = StatusCode::INTERNAL_SERVER_ERROR;
        Ok(())
    })
    .await;
    let options = ProxyOptions {
        config: Some(rules(&widgets, "metadata.name")),
        ..ProxyOptions::default()
    };
    let proxy = widgets.cluster.proxy_via(&failing.endpoint, options).await;
    std::fs::write(proxy.server.config_file().unwrap(), "{}").unwrap();
    eventually("a watch without the label", async || {
        let listed = proxy.json(widgets.list()).await;
        same(listed["items"][0].label("k"), None)?;
        let mut events = proxy.watch(widgets.list().at(listed.version())).await;
        widgets
            .patch("w0", json!({}).labelled("change", unique("change")))
            .await;
        same(events.next_change().await.kind, "MODIFIED")
    })
    .await;
}
