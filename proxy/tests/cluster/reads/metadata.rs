//! `PartialObjectMetadata`, from a store of its own or cut from whole objects.

use super::sample_pods;
use crate::support::*;

fn only(encoding: &str, kind: &str) -> String {
    format!("{encoding};as=PartialObjectMetadata{kind};g=meta.k8s.io;v=v1")
}

#[tokio::test]
async fn metadata_is_served_in_both_encodings() {
    let (cluster, proxy) = shared_with_etcd().await;
    let (ns, crd) = (sample_pods(cluster).await, cluster.crd().await);
    let widget = crd.object("db").labelled("app", "db").with("spec.size", 1);
    cluster.create(crd.within(&ns), widget).await;
    for encoding in [JSON, PROTOBUF] {
        let (one, many) = (only(encoding, ""), only(encoding, "List"));
        for collection in [ns.pods(), crd.within(&ns)] {
            let list = Request::get(&collection).accept(&many);
            let db = format!("{collection}/db");
            for (selector, expected) in [("app=db", &["db"][..]), ("app=none", &[])] {
                let reply = proxy.agree(list.clone().labels(selector), FRESH).await;
                assert_eq!(names(&reply), expected);
            }
            proxy.agree(list.clone().query("limit", "1"), FRESH).await;
            let object = decode(&proxy.agree(Request::get(&db).accept(&one), FRESH).await);
            assert_eq!(object["kind"], "PartialObjectMetadata");
            for mismatched in [
                Request::get(&db).accept(&many),
                Request::get(&collection).accept(&one),
            ] {
                assert!(!proxy.agree(mismatched, Forwarded).await.status.is_success());
            }

            let start = decode(&proxy.warm(list.at("0")).await);
            cluster
                .patch(&db, json!({}).annotated("round", unique("round")))
                .await;
            let watch = Request::get(&collection).at(start.version()).accept(&one);
            proxy.agree_on_events(watch, Hit, 1).await;
        }
    }
}

#[tokio::test]
async fn metadata_that_is_selected_by_a_field_is_cut_from_whole_objects() {
    let (cluster, proxy) = shared_with_etcd().await;
    for encoding in [JSON, PROTOBUF] {
        let ns = sample_pods(cluster).await;
        let on_node = Request::get(ns.pods()).fields("spec.nodeName=n1");
        let list = on_node.clone().accept(&only(encoding, "List"));
        proxy
            .lists(list.clone().at("0"), Hit, &["db", "web-1"])
            .await;
        let start = decode(&proxy.agree(list, FRESH).await);
        cluster
            .create(ns.pods(), pod("new").with("spec.nodeName", "n1"))
            .await;
        let watch = on_node.at(start.version()).accept(&only(encoding, ""));
        assert_eq!(
            proxy.agree_on_events(watch, Hit, 1).await[0].object.name(),
            "new"
        );
    }
}

/// A whole DaemonSet has an annotation from conversion, which its metadata lacks.
#[tokio::test]
async fn five_forms_take_two_watches_and_a_wider_one_ends_no_watch() {
    let cluster = cluster().await;
    let tap = Tap::on("daemonsets", cluster.plane.apiserver().endpoint()).await;
    let proxy = (cluster.proxy_via(tap.endpoint(), ProxyOptions::default())).await;
    let path = cluster.namespace().await.path_in("apps/v1", "daemonsets");
    let mut object = deployment("a", 1).with("kind", "DaemonSet");
    object["spec"].as_object_mut().unwrap().remove("replicas");
    let start = cluster.create(&path, object).await;
    let forms = [
        (only(JSON, "List"), only(JSON, "")),
        (only(PROTOBUF, "List"), only(PROTOBUF, "")),
        (JSON.into(), JSON.into()),
        (PROTOBUF.into(), PROTOBUF.into()),
        (TABLE.into(), TABLE.into()),
    ];
    let list = |accept: &str| Request::get(&path).at("0").accept(accept);
    let mut watches = Vec::new();
    for (of_list, of_watch) in &forms {
        let version = decode(&proxy.agree(list(of_list), Hit).await);
        let watch = Request::get(&path).accept(of_watch);
        let proxied = proxy.watch_from(watch.clone().at(version.version()), Hit);
        watches.push((
            proxied.await,
            cluster.watch(watch.at(start.version())).await,
        ));
    }
    eventually("two watches", async || same(tap.open_watches(), 2)).await;

    let label = json!({}).labelled("k", "v");
    cluster.patch(format!("{path}/a"), label).await;
    for ((of_list, _), (proxied, direct)) in forms.iter().zip(&mut watches) {
        let object = proxied.expect("MODIFIED", "a").await;
        assert_eq!(object, direct.expect("MODIFIED", "a").await, "{of_list}");
        proxy.agree(list(of_list), Hit).await;
    }
    assert_eq!(tap.open_watches(), 2);
}
