use super::{encodings, on_both_paths, proxy_for};
use crate::support::*;

const MARK: &str = "kubeveil.io/uninitialized";
const PENDING: &str = "kubeveil.io/pending-initializers";
const INITIALIZER: &str = "hiding.example.com";

on_both_paths!(
    a_pending_object_is_listed_only_when_asked_for,
    a_release_arrives_as_added
);

fn pending(object: Value) -> Value {
    object
        .labelled(MARK, "true")
        .annotated(PENDING, INITIALIZER)
}

/// A namespace with the ConfigMaps `hidden` and `shown`, behind a proxy with a rule for them.
async fn hiding(source: Source) -> (&'static Cluster, Veil<'static>, Namespace) {
    let cluster = cluster().await;
    let ns = cluster.namespace().await;
    cluster
        .create(
            ns.config_maps(),
            pending(config_map("hidden").labelled("app", "web")),
        )
        .await;
    cluster
        .create(ns.config_maps(), config_map("shown").labelled("app", "web"))
        .await;
    let rules = json!({"initializers": [{"name": INITIALIZER, "resources": ["configmaps"]}]});
    (cluster, proxy_for(source, "configmaps", rules).await, ns)
}

async fn a_pending_object_is_listed_only_when_asked_for(source: Source) {
    let (_, proxy, ns) = hiding(source).await;
    for (encoding, source) in encodings(source) {
        let list = || Request::get(ns.config_maps()).at("0").accept(encoding);
        for flag in ["true", "1"] {
            proxy
                .lists(
                    list().query("includeUninitialized", flag),
                    source,
                    &["hidden", "shown"],
                )
                .await;
        }
        proxy.lists(list().labels(MARK), source, &["hidden"]).await;

        let cases: [(_, &[&str]); 5] = [
            (list(), &["shown"]),
            (list().labels("app=web"), &["shown"]),
            (list().labels("").labels("app=web"), &["shown"]),
            (list().query("includeUninitialized", "false"), &["shown"]),
            (list().fields("metadata.name=hidden"), &[]),
        ];
        for (request, expected) in cases {
            assert_eq!(proxy.names(&request).await, expected, "{request}");
        }
        assert_eq!(
            proxy
                .names(Request::get(ns.config_maps()).accept(encoding))
                .await,
            ["shown"]
        );
    }
    let by_name = proxy
        .json(Request::get(ns.path("configmaps/hidden")).at("0"))
        .await;
    assert_eq!(by_name.label(MARK), Some("true"));
    let table = proxy
        .kubectl()
        .run(format!("get configmaps -n {}", ns.name))
        .await
        .ok();
    assert!(
        table.contains("shown") && !table.contains("hidden"),
        "{table}"
    );
}

async fn a_release_arrives_as_added(source: Source) {
    let (cluster, proxy, ns) = hiding(source).await;
    let mut watches = Vec::new();
    for (encoding, source) in encodings(source) {
        let request = Request::get(ns.config_maps()).at("0").accept(encoding);
        let mut ordinary = proxy.watch_from(&request, source).await;
        ordinary.expect("ADDED", "shown").await;
        let asking = request
            .query("includeUninitialized", "true")
            .fields("metadata.name=hidden");
        let mut asking = proxy.watch_from(asking, source).await;
        asking.expect("ADDED", "hidden").await;
        watches.push((ordinary, asking));
    }

    let hidden = ns.path("configmaps/hidden");
    cluster
        .create(ns.config_maps(), pending(config_map("stays-hidden")))
        .await;
    cluster
        .patch(&hidden, json!({}).annotated("progress", "half"))
        .await;
    cluster
        .patch(
            &hidden,
            json!({})
                .labelled(MARK, Value::Null)
                .annotated(PENDING, Value::Null),
        )
        .await;
    for (mut ordinary, mut asking) in watches {
        assert_eq!(ordinary.expect("ADDED", "hidden").await.label(MARK), None);
        assert_eq!(
            asking.expect("MODIFIED", "hidden").await.label(MARK),
            Some("true")
        );
        assert_eq!(asking.expect("MODIFIED", "hidden").await.label(MARK), None);
    }
}

#[tokio::test]
async fn the_mark_does_nothing_on_a_resource_without_a_rule() {
    let (cluster, proxy, ns) = hiding(Hit).await;
    cluster
        .create(ns.path("serviceaccounts"), pending(named("marked")))
        .await;
    let list = Request::get(ns.path("serviceaccounts")).at("0");
    proxy.lists(&list, Hit, &["marked"]).await;
    proxy.agree(&list, Hit).await;
}

/// A watch this short has one periodic bookmark, just before its end.
#[tokio::test]
async fn a_bookmark_follows_an_event_that_is_hidden() {
    let (cluster, proxy, ns) = hiding(Hit).await;
    let watch = Request::get(ns.config_maps()).at("0");
    proxy.lists(&watch, Hit, &["shown"]).await;
    let watch = (watch.query("allowWatchBookmarks", "true")).query("timeoutSeconds", "50");
    let mut events = proxy.watch_from(watch, Hit).await;
    for name in ["second", "third"] {
        let hidden = cluster
            .create(ns.config_maps(), pending(config_map(name)))
            .await;
        let number = |object: &Value| object.version().parse::<u64>().unwrap();
        loop {
            let event = events.next().await.unwrap();
            assert!(event.kind == "BOOKMARK" || event.object.name() == "shown");
            if number(&event.object) >= number(&hidden) {
                break;
            }
        }
    }
}
