//! `kubeveil serve`: start-up and shutdown.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use kubeveil_filters::config::Config;
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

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
    Ok(text.parse::<jiff::SignedDuration>()?.try_into()?)
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    raise_open_files_limit();
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;

    // Before the file is read, so that no change falls in between.
    let config_watch = FileWatch::new(args.config.iter().cloned().collect()).await;
    let config = args
        .config
        .as_deref()
        .map(reload::read_config)
        .transpose()?;
    let has_etcd = !args.etcd.etcd_servers.is_empty();
    let etcd = has_etcd.then(|| Etcd::start(args.etcd)).transpose()?;
    let upstream = Upstream::new(&args.upstream).await?;
    let tls = Arc::new(Tls::new(args.tls, args.listen.ip())?);
    let (listener, admin_listener) = (server::bind(args.listen)?, server::bind(args.admin_listen)?);
    let url = local_url(listener.local_addr()?);
    ensure!(
        upstream.server() != url,
        "the kubeconfig points at this proxy, {url}; pass the cluster's with --kubeconfig"
    );
    let own_token = args.write_kubeconfig.as_deref();
    let own_token = own_token
        .map(|path| kubeconfig::write(path, &url, &tls, &upstream))
        .transpose()?;

    let config = config.unwrap_or_else(Config::default);
    let proxy = Proxy::new(
        upstream,
        config,
        etcd,
        own_token,
        Audit::open(args.audit)?,
        args.shutdown_grace_period,
    );
    // Before any wait, during which a file could rotate unnoticed.
    tokio::spawn(tls.clone().follow_rotation());
    let shared = proxy.clone();
    tokio::spawn(async move { shared.upstream.follow_rotation().await });
    // In a task of its own, so that giving up on it leaves no change of the rules half made.
    let shared = proxy.clone();
    let first_contact = tokio::spawn(async move { reload::learn_version(&shared).await });
    if !matches!(
        tokio::time::timeout(Duration::from_secs(3), first_contact).await,
        Ok(Ok(true))
    ) {
        tracing::warn!(
            "{} does not answer yet; requests get 503 until it does",
            proxy.upstream.server()
        );
    }
    tokio::spawn(admin::serve(proxy.clone(), admin_listener));
    tokio::spawn(reload::follow_version(proxy.clone()));
    tokio::spawn(identity::follow_rbac(proxy.clone()));
    tokio::spawn(stores::keep_up(proxy.clone()));
    tokio::spawn(crate::initializers::keep_up(proxy.clone()));
    let controller = tokio::spawn(crate::profiles::run(proxy.clone()));
    if let Some(path) = args.config {
        tokio::spawn(reload::follow_config(proxy.clone(), path, config_watch));
    }
    tracing::info!("serving {url} in front of {}", proxy.upstream.server());
    if let Some(path) = args.write_kubeconfig.filter(|_| !args.logs.is_json()) {
        tokio::spawn(welcome::print(proxy.clone(), path, args.admin_listen));
    }

    let mut signalled = async || {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };
    let served = tokio::spawn(server::serve(proxy.clone(), tls, listener));
    signalled().await;
    tracing::info!("shutting down");
    proxy.stopping.cancel();
    let drained = async {
        tokio::time::sleep(args.shutdown_delay_duration).await;
        proxy.draining.cancel();
        let served = served.await;
        if let Some(audit) = &proxy.audit {
            audit.flush().await;
        }
        controller.await.and(served)
    };
    tokio::select! {
        drained = drained => Ok(drained?),
        () = signalled() => Ok(()),
    }
}

/// Every watch over HTTP/1.1 takes a descriptor, and the usual soft limit is 1,024.
fn raise_open_files_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    if let Err(error) = setrlimit(Resource::Nofile, limit) {
        tracing::warn!("cannot raise the limit on open files: {error}");
    }
}

fn local_url(mut address: SocketAddr) -> String {
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    format!("https://{address}")
}
