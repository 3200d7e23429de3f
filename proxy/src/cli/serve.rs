//! `kubeveil serve`: start-up and shutdown.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinHandle;

use super::logging::LogArgs;
use super::{kubeconfig, welcome};
use crate::audit::{Audit, AuditArgs};
use crate::freshness::{Etcd, EtcdArgs};
use crate::identity;
use crate::proxy::Proxy;
use crate::reload::{self, FileWatch};
use crate::server::{self, Tls, TlsArgs};
use crate::upstream::{KubeconfigArgs, Upstream};
use crate::{admin, stores};

const FIRST_CONTACT: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    upstream: KubeconfigArgs,
    /// The rules, in YAML or JSON; a change takes effect without a restart
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where clients connect, with TLS
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8443")]
    listen: SocketAddr,
    /// Where /livez, /readyz, /metrics and /status are served, without TLS
    #[arg(long, value_name = "ADDR", default_value = admin::DEFAULT_ADDRESS)]
    admin_listen: SocketAddr,
    /// Write a kubeconfig that points here, with a token that acts as the proxy's own identity
    #[arg(long, value_name = "FILE")]
    write_kubeconfig: Option<PathBuf>,
    #[command(flatten)]
    tls: TlsArgs,
    #[command(flatten)]
    etcd: EtcdArgs,
    #[command(flatten)]
    audit: AuditArgs,
    /// After SIGTERM, go on serving this long with /readyz failing, for balancers to notice
    #[arg(long, value_name = "TIME", default_value = "0s", value_parser = duration)]
    shutdown_delay_duration: Duration,
    /// Then give open requests this long, and end watches during its first half
    #[arg(long, value_name = "TIME", default_value = "20s", value_parser = duration)]
    shutdown_grace_period: Duration,
    #[command(flatten)]
    pub logs: LogArgs,
}

fn duration(text: &str) -> anyhow::Result<Duration> {
    match text {
        // The one duration that Kubernetes' flags take without a unit.
        "0" => Ok(Duration::ZERO),
        _ => Ok(text.parse::<jiff::SignedDuration>()?.try_into()?),
    }
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    raise_open_files_limit();
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut signalled = async || {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };

    let delay = args.shutdown_delay_duration;
    // An exec plugin can hold up the start for as long as it likes.
    let running = tokio::select! {
        running = Running::start(args) => running?,
        () = signalled() => return Ok(()),
    };
    signalled().await;
    tokio::select! {
        stopped = running.stop(delay) => stopped,
        () = signalled() => Ok(()),
    }
}

/// A proxy, and those of its tasks that have work to finish when it stops.
struct Running {
    proxy: Arc<Proxy>,
    server: JoinHandle<()>,
    controller: JoinHandle<()>,
}

impl Running {
    async fn start(args: Args) -> anyhow::Result<Self> {
        // Before the files are read, so that no change falls in between.
        let config_watch = FileWatch::new(args.config.iter().cloned().collect()).await;
        let tls_watch = FileWatch::new(args.tls.files()).await;

        let config = args.config.as_deref().map(reload::read_config);
        let config = config.transpose()?.unwrap_or_default();
        let has_etcd = !args.etcd.etcd_servers.is_empty();
        let etcd = has_etcd.then(|| Etcd::start(args.etcd)).transpose()?;
        let audit = Audit::open(args.audit)?;
        let upstream = Upstream::new(&args.upstream).await?;
        let tls = Arc::new(Tls::new(args.tls, args.listen.ip())?);
        let listener = server::bind(args.listen)?;
        let admin_listener = server::bind(args.admin_listen)?;
        let url = format!("https://{}", reachable(listener.local_addr()?));
        let admin_address = reachable(admin_listener.local_addr()?);
        ensure!(
            upstream.server() != url,
            "the kubeconfig points at this proxy, {url}; pass the cluster's with --kubeconfig"
        );
        let write = |path| kubeconfig::write(path, &url, &tls, &upstream);
        let own_token = args.write_kubeconfig.as_deref().map(write).transpose()?;
        let grace = args.shutdown_grace_period;
        let proxy = Proxy::new(upstream, config, etcd, own_token, audit, grace);

        tokio::spawn(tls.clone().follow_rotation(tls_watch));
        let shared = proxy.clone();
        tokio::spawn(async move { shared.upstream.follow_rotation().await });
        make_first_contact(&proxy).await;
        tokio::spawn(admin::serve(proxy.clone(), admin_listener));
        tokio::spawn(reload::follow_version(proxy.clone()));
        tokio::spawn(identity::follow_rbac(proxy.clone()));
        tokio::spawn(stores::keep_up(proxy.clone()));
        tokio::spawn(crate::initializers::keep_up(proxy.clone()));
        if let Some(path) = args.config {
            tokio::spawn(reload::warn_of_absent_resources(proxy.clone()));
            tokio::spawn(reload::follow_config(proxy.clone(), path, config_watch));
        }
        tracing::info!("serving {url} in front of {}", proxy.upstream.server());
        if let Some(path) = args.write_kubeconfig.filter(|_| !args.logs.is_json()) {
            tokio::spawn(welcome::print(proxy.clone(), path, admin_address));
        }
        Ok(Self {
            controller: tokio::spawn(crate::profiles::run(proxy.clone())),
            server: tokio::spawn(server::serve(proxy.clone(), tls, listener)),
            proxy,
        })
    }

    /// Serves on for `delay`, and then drains.
    async fn stop(self, delay: Duration) -> anyhow::Result<()> {
        tracing::info!("shutting down");
        self.proxy.stopping.cancel();
        tokio::time::sleep(delay).await;
        self.proxy.draining.cancel();
        let served = self.server.await;
        if let Some(audit) = &self.proxy.audit {
            audit.flush().await;
        }
        Ok(self.controller.await.and(served)?)
    }
}

/// Waits a little for the apiserver's version, on which the rules depend.
async fn make_first_contact(proxy: &Arc<Proxy>) {
    // In a task of its own, so that giving up on it leaves no change of the rules half made.
    let shared = proxy.clone();
    let answered = tokio::spawn(async move { reload::learn_version(&shared).await });
    let cause = match tokio::time::timeout(FIRST_CONTACT, answered).await {
        Ok(Ok(Ok(()))) => return,
        Ok(Ok(Err(error))) => format!("{error:#}"),
        _ => "no answer yet".to_owned(),
    };
    let server = proxy.upstream.server();
    tracing::warn!("cannot get the version of {server}, and will keep trying: {cause}");
}

/// Every watch over HTTP/1.1 takes a descriptor, and the usual soft limit is 1,024.
fn raise_open_files_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    if let Err(error) = setrlimit(Resource::Nofile, limit) {
        tracing::warn!("cannot raise the limit on open files: {error}");
    }
}

/// Where a client on this machine finds a listener.
fn reachable(mut address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    address
}
