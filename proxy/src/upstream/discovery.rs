//! Which resources the apiserver serves.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{APIGroup, APIGroupList, APIResourceList};
use kubeveil_filters::config::answers_to;
use serde::de::DeserializeOwned;

use super::{Result, Upstream, UpstreamError, UpstreamRequest};
use crate::request::Resource;

pub struct Discovered {
    pub resource: Resource,
    pub kind: String,
    pub is_namespaced: bool,
    /// Whether it can be listed and watched.
    pub is_watchable: bool,
    /// Its singular and its short names.
    aliases: Vec<String>,
}

impl Discovered {
    /// Whether kubectl takes `name` for it.
    pub fn answers_to(&self, name: &str) -> bool {
        answers_to(
            name,
            self.resource.name(),
            self.aliases.iter().map(String::as_str),
        )
    }
}

/// The preferred one first.
fn versions(group: &APIGroup) -> impl Iterator<Item = &str> {
    let preferred = group.preferred_version.as_ref();
    let others = (group.versions.iter()).filter(move |it| Some(*it) != preferred);
    preferred.into_iter().chain(others).map(|it| &*it.version)
}

impl Upstream {
    /// What is not found is empty.
    async fn document<T: DeserializeOwned + Default>(&self, path: String) -> Result<T> {
        let reply = self.fetch_own(UpstreamRequest::get(path)).await?.found()?;
        Ok(reply.map(|it| it.json()).transpose()?.unwrap_or_default())
    }

    /// The resources of one group and version, without their subresources.
    async fn resources(&self, group: &str, version: &str) -> Result<Vec<Discovered>> {
        let path = Resource::new(group, version, "").api_path();
        let list: APIResourceList = self.document(path).await?;
        let resources = (list.resources.into_iter()).filter(|it| !it.name.contains('/'));
        let discovered = resources.map(|it| Discovered {
            resource: Resource::new(group, version, &it.name),
            is_watchable: ["list", "watch"]
                .iter()
                .all(|verb| it.verbs.iter().any(|it| it == verb)),
            is_namespaced: it.namespaced,
            aliases: [it.short_names.unwrap_or_default(), vec![it.singular_name]].concat(),
            kind: it.kind,
        });
        Ok(discovered.collect())
    }

    pub async fn discover(&self, resource: &Resource) -> Result<Discovered> {
        let all = self.resources(resource.group(), resource.version()).await?;
        (all.into_iter().find(|it| it.resource == *resource))
            .ok_or_else(|| UpstreamError::NotServed(resource.name().to_owned()))
    }

    /// The resource of a manifest.
    pub async fn discover_kind(&self, api_version: &str, kind: &str) -> Result<Discovered> {
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        let all = self.resources(group, version).await?;
        (all.into_iter().find(|it| it.kind == kind))
            .ok_or_else(|| UpstreamError::NotServed(format!("{kind} in {api_version}")))
    }

    /// The resource `name` (`plural[.group]`), in the first version that serves it. The core group
    /// has one version, so there the apiserver is not asked.
    pub async fn preferred(&self, name: &str) -> Result<Resource> {
        let Some((plural, group)) = name.split_once('.') else {
            return Ok(Resource::new("", "v1", name));
        };
        let found: APIGroup = self.document(format!("/apis/{group}")).await?;
        let mut failure = UpstreamError::NotServed(name.to_owned());
        for version in versions(&found) {
            match self.discover(&Resource::new(group, version, plural)).await {
                Ok(it) => return Ok(it.resource),
                Err(UpstreamError::NotServed(_)) => {}
                // A version that does not answer may well have the resource.
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    pub async fn discover_name(&self, name: &str) -> Result<Discovered> {
        self.discover(&self.preferred(name).await?).await
    }

    /// The resources that can be watched in the core group and the wanted ones, by name, each in its
    /// preferred version. Also returns why any group did not answer: one aggregated API that is
    /// down must not hide the rest.
    pub async fn watchable(
        &self,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<(Vec<Discovered>, Vec<String>)> {
        let list: APIGroupList = self.document("/apis".to_owned()).await?;
        let mut all = vec![("", "v1")];
        for group in list.groups.iter().filter(|it| is_wanted(&it.name)) {
            all.extend(versions(group).map(|version| (&*group.name, version)));
        }
        let requests: Vec<_> = all.iter().map(|it| self.resources(it.0, it.1)).collect();
        let (mut found, mut failures) = (Vec::new(), Vec::new());
        for ((group, version), answer) in all.iter().zip(futures::future::join_all(requests).await)
        {
            match answer {
                Ok(resources) => found.extend(resources.into_iter().filter(|it| it.is_watchable)),
                Err(error) => failures.push(format!("{group}/{version}: {error}")),
            }
        }
        found.sort_by(|a, b| a.resource.name().cmp(b.resource.name()));
        found.dedup_by(|a, b| a.resource.name() == b.resource.name());
        Ok((found, failures))
    }
}
