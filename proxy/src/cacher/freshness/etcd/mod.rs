//! The proof from etcd: read its revision, and learn from a watch whether the resource changed.

mod members;
mod revisions;
mod trust;

use std::sync::Arc;

use anyhow::ensure;
use etcd_client::Client;
use kubeveil_cache::Snapshot;
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

use super::EtcdArgs;
use crate::cacher::CachedResource;
use crate::tasks::Tasks;
use crate::tasks::batch::Batch;
use members::TIMEOUT;
use revisions::Revisions;
pub(super) use trust::Trust;

pub struct Etcd {
    args: EtcdArgs,
    /// With a slash at both ends.
    prefix: String,
    revisions: watch::Sender<Revisions>,
    /// The epoch, and the revision that was read in it.
    reads: Batch<(u64, u64)>,
    should_reconnect: Notify,
}

impl Etcd {
    pub fn start(args: EtcdArgs, tasks: &Tasks) -> anyhow::Result<Arc<Self>> {
        members::connect_options(&args)?;
        for server in &args.etcd_servers {
            let is_url = server
                .parse::<http::Uri>()
                .is_ok_and(|it| it.host().is_some());
            ensure!(
                is_url,
                "--etcd-servers: {server:?} is no URL such as https://127.0.0.1:2379"
            );
        }
        let etcd = Arc::new(Self {
            prefix: format!("/{}/", args.etcd_prefix.trim_matches('/')).replace("//", "/"),
            args,
            revisions: watch::Sender::default(),
            reads: Batch::default(),
            should_reconnect: Notify::new(),
        });
        tasks.keep_running("etcd-watch", etcd.clone(), members::follow);
        Ok(etcd)
    }

    /// A snapshot with every write that finished before this call.
    pub(super) async fn prove(
        self: &Arc<Self>,
        cached: &Arc<CachedResource>,
    ) -> Option<Arc<Snapshot>> {
        let verified = self.trust(cached).await?;
        let store = &cached.store;
        let (position, last_known) = (store.position(), store.last_change());
        let (_, revision) = self
            .read(&cached.tasks)
            .await
            .filter(|it| it.0 == verified.epoch)?;
        let (seen, changed) = {
            let it = self.revisions.borrow();
            if it.epoch != verified.epoch {
                return None;
            }
            // The watch says nothing of the time before it began.
            (it.seen, it.last_change(&verified.folder))
        };
        let last = changed.unwrap_or(verified.start);
        // The store knows something that this etcd does not: it is not where the resource lives.
        if position > revision || last_known > last {
            tracing::warn!(
                "etcd no longer agrees with the apiserver about {}",
                cached.key
            );
            cached.proofs.etcd.withdraw();
            cached.mark_unverified();
            return None;
        }
        if store.position() < last {
            if let Some(compared) = cached.known_at(last) {
                // Not the store's position: an object may have come and gone before `last`.
                let version = seen.max(compared.version());
                return Some(Arc::new(Snapshot::clone(&compared).at_version(version)));
            }
            if changed.is_none() {
                // No event will bring it there, so it needs another comparison.
                cached.proofs.etcd.withdraw();
                return None;
            }
            let delivered = Box::pin(timeout(TIMEOUT, store.reached(last))).await;
            delivered.map_err(|_| cached.report_lag()).ok()?;
        }
        store.advance(seen);
        Some(store.snapshot())
    }

    pub fn is_connected(&self) -> bool {
        !self.revisions.borrow().members.is_empty()
    }

    /// Tells a store of the last change that etcd has shown for it, to measure its lag by.
    pub fn note_lag(&self, cached: &CachedResource) {
        let epoch = self.revisions.borrow().epoch;
        let last = cached
            .proofs
            .etcd
            .verified(epoch)
            .and_then(|verified| self.revisions.borrow().last_change(&verified.folder));
        if let Some(version) = last {
            cached.expect_change(version);
        }
    }

    /// The current revision, once the watch has seen it.
    async fn read(self: &Arc<Self>, tasks: &Tasks) -> Option<(u64, u64)> {
        let etcd = self.clone();
        let fetch = move || {
            let etcd = etcd.clone();
            async move {
                let mut revisions = etcd.revisions.subscribe();
                let read = async {
                    let (epoch, revision) = etcd.current().await?;
                    let seen = revisions.wait_for(|it| it.seen >= revision || it.epoch != epoch);
                    timeout(TIMEOUT, seen).await.ok().map(|_| (epoch, revision))
                };
                etcd.is_connected().then_some(())?;
                let read = read.await;
                if read.is_none() {
                    etcd.should_reconnect.notify_waiters();
                }
                read
            }
        };
        self.reads.join(tasks, fetch).await
    }

    fn connection(&self) -> Option<(Client, u64)> {
        let revisions = self.revisions.borrow();
        Some((revisions.members.first()?.1.clone(), revisions.epoch))
    }
}
