//! Chooses what to ask for, from the pods that a cluster has.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use itertools::Itertools;
use kubeveil_cache::wire::Encoding;
use serde::Deserialize;

use crate::{dataset, session::Session};

pub struct Subjects {
    pub count: usize,
    /// Paths of pods whose replies have one size.
    pub pods: Vec<String>,
    pub node: Option<String>,
    /// A label term, escaped for a query.
    pub label: Option<String>,
    /// A value that is both the label `app` and the field `spec.subdomain` of the same pods.
    pub app: Option<String>,
}

#[derive(Deserialize)]
struct List {
    items: Vec<Pod>,
}

#[derive(Deserialize)]
struct Pod {
    metadata: Metadata,
    spec: Spec,
}

#[derive(Deserialize)]
struct Metadata {
    name: String,
    namespace: String,
    #[serde(default)]
    labels: BTreeMap<String, String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    node_name: Option<String>,
}

impl Subjects {
    pub async fn find(session: &mut Session) -> Result<Self> {
        let mut connection = session.admin.connect().await?;
        let reply = connection
            .fetch("/api/v1/pods?resourceVersion=0", Encoding::Json)
            .await?;
        let pods = serde_json::from_slice::<List>(reply.body())?.items;
        let subjects =
            Self::among(&pods).context("the cluster has no pods; --load creates some")?;
        let size = reply.body().len() / pods.len();
        session.report.describe(
            "objects",
            format_args!("{} pods of {size} bytes", pods.len()),
        );
        Ok(subjects)
    }

    fn among(pods: &[Pod]) -> Option<Self> {
        let path = |pod: &Pod| {
            format!(
                "/api/v1/namespaces/{}/pods/{}",
                pod.metadata.namespace, pod.metadata.name
            )
        };
        let loaded = pods
            .iter()
            .filter(|pod| pod.metadata.namespace.starts_with(dataset::HOME));
        let mut paths: Vec<_> = loaded.map(path).collect();
        let app = (!paths.is_empty()).then(|| dataset::app(0));
        if paths.is_empty() {
            paths.push(path(pods.first()?));
        }
        let label = app.as_ref().map(|app| format!("app%3D{app}")).or_else(|| {
            let counts = pods.iter().flat_map(|pod| &pod.metadata.labels).counts();
            let nearest = counts
                .into_iter()
                .min_by_key(|&(term, count)| (count.abs_diff(dataset::APP_SIZE), term));
            nearest.map(|((key, value), _)| format!("{key}%3D{value}"))
        });
        let node = pods.iter().find_map(|pod| pod.spec.node_name.clone());
        Some(Self {
            count: pods.len(),
            pods: paths,
            node,
            label,
            app,
        })
    }
}
