//! Running a credential plugin.
//!
//! kube-client's runner is of no use here: it runs a plugin once for a token and once for a
//! certificate, and again for each request in the last minute before expiry.

use std::io::{ErrorKind, IsTerminal};
use std::process::Stdio;

use anyhow::{Context, bail, ensure};
use jiff::Timestamp;
use kube_client::config::{ExecConfig, ExecInteractiveMode};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::process::Command;

/// Time to log in by hand. One that hangs must not stop all later renewals.
const TIME_LIMIT: std::time::Duration = std::time::Duration::from_secs(600);

/// The status of an ExecCredential.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Issued {
    pub token: Option<String>,
    pub client_certificate_data: Option<String>,
    pub client_key_data: Option<String>,
    pub expiration_timestamp: Option<Timestamp>,
}

/// `cluster` is what a plugin with `provideClusterInfo` is told.
pub async fn run(plugin: &ExecConfig, cluster: Value) -> anyhow::Result<Issued> {
    #[derive(Deserialize)]
    struct ExecCredential {
        status: Issued,
    }
    let program = plugin.command.as_deref().context("exec names no command")?;
    let is_interactive = match (&plugin.interactive_mode, std::io::stdin().is_terminal()) {
        (Some(ExecInteractiveMode::Never), _) => false,
        (Some(ExecInteractiveMode::Always), false) => {
            bail!("the exec plugin has interactiveMode Always, and standard input is no terminal")
        }
        (_, is_terminal) => is_terminal,
    };
    let mut info = json!({
        "apiVersion": plugin.api_version,
        "kind": "ExecCredential",
        "spec": {"interactive": is_interactive},
    });
    if plugin.provide_cluster_info {
        info["spec"]["cluster"] = cluster;
    }
    let variables = plugin.env.iter().flatten();
    let child = Command::new(program)
        .args(plugin.args.iter().flatten())
        .envs(
            variables.filter_map(|it| Some((it.get("name")?, it.get("value").map_or("", |it| it)))),
        )
        .env("KUBERNETES_EXEC_INFO", info.to_string())
        .stdin(if is_interactive {
            Stdio::inherit()
        } else {
            Stdio::null()
        })
        .stdout(Stdio::piped())
        // Standard error stays the proxy's: that is where a plugin prints its link to log in.
        .kill_on_drop(true)
        .spawn();
    let child = match child {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let hint = plugin.install_hint.as_deref().unwrap_or("");
            bail!(
                "the exec plugin {program} is not installed. {}",
                hint.trim()
            );
        }
        child => child.with_context(|| format!("cannot run the exec plugin {program}"))?,
    };
    let output = tokio::time::timeout(TIME_LIMIT, child.wait_with_output()).await;
    let output = output.with_context(|| {
        format!("the exec plugin {program} did not end within {TIME_LIMIT:?}")
    })??;
    ensure!(
        output.status.success(),
        "the exec plugin {program} ended with {}",
        output.status
    );
    // The parser's own error would quote the token.
    let ExecCredential { status: mut issued } = (serde_saphyr::from_slice(&output.stdout).ok())
        .context("what the exec plugin printed is no ExecCredential")?;
    for text in [
        &mut issued.token,
        &mut issued.client_certificate_data,
        &mut issued.client_key_data,
    ] {
        text.take_if(|it| it.is_empty());
    }
    ensure!(
        issued.token.is_some() || issued.client_certificate_data.is_some(),
        "the exec plugin gave neither a token nor a certificate"
    );
    Ok(issued)
}
