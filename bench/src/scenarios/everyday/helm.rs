//! Helm installs, upgrades, lists and uninstalls a release.

use anyhow::{Context, Result, ensure};
use http::{Method, StatusCode};
use kubeveil_cache::wire::Encoding;
use serde_json::Value;

use super::{
    day::{Clock, Day},
    fixtures::TEAM,
};

/// The first is left to the controllers' start, and the last to their clearing up.
const STEPS: usize = 6;

/// Also the name of each object of the chart.
pub fn release(day: &Day<'_>) -> String {
    format!("shop-{}", day.mark)
}

pub async fn work(day: &Day<'_>, clock: Clock) -> Result<()> {
    let (release, home) = (release(day), day.fixtures.home());
    let helm = async |step: usize, line: String| {
        clock.wait_for_step(step, STEPS).await;
        let arguments = line.split(' ').chain(["-n", TEAM]);
        let printed = day.run(&day.fixtures.helm, arguments, &day.developer, &home);
        printed.await.with_context(|| format!("helm {line}"))
    };
    let mut admin = day.session.admin.connect().await?;
    let config_map = format!("/api/v1/namespaces/{TEAM}/configmaps/{release}");

    for (step, verb, greeting) in [(1, "install", "hello"), (2, "upgrade", "goodbye")] {
        let line = format!("{verb} {release} ./chart --set greeting={greeting}");
        helm(step, line).await?;
        let stored = admin.call(Method::GET, &config_map, None).await?;
        ensure!(
            stored["data"]["greeting"] == greeting,
            "helm {verb} left {}",
            stored["data"]
        );
    }

    let listed = helm(3, format!("list -o json --filter {release}")).await?;
    let listed: Value = serde_json::from_str(&listed)?;
    ensure!(
        listed[0]["revision"] == "2" && listed[0]["status"] == "deployed",
        "helm list printed {listed}"
    );

    helm(4, format!("uninstall {release}")).await?;
    let reply = admin
        .exchange(Method::GET, &config_map, Encoding::Json, None)
        .await?;
    ensure!(
        reply.status() == StatusCode::NOT_FOUND,
        "helm uninstall left its ConfigMap"
    );
    Ok(())
}
