//! Discovery, OpenAPI and `/version` from the cache.

use crate::support::*;

const AGGREGATED: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList,\
                          application/json;g=apidiscovery.k8s.io;v=v2beta1;as=APIGroupDiscoveryList";

fn aggregated() -> Request {
    Request::get("/apis").accept(AGGREGATED)
}

/// These need a control plane on which no other test defines resources.
#[tokio::test]
async fn documents_are_the_apiservers_and_show_a_new_definition_at_once() {
    let cluster = Cluster::private(&[]).await;
    for etcd in [false, cfg!(feature = "etcd")] {
        let tap = Tap::on("apis", cluster.plane.apiserver().endpoint()).await;
        let options = ProxyOptions {
            etcd,
            ..ProxyOptions::default()
        };
        let proxy = cluster.proxy_via(tap.endpoint(), options).await;
        they_are_the_apiservers(&proxy).await;
        if etcd {
            eventually("a hit that costs no request", async || {
                let before = tap.requests("GET /apis").len();
                Hit.check(proxy.send(aggregated()).await.header("cache-status"))?;
                same(tap.requests("GET /apis").len(), before)
            })
            .await;
        }
        a_new_definition_is_found(&cluster, &proxy).await;
    }
    only_those_who_may_get_them(&cluster).await;
}

async fn they_are_the_apiservers(proxy: &Veil<'_>) {
    let index = proxy.direct.json("/openapi/v3").await;
    let hashed = index["paths"]["apis/apps/v1"]["serverRelativeURL"]
        .as_str()
        .unwrap();
    let plain = [
        "/version",
        "/api",
        "/api/v1",
        "/apis/apps/v1",
        "/openapi/v3",
    ]
    .map(Request::get);
    for request in plain {
        assert_eq!(proxy.agree(request, Hit).await.status, 200);
    }
    for request in [
        aggregated(),
        Request::get("/api?timeout=32s").accept(AGGREGATED),
        Request::get(hashed),
    ] {
        let tag = proxy.agree(&request, Hit).await.header("etag").to_owned();
        assert_eq!(tag, proxy.direct.send(&request).await.header("etag"));
        for (tag, status) in [(tag, 304), ("\"another\"".to_owned(), 200)] {
            let conditional = request.clone().header("if-none-match", tag);
            assert_eq!(proxy.agree(conditional, Hit).await.status, status);
        }
    }
    for (path, status) in [
        ("/apis/absent.example.com/v1", 404),
        ("/openapi/v3/apis/apps/v1?hash=old", 301),
    ] {
        assert_eq!(proxy.agree(path, Forwarded).await.status, status);
    }
}

async fn a_new_definition_is_found(cluster: &Cluster, proxy: &Veil<'_>) {
    let crd = cluster.crd().await;
    let (group, _) = crd.api_version.split_once('/').unwrap();
    for request in [
        aggregated(),
        Request::get("/apis"),
        Request::get(format!("/apis/{}", crd.api_version)),
    ] {
        eventually("the apiserver to show it", async || {
            same(cluster.send(&request).await.text().contains(group), true)
        })
        .await;
        assert!(
            proxy.send(&request).await.text().contains(group),
            "{request}"
        );
    }
}

async fn only_those_who_may_get_them(cluster: &Cluster) {
    let proxy = cluster.proxy_with(ProxyOptions::default()).await;
    proxy.warm(aggregated()).await;
    for (credential, status) in [
        (Credential::Anonymous, 403),
        (Credential::Token("bad".into()), 401),
    ] {
        assert_eq!(
            proxy
                .called_by(&credential)
                .agree(aggregated(), Forwarded)
                .await
                .status,
            status
        );
    }
    let (user, newcomer) = (
        proxy.called_by(&cluster.user().credential),
        proxy.called_by(&cluster.user().credential),
    );
    user.warm(aggregated()).await;
    user.warm("/api/v1").await;
    cluster
        .delete("/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/system:discovery")
        .await;
    for request in [aggregated(), Request::get("/api/v1")] {
        user.direct.answers(&request, 403).await;
        assert_eq!(newcomer.send(&request).await.status, 403);
        user.answers(&request, 403).await;
    }
}
