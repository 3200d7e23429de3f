//! The name of a resource in a rule is resolved as kubectl resolves it, or the rule is reported.

use kubeveil_filters::config::Resource;

use crate::support::*;

fn labelling(resource: &str) -> Value {
    json!({"derivedLabels": [{"resources": [resource], "key": "team", "annotation": "team"}]})
}

#[tokio::test]
async fn a_rule_applies_to_a_built_in_resource_that_is_named_without_its_group() {
    let cluster = cluster().await;
    let ns = cluster.namespace().await;
    let deployments = ns.path_in("apps/v1", "deployments");
    let selector = format!("kubernetes.io/metadata.name={}", ns.name);
    let rule = json!({"name": "a.example.com", "resources": ["deployments"], "namespaceSelector": selector});
    let proxy = cluster
        .proxy(labelling("deployments").with("initializers", [rule]))
        .await;
    for team in ["a", "b"] {
        cluster
            .create(&deployments, deployment(team, 0).annotated("team", team))
            .await;
    }
    let delete = format!("delete deployments -n {} -l team!=a", ns.name);
    proxy.kubectl().run(delete).await.ok();
    assert_eq!(cluster.names(&deployments).await, ["a"]);

    let create = Request::post(&deployments, &deployment("c", 0));
    assert_eq!(
        proxy
            .send(create.query("includeUninitialized", "true"))
            .await
            .status,
        202
    );
}

#[tokio::test]
async fn every_name_that_the_apiserver_gives_a_built_in_resource_is_known() {
    let cluster = cluster().await;
    let accept = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList,\
                  application/json;g=apidiscovery.k8s.io;v=v2beta1;as=APIGroupDiscoveryList";
    let each = |list: &Value| list.as_array().cloned().unwrap_or_default();
    let mut checked = 0;
    for root in ["/api", "/apis"] {
        let groups = each(&cluster.json(Request::get(root).accept(accept)).await["items"]);
        for group in groups
            .iter()
            .filter(|it| !it.name().ends_with("example.com"))
        {
            let qualified = |name: &Value| {
                let name = format!("{}.{}", name.as_str().unwrap(), group.name());
                name.trim_end_matches('.').to_owned()
            };
            for resource in each(&group["versions"])
                .iter()
                .flat_map(|it| each(&it["resources"]))
            {
                let mut names = each(&resource["shortNames"]);
                names.extend([
                    resource["resource"].clone(),
                    resource["singularResource"].clone(),
                ]);
                for name in names.iter().filter(|it| *it != "") {
                    let resolved = Resource::try_from(qualified(name)).unwrap();
                    assert_eq!(*resolved, qualified(&resource["resource"]));
                    checked += 1;
                }
            }
        }
    }
    assert!(checked > 100, "{checked}");
}

#[tokio::test]
async fn another_name_of_a_custom_resource_is_refused_with_the_right_one() {
    let cluster = cluster().await;
    let crd = cluster.crd().await;
    let misnamed = labelling(&crd.resource.replace("widgets", "widget"));
    let advice = format!("write {}", crd.resource);
    let proxy = cluster.proxy("{}").await;
    eventually("discovery", async || {
        same(
            proxy
                .kubectl()
                .run(format!("get {}", crd.resource))
                .await
                .success,
            true,
        )
    })
    .await;
    std::fs::write(proxy.server.config_file().unwrap(), misnamed.to_string()).unwrap();
    eventually("the rejection", async || {
        let status = proxy.admin_port().json("/status").await;
        same(status["configError"].to_string().contains(&advice), true)
    })
    .await;
    let refusal = proxy.server.restart().await.unwrap_err().to_string();
    assert!(refusal.contains(&advice), "{refusal}");
}

#[tokio::test]
async fn a_rule_that_applies_to_nothing_is_reported_until_it_is_mended() {
    let config = labelling("things.absent.example.com").with("cache.preload", ["secrets"]);
    let proxy = cluster().await.proxy(config).await;
    let reports = async |expected: Value| {
        eventually("the report", async || {
            same(
                &proxy.admin_port().json("/status").await["unmatchedRules"],
                &expected,
            )
        })
        .await;
    };
    let absent =
        "derivedLabels names things.absent.example.com, which the apiserver does not serve";
    reports(json!([
        "cache.preload names secrets, which is never cached",
        absent
    ]))
    .await;
    let address = proxy.server.admin_endpoint().address.to_string();
    assert!(
        kubeveil(&["status", "--admin-listen", &address])
            .await
            .ok()
            .contains(absent)
    );
    std::fs::write(proxy.server.config_file().unwrap(), "{}").unwrap();
    reports(json!([])).await;
}
