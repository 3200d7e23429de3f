//! Pod templates, which must not set a label that is derived for pods.
//!
//! A controller selects its pods by the template's labels. With one of them overridden on read,
//! it never sees the pods that it made, and makes more without end.

use kubeveil_cache::wire::proto::{self, meta};

use super::DerivedKeys;
use crate::Manifest;

/// Where a workload keeps its pod template.
#[derive(Clone, Copy, Debug)]
pub struct PodTemplate {
    path: &'static str,
    numbers: &'static [u32],
}

/// A derived label that a pod template sets.
#[derive(Debug, PartialEq, Eq)]
pub struct TemplateLabel {
    /// The path of the template's labels.
    pub field: String,
    /// The label's key.
    pub key: String,
    /// The value that it sets.
    pub value: String,
}

impl PodTemplate {
    /// The template of `resource`, if it has one.
    pub fn of(resource: &str) -> Option<Self> {
        let (path, numbers): (_, &[u32]) = match resource {
            "deployments.apps"
            | "replicasets.apps"
            | "statefulsets.apps"
            | "replicationcontrollers" => ("spec.template", &[2, 3]),
            "daemonsets.apps" => ("spec.template", &[2, 2]),
            "jobs.batch" => ("spec.template", &[2, 6]),
            "cronjobs.batch" => ("spec.jobTemplate.spec.template", &[2, 5, 2, 6]),
            "podtemplates" => ("template", &[2]),
            _ => return None,
        };
        Some(Self { path, numbers })
    }

    /// Whether a JSON patch writes to the template's labels, or to something around them.
    pub fn may_be_changed_by(self, patch: &json_patch::Patch) -> bool {
        let labels = format!("/{}/metadata/labels/", self.path.replace('.', "/"));
        patch.iter().any(|operation| {
            let path = operation.path().as_str();
            labels.starts_with(path) || path.starts_with(&labels)
        })
    }

    /// The labels among `pod_keys` that the template in `workload` sets.
    pub fn derived_labels(
        self,
        workload: &Manifest,
        pod_keys: DerivedKeys<'_>,
    ) -> Vec<TemplateLabel> {
        let labels: Vec<_> = match workload {
            Manifest::Json(object) => {
                let template = self.path.split('.').fold(object, |value, key| &value[key]);
                (template["metadata"]["labels"]
                    .as_object()
                    .into_iter()
                    .flatten())
                .filter_map(|(key, value)| Some((key.as_str(), value.as_str()?)))
                .collect()
            }
            Manifest::Protobuf { raw, .. } => (proto::descend(raw, self.numbers))
                .and_then(|template| proto::descend(template, &[meta::FIELD]))
                .map(|metadata| proto::map(metadata, meta::LABELS).flatten().collect())
                .unwrap_or_default(),
        };
        let derived = labels.into_iter().filter(|(key, _)| pod_keys.contains(key));
        derived
            .map(|(key, value)| TemplateLabel {
                field: format!("{}.metadata.labels", self.path),
                key: key.to_owned(),
                value: value.to_owned(),
            })
            .collect()
    }
}
