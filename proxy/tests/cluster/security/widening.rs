//! One decision covers many reads, and none that the apiserver would deny.

use super::*;

#[tokio::test]
async fn gets_of_many_names_cost_few_reviews() {
    let cluster = cluster().await;
    let names: Vec<_> = (0..200).map(|number| format!("map-{number}")).collect();
    let ns = namespace_with(cluster, &names).await;
    let proxy = cluster.proxy_with(ProxyOptions::default()).await;
    let user = cluster
        .user_with(Some(&ns), &[rule("get", "configmaps")])
        .await;
    let caller = proxy.called_by(&user.credential);
    settle(&proxy, get(&ns, "map-199")).await;

    let before = proxy.counted("reviews_total", &[]).await;
    for name in &names {
        assert_eq!(
            caller.warm(get(&ns, name)).await.json().unwrap().name(),
            name
        );
    }
    let reviews = proxy.counted("reviews_total", &[]).await - before;
    assert!((1..=20).contains(&reviews), "{reviews} reviews");
}

/// Asserts that `allowed` are hits and `denied` are refused, before and after each other.
pub(super) async fn assert_exact(
    who: &str,
    caller: &Pair,
    allowed: &[Request],
    denied: &[Request],
) {
    for _ in 0..2 {
        for read in allowed {
            eventually(format!("a hit for {who} on {read}"), async || {
                same(same_verdict(who, caller, read).await, (200, true))
            })
            .await;
        }
        for read in denied {
            let verdict = same_verdict(who, caller, read).await;
            assert_eq!(verdict, (403, false), "{who}: {read}");
        }
    }
}

/// Gets, lists and watches of each name.
fn by_name(ns: &Namespace, names: &[&str]) -> Vec<Request> {
    let reads = |name: &&str| {
        let list = list(ns).fields(format!("metadata.name={name}"));
        [get(ns, name), list.clone(), list.watching()]
    };
    names.iter().flat_map(reads).collect()
}

#[tokio::test]
async fn a_grant_by_name_or_namespace_covers_no_other() {
    let cluster = cluster().await;
    let ns = namespace_with(cluster, &[&NAMES[..], &["other"]].concat()).await;
    let elsewhere = namespace_with(cluster, &NAMES).await;
    let reads = || rule("get list watch", "configmaps");
    let proxy = cluster.proxy_with(with_certificates()).await;
    for also in ["a", "", "*"] {
        let rules = [reads().with("resourceNames", [&NAMES[..], &[also]].concat())];
        let user = cluster.user_with(Some(&ns), &rules).await;
        let (mut allowed, mut denied) = (by_name(&ns, &NAMES), by_name(&ns, &["other"]));
        // RBAC takes a list of everything for a request with the empty name.
        let unnamed = if also.is_empty() {
            &mut allowed
        } else {
            &mut denied
        };
        unnamed.extend(NAMES.map(|label| list(&ns).labels(label)));
        let (who, caller) = (format!("{also:?}"), proxy.called_by(&user.credential));
        assert_exact(&who, &caller, &allowed, &denied).await;
    }
    let user = cluster.user_with(Some(&ns), &[reads()]).await;
    let (allowed, denied) = (by_name(&ns, &NAMES), by_name(&elsewhere, &NAMES));
    assert_exact(
        "a user",
        &proxy.called_by(&user.credential),
        &allowed,
        &denied,
    )
    .await;
}

#[tokio::test]
async fn a_node_reads_only_what_its_pods_need() {
    let cluster = cluster().await;
    let ns = namespace_with(cluster, &[&NAMES[..], &["other"]].concat()).await;
    let node = unique("node");
    let volumes = NAMES.map(|name| json!({"name": name, "configMap": {"name": name}}));
    let mounting = pod("a")
        .with("spec.nodeName", &*node)
        .with("spec.volumes", volumes);
    cluster.create(ns.pods(), mounting).await;
    let credential = node_certificate(cluster, &node);
    cluster
        .called_by(&credential)
        .answers(get(&ns, "e"), 200)
        .await;

    let (mut allowed, mut denied) = (by_name(&ns, &NAMES), by_name(&ns, &["other"]));
    denied.push(list(&ns));
    // Before 1.32 a node may list all pods.
    if Binaries::default().version().unwrap() >= [1, 32, 0] {
        for pods in [ns.pods(), "/api/v1/pods".to_owned()] {
            let pods = || Request::get(&pods).at("0");
            let on = |node: &str| pods().fields(format!("spec.nodeName={node}"));
            allowed.extend(NAMES.map(|label| on(&node).labels(format!("!{label}"))));
            denied.extend([pods(), pods().labels("!a"), on("another")]);
        }
    }
    let proxy = cluster.proxy_with(with_certificates()).await;
    assert_exact("a node", &proxy.called_by(&credential), &allowed, &denied).await;
}

#[tokio::test]
async fn a_wide_decision_does_not_pass_between_impersonator_and_impersonated() {
    let cluster = cluster().await;
    let ours = namespace_with(cluster, &NAMES).await;
    let theirs = namespace_with(cluster, &NAMES).await;
    let reads = [rule("get list watch", "configmaps")];
    let deputy = cluster.user_with(Some(&ours), &reads).await;
    let reader = cluster.user_with(Some(&theirs), &reads).await;
    let stranger = cluster.user_with(Some(&theirs), &reads).await;
    let may_pose = [only(&reader.name, rule("impersonate", "users"))];
    cluster.grant("User", &deputy.name, None, &may_pose).await;

    let posing =
        |user: &Caller, ns| NAMES.map(|name| get(ns, name).header("impersonate-user", &*user.name));
    let plain = |ns| NAMES.map(|name| get(ns, name));
    let allowed = [plain(&ours), posing(&reader, &theirs)].concat();
    let denied = [
        plain(&theirs),
        posing(&reader, &ours),
        posing(&stranger, &theirs),
    ]
    .concat();
    let certificate = cluster.plane.certificate(&deputy.name, &[]).unwrap();
    let proxy = cluster.proxy_with(with_certificates()).await;
    for credential in [&deputy.credential, &certificate] {
        assert_exact("a deputy", &proxy.called_by(credential), &allowed, &denied).await;
    }
}
