//! Keeping the rules in step with the configuration file and the apiserver's version.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use kubeveil_filters::Rules;
use kubeveil_filters::config::Config;

use super::{cgroup, names};
use crate::config::files::{self, FileWatch, describe_broken};
use crate::config::rules::CurrentRules;
use crate::telemetry::metrics::Metrics;
use crate::upstream::Upstream;

const VERSION_POLL: Duration = Duration::from_secs(60);
const VERSION_RETRY: Duration = Duration::from_secs(1);

pub fn read_config(path: &Path) -> anyhow::Result<Config> {
    let read = || anyhow::Ok(Config::parse(&files::read(path)?)?);
    read().with_context(|| format!("configuration {}", describe_broken(path)))
}

/// A file that has been emptied is far more often a failed `command > file` than a request for no rules.
fn read_changed_config(path: &Path) -> anyhow::Result<Config> {
    ensure!(
        !path.metadata().is_ok_and(|it| it.len() == 0),
        "configuration {} is empty; to remove all rules, write {{}}",
        path.display()
    );
    read_config(path)
}

#[derive(Clone)]
pub struct Reloader {
    pub upstream: Arc<Upstream>,
    pub rules: Arc<CurrentRules>,
    pub metrics: Arc<Metrics>,
}

impl Reloader {
    /// Applies each change of the file. Runs for ever.
    pub async fn follow_config(self, path: PathBuf, mut watch: FileWatch) {
        loop {
            watch.changed().await;
            match self.reload(&path).await {
                Ok(()) => {
                    *self.rules.rejection.lock() = None;
                    self.metrics.count_reload("applied");
                    tracing::info!("applied the changed configuration");
                }
                Err(error) => {
                    *self.rules.rejection.lock() = Some(format!("{error:#}"));
                    tracing::error!("keeping the old rules: {error:#}");
                    self.metrics.count_reload("rejected");
                }
            }
        }
    }

    async fn reload(&self, path: &Path) -> anyhow::Result<()> {
        let (config, old) = (cgroup::fit(read_changed_config(path)?), self.rules.get());
        let (named, known) = (config.named_resources(), old.config().named_resources());
        names::check_spelling(&self.upstream, named.difference(&known)).await?;
        (self.rules).replace(|_| Rules::new(Arc::new(config), self.lacks_namespace_names()));
        Ok(())
    }

    fn lacks_namespace_names(&self) -> bool {
        (1..21).contains(&self.upstream.minor_version())
    }

    pub async fn refresh_version(self) -> anyhow::Result<()> {
        let lacked_names = self.lacks_namespace_names();
        self.upstream.refresh_version().await?;
        if lacked_names != self.lacks_namespace_names() {
            (self.rules)
                .replace(|old| Rules::new(old.config().clone(), self.lacks_namespace_names()));
        }
        Ok(())
    }

    /// Follows upgrades of the apiserver. Runs for ever.
    pub async fn follow_version(self) {
        loop {
            let is_known = self.upstream.minor_version() != 0;
            tokio::time::sleep(if is_known {
                VERSION_POLL
            } else {
                VERSION_RETRY
            })
            .await;
            if let Err(error) = self.clone().refresh_version().await {
                tracing::debug!("cannot get the apiserver's version: {error:#}");
            }
        }
    }
}
