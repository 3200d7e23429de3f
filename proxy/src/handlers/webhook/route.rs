//! `/route`: new pods of a labelled namespace call the proxy.

use std::sync::Once;
use std::time::Duration;

use kubeveil_filters::config::Route;
use kubeveil_filters::route::{self, APISERVER_NAME, LABEL, Obstacle, Target};
use serde_json::Value;
use tokio::time::timeout;

use super::{AdmissionRequest, Result, Verdict, WebhookHandler};
use crate::upstream::Flow;

/// How long the first pod of a namespace waits for the bundle.
const BUNDLE_WAIT: Duration = Duration::from_secs(2);
const MAX_WARNINGS: usize = 8;

impl WebhookHandler {
    pub(super) async fn route(&self, request: &AdmissionRequest) -> Result<Verdict> {
        let (rules, namespace, pod) = (
            self.services.rules.get(),
            &request.namespace,
            &request.object,
        );
        let Some(config) = &rules.config().route else {
            return Ok(Verdict::Unchanged);
        };
        if request.resource().name() != "pods"
            || namespace.is_empty()
            || !self.is_selected(namespace, pod).await?
        {
            return Ok(Verdict::Unchanged);
        }
        let count = |action| self.services.metrics.count_filter("route", action);
        let target = match self.target(config, namespace, pod).await {
            Ok(target) => target,
            Err(Obstacle::OptedOut) => return Ok(Verdict::Unchanged),
            Err(obstacle) => {
                count(if obstacle == Obstacle::NoBundle {
                    "no-bundle"
                } else {
                    "left-alone"
                });
                let warning = format!("kubeveil did not route this pod, because {obstacle}");
                return Ok(Verdict::Changed(pod.clone(), vec![warning]));
            }
        };
        let mut routed = pod.clone();
        let left_alone = route::apply(&mut routed, &target);
        match routed == *pod {
            false => count("routed"),
            true if !left_alone.is_empty() => count("left-alone"),
            true => {}
        }
        let warn = |(name, obstacle): &(String, Obstacle)| {
            format!(
                "kubeveil did not route the container {:.63}, because {obstacle}",
                name.escape_default().to_string()
            )
        };
        Ok(Verdict::Changed(
            routed,
            left_alone.iter().take(MAX_WARNINGS).map(warn).collect(),
        ))
    }

    async fn is_selected(&self, namespace: &str, pod: &Value) -> Result<bool> {
        if let Some(label) = self.routing.bundles.label_if_ready(namespace) {
            return Ok(route::is_selected(&label, pod));
        }
        let _seat = self.services.upstream.queue.enter(Flow::Admission).await;
        let found = crate::namespaces::fetch(&self.registry, namespace).await?;
        Ok(found.is_some_and(|it| route::is_selected(it.stored_label(LABEL).unwrap_or(""), pod)))
    }

    async fn target(
        &self,
        config: &Route,
        namespace: &str,
        pod: &Value,
    ) -> Result<Target, Obstacle> {
        route::obstacle(pod).map_or(Ok(()), Err)?;
        let bundles = &self.routing.bundles;
        let published = timeout(BUNDLE_WAIT, bundles.until_published(namespace)).await;
        published.map_err(|_| Obstacle::NoBundle)?;
        let ((own_name, port), chain) = (&*config.server, (self.serving_chain)());
        let address = self.routing.service.cluster_ip(*port);
        if address.is_none() && config.service.is_some() {
            return Err(Obstacle::Resolver);
        }
        let mut names = address
            .iter()
            .map(|_| APISERVER_NAME)
            .chain([own_name.as_str()]);
        let host = names
            .find(|it| bundles.trusts(&chain, it))
            .ok_or(Obstacle::Certificate)?;
        if host != APISERVER_NAME
            && address.is_some()
            && self.services.rules.get().config().allows_fallback()
        {
            static WARNED: Once = Once::new();
            WARNED.call_once(|| tracing::warn!("routed pods cannot fall back to the apiserver: the serving certificate lacks the name {APISERVER_NAME}"));
        }
        Ok(Target {
            host: host.to_owned(),
            port: *port,
            address,
        })
    }
}
