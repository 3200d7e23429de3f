//! Keeping the rules in step with the configuration file and the apiserver's version.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use kubeveil_filters::Rules;
use kubeveil_filters::config::Config;

use super::{cgroup, names};
use crate::config::files::{self, FileWatch, describe_broken};
use crate::services::Services;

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

/// Applies each change of the file. Runs for ever.
pub async fn follow_config((services, path, mut watch): (Arc<Services>, PathBuf, FileWatch)) {
    loop {
        watch.changed().await;
        let rejection = reload(&services, &path)
            .await
            .err()
            .map(|it| format!("{it:#}"));
        match &rejection {
            None => tracing::info!("applied the changed configuration"),
            Some(cause) => tracing::error!("keeping the old rules: {cause}"),
        }
        let result = rejection.as_ref().map_or("applied", |_| "rejected");
        *services.rules.rejection.lock() = rejection;
        services.metrics.count_reload(result);
    }
}

async fn reload(services: &Services, path: &Path) -> anyhow::Result<()> {
    let (config, old) = (
        cgroup::fit(read_changed_config(path)?),
        services.rules.get(),
    );
    let (named, known) = (config.named_resources(), old.config().named_resources());
    names::check_spelling(&services.upstream, named.difference(&known)).await?;
    (services.rules).replace(|_| Rules::new(Arc::new(config), lacks_namespace_names(services)));
    Ok(())
}

fn lacks_namespace_names(services: &Services) -> bool {
    (1..21).contains(&services.upstream.minor_version())
}

pub async fn refresh_version(services: &Services) -> anyhow::Result<()> {
    let lacked_names = lacks_namespace_names(services);
    services.upstream.refresh_version().await?;
    if lacked_names != lacks_namespace_names(services) {
        (services.rules).replace(|old| Rules::new(old.config().clone(), !lacked_names));
    }
    Ok(())
}

/// Follows upgrades of the apiserver. Runs for ever.
pub async fn follow_version(services: Arc<Services>) {
    loop {
        let pause = match services.upstream.minor_version() {
            0 => VERSION_RETRY,
            _ => VERSION_POLL,
        };
        tokio::time::sleep(pause).await;
        if let Err(error) = refresh_version(&services).await {
            tracing::debug!("cannot get the apiserver's version: {error:#}");
        }
    }
}
