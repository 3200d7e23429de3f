//! Programs from their makers' release downloads, checked against the published SHA-256 sums.

use std::env::consts::{ARCH, OS};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use aws_lc_rs::digest::{SHA256, digest};

use super::setting;
use crate::process::run;

const HELM_VERSION: &str = "v3.19.0";
const KUBERNETES_PROGRAMS: [&str; 5] = [
    "kube-apiserver",
    "kube-controller-manager",
    "kube-scheduler",
    "kubeadm",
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

    pub(super) fn etcd(&self, version: &str, prefix: &Path) -> Result<()> {
        let release = format!("{}/v{version}", self.etcd);
        let name = format!("etcd-v{version}-linux-{}", self.arch);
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

#[cfg(test)]
mod tests {
    use std::collections::HashMap;
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;

    use super::*;

    const PROGRAM: &str = "#!/bin/sh\necho installed\n";

    /// Download sites on loopback that hold `files`, by path.
    fn serving(files: impl IntoIterator<Item = (String, Vec<u8>)>) -> Releases {
        let files: HashMap<_, _> = files.into_iter().collect();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let site = format!("http://{}", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            for mut stream in listener.incoming().map(Result::unwrap) {
                let lines = BufReader::new(&stream).lines().map(Result::unwrap);
                let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                let reply = match files.get(head[0].split(' ').nth(1).unwrap()) {
                    Some(body) => [b"HTTP/1.0 200 OK\r\n\r\n", &body[..]].concat(),
                    None => b"HTTP/1.0 404 Not Found\r\n\r\n".to_vec(),
                };
                stream.write_all(&reply).unwrap();
            }
        });
        Releases {
            kubernetes: site.clone(),
            etcd: site.clone(),
            helm: site,
            arch: "amd64",
        }
    }

    fn sum(bytes: &[u8]) -> String {
        hex::encode(digest(&SHA256, bytes))
    }

    fn kubernetes_serving(content: &str) -> Releases {
        serving(KUBERNETES_PROGRAMS.into_iter().flat_map(|program| {
            let path = format!("/v1.34.3/bin/linux/amd64/{program}");
            [
                (format!("{path}.sha256"), sum(PROGRAM.as_bytes()).into()),
                (path, content.into()),
            ]
        }))
    }

    fn archive(folder: &str, program: &str) -> Vec<u8> {
        let work = tempfile::tempdir().unwrap();
        let file = work.path().join(folder).join(program);
        fs::create_dir(work.path().join(folder)).unwrap();
        fs::write(&file, PROGRAM).unwrap();
        fs::set_permissions(file, Permissions::from_mode(0o755)).unwrap();
        run(Command::new("tar")
            .current_dir(&work)
            .args(["-czf", "archive", folder]))
        .unwrap();
        fs::read(work.path().join("archive")).unwrap()
    }

    fn assert_runs(prefix: &Path, program: &str) {
        assert_eq!(
            run(&mut Command::new(prefix.join("bin").join(program))).unwrap(),
            "installed\n"
        );
    }

    #[test]
    fn kubernetes_programs_arrive_ready_to_run() {
        let prefix = tempfile::tempdir().unwrap();
        kubernetes_serving(PROGRAM)
            .kubernetes("1.34.3", prefix.path())
            .unwrap();
        for program in KUBERNETES_PROGRAMS {
            assert_runs(prefix.path(), program);
        }
    }

    #[test]
    fn etcd_and_helm_come_out_of_their_archives() {
        let (etcd, helm) = (
            archive("etcd-v3.5.21-linux-amd64", "etcd"),
            archive("linux-amd64", "helm"),
        );
        let (etcd_name, helm_name) = (
            "etcd-v3.5.21-linux-amd64.tar.gz",
            format!("helm-{HELM_VERSION}-linux-amd64.tar.gz"),
        );
        let etcd_sums = format!(
            "{}  etcd-v3.5.21-darwin-amd64.zip\n{}  {etcd_name}\n",
            sum(b""),
            sum(&etcd)
        );
        let releases = serving([
            ("/v3.5.21/SHA256SUMS".to_owned(), etcd_sums.into()),
            (format!("/v3.5.21/{etcd_name}"), etcd),
            (
                format!("/{helm_name}.sha256sum"),
                format!("{}  {helm_name}\n", sum(&helm)).into(),
            ),
            (format!("/{helm_name}"), helm),
        ]);
        let prefix = tempfile::tempdir().unwrap();
        releases.etcd("3.5.21", prefix.path()).unwrap();
        releases.helm(prefix.path()).unwrap();
        assert_runs(prefix.path(), "etcd");
        assert_runs(prefix.path(), "helm");
    }

    #[test]
    fn a_wrong_checksum_or_a_missing_release_is_named() {
        let prefix = tempfile::tempdir().unwrap();
        let releases = kubernetes_serving("altered");
        let failure = |version| {
            format!(
                "{:#}",
                releases.kubernetes(version, prefix.path()).unwrap_err()
            )
        };
        assert!(failure("1.34.3").contains(&format!("has the checksum {}", sum(b"altered"))));
        assert!(failure("9.9.9").contains("/v9.9.9/bin/linux/amd64/kube-apiserver.sha256"));
    }
}
