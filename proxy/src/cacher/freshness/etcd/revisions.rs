//! Which revision last changed each resource, from one watch of all of etcd.
//!
//! Every revision changes some key, so such a watch sees them all. It needs no progress
//! notifications, which older etcd versions can send ahead of events.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use etcd_client::{
    Certificate, Client, ConnectOptions, GetOptions, Identity, TlsOptions, WatchOptions,
    WatchStream,
};
use tokio::sync::watch;

use crate::base::backoff::Backoff;
use crate::base::request::Resource;
use crate::cacher::freshness::EtcdArgs;

/// Far more than there are resources; it bounds what foreign keys under the prefix can cost.
const MAX_FOLDERS: usize = 20_000;
/// As long as the apiserver waits for its own cache. Giving a member up is costly: every store must
/// then be shown to live in etcd again, just when the cluster may be busiest.
pub(super) const TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(super) struct Revisions {
    /// The connection whose watch is up.
    pub client: Option<Client>,
    /// Raised whenever the watch starts afresh. What was shown of etcd before then is void.
    pub epoch: u64,
    /// The watch has seen every revision after `start`, up to `seen`.
    pub start: u64,
    pub seen: u64,
    by_folder: HashMap<Vec<u8>, u64>,
}

impl Revisions {
    /// The last change in `folder` since the watch started.
    pub fn last_change(&self, folder: &str) -> Option<u64> {
        self.by_folder.get(folder.as_bytes()).copied()
    }

    fn record(&mut self, key: Option<&[u8]>, revision: u64) {
        self.seen = revision;
        let Some(folder) = key.map(folder_of_key) else {
            return;
        };
        match self.by_folder.get_mut(folder) {
            Some(last) => *last = revision,
            None => drop(self.by_folder.insert(folder.to_vec(), revision)),
        }
    }
}

/// Where the apiserver keeps `resource`, below its prefix.
pub(super) fn folder_of(resource: &Resource) -> String {
    let (group, plural) = (resource.group(), resource.plural());
    let folder = match (group, plural) {
        ("", "nodes") => "minions",
        ("", "services") => "services/specs",
        ("", "endpoints") => "services/endpoints",
        ("", "replicationcontrollers") => "controllers",
        ("networking.k8s.io" | "extensions", "ingresses") => "ingress",
        ("apiextensions.k8s.io" | "apiregistration.k8s.io", _) => {
            return format!("{group}/{plural}");
        }
        _ if resource.is_built_in() => plural,
        _ => return format!("{group}/{plural}"),
    };
    folder.to_owned()
}

fn folder_of_key(key: &[u8]) -> &[u8] {
    let mut segments = key.split(|byte| *byte == b'/');
    let first = segments.next().unwrap_or_default();
    match segments.next() {
        Some(second) if first.contains(&b'.') || first == b"services" => {
            &key[..first.len() + 1 + second.len()]
        }
        _ => first,
    }
}

pub(super) fn connect_options(args: &EtcdArgs) -> anyhow::Result<ConnectOptions> {
    let read = |flag: &str, path: &std::path::Path| {
        std::fs::read(path).with_context(|| format!("{flag} {}", path.display()))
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
        let (certificate, key) = (
            read("--etcd-certfile", certificate)?,
            read("--etcd-keyfile", key)?,
        );
        tls = Some(
            tls.unwrap_or_default()
                .identity(Identity::from_pem(certificate, key)),
        );
    }
    Ok(match tls {
        Some(tls) => options.with_tls(tls),
        None => options,
    })
}

/// The cluster's revision now, by a linearizable read that returns no data.
pub(super) async fn current(client: &Client) -> anyhow::Result<u64> {
    let mut client = client.kv_client();
    let read = client.get("kubeveil", Some(GetOptions::new().with_count_only()));
    let reply = tokio::time::timeout(TIMEOUT, read).await??;
    Ok(reply.header().context("no header")?.revision().try_into()?)
}

/// Every change after the revision `after`.
async fn watch_all(client: &Client, after: u64) -> anyhow::Result<WatchStream> {
    let options = (WatchOptions::new().with_all_keys().with_fragment())
        .with_start_revision(i64::try_from(after)? + 1);
    let mut watcher = client.watch_client().max_decoding_message_size(64 << 20);
    Ok(tokio::time::timeout(TIMEOUT, watcher.watch("", Some(options))).await??)
}

/// Follows one member at a time, and the next when it fails. Runs for ever.
pub(super) async fn follow(etcd: Arc<super::Etcd>) {
    let mut backoff = Backoff::up_to(Duration::from_secs(3));
    let mut was_up = true;
    for endpoint in etcd.args.etcd_servers.iter().cycle() {
        let error = tokio::select! {
            Err(error) = watch_member(&etcd, endpoint) => error,
            () = etcd.should_reconnect.notified() => anyhow::anyhow!("it does not answer in time"),
        };
        let mut is_up = false;
        etcd.revisions
            .send_modify(|it| is_up = it.client.take().is_some());
        if is_up {
            backoff.reset();
        }
        if is_up || was_up {
            tracing::warn!("proving freshness from the API; etcd at {endpoint}: {error:#}");
        }
        was_up = false;
        backoff.pause().await;
    }
}

fn restart(revisions: &watch::Sender<Revisions>, start: u64) {
    revisions.send_modify(|it| {
        *it = Revisions {
            epoch: it.epoch + 1,
            start,
            seen: start,
            ..Revisions::default()
        };
    });
}

async fn watch_member(
    etcd: &super::Etcd,
    endpoint: &str,
) -> anyhow::Result<std::convert::Infallible> {
    let revisions = &etcd.revisions;
    // The files are read for each connection, so rotated ones are taken up.
    let client = Client::connect([endpoint], Some(connect_options(&etcd.args)?)).await?;
    // What answers now may be a restored cluster, so nothing from the last watch is kept.
    let start = current(&client).await?;
    restart(revisions, start);
    let mut stream = watch_all(&client, start).await?;
    revisions.send_modify(|it| it.client = Some(client));
    tracing::info!("proving freshness from etcd at {endpoint}");
    // Values arrive with the keys, Secrets included. They are dropped here, unread.
    while let Some(response) = stream.message().await? {
        ensure!(
            !response.canceled(),
            "it ended the watch: {}",
            response.cancel_reason()
        );
        revisions.send_modify(|it| {
            for change in response.events().iter().filter_map(|event| event.kv()) {
                let key = change.key().strip_prefix(etcd.prefix.as_bytes());
                it.record(key, change.mod_revision().cast_unsigned());
            }
        });
        ensure!(
            revisions.borrow().by_folder.len() < MAX_FOLDERS,
            "it holds foreign keys"
        );
    }
    bail!("it closed the watch")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_falls_in_the_folder_of_its_resource() {
        for (group, plural, key) in [
            ("", "pods", "pods/a/b"),
            ("", "nodes", "minions/a.example.com"),
            ("", "endpoints", "services/endpoints/a/b"),
            ("apps", "deployments", "deployments/a/b"),
            ("example.com", "pods", "example.com/pods/a/b"),
            (
                "gateway.networking.k8s.io",
                "gateways",
                "gateway.networking.k8s.io/gateways/a/b",
            ),
        ] {
            let folder = folder_of(&Resource::new(group, "v1", plural));
            assert_eq!(folder_of_key(key.as_bytes()), folder.as_bytes(), "{key}");
        }
    }
}
