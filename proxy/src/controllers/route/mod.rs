//! What routed pods need in the cluster: a CA bundle, the address of the proxy's Service, and a way
//! back to the apiserver.

mod bundles;
mod service;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use kube_client::api::DynamicObject;
use kube_runtime::WatchStreamExt;
use kube_runtime::watcher::{self, Event};

pub use bundles::Bundles;
pub use service::ProxyService;

use crate::request::Resource;
use crate::services::Services;
use crate::tasks::backoff::Backoff;

const MAX_PAUSE: Duration = Duration::from_secs(60);

pub struct Routing {
    services: Arc<Services>,
    pub bundles: Bundles,
    pub service: ProxyService,
}

impl Routing {
    pub fn new(services: Arc<Services>) -> Arc<Self> {
        Arc::new(Self {
            bundles: Bundles::new(services.clone()),
            service: ProxyService::new(services.clone()),
            services,
        })
    }

    /// Works while the configuration has a `route`. Runs for ever.
    pub async fn run(self: Arc<Self>) {
        let current = &self.services.rules;
        loop {
            let rules = current.when(|it| it.config().route.is_some()).await;
            let Some(route) = &rules.config().route else {
                continue;
            };
            tokio::select! {
                _ = async { tokio::join!(self.bundles.run(route), self.service.run(route)) } => {}
                _ = current.when(|now| now.config().route.as_ref() != Some(route)) => {}
            }
        }
    }
}

/// Shows `see` the objects that `config` selects, and their changes. Runs for ever.
async fn follow(
    services: &Services,
    (resource, config): (Resource, watcher::Config),
    failure: &'static str,
    mut see: impl FnMut(Event<DynamicObject>),
) {
    let api = (services.upstream).kube_api(&resource, resource == Resource::namespaces());
    let mut events = pin!(watcher::watcher(api, config).backoff(Backoff::up_to(MAX_PAUSE)));
    while let Some(event) = events.next().await {
        match event {
            Ok(event) => see(event),
            Err(error) if crate::upstream::refusal_code(&error) == Some(410) => {}
            Err(error) => report(
                services,
                failure,
                &format!("cannot watch {}: {error}", resource.name()),
            ),
        }
    }
}

fn report(services: &Services, action: &'static str, cause: &str) {
    // An outage is reported by itself.
    if !services.upstream.outage.is_on() {
        services.metrics.count_filter("route", action);
        tracing::warn!("routing: {cause}");
    }
}
