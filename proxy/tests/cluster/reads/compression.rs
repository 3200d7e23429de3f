//! A gzipped list inflates to the plain one, whatever changed since its segments were kept.

use std::io::Read;

use flate2::read::GzDecoder;

use crate::support::*;

const OBJECTS: usize = 120;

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
    let options = ProxyOptions {
        args: vec!["--gzip-on-loopback".into()],
        ..ProxyOptions::default()
    };
    let proxy = cluster.proxy_with(options).await;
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
    for change in std::iter::once(Request::get(&roles)).chain(changes) {
        cluster.json(change).await;
        let version = cluster.json(&roles).await.version().to_owned();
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
        let (ours, theirs) = (
            inflated(&proxy, list).await.1,
            inflated(cluster, list).await.1,
        );
        assert!(ours * 4 <= theirs * 5, "{list}: {ours} against {theirs}");
    }
}
