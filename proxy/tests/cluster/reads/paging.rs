//! `limit` and `continue`.

use std::collections::BTreeSet;

use crate::support::*;

fn token(reply: &Reply) -> String {
    let token = &decode(reply)["metadata"]["continue"];
    token.as_str().unwrap_or("").to_owned()
}

/// The names on all pages.
async fn agree_on_pages(proxy: &Pair, list: &Request, source: Source) -> Vec<String> {
    let mut page = proxy.agree(list, source).await;
    let mut listed = names(&page);
    while !token(&page).is_empty() {
        page = proxy
            .agree(list.clone().query("continue", token(&page)), source)
            .await;
        listed.extend(names(&page));
    }
    listed
}

/// Seven ConfigMaps, `m0` to `m6`. The even ones are labelled with their namespace.
async fn seven(cluster: &Cluster) -> Namespace {
    let ns = cluster.namespace().await;
    for number in 0..7 {
        let mut object = config_map(&format!("m{number}"));
        if number % 2 == 0 && number < 6 {
            object = object.labelled("even", &*ns.name);
        }
        cluster.create(ns.config_maps(), object).await;
    }
    ns
}

#[tokio::test]
async fn every_page_is_the_apiservers() {
    let (cluster, proxy) = shared_with_etcd().await;
    let ns = seven(cluster).await;
    let within = Request::get(ns.config_maps());
    let cases = [
        (within.clone(), 3, 7),
        (within.clone(), 7, 7),
        (within.clone().labels("even"), 1, 3),
        (within.clone().labels("even"), 3, 3),
        (within.clone().labels("!even"), 2, 4),
        (within.clone().fields("metadata.name!=m1"), 4, 6),
        (within.fields("metadata.name=m1"), 1, 1),
    ];
    for encoding in [JSON, PROTOBUF] {
        for (list, limit, expected) in &cases {
            let list = list
                .clone()
                .accept(encoding)
                .query("limit", limit.to_string());
            assert_eq!(
                agree_on_pages(proxy, &list, FRESH).await.len(),
                *expected,
                "{list}"
            );
        }
    }
}

#[tokio::test]
async fn pages_of_one_namespace_selected_by_field_are_left_to_the_apiserver() {
    let (cluster, proxy) = shared_with_etcd().await;
    let ns = seven(cluster).await;
    let list = Request::get("/api/v1/configmaps").fields(format!("metadata.namespace={}", ns.name));
    let whole = agree_on_pages(proxy, &list.clone().query("limit", "500"), FRESH).await;
    let paged = agree_on_pages(proxy, &list.query("limit", "3"), Forwarded).await;
    assert_eq!(whole.len(), 7);
    // The apiserver misreads its own first token here, and may send that page twice.
    assert_eq!(BTreeSet::from_iter(paged), BTreeSet::from_iter(whole));
}

#[tokio::test]
async fn tokens_cross_between_the_apiserver_and_replicas_and_keep_to_one_snapshot() {
    let ((cluster, first), (_, second)) = (shared_with_etcd().await, shared().await);
    let servers: [(&Api, _); 3] = [(first, FRESH), (cluster, Either), (second, Hit)];
    for (start, is_everywhere) in [(0, false), (1, false), (0, true), (1, true)] {
        for proxy in [first, second] {
            proxy.warm("/api/v1/configmaps?resourceVersion=0").await;
        }
        let ns = seven(cluster).await;
        let (list, expected) = match is_everywhere {
            true => (
                Request::get("/api/v1/configmaps").labels(format!("even={}", ns.name)),
                "m0 m2 m4",
            ),
            false => (Request::get(ns.config_maps()), "m0 m1 m2 m3 m4 m5 m6"),
        };
        let list = list.query("limit", "1");
        let mut page = servers[start].0.send(&list).await;
        let (version, mut listed) = (decode(&page).version().to_owned(), names(&page));

        cluster.delete(ns.path("configmaps/m4")).await;
        let late = config_map("m3-late").labelled("even", &*ns.name);
        cluster.create(ns.config_maps(), late).await;
        for (server, source) in servers.iter().cycle().skip(start + 1) {
            if token(&page).is_empty() {
                break;
            }
            let next = list.clone().query("continue", token(&page));
            page = eventually(&next, async || {
                let page = server.send(&next).await;
                source.check(page.header("cache-status")).map(|()| page)
            })
            .await;
            listed.extend(names(&page));
            assert_eq!(decode(&page).version(), version);
        }
        assert_eq!(listed.join(" "), expected);
    }
}

#[tokio::test]
async fn custom_and_cluster_scoped_resources_page_alike() {
    let (cluster, proxy) = shared_with_etcd().await;
    let crd = cluster
        .crd_with(|it| it.with("spec.scope", "Cluster"))
        .await;
    for name in ["a", "a-b", "a.b"] {
        cluster.create(crd.everywhere(), crd.object(name)).await;
    }
    let list = Request::get(crd.everywhere()).query("limit", "2");
    let page = proxy.agree(&list, FRESH).await;
    assert_eq!(decode(&page)["metadata"]["remainingItemCount"], 1);
    let rest = proxy
        .agree(list.query("continue", token(&page)), FRESH)
        .await;
    assert_eq!(names(&rest), ["a.b"]);
}
