//! Every built-in field selector, in both encodings.

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::support::*;

/// Some supported releases refuse these.
const OPTIONAL: &[&str] = &[
    "spec.clusterIP",
    "spec.type",
    "spec.host",
    "status.replicas",
    "spec.pool.name",
];

/// Objects that share a label of their own, and a proxy that caches every resource.
struct Samples<'a> {
    cluster: &'a Cluster,
    proxy: Veil<'a>,
    ns: Namespace,
}

impl<'a> Samples<'a> {
    async fn new() -> Self {
        Self::of(cluster().await).await
    }

    async fn of(cluster: &'a Cluster) -> Self {
        let (proxy, ns) = (
            cluster.proxy(super::CACHE_ALL).await,
            cluster.namespace().await,
        );
        Self { cluster, proxy, ns }
    }

    /// Creates `object` under a new name, and then gives it its `status`.
    async fn add(&self, collection: &str, object: Value) -> String {
        let name = unique("sample");
        let object = object
            .with("metadata.name", &*name)
            .labelled("test", &*self.ns.name);
        let (status, path) = (
            object.get("status").cloned(),
            format!("{collection}/{name}"),
        );
        self.cluster.create(collection, object).await;
        if let Some(status) = status {
            (self
                .cluster
                .patch(format!("{path}/status"), json!({"status": status})))
            .await;
        }
        path
    }

    /// Each of `terms` selects something. It, its negation and its field's empty value must agree.
    async fn check(&self, collection: &str, terms: &str) {
        let list = Request::get(collection).labels(format!("test={}", self.ns.name));
        let now = self.cluster.json(&list).await;
        let newest = items(&self.cluster.send(&list).await).into_iter();
        let newest = newest.map(|it| it.version().parse::<u64>().unwrap()).max();
        let list = list.at(newest.map_or(now.version().to_owned(), |it| it.to_string()));
        for term in terms.split_whitespace() {
            let field = term.split_once('=').unwrap().0;
            let direct = self.cluster.send(list.clone().fields(term)).await;
            let source = match direct.status.as_u16() {
                400 if OPTIONAL.contains(&field) => Forwarded,
                _ => {
                    assert_ne!(names(&direct), [""; 0], "{collection} {term}");
                    Hit
                }
            };
            for selector in [
                term.to_owned(),
                term.replace('=', "!="),
                format!("{field}="),
            ] {
                for encoding in [JSON, PROTOBUF] {
                    let list = list.clone().fields(&selector).accept(encoding);
                    self.proxy.agree(list, source).await;
                }
            }
        }
    }
}

#[tokio::test]
async fn the_fields_of_workloads_select_alike() {
    let samples = Samples::new().await;
    let (ns, pods) = (&samples.ns, samples.ns.pods());
    let running = pod("")
        .with("spec.nodeName", "n1")
        .with("spec.restartPolicy", "Never")
        .with("spec.schedulerName", "other")
        .with("spec.serviceAccountName", "runner")
        .with("spec.hostNetwork", true)
        .with("status", json!({"phase": "Running", "podIP": "10.0.0.7"}));
    for pod in [
        running,
        pod(""),
        pod("").with("status.nominatedNodeName", "n2"),
    ] {
        samples.add(&pods, pod).await;
    }
    let terms = "spec.nodeName=n1 spec.host=n1 spec.restartPolicy=Never spec.schedulerName=other
        spec.serviceAccountName=runner spec.hostNetwork=true spec.hostNetwork=false
        status.phase=Running status.podIP=10.0.0.7 status.nominatedNodeName=n2";
    samples.check(&pods, terms).await;
    samples
        .check(&pods, &format!("metadata.namespace={}", ns.name))
        .await;

    let spec = &deployment("web", 1)["spec"];
    let controller = json!({"spec": {"template": spec["template"]}});
    let job = json!({"spec": {"template": {"spec": pod("")["spec"]}}});
    let job = job.with("spec.template.spec.restartPolicy", "Never");
    for (collection, object, counter, field) in [
        (
            ns.path("replicationcontrollers"),
            controller,
            "replicas",
            "replicas",
        ),
        (
            ns.path_in("apps/v1", "replicasets"),
            json!({"spec": spec}),
            "replicas",
            "replicas",
        ),
        (
            ns.path_in("batch/v1", "jobs"),
            job,
            "succeeded",
            "successful",
        ),
    ] {
        samples.add(&collection, object.clone()).await;
        samples
            .add(&collection, object.with(&format!("status.{counter}"), 2))
            .await;
        samples
            .check(&collection, &format!("status.{field}=2 status.{field}=0"))
            .await;
    }
}

