//! Keeping the CA bundle of routed pods in each labelled namespace.
//!
//! No bundle is ever deleted, since a pod may mount it long after its namespace lost the label.
//! Replicas see a rotated CA at different times. So each adds its own CAs at once, and removes
//! others only from a bundle that has stood for a while.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use kube_client::api::DynamicObject;
use kube_runtime::watcher::{self, Event};
use kubeveil_filters::config::Route;
use kubeveil_filters::route::{BUNDLE, BUNDLE_KEY, LABEL, NAMESPACES};
use moka::future::Cache;
use rustls::pki_types::{CertificateDer, UnixTime};
use serde_json::json;
use tokio::sync::watch;

use super::{MAX_PAUSE, follow, report};
use crate::controllers::api::Api;
use crate::request::{Resource, name_selector};
use crate::services::Services;
use crate::tasks::backoff::Backoff;
use crate::tls::trust::{CaBundle, Role};
use crate::tls::{certificates, to_pem};

/// Longer than kubelets take to update a mounted Secret.
const KEEP_OTHER_CAS: Duration = Duration::from_secs(300);
const POLL: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(15);
const FAILED: &str = "bundle-failed";

/// Certificates in PEM, in an order on which all replicas agree.
type Authorities = BTreeSet<String>;

#[derive(Default)]
struct Publications {
    /// Empty until they could be read.
    own: Authorities,
    /// With the value of the label.
    labelled: HashMap<String, String>,
    /// By namespace, with the time since which it has been so. Equal ones are shared.
    published: HashMap<String, (Arc<Authorities>, Instant)>,
    has_listed_bundles: bool,
}

impl Publications {
    fn is_published(&self, namespace: &str) -> bool {
        let published = self.published.get(namespace);
        !self.own.is_empty() && published.is_some_and(|it| it.0.is_superset(&self.own))
    }

    /// What the bundle of `namespace` should hold, if it does not.
    fn due(&self, namespace: &str) -> Option<Authorities> {
        match self.published.get(namespace) {
            None => self
                .labelled
                .contains_key(namespace)
                .then(|| self.own.clone()),
            Some((bundle, _)) if !bundle.is_superset(&self.own) => Some(&**bundle | &self.own),
            Some((bundle, since)) => (bundle.len() > self.own.len()
                && since.elapsed() > KEEP_OTHER_CAS)
                .then(|| self.own.clone()),
        }
    }

    fn see_namespace(&mut self, event: Event<DynamicObject>) {
        match event {
            Event::Init => self.labelled.clear(),
            Event::Apply(it) | Event::InitApply(it) if it.metadata.deletion_timestamp.is_none() => {
                let label = it.metadata.labels.and_then(|mut it| it.remove(LABEL));
                self.labelled.extend(it.metadata.name.zip(label))
            }
            Event::Apply(it) | Event::InitApply(it) | Event::Delete(it) => {
                self.labelled.remove(&it.metadata.name.unwrap_or_default());
            }
            Event::InitDone => {}
        }
    }

    fn see_bundle(&mut self, event: Event<DynamicObject>) {
        let home = |it: &DynamicObject| it.metadata.namespace.clone().unwrap_or_default();
        match event {
            Event::Init => (self.published, self.has_listed_bundles) = Default::default(),
            Event::InitDone => self.has_listed_bundles = true,
            Event::Delete(it) => drop(self.published.remove(&home(&it))),
            Event::Apply(it) | Event::InitApply(it) => {
                let pem = it.data["data"][BUNDLE_KEY].as_str().unwrap_or("");
                let bundle = authorities(pem.as_bytes()).unwrap_or_default();
                let mut others = self.published.values().map(|it| &it.0).take(8);
                let same = others.find(|it| ***it == bundle);
                let bundle = same.cloned().unwrap_or_else(|| bundle.into());
                self.published.insert(home(&it), (bundle, Instant::now()));
            }
        }
    }
}

fn authorities(pem: &[u8]) -> anyhow::Result<Authorities> {
    Ok(certificates(pem)?.iter().map(to_pem).collect())
}

fn config_maps() -> Resource {
    Resource::new("", "v1", "configmaps")
}

pub struct Bundles {
    services: Arc<Services>,
    state: watch::Sender<Publications>,
    /// The namespaces in which a write has just failed.
    refused: Cache<String, ()>,
}

