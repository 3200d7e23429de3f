//! The scheduling gate, and what can be changed behind it.

use super::*;

fn gates(pod: &Value) -> Vec<&str> {
    let gates = pod["spec"]["schedulingGates"]
        .as_array()
        .into_iter()
        .flatten();
    gates.map(|gate| gate["name"].as_str().unwrap()).collect()
}

#[tokio::test]
async fn a_pod_is_gated_until_any_kind_of_write_releases_it() {
    let (cluster, proxy, ns) = setup().await;
    let releases: [fn(&str, Value) -> Request; 5] = [
        |path, pod| Request::put(path, &pod.annotated(PENDING, "")),
        |path, _| Request::merge_patch(path, &list("")),
        |path, _| strategic(path, &list("")),
        |path, _| {
            json_patch(
                path,
                json!([{"op": "remove", "path": "/metadata/initializers"}]),
            )
        },
        |path, _| {
            Request::apply(
                path,
                "m",
                &list("").with("apiVersion", "v1").with("kind", "Pod"),
            )
        },
    ];
    for release in releases {
        for others in [&[][..], &["example.com/other"]] {
            let name = unique("pod");
            let object = pod(&name).with("spec.schedulingGates", entries(others));
            let create = match others {
                [] => Request::post(ns.pods(), &object),
                _ => in_protobuf(cluster, &ns.pods(), &object).await,
            };
            let created = expect(proxy, aware(create), 202).await;
            assert_eq!(gates(&created), [others, &[MARK]].concat());
            let path = ns.path(&format!("pods/{name}"));
            let released = proxy.json(release(&path, created)).await;
            assert_eq!(
                (waits_for(&released), gates(&released)),
                (None, others.to_vec())
            );
        }
    }
}

#[tokio::test]
async fn a_pod_that_names_a_node_is_hidden_without_a_gate() {
    let (cluster, proxy, ns) = setup().await;
    let bound = |name| pod(name).with("spec.nodeName", "node");
    let in_json = Request::post(ns.pods(), &bound("json"));
    for create in [
        in_json,
        in_protobuf(cluster, &ns.pods(), &bound("protobuf")).await,
    ] {
        let created = expect(proxy, aware(create), 202).await;
        assert_eq!((waits_for(&created), gates(&created)), (Some(BOTH), vec![]));
    }
}

#[tokio::test]
async fn a_gated_pod_takes_an_image_and_a_node_selector_but_no_container_and_no_binding() {
    let (_, proxy, ns) = setup().await;
    let path = create_pending(proxy, ns.pods(), pod("x")).await;
    let container =
        |name| json!({}).with("spec.containers", json!([{"name": name, "image": "new"}]));
    let changed = proxy
        .json(strategic(
            &path,
            &container("main").with("spec.nodeSelector.disk", "ssd"),
        ))
        .await;
    assert_eq!(changed["spec"]["containers"][0]["image"], "new");
    assert_eq!(gates(&changed), [MARK]);

    let sidecar = strategic(&path, &container("sidecar"));
    refused(
        proxy,
        sidecar.clone(),
        422,
        "may not add or remove containers",
    )
    .await;
    let bind = Request::post(
        format!("{path}/binding"),
        &named("x").with("target.name", "node"),
    );
    refused(proxy, bind.clone(), 409, "schedulingGates").await;
    proxy.patch(&path, list("")).await;
    refused(proxy, sidecar, 422, "may not add or remove containers").await;
    expect(proxy, bind, 201).await;
}
