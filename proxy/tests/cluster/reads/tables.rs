//! Tables from the cache are the apiserver's, cell for cell.

use jiff::{SignedDuration, Timestamp};
use tokio::io::{AsyncBufReadExt, BufReader};

use super::{CACHE_ALL, sample_pods};
use crate::support::*;

/// A row of these depends on the other rows.
const FORWARDED: [&str; 2] = ["flowschemas", "storageclasses"];

fn table(path: impl Into<String>) -> Request {
    Request::get(path).accept(TABLE).at("0")
}

fn ago(seconds: i64) -> String {
    format!(
        "{:.0}",
        Timestamp::now() - SignedDuration::from_secs(seconds)
    )
}

/// The cell of the first row in the column `name`.
fn cell(reply: &Reply, name: &str) -> Value {
    let table = decode(reply);
    let mut columns = table["columnDefinitions"].as_array().unwrap().iter();
    table["rows"][0]["cells"][columns.position(|it| it["name"] == name).unwrap()].clone()
}

#[tokio::test]
async fn every_kind_that_the_cluster_serves_has_the_apiservers_table() {
    // Nobody else writes here, so whole resources can be compared.
    let cluster = Cluster::private(&[]).await;
    let (kubectl, crd) = (
        cluster.kubectl_with(cluster.kubeconfig(&cluster.plane.admin())),
        cluster.crd().await,
    );
    cluster
        .create(crd.within(&Namespace::named("default")), crd.object("a"))
        .await;
    let samples = include_str!("tables.yaml");
    let proxy = cluster.proxy(CACHE_ALL).await;
    let groups = cluster.json("/apis").await;
    let versions = groups["groups"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|it| it["versions"].as_array().unwrap());
    let versions: Vec<_> = versions
        .map(|it| it["groupVersion"].as_str().unwrap())
        .chain(["v1"])
        .collect();
    for sample in serde_saphyr::from_multiple::<Value>(samples).unwrap() {
        if versions.contains(&sample["apiVersion"].as_str().unwrap()) {
            let created = kubectl.pipe("create --validate=false -f -", &sample).await;
            // An older apiserver has the version without the kind.
            assert!(
                created.success || created.stderr.contains("no matches for kind"),
                "{created:?}"
            );
        }
    }

    let mut empty = Vec::new();
    for version in versions {
        let root = if version == "v1" { "/api" } else { "/apis" };
        let resources = cluster.json(format!("{root}/{version}")).await;
        for resource in resources["resources"].as_array().unwrap() {
            let name = resource["name"].as_str().unwrap();
            if !resource["verbs"]
                .as_array()
                .unwrap()
                .contains(&json!("watch"))
            {
                continue;
            }
            let source = if FORWARDED.contains(&name) {
                Forwarded
            } else {
                Hit
            };
            for include in ["Metadata", "Object", "None"] {
                let list =
                    table(format!("{root}/{version}/{name}")).query("includeObject", include);
                let rows = decode(&proxy.agree(&list, source).await)["rows"].take();
                if include == "None" && rows[0].is_null() {
                    empty.push(name.to_owned());
                }
            }
            let nothing = table(format!("{root}/{version}/{name}")).labels("no=match");
            proxy.agree(nothing, source).await;
        }
    }
    assert!(empty.is_empty(), "tables.yaml has no sample of {empty:?}");
}

#[tokio::test]
async fn gets_pages_and_selectors_give_the_apiservers_rows() {
    let (cluster, proxy) = shared_with_etcd().await;
    let ns = sample_pods(cluster).await;
    proxy
        .lists(table(ns.pods()), Hit, &["db", "plain", "web-1", "web-2"])
        .await;
    for include in ["", "Metadata", "Object", "None"] {
        for request in [
            table(ns.path("pods/db")),
            table(ns.path("pods/absent")),
            table(ns.pods()).labels("app=web"),
            table(ns.pods()).fields("spec.nodeName=n1"),
        ] {
            proxy
                .agree(request.query("includeObject", include), Hit)
                .await;
        }
    }
    let first = Request::get(ns.pods()).accept(TABLE).query("limit", "3");
    let page = decode(&proxy.agree(&first, FRESH).await);
    let rest = first.query("continue", page["metadata"]["continue"].as_str().unwrap());
    assert_eq!(names(&proxy.agree(rest, FRESH).await), ["web-2"]);

    let invalid = table(ns.pods()).query("includeObject", "All");
    assert_eq!(proxy.agree(invalid, Forwarded).await.status, 400);
    let beta = Request::get(ns.pods())
        .at("0")
        .accept("application/json;as=Table;v=v1beta1;g=meta.k8s.io");
    proxy.agree(beta, Forwarded).await;
}

