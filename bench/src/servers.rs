//! Starts the servers that are set beside kube-apiserver.

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    process::{Command, ExitStatus},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use kubeveil_cache::wire::Encoding;
use kubeveil_local::{Authority, Credential, Scratch, free_port};
use serde_json::{Value, json};

use crate::{
    cgroup::Cgroup,
    client::{Endpoint, Protocol, TIMEOUT},
    cluster::Cluster,
    dataset,
    process::Process,
    report::{Mode, Server},
};

const POLL: Duration = Duration::from_millis(25);
pub const MAX_STALENESS: &str = "5s";

/// How one start of kubeveil differs from the usual.
#[derive(Default)]
pub struct Launch<'a> {
    /// It compresses for clients on loopback as it does for remote ones.
    pub gzip: bool,
    /// In place of the benchmark's rules.
    pub configuration: Option<Value>,
    pub cgroup: Option<&'a Cgroup>,
    /// What signs its certificate, in place of a new authority.
    pub authority: Option<&'a Authority>,
    /// Where it serves its admission webhooks.
    pub webhooks: Option<SocketAddr>,
    /// A kubeconfig in place of the cluster's.
    pub upstream: Option<&'a Path>,
    /// Those of the generator.
    pub arguments: Vec<String>,
}

/// A server on loopback, which stops when this is dropped.
pub struct Running {
    pub endpoint: Endpoint,
    pub kubeconfig: PathBuf,
    /// Its address and authority, for kubeconfigs with other credentials.
    pub listener: kubeveil_local::Endpoint,
    /// kubeveil's port for health and metrics.
    pub admin: Option<Endpoint>,
    child: kubeveil_local::Process,
}

pub fn free_address() -> Result<SocketAddr> {
    Ok((Ipv4Addr::LOCALHOST, free_port()?).into())
}

impl Running {
    /// `None` for kube-apiserver, which runs already.
    pub async fn start(
        server: Server,
        cluster: &Cluster,
        builds: &[PathBuf],
        protocol: Protocol,
        launch: Launch<'_>,
    ) -> Result<Option<Self>> {
        let scratch = Arc::new(Scratch::new()?);
        let authority = match launch.authority {
            Some(authority) => authority,
            None => &Authority::new("kubeveil-bench", &scratch)?,
        };
        let address = free_address()?;
        let ca_pem = (server != Server::KubectlProxy).then(|| authority.pem());
        let listener = kubeveil_local::Endpoint { address, ca_pem };
        let anonymous = listener.kubeconfig(&Credential::Anonymous);
        let mut kubeconfig = scratch.write("kubeconfig", anonymous.to_string())?;
        let serve_tls = |mut command: Command, subcommand: &str| {
            let certificate = authority.serving(&[])?;
            command.arg(subcommand).arg(format!("--listen={address}"));
            // A kubeconfig that the proxy writes trusts this chain, so it has to hold the authority.
            let chain = scratch.write("chain.crt", certificate.cert_pem + &authority.pem())?;
            command.arg("--tls-cert-file").arg(chain);
            command
                .arg("--tls-private-key-file")
                .arg(certificate.key_file);
            anyhow::Ok(command)
        };

        let mut admin = None;
        let command = match server {
            Server::Apiserver => return Ok(None),
            Server::Floor => serve_tls(Command::new(std::env::current_exe()?), "floor")?,
            Server::Generator => {
                let mut command = serve_tls(Command::new(std::env::current_exe()?), "generator")?;
                command.args(launch.arguments);
                command
            }
            Server::KubectlProxy => {
                let mut command = Command::new(&cluster.kubectl);
                command
                    .arg("proxy")
                    .arg(format!("--port={}", address.port()));
                // Its port needs no credentials, so it passes nothing but reads of pods.
                command.arg("--accept-paths=^/api/v1/namespaces/[^/]+/pods(/[^/]+/status)?$");
                command.arg("--reject-methods=POST,PUT,PATCH,DELETE");
                command.arg("--kubeconfig").arg(&cluster.kubeconfig);
                command
            }
            Server::Proxy { build, mode } => {
                let mut command = serve_tls(Command::new(&builds[build]), "serve")?;
                let admin_address = free_address()?;
                admin = Some(Endpoint::plain(format!("http://{admin_address}").parse()?));
                command.arg(format!("--admin-listen={admin_address}"));
                command
                    .arg("--kubeconfig")
                    .arg(launch.upstream.unwrap_or(&cluster.kubeconfig));
                let mut rules = launch
                    .configuration
                    .unwrap_or_else(|| dataset::proxy_configuration(cluster.local.is_some()));
                if mode == Mode::MaxStaleness {
                    rules["cache"] = json!({"maxStaleness": MAX_STALENESS});
                }
                command
                    .arg("--config")
                    .arg(scratch.write("rules.json", rules.to_string())?);
                if cluster.local.is_none() {
                    kubeconfig = scratch.unique("written-kubeconfig");
                    command.arg("--write-kubeconfig").arg(&kubeconfig);
                }
                command.args(launch.webhooks.map(|it| format!("--webhook-listen={it}")));
                if launch.gzip {
                    command.arg("--gzip-on-loopback");
                }
                if server.uses_etcd() {
                    let local = cluster.local.as_ref().context("no access to etcd")?;
                    command.args(&local.etcd_flags);
                }
                command
            }
        };

        let command = match launch.cgroup {
            Some(cgroup) => cgroup.enclose(&command),
            None => command,
        };
        let child = kubeveil_local::Process::spawn(&command, &scratch)?;
        let start = Instant::now();
        loop {
            let probe = async {
                if let Some(admin) = &admin {
                    admin
                        .connect()
                        .await?
                        .fetch("/readyz", Encoding::Json)
                        .await?;
                }
                let endpoint = Endpoint::from_kubeconfig(&kubeconfig, protocol).await?;
                endpoint.connect().await.map(|_| endpoint)
            };
            match probe.await {
                Ok(endpoint) => {
                    return Ok(Some(Self {
                        endpoint,
                        kubeconfig,
                        listener,
                        admin,
                        child,
                    }));
                }
                Err(error) if child.exit_status()?.is_some() || start.elapsed() > TIMEOUT => {
                    bail!("{error:#}; it printed: {}", child.log_tail())
                }
                Err(_) => tokio::time::sleep(POLL).await,
            }
        }
    }

    pub fn process(&self) -> Process {
        Process(self.child.pid())
    }

    /// How it ended, if it has.
    pub fn exit_status(&self) -> Result<Option<ExitStatus>> {
        self.child.exit_status()
    }
}
