//! kubeveil's entry in `spec.finalizers`, and the clean-up that it holds a namespace for.

use http::Method;
use kubeveil_filters::profiles::{FINALIZER, Live};
use serde_json::Value;

use super::Controller;
use super::namespace_state::NamespaceState;
use crate::controllers::api::Api;
use crate::controllers::{ControllerError, Result};
use crate::request::Resource;
use crate::upstream::{Upstream, UpstreamError, UpstreamRequest};

const MAX_ATTEMPTS: usize = 10;

fn tokens(namespace: &Live) -> &[Value] {
    let tokens = namespace.0["spec"]["finalizers"].as_array();
    tokens.map_or(&[], Vec::as_slice)
}

fn has_finalizer(namespace: &Live) -> bool {
    tokens(namespace).iter().any(|token| token == FINALIZER)
}

impl Api<'_> {
    /// Adds or removes kubeveil's finalizer, and no other.
    pub async fn set_finalizer(self, namespace: &mut Live, is_wanted: bool) -> Result<()> {
        if has_finalizer(namespace) != is_wanted {
            let others = tokens(namespace).iter().filter(|token| *token != FINALIZER);
            let tokens = others.cloned().chain(is_wanted.then(|| FINALIZER.into()));
            let mut changed = namespace.0.clone();
            changed["spec"]["finalizers"] = tokens.collect();
            let path = Resource::namespaces().path("", namespace.name()) + "/finalize";
            *namespace = self.put(&path, &changed).await?;
        }
        Ok(())
    }
}

impl Controller<'_> {
    /// Goes by the stored statuses alone, so it works for a profile that has left the configuration too.
    pub(super) async fn finalize(&self, namespace: Live) -> Result<()> {
        if !has_finalizer(&namespace) {
            return Ok(());
        }
        let mut current = NamespaceState::of(namespace)?;
        if let Err((profile, error)) = self.clean_up(&current).await {
            let (entry, message) = (
                current.statuses.entry(profile).or_default(),
                error.to_string(),
            );
            if !error.is_conflict() && entry.error != message {
                entry.error.clone_from(&message);
                current.save(self.api).await?;
                self.api
                    .record_event(&current.live, "ProfileFailed", &message, "")
                    .await;
            }
            return Err(error);
        }
        self.api.set_finalizer(&mut current.live, false).await
    }

    /// What is inside the namespace is left to the controller manager. Fails with the profile.
    async fn clean_up(&self, current: &NamespaceState) -> Result<(), (String, ControllerError)> {
        for (profile, entry) in &current.statuses {
            for resource in &entry.purge {
                let purged = self.purge(resource, current.name()).await;
                purged.map_err(|error| (profile.clone(), error))?;
            }
        }
        for (profile, entry) in &current.statuses {
            for managed in entry.outside(current.name()).rev() {
                let removed = self.remove(managed, profile, current.name()).await;
                removed.map_err(|error| (profile.clone(), error.about(managed)))?;
            }
        }
        Ok(())
    }

    /// Succeeds once the namespace holds nothing of `resource`.
    async fn purge(&self, resource: &str, namespace: &str) -> Result<()> {
        let resource = match self.api.0.preferred(resource).await {
            // What is not served has no objects.
            Err(UpstreamError::NotServed(_)) => return Ok(()),
            found => found?,
        };
        let path = resource.path(namespace, "");
        let mut left = self.items(&path).await?;
        if left.iter().any(|it| !it.is_deleting()) {
            let delete = UpstreamRequest::new(Method::DELETE, &path);
            self.api.0.fetch_own(delete).await?.success()?;
            left = self.items(&path).await?;
        }
        match left.is_empty() {
            true => Ok(()),
            false => Err(ControllerError::invalid(format!(
                "waiting for {} to go",
                resource.name()
            ))),
        }
    }

    async fn items(&self, collection: &str) -> Result<Vec<Live>> {
        let list = self.api.get(collection).await?;
        let items = list.as_ref().and_then(|list| list.0["items"].as_array());
        Ok(items.into_iter().flatten().cloned().map(Live).collect())
    }
}

/// Removes the finalizer from every namespace, and returns each with the objects outside
/// it that nobody will now delete. One failure does not stop the rest.
pub async fn release_all(
    upstream: &Upstream,
    is_dry_run: bool,
) -> Result<Vec<(String, Result<Vec<String>>)>> {
    let api = Api(upstream);
    let all = api.all(Resource::namespaces()).await?;
    let mut outcomes = Vec::new();
    for namespace in all.into_iter().filter(has_finalizer) {
        let name = namespace.name().to_owned();
        let statuses = namespace.metadata().statuses().unwrap_or_default();
        let outside = statuses.values().flat_map(|entry| entry.outside(&name));
        let outside = outside.map(ToString::to_string).collect();
        let outcome = match is_dry_run {
            true => Ok(()),
            false => release(api, &name).await,
        };
        outcomes.push((name, outcome.map(|()| outside)));
    }
    Ok(outcomes)
}

async fn release(api: Api<'_>, name: &str) -> Result<()> {
    let mut attempt = 1;
    while let Some(mut namespace) = api.namespace(name).await? {
        match api.set_finalizer(&mut namespace, false).await {
            Err(error) if error.is_conflict() && attempt < MAX_ATTEMPTS => attempt += 1,
            outcome => return outcome,
        }
    }
    Ok(())
}
