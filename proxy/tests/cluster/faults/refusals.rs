//! A proxy whose own identity may read only some things.

use crate::support::*;

fn rbac_resources() -> String {
    let plurals = [
        "roles",
        "clusterroles",
        "rolebindings",
        "clusterrolebindings",
    ];
    (plurals.map(|it| format!("{it}.rbac.authorization.k8s.io"))).join(" ")
}

async fn proxy_as(user: &Caller, tap: &Tap) -> Veil<'static> {
    let cluster = cluster().await;
    // Without this, it caches no custom resource.
    let rules = [rule("list watch", "apiservices.apiregistration.k8s.io")];
    cluster.grant("User", &user.name, None, &rules).await;
    let kubeconfig = cluster
        .plane
        .write_kubeconfig(tap.endpoint(), &user.credential);
    let options = ProxyOptions {
        kubeconfig: Some(kubeconfig.unwrap()),
        ..ProxyOptions::default()
    };
    cluster.proxy_with(options).await
}

#[tokio::test]
async fn it_caches_the_namespaces_that_it_may_list_and_no_other() {
    let widgets = Widgets::create(1, 10).await;
    let (cluster, rules) = (widgets.cluster, [rule("list watch", &widgets.crd.resource)]);
    let user = cluster.user_with(Some(&widgets.ns), &rules).await;
    let tap = Tap::on("widgets", cluster.plane.apiserver().endpoint()).await;
    let proxy = proxy_as(&user, &tap).await;
    let (other, everywhere) = (
        widgets.crd.within(&cluster.namespace().await),
        widgets.crd.everywhere(),
    );
    cluster.create(&other, widgets.crd.object("other")).await;

    for (path, expected) in [(&other, &["other"][..]), (&everywhere, &["w0", "other"])] {
        eventually("the refusal", async || {
            let reply = proxy.send(Request::get(path).at("0")).await;
            same(
                reply.header("cache-status"),
                "kubeveil; fwd=bypass; detail=proxy-forbidden",
            )?;
            same(names(&reply).len(), expected.len())
        })
        .await;
    }
    proxy.agree(widgets.list().at("0"), Hit).await;
    let mut events = proxy.watch_from(widgets.list().at("0"), Hit).await;
    events.expect("ADDED", "w0").await;
    // A derived selector is always proven, and so shows that proofs keep to the namespace.
    cluster
        .create(widgets.path(), widgets.crd.object("new"))
        .await;
    let derived = proxy
        .send(widgets.list().labels("field.kubeveil.io/metadata.name=new"))
        .await;
    assert_eq!(
        (names(&derived), derived.header("cache-status")),
        (vec!["new".to_owned()], "kubeveil; hit")
    );
    events.expect("ADDED", "new").await;
    let stranger = proxy.called_by(&cluster.user().credential);
    assert_eq!(stranger.send(widgets.list().at("0")).await.status, 403);
}

#[tokio::test]
async fn reads_that_it_may_not_cache_cost_little_more_than_direct_while_rbac_changes() {
    const ROUNDS: usize = 20;
    let widgets = Widgets::create(1, 10).await;
    let cluster = widgets.cluster;
    let rbac = [rule("list watch", &rbac_resources())];
    let tap = Tap::on("widgets", cluster.plane.apiserver().endpoint()).await;
    let proxy = proxy_as(&cluster.user_with(None, &rbac).await, &tap).await;
    let namespaces = futures::future::join_all((0..10).map(|_| cluster.namespace())).await;
    for _ in 0..ROUNDS {
        for ns in &namespaces {
            proxy
                .json(Request::get(widgets.crd.within(ns)).at("0"))
                .await;
        }
        cluster
            .user_with(Some(&widgets.ns), &[rule("get", "pods")])
            .await;
    }
    let requests = tap.requests("GET").len() + proxy.counted("reviews_total", &[]).await as usize;
    assert!(requests * 2 <= ROUNDS * namespaces.len() * 3, "{requests}");
}

#[tokio::test]
async fn writes_do_not_each_ask_for_a_namespace_that_it_may_not_get() {
    let cluster = cluster().await;
    let ns = cluster.namespace().await;
    let tap = Tap::on(&ns.name, cluster.plane.apiserver().endpoint()).await;
    let proxy = proxy_as(&cluster.user(), &tap).await;
    for number in 0..10 {
        proxy
            .create(ns.config_maps(), config_map(&format!("m{number}")))
            .await;
    }
    assert_eq!(tap.requests("GET").len(), 1);
}

#[tokio::test]
async fn it_asks_again_when_rbac_changes() {
    // A grant that comes before RBAC is listed sends no event.
    for held in [&[][..], &["rbac.authorization.k8s.io"]] {
        let widgets = Widgets::create(1, 10).await;
        let cluster = widgets.cluster;
        let user = cluster
            .user_with(None, &[rule("list watch", &rbac_resources())])
            .await;
        let tap = Tap::on("", cluster.plane.apiserver().endpoint()).await;
        tap.hold_lists(held);
        let proxy = proxy_as(&user, &tap).await;
        let read = Request::get(widgets.crd.everywhere()).at("0");
        eventually("the refusal", async || {
            let forbidden = "kubeveil; fwd=bypass; detail=proxy-forbidden";
            same(proxy.send(&read).await.header("cache-status"), forbidden)
        })
        .await;
        let rules = [rule("list watch", &widgets.crd.resource)];
        cluster.grant("User", &user.name, None, &rules).await;
        tap.hold_lists(&[]);
        proxy.warm(&read).await;
    }
}

#[tokio::test]
async fn pending_skips_what_its_user_may_not_list() {
    let cluster = cluster().await;
    let ns = cluster.namespace().await;
    let user = cluster
        .user_with(Some(&ns), &[rule("list", "configmaps")])
        .await;
    let kubeconfig = cluster.kubeconfig(&user.credential);
    let pending = ["pending", "--kubeconfig", kubeconfig.to_str().unwrap()];
    let everywhere = kubeveil(&pending).await;
    assert!(
        everywhere.stderr.contains("try --namespace"),
        "{everywhere:?}"
    );
    let there = kubeveil(&[&pending[..], &["-n", &ns.name]].concat()).await;
    assert!(
        there.stderr.contains("Skipped") && there.stderr.contains("No object is pending"),
        "{there:?}"
    );
}
