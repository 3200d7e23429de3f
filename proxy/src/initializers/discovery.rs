//! Every resource on which an object can be pending.

use serde_json::Value;

use crate::error::Result;
use crate::request::Resource;
use crate::upstream::{Upstream, UpstreamRequest};

pub struct Watchable {
    pub resource: Resource,
    pub is_namespaced: bool,
}

fn elements(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

async fn get(upstream: &Upstream, path: String) -> Result<Value> {
    Ok(upstream
        .fetch_own(UpstreamRequest::get(path))
        .await?
        .success()?
        .json()?)
}

/// The resources that can be listed and watched, by name, each in its preferred version. Also
/// returns why any group did not answer: one aggregated API that is down must not hide the rest.
pub async fn watchable(upstream: &Upstream) -> Result<(Vec<Watchable>, Vec<String>)> {
    let groups = get(upstream, "/apis".to_owned()).await?;
    let mut versions = vec![("", "v1")];
    for group in elements(&groups["groups"]) {
        let name = group["name"].as_str().unwrap_or("");
        let preferred = &group["preferredVersion"];
        let others = elements(&group["versions"]).filter(|it| *it != preferred);
        let all = std::iter::once(preferred).chain(others);
        versions.extend(all.filter_map(|it| Some((name, it["version"].as_str()?))));
    }
    let paths =
        (versions.iter()).map(|(group, version)| Resource::new(group, version, "").api_path());
    let asks: Vec<_> = paths.map(|path| get(upstream, path)).collect();
    let answers = futures::future::join_all(asks).await;

    let (mut found, mut failures) = (Vec::new(), Vec::new());
    for ((group, version), answer) in versions.into_iter().zip(answers) {
        let answer = answer.unwrap_or_else(|error| {
            failures.push(format!("{group}/{version}: {}", error.status()));
            Value::Null
        });
        for entry in elements(&answer["resources"]) {
            let has = |verb: &str| elements(&entry["verbs"]).any(|it| it == verb);
            if let Some(plural) = entry["name"]
                .as_str()
                .filter(|_| has("list") && has("watch"))
            {
                found.push(Watchable {
                    resource: Resource::new(group, version, plural),
                    is_namespaced: entry["namespaced"] == true,
                });
            }
        }
    }
    found.sort_by(|a, b| a.resource.name().cmp(b.resource.name()));
    found.dedup_by(|a, b| a.resource.name() == b.resource.name());
    Ok((found, failures))
}
