//! The kubeconfig of `--write-kubeconfig`.

use std::path::{Path, PathBuf};

use anyhow::ensure;
use base64::Engine;
use serde_json::json;

use crate::identity::OwnToken;
use crate::server::{self, Tls};
use crate::upstream::Upstream;

/// Writes one that points at `url`, and returns what recognises its token.
pub fn write(path: &Path, url: &str, tls: &Tls, upstream: &Upstream) -> anyhow::Result<OwnToken> {
    let is_same = |file: &PathBuf| {
        file.canonicalize()
            .is_ok_and(|it| path.canonicalize().is_ok_and(|path| it == path))
    };
    ensure!(
        !upstream.files().iter().any(is_same),
        "--write-kubeconfig {} would overwrite the proxy's own credentials; pass the cluster's \
         kubeconfig with --kubeconfig",
        path.display()
    );
    let (token, own_token) = OwnToken::generate()?;
    let authority = base64::engine::general_purpose::STANDARD.encode(tls.chain_pem());
    let context =
        json!({"cluster": "kubeveil", "user": "kubeveil", "namespace": upstream.default_namespace});
    let kubeconfig = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "kubeveil",
        "contexts": [{"name": "kubeveil", "context": context}],
        "clusters": [{"name": "kubeveil", "cluster": {"server": url, "certificate-authority-data": authority}}],
        "users": [{"name": "kubeveil", "user": {"token": token}}],
    });
    server::write_private(path, serde_saphyr::to_string(&kubeconfig)?.as_bytes())?;
    Ok(own_token)
}
