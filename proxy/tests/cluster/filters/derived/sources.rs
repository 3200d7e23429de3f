//! Every source of a derived label, in every form of reply.

use kubeveil_filters::derived::label_value;

use crate::filters::{encodings, on_both_paths, proxy_for};
use crate::support::*;

const METADATA: &str = "application/json;as=PartialObjectMetadataList;v=v1;g=meta.k8s.io";
const PROTOBUF_METADATA: &str =
    "application/vnd.kubernetes.protobuf;as=PartialObjectMetadataList;v=v1;g=meta.k8s.io";

on_both_paths!(
    every_source_selects_and_shows_in_every_form,
    a_key_that_means_nothing_gets_400_with_the_cause,
    pages_of_a_derived_selector_add_up,
    a_field_without_protobuf_numbers_is_answered_in_json,
);

async fn every_source_selects_and_shows_in_every_form(source: Source) {
    let cluster = cluster().await;
    let project = "c-9mj66:p-8v8fr";
    let namespace = named(&unique("sources")).labelled("team", "payments");
    let ns = cluster
        .namespace_from(namespace.annotated("example.com/id", project))
        .await;
    let owner = json!([{"apiVersion": "batch/v1", "kind": "Job", "name": "nightly", "uid": "u-1", "controller": true}]);
    let chosen = (pod("a").with("metadata.ownerReferences", owner))
        .annotated("prometheus.io/scrape", "true")
        .with(
            "spec.containers",
            json!([{"name": "main", "image": "nginx:1.27"}]),
        )
        .with("spec.nodeSelector", json!({"example.com/disk": "ssd"}))
        .with("spec.terminationGracePeriodSeconds", 45)
        .with("spec.hostNetwork", true);
    cluster.create(ns.pods(), chosen).await;
    // What it stores under derived keys must not select it.
    let posing = pod("b")
        .labelled("scrape", "true")
        .labelled("team", "other");
    cluster
        .create(
            ns.pods(),
            posing.labelled("owner.kubeveil.io/name", "nightly"),
        )
        .await;
    let rule = |key: &str, source: &str, from: &str| json!({"resources": ["Pods"], "key": key, source: from});
    let rules = json!({"derivedLabels": [
        rule("image", "field", "spec.containers[0].image"),
        rule("disk", "field", r#"spec.nodeSelector["example.com/disk"]"#),
        rule("scrape", "annotation", "prometheus.io/scrape"),
        rule("team", "namespaceLabel", "team"),
        rule("project", "namespaceAnnotation", "example.com/id"),
    ]});
    let proxy = proxy_for(source, "pods", rules).await;

    let image = kubeveil(&["label-value", "nginx:1.27"]).await.ok();
    let cases: [(&str, &str, &[&str]); 11] = [
        ("image", image.trim(), &["a"]),
        ("disk", "ssd", &["a"]),
        ("scrape", "true", &["a"]),
        ("team", "payments", &["a", "b"]),
        ("project", &label_value(project), &["a", "b"]),
        (
            "field.kubeveil.io/spec.terminationGracePeriodSeconds",
            "45",
            &["a"],
        ),
        ("field.kubeveil.io/spec.hostNetwork", "true", &["a"]),
        ("owner.kubeveil.io/kind", "Job", &["a"]),
        ("owner.kubeveil.io/name", "nightly", &["a"]),
        ("owner.kubeveil.io/uid", "u-1", &["a"]),
        ("namespace.kubeveil.io/team", "payments", &["a", "b"]),
    ];
    let metadata = [(METADATA, source), (PROTOBUF_METADATA, source)];
    for (key, value, expected) in cases {
        let list = Request::get(ns.pods())
            .at("0")
            .labels(format!("{key}={value}"));
        for (accept, source) in encodings(source).into_iter().chain(metadata) {
            let reply = proxy
                .lists(list.clone().accept(accept), source, expected)
                .await;
            assert_eq!(
                reply.header("content-type"),
                accept.split(';').next().unwrap()
            );
            for item in items(&reply) {
                assert_eq!(item.label(key), Some(value), "{accept}");
                assert_eq!(item.label("team"), Some("payments"), "{accept}");
                assert_eq!(item.get("spec").is_some(), accept == JSON, "{accept}");
            }
        }
        let yaml = proxy.send(list.clone().accept("application/yaml")).await;
        assert_eq!(yaml.header("content-type"), "application/yaml");
        let yaml: Value = serde_saphyr::from_slice(&yaml.body).unwrap();
        assert_eq!(yaml["items"], proxy.json(&list).await["items"]);
    }
    let slow =
        Request::get(ns.pods()).labels("field.kubeveil.io/spec.terminationGracePeriodSeconds>44");
    proxy.lists(slow, source, &["a"]).await;
    let posing = proxy.json(ns.path("pods/b")).await;
    assert_eq!(
        (posing.label("scrape"), posing.label("team")),
        (None, Some("payments"))
    );
    let owned = Request::get(ns.pods()).labels("!owner.kubeveil.io/name");
    assert_eq!(
        items(&proxy.lists(owned, source, &["b"]).await)[0].label("owner.kubeveil.io/name"),
        None
    );
}

async fn a_key_that_means_nothing_gets_400_with_the_cause(source: Source) {
    let cluster = cluster().await;
    let ns = cluster.namespace().await;
    cluster.create(ns.pods(), pod("a")).await;
    let proxy = proxy_for(source, "pods", json!({})).await;
    for (key, cause) in [
        ("owner.kubeveil.io/colour", "unknown label"),
        ("fields.kubeveil.io/spec.nodeName", "unknown label"),
        ("field.kubeveil.io/spec..x", "empty key"),
        ("field.kubeveil.io/metadata.labels", "a map or a list"),
        ("field.kubeveil.io/spec.containers", "a map or a list"),
        ("field.kubeveil.io/spec.containers.image", "a map or a list"),
    ] {
        let reply = proxy
            .send(Request::get(ns.pods()).labels(format!("{key}=x")))
            .await;
        assert_eq!(reply.status, 400, "{key}: {reply:?}");
        assert!(reply.text().contains(cause), "{key}: {reply:?}");
    }
}

async fn pages_of_a_derived_selector_add_up(source: Source) {
    let cluster = cluster().await;
    let ns = cluster.namespace().await;
    for number in 0..7 {
        let node = ["even", "odd"][number % 2];
        cluster
            .create(
                ns.pods(),
                pod(&format!("p{number}")).with("spec.nodeName", node),
            )
            .await;
    }
    let proxy = proxy_for(source, "pods", json!({})).await;
    for (accept, source) in encodings(source) {
        let list = Request::get(ns.pods())
            .labels("field.kubeveil.io/spec.nodeName=even")
            .accept(accept);
        proxy.lists(&list, source, &["p0", "p2", "p4", "p6"]).await;
        let (mut all, mut token, mut pages) = (Vec::new(), String::new(), 0);
        while pages == 0 || !token.is_empty() {
            let page = proxy
                .send(list.clone().query("limit", "3").query("continue", &token))
                .await;
            let metadata = &decode(&page)["metadata"];
            assert!(metadata["remainingItemCount"].is_null());
            token = metadata["continue"].as_str().unwrap_or("").to_owned();
            all.extend(names(&page));
            pages += 1;
        }
        assert_eq!(
            (all.join(" "), pages > 1),
            ("p0 p2 p4 p6".into(), true),
            "{accept}"
        );
    }
}

async fn a_field_without_protobuf_numbers_is_answered_in_json(source: Source) {
    let cluster = cluster().await;
    let ns = cluster.namespace().await;
    cluster
        .create(ns.pods(), pod("a").with("spec.hostPID", true))
        .await;
    let proxy = proxy_for(source, "pods", json!({})).await;
    let list = Request::get(ns.pods()).labels("field.kubeveil.io/spec.hostPID=true");
    let either = list.clone().accept(&format!("{PROTOBUF}, */*"));
    assert_eq!(
        proxy
            .lists(either, source, &["a"])
            .await
            .header("content-type"),
        JSON
    );
    assert_eq!(proxy.send(list.accept(PROTOBUF)).await.status, 406);
}

#[tokio::test]
async fn protobuf_field_numbers_read_what_json_shows() {
    let (cluster, proxy) = shared().await;
    let ns = cluster.namespace().await;
    let spec = json!({
        "nodeName": "n", "hostname": "h", "subdomain": "s", "schedulerName": "x", "dnsPolicy": "Default",
        "restartPolicy": "Never", "serviceAccountName": "sa", "terminationGracePeriodSeconds": 0,
        "containers": pod("a")["spec"]["containers"],
    });
    cluster.create(ns.pods(), pod("a").with("spec", spec)).await;
    let status = json!({"phase": "Failed", "reason": "Evicted", "hostIP": "192.0.2.1", "podIP": "192.0.2.2"});
    cluster
        .patch(ns.path("pods/a/status"), json!({"status": status}))
        .await;
    let service = json!({"ports": [{"port": 80}], "clusterIP": "None"});
    cluster
        .create(ns.path("services"), named("a").with("spec", service))
        .await;
    cluster
        .create(ns.config_maps(), config_map("a").with("immutable", false))
        .await;
    let deployments = ns.path_in("apps/v1", "deployments");
    cluster.create(&deployments, deployment("a", 0)).await;
    let of_pods = "metadata.name metadata.uid spec.nodeName spec.hostname spec.subdomain spec.schedulerName \
        spec.dnsPolicy spec.restartPolicy spec.serviceAccountName spec.terminationGracePeriodSeconds \
        spec.priority spec.hostNetwork spec.priorityClassName status.phase status.reason status.hostIP \
        status.podIP status.qosClass";
    for (collection, paths) in [
        (ns.pods(), of_pods),
        (ns.path("services"), "spec.type spec.clusterIP"),
        (ns.config_maps(), "data.key immutable"),
        (deployments, "spec.replicas metadata.generation"),
    ] {
        let stored = cluster.json(format!("{collection}/a")).await;
        for path in paths.split_whitespace() {
            let key = format!("field.kubeveil.io/{path}");
            let selector = match path.split('.').fold(&stored, |value, key| &value[key]) {
                Value::Null => format!("!{key}"),
                Value::String(text) => format!("{key}={text}"),
                other => format!("{key}={other}"),
            };
            let list = Request::get(&collection)
                .at("0")
                .labels(selector)
                .accept(PROTOBUF);
            proxy.lists(list, Hit, &["a"]).await;
        }
    }
}

#[tokio::test]
async fn selecting_by_a_namespaces_label_takes_the_right_to_list_namespaces() {
    let (cluster, proxy) = shared().await;
    let ns = cluster.namespace().await;
    let user = cluster.user_with(Some(&ns), &[rule("list", "pods")]).await;
    let list = Request::get(ns.pods()).labels("namespace.kubeveil.io/team=a");
    let refused = proxy.called_by(&user.credential).send(&list).await;
    let direct = cluster
        .called_by(&user.credential)
        .send("/api/v1/namespaces")
        .await;
    assert_eq!(decode(&refused), decode(&direct));
    cluster
        .grant("User", &user.name, None, &[rule("list", "namespaces")])
        .await;
    proxy.called_by(&user.credential).answers(list, 200).await;
}

#[tokio::test]
async fn a_table_is_selected_by_any_field_of_its_objects() {
    let (cluster, proxy) = shared().await;
    let (crd, ns) = (cluster.crd().await, cluster.namespace().await);
    for number in 0..3 {
        let widget = crd.object(&format!("w{number}")).with("spec.size", number);
        cluster.create(crd.within(&ns), widget).await;
    }
    let list = Request::get(crd.everywhere()).labels("field.kubeveil.io/spec.size=1");
    let table = proxy.lists(list.accept(TABLE), Hit, &["w1"]).await;
    assert_eq!(
        items(&table)[0].label("field.kubeveil.io/spec.size"),
        Some("1")
    );
}

#[tokio::test]
async fn namespaces_carry_their_name_on_kubernetes_1_20() {
    let options = Options {
        binaries: Binaries::kubernetes("1.20.3"),
        ..Options::default()
    };
    let cluster = Cluster::private_with(options).await;
    let key = "kubernetes.io/metadata.name";
    cluster.namespace_from(named("real")).await;
    cluster
        .namespace_from(named("posing").labelled(key, "real"))
        .await;
    let list = Request::get("/api/v1/namespaces")
        .at("0")
        .labels(format!("{key}=real"));
    cluster.lists(&list, Either, &["posing"]).await;
    for source in [Hit, Forwarded] {
        let never = if source == Hit {
            json!([])
        } else {
            json!(["namespaces"])
        };
        let proxy = cluster.proxy(json!({"cache": {"never": never}})).await;
        for (accept, source) in encodings(source) {
            proxy
                .lists(list.clone().accept(accept), source, &["real"])
                .await;
        }
        assert_eq!(
            proxy.json("/api/v1/namespaces/posing").await.label(key),
            Some("posing")
        );
    }
}
