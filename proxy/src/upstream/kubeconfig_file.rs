//! One kubeconfig file, read as kubectl reads it.

use std::path::Path;

use anyhow::{Context, anyhow};
use kube_client::config::Kubeconfig;
use serde_json::Value;
use serde_saphyr::DuplicateKeyPolicy;

use crate::config::files;

/// The file's first document, which is all that kubectl reads. Of a repeated key the last counts.
pub(super) fn document(path: &Path) -> anyhow::Result<Value> {
    let options = serde_saphyr::options! { duplicate_keys: DuplicateKeyPolicy::LastWins };
    let documents = serde_saphyr::from_slice_multiple_with_options(&files::read(path)?, options);
    // The lines round a mistake may hold a token.
    let documents: Vec<Value> = documents.map_err(|it| anyhow!("{}", it.without_snippet()))?;
    Ok((documents.into_iter().next()).unwrap_or(Value::Object(Default::default())))
}

/// The file's settings, with the paths in them made relative to its folder.
pub fn read_kubeconfig(path: &Path) -> anyhow::Result<Kubeconfig> {
    // The parser's own words would quote the value, which may be a token.
    let mut kubeconfig: Kubeconfig =
        serde_path_to_error::deserialize(document(path)?).map_err(|error| {
            match error.inner().to_string() {
                words if words.starts_with("missing field") => anyhow!("{error}"),
                _ => anyhow!("{} has a value of the wrong kind", error.path()),
            }
        })?;
    kubeconfig.current_context.take_if(|it| it.is_empty());

    let file = std::path::absolute(path)?;
    let folder = file.parent().context("it is no file")?;
    let resolve = |named: &mut Option<String>| {
        // To kubectl an empty string is no value.
        let given = named.take().filter(|it| !it.is_empty());
        *named = given.map(|it| folder.join(it).display().to_string());
    };
    for cluster in (kubeconfig.clusters.iter_mut()).filter_map(|it| it.cluster.as_mut()) {
        resolve(&mut cluster.certificate_authority);
    }
    for user in (kubeconfig.auth_infos.iter_mut()).filter_map(|it| it.auth_info.as_mut()) {
        resolve(&mut user.client_certificate);
        resolve(&mut user.client_key);
        resolve(&mut user.token_file);
        // A bare command is looked for on the PATH.
        let command = user.exec.as_mut().map(|it| &mut it.command);
        if let Some(command) = command.filter(|it| it.as_ref().is_some_and(|it| it.contains('/'))) {
            resolve(command);
        }
    }
    Ok(kubeconfig)
}
