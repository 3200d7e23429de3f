//! What every scenario works with.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result, bail};
use http::Method;
use kubeveil_cache::wire::Encoding;
use tokio::time::{Instant, sleep};

use crate::{
    check::{Source, is_hit},
    client::{Endpoint, Protocol},
    cluster::Cluster,
    dataset::Loader,
    meter::Meter,
    process::Process,
    progress::Progress,
    report::{Mode, Report, Server},
    servers::{Launch, Running},
};

/// Time for the allocator to give back what a fill used for a moment.
const REST: Duration = Duration::from_secs(2);
const FILL_LIMIT: Duration = Duration::from_secs(60);
const FILL_POLL: Duration = Duration::from_millis(20);

pub struct Settings {
    /// The proxy under test, and then the baselines.
    pub builds: Vec<PathBuf>,
    /// What each of them says that it is.
    pub versions: Vec<String>,
    /// For one measurement.
    pub time: Duration,
    pub concurrency: usize,
    pub protocol: Protocol,
}

pub struct Session {
    pub cluster: Cluster,
    pub settings: Settings,
    pub progress: Progress,
    pub report: Report,
    /// The cluster with the kubeconfig's own identity.
    pub admin: Endpoint,
    /// The reader's token. A user's own cluster is read with the kubeconfig's identity instead.
    pub token: Option<String>,
    pub meter: Meter,
}

/// A server under test, as the reader sees it. One that was started for this stops when dropped.
pub struct Target {
    pub server: Server,
    pub endpoint: Endpoint,
    pub meter: Meter,
    pub running: Option<Running>,
}

impl Session {
    pub async fn open(cluster: Cluster, settings: Settings, progress: Progress) -> Result<Self> {
        let admin = Endpoint::from_kubeconfig(&cluster.kubeconfig, settings.protocol).await?;
        let mut report = crate::setup::blank_report()?;
        let version = admin
            .connect()
            .await?
            .call(Method::GET, "/version", None)
            .await?;
        report.describe(
            "kube-apiserver",
            version["gitVersion"].as_str().unwrap_or_default(),
        );
        report.describe("kubeveil", &settings.versions[0]);
        for (build, file) in settings.builds.iter().enumerate().skip(1) {
            let text = format!("{}, {}", settings.versions[build], file.display());
            report.describe(&format!("baseline {build}"), text);
        }
        let mut token = None;
        if let Some(local) = &cluster.local {
            report.describe("etcd", local.etcd_version());
            report.warnings.extend(
                local
                    .etcd_warning()
                    .inspect(|warning| progress.say(warning)),
            );
            let loader = Loader {
                admin: &admin,
                progress: &progress,
            };
            loader.rights().await?;
            token = loader.tokens(0..1).await?.pop();
        } else {
            let text = "The CPU of a remote apiserver is out of sight: no saving is computed, \
                        and the proxy's CPU leaves out what it causes upstream.";
            report.warnings.push(text.to_owned());
        }
        Ok(Self {
            cluster,
            settings,
            progress,
            report,
            admin,
            token,
            meter: Meter::default(),
        })
    }

    /// Takes the control plane's idle CPU. Call it once the load is in.
    pub async fn calibrate(&mut self) -> Result<()> {
        let Settings {
            time,
            concurrency,
            protocol,
            ..
        } = self.settings;
        let who = if self.token.is_some() {
            "a non-admin token"
        } else {
            "the kubeconfig's identity"
        };
        let client = format!(
            "{protocol}, TLS, gzip only where a note says so, {who}, {concurrency} small reads at once, {time:?} each"
        );
        self.report.describe("client", client);
        if let Some(local) = &self.cluster.local {
            self.meter = Meter::for_control_plane(vec![local.apiserver, local.etcd]).await?;
            self.report.describe(
                "idle control plane",
                format_args!("{:.3} cores", self.meter.idle_cores()),
            );
        }
        Ok(())
    }

