//! A workload's sample pod, with a placeholder for each value that differs between its pods.

use fastrand::Rng;
use serde_json::{Value, json};

use super::workload::{ALPHABET, Kind, NOUNS, ROLES, Workload, word};

// No random text has a vowel, or a run this long.
pub const SUFFIX: &str = "aeiou";
pub const VOLUME_SUFFIX: &str = "uoiea";
pub const NODE: &str = "ip-10-000-000-000.ec2.internal";
pub const HOST_IP: &str = "10.255.255.251";
pub const POD_IP: &str = "10.255.255.252";
pub const CONTAINER_ID: &str = "iiiiiiiiiiiiiiiiiiiiiiiiiiiiiiiiiiiiiiiiiiiiiiiiiiiiiiiiiiiiiiii";
pub const CREATED: &str = "2001-01-01T00:00:01Z";
pub const STARTED: &str = "2001-01-01T00:00:02Z";
pub const READY: &str = "2001-01-01T00:00:03Z";
/// The keys of labels and annotations whose value is the pod's ordinal.
pub const POD_INDEX: &str = "apps.kubernetes.io/pod-index";
pub const COMPLETION_INDEX: &str = "batch.kubernetes.io/job-completion-index";

const HEX: &[u8] = b"0123456789abcdef";
const SETTINGS: &str =
    "HOST PORT URL TIMEOUT POOL_SIZE ENABLED REGION BUCKET TOPIC RETRIES LOG_LEVEL TOKEN";
const REGISTRIES: &str =
    "registry.example.com ghcr.io/example quay.io/example europe-docker.pkg.dev/example";
/// Name, image and arguments. Many workloads have the same.
const SIDECARS: [(&str, &str, &str); 4] = [
    (
        "istio-proxy",
        "docker.io/istio/proxyv2:1.24.2",
        "proxy sidecar --proxyLogLevel=warning",
    ),
    (
        "fluent-bit",
        "cr.fluentbit.io/fluent/fluent-bit:3.2.4",
        "--config=/fluent-bit/etc/main.conf",
    ),
    (
        "otel-agent",
        "docker.io/otel/opentelemetry-collector:0.116.1",
        "--config=/conf/agent.yaml",
    ),
    (
        "vault-agent",
        "docker.io/hashicorp/vault:1.18.3",
        "agent -config=/vault/agent.hcl",
    ),
];

/// Draws what the pods of one workload have in common.
struct Draw<'a> {
    workload: &'a Workload,
    rng: Rng,
    /// From 0 to 1: how much its authors have configured. Most have configured little.
    detail: f64,
    volumes: Vec<Value>,
}

/// The pod as its controller creates it, and the status that its kubelet then writes.
pub fn pod_and_status(workload: &Workload) -> (Value, Value) {
    let mut rng = Rng::with_seed(workload.seed);
    let mut draw = Draw {
        workload,
        detail: rng.f64().powi(14),
        rng,
        volumes: Vec::new(),
    };
    let mut pod = json!({"metadata": draw.metadata(), "spec": draw.spec()});
    draw.own(&mut pod);
    let status = status(&pod["spec"]);
    (pod, status)
}

pub fn ordinal(workload: &Workload) -> String {
    "0".repeat(workload.ordinal_digits() as usize)
}

fn text(rng: &mut Rng, alphabet: &[u8], length: usize) -> String {
    (0..length)
        .map(|_| char::from(alphabet[rng.usize(..alphabet.len())]))
        .collect()
}

fn push(list: &mut Value, item: Value) {
    match list {
        Value::Array(items) => items.push(item),
        _ => *list = json!([item]),
    }
}

