//! The background check of each store against the apiserver.

use crate::support::*;

fn checking_often() -> ProxyOptions {
    let config = Some("cache: {verifyInterval: 500ms}".to_owned());
    ProxyOptions {
        config,
        ..ProxyOptions::default()
    }
}

/// The feed loses the event that contains `mark`, and delivers a later one.
async fn assert_noticed(mark: &'static str, write: fn(String) -> Request, expected: &[&str]) {
    let cluster = cluster().await;
    let (ns, crd) = (cluster.namespace().await, cluster.crd().await);
    cluster.create(crd.within(&ns), crd.object("a")).await;
    let tap = Tap::on("widgets", cluster.plane.apiserver().endpoint()).await;
    let proxy = cluster.proxy_via(tap.endpoint(), checking_often()).await;
    let list = Request::get(crd.within(&ns)).at("0");
    let start = decode(&proxy.lists(&list, Hit, &["a"]).await);
    let watch = Request::get(crd.within(&ns)).at(start.version());
    let mut events = proxy.watch_from(watch, Hit).await;

    tap.lose(mark);
    cluster.json(write(format!("{}/a", crd.within(&ns)))).await;
    cluster.create(crd.within(&ns), crd.object("b")).await;

    events.expect("ADDED", "b").await;
    assert_eq!(events.next_change().await.object["code"], 410);
    assert_eq!(
        proxy
            .counted("store_losses_total", &["reason=diverged"])
            .await,
        1
    );
    assert_eq!(names(&proxy.send(&list).await), expected);
    proxy.agree(list, Hit).await;
}

#[tokio::test]
async fn a_lost_update_is_found_counted_and_put_right() {
    let update = |path| Request::merge_patch(path, &json!({}).labelled("new", "yes"));
    assert_noticed("MODIFIED", update, &["a", "b"]).await;
}

#[tokio::test]
async fn a_lost_deletion_is_found_counted_and_put_right() {
    assert_noticed("DELETED", Request::delete, &["b"]).await;
}

#[tokio::test]
async fn a_feed_that_is_only_late_is_not_taken_for_wrong() {
    let cluster = cluster().await;
    let tap = Tap::on("configmaps", cluster.plane.apiserver().endpoint()).await;
    let proxy = cluster.proxy_via(tap.endpoint(), checking_often()).await;
    let traffic = Traffic::start(cluster, &proxy).await;
    tap.delay(std::time::Duration::from_millis(300));
    traffic.until("events", 400, |it| it.events).await;
    assert_eq!(traffic.finish().await.relists, 0);
    assert_eq!(proxy.counted("store_losses_total", &[]).await, 0);
}
