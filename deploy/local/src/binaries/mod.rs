//! Finds the programs of a control plane, and installs missing ones into a per-user cache.

mod conda;
mod debian;
mod releases;

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use crate::process::run;
use releases::Releases;

/// The Kubernetes version that runs unless another is asked for.
const DEFAULT_KUBERNETES_VERSION: &str = "1.34.3";

/// The etcd releases to download where no package manager has one.
const ETCD_3_4: &str = "3.4.16";
const ETCD_3_5: &str = "3.5.21";

const PYTHON_CLIENT: &str = "kubernetes==37.0.3";

/// Programs that a `KUBEBUILDER_ASSETS` folder must hold. envtest ships no others.
const ASSETS: [&str; 3] = ["etcd", "kube-apiserver", "kubectl"];

/// Which Kubernetes and etcd to run.
///
/// The default follows the environment: `KUBEBUILDER_ASSETS` is a folder of programs, else
/// `KUBEVEIL_KUBERNETES_VERSION` is installed; `KUBEVEIL_ETCD` is an etcd to use with either:
/// a path, or `3.4` or `3.5` to have one installed.
#[derive(Clone, Debug)]
pub struct Binaries {
    assets: Option<PathBuf>,
    kubernetes: String,
    etcd: Option<PathBuf>,
}

impl Default for Binaries {
    fn default() -> Self {
        Self {
            assets: setting("KUBEBUILDER_ASSETS").map(PathBuf::from),
            kubernetes: setting("KUBEVEIL_KUBERNETES_VERSION")
                .unwrap_or(DEFAULT_KUBERNETES_VERSION.into()),
            etcd: setting("KUBEVEIL_ETCD").map(PathBuf::from),
        }
    }
}

impl Binaries {
    /// This Kubernetes version, such as `1.29.4` or `1.20`, whatever the environment names.
    /// The short form needs conda.
    pub fn kubernetes(version: &str) -> Self {
        Self {
            assets: None,
            kubernetes: version.to_owned(),
            ..Self::default()
        }
    }

    /// The same with another etcd.
    pub fn with_etcd(self, etcd: PathBuf) -> Self {
        Self {
            etcd: Some(etcd),
            ..self
        }
    }

    /// The path of `etcd`, `kube-apiserver`, `kube-controller-manager`, `kube-scheduler`,
    /// `kubeadm` or `kubectl`. It blocks while a missing one is installed.
    pub fn path(&self, program: &str) -> Result<PathBuf> {
        if let ("etcd", Some(etcd)) = (program, &self.etcd) {
            return match etcd.to_str() {
                Some("3.4") => etcd_3_4(),
                Some("3.5") => etcd_3_5(),
                _ => Ok(etcd.clone()),
            };
        }
        let Some(assets) = &self.assets else {
            return installed(&self.kubernetes, program);
        };
        let path = assets.join(program);
        if path.is_file() {
            return Ok(path);
        }
        ensure!(
            !ASSETS.contains(&program),
            "KUBEBUILDER_ASSETS is {}, which holds no {program}",
            assets.display()
        );
        let [major, minor, patch] = self.version()?;
        installed(&format!("{major}.{minor}.{patch}"), program)
    }

    /// The major, minor and patch version of kube-apiserver.
    pub fn version(&self) -> Result<[u32; 3]> {
        let printed = run(Command::new(self.path("kube-apiserver")?).arg("--version"))?;
        version_in(&printed).with_context(|| format!("no Kubernetes version in {printed:?}"))
    }
}

fn installed(version: &str, program: &str) -> Result<PathBuf> {
    let packages = [
        &format!("kubernetes-server={version}"),
        &format!("kubernetes-client={version}"),
        "etcd",
    ];
    let bin = install(
        &cache_dir()?.join(format!("kubernetes-{version}")),
        &[&|prefix| conda::install(prefix, &packages), &|prefix| {
            let releases = Releases::from_env()?;
            releases.kubernetes(version, prefix)?;
            releases.etcd(ETCD_3_5, prefix)
        }],
    )?;
    Ok(bin.join(program))
}

fn etcd_3_4() -> Result<PathBuf> {
    let routes: [Route; 2] = [&|prefix| conda::install(prefix, &["etcd=3.4"]), &|prefix| {
        Releases::from_env()?.etcd(ETCD_3_4, prefix)
    }];
    Ok(install(&cache_dir()?.join("etcd-3.4"), &routes)?.join("etcd"))
}

/// The path of an etcd of 3.5.13 or later, installed on first use.
///
/// On an older one, kube-apiserver serves no consistent list from its own cache.
pub fn etcd_3_5() -> Result<PathBuf> {
    let routes: [Route; 2] = [&debian::install_etcd, &|prefix| {
        Releases::from_env()?.etcd(ETCD_3_5, prefix)
    }];
    Ok(install(&cache_dir()?.join("etcd-3.5"), &routes)?.join("etcd"))
}

