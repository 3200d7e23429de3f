//! A gzipped list inflates to the plain one, whatever changed since its segments were kept.

use std::io::Read;

use flate2::read::GzDecoder;

use crate::support::*;

const OBJECTS: usize = 120;

fn gzipping() -> ProxyOptions {
    ProxyOptions {
        args: vec!["--gzip-on-loopback".into()],
        ..ProxyOptions::default()
    }
}

async fn inflated(api: &Api, list: &Request) -> (Reply, usize) {
    let mut reply = api
        .send(list.clone().header("accept-encoding", "gzip"))
        .await;
    assert_eq!(reply.header("content-encoding"), "gzip", "{list}");
    let (size, mut plain) = (reply.body.len(), Vec::new());
    GzDecoder::new(&*reply.body)
        .read_to_end(&mut plain)
        .unwrap();
    reply.body = plain.into();
    (reply, size)
}

#[tokio::test]
async fn a_gzipped_list_is_the_plain_list_through_every_kind_of_change() {
    let cluster = cluster().await;
    let ns = cluster
        .namespace_from(named(&unique("test")).labelled("team", "a"))
        .await;
    let roles = ns.path_in("rbac.authorization.k8s.io/v1", "roles");
    // Roles have no age in their Table, so two replies can be compared.
    let role =
        |name: &str| named(name).annotated("text", format!("{name} is a role. ").repeat(150));
    for number in 0..OBJECTS {
        cluster
            .create(&roles, role(&format!("role-{number:03}")))
            .await;
    }
    let proxy = cluster.proxy_with(gzipping()).await;
    let list = || Request::get(&roles).at("0");
    let lists = [
        list(),
        list().accept(PROTOBUF),
        list().accept(TABLE),
        list().accept(TABLE).query("includeObject", "Object"),
        list().accept(&format!("{PROTOBUF};drop=metadata.managedFields")),
        list().labels("namespace.kubeveil.io/team").accept(PROTOBUF),
        list().labels("field.kubeveil.io/metadata.name notin (role-000,role-050)"),
    ];
    let changes = [
        Request::merge_patch(
            format!("{roles}/role-040"),
            &named("role-040").labelled("a", "b"),
        ),
        Request::delete(format!("{roles}/role-000")),
        Request::post(&roles, &role("role-060-new")),
        Request::merge_patch(ns.itself(), &named(&ns.name).labelled("team", "b")),
        Request::delete(format!("{roles}/role-119")),
    ];
    let elsewhere = (cluster.namespace().await).path_in("rbac.authorization.k8s.io/v1", "roles");
    for change in std::iter::once(Request::get(&roles)).chain(changes) {
        cluster.json(change).await;
        // Without etcd, only an event takes the stores past that change.
        let later = cluster.create(&elsewhere, named(&unique("role"))).await;
        let version = later.version();
        for list in &lists {
            // At one exact version, nothing can change between the two replies.
            let mut list = list.clone();
            list.target = list
                .target
                .replace("resourceVersion=0", &format!("resourceVersion={version}"));
            let reached = decode(&proxy.warm(&list).await).version().to_owned();
            list.target = list
                .target
                .replace(&format!("={version}"), &format!("={reached}"));
            let list = list.query("resourceVersionMatch", "Exact");
            let plain = proxy.warm(&list).await;
            let (gzipped, _) = inflated(&proxy, &list).await;
            Hit.check(gzipped.header("cache-status")).unwrap();
            assert!(gzipped.body == plain.body, "{list}");
        }
    }
    for list in &lists[..3] {
        assert_no_larger(&proxy, list).await;
    }
}

async fn assert_no_larger(proxy: &Pair, list: &Request) {
    let (ours, theirs) = (
        inflated(proxy, list).await.1,
        inflated(&proxy.direct, list).await.1,
    );
    assert!(ours * 4 <= theirs * 5, "{list}: {ours} against {theirs}");
}

#[tokio::test]
async fn ages_tick_in_a_gzipped_table() {
    let cluster = cluster().await;
    let (ns, proxy) = (
        cluster.namespace().await,
        cluster.proxy_with(gzipping()).await,
    );
    let names: Vec<_> = (0..OBJECTS)
        .map(|number| format!("pod-{number:03}"))
        .collect();
    for name in &names {
        cluster
            .create(
                ns.pods(),
                pod(name).annotated("text", format!("{name} is a pod. ").repeat(150)),
            )
            .await;
    }
    let restarted = json!([{
        "name": "main", "image": "a", "imageID": "a", "ready": false, "restartCount": 1,
        "lastState": {"terminated": {"exitCode": 1, "finishedAt": jiff::Timestamp::now()}},
    }]);
    cluster
        .patch(
            ns.path("pods/pod-007/status"),
            json!({"status": {"containerStatuses": restarted}}),
        )
        .await;
    let list = Request::get(ns.pods()).at("0").accept(TABLE);
    proxy.warm(&list).await;
    let mut restarts = std::collections::HashSet::new();
    eventually("the apiserver's rows at three ages", async || {
        let (ours, theirs) = tokio::join!(inflated(&proxy, &list), inflated(cluster, &list));
        Hit.check(ours.0.header("cache-status"))?;
        let rows = decode(&ours.0)["rows"].take();
        anyhow::ensure!(rows == decode(&theirs.0)["rows"], "the rows differ");
        restarts.insert(rows[7]["cells"][3].to_string());
        same(
            restarts.iter().filter(|it| it.ends_with("ago)\"")).count() >= 3,
            true,
        )
    })
    .await;
}
