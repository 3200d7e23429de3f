//! Keeping a digest of the rules for derived labels in the cluster.
//!
//! A watcher that resumes says only which version it has seen. A replica that has just started
//! learns from this record whether the labels were the same at that version.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use kubeveil_filters::Rules;
use kubeveil_filters::profiles::Live;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::Mutex;

use super::api::Api;
use super::initializers::CREATE_ONLY;
use super::{ControllerError, Result};
use crate::freshness::probe;
use crate::request::Resource;
use crate::services::Services;
use crate::tasks::backoff::Backoff;

const CONFIG_MAP: &str = "kubeveil-derived-labels";

/// What the ConfigMap says of one resource.
#[derive(Serialize, Deserialize)]
struct Entry {
    digest: String,
    /// The resourceVersion since which the labels have been derived so.
    since: u64,
    /// That of its writer's `--listen`. It tells an earlier self from another proxy in the namespace.
    port: u16,
}

fn entries(record: Option<&Live>) -> BTreeMap<&str, Entry> {
    let data = record.and_then(|it| it.0["data"].as_object());
    (data.into_iter().flatten())
        .filter_map(|(name, it)| Some((&**name, serde_json::from_str(it.as_str()?).ok()?)))
        .collect()
}

/// `None` if the proxy may not do it, or the place for it does not exist.
fn unless_refused<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(ControllerError::Upstream(error))
            if matches!(error.code(), Some(400 | 403..=405 | 422)) =>
        {
            Ok(None)
        }
        outcome => outcome.map(Some),
    }
}

pub struct LabelRules {
    services: Arc<Services>,
    port: u16,
    /// The rules that were recorded last.
    recorded: Mutex<Option<Arc<Rules>>>,
}

impl LabelRules {
    pub fn new(services: Arc<Services>, port: u16) -> Self {
        Self {
            services,
            port,
            recorded: Mutex::default(),
        }
    }

    /// Records each change of the rules. Runs for ever.
    pub async fn run(self: Arc<Self>) {
        let mut backoff = Backoff::up_to(Duration::from_secs(10));
        loop {
            match self.record().await {
                Ok(rules) => {
                    backoff.reset();
                    self.services.rules.replaced(&rules).await;
                }
                Err(error) => {
                    tracing::debug!("cannot record the rules for derived labels: {error}");
                    backoff.pause().await;
                }
            }
        }
    }

    /// Finds since when each resource has had its labels, and returns the rules that this was for.
    pub async fn record(&self) -> Result<Arc<Rules>> {
        let mut recorded = self.recorded.lock().await;
        let (rules, undated) = (self.services.rules.get(), self.services.rules.undated());
        let mut changed = BTreeSet::from_iter(undated.iter().map(String::as_str));
        match &*recorded {
            Some(earlier) => changed.extend(rules.relabelled_since(earlier)),
            None => changed.extend(rules.labelled_resources()),
        }
        let is_start = recorded.is_none();
        if is_start || !changed.is_empty() {
            self.record_changes(&rules, changed, is_start).await?;
        }
        Ok(recorded.insert(rules).clone())
    }

    async fn record_changes(
        &self,
        rules: &Arc<Rules>,
        changed: BTreeSet<&str>,
        is_start: bool,
    ) -> Result<()> {
        let mut versions = BTreeMap::new();
        // First, so that no failure of the record or of another resource keeps watches from resuming.
        for name in &changed {
            versions.insert(*name, self.date_as_new(rules, name).await);
        }
        let record = self.read().await?;
        let stored = entries(record.as_ref());
        // These may have lost their last rule.
        let own = stored
            .iter()
            .filter(|(_, it)| is_start && it.port == self.port);
        let mut concerned = Vec::new();
        for name in BTreeSet::from_iter(own.map(|it| *it.0).chain(changed)) {
            let now = match versions.remove(name) {
                Some(now) => now?,
                None => self.date_as_new(rules, name).await?,
            };
            let digest = rules.of(name).digest();
            let same = stored
                .get(name)
                .filter(|it| is_start && it.digest == digest);
            concerned.push((name, digest, now, same.map(|it| it.since)));
        }
        if concerned.is_empty() {
            return Ok(());
        }

        let version = (record.as_ref()).map_or(CREATE_ONLY, |it| it.meta("resourceVersion"));
        let mut new = json!({
            "apiVersion": "v1", "kind": "ConfigMap",
            "metadata": {"name": CONFIG_MAP, "resourceVersion": version},
            "data": record.as_ref().map(|it| &it.0["data"]),
        });
        for (name, digest, now, since) in &concerned {
            let entry = Entry {
                digest: digest.clone(),
                since: since.or(*now).unwrap_or(0),
                port: self.port,
            };
            new["data"][name] = json!(entry).to_string().into();
        }
        // A record that this proxy cannot write may have missed its earlier changes.
        let is_kept =
            unless_refused(Api(&self.services.upstream).apply(&self.path(), new).await)?.is_some();
        if !is_kept {
            tracing::info!(
                "cannot keep {}, so watchers of derived labels list again after a restart",
                self.path()
            );
        }

        for (name, _, now, since) in concerned {
            if let (Some(now), Some(since), true) = (now, since, is_kept) {
                // The record may come from a backup of a cluster with higher versions.
                self.services.rules.date(rules, name, since.min(now));
            }
        }
        Ok(())
    }

    /// Takes the labels of the resource `name` to be new at its present version, and returns that.
    async fn date_as_new(&self, rules: &Arc<Rules>, name: &str) -> Result<Option<u64>> {
        let now = self.version_of(name).await?;
        let is_labelled = rules.of(name).derived_keys().next().is_some();
        let since = match now {
            // On an idle cluster an old watcher is at `now` too. The first list lowers this.
            Some(now) => now + u64::from(is_labelled && now > 0),
            // The proxy may not list it, so that first list must tell.
            None if is_labelled => return Ok(None),
            None => 0,
        };
        self.services.rules.date(rules, name, since);
        Ok(now)
    }

    /// For a replica that stops: its watchers must not carry its labels to one that has new rules.
    pub async fn note_superseded(&self) -> Result<()> {
        let (record, rules) = (self.read().await?, self.services.rules.get());
        for (name, entry) in entries(record.as_ref()) {
            if entry.port == self.port && entry.digest != rules.of(name).digest() {
                self.services.rules.superseded.insert(name.to_owned());
            }
        }
        Ok(())
    }

    fn path(&self) -> String {
        Resource::new("", "v1", "configmaps")
            .path(&self.services.upstream.default_namespace, CONFIG_MAP)
    }

    async fn read(&self) -> Result<Option<Live>> {
        Ok(unless_refused(Api(&self.services.upstream).get(&self.path()).await)?.flatten())
    }

    /// The version of the resource now; 0 if it does not exist. `None` if the proxy may not list it.
    async fn version_of(&self, name: &str) -> Result<Option<u64>> {
        let version = async {
            let found = self.services.upstream.discover_name(name).await?;
            probe(
                &self.services.upstream,
                &found.resource,
                found.is_namespaced,
                "",
            )
            .await
        };
        match version.await {
            Err(error) if error.code() == Some(404) => Ok(Some(0)),
            version => unless_refused(version.map_err(Into::into)),
        }
    }
}
