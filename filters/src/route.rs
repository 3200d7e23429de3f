//! Pointing a new pod's in-cluster configuration at the proxy.

use std::net::IpAddr;
use std::path::Path;

use serde_json::{Value, json};

use crate::config::Route;
use crate::initializers::MIRROR_POD;

/// `true` on a namespace routes its new pods, and `false` on a pod leaves that one alone.
pub const LABEL: &str = "kubeveil.io/route";
/// The ConfigMap whose CAs trust both the proxy and the apiserver.
pub const BUNDLE: &str = "kubeveil-root-ca.crt";
/// Its one key.
pub const BUNDLE_KEY: &str = "ca.crt";

const HOST: &str = "KUBERNETES_SERVICE_HOST";
const PORT: &str = "KUBERNETES_SERVICE_PORT";
const CLUSTER_BUNDLE: &str = "kube-root-ca.crt";
const ACCOUNT_FOLDER: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
/// How ServiceAccount admission names the volume that it mounts.
const ACCOUNT_VOLUME: &str = "kube-api-access-";
const OWN_VOLUME: &str = "kubeveil-root-ca";
const CONTAINERS: [&str; 2] = ["initContainers", "containers"];

/// Routing takes the product of these in time, and anyone can send a review.
const MAX_CONTAINERS: usize = 128;
const MAX_MOUNTS_AND_SOURCES: usize = 2048;

fn each(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or("")
}

/// Whether `pod` must go on calling the apiserver itself.
pub fn is_exempt(pod: &Value, route: &Route) -> bool {
    let (labels, spec) = (&pod["metadata"]["labels"], &pod["spec"]);
    let containers = || CONTAINERS.iter().flat_map(|list| each(&spec[list]));
    let mounts = containers().flat_map(|it| each(&it["volumeMounts"]));
    let sources =
        each(&spec["volumes"]).flat_map(|it| each(&it["projected"]["sources"]).chain([it]));
    if containers().count() > MAX_CONTAINERS
        || mounts.chain(sources).count() > MAX_MOUNTS_AND_SOURCES
    {
        return true;
    }
    let is_kubeveil = labels["app.kubernetes.io/name"] == "kubeveil"
        || containers().any(|it| it["name"] == "kubeveil");
    let is_dns = ["k8s-app", "app.kubernetes.io/name"].iter().any(|key| {
        matches!(
            text(&labels[key]),
            "kube-dns" | "coredns" | "node-local-dns" | "nodelocaldns"
        )
    });
    let uses_cluster_dns = match text(&spec["dnsPolicy"]) {
        "ClusterFirstWithHostNet" => true,
        "" | "ClusterFirst" => spec["hostNetwork"] != true,
        _ => false,
    };
    labels[LABEL] == "false"
        || pod["metadata"]["annotations"][MIRROR_POD].is_string()
        || is_kubeveil
        || is_dns
        || !(uses_cluster_dns || route.server.0.0.parse::<IpAddr>().is_ok())
}

/// Routes each container of `pod` that can be given the bundle, and does not set the host itself.
/// A second call changes nothing.
pub fn apply(pod: &mut Value, route: &Route) {
    let Some(spec) = pod.get_mut("spec").and_then(Value::as_object_mut) else {
        return;
    };
    let mut volumes: Vec<_> = spec
        .get("volumes")
        .into_iter()
        .flat_map(each)
        .cloned()
        .collect();
    for list in CONTAINERS {
        let containers = spec.get_mut(list).and_then(Value::as_array_mut);
        for container in containers.into_iter().flatten().filter(|it| it.is_object()) {
            let sets_host = each(&container["env"]).any(|it| it["name"] == HOST);
            if !sets_host && trust_bundle(container, &mut volumes) {
                set_address(container, route);
            }
        }
    }
    if !volumes.is_empty() {
        spec.insert("volumes".to_owned(), volumes.into());
    }
}

/// They come first, so that the container's own variables can refer to them.
fn set_address(container: &mut Value, route: &Route) {
    let (host, port) = &*route.server;
    let address = [
        json!({"name": HOST, "value": host}),
        json!({"name": PORT, "value": port.to_string()}),
    ];
    let own = each(&container["env"])
        .filter(|it| it["name"] != PORT)
        .cloned();
    container["env"] = address.into_iter().chain(own).collect();
}

