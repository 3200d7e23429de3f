//! A gzipped list inflates to the plain one, whatever changed since its segments were kept, and
//! a gzipped WatchList can be read as it arrives.

use std::io::{Read, Write};

use flate2::read::GzDecoder;
use http_body_util::BodyExt;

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

/// Reads a watch as a client does that knows only one gzip member.
struct GzippedWatch {
    body: hyper::body::Incoming,
    decoder: flate2::write::GzDecoder<Vec<u8>>,
    received: usize,
}

impl GzippedWatch {
    /// `None` at its end, which must be that of the member.
    async fn next(&mut self) -> Option<Value> {
        loop {
            let plain = self.decoder.get_mut();
            if let Some(end) = plain.iter().position(|it| *it == b'\n') {
                return Some(serde_json::from_slice(plain.drain(..=end).as_slice()).unwrap());
            }
            let Some(frame) = self.body.frame().await else {
                self.decoder.try_finish().unwrap();
                return None;
            };
            let data = frame.unwrap().into_data().unwrap();
            self.received += data.len();
            self.decoder.write_all(&data).unwrap();
            self.decoder.flush().unwrap();
        }
    }
}

#[tokio::test]
async fn a_watch_list_is_one_gzip_member_that_can_be_read_as_it_arrives() {
    let cluster = cluster().await;
    let gateway = Stub::in_front_of(cluster.plane.apiserver().endpoint(), |request| {
        // A newer apiserver would send a member for each event.
        if request.headers.iter().any(|it| it.0 == "accept-encoding") {
            request.target = "/asked-for-gzip".into();
        }
    })
    .await;
    let proxy = cluster.proxy_via(&gateway.endpoint, gzipping()).await;
    let ns = cluster.namespace().await;
    let text = "the same words again. ".repeat(400);
    for (path, source) in [
        (ns.path("podtemplates"), Hit),
        (ns.path("secrets"), Forwarded),
    ] {
        let mut object = named("a").annotated("text", text.as_str());
        if source == Hit {
            object["template"] = json!({"spec": pod("a")["spec"]});
        }
        let created = cluster.create(&path, object).await;
        if source == Hit {
            proxy.warm(Request::get(&path).at(created.version())).await;
        }
        let watch =
            (Request::get(&path).at(created.version()).watch_list()).query("timeoutSeconds", "5");
        let direct = cluster.client.open(&watch).await.unwrap().status();
        let gzipped = watch.header("accept-encoding", "gzip");
        let (head, body) = proxy.client.open(gzipped).await.unwrap().into_parts();
        // An apiserver without WatchList refuses it, and a refusal is not compressed.
        let is_gzipped = head.headers.contains_key("content-encoding");
        assert_eq!((head.status, is_gzipped), (direct, direct == 200));
        if !is_gzipped {
            continue;
        }
        (source.check(head.headers["cache-status"].to_str().unwrap())).unwrap();
        let mut watch = GzippedWatch {
            body,
            decoder: flate2::write::GzDecoder::new(Vec::new()),
            received: 0,
        };
        let first = watch.next().await.unwrap();
        // On an old etcd the apiserver fails every WatchList with an event.
        if source == Hit || first["type"] != "ERROR" {
            assert_eq!(first["object"], created);
            assert_eq!(watch.next().await.unwrap()["type"], "BOOKMARK");
            let patch = named("a").labelled("a", "b");
            let changed = cluster.patch(format!("{path}/a"), patch).await;
            while watch.next().await.unwrap()["object"] != changed {}
            assert!(watch.received < text.len(), "{}", watch.received);
        }
        while watch.next().await.is_some() {}
    }
}
