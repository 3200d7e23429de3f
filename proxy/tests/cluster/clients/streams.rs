//! Logs, exec and port-forward, through kubectl and to a stand-in kubelet.

use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::TcpStream;
use tokio::process::{Child, ChildStdout, Command};

use super::kubelet::Kubelet;
use crate::support::*;

fn spawn(command: &mut Command) -> (Child, Lines<BufReader<ChildStdout>>) {
    let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(child.stdout.take().unwrap()).lines();
    (child, lines)
}

async fn next(lines: &mut Lines<BufReader<ChildStdout>>) -> Option<String> {
    in_time("a line", lines.next_line()).await.unwrap()
}

#[tokio::test]
async fn a_followed_log_shows_each_line_and_not_the_cached_pod() {
    let (cluster, proxy) = shared().await;
    let Kubelet { namespace, log } = Kubelet::start(cluster).await;
    proxy
        .lists(Request::get(namespace.pods()).at("0"), Hit, &["a"])
        .await;
    let logs = format!("logs -f a -n {}", namespace.name);
    let (mut kubectl, mut lines) = spawn(&mut proxy.kubectl().command(logs));
    for line in ["one\n", "two\n"] {
        log.send(line).await.unwrap();
        assert_eq!(next(&mut lines).await.as_deref(), Some(line.trim()));
    }
    drop(log);
    assert!(in_time("kubectl", kubectl.wait()).await.unwrap().success());
}

#[tokio::test]
async fn exec_and_port_forward_work_over_spdy_and_websocket_with_the_callers_rights() {
    let cluster = cluster().await;
    let options = ProxyOptions {
        client_certificates: true,
        ..fussy().await.options()
    };
    let (proxy, kubelet) = (
        cluster.proxy_with(options).await,
        Kubelet::start(cluster).await,
    );
    let ns = &kubelet.namespace;
    let onlooker = cluster.user_with(Some(ns), &[rule("get", "pods")]).await;
    let rights = [rule("get create", "pods pods/exec pods/portforward")];
    let user = cluster.user_with(Some(ns), &rights).await;
    let certificate = cluster.plane.certificate(&user.name, &[]).unwrap();
    let has_websockets = cluster.plane.binaries().version().unwrap() >= [1, 31, 0];
    let exec = format!("exec -i -v=4 -n {} a -- cat", ns.name);
    let forward = format!("port-forward --address=127.0.0.1 -n {} a :80", ns.name);

    for (credential, is_websocket) in [(user.credential, has_websockets), (certificate, false)] {
        let command = |credential, line: &str| {
            let mut command = proxy.kubectl_as(credential).command(line);
            for switch in ["REMOTE_COMMAND", "PORT_FORWARD"] {
                command.env(
                    format!("KUBECTL_{switch}_WEBSOCKETS"),
                    is_websocket.to_string(),
                );
            }
            command
        };
        let input = "a line of input\n".repeat(10_000);
        // The second apiserver learns of the rights on its own.
        let output = eventually("exec", async || {
            let output = run(&mut command(&credential, &exec), &input).await;
            match output.stderr.contains("Forbidden") {
                true => Err(output),
                false => Ok(output),
            }
        })
        .await;
        assert!(!output.stderr.contains("fallback"), "{}", output.stderr);
        assert!(output.ok() == input);
        let refusal = run(&mut command(&onlooker.credential, &exec), "")
            .await
            .failed();
        assert!(
            refusal.contains(&format!("{}\" cannot", onlooker.name)),
            "{refusal}"
        );

        let (_kubectl, mut lines) = spawn(&mut command(&credential, &forward));
        let announcement = next(&mut lines).await.unwrap();
        let address = announcement.split(' ').nth(2).unwrap();
        let mut socket = TcpStream::connect(address).await.unwrap();
        for word in [7, 11] {
            socket.write_u32(word).await.unwrap();
            assert_eq!(in_time("the echo", socket.read_u32()).await.unwrap(), word);
        }
    }
    let report = proxy.admin_port().json("/top").await;
    let rows = report["callers"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|it| it["resource"] == "pods");
    let sent: u64 = rows.map(|it| it["bytes"].as_u64().unwrap()).sum();
    assert!(sent > 2 * 160_000, "{report}");
}