/// Returns whether the container's `ca.crt` is now the bundle.
fn trust_bundle(container: &mut Value, volumes: &mut Vec<Value>) -> bool {
    let mut mounts: Vec<_> = each(&container["volumeMounts"]).cloned().collect();
    let named = |volumes: &[Value], name: &Value| volumes.iter().position(|it| it["name"] == *name);
    // In images, /var/run is a link to /run.
    let place = |path: &str| Path::new(path.strip_prefix("/var").unwrap_or(path)).to_owned();
    let (folder, place_of) = (place(ACCOUNT_FOLDER), |mount: &Value| {
        place(text(&mount["mountPath"]))
    });
    let file = folder.join(BUNDLE_KEY);
    // A mount above this, such as the host's /var/run, is not there for the token.
    let is_for_token = |mount: &&Value| {
        place_of(mount).starts_with("/run/secrets") && file.starts_with(place_of(mount))
    };
    let is_trusted = match mounts
        .iter()
        .filter(is_for_token)
        .max_by_key(|it| place_of(it))
    {
        Some(mount) => {
            let rest = file.strip_prefix(place_of(mount)).unwrap_or(&file);
            let path = Path::new(text(&mount["subPath"])).join(rest);
            let path = path.to_string_lossy();
            named(volumes, &mount["name"])
                .is_some_and(|at| put_bundle(&mut volumes[at], path.trim_end_matches('/')))
        }
        // Nothing can be mounted inside the read-only folder that the bundle would need.
        None if mounts
            .iter()
            .any(|it| file.starts_with(place_of(it)) || place_of(it).starts_with(&folder))
            && !has_account_volume(volumes) =>
        {
            false
        }
        None => match volumes.iter_mut().find(|it| is_account_volume(it)) {
            // ServiceAccount admission runs again, and mounts it in a container that a webhook added.
            Some(volume) => put_bundle(volume, BUNDLE_KEY),
            None => {
                if named(volumes, &OWN_VOLUME.into()).is_none() {
                    volumes.push(json!({"name": OWN_VOLUME, "projected": {"sources": [bundle_at(BUNDLE_KEY)]}}));
                }
                mounts.push(
                    json!({"name": OWN_VOLUME, "mountPath": ACCOUNT_FOLDER, "readOnly": true}),
                );
                container["volumeMounts"] = mounts.clone().into();
                true
            }
        },
    };
    for mount in mounts.iter().filter(|_| is_trusted) {
        if let Some(volume) = named(volumes, &mount["name"]).map(|at| &mut volumes[at])
            && let Some(path) = ca_beside_token(volume)
        {
            put_bundle(volume, &path);
        }
    }
    is_trusted
}

fn is_account_volume(volume: &Value) -> bool {
    text(&volume["name"]).starts_with(ACCOUNT_VOLUME)
}

fn has_account_volume(volumes: &[Value]) -> bool {
    volumes.iter().any(is_account_volume)
}

/// Where a volume that projects a token has the cluster's CA.
fn ca_beside_token(volume: &Value) -> Option<String> {
    let sources = || each(&volume["projected"]["sources"]);
    sources().find(|it| it["serviceAccountToken"].is_object())?;
    let ca = sources().find(|it| it["configMap"]["name"] == CLUSTER_BUNDLE)?;
    Some(
        ca["configMap"]["items"][0]["path"]
            .as_str()
            .unwrap_or(BUNDLE_KEY)
            .to_owned(),
    )
}

/// It is optional, so that the pod starts even if someone has deleted the bundle.
fn bundle_at(path: &str) -> Value {
    json!({"configMap": {"name": BUNDLE, "items": [{"key": BUNDLE_KEY, "path": path}], "optional": true}})
}

/// The same files as a projected volume, if `volume` is of a kind that can be one.
fn as_projected(volume: &Value) -> Option<Value> {
    if volume["projected"].is_object() {
        return Some(volume["projected"].clone());
    }
    let kind = ["secret", "configMap"]
        .into_iter()
        .find(|kind| volume[kind].is_object())?;
    let mut source = volume[kind].as_object()?.clone();
    if let Some(name) = source.shift_remove("secretName") {
        source.insert("name".to_owned(), name);
    }
    let mode = source.shift_remove("defaultMode");
    Some(json!({"defaultMode": mode, "sources": [{kind: source}]}))
}

/// Makes the bundle the file `path` of `volume`, if that is of a kind which allows it.
fn put_bundle(volume: &mut Value, path: &str) -> bool {
    let Some(mut projected) = as_projected(volume).filter(|_| !path.is_empty()) else {
        return false;
    };
    let mut sources: Vec<_> = each(&projected["sources"]).cloned().collect();
    sources.retain_mut(|source| {
        let Some(files) = source.as_object_mut().and_then(|it| it.values_mut().next()) else {
            return true;
        };
        match files
            .get_mut("items")
            .and_then(Value::as_array_mut)
            .filter(|it| !it.is_empty())
        {
            Some(items) => {
                items.retain(|item| item["path"] != path);
                !items.is_empty()
            }
            None => {
                files["path"] != path && !(files["name"] == CLUSTER_BUNDLE && path == BUNDLE_KEY)
            }
        }
    });
    // The last source wins over a Secret that projects all of its keys.
    sources.push(bundle_at(path));
    projected["sources"] = sources.into();
    *volume = json!({"name": volume["name"], "projected": projected});
    true
}