impl Bundles {
    pub(super) fn new(services: Arc<Services>) -> Self {
        Self {
            services,
            state: watch::Sender::default(),
            refused: Cache::builder().time_to_live(RETRY).build(),
        }
    }

    /// The label of `namespace`, if it has one and a bundle that trusts this replica.
    pub fn label_if_ready(&self, namespace: &str) -> Option<String> {
        let state = self.state.borrow();
        (state.labelled.get(namespace).cloned()).filter(|_| state.is_published(namespace))
    }

    /// Whether a pod that mounts the bundle would take `chain` for that of `host`.
    pub fn trusts(&self, chain: &[CertificateDer<'_>], host: &str) -> bool {
        let own: String = self.state.borrow().own.iter().map(String::as_str).collect();
        let (Ok(bundle), Ok(name), [leaf, rest @ ..]) =
            (certificates(own.as_bytes()), host.try_into(), chain)
        else {
            return false;
        };
        (CaBundle::new(bundle).verify(leaf, rest, Role::Server(&name), UnixTime::now())).is_ok()
    }

    pub async fn until_published(&self, namespace: &str) {
        let mut state = self.state.subscribe();
        drop(state.wait_for(|it| it.is_published(namespace)).await);
    }

    /// Runs for ever.
    pub(super) async fn run(&self, route: &Route) {
        self.state.send_replace(Publications::default());
        let labelled = (
            Resource::namespaces(),
            watcher::Config::default().labels(NAMESPACES),
        );
        let named = (
            config_maps(),
            watcher::Config::default().fields(&name_selector(BUNDLE)),
        );
        let (services, state) = (&self.services, &self.state);
        tokio::join!(
            follow(services, labelled, FAILED, |event| state
                .send_modify(|it| it.see_namespace(event))),
            follow(services, named, FAILED, |event| state
                .send_modify(|it| it.see_bundle(event))),
            self.publish(route)
        );
    }

    async fn publish(&self, route: &Route) {
        let (mut backoff, mut changes) = (Backoff::up_to(MAX_PAUSE), self.state.subscribe());
        loop {
            match self.publish_due(route).await {
                Ok(()) => {
                    backoff.reset();
                    drop(tokio::time::timeout(POLL, changes.changed()).await);
                }
                Err(error) => {
                    self.report(&format!("{error:#}"));
                    backoff.pause().await;
                }
            }
        }
    }

    async fn publish_due(&self, route: &Route) -> anyhow::Result<()> {
        let read = || authorities(&crate::config::files::read(&route.ca_file)?);
        let mut own =
            read().with_context(|| format!("route.caFile {}", route.ca_file.display()))?;
        let of_cluster = self.services.upstream.authority();
        let of_cluster = of_cluster.context("the kubeconfig has no certificate-authority")?;
        own.extend(authorities(&of_cluster)?);
        self.state
            .send_if_modified(|state| std::mem::replace(&mut state.own, own) != state.own);

        let namespaces: BTreeSet<_> = {
            let state = self.state.borrow();
            let all = state.labelled.keys().chain(state.published.keys());
            all.filter(|it| state.has_listed_bundles && state.due(it).is_some())
                .cloned()
                .collect()
        };
        for namespace in namespaces {
            // Another replica may have been quicker.
            let Some(bundle) = self.state.borrow().due(&namespace) else {
                continue;
            };
            self.write(&namespace, bundle).await;
        }
        Ok(())
    }

    /// One namespace that refuses the bundle, as a quota can, must not hold up the others.
    async fn write(&self, namespace: &str, bundle: Authorities) {
        if self.refused.contains_key(namespace) {
            return;
        }
        let object = json!({
            "apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": BUNDLE},
            "data": {BUNDLE_KEY: bundle.into_iter().collect::<String>()},
        });
        let path = config_maps().path(namespace, BUNDLE);
        if let Err(error) = Api(&self.services.upstream).apply(&path, object).await {
            self.refused.insert(namespace.to_owned(), ()).await;
            self.report(&format!("in {namespace}: {error}"));
        }
    }

    fn report(&self, failure: &str) {
        let cause = format!("cannot keep the CA bundle: {failure}");
        report(&self.services, FAILED, &cause);
    }
}
