//! A review under `Impersonate-*` does not show that the caller may impersonate for a read.

use super::*;

/// An apiserver at which each token may impersonate only in requests with its method, as with
/// `impersonate-on:user-info:VERB` from Kubernetes 1.36. All reviews are POSTs.
async fn constraining(cluster: &Cluster, rights: [(String, Method); 2]) -> Stub {
    let admin = bearer(&cluster.plane.admin());
    Stub::in_front_of(cluster.plane.apiserver().endpoint(), move |request| {
        let poses = request
            .headers
            .iter()
            .any(|(name, _)| name == "impersonate-user");
        for (_, token) in &mut request.headers {
            if poses && rights.contains(&(token.clone(), request.method.clone())) {
                token.clone_from(&admin);
            }
        }
    })
    .await
}

#[tokio::test]
async fn constrained_impersonation_is_judged_for_the_read_itself() {
    let cluster = cluster().await;
    let ns = namespace_with(cluster, &NAMES).await;
    cluster.create(ns.pods(), pod("a")).await;
    let alice = cluster
        .user_with(Some(&ns), &[rule("get list watch", "configmaps pods")])
        .await;
    let (reviewer, reader) = (cluster.user().credential, cluster.user().credential);
    let rights = [
        (bearer(&reviewer), Method::POST),
        (bearer(&reader), Method::GET),
    ];
    let upstream = constraining(cluster, rights).await;
    let rules = json!({"initializers": [{"name": "a.example.com", "resources": ["pods"]}]});
    let options = ProxyOptions {
        config: Some(rules.to_string()),
        ..ProxyOptions::default()
    };
    let proxy = cluster.proxy_via(&upstream.endpoint, options).await;

    let mut reads = NAMES.map(|name| get(&ns, name)).to_vec();
    reads.extend([list(&ns), Request::get(ns.pods()).at("0")]);
    for read in &reads {
        proxy.called_by(&alice.credential).warm(read).await;
    }
    let as_alice = |request: Request| request.header("impersonate-user", &*alice.name);
    for (credential, reviewed, status) in [(reviewer, 201, 403), (reader, 403, 200)] {
        let caller = Pair {
            direct: Api::speaking(Protocol::Http1, &upstream.endpoint, &credential),
            proxied: Api::new(proxy.endpoint(), &credential),
        };
        assert_eq!(
            caller.direct.send(as_alice(review())).await.status,
            reviewed
        );
        for read in reads.iter().cloned().chain([list(&ns).watching()]) {
            let verdict = same_verdict("a deputy", &caller, &as_alice(read)).await;
            assert_eq!(verdict, (status, false));
        }
    }
}

#[tokio::test]
async fn a_read_with_many_groups_costs_few_reviews() {
    let cluster = cluster().await;
    let ns = namespace_with(cluster, &["a"]).await;
    let reader = cluster
        .user_with(Some(&ns), &[rule("get", "configmaps")])
        .await;
    let deputy = cluster
        .user_with(None, &[rule("impersonate", "users groups")])
        .await;
    let proxy = cluster.proxy_with(ProxyOptions::default()).await;
    settle(&proxy, get(&ns, "a")).await;

    let posing = get(&ns, "a").header("impersonate-user", &*reader.name);
    let posing = (0..30).fold(posing, |it, _| {
        it.header("impersonate-group", unique("group"))
    });
    let caller = proxy.called_by(&deputy.credential);
    let before = proxy.counted("reviews_total", &[]).await;
    assert_eq!(caller.send(&posing).await.status, 200);
    let reviews = proxy.counted("reviews_total", &[]).await - before;
    assert!(reviews <= 10, "{reviews} reviews");
    caller.warm(&posing).await;
}
