//! The kubeconfig of `--write-kubeconfig`.

use std::path::Path;

use anyhow::{Context, ensure};
use base64::Engine;
use kube_client::config::Kubeconfig;
use serde_json::json;

use crate::auth::OwnToken;
use crate::server::{self, Tls};
use crate::upstream::{Upstream, read_kubeconfig};

/// Of its context, cluster and user.
const NAME: &str = "kubeveil";

/// Writes one that points at `url`, and returns what recognises its token.
pub fn write(path: &Path, url: &str, tls: &Tls, upstream: &Upstream) -> anyhow::Result<OwnToken> {
    ensure_expendable(path, upstream)
        .with_context(|| format!("--write-kubeconfig {}", path.display()))?;
    let (token, own_token) = OwnToken::generate()?;
    let authority = base64::engine::general_purpose::STANDARD.encode(tls.chain_pem());
    let context = json!({"cluster": NAME, "user": NAME, "namespace": upstream.default_namespace});
    let kubeconfig = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": NAME,
        "contexts": [{"name": NAME, "context": context}],
        "clusters": [{"name": NAME, "cluster": {"server": url, "certificate-authority-data": authority}}],
        "users": [{"name": NAME, "user": {"token": token}}],
    });
    server::write_private(path, serde_saphyr::to_string(&kubeconfig)?.as_bytes())?;
    Ok(own_token)
}

/// Refuses to replace credentials, of which there may be no other copy.
fn ensure_expendable(path: &Path, upstream: &Upstream) -> anyhow::Result<()> {
    let Ok(metadata) = path.metadata() else {
        return Ok(());
    };
    ensure!(metadata.is_file(), "it is no regular file");
    let (path, files) = (path.canonicalize()?, upstream.files());
    let mut own = files.iter().flat_map(|file| file.canonicalize());
    ensure!(
        own.all(|file| file != path),
        "it would overwrite the proxy's own credentials; pass the cluster's kubeconfig with \
         --kubeconfig"
    );
    let is_ours = |old: Kubeconfig| {
        let clusters = old.clusters.iter().map(|it| &it.name);
        let users = old.auth_infos.iter().map(|it| &it.name);
        let contexts = old.contexts.iter().map(|it| &it.name);
        clusters.chain(users).chain(contexts).eq([NAME; 3])
    };
    ensure!(
        metadata.len() == 0 || read_kubeconfig(&path).is_ok_and(is_ours),
        "it would overwrite a file that kubeveil did not write; name a new file"
    );
    Ok(())
}
