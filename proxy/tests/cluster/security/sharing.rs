//! A user's tokens share decisions, which last until RBAC changes.

use futures::future::join_all;

use super::*;

/// The proxy's decisions for one token last 9 s.
async fn outlast_exact_decisions() {
    let start = Instant::now();
    eventually("exact decisions to end", async || {
        same(start.elapsed() > 10 * SECOND, true)
    })
    .await;
}

fn callers(proxy: &Veil<'_>, set: &DaemonSet) -> Vec<Pair> {
    set.pods
        .iter()
        .map(|(_, token)| proxy.called_by(token))
        .collect()
}

#[tokio::test]
async fn the_pods_of_a_daemon_set_cost_few_reviews_and_later_next_to_none() {
    let cluster = cluster().await;
    let ns = namespace_with(cluster, &["settings"]).await;
    let set = cluster.daemon_set(&ns, 60).await;
    let rights = [rule("get list", "pods configmaps")];
    cluster.grant("User", &set.user, Some(&ns), &rights).await;
    let proxy = cluster.proxy("cache: {preload: [pods, configmaps]}").await;
    settle(&proxy, list(&ns)).await;
    proxy.warm("/version").await;

    let callers = callers(&proxy, &set);
    let reviews_of_round = async || {
        let before = proxy.counted("reviews_total", &[]).await;
        for (caller, (pod, _)) in callers.iter().zip(&set.pods) {
            let selected = Request::get(ns.pods()).labels(unique("label"));
            for read in [Request::get(pod), selected].map(|it| it.at("0")) {
                let reply = caller.send(read).await;
                Hit.check(reply.header("cache-status")).unwrap();
            }
            caller.warm(get(&ns, "settings")).await;
            caller.warm("/version").await;
        }
        proxy.counted("reviews_total", &[]).await - before
    };
    // Otherwise the count would go by how soon a busy machine gets enough callers through.
    let other = cluster
        .create(ns.path("serviceaccounts"), named("other"))
        .await;
    let (anonymous, signer) = (
        proxy.called_by(&Credential::Anonymous),
        cluster.signer().await,
    );
    crowd(&anonymous, &signer, &other, &list(&ns)).await;
    let first = reviews_of_round().await;
    assert!(first < 60, "{first} reviews for 240 reads");
    assert_eq!(why_unshared(&proxy).await, None);
    outlast_exact_decisions().await;
    let later = reviews_of_round().await;
    assert!(later < 10, "{later} reviews for 240 reads");
}

#[tokio::test]
async fn one_caller_costs_no_store_and_no_proof() {
    let cluster = cluster().await;
    let ns = namespace_with(cluster, &NAMES).await;
    let set = cluster.daemon_set(&ns, 1).await;
    cluster
        .grant(
            "User",
            &set.user,
            Some(&ns),
            &[rule("get list", "configmaps")],
        )
        .await;
    let tap = Tap::on("", cluster.plane.apiserver().endpoint()).await;
    let proxy = cluster
        .proxy_via(tap.endpoint(), ProxyOptions::default())
        .await;
    settle(&proxy, list(&ns)).await;

    let before = tap.requests("/rbac.").len();
    let reads = NAMES.map(|name| get(&ns, name));
    outlast_brief_decisions(&callers(&proxy, &set)[0], &reads).await;
    assert!(
        why_unshared(&proxy)
            .await
            .unwrap()
            .contains("too few callers")
    );
    let sent = ["/rbac.", "/pods", "/serviceaccounts", "/jwks"].map(|it| tap.requests(it).len());
    assert_eq!(sent, [before, 0, 0, 1]);
}

