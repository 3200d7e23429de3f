use super::{on_both_paths, proxy_for};
use crate::support::*;

on_both_paths!(
    only_creates_are_refused_in_a_terminating_namespace,
    a_create_needs_its_namespace_to_exist
);

async fn only_creates_are_refused_in_a_terminating_namespace(source: Source) {
    let cluster = cluster().await;
    let (proxy, ns) = (
        proxy_for(source, "namespaces", json!({})).await,
        cluster.namespace().await,
    );
    let existing = proxy.create(ns.config_maps(), config_map("existing")).await;
    cluster.delete(ns.itself()).await;

    let create = Request::post(ns.config_maps(), &config_map("late"));
    let dry_run = create.clone().query("dryRun", "All");
    proxy.answers(dry_run, 403).await;
    // That refusal may have come from a fetch, while the store was filling and still behind.
    let refusal = eventually("the refusal", async || {
        let create = Request::post(ns.config_maps(), &config_map(&unique("late")));
        let reply = proxy.send(create).await;
        same(reply.status, 403).map(|()| decode(&reply))
    })
    .await;
    assert_eq!(
        refusal["details"]["causes"][0]["reason"], "NamespaceTerminating",
        "{refusal}"
    );
    assert_eq!(
        cluster.send(create).await.status,
        201,
        "the apiserver has no such check"
    );

    let path = ns.path("configmaps/existing");
    proxy
        .json(Request::put(&path, &existing.with("data.key", "replaced")))
        .await;
    proxy
        .patch(&path, json!({"data": {"key": "patched"}}))
        .await;
    proxy.delete(&path).await;
    proxy.delete(ns.config_maps()).await;
    assert!(cluster.names(ns.config_maps()).await.is_empty());
}

async fn a_create_needs_its_namespace_to_exist(source: Source) {
    let cluster = cluster().await;
    let (proxy, ns) = (
        proxy_for(source, "namespaces", json!({})).await,
        Namespace::named(&unique("late")),
    );
    let create = Request::post(ns.config_maps(), &config_map("a"));
    assert_eq!(proxy.send(&create).await.status, 404);
    let unprivileged = proxy.called_by(&cluster.user().credential);
    assert_eq!(
        unprivileged.agree(&create, Either).await.status,
        403,
        "an unauthorized user learns nothing of namespaces"
    );

    cluster.namespace_from(named(&ns.name)).await;
    assert_eq!(proxy.send(&create).await.status, 201);
}
