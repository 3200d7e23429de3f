//! The lifecycle of namespaces, auto-provision and profiles.

mod aggregated;
mod controller;
mod gate;
mod lifecycle;
mod projects;
mod requested;
mod stored_format;

use std::fmt::Debug;

use tokio::sync::{Mutex, MutexGuard, OnceCell};

use crate::support::*;
use gate::Gate;

const NAMESPACES: &str = "/api/v1/namespaces";
const LEASE: &str = "/apis/coordination.k8s.io/v1/namespaces/default/leases/kubeveil-namespaces";
const RBAC: &str = "rbac.authorization.k8s.io/v1";
const STATUSES: &str = "kubeveil.io/profiles";
const FINALIZER: &str = "kubeveil.io/profiles";
const STATUS: &str = "kubeveil.io/profile-status";
const HIDDEN: &str = "kubeveil.io/uninitialized";

/// A control plane with stock admission, and a controller manager that empties no namespace. One
/// test has it at a time, since any kubeveil controller cleans up after any namespace.
async fn stock() -> (&'static Cluster, MutexGuard<'static, ()>) {
    static PLANE: OnceCell<(Cluster, Process)> = OnceCell::const_new();
    static TURN: Mutex<()> = Mutex::const_new(());
    let turn = TURN.lock().await;
    let start = async || {
        let cluster = Cluster::private(&[]).await;
        let flags = [
            "--controllers=serviceaccount,resourcequota",
            "--kube-api-qps=200",
        ];
        let manager = cluster.controller_manager(cluster.plane.apiserver().endpoint(), &flags);
        (cluster, manager)
    };
    (&PLANE.get_or_init(start).await.0, turn)
}

/// A controller restores the finalizer of any namespace that has a profile status, and those
/// writes would be taken for the next scenario's.
async fn forget_earlier_scenarios(cluster: &Cluster) {
    for mut namespace in items(&cluster.send(NAMESPACES).await) {
        if namespace.annotation(STATUSES).is_none() {
            continue;
        }
        let path = Namespace::named(namespace.name()).path("finalize");
        for key in ["labels", "annotations", "resourceVersion"] {
            namespace["metadata"][key].take();
        }
        namespace["spec"]["finalizers"] = json!(["kubernetes"]);
        let forgotten = cluster.json(Request::put(path, &namespace)).await;
        assert_eq!(forgotten.annotation(STATUSES), None);
    }
}

/// An example from `deploy/examples`, under an API group and a name prefix of this test's own.
struct Scenario {
    cluster: &'static Cluster,
    id: String,
    /// Where its custom resources live.
    home: Namespace,
    config: Value,
    /// The rules of the proxy's own identity.
    rights: Vec<Value>,
    gate: Gate,
    _turn: MutexGuard<'static, ()>,
}

impl Scenario {
    async fn new(example: &str) -> Self {
        let ((cluster, turn), id) = (stock().await, unique("test"));
        forget_earlier_scenarios(cluster).await;
        let read = |file: &str| -> Vec<Value> {
            let root = env!("CARGO_MANIFEST_DIR");
            let text =
                std::fs::read_to_string(format!("{root}/../deploy/examples/{example}/{file}"));
            let text = text
                .unwrap()
                .replace("example.com", &format!("{id}.example.com"));
            serde_saphyr::from_multiple(&text).unwrap()
        };
        for crd in read("crds.yaml") {
            let plural = crd["spec"]["names"]["plural"].as_str().unwrap().to_owned();
            cluster.create(Crd::DEFINITIONS, crd).await;
            let all = Request::get(format!("/apis/{id}.example.com/v1/{plural}"));
            cluster.answers(all.at("0"), 200).await;
            eventually("discovery", async || {
                let found = cluster.send(format!("/apis/{id}.example.com/v1")).await;
                same(found.text().contains(&plural), true)
            })
            .await;
        }
        let mut config = read("kubeveil.yaml").remove(0);
        config["namespaces"]["profiles"][0]["names"] = json!([format!("{id}-*")]);
        Self {
            cluster,
            home: cluster.namespace().await,
            config,
            rights: read("rbac.yaml")[0]["rules"].as_array().unwrap().clone(),
            gate: Gate::to(cluster).await,
            id,
            _turn: turn,
        }
    }

