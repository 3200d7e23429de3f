//! `kubeveil serve`: builds each layer from those below it, starts their tasks, and shuts down.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::ensure;
use futures::FutureExt;
use kubeveil_filters::Rules;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::logging::LogArgs;
use super::reload::{self, read_config};
use super::{cgroup, kubeconfig, names, welcome};
use crate::admin::{self, Admin, Freshness};
use crate::auth::{Authenticator, AuthorizationArgs, Authorizer};
use crate::config::files::FileWatch;
use crate::config::rules::CurrentRules;
use crate::controllers::initializers::InitializerController;
use crate::controllers::{LabelRules, Routing, profiles};
use crate::freshness::{Etcd, EtcdArgs};
use crate::gzip::GzipArgs;
use crate::handlers::{
    Audit, AuditArgs, DiscoveryCache, ForwardedLimits, KnownWriters, ReadHandler, RecentDeletes,
    WebhookHandler, WriteHandler,
};
use crate::memory::descriptors::DESCRIPTORS;
use crate::namespaces::Relabels;
use crate::resource::Registry;
use crate::server::{self, Callers, Limiter, Listeners, Router, Tls, TlsArgs};
use crate::services::Services;
use crate::tasks::Tasks;
use crate::tasks::shutdown::Shutdown;
use crate::telemetry::metrics::Metrics;
use crate::upstream::{KubeconfigArgs, Upstream};

const FIRST_CONTACT: Duration = Duration::from_secs(3);
const LAST_CONTACT: Duration = Duration::from_secs(1);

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
    /// Where /livez, /readyz, /metrics, /status and /top are served, without TLS
    #[arg(long, value_name = "ADDR", default_value = admin::DEFAULT_ADDRESS)]
    admin_listen: SocketAddr,
    /// Where the apiserver calls the admission webhooks /initializers and /route, with TLS
    #[arg(long, value_name = "ADDR")]
    webhook_listen: Option<SocketAddr>,
    /// Write a kubeconfig that points here, with a token that acts as the proxy's own identity
    #[arg(long, value_name = "FILE")]
    write_kubeconfig: Option<PathBuf>,
    #[command(flatten)]
    tls: TlsArgs,
    #[command(flatten)]
    etcd: EtcdArgs,
    #[command(flatten)]
    audit: AuditArgs,
    #[command(flatten)]
    authorization: AuthorizationArgs,
    #[command(flatten)]
    gzip: GzipArgs,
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
    LazyLock::force(&DESCRIPTORS);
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

/// What has work to finish when the proxy stops.
struct Running {
    services: Arc<Services>,
    audit: Option<Arc<Audit>>,
    label_rules: Arc<LabelRules>,
    server: JoinHandle<()>,
    controller: JoinHandle<()>,
}

