//! Watches on labels that come from the namespace, which change without an event.

use crate::filters::{on_both_paths, proxy_for};
use crate::support::*;

on_both_paths!(
    a_relabel_ends_the_watches_that_it_affects_even_resumed_ones,
    a_watch_follows_an_on_demand_label_in_and_out,
    a_resumed_metadata_watch_gets_only_metadata,
);

async fn expect_gone(mut events: Events) {
    let event = events.next_change().await;
    assert_eq!(
        (&*event.kind, &event.object["code"]),
        ("ERROR", &json!(410)),
        "{event:?}"
    );
    assert_eq!(events.rest().await, []);
}

async fn a_relabel_ends_the_watches_that_it_affects_even_resumed_ones(source: Source) {
    let cluster = cluster().await;
    let crd = cluster.crd().await;
    let team = unique("team");
    let inside = cluster
        .namespace_from(named(&unique("in")).labelled("team", &*team))
        .await;
    let outside = cluster.namespace().await;
    cluster.create(crd.within(&inside), crd.object("a")).await;
    cluster.create(crd.within(&outside), crd.object("b")).await;
    let rules = json!({"derivedLabels": [{"resources": [crd.resource], "key": "team", "namespaceLabel": "team"}]});
    let proxy = proxy_for(source, &crd.resource, rules.clone()).await;
    let list = Request::get(crd.everywhere()).labels(format!("team={team}"));
    // The first list may predate the proxy's history of namespaces, and its watch then gets 410.
    proxy.lists(&list, source, &["a"]).await;
    let before = decode(&proxy.lists(&list, source, &["a"]).await);
    let mut events = proxy
        .watch(list.clone().at(before.version()))
        .await
        .served(source);

    // Neither another key, nor a namespace that stays outside the selector, is a reason to end it.
    cluster
        .patch(inside.itself(), json!({}).labelled("other", "x"))
        .await;
    cluster
        .patch(outside.itself(), json!({}).labelled("team", "elsewhere"))
        .await;
    cluster
        .create(crd.within(&outside), crd.object("unseen"))
        .await;
    cluster.create(crd.within(&inside), crd.object("c")).await;
    let last = events.expect("ADDED", "c").await;
    assert_eq!(last.label("team"), Some(&*team));

    cluster
        .patch(outside.itself(), json!({}).labelled("team", &*team))
        .await;
    assert_eq!(
        proxy.names(&list).await,
        ["a", "c", "b", "unseen"],
        "a fresh list shows it at once"
    );
    expect_gone(events).await;
    let other_replica = proxy_for(source, &crd.resource, rules).await;
    for replica in [&proxy, &other_replica] {
        expect_gone(replica.watch(list.clone().at(last.version())).await).await;
    }

    // How client-go lists again once it has had pages. The old state would make it loop.
    let paged = list.clone().query("limit", "500");
    assert_eq!(
        proxy.send(paged.clone().at(last.version())).await.status,
        410
    );
    let any_age = list.clone().at("0").query("limit", "1");
    proxy
        .lists(any_age, Either, &["a", "c", "b", "unseen"])
        .await;

    // No object has changed since, and yet a list gives a version from which its watch is accepted.
    let relisted = proxy
        .lists(list.clone().at("0"), Either, &["a", "c", "b", "unseen"])
        .await;
    let mut events = proxy.watch(list.at(decode(&relisted).version())).await;
    cluster.delete(format!("{}/b", crd.within(&outside))).await;
    events.expect("DELETED", "b").await;
}

async fn a_watch_follows_an_on_demand_label_in_and_out(source: Source) {
    let cluster = cluster().await;
    let ns = cluster.namespace().await;
    cluster.create(ns.pods(), pod("a")).await;
    let proxy = proxy_for(source, "pods", json!({})).await;
    let key = "field.kubeveil.io/status.phase";
    let list = Request::get(ns.pods()).labels(format!("{key} in (Pending,Failed)"));
    let metadata = "application/json;as=PartialObjectMetadata;v=v1;g=meta.k8s.io";
    proxy
        .lists(list.clone().accept(PROTOBUF), source, &["a"])
        .await;
    let listed = decode(&proxy.lists(&list, source, &["a"]).await);
    let mut watches = Vec::new();
    for accept in [JSON, PROTOBUF, metadata, TABLE] {
        watches.push((
            accept,
            proxy
                .watch(list.clone().at(listed.version()).accept(accept))
                .await,
        ));
    }
    let set_phase = |phase: &str| {
        cluster.patch(
            ns.path("pods/a/status"),
            json!({"status": {"phase": phase}}),
        )
    };
    let left = set_phase("Running").await;
    cluster
        .patch(ns.path("pods/a"), json!({}).labelled("unseen", "x"))
        .await;
    set_phase("Failed").await;
    for (accept, mut events) in watches {
        let departed = events.expect("DELETED", "a").await;
        assert_eq!(departed.version(), left.version(), "{accept}");
        if accept != TABLE {
            assert_eq!(
                departed.label(key),
                Some("Pending"),
                "{accept}: as it last matched"
            );
            assert!(departed["kind"].is_string(), "{accept}");
        }
        assert_eq!(
            events.expect("ADDED", "a").await.label(key),
            Some("Failed"),
            "{accept}"
        );
    }
}

async fn a_resumed_metadata_watch_gets_only_metadata(source: Source) {
    let cluster = cluster().await;
    let (crd, ns) = (cluster.crd().await, cluster.namespace().await);
    let proxy = proxy_for(source, &crd.resource, json!({})).await;
    let created = crd
        .object("a")
        .annotated("k", "v")
        .with("spec.secret", "hidden");
    cluster.create(crd.within(&ns), created).await;
    let list = Request::get(crd.within(&ns)).labels("field.kubeveil.io/metadata.annotations.k=v");
    let version = decode(&proxy.lists(&list, source, &["a"]).await)
        .version()
        .to_owned();
    cluster
        .patch(
            format!("{}/a", crd.within(&ns)),
            json!({}).annotated("k", "w"),
        )
        .await;
    for encoding in [JSON, PROTOBUF] {
        let accept = format!("{encoding};as=PartialObjectMetadata;v=v1;g=meta.k8s.io");
        let mut events = proxy.watch(list.clone().at(&version).accept(&accept)).await;
        let departed = events.expect("DELETED", "a").await;
        assert_eq!(departed["kind"], "PartialObjectMetadata");
        assert!(!departed.to_string().contains("hidden"), "{departed}");
    }
}