    fn profile(&mut self) -> &mut Value {
        &mut self.config["namespaces"]["profiles"][0]
    }

    /// A proxy that reaches the apiserver through the gate, with the example's rights and no more.
    async fn replica(&self) -> Veil<'static> {
        let identity = self.cluster.user_with(None, &self.rights).await;
        let plane = &self.cluster.plane;
        let kubeconfig = plane.write_kubeconfig(self.gate.endpoint(), &identity.credential);
        let options = ProxyOptions {
            config: Some(self.config.to_string()),
            kubeconfig: Some(kubeconfig.unwrap()),
            ..ProxyOptions::default()
        };
        self.cluster.proxy_with(options).await
    }

    /// The first replica, which need not wait for an earlier test's Lease.
    async fn proxy(&self) -> Veil<'static> {
        self.cluster.send(Request::delete(LEASE)).await;
        self.replica().await
    }

    async fn restart(&self, proxy: &Veil<'_>) {
        proxy.server.kill();
        self.cluster.send(Request::delete(LEASE)).await;
        in_time("a restart", proxy.server.restart()).await.unwrap();
    }

    /// Asserts that a restart and several passes, each of which reads `path`, write nothing.
    async fn assert_settled(&self, proxy: &Veil<'_>, path: &str) {
        let passes = async |count: usize| {
            let enough = self.gate.reads_of(path) + count;
            eventually("more passes", async || {
                same(self.gate.reads_of(path) >= enough, true)
            })
            .await;
        };
        passes(2).await;
        let writes = self.gate.writes();
        self.restart(proxy).await;
        passes(5).await;
        assert_eq!(self.gate.writes(), writes);
    }

    /// A namespace that the profile is for.
    fn ns(&self, suffix: &str) -> Namespace {
        Namespace::named(&format!("{}-{suffix}", self.id))
    }

    fn path(&self, rest: &str) -> String {
        (self.home).path_in(&format!("{}.example.com/v1", self.id), rest)
    }

    /// Creates one of the example's custom resources.
    async fn add(&self, kind: &str, object: Value) {
        let object = object.with("apiVersion", format!("{}.example.com/v1", self.id));
        let collection = self.path(&format!("{}s", kind.to_lowercase()));
        self.cluster
            .create(collection, object.with("kind", kind))
            .await;
    }

    async fn exists(&self, path: impl Into<Request>) -> bool {
        let reply = self.cluster.send(path).await;
        assert!(reply.status == 200 || reply.status == 404, "{reply:?}");
        reply.status == 200
    }

    /// Waits until the status annotation of `ns` holds `words`, and returns the namespace.
    async fn reaches(&self, ns: &Namespace, words: &str) -> Value {
        eventually(format!("{words} in {}", ns.name), async || {
            let object = decode(&self.cluster.send(ns.itself()).await);
            match object
                .annotation(STATUS)
                .is_some_and(|it| it.contains(words))
            {
                true => Ok(object),
                false => Err(object),
            }
        })
        .await
    }

    /// Waits for an Event about the object `name` that says `words`.
    async fn reports(&self, name: &str, words: &str) {
        self.cluster.has_event("/api/v1/events", name, words).await;
    }
}

fn namespace_object(ns: &Namespace) -> Value {
    named(&ns.name)
        .with("apiVersion", "v1")
        .with("kind", "Namespace")
}

fn has_finalizer(namespace: &Value) -> bool {
    let finalizers = namespace["spec"]["finalizers"].as_array();
    finalizers.is_some_and(|finalizers| finalizers.contains(&json!(FINALIZER)))
}

#[track_caller]
fn assert_refused(reply: &Reply, status: u16, words: &str, what: impl Debug) {
    let message = decode(reply)["message"].as_str().unwrap_or("").to_owned();
    assert!(
        reply.status == status && message.contains(words),
        "{what:?}: {reply:?}"
    );
}