    pub fn loader(&self) -> Loader<'_> {
        Loader {
            admin: &self.admin,
            progress: &self.progress,
        }
    }

    /// The proxy under test, and then each baseline, in one mode.
    pub fn builds(&self, mode: Mode) -> Vec<Server> {
        let builds = 0..self.settings.builds.len();
        builds.map(|build| Server::Proxy { build, mode }).collect()
    }

    pub async fn start(&self, server: Server) -> Result<Target> {
        self.launch(server, Launch::default()).await
    }

    /// The same for clients that accept gzip, as remote ones do.
    pub async fn start_with_gzip(&self, server: Server) -> Result<Target> {
        let launch = Launch {
            gzip: true,
            ..Launch::default()
        };
        let mut target = self.launch(server, launch).await?;
        target.endpoint = target.endpoint.with_gzip();
        Ok(target)
    }

    pub async fn launch(&self, server: Server, launch: Launch<'_>) -> Result<Target> {
        let token = self.token.as_deref();
        let Settings {
            builds, protocol, ..
        } = &self.settings;
        let running = Running::start(server, &self.cluster, builds, *protocol, launch).await;
        let running = running.with_context(|| format!("starting {server}"))?;
        let endpoint = running
            .as_ref()
            .map_or(&self.admin, |running| &running.endpoint);
        let endpoint = match token {
            Some(token) => endpoint.with_token(token)?,
            None => endpoint.clone(),
        };
        let meter = match (&running, server) {
            (None, _) => self.meter.clone(),
            (Some(running), Server::Floor) => Meter::default().behind(running.process()),
            (Some(running), _) => self.meter.behind(running.process()),
        };
        Ok(Target {
            server,
            endpoint,
            meter,
            running,
        })
    }

    /// Records a failure and goes on, so that one wrong reply does not cost the whole run.
    pub fn survive<T>(&mut self, what: impl std::fmt::Display, result: Result<T>) -> Option<T> {
        let record = |error| {
            let fault = format!("{what}: {error:#}");
            self.progress.say(format_args!("FAULT in {fault}"));
            self.report.faults.push(fault);
        };
        result.map_err(record).ok()
    }
}

impl Target {
    /// `wanted` for kubeveil; no other server marks its replies.
    pub fn source(&self, wanted: Source) -> Source {
        if self.server.is_kubeveil() {
            wanted
        } else {
            Source::Unmarked
        }
    }

    pub fn process(&self) -> Result<Process> {
        Ok(self
            .running
            .as_ref()
            .context("the harness did not start this server")?
            .process())
    }

    /// kubeveil's port for health and metrics.
    pub fn admin(&self) -> Option<&Endpoint> {
        self.running.as_ref()?.admin.as_ref()
    }

    pub async fn resident_at_rest(&self) -> Result<f64> {
        sleep(REST).await;
        Ok(self.process()?.resident_bytes()? as f64)
    }

    /// Reads until kubeveil answers from its cache. Without etcd the path must name a
    /// `resourceVersion`, as a lone fresh read may never be a hit.
    pub async fn fill(&self, path: &str, encoding: Encoding) -> Result<()> {
        let mut connection = self.endpoint.connect().await?;
        let start = Instant::now();
        while self.server.is_kubeveil() {
            let reply = connection.fetch(path, encoding).await?;
            if is_hit(reply.headers()) {
                break;
            }
            if start.elapsed() > FILL_LIMIT {
                bail!(
                    "{path} never became a hit: {:?}",
                    reply.headers().get("cache-status")
                );
            }
            sleep(FILL_POLL).await;
        }
        Ok(())
    }

    /// Fills the store of pods and, with etcd, waits until fresh reads are hits too.
    pub async fn fill_pods(&self, encoding: Encoding) -> Result<()> {
        self.fill_store("pods", encoding).await?;
        if self.server.uses_etcd() {
            let fresh = "/api/v1/namespaces/default/pods?labelSelector=kubeveil-bench-nothing";
            self.fill(fresh, encoding).await?;
        }
        Ok(())
    }

    /// Fills the store of a core resource through a read that is cheap while it is forwarded.
    pub async fn fill_store(&self, resource: &str, encoding: Encoding) -> Result<()> {
        let nothing = format!(
            "/api/v1/namespaces/default/{resource}?resourceVersion=0&labelSelector=kubeveil-bench-nothing"
        );
        self.fill(&nothing, encoding).await
    }
}
