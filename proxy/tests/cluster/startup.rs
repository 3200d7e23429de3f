//! A bad flag, kubeconfig or configuration stops the start with the file, the place and the cause.

use std::path::Path;

use crate::support::*;

/// What a proxy that must not start prints.
async fn refusal(cluster: &Cluster, options: ProxyOptions) -> String {
    let proxy = cluster.spawn_proxy(options);
    let status = in_time("the proxy to give up", proxy.server.exited())
        .await
        .unwrap();
    let log = proxy.server.log();
    assert!(
        !status.success() && !log.contains("panicked"),
        "{status}: {log}"
    );
    log
}

#[track_caller]
fn assert_names(message: &str, parts: &[&str]) {
    for part in parts {
        assert!(
            message.contains(part),
            "{part:?} is missing from:\n{message}"
        );
    }
}

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

#[tokio::test]
async fn a_bad_configuration_stops_serve_and_fails_check() {
    let cluster = cluster().await;
    let cases = [
        (
            "cache:\n  preload: [pods]\n  nevr: [secrets]\n",
            "line 3",
            "nevr",
        ),
        (
            "cache: {}\nderivedLabels:\n  - {resources: [pods], field: spec.nodeName}\n",
            "line 3",
            "key",
        ),
        ("cache:\n  maxMemory: lots\n", "line 2", "lots"),
        (
            "\n\nderivedLabels: [{resources: [pods], key: not a key, field: spec.nodeName}]\n",
            "line 3",
            "not a key",
        ),
        (
            "initializers:\n  - name: a.example.com\n    resources: [pods]\n    onTimeout: Shrug\n",
            "line 4",
            "Shrug",
        ),
        (
            "{\n  \"cache\": {\"never\": [\"secrets\"}\n}\n",
            "line 2",
            "[",
        ),
    ];
    for (config, place, cause) in cases {
        let file = cluster.file("bad.yaml", config);
        let parts = [text(&file), place, cause];
        let args = vec![format!("--config={}", text(&file))];
        assert_names(
            &refusal(
                cluster,
                ProxyOptions {
                    args,
                    ..ProxyOptions::default()
                },
            )
            .await,
            &parts,
        );
        assert_names(
            &kubeveil(&["check", "--config", text(&file)]).await.failed(),
            &parts,
        );
    }
    let good = cluster.file("good.yaml", "cache: {preload: [pods]}");
    kubeveil(&["check", "--config", text(&good)]).await.ok();
}

#[tokio::test]
async fn a_bad_kubeconfig_is_named_with_its_fault() {
    let cluster = cluster().await;
    let good = cluster
        .plane
        .apiserver()
        .endpoint()
        .kubeconfig(&cluster.plane.admin());
    let changed = |at: &str, value: Value| {
        let mut kubeconfig = good.clone();
        *kubeconfig.pointer_mut(at).unwrap() = value;
        kubeconfig.to_string()
    };
    let absent = cluster.plane.scratch().unique("absent");
    let cases = [
        (
            "apiVersion: v1\nkind: Config\nclusters: 7\n".to_owned(),
            "clusters has a value of the wrong kind",
        ),
        (
            "apiVersion: v1\nkind: Config\nclusters: ]\n".to_owned(),
            "line 3",
        ),
        (changed("/current-context", json!("nowhere")), "nowhere"),
        (
            changed("/contexts/0/context/cluster", json!("unlisted")),
            "unlisted",
        ),
        (
            changed("/clusters/0/cluster/certificate-authority-data", json!("!")),
            "authority",
        ),
        (
            changed("/users/0/user", json!({"tokenFile": absent})),
            text(&absent),
        ),
    ];
    for (kubeconfig, cause) in cases {
        let file = cluster.file("kubeconfig", kubeconfig);
        let options = ProxyOptions {
            kubeconfig: Some(file.clone()),
            ..ProxyOptions::default()
        };
        assert_names(&refusal(cluster, options).await, &[text(&file), cause]);
    }
}

#[tokio::test]
async fn a_missing_or_unusable_file_is_named() {
    let cluster = cluster().await;
    let (absent, garbage) = (
        cluster.plane.scratch().unique("absent"),
        cluster.file("garbage", "no PEM here"),
    );
    let flag = |name: &str, file: &Path| ProxyOptions {
        args: vec![format!("--{name}={}", text(file))],
        ..ProxyOptions::default()
    };
    let kubeconfig = ProxyOptions {
        kubeconfig: Some(absent.clone()),
        ..ProxyOptions::default()
    };
    for options in [
        kubeconfig,
        flag("config", &absent),
        flag("client-ca-file", &absent),
    ] {
        assert_names(
            &refusal(cluster, options).await,
            &[text(&absent), "No such file"],
        );
    }
    assert_names(
        &refusal(cluster, flag("client-ca-file", &garbage)).await,
        &[text(&garbage), "certificate"],
    );
    let under_a_file = garbage.join("written");
    assert_names(
        &refusal(cluster, flag("write-kubeconfig", &under_a_file)).await,
        &[text(&under_a_file), "cannot write"],
    );
}

#[tokio::test]
async fn a_bad_flag_is_named() {
    let cluster = cluster().await;
    let kubeconfig = cluster.kubeconfig(&cluster.plane.admin());
    let [one, other] = [(); 2].map(|()| cluster.plane.authority().serving(&[]).unwrap());
    let taken = cluster.plane.apiserver().endpoint().address.to_string();
    let (cert, key) = (
        ["--tls-cert-file", text(&one.cert_file)],
        ["--tls-private-key-file", text(&one.key_file)],
    );
    let any_port = ["--listen", "127.0.0.1:0"];
    let cases: [(Vec<&str>, &[&str]); 5] = [
        (vec!["--no-such-flag"], &["--no-such-flag"]),
        (vec!["--listen", "nonsense"], &["--listen", "nonsense"]),
        ([any_port, cert].concat(), &["--tls-private-key-file"]),
        (
            [
                any_port,
                cert,
                ["--tls-private-key-file", text(&other.key_file)],
            ]
            .concat(),
            &[text(&other.key_file)],
        ),
        (
            [["--listen", &taken], cert, key].concat(),
            &[&taken, "in use"],
        ),
    ];
    for (flags, parts) in cases {
        let serve = [
            "serve",
            "--kubeconfig",
            text(&kubeconfig),
            "--admin-listen",
            "127.0.0.1:0",
        ];
        assert_names(
            &kubeveil(&[&serve, &flags[..]].concat()).await.failed(),
            parts,
        );
    }
}
