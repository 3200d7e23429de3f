//! Keeping the rules in step with the configuration file and the apiserver's version.

use std::fs::Metadata;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, ensure};
use kubeveil_filters::Rules;
use kubeveil_filters::config::{Cache, Config};
use serde::Deserialize;
use tokio::sync::Mutex;

use crate::proxy::Proxy;
use crate::stores;
use crate::upstream::UpstreamRequest;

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
    let read = async |path: &PathBuf| {
        // Reading a pipe, such as `--config <(command)`, would take its content from its user.
        (tokio::fs::metadata(path).await.ok()).filter(Metadata::is_file)?;
        tokio::fs::read(path).await.ok()
    };
    futures::future::join_all(paths.iter().map(read)).await
}

pub fn read_config(path: &Path) -> anyhow::Result<Config> {
    let read = || anyhow::Ok(Config::parse(&std::fs::read(path)?)?);
    read().with_context(|| format!("configuration {}", describe_broken(path)))
}

/// A file that has been emptied is far more often a failed `command > file` than a wish for no rules.
fn read_changed_config(path: &Path) -> anyhow::Result<Config> {
    ensure!(
        !path.metadata().is_ok_and(|it| it.len() == 0),
        "configuration {} is empty; to remove all rules, write {{}}",
        path.display()
    );
    read_config(path)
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
        match read_changed_config(&path) {
            Ok(config) => {
                apply(&proxy, Some(config)).await;
                tokio::spawn(warn_of_absent_resources(proxy.clone()));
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

/// A rule for `deployments` or `secret` does nothing. It is no error, since a custom resource may
/// yet be defined. Preloads and initializers report theirs as they look for them.
pub async fn warn_of_absent_resources(proxy: Arc<Proxy>) {
    let (rules, by_default) = (proxy.rules(), Cache::default().never);
    let never = rules.config().cache.never.iter();
    let never = never.filter(|it| it.as_str() != "*" && !by_default.contains(it));
    let named: Vec<_> = (never.map(|name| ("cache.never", name.as_str())))
        .chain(rules.labelled_resources().map(|it| ("derivedLabels", it)))
        .collect();
    for (key, name) in named {
        if stores::is_absent(&proxy.upstream, name).await {
            tracing::warn!(
                "{key} names {name}, which the apiserver does not serve; write plural or \
                 plural.group, as in deployments.apps"
            );
        }
    }
}

/// Makes the rules anew, from `config` or else from the configuration in force.
async fn apply(proxy: &Arc<Proxy>, config: Option<Config>) {
    // Two at once could put the older configuration back, or leave watches refused for good.
    static TURN: Mutex<()> = Mutex::const_new(());
    let _turn = TURN.lock().await;
    let old = proxy.rules();
    let config = config.map_or_else(|| old.config().clone(), Arc::new);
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

/// Asks the apiserver for its version.
pub async fn learn_version(proxy: &Arc<Proxy>) -> anyhow::Result<()> {
    #[derive(Deserialize)]
    struct Version {
        minor: String,
    }
    let reply = proxy
        .upstream
        .fetch_own(UpstreamRequest::get("/version"))
        .await?;
    ensure!(reply.status.is_success(), "{}", reply.failure().message);
    let version: Version = reply.json()?;
    let minor = version.minor.trim_end_matches('+').parse()?;
    let lacked_names = proxy.lacks_namespace_names();
    proxy.upstream_minor.store(minor, Ordering::Relaxed);
    if lacked_names != proxy.lacks_namespace_names() {
        apply(proxy, None).await;
    }
    Ok(())
}

/// Follows upgrades of the apiserver. Runs for ever.
pub async fn follow_version(proxy: Arc<Proxy>) {
    loop {
        let is_known = proxy.upstream_minor.load(Ordering::Relaxed) != 0;
        tokio::time::sleep(if is_known { VERSION_POLL } else { POLL * 2 }).await;
        if let Err(error) = learn_version(&proxy).await {
            tracing::debug!("cannot get the apiserver's version: {error:#}");
        }
    }
}
