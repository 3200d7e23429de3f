//! etcd 3.5 from Debian trixie, since conda-forge stops at 3.4.
//!
//! apt runs on private lists and only downloads, so it needs no root and changes nothing.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::process::run;

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

pub(super) fn install_etcd(prefix: &Path) -> Result<()> {
    let work = tempfile::tempdir()?;
    let work = work.path();
    let sources = format!("deb [signed-by={KEYRING}] {} trixie main\n", mirror()?);
    fs::write(work.join("sources.list"), sources)?;
    for folder in ["sources.list.d", "lists/partial", "cache"] {
        fs::create_dir_all(work.join(folder))?;
    }
    let places = [
        ("Dir::Etc::SourceList", "sources.list"),
        ("Dir::Etc::SourceParts", "sources.list.d"),
        ("Dir::State::Lists", "lists"),
        ("Dir::Cache", "cache"),
    ];
    let options =
        places.map(|(option, place)| format!("--option={option}={}", work.join(place).display()));
    for action in [
        &["update", "--error-on=any"][..],
        &["download", "etcd-server"],
    ] {
        run(Command::new("apt-get")
            .current_dir(work)
            .args(&options)
            .args(action))?;
    }
    let package = fs::read_dir(work)?
        .filter_map(|entry| Some(entry.ok()?.path()))
        .find(|path| path.extension().is_some_and(|extension| extension == "deb"))
        .context("apt-get downloaded no package")?;
    run(Command::new("dpkg-deb")
        .current_dir(work)
        .arg("--extract")
        .arg(package)
        .arg("files"))?;
    let etcd = prefix.join("bin/etcd");
    // Not written by this process: a child being spawned would share the open file, which then cannot run.
    run(Command::new("install")
        .arg("-D")
        .arg(work.join("files/usr/bin/etcd"))
        .arg(&etcd))?;
    // It may want a newer C library than this system has.
    run(Command::new(etcd).arg("--version"))?;
    Ok(())
}

/// The Debian mirror that this machine is set up to use: the source with a suite for updates.
fn mirror() -> Result<String> {
    let format = "$(RELEASE) $(REPO_URI)";
    let sources = run(Command::new("apt-get").args([
        "indextargets",
        "--no-release-info",
        "--format",
        format,
    ]))?;
    let mirror = sources
        .lines()
        .find_map(|source| Some(source.split_once("-updates ")?.1));
    mirror
        .map(str::to_owned)
        .context("apt has no Debian mirror")
}
