//! Where common scalars sit in the protobuf form of built-in types.
//!
//! Kubernetes never renumbers a field, so the table holds for every version. A path that is not
//! here is read from JSON.

use std::borrow::Cow;

use super::field_path::Segment;
use super::{Found, Malformed, proto, text};
use Leaf::{Bool, Int, Map, SetBool, SetInt, Text};

/// Protobuf writes zero values that JSON leaves out. Both must read the same, so a zero counts as
/// absent except for the `Set` kinds, which JSON writes whenever protobuf does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Leaf {
    Text,
    Int,
    Bool,
    SetInt,
    SetBool,
    /// A map of strings; the path's last segment is the key.
    Map,
}

type Row = (&'static str, &'static [u32], Leaf);

const METADATA: &[Row] = &[
    ("metadata.name", &[1, 1], Text),
    ("metadata.generateName", &[1, 2], Text),
    ("metadata.namespace", &[1, 3], Text),
    ("metadata.uid", &[1, 5], Text),
    ("metadata.resourceVersion", &[1, 6], Text),
    ("metadata.generation", &[1, 7], Int),
    ("metadata.labels", &[1, 11], Map),
    ("metadata.annotations", &[1, 12], Map),
];

const POD: &[Row] = &[
    ("spec.containers[].name", &[2, 2, 1], Text),
    ("spec.containers[].image", &[2, 2, 2], Text),
    ("spec.restartPolicy", &[2, 3], Text),
    ("spec.terminationGracePeriodSeconds", &[2, 4], SetInt),
    ("spec.dnsPolicy", &[2, 6], Text),
    ("spec.nodeSelector", &[2, 7], Map),
    ("spec.serviceAccountName", &[2, 8], Text),
    ("spec.nodeName", &[2, 10], Text),
    ("spec.hostNetwork", &[2, 11], Bool),
    ("spec.hostname", &[2, 16], Text),
    ("spec.subdomain", &[2, 17], Text),
    ("spec.schedulerName", &[2, 19], Text),
    ("spec.priorityClassName", &[2, 24], Text),
    ("spec.priority", &[2, 25], SetInt),
    ("spec.runtimeClassName", &[2, 29], Text),
    ("status.phase", &[3, 1], Text),
    ("status.reason", &[3, 4], Text),
    ("status.hostIP", &[3, 5], Text),
    ("status.podIP", &[3, 6], Text),
    ("status.qosClass", &[3, 9], Text),
    ("status.nominatedNodeName", &[3, 11], Text),
];

const CORE_EVENT: &[Row] = &[
    ("involvedObject.kind", &[2, 1], Text),
    ("involvedObject.namespace", &[2, 2], Text),
    ("involvedObject.name", &[2, 3], Text),
    ("involvedObject.uid", &[2, 4], Text),
    ("involvedObject.apiVersion", &[2, 5], Text),
    ("involvedObject.resourceVersion", &[2, 6], Text),
    ("involvedObject.fieldPath", &[2, 7], Text),
    ("reason", &[3], Text),
    ("source.component", &[5, 1], Text),
    ("type", &[9], Text),
    ("reportingComponent", &[14], Text),
];

const EVENT: &[Row] = &[
    ("reportingController", &[4], Text),
    ("reason", &[7], Text),
    ("regarding.kind", &[8, 1], Text),
    ("regarding.namespace", &[8, 2], Text),
    ("regarding.name", &[8, 3], Text),
    ("regarding.uid", &[8, 4], Text),
    ("regarding.apiVersion", &[8, 5], Text),
    ("regarding.resourceVersion", &[8, 6], Text),
    ("regarding.fieldPath", &[8, 7], Text),
    ("type", &[11], Text),
];