#[tokio::test]
async fn a_revocation_takes_ten_seconds_while_the_watches_of_bindings_and_pods_stall() {
    let cluster = cluster().await;
    let ns = namespace_with(cluster, &["a"]).await;
    let bindings = Tap::on("/rolebindings", cluster.plane.apiserver().endpoint()).await;
    let pods = Tap::on("/pods", cluster.plane.apiserver().endpoint()).await;
    let mut cases = Vec::new();
    // Each has a proxy of its own, or either stall would end the sharing that the other tests.
    for (tap, deletes_pod) in [(&bindings, false), (&pods, true)] {
        let set = cluster.daemon_set(&ns, 3).await;
        let rights = [rule("list", "configmaps")];
        let binding = cluster.grant("User", &set.user, Some(&ns), &rights).await;
        let doomed = if deletes_pod {
            set.pods[2].0.clone()
        } else {
            binding
        };
        cases.push((set, doomed, tap));
    }
    let account = cluster
        .create(ns.path("serviceaccounts"), named("crowd"))
        .await;
    let (signer, read) = (cluster.signer().await, list(&ns));

    join_all(cases.iter().map(async |(set, doomed, tap)| {
        let proxy = cluster
            .proxy_via(tap.endpoint(), ProxyOptions::default())
            .await;
        settle(&proxy, read.clone()).await;
        crowd(
            &proxy.called_by(&Credential::Anonymous),
            &signer,
            &account,
            &read,
        )
        .await;
        let callers = callers(&proxy, set);
        callers[0].warm(&read).await;
        callers[1].warm(&read).await;
        // The apiserver would remember this token for 10 s, so it must not be shown it.
        let is_free = async || same(is_free(&proxy, &callers[2], &read).await, true);
        eventually("a shared decision", is_free).await;

        tap.delay(WAIT_TIMEOUT);
        cluster.delete(doomed).await;
        let refusal = if doomed.contains("/pods/") { 401 } else { 403 };
        callers[2].direct.answers(&read, refusal).await;
        let start = Instant::now();
        eventually("the refusal", async || {
            let began = start.elapsed();
            let status = callers[2].send(&read).await.status;
            assert!(
                status == refusal || began < 10 * SECOND,
                "{status} after {began:?}"
            );
            same(status, refusal)
        })
        .await;
    }))
    .await;
}

#[tokio::test]
async fn a_token_is_left_to_the_apiserver_once_it_or_its_pod_is_past_its_time() {
    let (cluster, node) = (cluster().await, unique("node"));
    let ns = namespace_with(cluster, &["a"]).await;
    let account = cluster
        .create(ns.path("serviceaccounts"), named("agent"))
        .await;
    let user = format!("system:serviceaccount:{}:agent", ns.name);
    cluster
        .grant("User", &user, Some(&ns), &[rule("list", "configmaps")])
        .await;
    let mut pods = Vec::new();
    for (name, grace) in [("ending", "3600"), ("ended", "0")] {
        let held = pod(name).with("metadata.finalizers", ["example.com/held"]);
        cluster
            .create(ns.pods(), held.with("spec.nodeName", &*node))
            .await;
        let deletion = Request::delete(format!("{}/{name}", ns.pods()));
        pods.push(
            cluster
                .json(deletion.query("gracePeriodSeconds", grace))
                .await,
        );
    }
    let (signer, read) = (cluster.signer().await, list(&ns));

    for encoding in [JSON, PROTOBUF] {
        let proxy = cluster.proxy("cache: {preload: [configmaps]}").await;
        proxy
            .warm(Request::get(ns.pods()).at("0").accept(encoding))
            .await;
        crowd(
            &proxy.called_by(&Credential::Anonymous),
            &signer,
            &account,
            &read,
        )
        .await;
        let is_verified = async |claims: Value| {
            is_free(
                &proxy,
                &proxy.called_by(&Credential::Token(signer.sign(&claims))),
                &read,
            )
            .await
        };
        let of_pod = |number: usize| claims(&account, &[("pod", &pods[number])]);
        eventually(encoding, async || same(is_verified(of_pod(0)).await, true)).await;
        assert!(!is_verified(of_pod(1)).await);
        assert!(!is_verified(of_pod(0).with("exp", jiff::Timestamp::now().as_second())).await);
        assert_eq!(proxy.counted("store_state", &["resource=pods"]).await, 1);
    }
}

