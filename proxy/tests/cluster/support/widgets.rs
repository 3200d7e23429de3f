//! A custom resource that no other test touches, so that a tap can count every request for it.

use futures::{StreamExt, stream};

use super::*;

/// Objects `w0`, `w1` and so on in one namespace, each labelled `n` with its number.
pub struct Widgets {
    /// The shared control plane.
    pub cluster: &'static Cluster,
    /// Their namespace.
    pub ns: Namespace,
    /// Their resource.
    pub crd: Crd,
}

impl Widgets {
    /// Makes `count` of them with so many bytes of text each.
    pub async fn create(count: usize, size: usize) -> Self {
        let cluster = cluster().await;
        let (ns, crd) = (cluster.namespace().await, cluster.crd().await);
        let create = |number: usize| {
            let object = crd
                .object(&format!("w{number}"))
                .labelled("n", number.to_string());
            cluster.create(crd.within(&ns), object.with("spec.text", "x".repeat(size)))
        };
        stream::iter(0..count).map(create).buffered(8).count().await;
        Self { cluster, ns, crd }
    }

    /// Their collection.
    pub fn path(&self) -> String {
        self.crd.within(&self.ns)
    }

    /// A fresh list of them.
    pub fn list(&self) -> Request {
        Request::get(self.path())
    }

    /// Patches one, straight at the apiserver.
    pub async fn patch(&self, name: &str, patch: Value) -> Value {
        self.cluster
            .patch(format!("{}/{name}", self.path()), patch)
            .await
    }

    /// A new proxy with no etcd behind a tap. It has no store of them yet.
    pub async fn cold_proxy(&self, config: Value) -> (Tap, Veil<'static>) {
        let tap = Tap::on("widgets", self.cluster.plane.apiserver().endpoint()).await;
        let options = ProxyOptions {
            config: Some(config.to_string()),
            ..ProxyOptions::default()
        };
        let proxy = self.cluster.proxy_via(tap.endpoint(), options).await;
        (tap, proxy)
    }

    /// The same with their store filled, and its feed open.
    pub async fn warm_proxy(&self, config: Value) -> (Tap, Veil<'static>) {
        let (tap, proxy) = self.cold_proxy(config).await;
        proxy.warm(self.list().at("0")).await;
        eventually("the feed", async || same(tap.requests(Tap::FEED).len(), 1)).await;
        (tap, proxy)
    }

    /// Moves the cluster's version past that of their last change, and returns it.
    pub async fn write_elsewhere(&self) -> String {
        let map = config_map(&unique("map"));
        let created = self.cluster.create(self.ns.config_maps(), map).await;
        created.version().to_owned()
    }
}
