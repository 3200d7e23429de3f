//! The apiserver and etcd fail, one way after another, under a proxy for each proof.

use std::path::Path;
use std::time::Duration;

use futures::future::join_all;
use tokio::process::Command;

use crate::support::*;

const ACCOUNTS: &str = "/api/v1/namespaces/default/serviceaccounts";

const BOUNDED_MODE: usize = 1;

struct Scene<'a> {
    cluster: &'a Cluster,
    /// Stands for the apiservers' load balancer.
    balancer: Relay,
    direct: Api,
    /// With the proof from the API, with `cache.maxStaleness`, and with etcd if the build has it.
    proxies: Vec<Veil<'a>>,
}

#[tokio::test]
async fn nothing_is_stale_lost_or_doubled_while_the_control_plane_fails() {
    let cluster = Cluster::private(&[]).await;
    let balancer = Relay::to(cluster.plane.apiserver().endpoint()).await;
    let mut proxies = Vec::new();
    let modes = [
        (false, "{}"),
        (false, "cache: {maxStaleness: 5s}"),
        (true, "{}"),
    ];
    for (etcd, config) in modes
        .into_iter()
        .filter(|it| !it.0 || cfg!(feature = "etcd"))
    {
        let options = ProxyOptions {
            etcd,
            config: Some(config.to_owned()),
            ..ProxyOptions::default()
        };
        proxies.push(cluster.proxy_via(balancer.endpoint(), options).await);
    }
    let direct = Api::new(balancer.endpoint(), &cluster.plane.admin());
    let scene = Scene {
        cluster: &cluster,
        balancer,
        direct,
        proxies,
    };

    let traffic = scene.traffic().await;
    scene.freeze(&traffic).await;
    scene.kill_and_restart(&traffic).await;
    let second = cluster.plane.start_apiserver(&[]).await.unwrap();
    scene.balancer.redirect(second.endpoint());
    cluster.plane.apiserver().kill();
    join_all(traffic.into_iter().map(Traffic::finish)).await;
    scene.restore_etcd(&second).await;
}

async fn copy(from: &Path, to: &Path) {
    let copied = Command::new("cp").arg("-R").args([from, to]).status().await;
    assert!(copied.unwrap().success());
}

/// A read at resourceVersion 0 whose decision has just been made, and is kept for its full time.
async fn newly_allowed_read(proxy: &Veil<'_>) -> Request {
    eventually("a decision that is kept", async || {
        let read = Request::get(ACCOUNTS)
            .at("0")
            .labels(format!("!{}", unique("label")));
        proxy.warm(&read).await;
        let reviews = proxy.counted("reviews_total", &[]).await;
        // A decision made soon after a change of RBAC is kept for 0.5 s only.
        tokio::time::sleep(Duration::from_millis(600)).await;
        proxy.send(&read).await;
        same(proxy.counted("reviews_total", &[]).await, reviews).map(|()| read)
    })
    .await
}