#[tokio::test]
async fn ages_go_on_with_no_event() {
    let (cluster, proxy) = shared().await;
    let ns = cluster.namespace().await;
    cluster.create(ns.config_maps(), config_map("a")).await;
    let list = table(ns.config_maps());
    let first = cell(&proxy.lists(&list, Hit, &["a"]).await, "Age");
    eventually("another age", async || {
        same(cell(&proxy.agree(&list, Hit).await, "Age") == first, false)
    })
    .await;
}

#[tokio::test]
async fn times_in_the_status_tick_as_the_apiservers_do() {
    let (cluster, proxy) = shared().await;
    let ns = cluster.namespace().await;
    let container = |name: &str, restarted: i64, state: Value| {
        json!({
            "name": name, "image": "a", "imageID": "a", "ready": false, "restartCount": 1, "state": state,
            "started": state["running"].is_object(), "lastState": {"terminated": {"exitCode": 1, "finishedAt": ago(restarted)}},
        })
    };
    let (running, waiting, done) = (
        json!({"running": {}}),
        json!({"waiting": {}}),
        json!({"terminated": {"exitCode": 0}}),
    );
    let init = json!([
        {"name": "sidecar", "image": "a", "restartPolicy": "Always"},
        {"name": "setup", "image": "a"},
    ]);
    // The container that restarted last counts only while the pod initializes.
    for (name, setup, expected) in [
        ("initializing", waiting, "2 (20h ago)"),
        ("running", done, "2 (30h ago)"),
    ] {
        let created = cluster
            .create(
                ns.pods(),
                pod(name).with("spec.initContainers", init.clone()),
            )
            .await;
        let main = created["spec"]["containers"][0]["name"].as_str().unwrap();
        let status = json!({
            "initContainerStatuses": [container("sidecar", 30 * 3600, running.clone()), container("setup", 20 * 3600, setup)],
            "containerStatuses": [container(main, 40 * 3600, running.clone())],
        });
        let path = ns.path(&format!("pods/{name}"));
        cluster
            .patch(format!("{path}/status"), json!({"status": status}))
            .await;
        eventually(name, async || {
            same(
                cell(&proxy.agree(table(&path), Hit).await, "Restarts"),
                json!(expected),
            )
        })
        .await;
    }

    let template = json!({"spec": pod("a").with("spec.restartPolicy", "Never")["spec"]});
    let cron = json!({"schedule": "0 0 1 1 *", "jobTemplate": {"spec": {"template": template}}});
    for (plural, spec, field, column) in [
        (
            "jobs",
            json!({"template": template}),
            "startTime",
            "Duration",
        ),
        ("cronjobs", cron, "lastScheduleTime", "Last Schedule"),
    ] {
        let path = ns.path_in("batch/v1", plural);
        cluster.create(&path, named("a").with("spec", spec)).await;
        cluster
            .patch(
                format!("{path}/a/status"),
                json!({"status": {field: ago(0)}}),
            )
            .await;
        let mut shown = std::collections::HashSet::new();
        eventually(column, async || {
            shown.insert(cell(&proxy.agree(table(&path), Hit).await, column).to_string());
            same(
                shown.iter().filter(|it| it.ends_with("s\"")).count() >= 2,
                true,
            )
        })
        .await;
    }
}

#[tokio::test]
async fn the_date_columns_of_a_custom_resource_tick() {
    let (cluster, proxy) = shared().await;
    let column =
        |name: &str, kind: &str, path: &str| json!({"name": name, "type": kind, "jsonPath": path});
    let columns = json!([
        column("Size", "integer", ".spec.size"),
        column("Due", "date", ".spec.due"),
        column(
            "Ready",
            "date",
            r#".spec.conditions[?(@.type=="Ready")].since"#
        ),
    ]);
    let crd = cluster.crd_with(|mut definition| {
        definition["spec"]["versions"][0]["additionalPrinterColumns"] = columns;
        definition
    });
    let (crd, ns) = (crd.await, cluster.namespace().await);
    let conditions =
        json!([{"type": "Other", "since": ago(86_400)}, {"type": "Ready", "since": ago(0)}]);
    for (name, due) in [
        ("a", json!(ago(3 * 86_400))),
        ("b", json!(ago(-3600))),
        ("c", json!("soon")),
        ("d", json!(7)),
        ("e", json!("0001-01-01T00:00:00Z")),
    ] {
        let spec = json!({"size": 3, "due": due, "conditions": conditions});
        cluster
            .create(crd.within(&ns), crd.object(name).with("spec", spec))
            .await;
    }
    cluster.create(crd.within(&ns), crd.object("f")).await;
    let list = table(crd.within(&ns));
    let first = proxy
        .lists(&list, Hit, &["a", "b", "c", "d", "e", "f"])
        .await;
    assert_eq!(cell(&first, "Due"), "3d");
    eventually("another age", async || {
        same(
            cell(&proxy.agree(&list, Hit).await, "Ready") == cell(&first, "Ready"),
            false,
        )
    })
    .await;
}

