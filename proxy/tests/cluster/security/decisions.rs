//! The proxy allows and denies as the apiserver does.

use std::time::Duration;

use super::{assert_denied_within, node_certificate, only, same_verdict, with_certificates};
use crate::support::*;

const METADATA: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1";

#[tokio::test]
async fn every_identity_gets_the_apiservers_verdict_on_every_request() {
    let cluster = cluster().await;
    let proxy = cluster.proxy_with(with_certificates()).await;
    let (ns, other) = (cluster.namespace().await, cluster.namespace().await);
    let (node, ours) = (unique("node"), format!("table={}", ns.name));
    let pod = |name| pod(name).labelled("table", &*ns.name);
    cluster
        .create(ns.pods(), pod("a").with("spec.nodeName", &*node))
        .await;
    cluster.create(ns.pods(), pod("b")).await;
    cluster.create(other.pods(), pod("c")).await;

    let any = |path: String| Request::get(path).at("0");
    let everywhere = || any("/api/v1/pods".into()).labels(&ours);
    let requests = [
        any(ns.pods()),
        any(other.pods()),
        everywhere(),
        everywhere().fields(format!("spec.nodeName={node}")),
        everywhere().fields(format!("metadata.namespace={}", ns.name)),
        everywhere().fields("metadata.name=a"),
        any(ns.path("pods/a")),
        any(ns.path("pods/b")),
        any(ns.path("pods/b")).accept(METADATA),
        any(ns.path("pods/a/status")),
        any(ns.pods()).fields("metadata.name=a"),
        any(ns.pods()).fields("metadata.name=b"),
        any(ns.pods()).fields("metadata.name!=a"),
        any(ns.pods()).fields("metadata.name=b,metadata.name=a"),
        any(ns.pods()).watching(),
        any(ns.pods()).watching().fields("metadata.name=a"),
        any(format!("/api/v1/watch/namespaces/{}/pods/a", ns.name)),
        any(format!("/api/v1/watch/namespaces/{}/pods", ns.name)).fields("metadata.name=a"),
        any(ns.itself()),
        any(other.itself()),
        any(ns.path("secrets")),
        Request::get(ns.pods()),
        Request::delete(ns.path("pods/b")).query("dryRun", "All"),
    ];
    proxy
        .lists(everywhere(), Hit, &{
            let mut names = [(&ns, "a"), (&ns, "b"), (&other, "c")];
            names.sort_by_key(|(ns, _)| format!("{}/", ns.name));
            names.map(|(_, name)| name)
        })
        .await;

    let reads = [rule("get list watch", "pods namespaces")];
    let (account, token) = cluster.service_account(&ns).await;
    cluster.grant("User", &account, Some(&ns), &reads).await;
    let name = account.rsplit(':').next().unwrap();
    let expired = claims(
        &cluster
            .json(ns.path(&format!("serviceaccounts/{name}")))
            .await,
        &[],
    );
    let expired = cluster.signer().await.sign(&expired.with("exp", 1));
    let group = unique("readers");
    cluster.grant("Group", &group, Some(&ns), &reads).await;
    let reader = cluster.user_with(Some(&ns), &reads).await;
    let with = async |rule| cluster.user_with(Some(&ns), &[rule]).await.credential;
    let by_name = with(only("a", rule("get list watch", "pods"))).await;
    let (lister, watcher) = (
        with(rule("list", "pods")).await,
        with(rule("watch", "pods")).await,
    );
    let deputy = cluster.user();
    let may_pose = [only(&reader.name, rule("impersonate", "users"))];
    cluster.grant("User", &deputy.name, None, &may_pose).await;
    let certificate =
        |name: &str, groups: &[&str]| cluster.plane.certificate(name, groups).unwrap();
    let certified_deputy = certificate(&deputy.name, &[]);

    let (as_reader, as_admin) = (
        ("impersonate-user", &*reader.name),
        ("impersonate-user", "admin"),
    );
    let as_master = ("impersonate-group", "system:masters");
    let remote = [
        ("x-remote-user", "admin"),
        ("x-remote-group", "system:masters"),
    ];
    // Who, their credential and headers, whether they may read anything, and how they are denied.
    let identities: [(_, _, &[_], _, _); _] = [
        ("anonymous", Credential::Anonymous, &[], false, 403),
        (
            "a bad token",
            Credential::Token("bad".into()),
            &[],
            false,
            401,
        ),
        (
            "an expired token",
            Credential::Token(expired),
            &[],
            false,
            401,
        ),
        (
            "a service account",
            Credential::Token(token),
            &[],
            true,
            403,
        ),
        ("a node", node_certificate(cluster, &node), &[], true, 403),
        (
            "a certificate",
            certificate("carol", &[&group]),
            &[],
            true,
            403,
        ),
        ("no rights", certificate("carol", &[]), &remote, false, 403),
        ("resourceNames", by_name, &[], true, 403),
        ("list without watch", lister, &[], true, 403),
        ("watch without list", watcher, &[], true, 403),
        ("--as", deputy.credential.clone(), &[as_reader], true, 403),
        ("--as another", deputy.credential, &[as_admin], false, 403),
        (
            "a certificate, --as",
            certified_deputy.clone(),
            &[as_reader],
            true,
            403,
        ),
        (
            "a certificate, --as another",
            certified_deputy.clone(),
            &[as_admin],
            false,
            403,
        ),
        (
            "a certificate, --as-group",
            certified_deputy,
            &[as_reader, as_master],
            false,
            403,
        ),
    ];
    for (who, credential, headers, reads_something, denial) in identities {
        let caller = proxy.called_by(&credential);
        let mut verdicts = Vec::new();
        for request in &requests {
            let add = |request: Request, (name, value): &(&str, &str)| request.header(name, *value);
            let request = headers.iter().fold(request.clone(), add);
            verdicts.push(same_verdict(who, &caller, &request).await);
        }
        let has_hit = verdicts.contains(&(200, true));
        assert_eq!(has_hit, reads_something, "{who}: {verdicts:?}");
        assert!(verdicts.contains(&(denial, false)), "{who}: {verdicts:?}");
    }
}

