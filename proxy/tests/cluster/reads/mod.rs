//! The differential suite: get, list and watch answer as the apiserver does.

mod bad_input;
mod compression;
mod definitions;
mod discovery;
mod fields;
mod gets_and_lists;
mod initial_state;
mod metadata;
mod paging;
mod tables;
mod versions;
mod watches;

use crate::support::*;

const CACHE_ALL: &str = "cache: {allow: [secrets, events, events.events.k8s.io]}";

/// A namespace with pods that differ in labels and fields.
async fn sample_pods(cluster: &Cluster) -> Namespace {
    let ns = cluster.namespace().await;
    let pods = [
        pod("db")
            .labelled("app", "db")
            .labelled("rank", "3")
            .with("spec.nodeName", "n1"),
        pod("plain").annotated("note", "<a & b> \"quoted\" \u{2028} é"),
        pod("web-1")
            .labelled("app", "web")
            .labelled("rank", "10")
            .with("spec.nodeName", "n1"),
        pod("web-2")
            .labelled("app", "web")
            .labelled("example.com/empty", "")
            .with("spec.nodeName", "n2"),
    ];
    for pod in pods {
        cluster.create(ns.pods(), pod).await;
    }
    ns
}