#[tokio::test]
async fn the_fields_of_events_select_alike() {
    let samples = Samples::new().await;
    let (ns, events) = (&samples.ns, samples.ns.path("events"));
    let involved = json!({
        "kind": "Pod", "namespace": ns.name, "name": "p", "uid": "u", "apiVersion": "v1",
        "resourceVersion": "7", "fieldPath": "spec",
    });
    let event = json!({"involvedObject": involved, "reason": "Why", "type": "Warning"});
    let bare = json!({"involvedObject": {"namespace": ns.name}});
    for event in [
        event
            .with("source.component", "old")
            .with("reportingComponent", "new"),
        bare.clone().with("reportingComponent", "only"),
        bare,
    ] {
        samples.add(&events, event).await;
    }
    let of_object = |object: &str| {
        let terms = involved.as_object().unwrap().iter();
        let terms =
            terms.map(|(key, value)| format!("{object}.{key}={} ", value.as_str().unwrap()));
        terms.collect::<String>() + "reason=Why type=Warning"
    };
    let terms = of_object("involvedObject") + " source=old source=only reportingComponent=new";
    samples.check(&events, &terms).await;
    let terms = of_object("regarding") + " reportingController=new";
    samples
        .check(&ns.path_in("events.k8s.io/v1", "events"), &terms)
        .await;
}

#[tokio::test]
async fn the_fields_of_other_resources_select_alike() {
    let samples = Samples::new().await;
    let (cluster, ns) = (samples.cluster, &samples.ns);
    let (secrets, services) = (ns.path("secrets"), ns.path("services"));
    samples
        .add(&secrets, json!({"type": "example.com/own"}))
        .await;
    samples.add(&secrets, json!({})).await;
    samples
        .check(&secrets, "type=example.com/own type=Opaque")
        .await;

    samples
        .add(&services, json!({"spec": {"clusterIP": "None"}}))
        .await;
    let external = json!({"spec": {"type": "ExternalName", "externalName": "example.com"}});
    samples.add(&services, external).await;
    samples
        .check(&services, "spec.clusterIP=None spec.type=ExternalName")
        .await;

    let (nodes, namespaces) = ("/api/v1/nodes", "/api/v1/namespaces");
    samples
        .add(nodes, json!({"spec": {"unschedulable": true}}))
        .await;
    samples.add(nodes, json!({})).await;
    samples
        .check(nodes, "spec.unschedulable=true spec.unschedulable=false")
        .await;
    samples.add(namespaces, json!({})).await;
    cluster
        .delete(samples.add(namespaces, json!({})).await)
        .await;
    samples
        .check(namespaces, "status.phase=Active status.phase=Terminating")
        .await;

    let requests = "/apis/certificates.k8s.io/v1/certificatesigningrequests";
    let key = rcgen::KeyPair::generate().unwrap();
    let request = rcgen::CertificateParams::default()
        .serialize_request(&key)
        .unwrap();
    let request = BASE64_STANDARD.encode(request.pem().unwrap());
    for signer in ["example.com/a", "example.com/b"] {
        let spec = json!({"request": request, "signerName": signer, "usages": ["client auth"]});
        samples.add(requests, json!({"spec": spec})).await;
    }
    samples
        .check(requests, "spec.signerName=example.com/a")
        .await;

    // Some cluster-scoped resources refuse this field, and others take it.
    for collection in [
        nodes,
        namespaces,
        requests,
        "/apis/storage.k8s.io/v1/storageclasses",
    ] {
        let list = Request::get(collection)
            .at("0")
            .labels(format!("test={}", ns.name));
        samples.proxy.warm(&list).await;
        for selector in ["metadata.namespace=", "metadata.namespace=default"] {
            samples
                .proxy
                .agree(list.clone().fields(selector), Either)
                .await;
        }
    }
}

#[tokio::test]
async fn the_fields_of_resource_slices_and_trust_bundles_select_alike() {
    if Binaries::default().version().unwrap() < [1, 34, 0] {
        return eprintln!("skipped: this apiserver has no resource.k8s.io/v1");
    }
    let flags = [
        "--feature-gates=ClusterTrustBundle=true",
        "--runtime-config=certificates.k8s.io/v1beta1=true",
    ];
    let cluster = Cluster::private(&flags).await;
    let samples = Samples::of(&cluster).await;
    let slices = "/apis/resource.k8s.io/v1/resourceslices";
    for (driver, key, place) in [
        ("a", "nodeName", json!("n1")),
        ("b", "allNodes", json!(true)),
    ] {
        let pool = json!({"name": driver, "resourceSliceCount": 1});
        let spec = json!({"driver": format!("{driver}.example.com"), "pool": pool, key: place});
        samples.add(slices, json!({"spec": spec})).await;
    }
    samples
        .check(
            slices,
            "spec.nodeName=n1 spec.driver=a.example.com spec.pool.name=b",
        )
        .await;

    let bundles = "/apis/certificates.k8s.io/v1beta1/clustertrustbundles";
    let bundle = |name| {
        named(name)
            .labelled("test", &*samples.ns.name)
            .with("spec.trustBundle", cluster.plane.authority().pem())
    };
    cluster.create(bundles, bundle("plain")).await;
    cluster
        .create(
            bundles,
            bundle("example.com:a:one").with("spec.signerName", "example.com/a"),
        )
        .await;
    samples
        .check(bundles, "spec.signerName=example.com/a")
        .await;
}