#[tokio::test]
async fn headers_lend_nobody_the_proxys_certificate() {
    let cluster = cluster().await;
    let ns = cluster.namespace().await;
    // The apiserver believes X-Remote-* from this certificate.
    let front_proxy = Credential::Certificate(cluster.plane.front_proxy().clone());
    let posing = Request::get(ns.path("secrets"))
        .header("x-remote-user", "admin")
        .header("x-remote-group", "system:masters");
    assert_eq!(
        cluster.called_by(&front_proxy).send(&posing).await.status,
        200
    );

    let kubeconfig = Some(cluster.kubeconfig(&front_proxy));
    let options = ProxyOptions {
        kubeconfig,
        ..with_certificates()
    };
    let proxy = cluster.proxy_with(options).await;
    for (credential, status) in [
        (Credential::Anonymous, 403),
        (cluster.user().credential, 403),
        (cluster.plane.certificate("carol", &[]).unwrap(), 401),
    ] {
        assert_eq!(
            proxy.called_by(&credential).send(&posing).await.status,
            status
        );
    }
}

#[tokio::test]
async fn a_malformed_impersonation_never_runs_as_the_proxy() {
    let cluster = cluster().await;
    let proxy = cluster.proxy_with(with_certificates()).await;
    let name = unique("carol");
    let rights = [rule(
        "impersonate",
        "groups users userextras/a/b%zz.authentication.k8s.io",
    )];
    cluster.grant("User", &name, None, &rights).await;
    let caller = proxy.called_by(&cluster.plane.certificate(&name, &[]).unwrap());
    let secrets = || Request::get("/api/v1/namespaces/default/secrets");
    for request in [
        secrets().header("impersonate-user", ""),
        secrets().header("impersonate-group", "anyone"),
        secrets().header("impersonate-nothing", "x"),
        secrets()
            .header("impersonate-user", "")
            .header("impersonate-user", "x"),
        secrets()
            .header("impersonate-user", "x")
            .header("impersonate-extra-a%2fb%zz", "x"),
    ] {
        assert_eq!(caller.send(&request).await.status, 400, "{request}");
    }
}

#[tokio::test]
async fn a_revoked_binding_stops_cached_reads_within_a_second() {
    let (cluster, proxy) = shared().await;
    let (ns, user) = (cluster.namespace().await, cluster.user());
    let binding = cluster
        .grant("User", &user.name, Some(&ns), &[rule("list", "pods")])
        .await;
    let (collection, name) = binding.rsplit_once('/').unwrap();
    let bindings = Request::get(collection).at("0").accept(METADATA);
    let mut bindings = proxy.watch_from(bindings, Hit).await;
    bindings.expect("ADDED", name).await;
    let (caller, read) = (
        proxy.called_by(&user.credential),
        Request::get(ns.pods()).at("0"),
    );
    caller.warm(&read).await;

    cluster.delete(&binding).await;
    // The second counts from when the news has arrived, so a busy machine fails nothing.
    bindings.expect("DELETED", name).await;
    caller.direct.answers(&read, 403).await;
    assert_denied_within(Duration::from_secs(1), &caller, &read).await;
}

#[tokio::test]
async fn a_right_that_ends_outside_rbac_stops_cached_reads_within_ten_seconds() {
    let cluster = cluster().await;
    let proxy = cluster.proxy_with(with_certificates()).await;
    let (ns, node) = (cluster.namespace().await, unique("node"));
    cluster
        .create(ns.config_maps(), config_map("mounted"))
        .await;
    let volumes = json!([{"name": "v", "configMap": {"name": "mounted"}}]);
    let mounting = pod("a")
        .with("spec.nodeName", &*node)
        .with("spec.volumes", volumes);
    cluster.create(ns.pods(), mounting).await;
    let caller = proxy.called_by(&node_certificate(cluster, &node));
    let read = Request::get(ns.path("configmaps/mounted")).at("0");
    caller.warm(&read).await;

    cluster.delete(ns.path("pods/a")).await;
    caller.direct.answers(&read, 403).await;
    assert_denied_within(Duration::from_secs(10), &caller, &read).await;
}

#[tokio::test]
async fn another_namespaces_objects_do_not_show_through_a_field_selector() {
    let (cluster, proxy) = shared().await;
    let crd = cluster.crd().await;
    let (ours, theirs) = (cluster.namespace().await, cluster.namespace().await);
    cluster
        .create(crd.within(&ours), crd.object("a").with("spec.plan", "x"))
        .await;
    cluster
        .create(
            crd.within(&theirs),
            crd.object("b").with("spec.plan.secret", 1),
        )
        .await;
    proxy
        .lists(Request::get(crd.within(&theirs)).at("0"), Hit, &["b"])
        .await;

    let query = |ns| {
        Request::get(crd.within(ns))
            .at("0")
            .labels("field.kubeveil.io/spec.plan=x")
    };
    assert_eq!(proxy.send(query(&theirs)).await.status, 400);
    proxy.lists(query(&ours), Hit, &["a"]).await;
}