fn rows(resource: &str) -> &'static [Row] {
    match resource {
        "pods" => POD,
        "events" => CORE_EVENT,
        "events.events.k8s.io" => EVENT,
        "configmaps" => &[("data", &[2], Map), ("immutable", &[4], SetBool)],
        "secrets" => &[("type", &[3], Text)],
        "namespaces" | "persistentvolumeclaims" | "persistentvolumes" => {
            &[("status.phase", &[3, 1], Text)]
        }
        "nodes" => &[
            ("spec.providerID", &[2, 3], Text),
            ("spec.unschedulable", &[2, 4], Bool),
        ],
        "services" => &[
            ("spec.clusterIP", &[2, 3], Text),
            ("spec.type", &[2, 4], Text),
        ],
        "replicationcontrollers" | "replicasets.apps" => &[
            ("spec.replicas", &[2, 1], SetInt),
            ("status.replicas", &[3, 1], SetInt),
        ],
        "deployments.apps" | "statefulsets.apps" => &[("spec.replicas", &[2, 1], SetInt)],
        "jobs.batch" => &[("status.succeeded", &[3, 5], Int)],
        "certificatesigningrequests.certificates.k8s.io" => &[("spec.signerName", &[2, 7], Text)],
        "clustertrustbundles.certificates.k8s.io" => &[("spec.signerName", &[2, 1], Text)],
        "resourceslices.resource.k8s.io" => &[
            ("spec.driver", &[2, 1], Text),
            ("spec.pool.name", &[2, 2, 1], Text),
            ("spec.nodeName", &[2, 3], Text),
        ],
        _ => &[],
    }
}

/// Field numbers to follow, each with the occurrence to take.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Route {
    steps: Vec<(u32, usize)>,
    leaf: Leaf,
    map_key: Option<String>,
}

pub(super) fn route(resource: &str, segments: &[Segment]) -> Option<Route> {
    let mut rows = METADATA.iter().chain(rows(resource));
    rows.find_map(|row| follow(row, segments))
}

fn follow(&(path, numbers, leaf): &Row, segments: &[Segment]) -> Option<Route> {
    let mut segments = segments.iter();
    let mut steps = Vec::new();
    for (name, &number) in path.split('.').zip(numbers) {
        let list = name.strip_suffix("[]");
        if !matches!(segments.next()?, Segment::Key(key) if key == list.unwrap_or(name)) {
            return None;
        }
        steps.push(match list.map(|_| segments.next()) {
            None => (number, 0),
            Some(Some(Segment::Index(index))) => (number, *index),
            Some(_) => return None,
        });
    }
    let map_key = match (leaf, segments.as_slice()) {
        (Map, [Segment::Key(key)]) => Some(key.clone()),
        (Map, _) | (_, [_, ..]) => return None,
        (_, []) => None,
    };
    Some(Route {
        steps,
        leaf,
        map_key,
    })
}

impl Route {
    pub(super) fn read<'a>(&self, mut message: &'a [u8]) -> Result<Found<'a>, Malformed> {
        let Some((&(last, _), parents)) = self.steps.split_last() else {
            return Ok(Found::Absent);
        };
        for &(number, occurrence) in parents {
            match proto::repeated(message, number).nth(occurrence) {
                Some(field) => message = field?.bytes,
                None => return Ok(Found::Absent),
            }
        }
        if let Some(wanted) = &self.map_key {
            for entry in proto::map(message, last) {
                let (key, value) = entry?;
                if key == wanted {
                    return Ok(Found::Scalar(Cow::Borrowed(value)));
                }
            }
            return Ok(Found::Absent);
        }
        let Some(field) = proto::field(message, last)? else {
            return Ok(Found::Absent);
        };
        Ok(Found::Scalar(match self.leaf {
            Text | Int | Bool if field.bytes.is_empty() && field.varint == 0 => {
                return Ok(Found::Absent);
            }
            Text | Map => Cow::Borrowed(text(field.bytes)?),
            Int | SetInt => Cow::Owned(field.varint.cast_signed().to_string()),
            Bool | SetBool => Cow::Borrowed(if field.varint == 0 { "false" } else { "true" }),
        }))
    }
}
