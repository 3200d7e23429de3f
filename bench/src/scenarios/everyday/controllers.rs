//! Starts the controller manager and the scheduler, and has each show that it works.

use anyhow::{Context, Result, bail};
use http::Method;
use kubeveil_cache::wire::Encoding;
use kubeveil_local::Process;
use serde_json::json;
use tokio::try_join;

use super::{
    day::Day,
    fixtures::{SPARE_NODE, container, deployment},
};
use crate::{check::Source, cluster::USERS, dataset::HOME, watch::Watch};

const MANAGER_FLAGS: [&str; 2] = [
    "--use-service-account-credentials",
    // No kubelet reports for the nodes, so these would alter and then delete their pods.
    "--controllers=*,-node-lifecycle-controller,-taint-eviction-controller,\
     -pod-garbage-collector-controller",
];

/// Both run until they are dropped.
pub async fn restart(day: &Day<'_>) -> Result<[Process; 2]> {
    let plane = day.fixtures.plane;
    let [manager, scheduler] =
        USERS.map(|user| day.fixtures.kubeconfig(day.target, &plane.user(user)));
    let manager = plane.start_controller_manager(&manager?, &MANAGER_FLAGS)?;
    let scheduler = plane.start_scheduler(&scheduler?, &[])?;
    let failed =
        |what: &str, process: &Process| format!("{what}, which printed {}", process.log_tail());
    try_join!(
        async {
            let outcome = manages_a_deployment(day).await;
            outcome.with_context(|| failed("the controller manager", &manager))
        },
        async {
            let outcome = schedules_a_pod(day).await;
            outcome.with_context(|| failed("the scheduler", &scheduler))
        },
    )?;
    Ok([manager, scheduler])
}

pub fn must_run(process: &Process) -> Result<()> {
    match process.exit_status()? {
        Some(status) => bail!("a controller ended with {status}: {}", process.log_tail()),
        None => Ok(()),
    }
}

pub fn deployment_name(day: &Day<'_>) -> String {
    format!("managed-{}", day.mark)
}

pub fn pod_name(day: &Day<'_>) -> String {
    format!("scheduled-{}", day.mark)
}

/// Watches the apiserver itself. Polling would add more requests to a slower day.
async fn watch(day: &Day<'_>, collection: &str, app: &str) -> Result<Watch> {
    let path = format!("{collection}?watch=true&resourceVersion=0&labelSelector=app%3D{app}");
    let mut admin = day.session.admin.connect().await?;
    Watch::from_reply(
        admin.get(&path, Encoding::Protobuf).await?,
        Source::Unmarked,
    )
}

/// The ReplicaSet comes once pods are synced. The garbage collector, which removes it, waits for
/// every resource.
async fn manages_a_deployment(day: &Day<'_>) -> Result<()> {
    let (apps, name) = (
        format!("/apis/apps/v1/namespaces/{HOME}"),
        deployment_name(day),
    );
    let mut replica_sets = watch(day, &format!("{apps}/replicasets"), &name).await?;
    let mut admin = day.session.admin.connect().await?;
    let path = format!("{apps}/deployments");
    admin
        .call(Method::POST, &path, Some(&deployment(&name)))
        .await?;
    replica_sets.expect("ADDED", &name).await?;
    admin
        .call(Method::DELETE, &format!("{path}/{name}"), None)
        .await?;
    while !replica_sets.next().await?.is("DELETED") {}
    Ok(())
}

/// The scheduler binds nothing until all its informers are synced.
async fn schedules_a_pod(day: &Day<'_>) -> Result<()> {
    let (path, name) = (format!("/api/v1/namespaces/{HOME}/pods"), pod_name(day));
    let mut pods = watch(day, &path, &name).await?;
    let pod = json!({
        "metadata": {"name": name, "labels": {"app": name}},
        "spec": {"containers": [container()], "tolerations": [{"operator": "Exists"}]},
    });
    let mut admin = day.session.admin.connect().await?;
    admin.call(Method::POST, &path, Some(&pod)).await?;
    while !pods.next().await?.mentions(SPARE_NODE) {}
    let path = format!("{path}/{name}?gracePeriodSeconds=0");
    admin.call(Method::DELETE, &path, None).await.map(drop)
}
