//! Showing that a resource lives in this etcd, before anything is proven from it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use etcd_client::{Client, GetOptions, KeyValue};
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::time::timeout;

use super::Etcd;
use super::members::{self, TIMEOUT};
use super::revisions::folder_of;
use crate::cacher::freshness::api;
use crate::cacher::{CachedResource, Selection, StoreKey};
use crate::request::{Query, Resource};
use crate::tasks::batch::Batch;

/// A check that came to no verdict is repeated after this long.
const RECHECK: Duration = Duration::from_secs(2);
/// How long a read waits for a check before it turns to the API.
const CHECK_TIMEOUT: Duration = Duration::from_millis(30);
/// How the apiserver begins a value that it has encrypted.
const ENCRYPTED: &[u8] = b"k8s:enc:";

/// What has been shown about where one store's resource lives.
#[derive(Default)]
pub struct Trust {
    location: Mutex<Location>,
    checks: Batch<()>,
}

#[derive(Default)]
enum Location {
    #[default]
    None,
    Here(Verified),
    /// Final for this epoch: two etcds pass the same revision sooner or later, and looking again
    /// and again would find that moment.
    Elsewhere {
        epoch: u64,
    },
    Undecided {
        at: Instant,
    },
}

#[derive(Clone)]
pub(super) struct Verified {
    pub epoch: u64,
    /// Where the watch of that epoch began.
    pub start: u64,
    pub folder: Arc<str>,
}

impl Trust {
    pub(super) fn withdraw(&self) {
        *self.location.lock() = Location::None;
    }

    pub(super) fn verified(&self, epoch: u64) -> Option<Verified> {
        match &*self.location.lock() {
            Location::Here(verified) if verified.epoch == epoch => Some(verified.clone()),
            _ => None,
        }
    }

    fn needs_check(&self, now: u64) -> bool {
        match &*self.location.lock() {
            Location::None => true,
            Location::Here(Verified { epoch, .. }) | Location::Elsewhere { epoch } => *epoch != now,
            Location::Undecided { at } => at.elapsed() > RECHECK,
        }
    }
}

/// Evidence that a resource is not in this etcd.
#[derive(Debug, thiserror::Error)]
enum Elsewhere {
    #[error("the apiserver keeps it in another etcd")]
    Revision,
    #[error("what etcd has under {0} is not what the apiserver has; check --etcd-prefix")]
    Objects(String),
}

/// The head of a list of metadata.
#[derive(Deserialize)]
struct Listed {
    metadata: Metadata,
    items: Option<Vec<Item>>,
}

#[derive(Deserialize)]
struct Item {
    metadata: Metadata,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    uid: String,
    resource_version: String,
}

impl Metadata {
    fn describes(&self, stored: &KeyValue) -> bool {
        let value = stored.value();
        stored.mod_revision().to_string() == self.resource_version
            && (value.starts_with(ENCRYPTED)
                || memchr::memmem::find(value, self.uid.as_bytes()).is_some())
    }
}

impl Etcd {
    pub(super) async fn trust(self: &Arc<Self>, cached: &Arc<CachedResource>) -> Option<Verified> {
        let trust = &cached.proofs.etcd;
        let epoch = {
            let revisions = self.revisions.borrow();
            (!revisions.members.is_empty()).then_some(revisions.epoch)?
        };
        if trust.needs_check(epoch) {
            let _ = Box::pin(timeout(CHECK_TIMEOUT, self.verify_storage(cached))).await;
        }
        trust.verified(epoch)
    }

    /// False if the store's resource is known not to be in this etcd, or etcd does not answer.
    pub(in crate::cacher) fn may_hold(&self, cached: &CachedResource) -> bool {
        let (trust, revisions) = (&cached.proofs.etcd, self.revisions.borrow());
        !revisions.members.is_empty()
            && (trust.needs_check(revisions.epoch)
                || matches!(*trust.location.lock(), Location::Here(_)))
    }

    /// Tries to show that the store's resource lives in this etcd, unless that is settled.
    pub async fn verify_storage(self: &Arc<Self>, cached: &Arc<CachedResource>) {
        let shared = (self.clone(), cached.clone());
        let fetch = move || {
            let (etcd, cached) = shared.clone();
            async move {
                let trust = &cached.proofs.etcd;
                let (client, epoch) = etcd.connection().filter(|it| trust.needs_check(it.1))?;
                let checked = cached.unless_feed_breaks(etcd.check(&client, &cached));
                let location = match checked.await? {
                    Ok(start) => Location::Here(Verified {
                        epoch,
                        start,
                        folder: folder_of(&cached.key.resource).into(),
                    }),
                    Err(error) if error.is::<Elsewhere>() => {
                        tracing::warn!("not trusting etcd for {}: {error}", cached.key);
                        Location::Elsewhere { epoch }
                    }
                    Err(error) => {
                        tracing::debug!("not yet trusting etcd for {}: {error:#}", cached.key);
                        Location::Undecided { at: Instant::now() }
                    }
                };
                *trust.location.lock() = location;
                Some(())
            }
        };
        cached.proofs.etcd.checks.join(&cached.tasks, fetch).await;
    }

    /// Returns where the watch of etcd began.
    async fn check(&self, client: &Client, cached: &Arc<CachedResource>) -> anyhow::Result<u64> {
        let start = self.revisions.borrow().start;
        // Any folder of any etcd may be empty, so a namespace then shows the right cluster and prefix.
        if !self.has_first(client, cached, &cached.key.resource).await? {
            let has_namespace = self
                .has_first(client, cached, &Resource::namespaces())
                .await?;
            ensure!(has_namespace, "there is no namespace");
        }
        // The watch says nothing of the time before it began, so the store must be known past that.
        if cached.known_at(start).is_none() {
            let compared = api::compare(cached, &Selection::default()).await;
            compared.context("the store is older than the watch of etcd")?;
        }
        Ok(start)
    }

    /// Whether `resource` has an object. Fails unless, at one revision, the apiserver and this etcd
    /// agree on which is the first.
    async fn has_first(
        &self,
        client: &Client,
        cached: &CachedResource,
        resource: &Resource,
    ) -> anyhow::Result<bool> {
        let outgoing = StoreKey::metadata(resource.clone()).request("", &Query::new("limit=1"));
        let before = members::current(client).await?;
        let listed: Listed = cached
            .upstream
            .fetch_own(outgoing)
            .await?
            .success()?
            .json()?;
        let after = members::current(client).await?;
        let version: u64 = listed.metadata.resource_version.parse()?;
        ensure!((before..=after).contains(&version), Elsewhere::Revision);

        let folder = format!("{}{}/", self.prefix, folder_of(resource));
        let options =
            (GetOptions::new().with_prefix().with_limit(1)).with_revision(version.try_into()?);
        let mut keys = client.kv_client();
        let stored = timeout(TIMEOUT, keys.get(&*folder, Some(options))).await??;
        match (listed.items.iter().flatten().next(), stored.kvs().first()) {
            (None, None) => Ok(false),
            (Some(item), Some(stored)) if item.metadata.describes(stored) => Ok(true),
            _ => Err(Elsewhere::Objects(folder).into()),
        }
    }
}