#[tokio::test]
async fn a_known_caller_does_not_wait_for_the_reviews_of_others() {
    let cluster = cluster().await;
    let ns = namespace_with(cluster, &["a", "b"]).await;
    let tap = Tap::on(
        "selfsubjectaccessreviews",
        cluster.plane.apiserver().endpoint(),
    )
    .await;
    let proxy = cluster
        .proxy_via(tap.endpoint(), ProxyOptions::default())
        .await;
    let mut known = Vec::new();
    for _ in 0..3 {
        let user = cluster
            .user_with(Some(&ns), &[rule("get", "configmaps")])
            .await;
        let caller = proxy.called_by(&user.credential);
        caller.warm(get(&ns, "a")).await;
        known.push(caller);
    }

    tap.hold_writes_of("hangs");
    let hanging = |number| list(&ns).labels(format!("hangs-{number}"));
    let strangers = proxy.called_by(&Credential::Anonymous);
    let made_up = |number| hanging(number).header("authorization", format!("Bearer {number}"));
    let others = futures::future::join(
        join_all((0..200).map(|number| strangers.send(made_up(number)))),
        join_all((0..40).map(|number| known[number % 2].send(hanging(number)))),
    );
    let before = tap.requests("POST").len();
    let read = async {
        let hang = async || same(tap.requests("POST").len() >= before + 24, true);
        eventually("the reviews of all three accounts to hang", hang).await;
        known[2].send(get(&ns, "b")).await
    };
    tokio::select! {
        reply = read => Hit.check(reply.header("cache-status")).unwrap(),
        _ = others => panic!("the others' reviews ran out of time first"),
    }
}

#[tokio::test]
async fn limits_reports_and_the_audit_log_go_by_the_verified_user() {
    let cluster = cluster().await;
    let ns = namespace_with(cluster, &["a"]).await;
    let set = cluster.daemon_set(&ns, 3).await;
    let rights = [rule("list watch", "configmaps secrets")];
    cluster.grant("User", &set.user, Some(&ns), &rights).await;
    let log = cluster.plane.scratch().unique("audit.log");
    let options = ProxyOptions {
        config: Some("limits: {watchesPerUser: 2}".into()),
        args: vec![format!("--audit-log-path={}", log.display())],
        ..ProxyOptions::default()
    };
    let proxy = cluster.proxy_with(options).await;
    let (callers, secrets) = (
        callers(&proxy, &set),
        Request::get(ns.path("secrets")).at("0"),
    );

    let _watches = join_all(callers[..2].iter().map(|it| it.watch(&secrets))).await;
    assert_eq!(
        callers[2].send(secrets.clone().watching()).await.status,
        429
    );
    let respelled = bearer(&set.pods[2].1).replace("Bearer", "bearer");
    let respelled = secrets
        .clone()
        .watching()
        .header("authorization", respelled);
    assert_eq!(
        proxy
            .called_by(&Credential::Anonymous)
            .send(respelled)
            .await
            .status,
        429
    );
    // With the user's claims and another token's signature, it is nobody's.
    let [first, second] = [0, 1].map(|it| bearer(&set.pods[it].1));
    let forged = [
        first.rsplit_once('.').unwrap().0,
        second.rsplit_once('.').unwrap().1,
    ]
    .join(".");
    let forged = secrets.watching().header("authorization", forged);
    assert_eq!(
        proxy
            .called_by(&Credential::Anonymous)
            .send(forged)
            .await
            .status,
        401
    );
    let status = proxy.admin_port().json("/status").await;
    let rows = status["callers"].as_array().unwrap().iter();
    let rows: Vec<_> = rows.map(|it| json!([it["user"], it["reads"]])).collect();
    assert_eq!(rows, [json!([set.user, 2])]);

    callers[2].warm(list(&ns)).await;
    let reviews = "/apis/authentication.k8s.io/v1/selfsubjectreviews";
    let review = callers[2].direct.create(reviews, json!({})).await;
    eventually("the record", async || {
        let event: Value = serde_json::from_str(&std::fs::read_to_string(&log)?)?;
        same(&event["user"], &review["status"]["userInfo"])
    })
    .await;
}
