//! `serve --write-kubeconfig` says what to export, and what it will and will not cache.

use tokio::process::Command;

use crate::support::*;

async fn welcome<'a>(cluster: &'a Cluster, identity: &Credential) -> (Veil<'a>, String) {
    let file = cluster.plane.scratch().unique("it's here");
    let proxy = cluster
        .proxy_with(ProxyOptions {
            kubeconfig: Some(cluster.kubeconfig(identity)),
            args: vec![format!("--write-kubeconfig={}", file.display())],
            ..ProxyOptions::default()
        })
        .await;
    let printed = eventually("the welcome", async || {
        Some(proxy.server.log())
            .filter(|it| it.contains("kubeveil status"))
            .ok_or(())
    })
    .await;
    (proxy, printed)
}

fn line<'a>(text: &'a str, start: &str) -> &'a str {
    let found = text.lines().find(|line| line.trim().starts_with(start));
    found.unwrap_or_else(|| panic!("no {start:?} in:\n{text}"))
}

#[tokio::test]
async fn the_printed_export_can_be_pasted_into_a_shell() {
    let cluster = cluster().await;
    let (_proxy, printed) = welcome(cluster, &cluster.plane.admin()).await;
    assert!(line(&printed, "Cached:").contains("any resource"));
    assert!(line(&printed, "Never cached:").contains("secrets"));

    let script = format!(
        "{} && \"$0\" get --raw /api/v1/namespaces/default",
        line(&printed, "export")
    );
    let mut shell = Command::new("sh");
    shell
        .args(["-c", &script])
        .arg(cluster.plane.binaries().path("kubectl").unwrap());
    let home = cluster.plane.scratch().unique("home");
    assert!(
        run(shell.env("HOME", home), "")
            .await
            .ok()
            .contains("\"default\"")
    );
}

#[tokio::test]
async fn someone_with_few_rights_is_told_what_they_leave_uncached() {
    let cluster = cluster().await;
    let user = cluster
        .user_with(
            None,
            &[rule("list watch", "pods"), rule("list", "services")],
        )
        .await;
    let (_proxy, printed) = welcome(cluster, &user.credential).await;
    let (cached, uncached) = (line(&printed, "Cached:"), line(&printed, "Not cached:"));
    assert!(
        cached.contains("pods") && !cached.contains("services"),
        "{cached}"
    );
    assert!(
        uncached.contains("services") && !uncached.contains("pods"),
        "{uncached}"
    );
}

#[tokio::test]
async fn it_overwrites_its_own_kubeconfig_and_nobody_elses() {
    let cluster = cluster().await;
    let (proxy, _) = welcome(cluster, &cluster.plane.admin()).await;
    proxy.server.restart().await.unwrap();

    let [own, other] = [(); 2].map(|()| cluster.kubeconfig(&cluster.plane.admin()));
    let folder = cluster.plane.scratch().path().to_owned();
    let [broken, only_users] =
        ["clusters: [", "users: [{name: a, user: {token: b}}]"].map(|text| {
            let file = folder.join(unique("kubeconfig"));
            std::fs::write(&file, text).unwrap();
            file
        });
    for (file, cause) in [
        (&own, "the proxy's own credentials"),
        (&other, "did not write"),
        (&broken, "did not write"),
        (&only_users, "did not write"),
        (&folder, "no regular file"),
    ] {
        let before = std::fs::read(file).ok();
        let proxy = cluster.spawn_proxy(ProxyOptions {
            kubeconfig: Some(own.clone()),
            args: vec![format!("--write-kubeconfig={}", file.display())],
            ..ProxyOptions::default()
        });
        let ended = in_time("it to give up", proxy.server.exited()).await;
        let log = proxy.server.log();
        assert!(!ended.unwrap().success() && log.contains(cause), "{log}");
        assert_eq!(std::fs::read(file).ok(), before);
    }
}
