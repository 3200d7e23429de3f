//! `limits.forwarded`.

use super::assert_refusal;
use crate::support::*;

async fn reload(proxy: &Veil<'_>, rules: Value) {
    let applied = async || {
        proxy
            .counted("config_reloads_total", &["result=applied"])
            .await
    };
    let before = applied().await;
    let config = json!({"cache": {"preload": ["configmaps"]}, "limits": {"forwarded": rules}});
    std::fs::write(proxy.server.config_file().unwrap(), config.to_string()).unwrap();
    eventually("the reload", async || same(applied().await, before + 1)).await;
}

async fn report(proxy: &Veil<'_>, command: &str, output: &str) -> String {
    let address = proxy.server.admin_endpoint().address.to_string();
    kubeveil(&[command, "--admin-listen", &address, "-o", output])
        .await
        .ok()
}

#[tokio::test]
async fn the_rule_that_top_prints_holds_a_flooder_and_nobody_else() {
    let cluster = cluster().await;
    let ns = cluster.namespace().await;
    let relay = Relay::to(cluster.plane.apiserver().endpoint()).await;
    let proxy = cluster
        .proxy_via(
            relay.endpoint(),
            ProxyOptions {
                config: Some("{}".into()),
                ..ProxyOptions::default()
            },
        )
        .await;
    let agents = cluster.daemon_set(&ns, 2).await;
    cluster
        .grant("User", &agents.user, Some(&ns), &[rule("list", "secrets")])
        .await;
    let [first, second] = [0, 1].map(|it| proxy.called_by(&agents.pods[it].1));
    let secrets = ns.path("secrets");
    first.json(&secrets).await;

    let top = report(&proxy, "top", "table").await;
    let mut printed: Value = serde_saphyr::from_str(top.lines().last().unwrap()).unwrap();
    printed[0]["perSecond"] = json!(0.001);
    let name = printed[0]["name"].as_str().unwrap().to_owned();
    printed[0]["resources"] = json!(["secrets", "unknown.example.com"]);
    relay.hold();
    reload(&proxy, printed).await;
    relay.heal();

    // Neither a forged token nor an impersonation spends the flooder's one request.
    let Credential::Token(token) = &agents.pods[0].1 else {
        unreachable!()
    };
    let forged = Credential::Token(format!("{}.AAAA", token.rsplit_once('.').unwrap().0));
    assert_eq!(proxy.called_by(&forged).send(&secrets).await.status, 401);
    let impersonated = Request::get(&secrets).header("impersonate-user", &agents.user);
    assert_eq!(
        proxy
            .called_by(&cluster.user().credential)
            .send(impersonated)
            .await
            .status,
        403
    );
    first.json(&secrets).await;
    let refusal = second.send(&secrets).await;
    assert_refusal(&refusal, 429, &name);
    assert!(refusal.header("retry-after").parse::<u32>().unwrap() > 900);
    assert!(refusal.header("cache-status").ends_with("detail=throttled"));
    proxy.json(&secrets).await;

    let status: Value = serde_json::from_str(&report(&proxy, "status", "json").await).unwrap();
    let (row, limit) = (&status["throttled"][0], format!("forwarded/{name}"));
    assert_eq!(
        json!([row["user"], row["throttled"], row["limit"]]),
        json!([agents.user, 1, limit])
    );
    assert!(report(&proxy, "status", "table").await.contains(&limit));
    for (source, count) in [("source=throttled", 1), ("source=upstream", 0)] {
        assert_eq!(
            proxy.counted("requests_total", &[source, "code=429"]).await,
            count
        );
    }
}

#[tokio::test]
async fn the_first_rule_that_matches_counts_what_is_forwarded_and_a_dry_run_only_reports() {
    let cluster = cluster().await;
    let ns = cluster.namespace().await;
    let proxy = cluster.proxy("{}").await;
    let rights = [rule("list watch create", "secrets configmaps")];
    let user = cluster.user_with(Some(&ns), &rights).await;
    let rules = json!([
        {"name": "spared", "agents": ["spared/*"]},
        {"name": "admins", "users": ["admin"], "verbs": ["list"]},
        {"name": "trial", "verbs": ["create"], "resources": ["secrets"], "perSecond": 0, "dryRun": true},
        {"name": "watches", "verbs": ["watch"], "inFlight": 1},
        {"name": "rest", "users": [user.name], "perSecond": 0},
    ]);
    reload(&proxy, rules).await;
    let (caller, secrets) = (proxy.called_by(&user.credential), ns.path("secrets"));

    // The proxy cannot read this token, and has not seen it before.
    for refused in [
        Request::get(&secrets),
        Request::get(format!("{}/a/log", ns.pods())),
        Request::get(&secrets).header("impersonate-user", "admin"),
        Request::get("/version"),
        Request::get("/healthz"),
        Request::post(ns.config_maps(), &config_map("a")),
    ] {
        assert_refusal(&caller.send(refused).await, 429, "rest");
    }
    caller
        .json(Request::get(&secrets).header("user-agent", "spared/1.0 (linux)"))
        .await;
    caller.warm(Request::get(ns.config_maps()).at("0")).await;

    caller.create(&secrets, named("a")).await;
    let labels = ["limit=forwarded/trial", "dry_run=true"];
    assert_eq!(proxy.counted("throttled_requests_total", &labels).await, 1);
    assert!(
        report(&proxy, "top", "table")
            .await
            .contains("0 (1 in a dry run)")
    );

    let list = Request::get(&secrets).at("0");
    let (open, watch) = (
        caller.watch(&list).await,
        list.clone().watching().query("timeoutSeconds", "1"),
    );
    assert_refusal(&caller.send(&watch).await, 429, "watches");
    proxy.watch(&list).await;
    drop(open);
    caller.answers(watch, 200).await;
}
