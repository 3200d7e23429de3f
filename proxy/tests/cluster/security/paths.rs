//! The path that is authorized and filtered is the path that is served.

use super::same_verdict;
use crate::support::*;

#[tokio::test]
async fn an_odd_path_or_query_shows_what_the_apiserver_shows() {
    let (cluster, proxy) = shared().await;
    let (ns, other) = (cluster.namespace().await, cluster.namespace().await);
    for (namespace, name) in [(&ns, "a"), (&ns, "b"), (&other, "secret")] {
        cluster
            .create(namespace.pods(), pod(name).labelled("odd", &*ns.name))
            .await;
    }
    proxy
        .lists(Request::get(other.pods()).at("0"), Hit, &["secret"])
        .await;
    let reader = cluster
        .user_with(Some(&ns), &[rule("get list", "pods")])
        .await;
    let of_a = rule("get list", "pods").with("resourceNames", ["a"]);
    let of_a = cluster.user_with(Some(&ns), &[of_a]).await;

    let paths = [
        "//api/v1/namespaces/NS/pods",
        "/api//v1/namespaces/NS/pods",
        "/apis//v1/namespaces/NS/pods",
        "/api/v1/namespaces//pods",
        "/api/v1/namespaces/NS//pods",
        "/api/v1/namespaces/NS/pods//a",
        "/api/v1/namespaces/NS/pods///a",
        "/api/v1/namespaces/NS/../OTHER/pods",
        "/api/v1/namespaces/NS/pods/../../OTHER/pods",
        "/api/v1/namespaces/NS/pods/..%2F..%2FOTHER%2Fpods",
        "/api/v1/namespaces/NS/./pods",
        "/api/v1/namespaces/NS/pods/../configmaps",
        "/api/v1/namespaces/NS/pods/..",
        "/api/v1/namespaces/NS/pods/%2e%2e",
        "/api/v1/namespaces/NS%2Fpods",
        "/api/v1/namespaces/OTHER%2Fpods",
        "/api/v1/namespaces/NS/pods%2Fb",
        "/api/v1/namespaces/NS/%70ods",
        "/api/v1/namespaces/NS/Pods",
        "/api/v1/namespaces/NS/pods/a%2Fstatus",
        "/api/v1/namespaces/NS/pods/a%252Fb",
        "/api/v1/namespaces/NS/pods/a%00",
        "/api/v1/namespaces/NS/pods/%zz",
        "/api/v1/namespaces/NS/pods/",
        "/api/v1/namespaces/NS/pods//",
        "/api/v1/namespaces/NS/pods/b/",
        "/api/v1/namespaces/NS/pods;x=1",
        "/api/v1/namespaces/NS/namespaces",
        "/api/v1/namespaces/NS/nodes",
        "/api/v1/pods/secret",
    ];
    let queries = [
        "fieldSelector=metadata.name%3Da&fieldSelector=metadata.name%3Db",
        "fieldSelector=&fieldSelector=metadata.name%3Da",
        "fieldSelector=metadata.name%3Da;x=1",
        "fieldSelector=metadata.name%3Da%zz",
        "field%53elector=metadata.name%3Da",
        "FieldSelector=metadata.name%3Da",
        "fieldSelector=metadata.name%3D%3Da",
        "fieldSelector=metadata.name%3D",
        "fieldSelector=metadata.name%3Da&limit=abc",
        "fieldSelector=metadata.namespace%3DOTHER",
        "limit=-1",
        "limit=%zz",
        "watch",
        "watch=no",
        "watch=0&watch=1",
        "watch=1&watch=0",
    ];
    let in_pods = queries.map(|query| format!("{}?{query}", ns.pods()));
    let of_ours = |path: &str| match path {
        "/api/v1/namespaces//pods" => format!("{path}?labelSelector=odd%3DNS"),
        _ => path.to_owned(),
    };
    let callers = [
        ("admin", cluster.plane.admin()),
        ("a reader", reader.credential),
        ("a reader of one name", of_a.credential),
    ];
    for (who, credential) in callers {
        // HTTP/2 has no answer to a bad escape but a reset.
        let connect = |endpoint| Api::speaking(Protocol::Http1, endpoint, &credential);
        let pair = Pair {
            direct: connect(cluster.plane.apiserver().endpoint()),
            proxied: connect(proxy.endpoint()),
        };
        for target in paths.map(of_ours).iter().chain(&in_pods) {
            let target = target.replace("NS", &ns.name).replace("OTHER", &other.name);
            same_verdict(who, &pair, &Request::get(target).at("0")).await;
        }
        same_verdict(who, &pair, &Request::new(Method::HEAD, ns.pods()).at("0")).await;
    }
}

