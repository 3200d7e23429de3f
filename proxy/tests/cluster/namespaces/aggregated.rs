//! An aggregated API that, like many, never looks at namespaces.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::*;

const VERSION: &str = "stand-in.example.com/v1";
const SERVICES: &str = "/apis/apiregistration.k8s.io/v1/apiservices";

fn header(request: &Request, name: &str) -> Vec<String> {
    let values = request.headers.iter().filter(|it| it.0 == name);
    values.map(|it| it.1.clone()).collect()
}

/// Accepts every write and counts it, and stores nothing. It lists one thing, named after the caller.
fn answer(request: &Request, version: &str, writes: &AtomicUsize) -> (u16, Value) {
    let thing = |name: &str| {
        named(name)
            .with("apiVersion", version)
            .with("kind", "Thing")
    };
    if request.method != Method::GET {
        writes.fetch_add(1, Ordering::SeqCst);
        let seen = json!({"bytes": request.body.len(), "cookies": header(request, "cookie")});
        return (201, thing("a").with("status", seen));
    }
    let path = request.target.split('?').next().unwrap();
    if path == format!("/apis/{version}") {
        let things = json!({"name": "things", "kind": "Thing", "namespaced": true, "verbs": ["create", "list", "watch"]});
        return (
            200,
            json!({"kind": "APIResourceList", "groupVersion": version, "resources": [things]}),
        );
    }
    if path.ends_with("/readings") {
        let list = json!({"apiVersion": version, "kind": "ReadingList", "metadata": {}});
        return (200, list.with("items", [json!({"value": 1})]));
    }
    if !path.ends_with("/things") {
        return (
            404,
            json!({"apiVersion": "v1", "kind": "Status", "code": 404}),
        );
    }
    let own =
        thing(&header(request, "x-remote-user").concat()).with("metadata.resourceVersion", "1");
    (
        200,
        json!({"apiVersion": version, "items": [own], "kind": "ThingList", "metadata": {"resourceVersion": "1"}}),
    )
}

/// Has a new server take over `version`.
async fn aggregate(cluster: &Cluster, version: &str, writes: Arc<AtomicUsize>) -> Stub {
    let (ns, served) = (cluster.namespace().await, version.to_owned());
    let server = Stub::with_tls(cluster, move |request| answer(&request, &served, &writes)).await;
    let service = json!({"type": "ExternalName", "externalName": "localhost"});
    cluster
        .create(ns.path("services"), named("api").with("spec", service))
        .await;
    let group = version.trim_end_matches("/v1");
    let path = format!("{SERVICES}/v1.{group}");
    let registration = named(&format!("v1.{group}")).with("spec", json!({
        "group": group, "version": "v1", "insecureSkipTLSVerify": true,
        "groupPriorityMinimum": 100, "versionPriority": 100,
        "service": {"namespace": ns.name, "name": "api", "port": server.endpoint.address.port()},
    }));
    // This also takes the label off by which the apiserver would put a CRD's APIService back.
    let reply = cluster.send(&*path).await;
    match reply.status == 200 {
        true => {
            cluster
                .json(Request::put(
                    path,
                    &registration.with("metadata.resourceVersion", decode(&reply).version()),
                ))
                .await
        }
        false => cluster.create(SERVICES, registration).await,
    };
    server
}

#[tokio::test]
async fn a_crd_of_the_same_name_does_not_make_it_cacheable() {
    let (cluster, _turn) = stock().await;
    let crd = cluster
        .crd_with(|it| it.with("spec.names", json!({"plural": "things", "kind": "Thing"})))
        .await;
    let registration = format!("{SERVICES}/v1.{}", crd.api_version.trim_end_matches("/v1"));
    cluster.answers(&*registration, 200).await;
    let alice = cluster
        .user_with(None, &[rule("list", &crd.resource)])
        .await;
    let (list, warm) = (
        Request::get(crd.everywhere()).at("0"),
        cluster.proxy("{}").await,
    );
    warm.called_by(&alice.credential).warm(&list).await;

    let _server = aggregate(cluster, &crd.api_version, Arc::default()).await;
    eventually("the server", async || {
        same(cluster.send(&list).await.text().contains("admin"), true)
    })
    .await;
    let unsure = cluster
        .user_with(
            None,
            &[
                rule("list watch", &crd.resource),
                rule("list watch", "namespaces"),
            ],
        )
        .await;
    let unsure = ProxyOptions {
        kubeconfig: Some(cluster.kubeconfig(&unsure.credential)),
        ..ProxyOptions::default()
    };
    for proxy in [
        warm,
        cluster.proxy("{}").await,
        cluster.proxy_with(unsure).await,
    ] {
        let caller = proxy.called_by(&alice.credential);
        eventually("the verdict", async || {
            let reply = caller.send(&list).await;
            assert!(!reply.text().contains("admin"), "{reply:?}");
            same(
                reply.header("cache-status"),
                "kubeveil; fwd=bypass; detail=uncacheable",
            )
        })
        .await;
        assert_eq!(caller.names(&list).await, [&*alice.name]);
    }
    cluster.delete(registration).await;
}

#[tokio::test]
async fn it_lists_any_items_and_gets_large_bodies_and_one_cookie_line_and_no_create_for_a_closed_namespace()
 {
    let (cluster, _turn) = stock().await;
    let (writes, missing) = (
        Arc::new(AtomicUsize::new(0)),
        Namespace::named(&unique("missing")),
    );
    let _server = aggregate(cluster, VERSION, writes.clone()).await;
    let large = |ns: &Namespace| {
        Request::post(
            ns.path_in(VERSION, "things"),
            &named("a").with("spec", "x".repeat(4 << 20)),
        )
    };
    let creates = |ns: &Namespace| {
        let (thing, path) = (named("a"), ns.path_in(VERSION, "things/a"));
        let post = Request::post(ns.path_in(VERSION, "things"), &thing);
        [
            post,
            Request::put(&path, &thing),
            Request::apply(&path, "test", &thing),
        ]
    };
    cluster.answers(&creates(&missing)[0], 201).await;

    let proxy = cluster.proxy("{}").await;
    let readings = Request::get(format!("/apis/{VERSION}/readings"));
    let listed = proxy
        .json(readings.accept(&format!("{JSON};drop=metadata.managedFields")))
        .await;
    assert_eq!(listed["items"], json!([{"value": 1}]));

    let held = named(&unique("closing")).with("spec.finalizers", ["example.com/held"]);
    let closing = cluster.namespace_from(held).await;
    for create in creates(&closing) {
        assert_eq!(proxy.send(create).await.status, 201);
    }
    let with_cookies = large(&closing)
        .header("cookie", "a=1")
        .header("cookie", "b=2");
    let seen = decode(&proxy.agree(with_cookies, Either).await)["status"].take();
    assert_eq!(seen["cookies"], json!(["a=1; b=2"]));
    assert!(seen["bytes"].as_u64() > Some(4 << 20));
    let accepted = writes.load(Ordering::SeqCst);
    // It bypasses this proxy, as a delete through another replica would.
    cluster.delete(closing.itself()).await;
    for (ns, status, words) in [
        (&closing, 403, "being terminated"),
        (&missing, 404, "namespaces"),
    ] {
        for create in creates(ns).into_iter().chain([large(ns)]) {
            assert_refused(&proxy.send(&create).await, status, words, &create.target);
        }
    }
    assert_eq!(writes.load(Ordering::SeqCst), accepted);
    cluster
        .delete(format!("{SERVICES}/v1.stand-in.example.com"))
        .await;
}
