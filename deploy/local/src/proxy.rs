//! A kubeveil binary in front of a control plane.

use std::ffi::OsString;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::process::path_flag;
use crate::{Certificate, ControlPlane, Credential, Endpoint, Process};

/// How to start `kubeveil serve`.
#[derive(Clone, Debug, Default)]
pub struct ProxyOptions {
    /// The text of its configuration file.
    pub config: Option<String>,
    /// Its upstream and identity. By default the first apiserver, as `admin`, unless `env` sets
    /// `KUBECONFIG`.
    pub kubeconfig: Option<PathBuf>,
    /// Whether it proves freshness from the control plane's etcd.
    pub etcd: bool,
    /// Whether it accepts the control plane's client certificates.
    pub client_certificates: bool,
    /// More arguments.
    pub args: Vec<String>,
    /// More environment variables.
    pub env: Vec<(String, OsString)>,
}

/// A running `kubeveil serve`. It dereferences to its process.
pub struct Proxy {
    process: Process,
    endpoint: Endpoint,
    admin_endpoint: Endpoint,
    config_file: Option<PathBuf>,
    certificate: Certificate,
}

impl ControlPlane {
    /// Starts `binary serve` on free ports. [`Process::ready`] waits for its `/readyz`.
    pub fn spawn_proxy(&self, binary: impl AsRef<Path>, options: ProxyOptions) -> Result<Proxy> {
        let endpoint = Endpoint::on_free_port(Some(self.authority().pem()))?;
        let admin_endpoint = Endpoint::on_free_port(None)?;
        let certificate = self.authority().serving(&[])?;
        let config_file = options
            .config
            .map(|text| self.scratch().write("kubeveil.yaml", text))
            .transpose()?;
        let kubeconfig = match options.kubeconfig {
            None if options.env.iter().all(|(name, _)| name != "KUBECONFIG") => {
                Some(self.write_kubeconfig(self.apiserver().endpoint(), &self.admin())?)
            }
            chosen => chosen,
        };
        let mut command = Command::new(binary.as_ref());
        command
            .arg("serve")
            .arg(format!("--listen={}", endpoint.address))
            .arg(format!("--admin-listen={}", admin_endpoint.address))
            .arg(path_flag("tls-cert-file", &certificate.cert_file))
            .arg(path_flag("tls-private-key-file", &certificate.key_file))
            .args(kubeconfig.map(|file| path_flag("kubeconfig", file)))
            .args(config_file.as_ref().map(|file| path_flag("config", file)));
        if options.client_certificates {
            command.arg(path_flag("client-ca-file", self.authority().file()));
        }
        if options.etcd {
            command.args(self.etcd().flags());
        }
        command.args(options.args).envs(options.env);
        let probe = admin_endpoint.client(&Credential::Anonymous);
        let process = Process::spawn(&command, self.scratch())?.probed_at(probe, "/readyz");
        Ok(Proxy {
            process,
            endpoint,
            admin_endpoint,
            config_file,
            certificate,
        })
    }
}

impl Proxy {
    /// Where Kubernetes clients reach it.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// Where it serves `/livez`, `/readyz` and `/metrics`.
    pub fn admin_endpoint(&self) -> &Endpoint {
        &self.admin_endpoint
    }

    /// Its configuration file, if it has one.
    pub fn config_file(&self) -> Option<&Path> {
        self.config_file.as_deref()
    }

    /// Its serving certificate.
    pub fn certificate(&self) -> &Certificate {
        &self.certificate
    }
}

impl Deref for Proxy {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}
