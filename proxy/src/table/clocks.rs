//! Which columns of a Table show the time since something, and where an object has that time.

use jiff::Timestamp;
use jsonpath_rust::parser::model::JpQuery;
use jsonpath_rust::parser::parse_json_path;
use jsonpath_rust::query::js_path_process;
use kubeveil_cache::wire::{Document, FieldPath, json};
use serde_json::Value;

const CREATED: &str = "metadata.creationTimestamp";

/// The built-in resources whose printers are known. Two are left out because a row depends on the
/// others: FlowSchemas are sorted by precedence, and only the newest default StorageClass is marked.
const KNOWN: &str = "apiservices certificatesigningrequests clusterrolebindings clustertrustbundles
    configmaps controllerrevisions cronjobs csidrivers csinodes csistoragecapacities
    customresourcedefinitions daemonsets deployments
    deviceclasses endpoints endpointslices events horizontalpodautoscalers
    ingressclasses ingresses ipaddresses jobs leases mutatingadmissionpolicies
    mutatingadmissionpolicybindings mutatingwebhookconfigurations namespaces networkpolicies nodes
    persistentvolumeclaims persistentvolumes poddisruptionbudgets pods podtemplates priorityclasses
    prioritylevelconfigurations replicasets replicationcontrollers resourceclaims
    resourceclaimtemplates resourcequotas resourceslices rolebindings runtimeclasses secrets
    serviceaccounts servicecidrs services statefulsets validatingadmissionpolicies
    validatingadmissionpolicybindings validatingwebhookconfigurations volumeattachments
    volumeattributesclasses";

/// Newer resources, whose columns may still change. A row of theirs is forwarded if it shows an age
/// in a column whose clock is not known.
const CHANGING: &str =
    "compositepodgroups devicetaintrules evictionrequests evictions leasecandidates
    podcertificaterequests podgroups resourcepoolstatusrequests storageversionmigrations
    storageversions workloads";

pub(super) enum TimeSource {
    /// The first of these fields that is set.
    Fields(Vec<FieldPath>),
    /// A CRD's `jsonPath` that is more than a plain path.
    JsonPath(JpQuery),
    /// A Job's start, until it completes.
    JobStart,
    /// A pod's last restart, which its cell shows as in `3 (5m ago)`.
    PodRestart,
}

fn fields(paths: &str) -> Option<TimeSource> {
    let paths = paths
        .split_whitespace()
        .map(|it| FieldPath::of(it.split('.')));
    Some(TimeSource::Fields(paths.collect()))
}

/// The clock of each column of a built-in resource. `None` if its printer is not known.
pub(super) fn of_built_in(plural: &str, columns: &[&str]) -> Option<Vec<Option<TimeSource>>> {
    const FIRST_SEEN: &str = "firstTimestamp deprecatedFirstTimestamp eventTime";
    let is_among = |list: &str| list.split_whitespace().any(|it| it == plural);
    let source = |column: &&str| match (plural, *column) {
        (_, "Age") => fields(CREATED),
        ("pods", "Restarts") => Some(TimeSource::PodRestart),
        ("jobs", "Duration") => Some(TimeSource::JobStart),
        ("cronjobs", "Last Schedule") => fields("status.lastScheduleTime"),
        ("events", "First Seen") => fields(FIRST_SEEN),
        ("events", "Last Seen") => fields(&format!(
            "series.lastObservedTime lastTimestamp deprecatedLastTimestamp {FIRST_SEEN}"
        )),
        ("devicetaintrules", "TimeAdded") => fields("spec.taint.timeAdded"),
        _ if is_among(CHANGING) => fields(""),
        _ => None,
    };
    let is_known = columns == ["Name", "Created At"] || is_among(KNOWN) || is_among(CHANGING);
    // The row of an IPAddress has its age in a cell that no column is defined for.
    let undefined = (plural == "ipaddresses" && !columns.contains(&"Age")).then_some(&"Age");
    is_known.then(|| columns.iter().chain(undefined).map(source).collect())
}

/// The same for a custom resource with these `additionalPrinterColumns`.
pub(super) fn of_custom(printer_columns: &[Value]) -> Option<Vec<Option<TimeSource>>> {
    let mut clocks = vec![None];
    if printer_columns.is_empty() {
        clocks.push(fields(CREATED));
    }
    for column in printer_columns {
        let path = column["jsonPath"].as_str()?;
        clocks.push(match FieldPath::parse(path) {
            _ if column["type"] != "date" => None,
            Ok(plain) => Some(TimeSource::Fields(vec![plain])),
            Err(_) => Some(TimeSource::JsonPath(
                parse_json_path(&format!("${path}")).ok()?,
            )),
        });
    }
    Some(clocks)
}

fn time(text: &str) -> Option<Timestamp> {
    // Go's zero time is printed as `<unknown>`.
    text.parse().ok().filter(|_| text != "0001-01-01T00:00:00Z")
}

fn member(object: Document<'_>, key: &str) -> Option<Value> {
    serde_json::from_slice(json::member(object.bytes, key).ok()??).ok()
}

impl TimeSource {
    /// The time that the cell of `object` counts from. `None` if that cell does not tick.
    pub fn start(&self, object: Document<'_>) -> Option<Timestamp> {
        match self {
            Self::Fields(paths) => {
                (paths.iter()).find_map(|it| time(object.read(it).ok()?.scalar()?))
            }
            Self::JsonPath(query) => {
                let object: Value = serde_json::from_slice(object.bytes).ok()?;
                let first = js_path_process(query, &object).ok()?.into_iter().next()?;
                time(first.val().as_str()?)
            }
            Self::JobStart => {
                let status =
                    member(object, "status").filter(|it| it["completionTime"].is_null())?;
                time(status["startTime"].as_str()?)
            }
            Self::PodRestart => last_restart(&member(object, "spec")?, &member(object, "status")?),
        }
    }
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// While a pod initializes, the init containers that have had their turn count. Afterwards its
/// sidecars and ordinary containers do.
fn last_restart(spec: &Value, status: &Value) -> Option<Timestamp> {
    let is_sidecar = |status: &Value| {
        let mut all = list(&spec["initContainers"]).iter();
        all.any(|it| it["name"] == status["name"] && it["restartPolicy"] == "Always")
    };
    let is_done = |it: &Value| {
        it["state"]["terminated"]["exitCode"] == 0 || (is_sidecar(it) && it["started"] == true)
    };
    let init = list(&status["initContainerStatuses"]);
    let current = init.iter().position(|it| !is_done(it));
    let mut counted = Vec::from_iter(&init[..current.map_or(init.len(), |it| it + 1)]);
    let mut conditions = list(&status["conditions"]).iter();
    if current.is_none()
        || conditions.any(|it| it["type"] == "Initialized" && it["status"] == "True")
    {
        counted.retain(|it| is_sidecar(it));
        counted.extend(list(&status["containerStatuses"]));
    }
    let finished = |it: &&Value| time(it["lastState"]["terminated"]["finishedAt"].as_str()?);
    counted.iter().filter_map(finished).max()
}
