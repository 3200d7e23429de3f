//! `kubeveil top` answers "who loads the apiserver?".

use crate::support::*;

#[tokio::test]
async fn it_adds_up_the_reads_and_writes_of_a_user_over_tokens_and_replicas() {
    let cluster = cluster().await;
    let ns = cluster.namespace().await;
    let config = "cache: {preload: [configmaps]}";
    let replicas = [cluster.proxy(config).await, cluster.proxy(config).await];
    let user = cluster
        .user_with(Some(&ns), &[rule("list create", "secrets configmaps")])
        .await;
    let (account, token) = cluster.service_account(&ns).await;
    let mut bytes = 0;
    for proxy in &replicas {
        let api = proxy.called_by(&user.credential);
        let send = async |request: Request| {
            api.send(request.header("user-agent", "poller/1.0 (linux)"))
                .await
        };
        send(Request::post(ns.path("secrets"), &named(&unique("secret")))).await;
        for _ in 0..3 {
            send(Request::get(ns.path("secrets"))).await;
            bytes += send(Request::get(ns.config_maps()).at("0"))
                .await
                .body
                .len();
        }
        proxy
            .called_by(&Credential::Token(token.clone()))
            .answers(ns.pods(), 403)
            .await;
        proxy
            .called_by(&Credential::Token("made-up".into()))
            .answers(ns.pods(), 401)
            .await;
    }

    let addresses = replicas
        .each_ref()
        .map(|it| it.server.admin_endpoint().address.to_string())
        .join(",");
    let report: Value = serde_json::from_str(
        &kubeveil(&["top", "--admin-listen", &addresses, "-o", "json"])
            .await
            .ok(),
    )
    .unwrap();
    let rows = report["callers"].as_array().unwrap();
    let counts = |row: &Value| {
        ["user", "agent", "verb", "resource", "hits", "forwarded"]
            .map(|it| row[it].to_string().replace('"', ""))
            .join(" ")
    };
    let mut shown: Vec<_> = rows.iter().map(counts).collect();
    shown.sort();
    let name = &user.name;
    assert_eq!(
        shown,
        [
            format!("{account}  list other 0 2"),
            format!("{name} poller/1.0 create secrets 0 2"),
            format!("{name} poller/1.0 list configmaps 6 0"),
            format!("{name} poller/1.0 list secrets 0 6"),
        ]
    );
    let seconds: Vec<_> = rows
        .iter()
        .map(|it| it["upstreamSeconds"].as_f64().unwrap())
        .collect();
    assert!(
        seconds.is_sorted_by(|a, b| a >= b) && seconds[2] > 0.0,
        "{seconds:?}"
    );
    assert_eq!(
        rows.iter().find(|it| it["hits"] == 6).unwrap()["bytes"],
        bytes
    );

    let gone = format!("{addresses},{}", replicas[0].endpoint().address);
    let table = kubeveil(&["top", "--admin-listen", &gone]).await;
    assert!(table.stderr.contains("left out"), "{table:?}");
    assert!(table.ok().contains("take secrets out of cache.never"));
}
