//! The fields that each resource can be selected by, besides name and namespace.

use crate::wire::FieldPath;

/// A field selector's key, and where its value comes from.
#[derive(Clone, Debug)]
pub struct SelectableField {
    name: String,
    /// The first with a value counts.
    paths: Vec<FieldPath>,
    default: &'static str,
}

impl SelectableField {
    /// One of a CRD's `selectableFields`.
    pub fn custom(path: FieldPath) -> Self {
        Self {
            name: path.to_string(),
            paths: vec![path],
            default: "",
        }
    }

    /// The fields of a built-in resource. An older apiserver may know only some of them.
    pub fn built_in(resource: &str) -> Vec<Self> {
        let field = |name: &str| {
            let (paths, default): (&[&str], _) = match name {
                "spec.host" => (&["spec.nodeName"], ""),
                "spec.hostNetwork" | "spec.unschedulable" => (&[name], "false"),
                "status.replicas" => (&[name], "0"),
                "status.successful" => (&["status.succeeded"], "0"),
                "source" => (&["source.component", "reportingComponent"], ""),
                _ => (&[name], ""),
            };
            let path = |path: &&str| FieldPath::of(path.split('.')).in_resource(resource);
            Self {
                name: name.to_owned(),
                paths: paths.iter().map(path).collect(),
                default,
            }
        };
        names(resource).split_whitespace().map(field).collect()
    }

    /// The key that selectors use.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn paths(&self) -> &[FieldPath] {
        &self.paths
    }

    /// Takes from `found` one value for each of its paths.
    pub(crate) fn value<'a>(&self, found: impl Iterator<Item = &'a str>) -> &'a str {
        let values = found.take(self.paths.len()).filter(|v| !v.is_empty());
        let first = values.reduce(|first, _| first);
        first.unwrap_or(self.default)
    }
}

fn names(resource: &str) -> &'static str {
    match resource {
        "pods" => {
            "spec.nodeName spec.host spec.restartPolicy spec.schedulerName spec.serviceAccountName
             spec.hostNetwork status.phase status.podIP status.nominatedNodeName"
        }
        "events" => {
            "involvedObject.kind involvedObject.namespace involvedObject.name involvedObject.uid
             involvedObject.apiVersion involvedObject.resourceVersion involvedObject.fieldPath
             reason reportingComponent source type"
        }
        "events.events.k8s.io" => {
            "regarding.kind regarding.namespace regarding.name regarding.uid regarding.apiVersion
             regarding.resourceVersion regarding.fieldPath reason reportingController type"
        }
        "nodes" => "spec.unschedulable",
        "namespaces" => "status.phase",
        "secrets" => "type",
        "services" => "spec.clusterIP spec.type",
        "replicationcontrollers" | "replicasets.apps" => "status.replicas",
        "jobs.batch" => "status.successful",
        "certificatesigningrequests.certificates.k8s.io"
        | "clustertrustbundles.certificates.k8s.io" => "spec.signerName",
        "resourceslices.resource.k8s.io" => "spec.nodeName spec.driver spec.pool.name",
        _ => "",
    }
}
