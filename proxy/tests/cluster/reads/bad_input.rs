//! Selectors and parameters that are wrong, or only odd.

use super::sample_pods;
use crate::support::*;

/// Pods that sit in the cache in both encodings, so that a wrong answer from it would show.
async fn cached_pods() -> (&'static Pair, Namespace) {
    let (cluster, proxy) = shared().await;
    let ns = sample_pods(cluster).await;
    for encoding in [JSON, PROTOBUF] {
        proxy
            .warm(Request::get(ns.pods()).at("0").accept(encoding))
            .await;
    }
    (proxy, ns)
}

#[tokio::test]
async fn a_bad_selector_gets_the_apiservers_status() {
    let (proxy, ns) = cached_pods().await;
    let too_long = format!("app={}", "x".repeat(64));
    let labels = [
        "app in (",
        "app in web",
        ",app",
        "app,",
        "=web",
        "!app=web",
        "a b",
        "a/b/c",
        "app=-x",
        "rank>x",
        "app=é",
        &too_long,
    ];
    let fields = [
        "spec.nodeName",
        "foo=bar",
        "spec.priority=1",
        " metadata.name=db",
        r"metadata.name=a\b",
        "metadata.name=a=b",
    ];
    for encoding in [JSON, PROTOBUF] {
        let list = || Request::get(ns.pods()).at("0").accept(encoding);
        let lists = labels
            .iter()
            .map(|bad| list().labels(bad))
            .chain(fields.iter().map(|bad| list().fields(bad)));
        for list in lists {
            for request in [list.clone().watching(), list] {
                assert_eq!(proxy.agree(&request, Either).await.status, 400, "{request}");
            }
        }
    }
}

#[tokio::test]
async fn a_bad_parameter_gets_the_apiservers_status() {
    let (proxy, ns) = cached_pods().await;
    let queries = [
        "resourceVersion=abc",
        "resourceVersion=-1",
        "resourceVersion=0&limit=abc",
        "resourceVersion=0&limit=",
        "resourceVersion=0&limit=99999999999999999999",
        "resourceVersion=0&timeoutSeconds=abc",
        "resourceVersion=0&continue=abc",
        "resourceVersion=0&resourceVersionMatch=Exact",
        "resourceVersion=0&resourceVersionMatch=Sideways",
        "resourceVersion=0&sendInitialEvents=true",
        "resourceVersionMatch=NotOlderThan",
        "watch=true&resourceVersion=0&limit=abc",
        "watch=true&resourceVersion=0&sendInitialEvents=true",
        "watch=true&resourceVersion=0&resourceVersionMatch=NotOlderThan",
    ];
    for query in queries {
        let reply = proxy.agree(format!("{}?{query}", ns.pods()), Either).await;
        assert!(!reply.status.is_success(), "{query}");
        assert_eq!(decode(&reply)["kind"], "Status", "{query}");
    }
    let unacceptable = Request::get(ns.pods()).at("0").accept("text/html");
    assert_eq!(proxy.agree(unacceptable, Either).await.status, 406);
}

#[tokio::test]
async fn an_odd_but_legal_query_is_read_as_the_apiserver_reads_it() {
    let (proxy, ns) = cached_pods().await;
    let queries = [
        "labelSelector=app%3Ddb&labelSelector=app%3Dweb",
        "labelSelector=app+in+(db)",
        "LabelSelector=app%3Ddb",
        "labelSelector=%zz",
        "labelSelector=app%3Ddb;x=1",
        "limit=1",
        "limit=-1",
        "watch=false",
        "watch=0",
        "pretty=true",
    ];
    for query in queries {
        let reply = proxy
            .agree(format!("{}?resourceVersion=0&{query}", ns.pods()), Either)
            .await;
        assert_eq!(reply.status, 200, "{query}");
    }
    let named_watch = Request::get(ns.path("pods/db")).at("0").watching();
    assert_eq!(decode(&proxy.agree(named_watch, Either).await).name(), "db");
}
