//! What reaches logs and metrics.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::with_certificates;
use crate::support::*;

const SECRET: &str = "s3cr3t-c0ntent";

#[tokio::test]
async fn no_secret_and_no_forged_line_reaches_a_log_or_a_metric() {
    let cluster = cluster().await;
    let ns = cluster.namespace().await;
    let audit_log = cluster.plane.scratch().unique("audit.log");
    let derived = json!({"resources": ["secrets"], "key": "example.com/type", "field": "type"});
    let options = ProxyOptions {
        config: Some(
            json!({"cache": {"allow": ["secrets"]}, "derivedLabels": [derived]}).to_string(),
        ),
        args: vec![format!("--audit-log-path={}", audit_log.display())],
        env: vec![("RUST_LOG".into(), "trace".into())],
        ..with_certificates()
    };
    let proxy = cluster.proxy_with(options).await;
    let (secrets, bad_token) = (ns.path("secrets"), "a-mistyped-t0ken");
    let secret = named("s").with("stringData.key", SECRET);
    proxy.create(&secrets, secret.clone()).await;
    let list = Request::get(&secrets).at("0");
    proxy.lists(&list, Hit, &["s"]).await;

    let forged = "x\" } 1\nFORGED \u{1b}[2J";
    let escaped = "x%22%20%7D%201%0AFORGED%20%1B%5B2J";
    let broken = format!("{{\"stringData\": {{\"key\": \"{SECRET}\"");
    let requests = [
        Request::post(&secrets, &secret),
        Request::post(&secrets, &secret).body(JSON, broken),
        Request::post(&secrets, &named("t").labelled("example.com/type", forged)),
        Request::get(format!("{secrets}/s")),
        Request::get(format!("{secrets}/{escaped}")),
        Request::get(format!("/apis/{escaped}/v1/{escaped}")).at("0"),
        Request::get("/apis/x\"/v1/y\"").at("0"),
        list.clone().labels(forged),
        list.clone().fields(format!("metadata.name={forged}")),
        list.clone().header("user-agent", "x\" } 1 \\n"),
        list.clone()
            .header("impersonate-user", "x\t2J")
            .header("impersonate-group", "system:masters"),
    ];
    let forger = cluster
        .plane
        .certificate("x\nImpersonate-Group: system:masters", &[])
        .unwrap();
    assert_eq!(proxy.called_by(&forger).send(&list).await.status, 401);
    for credential in [cluster.plane.admin(), Credential::Token(bad_token.into())] {
        let caller = proxy.called_by(&credential);
        for request in &requests {
            caller.send(request).await;
        }
    }
    let admin_port = proxy.admin_port();
    let metrics = admin_port.send("/metrics").await.text().into_owned();
    let address = proxy.server.admin_endpoint().address.to_string();
    let mut reports = String::new();
    for (command, format) in [
        ("status", "json"),
        ("status", "table"),
        ("top", "json"),
        ("top", "table"),
    ] {
        reports += &kubeveil(&[
            command,
            "--admin-listen",
            &address,
            "-o",
            format,
            "--top=100",
        ])
        .await
        .ok();
    }
    assert!(
        reports.contains("x?2J") && !reports.contains("\\t2J"),
        "{reports}"
    );
    proxy.server.terminate().unwrap();
    in_time("the exit", proxy.server.exited()).await.unwrap();
    let (log, audit) = (
        proxy.server.log(),
        std::fs::read_to_string(audit_log).unwrap(),
    );

    assert!(log.contains("DEBUG") && audit.contains(&secrets) && metrics.contains("secrets"));
    let (token, encoded) = (cluster.plane.token("admin"), BASE64_STANDARD.encode(SECRET));
    for output in [&log, &audit, &metrics, &reports] {
        for unwanted in [SECRET, &encoded, &token, bad_token, "\nFORGED", "\u{1b}"] {
            assert!(!output.contains(unwanted), "{unwanted:?} is in:\n{output}");
        }
    }
    assert!(
        !metrics.contains("x\"\"") && !metrics.contains("y\"\""),
        "{metrics}"
    );
    assert!(
        audit
            .lines()
            .all(|line| serde_json::from_str::<Value>(line).is_ok())
    );
}

#[tokio::test]
async fn a_broken_kubeconfig_or_plugin_is_reported_without_its_token() {
    let cluster = cluster().await;
    let with_plugin = |script: &str| {
        let plugin = cluster.file("plugin", script);
        let mut kubeconfig = cluster
            .plane
            .apiserver()
            .endpoint()
            .kubeconfig(&Credential::Anonymous);
        kubeconfig["users"][0]["user"] = json!({"exec": {
            "apiVersion": "client.authentication.k8s.io/v1",
            "command": "sh",
            "args": [plugin],
            "interactiveMode": "Never",
            "env": [{"name": "KEY", "value": SECRET}],
        }});
        kubeconfig.to_string()
    };
    for (kubeconfig, cause) in [
        (
            format!("users:\n- name: a\n  user:\n    token: {SECRET}\n   exec: 1\n"),
            "line 5",
        ),
        (
            with_plugin("echo $KEY; echo log in first >&2; exit 3"),
            "log in first",
        ),
        (with_plugin("echo \"{token: $KEY\""), "no ExecCredential"),
    ] {
        let file = cluster.file("kubeconfig", kubeconfig);
        let message = kubeveil(&["serve", "--kubeconfig", file.to_str().unwrap()])
            .await
            .failed();
        assert!(
            message.contains(cause) && !message.contains(SECRET),
            "{message}"
        );
    }
}
