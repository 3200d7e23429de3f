//! The proof from etcd: read its revision, and learn from a watch whether the resource changed.

mod location;
mod members;
mod revisions;

use std::sync::Arc;

use anyhow::ensure;
use etcd_client::Client;
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

use super::{EtcdArgs, Revision};
use crate::request::Resource;
use crate::tasks::Tasks;
use crate::tasks::batch::Batch;
use crate::upstream::Upstream;
pub use location::Location;
use members::TIMEOUT;
use revisions::Revisions;

pub struct Etcd {
    args: EtcdArgs,
    /// With a slash at both ends.
    prefix: String,
    revisions: watch::Sender<Revisions>,
    /// The epoch, and the revision that was read in it.
    reads: Batch<(u64, u64)>,
    should_reconnect: Notify,
    tasks: Tasks,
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
            tasks: tasks.clone(),
        });
        tasks.keep_running("etcd-watch", etcd.clone(), members::follow);
        Ok(etcd)
    }

    /// `None` unless `resource` is shown to live in this etcd, and that answers.
    pub async fn revision(
        self: &Arc<Self>,
        upstream: &Upstream,
        resource: &Resource,
        location: &Location,
    ) -> Option<Revision> {
        let verified = self.locate(upstream, resource, location).await?;
        let (epoch, current) = self.read().await?;
        let revisions = self.revisions.borrow();
        let changed = revisions.last_change(&verified.folder);
        (epoch == verified.epoch && epoch == revisions.epoch).then(|| Revision {
            current,
            seen: revisions.seen,
            unchanged_since: changed.unwrap_or(revisions.start),
            has_changed: changed.is_some(),
        })
    }

    pub fn is_connected(&self) -> bool {
        !self.revisions.borrow().members.is_empty()
    }

    /// The last change that the watch has shown of a resource.
    pub fn last_change(&self, location: &Location) -> Option<u64> {
        let revisions = self.revisions.borrow();
        revisions.last_change(&location.verified(revisions.epoch)?.folder)
    }

    /// The current revision, once the watch has seen it.
    async fn read(self: &Arc<Self>) -> Option<(u64, u64)> {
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
        self.reads.join(&self.tasks, fetch).await
    }

    fn connection(&self) -> Option<(Client, u64)> {
        let revisions = self.revisions.borrow();
        Some((revisions.members.first()?.1.clone(), revisions.epoch))
    }
}
