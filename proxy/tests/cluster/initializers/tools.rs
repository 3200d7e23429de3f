//! `kubeveil pending`, `kubeveil initialize` and the example initializer.

use super::*;

#[tokio::test]
async fn pending_objects_are_listed_and_finished_by_hand() {
    let (cluster, proxy, ns) = setup().await;
    let direct = cluster.kubeconfig(&cluster.plane.admin());
    for kubeconfig in [direct, proxy.kubectl().kubeconfig] {
        let command = async |line: &str| {
            let place = ["-n", &ns.name, "--kubeconfig", kubeconfig.to_str().unwrap()];
            kubeveil(&line.split(' ').chain(place).collect::<Vec<_>>()).await
        };
        let map = create_pending(proxy, ns.config_maps(), config_map("x")).await;
        let gated = create_pending(proxy, ns.pods(), pod("y")).await;
        let created = cluster.json(&map).await["metadata"]["creationTimestamp"].clone();
        let table = command("pending configmaps Pods").await.ok();
        let rows: Vec<Vec<_>> = table
            .lines()
            .map(|it| it.split_whitespace().collect())
            .collect();
        assert_eq!(rows.len(), 3, "{table}");
        assert_eq!(
            rows[1],
            [&ns.name, "configmaps", "x", created.as_str().unwrap(), BOTH]
        );

        assert!(
            command("initialize configmaps x")
                .await
                .ok()
                .contains("still waits for b.")
        );
        let again = command("initialize configmaps x --initializer a.example.com").await;
        assert!(again.failed().contains("does not wait for a."));
        assert_eq!(waits_for(&cluster.json(&map).await), Some(B));
        // Other tests add and remove APIs, which may fail the command but not hide these rows.
        assert_eq!(command("pending").await.stdout.lines().count(), 3);

        command("initialize configmaps x --fail nope").await.ok();
        cluster.answers(&map, 404).await;
        assert!(
            command("initialize pods y --all")
                .await
                .ok()
                .contains("is released")
        );
        assert_eq!(waits_for(&cluster.json(&gated).await), None);
        assert!(
            command("initialize pods y")
                .await
                .failed()
                .contains("is not pending")
        );
        assert!(
            command("pending pots")
                .await
                .failed()
                .contains("no resource \"pots\"")
        );
        assert_eq!(command("pending po").await.ok(), "");
        cluster.delete(&gated).await;
    }
}

#[tokio::test]
async fn the_example_adds_its_sidecar_with_the_rights_that_it_names() {
    let example = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../deploy/examples/sidecar-initializer"
    );
    let cluster = cluster().await;
    let proxy = cluster
        .proxy(std::fs::read_to_string(format!("{example}.yaml")).unwrap())
        .await;
    let ns = cluster
        .namespace_from(named(&unique("test")).labelled("sidecar", "enabled"))
        .await;
    let rights = [rule("get list watch patch initialize", "deployments.apps")];
    let user = cluster.user_with(None, &rights).await;
    let kubectl = cluster.plane.binaries().path("kubectl").unwrap();
    let mut command = std::process::Command::new(example);
    command
        .env("KUBECONFIG", proxy.kubectl_as(&user.credential).kubeconfig)
        .env("HOME", cluster.plane.scratch().unique("home"))
        .env(
            "PATH",
            format!(
                "{}:{}",
                kubectl.parent().unwrap().display(),
                std::env::var("PATH").unwrap()
            ),
        );
    let initializer = Process::spawn(&command, cluster.plane.scratch()).unwrap();

    for name in ["first", "second"] {
        let create = Request::post(ns.path_in("apps/v1", "deployments"), &deployment(name, 1));
        let reply = proxy.send(create.query("timeout", "55s")).await;
        assert_eq!(reply.status, 201, "{reply:?}\n{}", initializer.log());
        let created = decode(&reply);
        let containers = created["spec"]["template"]["spec"]["containers"]
            .as_array()
            .unwrap();
        let mut names: Vec<_> = containers
            .iter()
            .map(|it| it["name"].as_str().unwrap())
            .collect();
        names.sort_unstable();
        assert_eq!(
            (names, waits_for(&created)),
            (vec!["main", "sidecar"], None)
        );
    }
}
