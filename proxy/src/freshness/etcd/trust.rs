//! Showing that a resource lives in this etcd, before anything is proven from it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::ensure;
use etcd_client::{Client, GetOptions};
use parking_lot::Mutex;
use tokio::time::timeout;

use super::Etcd;
use super::revisions::{self, TIMEOUT, folder_of};
use crate::freshness::api;
use crate::freshness::batch::Batch;
use crate::proxy::Proxy;
use crate::stores::{self, Cached};

/// A resource that could not be shown to live in etcd is looked at again after this long.
const RECHECK: Duration = Duration::from_secs(2);
/// How long a read waits for that look before it turns to the API.
const CHECK_PATIENCE: Duration = Duration::from_millis(30);

/// What has been shown about where one store's resource lives.
#[derive(Default)]
pub struct Trust {
    pub(super) shown: Mutex<Option<Shown>>,
    failed: Mutex<Option<Instant>>,
    checks: Batch<()>,
}

#[derive(Clone)]
pub(super) struct Shown {
    pub epoch: u64,
    pub folder: Arc<str>,
}

impl Etcd {
    pub(super) async fn trust(
        self: &Arc<Self>,
        proxy: &Arc<Proxy>,
        cached: &Arc<Cached>,
    ) -> Option<Shown> {
        let trust = &cached.proofs.etcd;
        let epoch = {
            let revisions = self.revisions.borrow();
            revisions.client.is_some().then_some(revisions.epoch)?
        };
        let shown = || trust.shown.lock().clone().filter(|it| it.epoch == epoch);
        if let Some(shown) = shown() {
            return Some(shown);
        }
        Box::pin(timeout(CHECK_PATIENCE, self.look_at(proxy, cached)))
            .await
            .ok()?;
        shown()
    }

    /// Tries to show that the store's resource lives in this etcd, unless that has just failed.
    pub async fn look_at(self: &Arc<Self>, proxy: &Arc<Proxy>, cached: &Arc<Cached>) {
        let shared = (self.clone(), proxy.clone(), cached.clone());
        let ask = move || {
            let (etcd, proxy, cached) = shared.clone();
            async move {
                let trust = &cached.proofs.etcd;
                let (client, epoch) = etcd.connection()?;
                if trust.failed.lock().is_some_and(|at| at.elapsed() < RECHECK)
                    || trust
                        .shown
                        .lock()
                        .as_ref()
                        .is_some_and(|it| it.epoch == epoch)
                {
                    return None;
                }
                let folder = folder_of(&cached.key.resource).into();
                match etcd.check(&client, &proxy, &cached).await {
                    Ok(()) => *trust.shown.lock() = Some(Shown { epoch, folder }),
                    Err(error) if trust.failed.lock().replace(Instant::now()).is_none() => {
                        tracing::info!("not trusting etcd for {}: {error:#}", cached.key);
                    }
                    Err(_) => {}
                }
                Some(())
            }
        };
        cached.proofs.etcd.checks.join(ask).await;
    }

    async fn check(
        &self,
        client: &Client,
        proxy: &Arc<Proxy>,
        cached: &Arc<Cached>,
    ) -> anyhow::Result<()> {
        // The resource's storage counts revisions in step with this etcd. Another cluster does not.
        let (resource, store) = (&cached.key.resource, &cached.store);
        let before = revisions::current(client).await?;
        let probed =
            stores::probe(&proxy.upstream, resource, cached.description.is_namespaced).await?;
        let after = revisions::current(client).await?;
        ensure!(
            (before..=after).contains(&probed),
            "the apiserver keeps it in another etcd"
        );

        // One of its objects is where it should be. With none, the prefix at least is the right one.
        let folder = format!("{}{}/", self.prefix, folder_of(resource));
        let snapshot = store.snapshot();
        match snapshot.iter().min_by_key(|object| object.version()) {
            Some(object) => {
                let found = first_key(client, format!("{folder}{}", object.key()), false).await?;
                ensure!(
                    found >= Some(object.version()),
                    "its objects are not under {folder}"
                );
            }
            None => {
                let known = format!("{}namespaces/default", self.prefix);
                ensure!(
                    first_key(client, known, false).await?.is_some(),
                    "the prefix is wrong"
                );
                ensure!(
                    first_key(client, folder, true).await?.is_none(),
                    "the store lags"
                );
            }
        }

        // The watch says nothing of the time before it began, so the store must be past that.
        let start = self.revisions.borrow().start;
        if store.position() < start {
            self.catch_up(client, proxy, cached, start).await?;
        }
        Ok(())
    }

    /// Brings a quiet store's position up to `start`.
    async fn catch_up(
        &self,
        client: &Client,
        proxy: &Arc<Proxy>,
        cached: &Arc<Cached>,
        start: u64,
    ) -> anyhow::Result<()> {
        let store = &cached.store;
        let from = store.position();
        match timeout(TIMEOUT * 3, self.first_change(client, cached, from, start)).await {
            Ok(Ok(None)) => store.advance(start),
            Ok(Ok(Some(change))) => store.advance(change - 1),
            // Compacted since: the apiserver's cache may still know.
            _ => drop(api::fetch_bookmark(proxy, cached).await),
        }
        ensure!(
            store.position() >= start,
            "the store is older than the watch of etcd"
        );
        Ok(())
    }

    /// The first change of the store's resource in `from + 1 ..= to`, from a replay of etcd.
    async fn first_change(
        &self,
        client: &Client,
        cached: &Cached,
        from: u64,
        to: u64,
    ) -> anyhow::Result<Option<u64>> {
        let folder = format!("{}{}/", self.prefix, folder_of(&cached.key.resource));
        let mut stream = revisions::watch_all(client, from).await?;
        while let Some(response) = stream.message().await? {
            ensure!(!response.canceled(), "compacted");
            for change in response.events().iter().filter_map(|event| event.kv()) {
                let revision = change.mod_revision().cast_unsigned();
                if revision <= to && change.key().starts_with(folder.as_bytes()) {
                    return Ok(Some(revision));
                }
                if revision >= to {
                    return Ok(None);
                }
            }
        }
        anyhow::bail!("etcd closed the watch")
    }
}

/// The revision of `key`, or of the first key that begins with it.
async fn first_key(client: &Client, key: String, is_prefix: bool) -> anyhow::Result<Option<u64>> {
    let options = GetOptions::new().with_keys_only().with_limit(1);
    let options = if is_prefix {
        options.with_prefix()
    } else {
        options
    };
    let reply = timeout(TIMEOUT, client.kv_client().get(key, Some(options))).await??;
    Ok((reply.kvs().first()).map(|found| found.mod_revision().cast_unsigned()))
}
