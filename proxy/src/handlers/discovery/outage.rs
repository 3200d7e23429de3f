//! The documents that `cache.staleIfError` answers with.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::{HeaderMap, HeaderValue};

use super::cache::{DiscoveryCache, DiscoveryDocument, DiscoveryKey, SETTLE};
use crate::resource::StoreEntry;
use crate::upstream::{Credentials, Form, JSON};

const AGGREGATED: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList";
const POLL: Duration = Duration::from_secs(1);

impl DiscoveryCache {
    /// Until when `document` is known to have been current. Its CRDs and APIServices vouch for it
    /// with their own proofs, unless it `needs_proof` and one of them has changed since.
    pub(super) fn proven_at(&self, document: &DiscoveryDocument, needs_proof: bool) -> Instant {
        let confirmed = *document.confirmed.lock();
        let vouched = |entry: Arc<StoreEntry>| {
            let view = entry.view();
            let serving = view.serving(Form::Metadata)?;
            (!needs_proof || confirmed > serving.changed_at + SETTLE).then_some(serving.proof.began)
        };
        let both = vouched(self.registry.definitions()).min(vouched(self.registry.api_services()));
        both.map_or(confirmed, |it| it.max(confirmed))
    }

    /// The document of `key`, or else one that was fetched for a single media type which it accepts.
    pub(super) async fn acceptable(&self, key: DiscoveryKey) -> Option<Arc<DiscoveryDocument>> {
        let accept = key
            .accept
            .as_ref()
            .map_or(Ok(JSON), HeaderValue::to_str)
            .ok()?;
        let offers = accept.split(',').map(|it| it.trim().replace("*/*", JSON));
        let others = offers.map(|it| DiscoveryKey {
            accept: it.try_into().ok(),
            ..key.clone()
        });
        let keys: Vec<_> = std::iter::once(key.clone()).chain(others.take(8)).collect();
        for key in keys {
            if let Some(document) = self.document(&key).await {
                return Some(document);
            }
        }
        None
    }

    /// Holds what a client asks for at its start, which it may have last done before this replica's.
    /// Runs for ever.
    pub async fn renew_for_outage(self: Arc<Self>) {
        let (registry, mut failed_at) = (&self.registry, None::<Instant>);
        loop {
            tokio::time::sleep(POLL).await;
            let interval = registry.services.renewal_interval();
            let Some(interval) =
                interval.filter(|it| failed_at.is_none_or(|at| at.elapsed() > *it))
            else {
                continue;
            };
            let stores = registry
                .entries()
                .into_iter()
                .filter(|it| it.view().serving.is_some());
            let groups = stores.map(|it| {
                (
                    it.key.resource.api_path(),
                    JSON,
                    !it.key.resource.is_built_in(),
                )
            });
            let roots = [
                ("/version", JSON, false),
                ("/api", AGGREGATED, false),
                ("/apis", AGGREGATED, true),
            ];
            let wanted: BTreeSet<_> = groups
                .chain(roots.map(|it| (it.0.to_owned(), it.1, it.2)))
                .collect();
            for (target, accept, needs_proof) in wanted {
                let (accept, forwarded_for) = (Some(HeaderValue::from_static(accept)), None);
                let key = DiscoveryKey {
                    target,
                    accept,
                    forwarded_for,
                };
                let kept = self.document(&key).await;
                // The proofs that vouch for it are renewed after one interval.
                let is_due = |it: &Arc<_>| self.proven_at(it, needs_proof).elapsed() > 2 * interval;
                if kept.as_ref().is_none_or(is_due)
                    && (self
                        .fetch_document(&key, kept, Credentials::OWN, HeaderMap::new())
                        .await)
                        .is_err()
                {
                    failed_at = Some(Instant::now());
                }
            }
        }
    }
}
