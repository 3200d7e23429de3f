//! Keeping the rules in step with the configuration file and the apiserver's version.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use kubeveil_filters::Rules;
use kubeveil_filters::config::{Cache, Config};
use tokio::sync::Mutex;

use super::cgroup;
use crate::base::files::{FileWatch, describe_broken};
use crate::base::metrics::Metrics;
use crate::base::rules::CurrentRules;
use crate::base::tasks::Tasks;
use crate::cacher::probe;
use crate::client::{ClientError, Upstream};

const VERSION_POLL: Duration = Duration::from_secs(60);
const VERSION_RETRY: Duration = Duration::from_secs(1);

pub fn read_config(path: &Path) -> anyhow::Result<Config> {
    let read = || anyhow::Ok(Config::parse(&std::fs::read(path)?)?);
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
    pub tasks: Tasks,
}

impl Reloader {
    /// Applies each change of the file. Runs for ever.
    pub async fn follow_config(self, path: PathBuf, mut watch: FileWatch) {
        self.check_names();
        loop {
            watch.changed().await;
            match read_changed_config(&path) {
                Ok(config) => {
                    self.apply(Some(cgroup::fit(config))).await;
                    self.check_names();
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

    fn check_names(&self) {
        let check = warn_of_absent_resources(self.upstream.clone(), self.rules.get());
        tokio::spawn(self.tasks.guard("check-names", check));
    }

    fn lacks_namespace_names(&self) -> bool {
        (1..21).contains(&self.upstream.minor_version())
    }

    /// Makes the rules anew, from `config` or else from the configuration in force.
    async fn apply(&self, config: Option<Config>) {
        // Two at once could put the older configuration back, or leave watches refused for good.
        static APPLYING: Mutex<()> = Mutex::const_new(());
        let _alone = APPLYING.lock().await;
        let (old, relabelled_at) = (self.rules.get(), &self.rules.relabelled_at);
        let config = config.map_or_else(|| old.config().clone(), Arc::new);
        let new = Arc::new(Rules::new(config, self.lacks_namespace_names()));
        let mut resources: Vec<_> = (old.labelled_resources().chain(new.labelled_resources()))
            .filter(|name| !old.of(name).derives_as(new.of(name)))
            .collect();
        resources.sort_unstable();
        resources.dedup();
        // No watch may resume until it is known from which version on that is safe.
        let refuse_all = |name: &&str| relabelled_at.insert((*name).to_owned(), u64::MAX);
        let earlier: Vec<_> = resources.iter().map(refuse_all).collect();
        self.rules.replace(new.clone());
        for (name, earlier) in resources.into_iter().zip(earlier) {
            let version = async {
                let found = self.upstream.discover_name(name).await?;
                probe(&self.upstream, &found.resource, found.is_namespaced, "").await
            };
            let version = version.await.unwrap_or_else(|error| {
                tracing::warn!("resumed watches of {name} may keep old labels: {error}");
                earlier.unwrap_or(0)
            });
            relabelled_at.insert(name.to_owned(), version);
        }
    }

    pub async fn refresh_version(self) -> anyhow::Result<()> {
        let lacked_names = self.lacks_namespace_names();
        self.upstream.refresh_version().await?;
        if lacked_names != self.lacks_namespace_names() {
            self.apply(None).await;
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

/// A rule for `deployments` or `secret` does nothing. It is no error, since a custom resource may
/// yet be defined. Preloads and initializers report theirs as they look for them.
async fn warn_of_absent_resources(upstream: Arc<Upstream>, rules: Arc<Rules>) {
    let by_default = Cache::default().never;
    let never = rules.config().cache.never.iter();
    let never = never.filter(|it| it.as_str() != "*" && !by_default.contains(it));
    let named: Vec<_> = (never.map(|name| ("cache.never", name.as_str())))
        .chain(rules.labelled_resources().map(|it| ("derivedLabels", it)))
        .collect();
    for (key, name) in named {
        if let Err(ClientError::NotServed(_)) = upstream.discover_name(name).await {
            tracing::warn!(
                "{key} names {name}, which the apiserver does not serve; write plural or \
                 plural.group, as in deployments.apps"
            );
        }
    }
}