impl Draw<'_> {
    /// True with a chance from `least` to `most`, by the detail.
    fn has(&mut self, least: f64, most: f64) -> bool {
        self.rng.f64() < least + (most - least) * self.detail
    }

    fn count(&mut self, most: f64) -> usize {
        (self.rng.f64() * (1.3 + most * self.detail)) as usize
    }

    fn word(&mut self, words: &'static str) -> &'static str {
        word(&mut self.rng, words)
    }

    fn version(&mut self) -> String {
        format!(
            "{}.{}.{}",
            self.rng.u8(..5),
            self.rng.u8(..40),
            self.rng.u8(..20)
        )
    }

    fn metadata(&mut self) -> Value {
        let name = &self.workload.name;
        let mut metadata = json!({"labels": {"app": name}, "annotations": {}});
        let optional = [
            ("labels", "app.kubernetes.io/name", name.clone()),
            ("labels", "app.kubernetes.io/version", self.version()),
            (
                "labels",
                "app.kubernetes.io/component",
                self.word(ROLES).into(),
            ),
            ("labels", "app.kubernetes.io/managed-by", "Helm".into()),
            ("labels", "team", self.word(NOUNS).into()),
            (
                "annotations",
                "checksum/config",
                text(&mut self.rng, HEX, 64),
            ),
            ("annotations", "prometheus.io/scrape", "true".into()),
            (
                "annotations",
                "prometheus.io/port",
                self.rng.u16(9000..9999).to_string(),
            ),
            (
                "annotations",
                "example.com/commit",
                text(&mut self.rng, HEX, 40),
            ),
        ];
        for (map, key, value) in optional {
            if self.has(0.15, 0.9) {
                metadata[map][key] = value.into();
            }
        }
        metadata
    }

    /// Adds what the controller does: a name, an owner and labels.
    fn own(&mut self, pod: &mut Value) {
        let Workload { name, kind, .. } = self.workload;
        let (hash, ordinal) = (text(&mut self.rng, ALPHABET, 10), ordinal(self.workload));
        let uid = [8, 4, 4, 4, 12]
            .map(|length| text(&mut self.rng, HEX, length))
            .join("-");
        let numbered = format!("{name}-{ordinal}");
        let (mut owner, mut api_version) = (name.clone(), "apps/v1");
        let labels = match kind {
            Kind::ReplicaSet => {
                owner = format!("{name}-{hash}");
                json!({"pod-template-hash": hash})
            }
            Kind::StatefulSet => {
                let claim = json!({"claimName": format!("data-{numbered}")});
                push(
                    &mut pod["spec"]["volumes"],
                    json!({"name": "data", "persistentVolumeClaim": claim}),
                );
                pod["spec"]["subdomain"] = json!(name);
                json!({
                    POD_INDEX: ordinal,
                    "controller-revision-hash": format!("{name}-{hash}"),
                    "statefulset.kubernetes.io/pod-name": numbered,
                })
            }
            Kind::Job => {
                api_version = "batch/v1";
                pod["spec"]["restartPolicy"] = "Never".into();
                pod["metadata"]["annotations"][COMPLETION_INDEX] = json!(ordinal);
                pod["metadata"]["finalizers"] = json!(["batch.kubernetes.io/job-tracking"]);
                json!({
                    COMPLETION_INDEX: ordinal,
                    "batch.kubernetes.io/controller-uid": uid,
                    "batch.kubernetes.io/job-name": name,
                })
            }
            Kind::DaemonSet => {
                let term = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [NODE]}]});
                let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}});
                pod["spec"]["affinity"] = json!({"nodeAffinity": required});
                json!({"controller-revision-hash": hash, "pod-template-generation": self.rng.u8(1..30).to_string()})
            }
        };
        if self.workload.has_ordinals() {
            pod["spec"]["hostname"] = json!(numbered);
        }
        let metadata = &mut pod["metadata"];
        for (key, value) in labels.as_object().into_iter().flatten() {
            metadata["labels"][key] = value.clone();
        }
        let prefix = if *kind == Kind::Job {
            &numbered
        } else {
            &owner
        };
        metadata["generateName"] = format!("{prefix}-").into();
        metadata["name"] = match kind {
            Kind::StatefulSet => json!(numbered),
            _ => format!("{prefix}-{SUFFIX}").into(),
        };
        metadata["ownerReferences"] = json!([{
            "apiVersion": api_version, "kind": format!("{kind:?}"), "name": owner, "uid": uid,
            "controller": true, "blockOwnerDeletion": true,
        }]);
    }

    fn spec(&mut self) -> Value {
        let name = &self.workload.name;
        let mut containers = vec![self.main_container()];
        for (name, image, arguments) in SIDECARS {
            if self.has(0.02, 0.4) {
                let arguments: Vec<_> = arguments.split(' ').collect();
                let resources = json!({"requests": {"cpu": "10m", "memory": "40Mi"}});
                let env = [from_field("POD_NAME", "metadata.name")];
                containers.push(json!({"name": name, "image": image, "args": arguments, "env": env, "resources": resources}));
            }
        }
        if self.has(0.35, 1.0) {
            let name = format!("kube-api-access-{VOLUME_SUFFIX}");
            let mount = json!({"name": name, "readOnly": true, "mountPath": "/var/run/secrets/kubernetes.io/serviceaccount"});
            for container in &mut containers {
                push(&mut container["volumeMounts"], mount.clone());
            }
            self.volumes.push(json!({"name": name, "projected": {"sources": [
                {"serviceAccountToken": {"expirationSeconds": 3607, "path": "token"}},
                {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
                {"downwardAPI": {"items": [{"path": "namespace", "fieldRef": {"fieldPath": "metadata.namespace"}}]}},
            ]}}));
        }
        let mut spec =
            json!({"nodeName": NODE, "serviceAccountName": name, "volumes": self.volumes});
        if self.has(0.02, 0.4) {
            let command = ["/bin/migrate", "--wait", self.word(NOUNS)];
            spec["initContainers"] =
                json!([{"name": "migrate", "image": containers[0]["image"], "command": command}]);
        }
        if self.has(0.1, 0.7) {
            spec["nodeSelector"] =
                json!({"example.com/pool": self.word("general compute memory spot")});
        }
        if self.has(0.05, 0.7) {
            spec["securityContext"] =
                json!({"runAsNonRoot": true, "runAsUser": self.rng.u16(1000..)});
        }
        spec["containers"] = containers.into();
        spec
    }

    fn main_container(&mut self) -> Value {
        let (registry, version) = (self.word(REGISTRIES), self.version());
        let image = format!("{registry}/{}:v{version}", self.workload.name);
        let (cpu, memory) = (self.rng.u32(1..40) * 50, self.rng.u32(1..64) * 64);
        let requests = json!({"cpu": format!("{cpu}m"), "memory": format!("{memory}Mi")});
        let mut container =
            json!({"name": self.word(ROLES), "image": image, "resources": {"requests": requests}});
        if self.has(0.2, 1.0) {
            container["resources"]["limits"] = json!({"memory": format!("{}Mi", 2 * memory)});
        }
        let port = self.rng.u16(3000..9000);
        if self.has(0.4, 1.0) {
            container["ports"] = json!([{"name": "http", "containerPort": port}]);
        }
        for probe in ["readinessProbe", "livenessProbe"] {
            if self.has(0.12, 0.9) {
                let get = json!({"path": self.word("/healthz /ready /status /actuator/health"), "port": port});
                container[probe] = json!({"httpGet": get, "periodSeconds": self.rng.u8(5..30)});
            }
        }
        let mut env: Vec<_> = (0..self.count(30.0)).map(|_| self.variable()).collect();
        env.sort_by_key(|it| it["name"].to_string());
        env.dedup_by_key(|it| it["name"].to_string());
        container["env"] = env.into();
        for number in 0..self.count(4.0) {
            let name = format!("{}-{number}", self.word("config certs cache tmp"));
            let source = format!("{}-{}", self.word(NOUNS), text(&mut self.rng, ALPHABET, 10));
            push(
                &mut container["volumeMounts"],
                json!({"name": name, "mountPath": format!("/etc/{name}")}),
            );
            self.volumes.push(match self.rng.u8(..3) {
                0 => json!({"name": name, "configMap": {"name": source}}),
                1 => json!({"name": name, "secret": {"secretName": source}}),
                _ => json!({"name": name, "emptyDir": {}}),
            });
        }
        container
    }

    fn variable(&mut self) -> Value {
        let (noun, setting) = (self.word(NOUNS), self.word(SETTINGS));
        let name = format!("{}_{setting}", noun.to_uppercase());
        let value = match self.rng.u8(..6) {
            0 => return from_field(&name, self.word("metadata.name status.podIP spec.nodeName")),
            1 => {
                return json!({"name": name, "valueFrom": {"secretKeyRef": {"name": noun, "key": setting}}});
            }
            2 => format!(
                "https://{noun}.{}.svc:{}",
                self.workload.namespace,
                self.rng.u16(3000..9000)
            ),
            3 => text(&mut self.rng, HEX, 32),
            4 => self.rng.u16(..).to_string(),
            _ => self.word("true false info eu-west-1 30s").to_owned(),
        };
        json!({"name": name, "value": value})
    }
}

