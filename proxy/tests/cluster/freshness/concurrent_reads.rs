//! The proof from the API on a quiet resource, whose feed never reaches the probed version.
//!
//! A tap holds the proxy's own lists, so that no proof comes before the test allows it. A read with
//! a derived selector waits for a proof even alone, which lets a test choose how many are waiting.

use futures::future::join_all;
use futures::{StreamExt, stream};

use crate::support::*;

const READERS: usize = 100;
/// After this many waits that brought no proof, a lone list is forwarded without a probe.
const FAILED_WAITS: usize = 3;

// Parts of the URLs of the proxy's own lists.
const PROBE: &str = "kubeveil-probe";
const COMPARISON: &str = "widgets?limit=";

const METADATA: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";
const UNPROVEN: &str = "kubeveil; fwd=bypass; detail=unproven";

#[tokio::test]
async fn on_a_small_resource_concurrent_reads_share_a_proof_and_a_lone_read_is_forwarded() {
    let widgets = Widgets::create(3).await;
    assert_concurrent_reads_share_a_proof(&widgets, 4).await;
    assert_lone_reads_are_forwarded_and_stop_probing(&widgets).await;
}

/// Above 1,000 objects a bookmark is tried before a comparison.
#[tokio::test]
async fn on_a_large_resource_concurrent_reads_share_a_proof_and_a_lone_read_is_forwarded() {
    let widgets = Widgets::create(1001).await;
    assert_concurrent_reads_share_a_proof(&widgets, 12).await;
    assert_lone_reads_are_forwarded_and_stop_probing(&widgets).await;
}

/// `threshold` waiting reads count as concurrent.
async fn assert_concurrent_reads_share_a_proof(widgets: &Widgets, threshold: usize) {
    let (tap, proxy) = widgets.warm_proxy().await;
    let (list, derived) = (widgets.list(), widgets.derived_list());
    let of_other_store = widgets.list().accept(METADATA);
    proxy.warm(of_other_store.clone().at("0")).await;
    let mut connection = OrderedConnection::to(proxy.endpoint(), &widgets.admin()).await;
    // The caller's access review is cached from here on, so it cannot reorder the reads.
    connection.send(&list.clone().at("0")).await;
    let written = widgets.write_elsewhere().await;

    tap.hold_lists(&[PROBE, COMPARISON]);
    let before = tap.requests("GET").len();
    // The first plain list reaches the threshold, so none of them is ever alone.
    let mut reads: Vec<_> = (1..threshold).map(|_| connection.send(&derived)).collect();
    reads.extend((0..READERS).map(|_| connection.send(&list)));
    // The proxy starts a connection's requests in order. So once this one has given up, all the
    // others have waited for longer than a lone read does.
    let lone = connection.send(&of_other_store).await;
    assert_eq!(lone.header("cache-status"), UNPROVEN);
    tap.hold_lists(&[]);

    for reply in join_all(reads).await {
        Hit.check(reply.header("cache-status")).unwrap();
        assert_eq!(names(&reply), ["w0"]);
        assert!(version(&decode(&reply)) >= written, "{reply:?}");
    }
    let upstream = tap.requests("GET").len() - before;
    assert!(upstream <= READERS / 5, "{upstream} upstream requests");
}

async fn assert_lone_reads_are_forwarded_and_stop_probing(widgets: &Widgets) {
    let (tap, proxy) = widgets.warm_proxy().await;
    let (list, derived) = (widgets.list(), widgets.derived_list());
    // A bookmark would move the store, and so prove a read. The feed keeps its order, so none is on
    // its way once a later change has arrived.
    tap.lose("BOOKMARK");
    let change = json!({}).labelled("changed", "true");
    let w0 = format!("{}/w0", widgets.path);
    widgets.cluster.patch(w0, change).await;
    let changed = list.clone().labels("changed").at("0");
    proxy.lists(changed, Hit, &["w0"]).await;
    widgets.write_elsewhere().await;

    // Probes go one at a time, so the second shows that the first has found the store behind.
    // These two reads stay unanswered, and are too few to make a third count as concurrent.
    tap.hold_lists(&[COMPARISON]);
    let mut connection = OrderedConnection::to(proxy.endpoint(), &widgets.admin()).await;
    let before = tap.requests(PROBE).len();
    let probes = || tap.requests(PROBE).len() - before;
    let mut unanswered = Vec::new();
    for count in 1..=2 {
        unanswered.push(connection.send(&derived));
        eventually("a probe", async || same(probes(), count)).await;
    }

    // A fourth read without a wait could come soon enough to count as concurrent.
    let reads = FAILED_WAITS + 3;
    for _ in 0..reads {
        let lone = connection.send(&list).await;
        assert_eq!(lone.header("cache-status"), UNPROVEN);
        assert_eq!(names(&lone), ["w0"]);
    }
    assert_eq!(tap.requests(&widgets.path).len(), reads);
    let probed = probes() - unanswered.len();
    assert!(probed <= FAILED_WAITS, "{probed} of {reads} reads probed");
}

/// The objects of a custom resource that no other test writes to.
struct Widgets {
    cluster: &'static Cluster,
    ns: Namespace,
    path: String,
}

impl Widgets {
    async fn create(count: usize) -> Self {
        let cluster = cluster().await;
        let (ns, crd) = (cluster.namespace().await, cluster.crd().await);
        let path = crd.within(&ns);
        let create = |number| cluster.create(&path, crd.object(&format!("w{number}")));
        stream::iter(0..count).map(create).buffered(8).count().await;
        Self { cluster, ns, path }
    }

    fn admin(&self) -> Credential {
        self.cluster.plane.admin()
    }

    fn list(&self) -> Request {
        Request::get(&self.path).fields("metadata.name=w0")
    }

    fn derived_list(&self) -> Request {
        Request::get(&self.path).labels("field.kubeveil.io/metadata.name=w0")
    }

    /// A new proxy behind a tap, with its store filled and the derived label indexed.
    async fn warm_proxy(&self) -> (Tap, Veil<'static>) {
        let tap = Tap::on("widgets", self.cluster.plane.apiserver().endpoint()).await;
        let options = ProxyOptions::default();
        let proxy = self.cluster.proxy_via(tap.endpoint(), options).await;
        proxy.warm(self.derived_list().at("0")).await;
        (tap, proxy)
    }

    /// Moves the cluster's version past the store's, and returns it.
    async fn write_elsewhere(&self) -> u64 {
        let map = config_map(&unique("map"));
        version(&self.cluster.create(self.ns.config_maps(), map).await)
    }
}

fn version(object: &Value) -> u64 {
    object.version().parse().unwrap()
}
