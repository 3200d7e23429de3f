//! The proxy under test.

use std::ops::Deref;

use kubeveil_local::{Credential, Endpoint, Proxy, ProxyOptions};
use tokio::process::Command;
use tokio::sync::OnceCell;

use super::{Api, Cluster, Kubectl, Output, Pair, Source, cluster, in_time, run};

/// The binary under test.
pub const KUBEVEIL: &str = env!("CARGO_BIN_EXE_kubeveil");

/// The shared control plane, and a shared proxy with no configuration and no etcd.
pub async fn shared() -> (&'static Cluster, &'static Veil<'static>) {
    static SHARED: OnceCell<Veil> = OnceCell::const_new();
    let cluster = cluster().await;
    (
        cluster,
        SHARED
            .get_or_init(|| cluster.proxy_with(ProxyOptions::default()))
            .await,
    )
}

/// Where [`shared_with_etcd`] answers a lone fresh read from.
pub const FRESH: Source = match cfg!(feature = "etcd") {
    true => Source::Hit,
    false => Source::Either,
};

/// As [`shared`], with another proxy, which proves freshness from etcd if the build can.
pub async fn shared_with_etcd() -> (&'static Cluster, &'static Veil<'static>) {
    static SHARED: OnceCell<Veil> = OnceCell::const_new();
    let cluster = cluster().await;
    let options = ProxyOptions {
        etcd: cfg!(feature = "etcd"),
        ..ProxyOptions::default()
    };
    (
        cluster,
        SHARED.get_or_init(|| cluster.proxy_with(options)).await,
    )
}

/// Runs `kubeveil` to its end.
pub async fn kubeveil(args: &[&str]) -> Output {
    run(Command::new(KUBEVEIL).args(args), "").await
}

/// A running proxy. It dereferences to `admin`'s [`Pair`], and so to a client of the proxy.
pub struct Veil<'a> {
    /// The process, its ports and its files.
    pub server: Proxy,
    cluster: &'a Cluster,
    admin: Pair,
}

impl Cluster {
    /// A proxy of this test's own, with a configuration in YAML or JSON.
    pub async fn proxy(&self, config: impl ToString) -> Veil<'_> {
        self.proxy_with(ProxyOptions {
            config: Some(config.to_string()),
            ..ProxyOptions::default()
        })
        .await
    }

    /// A proxy of this test's own, with any options.
    pub async fn proxy_with(&self, options: ProxyOptions) -> Veil<'_> {
        let veil = self.spawn_proxy(options);
        in_time("the proxy to be ready", veil.server.ready())
            .await
            .unwrap();
        veil
    }

    /// A proxy whose upstream is `endpoint`, such as a relay's.
    pub async fn proxy_via(&self, endpoint: &Endpoint, options: ProxyOptions) -> Veil<'_> {
        let kubeconfig = self.plane.write_kubeconfig(endpoint, &self.plane.admin());
        let kubeconfig = Some(kubeconfig.unwrap());
        self.proxy_with(ProxyOptions {
            kubeconfig,
            ..options
        })
        .await
    }

    /// As [`Self::proxy_with`], without waiting until it is ready.
    pub fn spawn_proxy(&self, options: ProxyOptions) -> Veil<'_> {
        let server = self.plane.spawn_proxy(KUBEVEIL, options).unwrap();
        let admin = self.pair(server.endpoint(), &self.plane.admin());
        Veil {
            server,
            cluster: self,
            admin,
        }
    }

    fn pair(&self, proxy: &Endpoint, credential: &Credential) -> Pair {
        Pair {
            direct: self.called_by(credential),
            proxied: Api::new(proxy, credential),
        }
    }
}

impl Veil<'_> {
    /// Where clients reach it.
    pub fn endpoint(&self) -> &Endpoint {
        self.server.endpoint()
    }

    /// Both routes for another caller.
    pub fn called_by(&self, credential: &Credential) -> Pair {
        self.cluster.pair(self.endpoint(), credential)
    }

    /// A client of `/livez`, `/readyz` and `/metrics`.
    pub fn admin_port(&self) -> Api {
        Api::new(self.server.admin_endpoint(), &Credential::Anonymous)
    }

    /// The sum of the series of `kubeveil_NAME` that have all of `labels`, each `key=value`.
    pub async fn counted(&self, name: &str, labels: &[&str]) -> u64 {
        let metrics = self.admin_port().send("/metrics").await;
        let value = |line: &str| {
            let (series, value) = line.strip_prefix("kubeveil_")?.rsplit_once(' ')?;
            let series = series.replace('"', "");
            let parts: Vec<_> = series.split(['{', ',', '}']).collect();
            let is_wanted = parts[0] == name && labels.iter().all(|label| parts.contains(label));
            is_wanted.then(|| value.parse::<f64>().unwrap() as u64)
        };
        metrics.text().lines().filter_map(value).sum()
    }

    /// kubectl through the proxy, as `admin`.
    pub fn kubectl(&self) -> Kubectl {
        self.kubectl_as(&self.cluster.plane.admin())
    }

    /// kubectl through the proxy, as another caller.
    pub fn kubectl_as(&self, credential: &Credential) -> Kubectl {
        self.cluster.kubectl_with(
            self.cluster
                .plane
                .write_kubeconfig(self.endpoint(), credential)
                .unwrap(),
        )
    }
}

impl Deref for Veil<'_> {
    type Target = Pair;

    fn deref(&self) -> &Pair {
        &self.admin
    }
}

impl Drop for Veil<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("The proxy's log ends:\n{}", self.server.log_tail());
        }
    }
}
