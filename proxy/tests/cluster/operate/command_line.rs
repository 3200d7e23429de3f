//! Logs, help, completions and the schema.

use tokio::process::Command;

use crate::support::*;

fn json_lines(log: &str) -> Vec<Value> {
    let whole_lines = log
        .split_inclusive('\n')
        .filter(|line| line.ends_with('\n'));
    whole_lines
        .map(|line| serde_json::from_str(line).expect(line))
        .collect()
}

#[tokio::test]
async fn every_line_of_a_json_log_is_json_and_none_holds_a_token() {
    let cluster = cluster().await;
    let args = vec!["--logging-format=json".into(), "--log-level=debug".into()];
    let proxy = cluster
        .proxy_with(ProxyOptions {
            args,
            ..ProxyOptions::default()
        })
        .await;
    let secrets = cluster.namespace().await.path("secrets");
    proxy.json(secrets.as_str()).await;

    let log = proxy.server.log();
    let lines = json_lines(&log);
    let read = lines
        .iter()
        .find(|line| line["path"] == secrets)
        .expect(&log);
    assert_eq!(
        (&read["level"], &read["reason"]),
        (&json!("DEBUG"), &json!("never"))
    );
    assert!(!log.contains(&cluster.plane.token("admin")));
}

#[tokio::test]
async fn a_failure_to_start_is_logged_as_json_too() {
    let cluster = cluster().await;
    let options = ProxyOptions {
        config: Some("cach: {}".into()),
        args: vec!["--logging-format=json".into()],
        ..ProxyOptions::default()
    };
    let proxy = cluster.spawn_proxy(options);
    assert!(
        !in_time("it to give up", proxy.server.exited())
            .await
            .unwrap()
            .success()
    );
    let last = json_lines(&proxy.server.log()).pop().unwrap();
    assert!(
        last["level"] == "ERROR" && last["message"].to_string().contains("cach"),
        "{last}"
    );
}

#[tokio::test]
async fn help_has_examples_and_version_is_the_crates() {
    for args in [&["--help"][..], &["serve", "--help"]] {
        assert!(kubeveil(args).await.ok().contains("Examples:"));
    }
    let version = concat!("kubeveil ", env!("CARGO_PKG_VERSION"), "\n");
    assert_eq!(kubeveil(&["--version"]).await.ok(), version);
}

#[tokio::test]
async fn bash_completes_a_flag() {
    let script = kubeveil(&["completions", "bash"]).await.ok()
        + "\nCOMP_WORDS=(kubeveil serve --write-k); COMP_CWORD=2; _kubeveil kubeveil --write-k serve; echo $COMPREPLY";
    assert_eq!(
        run(&mut Command::new("bash"), &script).await.ok(),
        "--write-kubeconfig\n"
    );
}

#[tokio::test]
async fn the_last_of_a_repeated_flag_counts() {
    let flags = ["--log-level=debug", "--log-level=warn", "--log-level=info"];
    let options = ProxyOptions {
        args: (flags.iter().chain(&["--shutdown-delay-duration=0"]))
            .map(|it| it.to_string())
            .collect(),
        ..ProxyOptions::default()
    };
    let proxy = cluster().await.proxy_with(options).await;
    proxy.json("/api/v1/namespaces/default/secrets").await;
    let log = proxy.server.log();
    assert!(log.contains("INFO") && !log.contains("DEBUG"), "{log}");
}

#[tokio::test]
async fn a_start_that_waits_for_an_exec_plugin_ends_on_a_signal() {
    let cluster = cluster().await;
    let started = cluster.plane.scratch().unique("started");
    let mut kubeconfig = (cluster.plane.apiserver().endpoint()).kubeconfig(&Credential::Anonymous);
    kubeconfig["users"][0]["user"]["exec"] = json!({
        "apiVersion": "client.authentication.k8s.io/v1", "interactiveMode": "Never",
        "command": "sh", "args": ["-c", "touch \"$0\" && sleep 600", started],
    });
    let proxy = cluster.spawn_proxy(ProxyOptions {
        kubeconfig: Some(cluster.file("kubeconfig", kubeconfig.to_string())),
        ..ProxyOptions::default()
    });
    eventually("the plugin to run", async || started.metadata()).await;
    proxy.server.terminate().unwrap();
    let ended = in_time("it to end", proxy.server.exited()).await;
    assert!(ended.unwrap().success());
}
