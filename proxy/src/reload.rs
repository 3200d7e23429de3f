//! Keeping the rules in step with the configuration file and the apiserver's version.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Context;
use kubeveil_filters::Rules;
use kubeveil_filters::config::Config;
use serde::Deserialize;

use crate::proxy::Proxy;
use crate::stores;
use crate::upstream::Ask;

const POLL: Duration = Duration::from_millis(500);
const VERSION_POLL: Duration = Duration::from_secs(60);

/// Notices changes by comparing content, which also holds when a kubelet swaps a symbolic link.
pub struct FileWatch {
    paths: Vec<PathBuf>,
    seen: Vec<Option<Vec<u8>>>,
}

impl FileWatch {
    pub async fn new(paths: Vec<PathBuf>) -> Self {
        let seen = read_all(&paths).await;
        Self { paths, seen }
    }

    pub fn set_paths(&mut self, paths: Vec<PathBuf>) {
        self.paths = paths;
    }

    /// Returns once the files differ and have come to rest: half a file is often a valid one.
    pub async fn changed(&mut self) {
        let mut candidate = None;
        loop {
            tokio::time::sleep(if candidate.is_some() { POLL / 4 } else { POLL }).await;
            let now = read_all(&self.paths).await;
            if candidate.as_ref() == Some(&now) {
                self.seen = now;
                return;
            }
            candidate = (now != self.seen).then_some(now);
        }
    }
}

async fn read_all(paths: &[PathBuf]) -> Vec<Option<Vec<u8>>> {
    let reads = paths.iter().map(async |p| tokio::fs::read(p).await.ok());
    futures::future::join_all(reads).await
}

pub fn read_config(path: &Path) -> anyhow::Result<Config> {
    let read = || anyhow::Ok(Config::parse(&std::fs::read(path)?)?);
    read().with_context(|| format!("configuration {}", describe_broken(path)))
}

/// Names a YAML file that did not load, and a likely cause that its reader cannot see.
pub fn describe_broken(path: &Path) -> String {
    let text = std::fs::read_to_string(path).unwrap_or_default();
    let line = text.lines().position(|line| line.contains('\u{a0}'));
    let hint = line.map(|line| format!(" (line {} has a no-break space)", line + 1));
    format!("{}{}", path.display(), hint.unwrap_or_default())
}

/// Applies each change of the file. Runs for ever.
pub async fn follow_config(proxy: Arc<Proxy>, path: PathBuf, mut watch: FileWatch) {
    loop {
        watch.changed().await;
        match read_config(&path) {
            Ok(config) => {
                apply(&proxy, Arc::new(config)).await;
                proxy.metrics.count_reload("applied");
                tracing::info!("applied the changed configuration");
            }
            Err(error) => {
                proxy.metrics.count_reload("rejected");
                tracing::error!("keeping the old rules: {error:#}");
            }
        }
    }
}

async fn apply(proxy: &Arc<Proxy>, config: Arc<Config>) {
    let old = proxy.rules();
    let new = Arc::new(Rules::new(config, proxy.lacks_namespace_names()));
    let mut resources: Vec<_> = (old.labelled_resources().chain(new.labelled_resources()))
        .filter(|name| !old.of(name).derives_as(new.of(name)))
        .collect();
    resources.sort_unstable();
    resources.dedup();
    // No watch may resume until it is known from which version on that is safe.
    let refuse_all = |name: &&str| proxy.relabelled_at.insert((*name).to_owned(), u64::MAX);
    let earlier: Vec<_> = resources.iter().map(refuse_all).collect();
    proxy.rules.send_replace(new.clone());
    for (name, earlier) in resources.into_iter().zip(earlier) {
        let version = stores::current_version(&proxy.upstream, name).await;
        let version = version.unwrap_or_else(|error| {
            tracing::warn!("resumed watches of {name} may keep old labels: {error}");
            earlier.unwrap_or(0)
        });
        proxy.relabelled_at.insert(name.to_owned(), version);
    }
}

/// Asks the apiserver for its version, and returns whether it answered.
pub async fn learn_version(proxy: &Arc<Proxy>) -> bool {
    #[derive(Deserialize)]
    struct Version {
        minor: String,
    }
    let reply = proxy.upstream.fetch_own(Ask::get("/version")).await;
    let version = reply.ok().and_then(|reply| reply.json::<Version>().ok());
    let Some(minor) = version.and_then(|it| it.minor.trim_end_matches('+').parse().ok()) else {
        return false;
    };
    let lacked_names = proxy.lacks_namespace_names();
    proxy.upstream_minor.store(minor, Ordering::Relaxed);
    if lacked_names != proxy.lacks_namespace_names() {
        apply(proxy, proxy.rules().config().clone()).await;
    }
    true
}

/// Follows upgrades of the apiserver. Runs for ever.
pub async fn follow_version(proxy: Arc<Proxy>) {
    loop {
        let is_known = proxy.upstream_minor.load(Ordering::Relaxed) != 0;
        tokio::time::sleep(if is_known { VERSION_POLL } else { POLL * 2 }).await;
        learn_version(&proxy).await;
    }
}
