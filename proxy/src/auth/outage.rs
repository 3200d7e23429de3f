//! Getting beforehand the decisions that `cache.staleIfError` needs, since none can be had in an outage.

use std::time::Duration;

use super::authenticator::Standing;
use super::identity::{Identity, UserInfo, Verification};
use super::reviews::OnFailure;
use super::{Attributes, Authorizer, Caller, ClientCertificate, Fingerprint, KEEP};
use crate::request::Resource;

/// What a client may ask before it reads the group and version at `api_path`.
fn discovery_of(api_path: &str) -> [Attributes<'_>; 4] {
    ["/version", "/api", "/apis", api_path].map(Attributes::of_path)
}

impl Authorizer {
    /// With `cache.staleIfError`, keeps current what all callers' stale answers rest on.
    pub(super) async fn renew_for_outage(&self) {
        let registry = &self.decisions.registry;
        loop {
            if let Some(interval) = registry.services.renewal_interval() {
                let accounts = &self.authenticator.service_accounts;
                accounts.keep_for_outage(registry, interval).await;
                self.decisions.sharing.chain_within(interval).await;
                // In a pod, the proxy's own token has the issuer of all others. So a replica comes
                // to trust that even if nobody calls it.
                let mut own = registry.services.upstream.own_headers();
                let (none, address) = (&ClientCertificate::Absent, Fingerprint::default());
                drop(
                    self.authenticator
                        .authenticate(none, address, &mut own)
                        .await,
                );
                self.preauthorize().await;
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    /// With `cache.staleIfError`, gets the decisions that the caller of an allowed read would need
    /// to make it again in an outage. One who watches reads discovery and lists when it restarts.
    pub(super) async fn keep_for_outage(&self, caller: &Caller, read: &Attributes<'_>) {
        let services = &self.decisions.registry.services;
        if let Some(stale_if_error) = services.stale_if_error()
            && let Some(interval) = services.renewal_interval()
        {
            Box::pin(self.review_for_outage(caller, read, [interval.max(KEEP), stale_if_error]))
                .await;
        }
    }

    async fn review_for_outage(
        &self,
        caller: &Caller,
        read: &Attributes<'_>,
        ages @ [_, stale_if_error]: [Duration; 2],
    ) {
        let standing =
            (self.authenticator).standing(caller, &self.decisions.registry, stale_if_error);
        if caller.impersonator.is_some() || matches!(standing, Standing::Invalid) {
            return;
        }
        let list = (read.verb == "watch").then_some(Attributes {
            verb: "list",
            ..*read
        });
        // Unless they serve all of its user's tokens for good, these are not worth a review each.
        let is_shared = matches!(standing, Standing::Verified)
            && self.decisions.sharing.last_chain().lets_rbac_decide();
        let api_path = (list.filter(|_| is_shared))
            .map(|it| Resource::new(it.group, it.version, "").api_path());
        let discovery = api_path.as_deref().map(discovery_of).into_iter().flatten();
        let reads: Vec<_> = [*read].into_iter().chain(list).chain(discovery).collect();
        for read in reads {
            let is_at_hand = || self.decisions.outlasts_outage(caller, &read, ages);
            if is_at_hand().await {
                continue;
            }
            self.decisions.forget_recorded(caller, &read).await;
            if let Ok(false) =
                Box::pin(self.review(caller, &read, OnFailure::GoOn, is_at_hand)).await
            {
                self.denials
                    .insert((caller.fingerprint, read.fingerprint()), ())
                    .await;
            }
        }
    }

    /// Asks what the accounts in `cache.preauthorize` may read of the preloaded resources. A client
    /// that restarts in an outage may come to a replica that it has never called.
    async fn preauthorize(&self) {
        let (decisions, registry) = (&self.decisions, &self.decisions.registry);
        let (rules, resources) = (registry.services.rules.get(), registry.preloaded());
        let api_paths: Vec<_> = resources.iter().map(Resource::api_path).collect();
        let mut reads: Vec<_> = api_paths.iter().flat_map(|it| discovery_of(it)).collect();
        for resource in &resources {
            let read = |verb, name| Attributes {
                verb,
                group: resource.group(),
                version: resource.version(),
                resource: resource.plural(),
                name,
                ..Attributes::default()
            };
            reads.extend([read("list", ""), read("watch", "")]);
            reads.extend(read("get", "any").scopes());
        }
        for account in &rules.config().cache.preauthorize {
            let (namespace, name) = &**account;
            let user = UserInfo::of_service_account(namespace, name);
            let identity = Identity::new(user, Verification::Review);
            for read in &reads {
                let key = (identity.subject, read.fingerprint());
                if !self.denials.contains_key(&key) && !decisions.review_user(&identity, read).await
                {
                    self.denials.insert(key, ()).await;
                }
            }
        }
    }
}
