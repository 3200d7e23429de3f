//! `/route`: new pods of a labelled namespace call the proxy.

use std::time::Duration;

use kubeveil_filters::route::{self, LABEL};

use super::{AdmissionRequest, Result, Verdict, WebhookHandler};
use crate::upstream::Flow;

/// How long the first pod of a namespace waits for the bundle.
const BUNDLE_WAIT: Duration = Duration::from_secs(2);
const NO_BUNDLE: &str =
    "kubeveil did not route this pod, because its namespace has no kubeveil-root-ca.crt yet";

impl WebhookHandler {
    pub(super) async fn route(&self, request: &AdmissionRequest) -> Result<Verdict> {
        let (rules, namespace) = (self.services.rules.get(), &request.namespace);
        let Some(config) = &rules.config().route else {
            return Ok(Verdict::Unchanged);
        };
        if request.resource().name() != "pods"
            || namespace.is_empty()
            || route::is_exempt(&request.object, config)
        {
            return Ok(Verdict::Unchanged);
        }
        if !self.bundles.is_ready(namespace) {
            if !self.is_labelled(namespace).await? {
                return Ok(Verdict::Unchanged);
            }
            if tokio::time::timeout(BUNDLE_WAIT, self.bundles.until_published(namespace))
                .await
                .is_err()
            {
                self.services.metrics.count_filter("route", "no-bundle");
                return Ok(Verdict::Warned(NO_BUNDLE));
            }
        }
        let mut pod = request.object.clone();
        route::apply(&mut pod, config);
        if pod != request.object {
            self.services.metrics.count_filter("route", "routed");
        }
        Ok(Verdict::Changed(pod))
    }

    async fn is_labelled(&self, namespace: &str) -> Result<bool> {
        let _seat = self.services.upstream.queue.enter(Flow::Admission).await;
        let found = crate::namespaces::fetch(&self.registry, namespace).await?;
        Ok(found.is_some_and(|it| it.stored_label(LABEL) == Some("true")))
    }
}