impl Scene<'_> {
    async fn traffic(&self) -> Vec<Traffic> {
        let start = async |(mode, proxy): (usize, &Veil<'_>)| {
            let traffic = match mode {
                BOUNDED_MODE => Traffic::writing_through(&self.direct, proxy).await,
                _ => Traffic::start(&self.direct, proxy).await,
            };
            traffic.flows().await;
            traffic
        };
        join_all(self.proxies.iter().enumerate().map(start)).await
    }

    /// Long enough for the feeds' pings to fail.
    async fn freeze(&self, traffic: &[Traffic]) {
        let apiserver = self.cluster.plane.apiserver();
        apiserver.freeze().unwrap();
        for proxy in &self.proxies {
            eventually("a broken feed", async || {
                same(proxy.counted("feed_breaks_total", &[]).await > 0, true)
            })
            .await;
        }
        apiserver.thaw().unwrap();
        for traffic in traffic {
            traffic.flows().await;
            assert_eq!(traffic.tally().relists, 0);
        }
    }

    async fn kill_and_restart(&self, traffic: &[Traffic]) {
        let (cluster, last) = (self.cluster, self.proxies.last().unwrap());
        let user = cluster
            .user_with(None, &[rule("list", "serviceaccounts")])
            .await;
        last.agree(ACCOUNTS, FRESH).await;
        let mut quiet = Vec::new();
        for proxy in &self.proxies {
            quiet.push(proxy.watch_from(Request::get(ACCOUNTS).at("0"), Hit).await);
        }
        let read = newly_allowed_read(&self.proxies[0]).await;

        cluster.plane.apiserver().kill();
        let kept = self.proxies[0].send(&read).await;
        assert_eq!(
            (kept.status.as_u16(), kept.header("cache-status")),
            (200, "kubeveil; hit")
        );
        for proxy in &self.proxies {
            let refused = proxy.answers(ACCOUNTS, 503).await;
            assert_eq!(decode(&refused)["reason"], "ServiceUnavailable");
        }
        self.proxies[0].answers(&read, 503).await;

        // The user asks all through the start-up, during which RBAC briefly denies everything.
        let (user, read) = (
            last.called_by(&user.credential),
            Request::get(ACCOUNTS).at("0"),
        );
        let asking = async {
            loop {
                user.send(&read).await;
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        };
        tokio::select! {
            restarted = cluster.plane.apiserver().restart() => restarted.unwrap(),
            () = asking => {}
        }
        // The proxy may have yet to reconnect, but it has kept none of those denials.
        eventually("the user's read", async || {
            let status = user.send(&read).await.status;
            assert_ne!(status, 403);
            same(status, 200)
        })
        .await;
        join_all(traffic.iter().map(Traffic::flows)).await;

        // The new apiserver has no history, but etcd or a new list shows that these missed nothing.
        for proxy in &self.proxies {
            eventually("a live store", async || {
                let labels = ["resource=serviceaccounts", "state=live"];
                same(proxy.counted("store_state", &labels).await, 1)
            })
            .await;
        }
        cluster.create(ACCOUNTS, named("after")).await;
        for events in &mut quiet {
            events.expect("ADDED", "after").await;
        }
    }

    async fn restore_etcd(&self, apiserver: &Process) {
        let etcd = self.cluster.plane.etcd();
        let backup = self.cluster.plane.scratch().unique("backup");
        let ns = Namespace::named("kube-public");
        self.direct
            .create(ns.config_maps(), config_map("kept"))
            .await;
        let traffic = self.traffic().await;
        etcd.freeze().unwrap();
        copy(etcd.data_dir(), &backup).await;
        etcd.thaw().unwrap();
        join_all(
            traffic
                .iter()
                .map(|it| it.until("events", 300, |it| it.events)),
        )
        .await;
        let undone = self
            .direct
            .create(ns.config_maps(), config_map("undone"))
            .await;
        let mut watches = Vec::new();
        for proxy in &self.proxies {
            let list = Request::get(ns.config_maps());
            proxy
                .lists(list.clone().at("0"), Hit, &["kept", "undone"])
                .await;
            watches.push(proxy.watch_from(list.at(undone.version()), Hit).await);
        }

        apiserver.kill();
        // Its writers would find their steps undone.
        drop(traffic);
        etcd.kill();
        std::fs::remove_dir_all(etcd.data_dir()).unwrap();
        std::fs::rename(&backup, etcd.data_dir()).unwrap();
        etcd.restart().await.unwrap();
        let first_answers = self.proxies.iter().map(async |proxy| {
            // Concurrent reads, so that they would wait for any proof that there is.
            join_all((0..4).map(|_| proxy.answers(ns.config_maps(), 200))).await
        });
        let (restarted, answers) = tokio::join!(apiserver.restart(), join_all(first_answers));
        restarted.unwrap();
        for answer in answers.iter().flatten() {
            assert_eq!(names(answer), ["kept"], "{answer:?}");
            let number = |object: &Value| object.version().parse::<u64>().unwrap();
            assert!(number(&decode(answer)) < number(&undone), "{answer:?}");
        }
        for (proxy, mut events) in self.proxies.iter().zip(watches) {
            assert_eq!(events.next_change().await.object["code"], 410);
            proxy
                .lists(Request::get(ns.config_maps()).at("0"), Hit, &["kept"])
                .await;
        }
        join_all(self.traffic().await.into_iter().map(Traffic::finish)).await;
    }
}