#[tokio::test]
async fn a_watch_sends_the_apiservers_rows_and_its_columns_once() {
    let (cluster, proxy) = shared().await;
    // Its only date column is fixed, so two watches of it can be compared at any time.
    let ns = cluster.namespace().await;
    let roles = ns.path_in("rbac.authorization.k8s.io/v1", "roles");
    proxy.warm(table(&roles)).await;
    let start = cluster.create(&roles, named("first")).await;
    cluster.create(&roles, named("a")).await;
    cluster
        .patch(format!("{roles}/a"), named("a").labelled("app", "web"))
        .await;
    cluster.delete(format!("{roles}/a")).await;
    for include in ["Metadata", "Object", "None"] {
        let watch = Request::get(&roles)
            .accept(TABLE)
            .at(start.version())
            .query("includeObject", include);
        let events = proxy.agree_on_events(watch, Hit, 3).await;
        let has_columns = events
            .iter()
            .map(|it| it.object["columnDefinitions"].is_array());
        assert!(has_columns.eq([true, false, false]));
    }
}

#[tokio::test]
async fn kubectl_prints_what_it_prints_direct() {
    let (cluster, proxy) = shared_with_etcd().await;
    let ns = sample_pods(cluster).await;
    proxy.warm(table(ns.pods())).await;
    let kubectls = [
        proxy.kubectl(),
        cluster.kubectl_with(cluster.kubeconfig(&cluster.plane.admin())),
    ];
    for options in [
        "",
        "-o wide",
        "--sort-by=.spec.nodeName --show-labels",
        "--chunk-size=1",
        "db",
    ] {
        let line = format!("get pods -n {} {options}", ns.name);
        eventually(&line, async || {
            let (proxied, direct) = tokio::join!(kubectls[0].run(&line), kubectls[1].run(&line));
            same(proxied.ok(), direct.ok())
        })
        .await;
    }

    let mut watch = kubectls[0].command(format!("get pods -n {} -w -l app=db", ns.name));
    let mut watch = watch
        .stdout(std::process::Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    let mut next = async || in_time("a line", lines.next_line()).await.unwrap().unwrap();
    assert!(next().await.starts_with("NAME") && next().await.contains("Pending"));
    cluster
        .patch(
            ns.path("pods/db/status"),
            json!({"status": {"phase": "Succeeded"}}),
        )
        .await;
    let line = next().await;
    assert!(
        line.starts_with("db") && line.contains("Succeeded"),
        "{line}"
    );
}

/// As Kubernetes 1.37 prints them, which an older apiserver's replies are changed to imitate.
#[tokio::test]
async fn a_table_of_crds_with_eight_columns_and_no_age_is_a_hit() {
    let cluster = cluster().await;
    let crd = cluster.crd().await;
    let columns = [
        "Name",
        "Scope",
        "Versions",
        "Created At",
        "Group",
        "Kind",
        "Shortnames",
        "Established",
    ];
    let apiserver = cluster.plane.apiserver().endpoint();
    let newer = Stub::changing_replies(apiserver, "customresourcedefinitions", move |reply| {
        if let Some(mut table) = reply.json().ok().filter(|it| it["kind"] == "Table") {
            table["columnDefinitions"] = columns
                .iter()
                .map(|it| json!({"name": it, "type": "string"}))
                .collect();
            for row in table["rows"].as_array_mut().into_iter().flatten() {
                let (name, created) = (
                    &row["cells"][0],
                    &row["object"]["metadata"]["creationTimestamp"],
                );
                row["cells"] = json!([
                    name,
                    "Namespaced",
                    "v1(storage)",
                    created,
                    "example.com",
                    "Widget",
                    "",
                    true
                ]);
            }
            reply.body = table.to_string().into();
        }
        Ok(())
    })
    .await;
    let proxy = cluster
        .proxy_via(&newer.endpoint, ProxyOptions::default())
        .await;
    let one = table(Crd::DEFINITIONS).fields(format!("metadata.name={}", crd.resource));
    assert_eq!(
        cell(&proxy.lists(one, Hit, &[&crd.resource]).await, "Kind"),
        "Widget"
    );
}
