//! A body means through a filter what it means to the apiserver, with the same warnings and errors.

use super::*;

const YAML: &str = "application/yaml";

fn warnings(reply: &Reply) -> std::collections::BTreeSet<String> {
    let all = reply.headers.get_all("warning").iter();
    all.map(|it| it.to_str().unwrap().to_owned()).collect()
}

/// Sends each body as a dry run that the rule marks, and as one that it passes over.
async fn compare(resource: &str, collection: &str, bodies: &[(&str, String)]) {
    let rule = json!({"name": A, "resources": [resource], "objectSelector": "waits=a"});
    let proxy = cluster().await.proxy(json!({"initializers": [rule]})).await;
    for (content_type, body) in bodies {
        for (label, validation) in [
            ("a", "Warn"),
            ("a", "Strict"),
            ("b", "Warn"),
            ("b", "Strict"),
        ] {
            let request = Request::new(Method::POST, collection)
                .body(content_type, body.replace("LABEL", label))
                .query("dryRun", "All")
                .query("fieldValidation", validation);
            let (direct, proxied) = (
                proxy.direct.send(&request).await,
                proxy.send(&request).await,
            );
            let essence = |reply: &Reply| {
                let object = decode(reply);
                (
                    reply.status,
                    warnings(reply),
                    ["data", "spec"].map(|key| object[key].clone()),
                )
            };
            assert_eq!(
                essence(&proxied),
                essence(&direct),
                "{label} {validation}: {body}\n{proxied:?}"
            );
            if proxied.status == 201 {
                assert_eq!(
                    decode(&proxied).label(MARK).is_some(),
                    label == "a",
                    "{body}"
                );
            }
        }
    }
}

#[tokio::test]
async fn a_key_that_occurs_twice_in_a_built_in_object() {
    let ns = cluster().await.namespace().await;
    let json = |rest: &str| {
        (
            JSON,
            format!(r#"{{"metadata":{{"name":"a","labels":{{"waits":"LABEL"}}}},{rest}}}"#),
        )
    };
    let yaml = |rest: &str| {
        (
            YAML,
            format!("metadata: {{name: a, labels: {{waits: LABEL}}}}\n{rest}\n"),
        )
    };
    let bodies = [
        json(r#""data":{"a":"1","a":"2"}"#),
        json(r#""data":{"a":"1"},"data":{"b":"2"}"#),
        json(r#""data":{"a":"1"},"data":null"#),
        json(r#""metadata":{"labels":{"other":"x"}},"unknown":1"#),
        json(r#""metadata":null"#),
        yaml("data: {a: '1', a: '2'}"),
        yaml("data: {a: '1'}\ndata: {b: '2'}"),
        yaml("data: {commit: 123e4567, on: a, n: b, 0644: c}"),
    ];
    compare("configmaps", &ns.config_maps(), &bodies).await;
}

#[tokio::test]
async fn the_scalars_keys_and_merges_of_yaml() {
    let cluster = cluster().await;
    let (crd, ns) = (cluster.crd().await, cluster.namespace().await);
    let head = format!(
        "apiVersion: {}\nkind: Widget\nmetadata: {{name: a, labels: {{waits: LABEL}}}}\n",
        crd.api_version
    );
    let specs = [
        "{list: [oN, tRue, y, N, Off, ~, Null, nULL, '', 'yes', \"1\", <<, =]}",
        "{list: [0X1F, 0x, -0b11, 0o17, 0644, 089, 1_000, 1_0.5, +1, -0, 1e3, 1., .5, -.5e-1, 123e4567, 1e, 0x1p3, +inf, 1:30]}",
        "{list: [9223372036854775807, -9223372036854775808, 2001-12-14, 2001-12-14T21:59:43Z, 1.2.3, _1]}",
        "{list: [!!str 1, !!int '2', !!float 3, !!binary aGk=, !other 4]}",
        "{on: 1, n: 2, 0644: 3, 1.5: 4, 0x10: 5, 'yes': 6}",
        "{base: &a {p: 1, q: 1}, other: &b {q: 2, r: 2}, both: {p: 0, <<: [*a, *b], r: 3}}",
        "{!!merge '<<': {p: 1}, q: 2}",
        "{text: a}\n---\nspec: {text: b}",
        "{list: [.inf]}",
    ];
    let mut bodies = specs
        .map(|spec| (YAML, format!("{head}spec: {spec}\n")))
        .to_vec();
    let object = crd.object("a").labelled("waits", "LABEL").to_string();
    bodies.push((
        JSON,
        object.replacen('{', r#"{"spec":{"a":1},"spec":{"b":2},"#, 1),
    ));
    compare(&crd.resource, &crd.within(&ns), &bodies).await;
}