impl Running {
    async fn start(args: Args) -> anyhow::Result<Self> {
        let config_watch = FileWatch::new(args.config.clone());
        let tls_watch = FileWatch::new(args.tls.files());

        let config = args.config.as_deref().map(read_config).transpose()?;
        let config = Arc::new(cgroup::fit(config.unwrap_or_default()));
        let (metrics, has_etcd) = (Metrics::new(), !args.etcd.etcd_servers.is_empty());
        let tasks = Tasks::new(metrics.clone());
        let etcd = has_etcd
            .then(|| Etcd::start(args.etcd, &tasks))
            .transpose()?;
        let audit = Audit::open(args.audit, &tasks)?.map(Arc::new);
        let upstream = Arc::new(Upstream::new(&args.upstream).await?);
        let tls = Arc::new(Tls::new(args.tls, args.listen.ip())?);
        let listener = server::bind(args.listen)?;
        let webhooks = args.webhook_listen.map(server::bind).transpose()?;
        let admin_listener = server::bind(args.admin_listen)?;
        let url = format!("https://{}", reachable(listener.local_addr()?));
        let admin_address = reachable(admin_listener.local_addr()?);
        ensure!(
            upstream.server().split(',').all(|it| it != url),
            "the kubeconfig points at this proxy, {url}; pass the cluster's with --kubeconfig"
        );
        let write = |path| kubeconfig::write(path, &url, &tls, &upstream);
        let own_token = args.write_kubeconfig.as_deref().map(write).transpose()?;

        let services = Arc::new(Services {
            upstream: upstream.clone(),
            rules: CurrentRules::new(Rules::new(config, false)),
            metrics,
            tasks: tasks.clone(),
            shutdown: Shutdown {
                grace: args.shutdown_grace_period,
                ..Shutdown::default()
            },
        });
        let registry = Registry::new(services.clone(), etcd);
        let authenticator = Authenticator::new(services.clone(), own_token);
        let authorizer =
            Authorizer::new(&args.authorization, authenticator.clone(), registry.clone());
        let initializers = Arc::new(InitializerController {
            services: services.clone(),
            watched: Default::default(),
            births: Default::default(),
            owners: Default::default(),
        });
        let (routing, serving) = (Routing::new(services.clone()), tls.clone());
        let router = Router {
            services: services.clone(),
            authenticator: authenticator.clone(),
            limiter: Limiter::new(services.clone()),
            reads: Arc::new(ReadHandler {
                services: services.clone(),
                registry: registry.clone(),
                relabels: Arc::new(Relabels::new(registry.clone())),
                documents: DiscoveryCache::new(registry.clone()),
                audit: audit.clone(),
                gzip: args.gzip,
                limits: ForwardedLimits::new(services.clone(), authenticator.clone()),
                too_large: Default::default(),
            }),
            webhooks: WebhookHandler {
                services: services.clone(),
                authorizer: authorizer.clone(),
                registry: registry.clone(),
                initializers: initializers.clone(),
                routing: routing.clone(),
                serving_chain: Box::new(move || serving.chain()),
            },
            writes: WriteHandler {
                services: services.clone(),
                registry: registry.clone(),
                initializers: initializers.clone(),
                deleted_namespaces: RecentDeletes::default(),
                writers: KnownWriters::default(),
                serves_webhooks: webhooks.is_some(),
            },
            authorizer: authorizer.clone(),
            callers: Arc::new(Callers::new(authenticator)),
        };
        let admin = Arc::new(Admin {
            services: services.clone(),
            runtime: tokio::runtime::Handle::current(),
            registry: registry.clone(),
            callers: router.callers.clone(),
            authorizer: authorizer.clone(),
        });
        let label_rules = Arc::new(LabelRules::new(services.clone(), args.listen.port()));

        tasks.keep_running("tls", (tls.clone(), tls_watch), |(tls, watch)| {
            tls.follow_rotation(watch)
        });
        tasks.keep_running("credentials", upstream.clone(), Upstream::follow_rotation);
        make_first_contact(&services, &label_rules).await?;
        admin::start(admin, admin_listener)?;
        tasks.keep_running("health", upstream.clone(), Upstream::check_servers);
        tasks.keep_running("memory", registry.clone(), Registry::reclaim);
        tasks.keep_running("version", services.clone(), reload::follow_version);
        tasks.keep_running("label-rules", label_rules.clone(), LabelRules::run);
        tasks.keep_running("names", services.clone(), names::report_unmatched);
        tasks.keep_running("rbac", authorizer.clone(), Authorizer::run);
        tasks.keep_running("stores", registry, Registry::maintain);
        tasks.keep_running("initializers", initializers, InitializerController::run);
        tasks.keep_running("route", routing, Routing::run);
        let documents = router.reads.documents.clone();
        tasks.keep_running("discovery", documents, DiscoveryCache::renew_for_outage);
        tasks.keep_running("callers", router.callers.clone(), Callers::forget_idle);
        if let Some(path) = args.config {
            let parts = (services.clone(), path, config_watch);
            tasks.keep_running("config", parts, reload::follow_config);
        }
        tracing::info!("serving {url} in front of {}", upstream.server());
        let rules = services.rules.get();
        let mode = Freshness::new(has_etcd.then_some(true), &rules);
        tracing::info!("freshness: {}", mode.describe());
        if let Some(advice) = mode.advice() {
            tracing::info!("for more hits: {advice}");
        }
        if let Some(path) = args.write_kubeconfig.filter(|_| !args.logs.is_json()) {
            let welcome = welcome::print(rules, authorizer, mode, path, admin_address);
            tokio::spawn(tasks.guard("welcome", welcome));
        }
        let controller = tasks.run_to_end("profiles", services.clone(), profiles::run);
        let listeners = Listeners {
            api: listener,
            webhooks,
        };
        let server = server::serve(Arc::new(router), tls, listeners);
        let server = tasks.run_vital("server", server.map(|()| true));
        Ok(Self {
            services,
            audit,
            label_rules,
            server,
            controller,
        })
    }

    /// Serves on for `delay`, and then drains.
    async fn stop(self, delay: Duration) -> anyhow::Result<()> {
        tracing::info!("shutting down");
        self.services.shutdown.stopping.cancel();
        tokio::time::sleep(delay).await;
        drop(timeout(LAST_CONTACT, self.label_rules.note_superseded()).await);
        self.services.shutdown.draining.cancel();
        let served = self.server.await;
        if let Some(audit) = &self.audit {
            audit.flush().await;
        }
        Ok(self.controller.await.and(served)?)
    }
}

/// Waits a little for what the rules depend on. Whatever has not come by then is asked for again.
async fn make_first_contact(services: &Services, label_rules: &LabelRules) -> anyhow::Result<()> {
    let cause = match timeout(FIRST_CONTACT, reload::refresh_version(services)).await {
        Ok(Ok(())) => {
            let rules = services.rules.get();
            names::check_spelling(&services.upstream, &rules.config().named_resources()).await?;
            drop(timeout(FIRST_CONTACT, label_rules.record()).await);
            return Ok(());
        }
        Ok(Err(error)) => format!("{error:#}"),
        Err(_) => "no answer yet".to_owned(),
    };
    let server = services.upstream.server();
    tracing::warn!("cannot get the version of {server}, and will keep trying: {cause}");
    Ok(())
}

/// Where a client on this machine finds a listener.
fn reachable(mut address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    address
}
