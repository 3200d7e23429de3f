//! Helm, with the chart of this checkout.

use tokio::process::Command;

use super::checked_out;
use crate::support::*;

/// Runs `helm ARGS CHART` with `values`. It is given no cluster unless `args` has a kubeconfig.
pub async fn helm(args: &[&str], values: &Value) -> Output {
    let program = tokio::task::spawn_blocking(kubeveil_local::helm)
        .await
        .unwrap();
    let home = tempfile::tempdir().unwrap();
    let mut command = Command::new(program.unwrap());
    command.env_clear().env("HOME", home.path());
    command
        .args(args)
        .arg(checked_out("deploy/chart"))
        .args(["--values", "-"]);
    run(&mut command, &values.to_string()).await
}

/// `helm template`, for a release named `kubeveil`.
pub async fn template(values: &Value) -> Output {
    helm(&["template", "--kube-version=1.34.0", "kubeveil"], values).await
}
