use Obstacle::*;

use super::*;

const FOLDER: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

fn by_alias() -> Target {
    Target {
        host: APISERVER_NAME.to_owned(),
        port: 443,
        address: Some("10.96.0.7".to_owned()),
    }
}

fn by_dns() -> Target {
    Target {
        host: "kubeveil.kubeveil.svc".to_owned(),
        port: 6443,
        address: None,
    }
}

/// A pod as ServiceAccount admission leaves it, with a patch for itself and one for its container.
fn pod(of_pod: Value, of_container: Value) -> Value {
    let mut container = json!({"name": "main", "volumeMounts": [{"name": "kube-api-access-x", "mountPath": FOLDER}]});
    json_patch::merge(&mut container, &of_container);
    let sources = json!([{"serviceAccountToken": {"path": "token"}}, {"configMap": {"name": "kube-root-ca.crt"}}]);
    let volumes = json!([{"name": "kube-api-access-x", "projected": {"sources": sources}}]);
    let mut pod =
        json!({"metadata": {"name": "a"}, "spec": {"containers": [container], "volumes": volumes}});
    json_patch::merge(&mut pod, &of_pod);
    pod
}

/// Also checks that a pod which is left alone is unchanged, and that a second call changes nothing.
fn outcome(pod: &Value, target: &Target) -> Option<Obstacle> {
    let mut routed = pod.clone();
    let found = obstacle(pod).or_else(|| apply(&mut routed, target).pop().map(|it| it.1));
    assert_eq!(found.is_some(), routed == *pod, "{pod}");
    assert_eq!(
        found.is_none(),
        servers(&routed).all(|it| it.1.is_some()),
        "{pod}"
    );
    if found.is_none() {
        let mut again = routed.clone();
        assert_eq!((apply(&mut again, target), again), (Vec::new(), routed));
    }
    found
}

#[test]
fn a_pod_that_might_not_reach_the_proxy_is_left_alone() {
    let spec = |spec| json!({"spec": spec});
    let affinity = |operator| {
        let terms = json!([{"matchExpressions": [{"key": "kubernetes.io/os", "operator": operator, "values": ["windows"]}]}]);
        spec(
            json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}}),
        )
    };
    let ndots = |n| spec(json!({"dnsConfig": {"options": [{"name": "ndots", "value": n}]}}));
    let dns = |labels| json!({"metadata": {"labels": labels}, "spec": {"dnsPolicy": "Default"}});
    let critical = json!({"hostNetwork": true, "priorityClassName": "system-node-critical"});
    for (patch, with_alias, with_dns) in [
        (json!({}), None, None),
        (
            spec(json!({"os": {"name": "windows"}})),
            Some(Windows),
            Some(Windows),
        ),
        (
            spec(json!({"nodeSelector": {"kubernetes.io/os": "windows"}})),
            Some(Windows),
            Some(Windows),
        ),
        (affinity("In"), Some(Windows), Some(Windows)),
        (affinity("NotIn"), None, None),
        (ndots("2"), None, Some(Resolver)),
        (ndots("3"), None, None),
        (spec(json!({"hostNetwork": true})), None, Some(Resolver)),
        (spec(critical), Some(NodeNetwork), Some(NodeNetwork)),
        (dns(json!({"k8s-app": "kube-dns"})), Some(Dns), Some(Dns)),
        (
            dns(json!({"k8s-app": "kube-dns", LABEL: "true"})),
            None,
            Some(Resolver),
        ),
        (
            spec(json!({"hostAliases": [{"ip": "10.0.0.1", "hostnames": ["db"]}]})),
            None,
            None,
        ),
        (
            spec(json!({"hostAliases": [{"ip": "10.0.0.1", "hostnames": ["kubernetes"]}]})),
            Some(Resolver),
            None,
        ),
    ] {
        let pod = pod(patch, json!({}));
        assert_eq!(
            [by_alias(), by_dns()].map(|it| outcome(&pod, &it)),
            [with_alias, with_dns],
            "{pod}"
        );
    }
}

