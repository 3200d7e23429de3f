//! Oversized and deeply nested input.

use super::{assert_refusal, connect, head, until_closed};
use crate::support::*;

const MAX_BODY: usize = 3 << 20;

fn nested(depth: usize) -> String {
    format!("{}1{}", "{\"a\":".repeat(depth), "}".repeat(depth))
}

/// Asserts that the process has never held more than `limit` MiB.
fn assert_peak_memory_below(limit: usize, proxy: &Veil<'_>) {
    let status = std::fs::read_to_string(format!("/proc/{}/status", proxy.server.pid())).unwrap();
    assert!(status.contains("kubeveil"), "{status}");
    let (_, rest) = status.split_once("VmHWM:").unwrap();
    let peak: usize = rest.split_whitespace().next().unwrap().parse().unwrap();
    assert!(peak >> 10 < limit, "the proxy held {} MiB", peak >> 10);
}

#[tokio::test]
async fn oversized_input_is_refused_by_name_in_bounded_memory() {
    let cluster = cluster().await;
    let (crd, ns) = (cluster.crd().await, cluster.namespace().await);
    let derived =
        json!({"resources": [crd.resource], "key": "example.com/size", "field": "spec.size"});
    let proxy = cluster.proxy(json!({"derivedLabels": [derived]})).await;
    let widgets = crd.within(&ns);
    let create =
        |media_type, body: String| Request::new(Method::POST, &widgets).body(media_type, body);
    let padded = |size: usize| {
        let object = crd.object("padded").to_string();
        create(JSON, " ".repeat(size - object.len()) + &object)
    };
    let deep = |name: &str, depth| {
        let object = crd.object(name).with("spec", "DEEP").to_string();
        create(JSON, object.replace("\"DEEP\"", &nested(depth)))
    };
    let selecting = |terms: &mut dyn Iterator<Item = String>| {
        Request::get(&widgets)
            .at("0")
            .labels(terms.collect::<Vec<_>>().join(","))
    };
    let terms = |count| selecting(&mut (0..count).map(|n| format!("k{n}!=v")));
    let paths = |count| selecting(&mut (0..count).map(|n| format!("field.kubeveil.io/spec.f{n}")));
    let values = |count| Request::get(&widgets).labels(format!("k in ({}a)", "a,".repeat(count)));
    let doubling = (1..40).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1));
    let bomb = format!("a0: &a0 [x]\n{}", doubling.collect::<String>());

    for request in [padded(MAX_BODY), deep("deep", 100), terms(256), paths(8)] {
        let reply = proxy.send(&request).await;
        assert!(reply.status.is_success(), "{request}: {reply:?}");
    }
    for (request, code, limit) in [
        (padded(MAX_BODY + 1), 413, "limit is 3145728"),
        (deep("deeper", 200), 400, "128"),
        (deep("deepest", 200_000), 400, "depth"),
        (create("application/yaml", bomb), 400, "alias"),
        (terms(257), 400, "256 terms"),
        (values(10_000), 400, "10000 values"),
        (paths(9), 400, "at most 8"),
    ] {
        assert_refusal(&proxy.send(request).await, code, limit);
    }
    assert_eq!(cluster.names(&widgets).await, ["deep", "padded"]);

    let http1 = Api::speaking(Protocol::Http1, proxy.endpoint(), &cluster.plane.admin());
    let with_header = |size| Request::get("/version").header("x-large", "x".repeat(size));
    http1.json(with_header(1_000_000)).await;
    assert_refusal(
        &http1.send(with_header(1_060_000)).await,
        431,
        "1052672 bytes",
    );
    let many = (0..600).fold(Request::get("/version"), |it, _| it.header("x-many", "x"));
    assert_refusal(&http1.send(many).await, 431, "512 headers");
    let long_query = head(&format!("GET /version?{}", "x".repeat(66_000)), "any", 0);
    let reply = until_closed(connect(&proxy, &long_query).await).await;
    assert!(reply.starts_with("HTTP/1.1 414"), "{reply}");
    assert_peak_memory_below(256, &proxy);
}

#[tokio::test]
async fn a_deeply_nested_stored_object_breaks_no_store() {
    let (cluster, proxy) = shared().await;
    let (crd, ns) = (cluster.crd().await, cluster.namespace().await);
    let list = Request::get(crd.within(&ns)).at("0");
    proxy.warm(&list).await;
    let object = crd.object("deep").with("spec", "DEEP").to_string();
    let object = object.replace("\"DEEP\"", &nested(1000));
    let create = Request::new(Method::POST, crd.within(&ns)).body(JSON, object);
    assert_eq!(proxy.send(create).await.status, 201);

    for read in [list.clone(), list.labels("!field.kubeveil.io/spec.a.a.b")] {
        eventually(&read, async || {
            let reply = proxy.send(&read).await;
            Hit.check(reply.header("cache-status"))?;
            same(reply.text().contains(&nested(1000)), true)
        })
        .await;
    }
}
