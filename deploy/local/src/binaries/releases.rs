//! Programs from their makers' release downloads, checked against the published SHA-256 sums.

use std::env::consts::{ARCH, OS};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use ring::digest::{SHA256, digest};

use super::setting;
use crate::process::run;

const ETCD_VERSION: &str = "v3.5.21";
const HELM_VERSION: &str = "v3.19.0";
const KUBERNETES_PROGRAMS: [&str; 4] = [
    "kube-apiserver",
    "kube-controller-manager",
    "kube-scheduler",
    "kubectl",
];

/// The download sites, each of which an environment variable can point at a mirror.
pub(super) struct Releases {
    kubernetes: String,
    etcd: String,
    helm: String,
    arch: &'static str,
}

impl Releases {
    pub(super) fn from_env() -> Result<Self> {
        let arch = match (OS, ARCH) {
            ("linux", "x86_64") => "amd64",
            ("linux", "aarch64") => "arm64",
            _ => bail!("Kubernetes publishes no servers for {OS} on {ARCH}"),
        };
        let site = |name, default: &str| setting(name).unwrap_or(default.to_owned());
        Ok(Self {
            kubernetes: site("KUBEVEIL_KUBERNETES_URL", "https://dl.k8s.io/release"),
            etcd: site(
                "KUBEVEIL_ETCD_URL",
                "https://github.com/etcd-io/etcd/releases/download",
            ),
            helm: site("KUBEVEIL_HELM_URL", "https://get.helm.sh"),
            arch,
        })
    }

    pub(super) fn kubernetes(&self, version: &str, prefix: &Path) -> Result<()> {
        for program in KUBERNETES_PROGRAMS {
            let url = format!(
                "{}/v{version}/bin/linux/{}/{program}",
                self.kubernetes, self.arch
            );
            let file = prefix.join("bin").join(program);
            download(&url, &format!("{url}.sha256"), &file)?;
            fs::set_permissions(file, Permissions::from_mode(0o755))?;
        }
        Ok(())
    }

    pub(super) fn etcd(&self, prefix: &Path) -> Result<()> {
        let release = format!("{}/{ETCD_VERSION}", self.etcd);
        let name = format!("etcd-{ETCD_VERSION}-linux-{}", self.arch);
        let url = format!("{release}/{name}.tar.gz");
        unpack(
            &url,
            &format!("{release}/SHA256SUMS"),
            &format!("{name}/etcd"),
            prefix,
        )
    }

    pub(super) fn helm(&self, prefix: &Path) -> Result<()> {
        let url = format!(
            "{}/helm-{HELM_VERSION}-linux-{}.tar.gz",
            self.helm, self.arch
        );
        unpack(
            &url,
            &format!("{url}.sha256sum"),
            &format!("linux-{}/helm", self.arch),
            prefix,
        )
    }
}

/// Takes one program out of an archive whose files sit in one folder.
fn unpack(url: &str, sums_url: &str, member: &str, prefix: &Path) -> Result<()> {
    let (archive, bin) = (prefix.join("download.tar.gz"), prefix.join("bin"));
    download(url, sums_url, &archive)?;
    fs::create_dir_all(&bin)?;
    run(Command::new("tar")
        .arg("-xzf")
        .arg(&archive)
        .arg("-C")
        .arg(bin)
        .args(["--strip-components=1", member]))?;
    Ok(fs::remove_file(archive)?)
}

fn download(url: &str, sums_url: &str, file: &Path) -> Result<()> {
    let sums = run(&mut curl(sums_url)).with_context(|| format!("cannot download {sums_url}"))?;
    let expected =
        sum_for(url, &sums).with_context(|| format!("{sums_url} has no checksum for {url}"))?;
    run(curl(url).args(["--create-dirs", "--output"]).arg(file))
        .with_context(|| format!("cannot download {url}"))?;
    let actual = hex::encode(digest(&SHA256, &fs::read(file)?));
    ensure!(
        actual == expected,
        "{url} has the checksum {actual}, but {sums_url} says {expected}"
    );
    Ok(())
}

fn curl(url: &str) -> Command {
    let mut curl = Command::new("curl");
    curl.args([
        "--fail",
        "--silent",
        "--show-error",
        "--location",
        "--retry",
        "2",
        "--url",
        url,
    ]);
    curl
}

/// A file of sums holds a bare sum, or lines of a sum and a file name.
fn sum_for<'a>(url: &str, sums: &'a str) -> Option<&'a str> {
    sums.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        let sum = words.next()?;
        words
            .next()
            .is_none_or(|name| url.rsplit('/').next() == Some(name))
            .then_some(sum)
    })
}
