//! Following two members of etcd at once, so that one slow member slows no proof.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use etcd_client::{
    Certificate, Client, ConnectOptions, GetOptions, Identity, TlsOptions, WatchOptions,
};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::Etcd;
use crate::freshness::EtcdArgs;
use crate::tasks::backoff::Backoff;

/// As long as the apiserver waits for its own cache. Giving all members up is costly: every store
/// must then be shown to live in etcd again, just when the cluster may be busiest.
pub(super) const TIMEOUT: Duration = Duration::from_secs(3);
/// Each is sent every write of the cluster.
const FOLLOWED: usize = 2;
/// The second member is asked too if the first has not answered by then.
const HEDGE_AFTER: Duration = Duration::from_millis(10);

pub(super) fn connect_options(args: &EtcdArgs) -> anyhow::Result<ConnectOptions> {
    let read = |flag: &str, path: &std::path::Path| {
        crate::config::files::read(path).with_context(|| format!("{flag} {}", path.display()))
    };
    let options = ConnectOptions::new()
        .with_connect_timeout(TIMEOUT)
        .with_keep_alive(Duration::from_secs(10), Duration::from_secs(5))
        .with_require_leader(true);
    let mut tls = None;
    if let Some(ca) = &args.etcd_cafile {
        let ca = Certificate::from_pem(read("--etcd-cafile", ca)?);
        tls = Some(TlsOptions::new().ca_certificate(ca));
    }
    if let (Some(certificate), Some(key)) = (&args.etcd_certfile, &args.etcd_keyfile) {
        let certificate = read("--etcd-certfile", certificate)?;
        let identity = Identity::from_pem(certificate, read("--etcd-keyfile", key)?);
        tls = Some(tls.unwrap_or_default().identity(identity));
    }
    Ok(match tls {
        Some(tls) => options.with_tls(tls),
        None => options,
    })
}

/// The cluster's ID and its revision now, by a linearizable read that returns no data.
async fn header(client: &Client) -> anyhow::Result<(u64, u64)> {
    let mut client = client.kv_client();
    let read = client.get("kubeveil", Some(GetOptions::new().with_count_only()));
    let reply = timeout(TIMEOUT, read).await??;
    let header = reply.header().context("no header")?;
    Ok((header.cluster_id(), header.revision().try_into()?))
}

pub(super) async fn current(client: &Client) -> anyhow::Result<u64> {
    Ok(header(client).await?.1)
}

impl Etcd {
    /// The epoch and the revision now, from the member that answers first.
    pub(super) async fn current(&self) -> Option<(u64, u64)> {
        let (members, epoch) = {
            let revisions = self.revisions.borrow();
            (revisions.members.clone(), revisions.epoch)
        };
        let mut reads = FuturesUnordered::new();
        for (rank, (address, client)) in members.iter().enumerate() {
            reads.push(async move {
                if rank > 0 {
                    sleep(HEDGE_AFTER).await;
                }
                Some((rank, address, current(client).await.ok()?))
            });
        }
        loop {
            let Some((rank, address, revision)) = reads.next().await? else {
                continue;
            };
            if rank > 0 {
                (self.revisions).send_modify(|it| it.members.sort_by_key(|it| it.0 != *address));
            }
            return Some((epoch, revision));
        }
    }
}

/// Runs for ever.
pub(super) async fn follow(etcd: Arc<Etcd>) {
    let mut servers = Vec::new();
    for server in &etcd.args.etcd_servers {
        servers.extend((!servers.contains(&server)).then_some(server));
    }
    let count = servers.len().min(FOLLOWED);
    let idle = Mutex::new(VecDeque::from(servers));
    let followers: Vec<_> = (0..count).map(|_| follow_one(&etcd, &idle)).collect();
    futures::future::join_all(followers).await;
}

/// Follows one member at a time, and the next idle one when that fails.
async fn follow_one(etcd: &Etcd, idle: &Mutex<VecDeque<&String>>) {
    let (mut backoff, mut was_up) = (Backoff::up_to(Duration::from_secs(3)), true);
    loop {
        let Some(address) = idle.lock().pop_front() else {
            return;
        };
        let error = tokio::select! {
            Err(error) = watch_member(etcd, address) => error,
            () = etcd.should_reconnect.notified() => anyhow::anyhow!("it does not answer in time"),
        };
        let mut is_up = false;
        etcd.revisions
            .send_modify(|it| is_up = it.members.extract_if(.., |it| it.0 == *address).count() > 0);
        if is_up {
            backoff.reset();
        }
        if is_up || was_up {
            let instead = if etcd.is_connected() {
                "another member"
            } else {
                "the API"
            };
            tracing::warn!("proving freshness from {instead}; etcd at {address}: {error:#}");
        }
        was_up = false;
        idle.lock().push_back(address);
        backoff.pause().await;
    }
}

async fn watch_member(etcd: &Etcd, address: &str) -> anyhow::Result<Infallible> {
    let revisions = &etcd.revisions;
    // The files are read for each connection, so rotated ones are taken up.
    let client = Client::connect([address], Some(connect_options(&etcd.args)?)).await?;
    let seen_before = revisions.borrow().seen;
    let (cluster, revision) = header(&client).await?;
    let mut joined = None;
    revisions.send_modify(|it| {
        // What answers after a gap may be a restored cluster, so nothing from before is kept.
        if it.members.is_empty() || (cluster == it.cluster && revision < seen_before) {
            it.restart(cluster, revision);
        }
        if cluster == it.cluster {
            it.members.push((address.to_owned(), client.clone()));
            joined = Some((it.epoch, it.seen));
        }
    });
    let (epoch, after) = joined.context("it belongs to another cluster than the other members")?;
    // All keys, spelled out: kine takes etcd's short form of that range literally.
    let options = (WatchOptions::new().with_range([0xff; 16]).with_fragment())
        .with_start_revision(i64::try_from(after)? + 1);
    let mut watcher = client.watch_client().max_decoding_message_size(64 << 20);
    let mut stream = timeout(TIMEOUT, watcher.watch("\0", Some(options))).await??;
    tracing::info!("proving freshness from etcd at {address}");
    // Values arrive with the keys, Secrets included. They are dropped here, unread.
    while let Some(response) = stream.message().await? {
        ensure!(
            !response.canceled(),
            "it ended the watch: {}",
            response.cancel_reason()
        );
        ensure!(
            revisions.borrow().epoch == epoch,
            "another member has gone back in time"
        );
        revisions.send_modify(|it| {
            for change in response.events().iter().filter_map(|event| event.kv()) {
                let key = change.key().strip_prefix(etcd.prefix.as_bytes());
                it.record(key, change.mod_revision().cast_unsigned());
            }
        });
        ensure!(
            !revisions.borrow().holds_foreign_keys(),
            "it holds foreign keys"
        );
    }
    bail!("it closed the watch")
}
