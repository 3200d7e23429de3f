//! Keeping the CA bundle of routed pods in each labelled namespace.
//!
//! No bundle is ever deleted, since a pod may mount it long after its namespace lost the label.
//! Replicas see a rotated CA at different times. So each adds its own CAs at once, and removes
//! others only from a bundle that has stood for a while.

use std::collections::{BTreeSet, HashMap};
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use futures::StreamExt;
use kube_client::api::DynamicObject;
use kube_runtime::WatchStreamExt;
use kube_runtime::watcher::{self, Event};
use kubeveil_filters::config::Route;
use kubeveil_filters::route::{BUNDLE, BUNDLE_KEY, LABEL};
use moka::future::Cache;
use serde_json::json;
use tokio::sync::watch;

use super::api::Api;
use crate::request::{Resource, name_selector};
use crate::services::Services;
use crate::tasks::backoff::Backoff;
use crate::tls::{certificates, to_pem};

/// Longer than kubelets take to update a mounted Secret.
const KEEP_OTHER_CAS: Duration = Duration::from_secs(300);
const POLL: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(15);
const MAX_PAUSE: Duration = Duration::from_secs(60);

/// Certificates in PEM, in an order on which all replicas agree.
type Authorities = BTreeSet<String>;

#[derive(Default)]
struct Publications {
    /// Empty until they could be read.
    own: Authorities,
    labelled: BTreeSet<String>,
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
            None => self.labelled.contains(namespace).then(|| self.own.clone()),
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
                self.labelled.extend(it.metadata.name)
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
    pub fn new(services: Arc<Services>) -> Self {
        Self {
            services,
            state: watch::Sender::default(),
            refused: Cache::builder().time_to_live(RETRY).build(),
        }
    }

    /// Whether `namespace` is labelled, and has a bundle that trusts this replica.
    pub fn is_ready(&self, namespace: &str) -> bool {
        let state = self.state.borrow();
        state.labelled.contains(namespace) && state.is_published(namespace)
    }

    pub async fn until_published(&self, namespace: &str) {
        let mut state = self.state.subscribe();
        drop(state.wait_for(|it| it.is_published(namespace)).await);
    }

    /// Works while the configuration has a `route`. Runs for ever.
    pub async fn run(self: Arc<Self>) {
        loop {
            let rules = self
                .services
                .rules
                .when(|it| it.config().route.is_some())
                .await;
            let Some(route) = &rules.config().route else {
                continue;
            };
            let labelled = watcher::Config::default().labels(&format!("{LABEL}=true"));
            let named = watcher::Config::default().fields(&name_selector(BUNDLE));
            tokio::select! {
                () = self.follow(Resource::namespaces(), labelled, Publications::see_namespace) => {}
                () = self.follow(config_maps(), named, Publications::see_bundle) => {}
                () = self.publish(route) => {}
                _ = self.services.rules.when(|now| now.config().route.as_ref() != Some(route)) => {}
            }
            self.state.send_replace(Publications::default());
        }
    }

    async fn follow(
        &self,
        resource: Resource,
        config: watcher::Config,
        see: fn(&mut Publications, Event<DynamicObject>),
    ) {
        let is_metadata_only = resource == Resource::namespaces();
        let api = self.services.upstream.kube_api(&resource, is_metadata_only);
        let mut events = pin!(watcher::watcher(api, config).backoff(Backoff::up_to(MAX_PAUSE)));
        while let Some(event) = events.next().await {
            match event {
                Ok(event) => self.state.send_modify(|state| see(state, event)),
                Err(error) if crate::upstream::refusal_code(&error) == Some(410) => {}
                Err(error) => self.report(&format!("cannot watch {}: {error}", resource.name())),
            }
        }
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
            let all = state.labelled.iter().chain(state.published.keys());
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
        self.services.metrics.count_filter("route", "bundle-failed");
        tracing::warn!("cannot keep the CA bundle of routed pods: {failure}");
    }
}
