//! The Service that routed pods call: its address, and its way back to the apiserver.
//!
//! kube-proxy uses endpoints that are serving and terminating only while none is ready. So the
//! apiservers are given to the Service as such, in an EndpointSlice that outlasts every replica.

use std::sync::Arc;
use std::time::Duration;

use http::Method;
use kube_runtime::watcher::{self, Event};
use kubeveil_filters::config::Route;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::sleep;

use super::{MAX_PAUSE, follow, report};
use crate::controllers::Result;
use crate::controllers::api::Api;
use crate::request::{Resource, name_selector};
use crate::services::Services;
use crate::tasks::backoff::Backoff;
use crate::upstream::UpstreamRequest;

const FAILED: &str = "fallback-failed";
/// The slice is not watched, or replicas with different rules would undo each other's writes at once.
const RESYNC: Duration = Duration::from_secs(300);

fn endpoint_slices() -> Resource {
    Resource::new("discovery.k8s.io", "v1", "endpointslices")
}

/// Each object is `Null` while it does not exist, or has not been read.
pub struct ProxyService {
    services: Arc<Services>,
    service: watch::Sender<Value>,
    /// The EndpointSlice of the Service `kubernetes`.
    apiservers: watch::Sender<Value>,
}

fn port_of(service: &Value, port: u16) -> Option<&Value> {
    (service["spec"]["ports"].as_array()?.iter()).find(|it| it["port"] == port)
}

/// The slice `name` that gives `service` the `apiservers` behind its `port`.
fn fallback(name: &str, (service, port): (&Value, u16), apiservers: &Value) -> Option<Value> {
    let (metadata, port) = (&service["metadata"], port_of(service, port)?);
    let conditions = json!({"ready": false, "serving": true, "terminating": true});
    let endpoints = apiservers["endpoints"]
        .as_array()
        .filter(|it| !it.is_empty())?
        .iter();
    let endpoints =
        endpoints.map(|it| json!({"addresses": it["addresses"], "conditions": conditions}));
    Some(json!({
        "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice",
        "metadata": {
            "name": name,
            "labels": {"kubernetes.io/service-name": metadata["name"], "endpointslice.kubernetes.io/managed-by": "kubeveil.io"},
            "ownerReferences": [{"apiVersion": "v1", "kind": "Service", "name": metadata["name"], "uid": metadata["uid"]}],
        },
        "addressType": apiservers["addressType"],
        "ports": [{"name": port["name"].as_str().unwrap_or(""), "protocol": "TCP", "port": apiservers["ports"][0]["port"]}],
        "endpoints": Value::from_iter(endpoints),
    }))
}

impl ProxyService {
    pub(super) fn new(services: Arc<Services>) -> Self {
        let (service, apiservers) = Default::default();
        Self {
            services,
            service,
            apiservers,
        }
    }

    /// `None` unless `route.server` names a Service that has one and this `port`, and that the proxy may read.
    pub fn cluster_ip(&self, port: u16) -> Option<String> {
        let service = self.service.borrow();
        let address = port_of(&service, port).and(service["spec"]["clusterIP"].as_str())?;
        address
            .parse::<std::net::IpAddr>()
            .is_ok()
            .then(|| address.to_owned())
    }

    pub(super) async fn run(&self, route: &Route) {
        self.service.send_replace(Value::Null);
        let Some(service) = route.service() else {
            return;
        };
        tokio::join!(
            self.follow_one(Resource::new("", "v1", "services"), service, &self.service),
            self.follow_one(
                endpoint_slices(),
                ("default", "kubernetes"),
                &self.apiservers
            ),
            self.keep_fallback(service, route.server.1)
        );
    }

    async fn follow_one(
        &self,
        resource: Resource,
        (namespace, name): (&str, &str),
        kept: &watch::Sender<Value>,
    ) {
        let fields = format!("{},metadata.namespace={namespace}", name_selector(name));
        let (config, mut listed) = (watcher::Config::default().fields(&fields), Value::Null);
        let see = |event| {
            let object = match event {
                Event::Init => return listed = Value::Null,
                Event::InitApply(it) => return listed = json!(it),
                Event::InitDone => listed.take(),
                Event::Apply(it) => json!(it),
                Event::Delete(_) => Value::Null,
            };
            kept.send_replace(object);
        };
        follow(&self.services, (resource, config), FAILED, see).await;
    }

    async fn keep_fallback(&self, (namespace, service): (&str, &str), port: u16) {
        let name = format!("{service}-apiserver");
        let path = endpoint_slices().path(namespace, &name);
        let (mut service, mut apiservers) = (self.service.subscribe(), self.apiservers.subscribe());
        let mut backoff = Backoff::up_to(MAX_PAUSE);
        loop {
            let rules = self.services.rules.get();
            let (own, theirs) = (
                service.borrow_and_update().clone(),
                apiservers.borrow_and_update().clone(),
            );
            // A load balancer or an external address would publish the apiserver.
            let is_published = !own.is_null()
                && (own["spec"]["type"] != "ClusterIP" || own["spec"]["externalIPs"].is_array());
            let written = match fallback(&name, (&own, port), &theirs) {
                _ if is_published || !rules.config().allows_fallback() => self.delete(&path).await,
                Some(slice) => Api(&self.services.upstream)
                    .apply(&path, slice)
                    .await
                    .map(drop),
                // The last addresses are better than none.
                None => Ok(()),
            };
            let pause = match written {
                Ok(()) => {
                    backoff.reset();
                    RESYNC
                }
                Err(error) => {
                    report(
                        &self.services,
                        FAILED,
                        &format!("cannot keep the EndpointSlice {name}: {error}"),
                    );
                    backoff.next().unwrap_or(MAX_PAUSE)
                }
            };
            tokio::select! {
                _ = service.changed() => {}
                _ = apiservers.changed() => {}
                () = self.services.rules.replaced(&rules) => {}
                () = sleep(pause) => {}
            }
        }
    }

    async fn delete(&self, path: &str) -> Result<()> {
        let outgoing = UpstreamRequest::new(Method::DELETE, path);
        Ok(self
            .services
            .upstream
            .fetch_own(outgoing)
            .await?
            .found()
            .map(drop)?)
    }
}
