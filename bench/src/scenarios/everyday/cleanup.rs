//! Removes what a failed day left behind.

use anyhow::Result;
use http::{Method, StatusCode};
use kubeveil_cache::wire::Encoding;

use super::{controllers, day::Day, fixtures::TEAM, helm};
use crate::{client::succeeded, dataset::HOME};

/// Asks the apiserver itself, as the proxy may be what failed. Dependents, such as ReplicaSets,
/// are left to the controller manager of the next warm-up.
pub async fn remove_objects(day: &Day<'_>) -> Result<()> {
    let release = helm::release(day);
    let (pod, deployment) = (
        controllers::pod_name(day),
        controllers::deployment_name(day),
    );
    let paths = [
        // No kubelet would confirm a graceful deletion.
        format!("/api/v1/namespaces/{HOME}/pods/{pod}?gracePeriodSeconds=0"),
        format!("/apis/apps/v1/namespaces/{HOME}/deployments/{deployment}"),
        format!("/apis/apps/v1/namespaces/{TEAM}/deployments/{release}"),
        format!("/api/v1/namespaces/{TEAM}/services/{release}"),
        format!("/api/v1/namespaces/{TEAM}/configmaps/{release}"),
        // Helm's record of the release.
        format!("/api/v1/namespaces/{TEAM}/secrets?labelSelector=owner%3Dhelm,name%3D{release}"),
    ];
    let mut admin = day.session.admin.connect().await?;
    for path in paths {
        let reply = admin
            .exchange(Method::DELETE, &path, Encoding::Json, None)
            .await?;
        if reply.status() != StatusCode::NOT_FOUND {
            succeeded(&path, reply)?;
        }
    }
    Ok(())
}
