//! `kubeveil status` answers "why is this not cached?".

use crate::support::*;

async fn status(proxy: &Veil<'_>, output: &str) -> String {
    let address = proxy.server.admin_endpoint().address.to_string();
    kubeveil(&["status", "--admin-listen", &address, "-o", output])
        .await
        .ok()
}

#[tokio::test]
async fn it_names_the_reason_and_the_caller_for_the_price_of_one_review() {
    let cluster = cluster().await;
    let (ns, proxy) = (
        cluster.namespace().await,
        cluster.proxy("cache: {preload: [configmaps]}").await,
    );
    let user = cluster
        .user_with(Some(&ns), &[rule("list", "secrets")])
        .await;
    for _ in 0..15 {
        let list = Request::get(ns.path("secrets")).header("user-agent", "poller/1.0 (linux)");
        proxy.called_by(&user.credential).json(list).await;
    }
    assert_eq!(proxy.counted("reviews_total", &[]).await, 0);
    let report = eventually("the caller's name", async || {
        let report = proxy.admin_port().json("/status").await;
        same(&report["callers"][0]["user"], &json!(user.name)).map(|()| report)
    })
    .await;
    let caller = json!({"user": user.name, "agent": "poller/1.0", "address": "127.0.0.1", "resource": "secrets", "reason": "never", "reads": 15});
    assert_eq!(report["callers"], json!([caller]));
    // A slow review makes the proxy send one of its own.
    let reviews = proxy.counted("reviews_total", &[]).await;
    assert!(matches!(reviews, 1 | 2), "{reviews}");

    for _ in 0..5 {
        proxy.json(Request::get(ns.config_maps()).at("0")).await;
    }
    let report: Value = serde_json::from_str(&status(&proxy, "json").await).unwrap();
    assert_eq!(
        report["reads"],
        json!({"hits": 5, "forwarded": 15, "hitRate": 0.25})
    );
    assert_eq!(report["ready"], true);
    let manual = super::read("docs/operations.md");
    let parts = ["", "/reads", "/stores/0", "/reasons/0", "/callers/0"];
    let parts = parts.map(|at| report.pointer(at).unwrap().as_object().unwrap());
    for field in parts.iter().flat_map(|part| part.keys()) {
        let is_listed = manual.contains(&format!("`{field}`"));
        assert!(is_listed, "docs/operations.md lacks {field}");
    }
    let table = status(&proxy, "table").await;
    let rows: Vec<_> = table
        .lines()
        .map(|row| row.split_whitespace().collect::<Vec<_>>().join(" "))
        .collect();
    for row in [
        "Hit rate: 25.0% (5 hits, 15 forwarded)",
        "configmaps/v1 json",
        "15 secrets never The resource is in `cache.never`, or is Secrets or Events and not in `cache.allow`.",
        &format!("15 secrets never {} poller/1.0 127.0.0.1", user.name),
    ] {
        assert!(
            rows.iter().any(|it| it.starts_with(row)),
            "no {row:?} in:\n{table}"
        );
    }
}

#[tokio::test]
async fn it_gives_the_apiservers_words_for_a_store_that_cannot_be_filled() {
    let cluster = cluster().await;
    let kubeconfig = Some(cluster.kubeconfig(&cluster.user().credential));
    let config = Some("cache: {preload: [pods]}".to_owned());
    let proxy = cluster.spawn_proxy(ProxyOptions {
        kubeconfig,
        config,
        ..ProxyOptions::default()
    });
    eventually("the cause", async || {
        let unready = proxy.admin_port().client.send("/readyz").await?;
        same(unready.text().contains("forbidden"), true)
    })
    .await;
    // Now and then it is filling again.
    eventually("the status to give it too", async || {
        let table = status(&proxy, "table").await;
        let row = (table.lines().find(|row| row.starts_with("pods/v1"))).unwrap_or_default();
        let gives_it = row.contains("proxy-forbidden: pods is forbidden")
            && row.contains("User \"user-")
            && table.contains("no, cannot preload pods");
        gives_it.then_some(()).ok_or(table)
    })
    .await;
    assert_eq!(proxy.admin_port().json("/status").await["ready"], false);
}

#[tokio::test]
async fn it_names_the_address_where_no_proxy_answers() {
    let (_, proxy) = shared().await;
    let tls_port = proxy.endpoint().address.to_string();
    let error = kubeveil(&["status", "--admin-listen", &tls_port])
        .await
        .failed();
    assert!(
        error.contains(&tls_port) && error.contains("--admin-listen"),
        "{error}"
    );
}

#[tokio::test]
async fn it_shows_why_the_configuration_was_rejected_until_that_is_mended() {
    let proxy = cluster().await.proxy("{}").await;
    for (text, is_rejected) in [("cach: {}", true), ("cache: {}", false)] {
        std::fs::write(proxy.server.config_file().unwrap(), text).unwrap();
        eventually("the report", async || {
            same(
                status(&proxy, "table")
                    .await
                    .contains("unknown field `cach`"),
                is_rejected,
            )
        })
        .await;
    }
}