/// The apiserver routes custom resources more loosely than its own.
#[tokio::test]
async fn no_spelling_of_a_custom_resources_path_passes_the_filters() {
    let cluster = cluster().await;
    let (crd, ns) = (cluster.crd().await, cluster.namespace().await);
    let rules = json!({
        "derivedLabels": [{"resources": [crd.resource], "key": "example.com/size", "field": "spec.size"}],
    });
    let proxy = cluster.proxy(rules).await;
    let start = cluster
        .create(crd.within(&ns), crd.object("kept").with("spec.size", "big"))
        .await;
    // Sent upstream as it is, this term would match every object.
    let not_big = "example.com/size!=big";
    let collection = crd.within(&ns);
    let spellings = ["", "/", "//", "///x"].map(|end| format!("{collection}{end}"));
    for path in spellings
        .into_iter()
        .chain([collection.replace("/widgets", "%2Fwidgets")])
    {
        let list = Request::get(&path).labels(not_big);
        if cluster.send(&list).await.status.is_success() {
            assert_eq!(proxy.names(list).await, [""; 0], "{path}");
        }
        proxy.send(Request::delete(&path).labels(not_big)).await;
        assert_eq!(cluster.names(&collection).await, ["kept"], "{path}");
    }

    cluster
        .patch(
            format!("{collection}/kept"),
            json!({}).labelled("touched", "yes"),
        )
        .await;
    cluster.create(&collection, crd.object("small")).await;
    let legacy = collection.replace("/namespaces/", "/watch/namespaces/");
    for method in [Method::GET, Method::POST] {
        let watch = Request::new(method, &legacy)
            .at(start.version())
            .labels(not_big);
        proxy.watch(watch).await.expect("ADDED", "small").await;
    }
}

#[tokio::test]
async fn no_spelling_of_a_create_passes_the_initializers() {
    let cluster = cluster().await;
    let (crd, ns) = (cluster.crd().await, cluster.namespace().await);
    let initializer = json!({"name": "absent.example.com", "resources": [crd.resource]});
    let proxy = cluster.proxy(json!({"initializers": [initializer]})).await;
    let collection = crd.within(&ns);
    for (name, end) in [
        ("a", "/"),
        ("b", "/b"),
        ("c", "/other"),
        ("d", "///x"),
        ("e", "/e//x"),
    ] {
        let create = Request::post(format!("{collection}{end}"), &crd.object(name));
        proxy
            .send(create.query("includeUninitialized", "true"))
            .await;
    }
    let hidden = Request::get(&collection).labels("kubeveil.io/uninitialized");
    let hidden = cluster.names(hidden).await;
    assert!(hidden.contains(&"b".to_owned()), "{hidden:?}");
    assert_eq!(cluster.names(&collection).await, hidden);
}

#[tokio::test]
async fn no_path_leads_out_of_the_upstreams_prefix() {
    let cluster = cluster().await;
    let apiserver = cluster.plane.apiserver().endpoint();
    let mut kubeconfig = apiserver.kubeconfig(&cluster.plane.admin());
    kubeconfig["clusters"][0]["cluster"]["server"] = format!("{}/c-1", apiserver.url()).into();
    let proxy = cluster.spawn_proxy(ProxyOptions {
        kubeconfig: Some(cluster.file("kubeconfig", kubeconfig.to_string())),
        ..ProxyOptions::default()
    });
    for path in [
        "/../c-2/version",
        "/%2e%2e/c-2/version",
        "/api/..%2f..%2fc-2",
    ] {
        let reply = proxy.answers(path, 400).await;
        assert!(
            reply.text().contains("kubeveil cannot pass on"),
            "{reply:?}"
        );
    }
}
