//! Showing that a resource lives in this etcd, before anything is proven from it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::ensure;
use etcd_client::{Client, GetOptions, KeyValue};
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::time::timeout;

use super::Etcd;
use super::members::{self, TIMEOUT};
use super::revisions::folder_of;
use crate::request::{Query, Resource};
use crate::upstream::{Collection, Form, Upstream};

/// A check that came to no verdict is repeated after this long.
const RECHECK: Duration = Duration::from_secs(2);
/// How the apiserver begins a value that it has encrypted.
const ENCRYPTED: &[u8] = b"k8s:enc:";

/// What has been shown about where one resource lives.
#[derive(Default)]
pub struct Location(Mutex<Option<Finding>>);

enum Finding {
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
    pub folder: Arc<str>,
}

impl Location {
    pub fn withdraw(&self) {
        self.0.lock().take_if(|it| matches!(it, Finding::Here(_)));
    }

    pub(super) fn verified(&self, epoch: u64) -> Option<Verified> {
        match &*self.0.lock() {
            Some(Finding::Here(verified)) if verified.epoch == epoch => Some(verified.clone()),
            _ => None,
        }
    }

    fn is_ruled_out(&self, current_epoch: u64) -> bool {
        match &*self.0.lock() {
            Some(Finding::Elsewhere { epoch }) => *epoch == current_epoch,
            Some(Finding::Undecided { at }) => at.elapsed() < RECHECK,
            Some(Finding::Here(_)) | None => false,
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
    /// False if the resource is known not to be in this etcd, or etcd does not answer.
    pub fn may_hold(&self, location: &Location) -> bool {
        let revisions = self.revisions.borrow();
        !revisions.members.is_empty() && !location.is_ruled_out(revisions.epoch)
    }

    /// Tries to show that `resource` lives in this etcd, unless that is settled.
    pub(super) async fn locate(
        &self,
        upstream: &Upstream,
        resource: &Resource,
        location: &Location,
    ) -> Option<Verified> {
        let epoch = self.revisions.borrow().epoch;
        if let Some(verified) = location.verified(epoch) {
            return Some(verified);
        }
        let (client, epoch) = self
            .connection()
            .filter(|it| !location.is_ruled_out(it.1))?;
        let check = async {
            // Any folder of any etcd may be empty, so a namespace then shows the right cluster and prefix.
            let namespaces = Resource::namespaces();
            let has_object = self.has_first(&client, upstream, resource).await?
                || self.has_first(&client, upstream, &namespaces).await?;
            ensure!(has_object, "there is no namespace");
            Ok(())
        };
        let checked = Box::pin(timeout(TIMEOUT, check)).await;
        let name = format!("{}/{}", resource.name(), resource.version());
        *location.0.lock() = Some(match checked.unwrap_or_else(|late| Err(late.into())) {
            Ok(()) => Finding::Here(Verified {
                epoch,
                folder: folder_of(resource).into(),
            }),
            Err(error) if error.is::<Elsewhere>() => {
                tracing::warn!("not trusting etcd for {name}: {error}");
                Finding::Elsewhere { epoch }
            }
            Err(error) => {
                tracing::debug!("not yet trusting etcd for {name}: {error:#}");
                Finding::Undecided { at: Instant::now() }
            }
        });
        location.verified(epoch)
    }

    /// Whether `resource` has an object. Fails unless, at one revision, the apiserver and this etcd
    /// agree on which is the first.
    async fn has_first(
        &self,
        client: &Client,
        upstream: &Upstream,
        resource: &Resource,
    ) -> anyhow::Result<bool> {
        let outgoing =
            Collection::json(resource.clone()).request(Form::Metadata, &Query::new("limit=1"));
        let before = members::current(client).await?;
        let listed: Listed = upstream.fetch_own(outgoing).await?.success()?.json()?;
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
