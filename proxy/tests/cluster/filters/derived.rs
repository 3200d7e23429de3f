mod chosen_namespaces;
mod guards;
mod informers;
mod relabels;
mod reload;
mod restarts;
mod sources;
mod templates;
mod writes;

use super::{encodings, on_both_paths, proxy_for};
use crate::support::*;

const NODE: &str = "example.com/node";

on_both_paths!(
    a_derived_label_shows_on_reads,
    a_derived_label_works_with_every_operator,
    objects_enter_and_leave_a_watch_on_a_derived_label,
    a_derived_label_is_not_stored,
    a_custom_resource_derives_from_any_scalar,
    a_negative_number_is_less_than_any_bound,
);

/// Pods `a` on node `n1`, `b` on `n2` and `c` on none, behind a proxy that labels them so.
async fn deriving(source: Source) -> (&'static Cluster, Veil<'static>, Namespace) {
    let cluster = cluster().await;
    let ns = cluster.namespace().await;
    cluster
        .create(
            ns.pods(),
            pod("a").with("spec.nodeName", "n1").labelled("app", "web"),
        )
        .await;
    cluster
        .create(ns.pods(), pod("b").with("spec.nodeName", "n2"))
        .await;
    cluster
        .create(ns.pods(), pod("c").labelled("app", "web"))
        .await;
    let rules =
        json!({"derivedLabels": [{"resources": ["pods"], "key": NODE, "field": "spec.nodeName"}]});
    let proxy = proxy_for(source, "pods", rules).await;
    for (encoding, source) in encodings(source) {
        proxy
            .lists(
                Request::get(ns.pods()).at("0").accept(encoding),
                source,
                &["a", "b", "c"],
            )
            .await;
    }
    (cluster, proxy, ns)
}

async fn a_derived_label_shows_on_reads(source: Source) {
    let (cluster, proxy, ns) = deriving(source).await;
    for (encoding, _) in encodings(source) {
        let pods = items(
            &proxy
                .send(Request::get(ns.pods()).at("0").accept(encoding))
                .await,
        );
        let nodes: Vec<_> = pods.iter().map(|pod| pod.label(NODE)).collect();
        assert_eq!(nodes, [Some("n1"), Some("n2"), None], "{encoding}");
    }
    let get = Request::get(ns.path("pods/a")).at("0");
    assert_eq!(
        proxy.json(&get).await,
        cluster.json(&get).await.labelled(NODE, "n1")
    );
    assert_eq!(
        decode(&proxy.send(get.accept(PROTOBUF)).await).label(NODE),
        Some("n1")
    );

    let table = proxy
        .kubectl()
        .run(format!(
            "get pods --no-headers -n {} -l {NODE}=n2 -L {NODE}",
            ns.name
        ))
        .await
        .ok();
    assert!(
        table.starts_with("b ") && table.ends_with(" n2\n") && table.lines().count() == 1,
        "{table}"
    );
}

async fn a_derived_label_works_with_every_operator(source: Source) {
    let (_, proxy, ns) = deriving(source).await;
    let cases: [(&str, &[&str]); 8] = [
        ("KEY=n1", &["a"]),
        ("KEY!=n1", &["b", "c"]),
        ("KEY in (n1,n2)", &["a", "b"]),
        ("KEY notin (n2)", &["a", "c"]),
        ("KEY", &["a", "b"]),
        ("!KEY", &["c"]),
        ("app=web,KEY!=n1", &["c"]),
        ("KEY=n9", &[]),
    ];
    for (selector, expected) in cases {
        for (encoding, source) in encodings(source) {
            let list = Request::get(ns.pods())
                .labels(selector.replace("KEY", NODE))
                .accept(encoding);
            assert_eq!(proxy.names(&list).await, expected, "{list}");
            proxy.lists(list.at("0"), source, expected).await;
        }
    }
}

