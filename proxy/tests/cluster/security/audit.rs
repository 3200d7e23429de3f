//! The audit log of cached reads.

use std::path::Path;

use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::unix::pipe;
use tokio::process::Command;

use crate::support::*;

fn events_of(log: &Path, id: &str, stage: &str) -> Vec<Value> {
    let text = std::fs::read_to_string(log).unwrap_or_default();
    let events = text.lines().flat_map(serde_json::from_str::<Value>);
    events
        .filter(|it| it["auditID"] == id && it["stage"] == stage)
        .collect()
}

#[tokio::test]
async fn a_cached_read_is_recorded_as_the_apiserver_would_record_it() {
    let (cluster, fussy) = (cluster().await, fussy().await);
    let ns = cluster.namespace().await;
    let log = cluster.plane.scratch().unique("audit.log");
    let args = vec![format!("--audit-log-path={}", log.display())];
    let proxy = cluster
        .proxy_with(ProxyOptions {
            args,
            ..ProxyOptions::default()
        })
        .await;
    let direct = Api::speaking(
        Protocol::Http1,
        fussy.apiserver.endpoint(),
        &cluster.plane.admin(),
    );
    let templates = ns.path("podtemplates");
    let template = named("a").with("template.spec", pod("a")["spec"].clone());
    cluster.create(&templates, template).await;
    let reader = cluster
        .user_with(Some(&ns), &[rule("list", "podtemplates")])
        .await;
    let list = Request::get(&templates).at("0");
    let posing = list.clone().header("impersonate-user", &reader.name);
    proxy.lists(&posing, Hit, &["a"]).await;
    direct.lists(&list, Either, &["a"]).await;
    direct.answers(&posing, 200).await;

    for (request, stage) in [
        (list.clone().labels("!x"), "ResponseComplete"),
        (
            list.clone().header("x-forwarded-for", "192.0.2.1"),
            "ResponseComplete",
        ),
        (posing, "ResponseComplete"),
        (
            Request::get(format!("{templates}/a")).at("0"),
            "ResponseComplete",
        ),
        (
            Request::get(format!("{templates}/absent")).at("0"),
            "ResponseComplete",
        ),
        (list.watching(), "ResponseStarted"),
    ] {
        let id = unique("read");
        let request = request
            .header("audit-id", &id)
            .header("user-agent", "tests/1");
        let mut recorded = Vec::new();
        for (api, log) in [(&direct, &fussy.audit_log), (&proxy.proxied, &log)] {
            let _reply = in_time(&request, api.client.open(&request)).await.unwrap();
            let only = async || <[Value; 1]>::try_from(events_of(log, &id, stage));
            let [mut event] = eventually(&request, only).await;
            for time in ["requestReceivedTimestamp", "stageTimestamp"] {
                event[time] = event[time].as_str().unwrap().len().into();
            }
            event["annotations"] = event["annotations"]["authorization.k8s.io/decision"].take();
            event["responseStatus"] = event["responseStatus"]["code"].take();
            recorded.push(event);
        }
        assert_eq!(recorded[1], recorded[0], "{request}");
    }
}

#[tokio::test]
async fn reads_are_forwarded_while_the_log_is_stuck_and_no_event_is_lost() {
    let cluster = cluster().await;
    let ns = cluster.namespace().await;
    let log = cluster.plane.scratch().unique("audit.pipe");
    run(Command::new("mkfifo").arg(&log), "").await.ok();
    let unread = pipe::OpenOptions::new().open_receiver(&log).unwrap();
    let args = vec![
        format!("--audit-log-path={}", log.display()),
        "--audit-log-batch-buffer-size=2".to_owned(),
    ];
    let proxy = cluster
        .proxy_with(ProxyOptions {
            args,
            ..ProxyOptions::default()
        })
        .await;
    let list = Request::get(ns.path("podtemplates"))
        .at("0")
        .header("user-agent", "x".repeat(1000));

    let mut ids = vec![proxy.warm(&list).await.header("audit-id").to_owned()];
    // Far more than a pipe holds.
    let mut last_source = String::new();
    for _ in 0..150 {
        let reply = proxy.send(&list).await;
        assert_eq!(reply.status, 200);
        last_source = reply.header("cache-status").to_owned();
        if Hit.check(&last_source).is_ok() {
            ids.push(reply.header("audit-id").to_owned());
        }
    }
    assert!(last_source.ends_with("detail=audit"), "{last_source}");

    let mut lines = BufReader::new(unread).lines();
    for id in ids {
        let line = in_time("an event", lines.next_line())
            .await
            .unwrap()
            .unwrap();
        assert_eq!(serde_json::from_str::<Value>(&line).unwrap()["auditID"], id);
    }
    proxy.warm(&list).await;
}
