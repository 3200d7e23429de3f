//! What derived labels must not let a caller learn, or cost.

use crate::support::*;

const GUESS: &str = "field.kubeveil.io/data.key";

#[tokio::test]
async fn a_caller_who_may_only_write_cannot_test_guesses_at_an_object() {
    let (cluster, proxy) = shared().await;
    let ns = cluster.namespace().await;
    cluster.create(ns.config_maps(), config_map("a")).await;
    let path = ns.path("configmaps/a");
    let user = cluster
        .user_with(Some(&ns), &[rule("create update", "configmaps")])
        .await;
    let caller = proxy.called_by(&user.credential);
    let answers = async |guess: &str| {
        let object = named("a").labelled(GUESS, guess);
        let test = json!([
            {"op": "test", "path": "/data/key", "value": guess},
            {"op": "add", "path": "/metadata/labels", "value": {GUESS: "x"}},
        ]);
        let patch_by = |method| {
            Request::new(method, &path).body("application/json-patch+json", test.to_string())
        };
        let mut answers = Vec::new();
        for request in [
            Request::post(&path, &object),
            Request::put(&path, &object),
            patch_by(Method::POST),
            patch_by(Method::PUT),
        ] {
            let reply = caller.send(request.query("dryRun", "All")).await;
            answers.push((reply.status, reply.header("warning").to_owned()));
        }
        answers
    };
    assert_eq!(answers("value").await, answers("wrong").await);
}

#[tokio::test]
async fn a_write_that_would_take_too_much_work_is_refused() {
    let (cluster, proxy) = shared().await;
    let ns = cluster.namespace().await;
    cluster.create(ns.config_maps(), config_map("a")).await;
    let nested = (0..100).fold(json!([]), |inner, _| json!([inner]));
    let deepening = json!([
        {"op": "add", "path": "/metadata/labels", "value": {GUESS: "x"}},
        {"op": "add", "path": "/x", "value": nested},
        {"op": "copy", "from": "/x", "path": format!("/x{}", "/0".repeat(100))},
    ]);
    let patch = Request::new(Method::PATCH, ns.path("configmaps/a"));
    let crowded = (0..1000).fold(named("b"), |it, n| {
        it.labelled(&format!("field.kubeveil.io/k{n}"), "")
    });
    for (request, limit) in [
        (
            patch.body("application/json-patch+json", deepening.to_string()),
            "128 levels",
        ),
        (
            Request::post(ns.config_maps(), &crowded),
            "64 derived labels",
        ),
    ] {
        let reply = proxy.send(request).await;
        assert!(
            reply.status == 400 && reply.text().contains(limit),
            "{reply:?}"
        );
    }
}

#[tokio::test]
async fn an_object_with_a_stored_key_in_kubeveils_domain_can_be_written_back() {
    let (cluster, proxy) = shared().await;
    let ns = cluster.namespace().await;
    cluster
        .create(
            ns.config_maps(),
            config_map("a").labelled("x.kubeveil.io/y", "z"),
        )
        .await;
    let path = ns.path("configmaps/a");
    let changed = proxy.json(&path).await.with("data.key", "new");
    let reply = proxy.send(Request::put(&path, &changed)).await;
    assert_eq!((reply.status.as_u16(), reply.header("warning")), (200, ""));
    assert_eq!(cluster.json(path).await.label("x.kubeveil.io/y"), Some("z"));
}

#[tokio::test]
async fn watches_on_ever_more_keys_are_forwarded_and_other_namespaces_are_not() {
    let (cluster, proxy) = shared().await;
    let (crd, ns, other) = (
        cluster.crd().await,
        cluster.namespace().await,
        cluster.namespace().await,
    );
    let version = decode(&proxy.warm(Request::get(crd.everywhere()).at("0")).await);
    let watch = |ns: &Namespace, key: u32| {
        let request = Request::get(crd.within(ns)).at(version.version());
        proxy.watch(request.labels(format!("!field.kubeveil.io/k{key}")))
    };
    let mut open = Vec::new();
    for key in (0..16).chain([3]) {
        open.push(watch(&ns, key).await.served(Hit));
    }
    watch(&ns, 16).await.served(Forwarded);
    watch(&other, 16).await.served(Hit);
}
