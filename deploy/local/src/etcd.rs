//! A member of etcd.

use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result};

use crate::binaries::version_in;
use crate::process::{path_flag, run};
use crate::{Authority, Client, Credential, Endpoint, Process, Protocol, Scratch};

const FIRST_WITH_NO_FSYNC: [u32; 3] = [3, 4, 10];

/// A running etcd. It dereferences to its process.
pub struct Etcd {
    process: Process,
    endpoint: Endpoint,
    version: [u32; 3],
    data_dir: PathBuf,
    tls_flags: Vec<String>,
}

impl Etcd {
    /// Starts a cluster. Given an authority, it serves TLS and demands a client certificate.
    pub(crate) async fn start_members(
        count: usize,
        binary: &Path,
        tls: Option<&Authority>,
        scratch: &Arc<Scratch>,
    ) -> Result<Vec<Self>> {
        let peer_url = |_| Ok(Endpoint::on_free_port(None)?.url());
        let peer_urls: Vec<String> = (0..count).map(peer_url).collect::<Result<_>>()?;
        // No member is ready until most of them run.
        let spawn = |number| Self::spawn(binary, tls, scratch, &peer_urls, number);
        let members: Vec<Self> = (0..count).map(spawn).collect::<Result<_>>()?;
        for member in &members {
            member.process.ready().await?;
        }
        Ok(members)
    }

    fn spawn(
        binary: &Path,
        tls: Option<&Authority>,
        scratch: &Arc<Scratch>,
        peer_urls: &[String],
        number: usize,
    ) -> Result<Self> {
        let version = version_in(&run(Command::new(binary).arg("--version"))?)
            .with_context(|| format!("{} does not print an etcd version", binary.display()))?;
        let endpoint = Endpoint::on_free_port(tls.map(Authority::pem))?;
        let (url, peer_url) = (endpoint.url(), &peer_urls[number]);
        let peers =
            (peer_urls.iter().enumerate()).map(|(number, url)| format!("member{number}={url}"));
        let data_dir = scratch.unique("etcd");
        let mut command = Command::new(binary);
        command.args([
            path_flag("data-dir", &data_dir),
            format!("--listen-client-urls={url}"),
            format!("--advertise-client-urls={url}"),
            format!("--listen-peer-urls={peer_url}"),
            format!("--initial-advertise-peer-urls={peer_url}"),
            format!("--name=member{number}"),
            format!("--initial-cluster={}", peers.collect::<Vec<_>>().join(",")),
            format!("--quota-backend-bytes={}", 8_u64 << 30),
        ]);
        if version >= FIRST_WITH_NO_FSYNC {
            command.arg("--unsafe-no-fsync");
        }
        let (mut credential, mut tls_flags) = (Credential::Anonymous, Vec::new());
        if let Some(authority) = tls {
            let (serving, client) = (
                authority.serving(&[])?,
                authority.client("etcd-client", &[])?,
            );
            command.arg("--client-cert-auth").args([
                path_flag("cert-file", serving.cert_file),
                path_flag("key-file", serving.key_file),
                path_flag("trusted-ca-file", authority.file()),
            ]);
            tls_flags = vec![
                path_flag("etcd-cafile", authority.file()),
                path_flag("etcd-certfile", &client.cert_file),
                path_flag("etcd-keyfile", &client.key_file),
            ];
            credential = Credential::Certificate(client);
        }
        let probe = Client::new(&endpoint, &credential, Protocol::Http1)?;
        let process = Process::spawn(&command, scratch)?.probed_at(probe, "/health");
        Ok(Self {
            process,
            endpoint,
            version,
            data_dir,
            tls_flags,
        })
    }

    /// Where clients reach it.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// Major, minor and patch.
    pub fn version(&self) -> [u32; 3] {
        self.version
    }

    /// Its data. To restore an older revision, swap this folder for a copy while etcd is down.
    pub fn data_dir(&self) -> &Path {
        &self.data_dir
    }

    /// The `--etcd-*` flags that point kube-apiserver or kubeveil here.
    pub fn flags(&self) -> Vec<String> {
        self.flags_for(&self.endpoint.url())
    }

    /// The same with another value of `--etcd-servers`, such as a relay's URL.
    pub fn flags_for(&self, servers: &str) -> Vec<String> {
        [&[format!("--etcd-servers={servers}")], &self.tls_flags[..]].concat()
    }
}

impl Deref for Etcd {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}