#[test]
fn a_container_whose_environment_might_lead_elsewhere_is_left_alone() {
    let env = |pairs: &[(&str, &str)]| json!({"env": Value::from_iter(pairs.iter().map(|(name, value)| json!({"name": name, "value": value})))});
    let proxy = ("HTTPS_PROXY", "http://outside:3128");
    let hosts = json!([{"name": "kube-api-access-x", "mountPath": FOLDER}, {"name": "h", "mountPath": "/etc/hosts"}]);
    for (patch, expected) in [
        (
            env(&[("KUBERNETES_SERVICE_PORT", "6443")]),
            Some(SetsAddress),
        ),
        (
            env(&[proxy, ("NO_PROXY", "10.96.0.0/12,.svc")]),
            Some(HttpsProxy),
        ),
        (env(&[proxy, ("NO_PROXY", "a, kubernetes")]), None),
        (
            env(&[proxy, ("NO_PROXY", "kubernetes"), ("no_proxy", "a")]),
            Some(HttpsProxy),
        ),
        (env(&[("https_proxy", "")]), None),
        (
            json!({"envFrom": [{"secretRef": {"name": "a"}}]}),
            Some(EnvFrom),
        ),
        (
            json!({"envFrom": [{"prefix": "KUBERNETES_"}]}),
            Some(EnvFrom),
        ),
        (json!({"envFrom": [{"prefix": "APP_"}]}), None),
        (json!({"volumeMounts": hosts}), Some(Resolver)),
    ] {
        let pod = pod(json!({}), patch);
        assert_eq!(outcome(&pod, &by_alias()), expected, "{pod}");
    }
    let opted_in = pod(
        json!({"metadata": {"labels": {LABEL: "true"}}}),
        json!({"envFrom": [{}]}),
    );
    assert_eq!(outcome(&opted_in, &by_alias()), None);
}

#[test]
fn a_volume_is_changed_only_if_nobody_can_send_it_again() {
    let own = |metadata, volume: Value| {
        let mounts = json!({"volumeMounts": [{"name": volume["name"], "mountPath": FOLDER}]});
        pod(
            json!({"metadata": metadata, "spec": {"volumes": [volume]}}),
            mounts,
        )
    };
    let secret = |name| json!({"name": name, "secret": {"secretName": "token"}});
    let generated = || json!({"generateName": "a-"});
    let managed = json!({"managedFields": [{"fieldsV1": {"f:spec": {"f:volumes": {r#"k:{"name":"kube-api-access-own"}"#: {}}}}}]});
    for (pod, expected) in [
        (own(json!({}), secret("token")), Some(OwnVolume)),
        (own(managed, secret("kube-api-access-own")), Some(OwnVolume)),
        (own(generated(), secret("token")), None),
        (
            own(generated(), json!({"name": "a", "emptyDir": {}})),
            Some(TokenVolume),
        ),
        (
            pod(
                json!({"spec": {"volumes": null}}),
                json!({"volumeMounts": null}),
            ),
            Some(NoToken),
        ),
    ] {
        assert_eq!(outcome(&pod, &by_alias()), expected, "{pod}");
    }
}

#[test]
fn a_later_call_follows_what_has_changed_since() {
    let (mut pod, mut target) = (pod(json!({}), json!({})), by_alias());
    apply(&mut pod, &target);
    target.address = Some("10.96.0.8".to_owned());
    assert_eq!(apply(&mut pod, &target), []);
    assert_eq!(
        pod["spec"]["hostAliases"],
        json!([{"ip": "10.96.0.8", "hostnames": ["kubernetes"]}])
    );

    let proxy = json!({"name": "HTTPS_PROXY", "value": "http://outside"});
    let env = "/spec/containers/0/env";
    pod.pointer_mut(env)
        .unwrap()
        .as_array_mut()
        .unwrap()
        .push(proxy.clone());
    assert_eq!(apply(&mut pod, &target), [("main".to_owned(), HttpsProxy)]);
    assert_eq!(pod.pointer(env), Some(&json!([proxy])));
}
