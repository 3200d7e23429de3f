//! Programs from conda-forge.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::process::run;

/// Creates an environment at `prefix` with whichever conda client is installed.
pub(super) fn install(prefix: &Path, packages: &[&str]) -> Result<()> {
    let client = ["micromamba", "mamba", "conda"]
        .into_iter()
        .find(|client| run(Command::new(client).arg("--version")).is_ok())
        .context("none of micromamba, mamba and conda is on the PATH")?;
    run(Command::new(client)
        .args([
            "create",
            "--yes",
            "--quiet",
            "--override-channels",
            "--channel",
            "conda-forge",
            "--prefix",
        ])
        .arg(prefix)
        .args(packages))?;
    Ok(())
}
