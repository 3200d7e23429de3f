//! Pointing a new pod's in-cluster configuration at the proxy.

mod bundle;
mod obstacles;
#[cfg(test)]
mod tests;

use serde_json::{Value, json};

pub use obstacles::{Obstacle, of_pod as obstacle};

/// On a namespace, `true` routes its new pods, and `opt-in` those that have `true` themselves.
/// On a pod, `false` leaves it alone.
pub const LABEL: &str = "kubeveil.io/route";
/// Selects the namespaces in which pods are routed.
pub const NAMESPACES: &str = "kubeveil.io/route in (true,opt-in)";
/// The ConfigMap whose CAs trust both the proxy and the apiserver.
pub const BUNDLE: &str = "kubeveil-root-ca.crt";
/// Its one key.
pub const BUNDLE_KEY: &str = "ca.crt";
/// A name in every apiserver's certificate, so a pod that calls the proxy by it can reach either.
/// The longer ones are hard-coded in programs that may not trust the proxy, and must keep their meaning.
pub const APISERVER_NAME: &str = "kubernetes";

const ADDRESS: [&str; 3] = [
    "KUBERNETES_SERVICE_HOST",
    "KUBERNETES_SERVICE_PORT",
    "KUBERNETES_SERVICE_PORT_HTTPS",
];
const CONTAINERS: [&str; 2] = ["initContainers", "containers"];

/// What routed pods call.
#[derive(Clone, Debug)]
pub struct Target {
    /// A name in the proxy's certificate.
    pub host: String,
    /// That of the Service.
    pub port: u16,
    /// The Service's ClusterIP. With it, a pod needs no DNS.
    pub address: Option<String>,
}

impl Target {
    fn alias(&self) -> Option<Value> {
        Some(json!({"ip": self.address.as_ref()?, "hostnames": [self.host]}))
    }

    fn variables(&self) -> [Value; 3] {
        let ([host, ports @ ..], port) = (ADDRESS, self.port.to_string());
        let [plain, https] = ports.map(|name| json!({"name": name, "value": port}));
        [json!({"name": host, "value": self.host}), plain, https]
    }
}

fn each(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or("")
}

fn containers(pod: &Value) -> impl Iterator<Item = &Value> {
    CONTAINERS.iter().flat_map(|list| each(&pod["spec"][list]))
}

fn variable<'a>(container: &'a Value, name: &str) -> Option<&'a Value> {
    each(&container["env"]).find(|it| it["name"] == name)
}

/// Whether a namespace whose [`LABEL`] has this value asks for `pod` to be routed.
pub fn is_selected(namespace_label: &str, pod: &Value) -> bool {
    namespace_label == "true" || (namespace_label == "opt-in" && obstacles::is_opted_in(pod))
}

/// The name of each container of a stored pod, and its `host:port` if any release has routed it.
pub fn servers(pod: &Value) -> impl Iterator<Item = (&str, Option<String>)> {
    containers(pod).map(|container| {
        let [host, port, _] = ADDRESS.map(|it| variable(container, it)?["value"].as_str());
        let server = host.zip(port).filter(|_| bundle::is_in(pod));
        (
            text(&container["name"]),
            server.map(|(host, port)| format!("{host}:{port}")),
        )
    })
}

/// Routes each container that it can of a pod that has no [`obstacle`], and returns the names of
/// the others. A second call changes nothing, unless another webhook has added an obstacle.
pub fn apply(pod: &mut Value, target: &Target) -> Vec<(String, Obstacle)> {
    let (variables, was_routed) = (target.variables(), bundle::is_in(pod));
    if let Some(alias) = target.alias().filter(|_| was_routed)
        && let Some(aliases) = pod
            .pointer_mut("/spec/hostAliases")
            .and_then(Value::as_array_mut)
    {
        // A pod that is restored from a backup has the address of an earlier Service.
        let ours = aliases
            .iter_mut()
            .filter(|it| it["hostnames"] == alias["hostnames"]);
        ours.for_each(|it| *it = alias.clone());
    }
    let original = pod.clone();
    let mut volumes: Vec<_> = each(&original["spec"]["volumes"]).cloned().collect();
    let (mut left_alone, mut routes_any) = (Vec::new(), false);
    for list in CONTAINERS {
        let containers = pod
            .pointer_mut(&format!("/spec/{list}"))
            .and_then(Value::as_array_mut);
        for container in containers.into_iter().flatten().filter(|it| it.is_object()) {
            let before = container.clone();
            let is_routed = was_routed
                && variables
                    .iter()
                    .all(|it| each(&before["env"]).any(|own| own == it));
            let own = || {
                each(&before["env"])
                    .filter(|it| !is_routed || !variables.contains(it))
                    .cloned()
            };
            if is_routed {
                container["env"] = own().collect();
            }
            let obstacle = obstacles::of_container(&original, container, target);
            match obstacle.map_or_else(|| bundle::trust(&original, container, &volumes), Err) {
                Ok(_) if is_routed => *container = before,
                Ok(changed) => {
                    // They come first, so that the container's own variables can refer to them.
                    container["env"] = variables.iter().cloned().chain(own()).collect();
                    (volumes, routes_any) = (changed, true);
                }
                Err(obstacle) => left_alone.push((text(&before["name"]).to_owned(), obstacle)),
            }
        }
    }
    if routes_any {
        pod["spec"]["volumes"] = volumes.into();
        let aliases = || each(&original["spec"]["hostAliases"]);
        if let Some(alias) = target.alias().filter(|new| aliases().all(|it| it != new)) {
            pod["spec"]["hostAliases"] = aliases().cloned().chain([alias]).collect();
        }
    }
    left_alone
}
