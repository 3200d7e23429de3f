//! The controller that carries out namespace profiles.
//!
//! Watches only say which namespace to look at. Every decision rests on what is read from the
//! apiserver at that moment, and all that must be remembered is in the profiles' statuses, so the
//! controller may die between any two writes.

mod finalizer;
mod lease;
mod namespace_state;
mod objects;
mod queue;
mod reconcile;
mod requested;
mod stamp;
mod triggers;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use kubeveil_filters::config::Namespaces;

pub use finalizer::release_all;
pub use stamp::{apply_to_new, stamp};

use crate::controllers::api::Api;
use crate::services::Services;
use lease::Lease;
use queue::Queue;

/// So that one slow webhook does not hold up every namespace.
const WORKERS: usize = 4;
const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

/// The controller under one configuration.
struct Controller<'a> {
    services: &'a Services,
    api: Api<'a>,
    config: &'a Namespaces,
    queue: Queue,
    /// By requester, the namespaces whose statuses name it.
    namespaces_by_requester: parking_lot::Mutex<HashMap<String, HashSet<String>>>,
    /// Held while an object that namespaces may share is deleted or handed over.
    removing: tokio::sync::Mutex<()>,
}

/// Competes for the Lease whenever a profile is configured, and works while it holds it. Returns
/// when the proxy stops taking requests.
pub async fn run(services: Arc<Services>) {
    let (current, shutdown) = (&services.rules, &services.shutdown);
    while !shutdown.draining.is_cancelled() {
        let rules = tokio::select! {
            rules = current.when(|it| !it.config().namespaces.profiles.is_empty()) => rules,
            () = shutdown.draining.cancelled() => return,
        };
        let settings = &rules.config().namespaces.controller;
        let mut lease = Lease::new(&services.upstream, settings);
        let term = async {
            lease.acquire().await;
            tracing::info!("this replica now carries out the namespace profiles");
            tokio::select! {
                () = lease.keep() => tracing::warn!("lost the Lease of the namespace profiles"),
                () = lead(&services) => {}
            }
        };
        let outdated = current.when(|it| {
            let now = &it.config().namespaces;
            now.profiles.is_empty() || now.controller != *settings
        });
        tokio::select! {
            () = term => {}
            _ = outdated => {}
            () = shutdown.draining.cancelled() => {}
        }
        // If this fails, the Lease runs out by itself.
        let _ = tokio::time::timeout(RELEASE_TIMEOUT, lease.release()).await;
    }
}

/// Starts over with each new configuration. Runs for ever.
async fn lead(services: &Services) {
    loop {
        let rules = services.rules.get();
        let controller = Controller {
            services,
            api: Api(&services.upstream),
            config: &rules.config().namespaces,
            queue: Queue::new(),
            namespaces_by_requester: parking_lot::Mutex::default(),
            removing: tokio::sync::Mutex::default(),
        };
        let workers = join_all((0..WORKERS).map(|_| controller.work()));
        tokio::select! {
            _ = workers => {}
            () = controller.watch() => {}
            _ = services.rules.when(|now| !Arc::ptr_eq(now.config(), rules.config())) => {}
        }
    }
}

impl Controller<'_> {
    async fn work(&self) {
        loop {
            let name = self.queue.take().await;
            let resync = *self.config.controller.resync_interval;
            match self.reconcile(&name).await {
                Ok(is_ours) => self.queue.done(&name, is_ours.then_some(resync)),
                Err(error) => {
                    if !error.is_conflict() {
                        tracing::warn!("namespace {name}: {error}");
                        self.services.metrics.count_filter("profiles", "failed");
                    }
                    self.queue.failed(&name);
                }
            }
        }
    }
}