async fn objects_enter_and_leave_a_watch_on_a_derived_label(source: Source) {
    let (cluster, proxy, ns) = deriving(source).await;
    let start = cluster
        .patch(ns.path("pods/a"), json!({}).annotated("step", "0"))
        .await;
    let mut watches = Vec::new();
    for (encoding, source) in encodings(source) {
        let watch = |selector| {
            Request::get(ns.pods())
                .at(start.version())
                .labels(selector)
                .accept(encoding)
        };
        let on_n1 = proxy.watch_from(watch(format!("{NODE}=n1")), source).await;
        watches.push((
            on_n1,
            proxy.watch_from(watch(format!("!{NODE}")), source).await,
        ));
    }

    cluster
        .patch(ns.path("pods/b"), json!({}).annotated("step", "1"))
        .await;
    cluster
        .patch(ns.path("pods/a"), json!({}).annotated("step", "2"))
        .await;
    let binding = named("c").with("target.name", "n1");
    let bound = cluster
        .send(Request::post(ns.path("pods/c/binding"), &binding))
        .await;
    assert_eq!(bound.status, 201, "{bound:?}");
    for (mut on_n1, mut unscheduled) in watches {
        on_n1.expect("MODIFIED", "a").await;
        assert_eq!(on_n1.expect("ADDED", "c").await.label(NODE), Some("n1"));
        unscheduled.expect("DELETED", "c").await;
    }
}

async fn a_derived_label_is_not_stored(source: Source) {
    let (cluster, proxy, ns) = deriving(source).await;
    let path = ns.path("pods/a");
    let read = proxy.json(&path).await;
    assert_eq!(read.label(NODE), Some("n1"));
    proxy
        .json(Request::put(&path, &read.labelled("edited", "yes")))
        .await;
    assert_eq!(
        cluster.json(&path).await["metadata"]["labels"],
        json!({"app": "web", "edited": "yes"})
    );

    let read = proxy.json(&path).await;
    proxy
        .json(Request::put(
            format!("{path}/status"),
            &read.with("status.phase", "Running"),
        ))
        .await;
    proxy.patch(&path, json!({}).labelled(NODE, "n1")).await;
    assert_eq!(cluster.json(&path).await.label(NODE), None);

    proxy
        .create(
            ns.pods(),
            pod("copy").with("spec.nodeName", "n1").labelled(NODE, "n1"),
        )
        .await;
    assert_eq!(cluster.json(ns.path("pods/copy")).await.label(NODE), None);
}

async fn a_custom_resource_derives_from_any_scalar(source: Source) {
    let cluster = cluster().await;
    let (ns, crd) = (cluster.namespace().await, cluster.crd().await);
    for (name, size) in [
        ("flag", json!(true)),
        ("number", json!(3)),
        ("text", json!("large")),
    ] {
        cluster
            .create(crd.within(&ns), crd.object(name).with("spec.size", size))
            .await;
    }
    let rules = json!({"derivedLabels": [{"resources": [crd.resource], "key": "size", "field": "spec.size"}]});
    let proxy = proxy_for(source, &crd.resource, rules).await;
    for (selector, name) in [
        ("size=true", "flag"),
        ("size>2", "number"),
        ("size=large", "text"),
    ] {
        proxy
            .lists(
                Request::get(crd.within(&ns)).at("0").labels(selector),
                source,
                &[name],
            )
            .await;
    }
}

/// Sent on as it is, `!=` on a label that nothing stores would match every pod.
#[tokio::test]
async fn a_deletecollection_on_a_derived_label_spares_what_does_not_match() {
    let (cluster, proxy, ns) = deriving(Hit).await;
    let delete = Request::delete(ns.pods()).labels(format!("{NODE}!=n1"));
    assert_eq!(proxy.names(delete).await, ["b", "c"]);
    assert_eq!(cluster.names(ns.pods()).await, ["a"]);
}

async fn a_negative_number_is_less_than_any_bound(source: Source) {
    let widgets = Widgets::create(4, 10).await;
    for (name, priority) in [
        ("w0", json!(-10)),
        ("w1", json!(0)),
        ("w2", json!(10)),
        ("w3", json!("-x")),
    ] {
        widgets
            .patch(name, json!({}).with("spec.priority", priority))
            .await;
    }
    let rule =
        json!({"resources": [widgets.crd.resource], "key": "priority", "field": "spec.priority"});
    let proxy = proxy_for(
        source,
        &widgets.crd.resource,
        json!({"derivedLabels": [rule]}),
    )
    .await;
    for key in ["field.kubeveil.io/spec.priority", "priority"] {
        for (comparison, expected) in [("<1", &["w0", "w1"][..]), (">1", &["w2"])] {
            let list = widgets.list().at("0").labels(format!("{key}{comparison}"));
            proxy.lists(list, source, expected).await;
        }
    }
}
