//! One list and one watch over the namespaces that a selector lists.

use crate::filters::{encodings, on_both_paths, proxy_for};
use crate::support::*;

on_both_paths!(rights_in_each_namespace_are_enough);

async fn rights_in_each_namespace_are_enough(source: Source) {
    let cluster = cluster().await;
    let prefix = unique("chosen");
    let user = cluster.user();
    let mut namespaces = Vec::new();
    for name in ["a", "b", "c"] {
        let ns = cluster
            .namespace_from(named(&format!("{prefix}-{name}")))
            .await;
        cluster.create(ns.config_maps(), config_map(name)).await;
        if name != "c" {
            cluster
                .grant(
                    "User",
                    &user.name,
                    Some(&ns),
                    &[rule("list watch", "configmaps")],
                )
                .await;
        }
        namespaces.push(ns);
    }
    let proxy = proxy_for(source, "configmaps", json!({})).await;
    let caller = proxy.called_by(&user.credential);
    let over = |names: &str| {
        let set: Vec<_> = names
            .chars()
            .map(|name| format!("{prefix}-{name}"))
            .collect();
        let selector = format!(
            "field.kubeveil.io/metadata.namespace in ({})",
            set.join(",")
        );
        Request::get("/api/v1/configmaps").labels(selector)
    };
    for request in [over("ac"), over("ac").watching()] {
        let refused = caller.send(request).await;
        assert_eq!(refused.status, 403);
        assert!(
            refused.text().contains(&format!("{prefix}-c")),
            "{refused:?}"
        );
    }
    let mut version = String::new();
    for (accept, source) in encodings(source) {
        let list = caller
            .lists(over("ba").accept(accept), source, &["a", "b"])
            .await;
        version = decode(&list).version().to_owned();
    }
    if source == Forwarded {
        let refused = caller.send(over("ab").watching().at(&version)).await;
        assert_eq!(refused.status, 503);
        return assert!(refused.text().contains("needs the resource in its cache"));
    }
    let mut watches = Vec::new();
    for (accept, source) in encodings(source) {
        watches.push(
            caller
                .watch(over("ab").at(&version).accept(accept))
                .await
                .served(source),
        );
    }
    for ns in namespaces.iter().rev() {
        cluster.create(ns.config_maps(), config_map(&ns.name)).await;
    }
    cluster.delete(namespaces[0].path("configmaps/a")).await;
    for mut events in watches {
        events.expect("ADDED", &namespaces[1].name).await;
        events.expect("ADDED", &namespaces[0].name).await;
        events.expect("DELETED", "a").await;
    }
}

/// The apiserver has no one watch for them, so forwarding it would end in 503 again and again.
#[tokio::test]
async fn a_watch_from_before_a_shortened_history_gets_410() {
    let widgets = Widgets::create(4, 1 << 20).await;
    let config = json!({"cache": {"maxMemory": "6Mi"}});
    let (_tap, proxy) = widgets.warm_proxy(config).await;
    let rules = [rule("list watch", &widgets.crd.resource)];
    let user = widgets.cluster.user_with(Some(&widgets.ns), &rules).await;
    let mut versions = Vec::new();
    for round in 0..5 {
        let label = json!({}).labelled("round", round.to_string());
        versions.push(widgets.patch("w0", label).await.version().to_owned());
    }
    let exactly =
        (widgets.list().labels("none").at(&versions[0])).query("resourceVersionMatch", "Exact");
    proxy
        .lists(widgets.list().labels("none").at(&versions[4]), Hit, &[])
        .await;
    proxy.lists(exactly, Forwarded, &[]).await;

    let chosen = format!(
        "field.kubeveil.io/metadata.namespace in ({})",
        widgets.ns.name
    );
    let watch = Request::get(widgets.crd.everywhere()).labels(chosen);
    let mut events = proxy
        .called_by(&user.credential)
        .watch(watch.at(&versions[0]))
        .await;
    assert_eq!(events.next_change().await.object["code"], 410);
}