/// The path of Helm, installed on first use.
pub fn helm() -> Result<PathBuf> {
    let routes: [Route; 2] = [
        &|prefix| conda::install(prefix, &["kubernetes-helm"]),
        &|prefix| Releases::from_env()?.helm(prefix),
    ];
    Ok(install(&cache_dir()?.join("helm"), &routes)?.join("helm"))
}

/// The path of a Python that has the official `kubernetes` package, installed on first use.
pub fn python() -> Result<PathBuf> {
    let with_client = |prefix: &Path| {
        // Compiling the whole client takes a minute, and little of it is ever imported.
        let pip = ["-m", "pip", "install", "--quiet", "--no-compile"];
        let python = || Command::new(prefix.join("bin/python"));
        run(python().args(pip).arg(PYTHON_CLIENT))?;
        // That part is compiled now, since later runs may be told to write no bytecode.
        let import = "from kubernetes.client import AppsV1Api, CoreV1Api; import kubernetes.config";
        run((python().env_remove("PYTHONDONTWRITEBYTECODE")).args(["-c", import])).map(drop)
    };
    let routes: [Route; 2] = [
        &|prefix| {
            run(Command::new("python3").args(["-m", "venv"]).arg(prefix))?;
            with_client(prefix)
        },
        &|prefix| conda::install(prefix, &["python", "pip"]).and_then(|()| with_client(prefix)),
    ];
    let prefix = cache_dir()?.join(format!("python-{}", PYTHON_CLIENT.replace("==", "-")));
    Ok(install(&prefix, &routes)?.join("python"))
}

/// Where installed programs are kept: `kubeveil-local` under `XDG_CACHE_HOME` or `~/.cache`.
fn cache_dir() -> Result<PathBuf> {
    let base = setting("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cache")));
    Ok(base
        .context("neither XDG_CACHE_HOME nor HOME is set")?
        .join("kubeveil-local"))
}

/// A way to put programs into the `bin` folder of a prefix that does not exist yet.
type Route<'a> = &'a dyn Fn(&Path) -> Result<()>;

/// Fills `prefix` by the first route that works, once among all processes, and returns its `bin`.
fn install(prefix: &Path, routes: &[Route]) -> Result<PathBuf> {
    let (bin, complete) = (prefix.join("bin"), prefix.join(".complete"));
    let cache = prefix.parent().context("an install prefix has a parent")?;
    fs::create_dir_all(cache).with_context(|| format!("cannot create {}", cache.display()))?;
    let lock = File::create(prefix.with_added_extension("lock"))?;
    lock.lock()?;
    if complete.exists() {
        return Ok(bin);
    }
    eprintln!("Installing {}", prefix.display());
    let mut failures = String::new();
    for route in routes {
        if prefix.exists() {
            fs::remove_dir_all(prefix)?;
        }
        match route(prefix) {
            Ok(()) => {
                File::create(complete)?;
                return Ok(bin);
            }
            Err(error) => failures += &format!("\n- {error:#}"),
        }
    }
    bail!("cannot install {}:{failures}", prefix.display())
}

fn setting(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// The first `major.minor.patch` in a program's version text.
pub(crate) fn version_in(text: &str) -> Option<[u32; 3]> {
    text.split(|c: char| !c.is_ascii_digit() && c != '.')
        .find_map(|word| {
            let numbers: Option<Vec<u32>> =
                word.split('.').map(|number| number.parse().ok()).collect();
            numbers?.try_into().ok()
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_route_leaves_nothing_and_the_next_one_installs_once() {
        let cache = tempfile::tempdir().unwrap();
        let prefix = cache.path().join("tool-1.2");
        let broken: Route = &|prefix| {
            fs::create_dir_all(prefix.join("debris"))?;
            bail!("the mirror is down")
        };
        let working: Route = &|prefix| Ok(fs::create_dir_all(prefix.join("bin"))?);

        let error = install(&prefix, &[broken]).unwrap_err().to_string();
        assert!(error.contains("the mirror is down"), "{error}");
        let bin = install(&prefix, &[broken, working]).unwrap();
        assert!(bin.is_dir() && !prefix.join("debris").exists());
        assert_eq!(install(&prefix, &[broken]).unwrap(), bin);
    }

    #[test]
    fn assets_without_an_apiserver_are_an_error() {
        let empty = tempfile::tempdir().unwrap();
        let binaries = Binaries {
            assets: Some(empty.path().into()),
            ..Binaries::default()
        };
        let error = binaries.path("kube-apiserver").unwrap_err().to_string();
        assert!(
            error.contains("KUBEBUILDER_ASSETS") && error.contains("kube-apiserver"),
            "{error}"
        );
    }

    #[test]
    fn versions_are_read_from_what_programs_print() {
        assert_eq!(version_in("Kubernetes v1.34.3-dirty\n"), Some([1, 34, 3]));
        assert_eq!(
            version_in("etcd Version: 3.4.16\nGo Version: go1.13.15"),
            Some([3, 4, 16])
        );
        assert_eq!(version_in("version 3.4"), None);
    }
}
