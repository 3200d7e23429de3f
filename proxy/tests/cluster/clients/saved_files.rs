//! Configuration files and kubeconfigs as editors and shells save them.

use crate::support::*;

/// As PowerShell's `>` writes it.
pub fn utf_16(text: &str) -> Vec<u8> {
    let marked = format!("\u{feff}{text}");
    marked.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

/// `yaml` in each way of saving it.
fn savings(yaml: &str) -> Vec<(&'static str, Vec<u8>)> {
    let json: Value = serde_saphyr::from_str(yaml).unwrap();
    let commented = format!("# Zoë's\n---\n{}", yaml.replace('\n', "  # why\n\n"));
    vec![
        ("CRLF", yaml.replace('\n', "\r\n").into()),
        ("a byte-order mark", format!("\u{feff}{yaml}").into()),
        ("UTF-16", utf_16(yaml)),
        ("comments", commented.into()),
        ("a closing separator", format!("{yaml}---\n").into()),
        (
            "JSON with tabs",
            format!("\u{feff}{json:#}").replace("  ", "\t").into(),
        ),
    ]
}

#[tokio::test]
async fn every_saving_gives_the_same_rules_and_the_same_cluster() {
    let cluster = cluster().await;
    let ns = cluster.namespace().await;
    cluster.create(ns.path("limitranges"), named("a")).await;
    let config = "derivedLabels:
  - &name
    resources: [limitranges]
    key: example.com/name
    field: metadata.name
  - <<: *name
    key: example.com/alias
";
    let kubeconfig = std::fs::read_to_string(cluster.kubeconfig(&cluster.plane.admin())).unwrap();
    let kubeconfig: Value = serde_saphyr::from_str(&kubeconfig).unwrap();
    let (server, user) = (
        &kubeconfig["clusters"][0]["cluster"],
        &kubeconfig["users"][0]["user"],
    );
    let kubeconfig = format!(
        "current-context: &name local
contexts:
- name: *name
  context: {{cluster: *name, user: *name}}
clusters:
- name: *name
  cluster: {server}
users:
- name: *name
  user: {user}
"
    );
    for ((saving, config), (_, kubeconfig)) in savings(config).into_iter().zip(savings(&kubeconfig))
    {
        let config = cluster.file(saving, config);
        let proxy = cluster.proxy_with(ProxyOptions {
            kubeconfig: Some(cluster.file(saving, kubeconfig)),
            args: vec![format!("--config={}", config.display())],
            ..ProxyOptions::default()
        });
        let query = Request::get(ns.path("limitranges")).at("0");
        let query = query.labels("example.com/name=a,example.com/alias=a");
        proxy.await.lists(query, Hit, &["a"]).await;
    }
}

#[tokio::test]
async fn an_empty_configuration_is_valid_and_an_ambiguous_one_is_explained() {
    let scratch = kubeveil_local::Scratch::new().unwrap();
    let check = async |content: &[u8]| {
        let file = scratch.write("config.yaml", content).unwrap();
        kubeveil(&["check", "--config", file.to_str().unwrap()]).await
    };
    let commented_out =
        "cache:\n  # maxMemory: 1Gi\ninitializers:\n  # - name: a\nnamespaces:\n  profiles:\n";
    for empty in [
        "",
        "\u{feff}",
        "# nothing yet\n",
        "---\n",
        "{}",
        commented_out,
    ] {
        check(empty.as_bytes()).await.ok();
    }
    for (content, cause) in [
        (
            &b"cache: {}\nlimits: {}\ncache: {never: []}\n"[..],
            "line 3",
        ),
        (b"cache: {}\n---\ncache: {never: []}\n", "document"),
        (b"cache:\n  idleTimeout:\n", "null is not allowed here"),
        (b"cache:\n\tnever: []\n", "line 2"),
        (
            b"cache:\n  never:\xc2\xa0[]\n",
            "line 2 has a no-break space",
        ),
        (b"# Zo\xeb\ncache: {}\n", "UTF-8"),
        (
            "derivedLabels: [{resources: [pods], key: k, field: “spec.nodeName”}]".as_bytes(),
            "quotes",
        ),
        (
            "showUninitializedTo: [{resources: [pods], user: “ann”}]".as_bytes(),
            "quotes",
        ),
    ] {
        let message = check(content).await.failed();
        assert!(
            message.contains(cause),
            "{cause:?} is missing from {message}"
        );
    }
    let empty = scratch.write("kubeconfig", "").unwrap();
    let message = kubeveil(&["serve", "--kubeconfig", empty.to_str().unwrap()])
        .await
        .failed();
    assert!(message.contains("no current-context"), "{message}");
}
