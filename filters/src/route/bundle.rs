//! Giving a container the CAs that trust both the proxy and the apiserver.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::{BUNDLE, BUNDLE_KEY, Obstacle, each, text};

const CLUSTER_BUNDLE: &str = "kube-root-ca.crt";
/// In images, /var/run is a link to /run.
const ACCOUNT_FOLDER: &str = "/run/secrets/kubernetes.io/serviceaccount";
/// How ServiceAccount admission names the volume that it mounts.
const ACCOUNT_VOLUME: &str = "kube-api-access-";

fn place_of(mount: &Value) -> PathBuf {
    let path = text(&mount["mountPath"]);
    Path::new(path.strip_prefix("/var").unwrap_or(path)).to_owned()
}

/// The pod's `volumes`, changed so that the container's `ca.crt` is the bundle.
pub(super) fn trust(
    pod: &Value,
    container: &Value,
    volumes: &[Value],
) -> Result<Vec<Value>, Obstacle> {
    let (mut changed, file) = (volumes.to_vec(), Path::new(ACCOUNT_FOLDER).join(BUNDLE_KEY));
    let mounts = || each(&container["volumeMounts"]);
    let volume_of = |mount: &Value| volumes.iter().position(|it| it["name"] == mount["name"]);
    // A mount above this, such as the host's /var/run, is not there for the token.
    let is_for_token = |mount: &&Value| {
        place_of(mount).starts_with("/run/secrets") && file.starts_with(place_of(mount))
    };
    let (at, path) = match mounts().filter(is_for_token).max_by_key(|it| place_of(it)) {
        Some(mount) => {
            let rest = file.strip_prefix(place_of(mount)).unwrap_or(&file);
            (
                volume_of(mount),
                Path::new(text(&mount["subPath"])).join(rest),
            )
        }
        // ServiceAccount admission runs again, and mounts it in a container that a webhook added.
        None => (
            volumes.iter().position(is_account_volume),
            BUNDLE_KEY.into(),
        ),
    };
    let volume = &mut changed[at.ok_or(Obstacle::NoToken)?];
    if !put_bundle(volume, path.to_string_lossy().trim_end_matches('/')) {
        return Err(Obstacle::TokenVolume);
    }
    for at in mounts().filter_map(volume_of) {
        if let Some(path) = ca_beside_token(&changed[at]) {
            put_bundle(&mut changed[at], &path);
        }
    }
    let mut rewritten = volumes.iter().zip(&changed).filter(|(old, new)| old != new);
    match rewritten.any(|(volume, _)| may_be_applied_again(pod, volume)) {
        true => Err(Obstacle::OwnVolume),
        false => Ok(changed),
    }
}

/// Whether the pod's author wrote `volume`, and may send it again. That would undo the change, and
/// a pod's volumes cannot change. A pod whose name is generated cannot be applied.
fn may_be_applied_again(pod: &Value, volume: &Value) -> bool {
    let key = format!("k:{}", json!({"name": volume["name"]}));
    let is_managed = each(&pod["metadata"]["managedFields"])
        .any(|it| it["fieldsV1"]["f:spec"]["f:volumes"][&key].is_object());
    text(&pod["metadata"]["generateName"]).is_empty() && (is_managed || !is_account_volume(volume))
}

fn is_account_volume(volume: &Value) -> bool {
    text(&volume["name"]).starts_with(ACCOUNT_VOLUME)
}

pub(super) fn is_in(pod: &Value) -> bool {
    let mut sources =
        each(&pod["spec"]["volumes"]).flat_map(|it| each(&it["projected"]["sources"]));
    sources.any(|it| it["configMap"]["name"] == BUNDLE)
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
    // The apiserver's defaults and other webhooks must not make a second call change it.
    let is_bundle = |it: &Value| {
        it["configMap"]["name"] == BUNDLE && it["configMap"]["items"][0]["path"] == path
    };
    if sources.iter().any(is_bundle) {
        return true;
    }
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
