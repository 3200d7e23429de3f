//! The proof from the API on a quiet resource, whose feed never reaches the probed version.

use futures::future::join_all;
use futures::{StreamExt, stream};

use crate::support::*;

const HERD: usize = 100;

async fn assert_a_herd_shares_its_proof(objects: usize) {
    let cluster = cluster().await;
    let (ns, crd) = (cluster.namespace().await, cluster.crd().await);
    let create = |number| cluster.create(crd.within(&ns), crd.object(&format!("w{number}")));
    stream::iter(0..objects)
        .map(create)
        .buffered(8)
        .count()
        .await;
    let tap = Tap::on("widgets", cluster.plane.apiserver().endpoint()).await;
    let proxy = cluster
        .proxy_via(tap.endpoint(), ProxyOptions::default())
        .await;
    let list = Request::get(crd.within(&ns)).fields("metadata.name=w0");
    proxy.warm(list.clone().at("0")).await;

    // On a busy machine the first few may come so far apart that each seems alone.
    eventually("a herd of hits", async || {
        let elsewhere = cluster
            .create(ns.config_maps(), config_map(&unique("map")))
            .await;
        let before = tap.requests("GET").len();
        let replies = join_all((0..HERD).map(|_| proxy.send(&list))).await;
        let asked = tap.requests("GET").len() - before;
        let number = |object: &Value| object.version().parse::<u64>().unwrap();
        for reply in &replies {
            assert_eq!(names(reply), ["w0"]);
            assert!(number(&decode(reply)) >= number(&elsewhere), "{reply:?}");
            Hit.check(reply.header("cache-status"))?;
        }
        eprintln!("{HERD} lists among {objects} objects cost {asked} upstream requests");
        anyhow::ensure!(asked <= HERD / 5, "{asked} upstream requests");
        Ok(())
    })
    .await;

    // A bookmark may come by chance while it waits, and prove it. The first few are probed.
    eventually("a lone read to be forwarded with no probe", async || {
        cluster
            .create(ns.config_maps(), config_map(&unique("map")))
            .await;
        let before = tap.requests("GET").len();
        let lone = proxy.send(&list).await;
        assert_eq!(names(&lone), ["w0"]);
        same(
            lone.header("cache-status"),
            "kubeveil; fwd=bypass; detail=unproven",
        )?;
        same(tap.requests("GET").len() - before, 1)
    })
    .await;
}

#[tokio::test]
async fn a_herd_on_a_small_resource_shares_a_proof_and_a_lone_read_is_forwarded() {
    assert_a_herd_shares_its_proof(3).await;
}

/// Above 1,000 objects a bookmark is tried before a comparison.
#[tokio::test]
async fn a_herd_on_a_large_resource_shares_a_proof_and_a_lone_read_is_forwarded() {
    assert_a_herd_shares_its_proof(1001).await;
}
