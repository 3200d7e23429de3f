//! What keeps a pod or a container from being routed. Each is left alone unless it is sure to reach the proxy.

use std::net::IpAddr;

use serde_json::Value;

use super::{ADDRESS, LABEL, Target, containers, each, text, variable};
use crate::initializers::MIRROR_POD;

/// Routing takes the product of these in time, and anyone can send a review.
const MAX_CONTAINERS: usize = 128;
const MAX_MOUNTS_AND_SOURCES: usize = 2048;
const MAX_BYTES_TIMES_CONTAINERS: usize = 8 << 20;
const PROXIES: [&str; 4] = ["HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy"];

/// Why a pod or a container goes on calling the apiserver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each has its message")]
pub enum Obstacle {
    #[error("it is labelled {LABEL}=false")]
    OptedOut,
    #[error("it is a static pod")]
    Static,
    #[error("it runs kubeveil")]
    Kubeveil,
    #[error("it is too large, or has too many containers, mounts or volumes")]
    TooLarge,
    #[error("it runs on Windows")]
    Windows,
    #[error("it is the cluster's DNS; to route it, label it {LABEL}=true")]
    Dns,
    #[error("a node's network may depend on it; if not, label it {LABEL}=true")]
    NodeNetwork,
    #[error("it may not resolve the proxy's name")]
    Resolver,
    #[error("it sets the apiserver's address itself")]
    SetsAddress,
    #[error(
        "envFrom may set the apiserver's address or a proxy; if not, label the pod {LABEL}=true"
    )]
    EnvFrom,
    #[error("it has an HTTPS proxy, and NO_PROXY lacks the host that routed pods call")]
    HttpsProxy,
    #[error("it has no ServiceAccount token")]
    NoToken,
    #[error("its token is in a volume that cannot take the CA bundle")]
    TokenVolume,
    #[error("its own volume would change, and the pod could not be applied again")]
    OwnVolume,
    #[error("its namespace has no kubeveil-root-ca.crt yet")]
    NoBundle,
    #[error("the proxy's certificate is not valid for route.server and route.caFile")]
    Certificate,
}

pub(super) fn is_opted_in(pod: &Value) -> bool {
    pod["metadata"]["labels"][LABEL] == "true"
}

/// What holds wherever the proxy is.
pub fn of_pod(pod: &Value) -> Option<Obstacle> {
    let (labels, spec) = (&pod["metadata"]["labels"], &pod["spec"]);
    let mounts = containers(pod).flat_map(|it| each(&it["volumeMounts"]));
    let sources =
        each(&spec["volumes"]).flat_map(|it| each(&it["projected"]["sources"]).chain([it]));
    let is_too_large = containers(pod).count() > MAX_CONTAINERS
        || mounts.chain(sources).count() > MAX_MOUNTS_AND_SOURCES
        || containers(pod).count() * pod.to_string().len() > MAX_BYTES_TIMES_CONTAINERS;
    let is_kubeveil = labels["app.kubernetes.io/name"] == "kubeveil"
        || containers(pod).any(|it| it["name"] == "kubeveil");
    let is_dns = ["k8s-app", "app.kubernetes.io/name"].iter().any(|key| {
        matches!(
            text(&labels[key]),
            "kube-dns" | "coredns" | "node-local-dns" | "nodelocaldns"
        )
    });
    // A new node reaches no replica until its network plugin has started.
    let is_plugin = each(&spec["volumes"]).any(|it| text(&it["hostPath"]["path"]).contains("/cni"));
    let is_critical = spec["hostNetwork"] == true
        && (is_plugin || spec["priorityClassName"] == "system-node-critical");
    let found = [
        (labels[LABEL] == "false", Obstacle::OptedOut),
        (
            pod["metadata"]["annotations"][MIRROR_POD].is_string(),
            Obstacle::Static,
        ),
        (is_kubeveil, Obstacle::Kubeveil),
        (is_too_large, Obstacle::TooLarge),
        (is_on_windows(spec), Obstacle::Windows),
        (is_dns && !is_opted_in(pod), Obstacle::Dns),
        (is_critical && !is_opted_in(pod), Obstacle::NodeNetwork),
    ];
    found.into_iter().find(|it| it.0).map(|it| it.1)
}

fn is_on_windows(spec: &Value) -> bool {
    let required =
        &spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
    let terms = each(&required["nodeSelectorTerms"]).flat_map(|it| each(&it["matchExpressions"]));
    let allowed = terms
        .filter(|it| it["operator"] == "In")
        .flat_map(|it| each(&it["values"]));
    let selected = spec["nodeSelector"]
        .as_object()
        .into_iter()
        .flat_map(|it| it.values());
    (allowed.chain(selected).chain([&spec["os"]["name"]])).any(|it| it == "windows")
}

/// `container` has none of the variables that routing sets, unless it set them itself.
pub(super) fn of_container(pod: &Value, container: &Value, target: &Target) -> Option<Obstacle> {
    let may_set_address = each(&container["envFrom"]).any(|source| {
        (ADDRESS.iter().chain(&PROXIES)).any(|it| it.starts_with(text(&source["prefix"])))
    });
    let is_set = |name| {
        variable(container, name)
            .is_some_and(|it| it["valueFrom"].is_object() || !text(&it["value"]).is_empty())
    };
    // Programs differ in which of the two they read, and in all but an exact match.
    let mut exceptions = ["NO_PROXY", "no_proxy"]
        .into_iter()
        .filter_map(|it| variable(container, it))
        .peekable();
    let is_excepted = exceptions.peek().is_some()
        && exceptions.all(|it| {
            text(&it["value"])
                .split(',')
                .any(|it| it.trim() == target.host)
        });
    let found = [
        (
            ADDRESS.iter().any(|it| variable(container, it).is_some()),
            Obstacle::SetsAddress,
        ),
        (may_set_address && !is_opted_in(pod), Obstacle::EnvFrom),
        (
            PROXIES.into_iter().any(is_set) && !is_excepted,
            Obstacle::HttpsProxy,
        ),
        (
            !resolves(&pod["spec"], container, target),
            Obstacle::Resolver,
        ),
    ];
    found.into_iter().find(|it| it.0).map(|it| it.1)
}

fn resolves(spec: &Value, container: &Value, target: &Target) -> bool {
    let mounts = |file| {
        each(&container["volumeMounts"])
            .any(|it| ["/etc", file].contains(&text(&it["mountPath"]).trim_end_matches('/')))
    };
    if target.host.parse::<IpAddr>().is_ok() {
        return true;
    }
    if let Some(alias) = target.alias() {
        // A list of aliases is merged by address, so none may share one with the proxy's.
        let is_in_the_way = |it: &Value| {
            *it != alias
                && (it["ip"] == alias["ip"] || each(&it["hostnames"]).any(|it| *it == *target.host))
        };
        return !mounts("/etc/hosts") && !each(&spec["hostAliases"]).any(is_in_the_way);
    }
    let uses_cluster_dns = match text(&spec["dnsPolicy"]) {
        "ClusterFirstWithHostNet" => true,
        "" | "ClusterFirst" => spec["hostNetwork"] != true,
        _ => false,
    };
    // musl tries no search domain for a name with `ndots` dots.
    let ndots = each(&spec["dnsConfig"]["options"]).find(|it| it["name"] == "ndots");
    let ndots = ndots.and_then(|it| text(&it["value"]).parse::<usize>().ok());
    let is_searched = ndots.is_none_or(|it| it > target.host.matches('.').count());
    uses_cluster_dns
        && !mounts("/etc/resolv.conf")
        && (is_searched || !target.host.ends_with(".svc"))
}