fn from_field(name: &str, path: &str) -> Value {
    json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}})
}

fn status(spec: &Value) -> Value {
    let statuses = |member: &str, state: Value| -> Vec<_> {
        let one = |container: &Value| {
            let image = container["image"].as_str().unwrap_or_default();
            // One image has one digest, in whichever workload.
            let seed = image.bytes().fold(0, |sum: u64, it| {
                sum.wrapping_mul(131).wrapping_add(it.into())
            });
            let digest = text(&mut Rng::with_seed(seed), HEX, 64);
            json!({
                "name": container["name"], "state": state, "ready": true, "started": member == "containers",
                "image": image, "imageID": format!("{}@sha256:{digest}", image.split(':').next().unwrap_or(image)),
                "containerID": format!("containerd://{CONTAINER_ID}"),
            })
        };
        spec[member]
            .as_array()
            .into_iter()
            .flatten()
            .map(one)
            .collect()
    };
    let conditions = [
        ("Initialized", CREATED),
        ("Ready", READY),
        ("ContainersReady", READY),
        ("PodScheduled", CREATED),
    ]
    .map(|(kind, time)| json!({"type": kind, "status": "True", "lastTransitionTime": time}));
    let completed = json!({"terminated": {"exitCode": 0, "reason": "Completed", "startedAt": CREATED, "finishedAt": STARTED}});
    json!({"status": {
        "phase": "Running", "conditions": conditions, "startTime": CREATED,
        "hostIP": HOST_IP, "hostIPs": [{"ip": HOST_IP}], "podIP": POD_IP, "podIPs": [{"ip": POD_IP}],
        "initContainerStatuses": statuses("initContainers", completed),
        "containerStatuses": statuses("containers", json!({"running": {"startedAt": STARTED}})),
    }})
}
