//! The latency that each admission webhook adds to the create of a pod, as its creator sees it.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::{Method, header::WARNING};
use kubeveil_cache::wire::Encoding;
use kubeveil_local::{Authority, Scratch};
use serde_json::{Value, json};

use super::{delay::Pairs, scenario::Scenario};
use crate::{
    client::{Connection, succeeded},
    dataset,
    report::{Goal, Server},
    servers::{Launch, free_address},
    session::Session,
};

const NAME: &str = "kubeveil-bench-webhooks";
const CONFIGURATIONS: &str = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations";
const NO_WEBHOOK: &str = "none";
const TOKEN_VOLUME: &str = "kube-api-access-bench";
/// Each path, and what it leaves on a pod.
const PATHS: [(&str, &str); 2] = [
    ("route", "kubeveil-root-ca.crt"),
    ("initializers", "kubeveil.io/uninitialized"),
];

pub async fn run(session: &mut Session) -> Result<()> {
    let (name, address) = (Scenario::WebhookDelay.name(), free_address()?);
    session.progress.say(&name);
    let authority = Authority::new(NAME, &Scratch::new()?.into())?;
    let configuration = json!({
        "route": {"server": "https://localhost", "caFile": authority.file()},
        "initializers": [{"name": "bench.example.com", "resources": ["pods"], "namespaceSelector": NAME}],
    });
    let launch = Launch {
        authority: Some(&authority),
        configuration: Some(configuration),
        webhooks: Some(address),
        ..Launch::default()
    };
    let _proxy = session.launch(Server::KUBEVEIL, launch).await?;
    let webhooks = PATHS.map(|(path, _)| json!({
        "name": format!("{path}.kubeveil.io"), "admissionReviewVersions": ["v1"], "sideEffects": "None",
        "clientConfig": {"url": format!("https://{address}/{path}"), "caBundle": BASE64_STANDARD.encode(authority.pem())},
        "objectSelector": {"matchLabels": {NAME: path}},
        "rules": [{"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}],
    }));
    let mut admin = session.admin.connect().await?;
    session.loader().namespaces(&[NAME.to_owned()]).await?;
    let labelled =
        json!({"metadata": {"name": NAME, "labels": {NAME: "", "kubeveil.io/route": "true"}}});
    admin
        .call(
            Method::PUT,
            &format!("/api/v1/namespaces/{NAME}"),
            Some(&labelled),
        )
        .await?;
    admin
        .call(
            Method::POST,
            CONFIGURATIONS,
            Some(&json!({"metadata": {"name": NAME}, "webhooks": webhooks})),
        )
        .await?;

    let mut outcomes = Vec::new();
    for (path, trace) in PATHS {
        outcomes.push((
            path,
            measure(&mut admin, path, trace, session.settings.time).await,
        ));
    }
    admin
        .call(Method::DELETE, &format!("{CONFIGURATIONS}/{NAME}"), None)
        .await?;
    for (path, added) in outcomes {
        session.report.judge(
            format!("`{name}`: added p50 of /{path}"),
            Some(added?),
            "ms",
            Goal::Under(5.0),
        );
    }
    Ok(())
}

/// How long a dry run takes. Fails unless the pod gets `trace` from the webhook, and only from it.
async fn create(admin: &mut Connection, path: &str, trace: &str) -> Result<Duration> {
    let mut pod: Value = dataset::pod(0, None);
    pod["metadata"]["namespace"] = NAME.into();
    pod["metadata"]["labels"][NAME] = path.into();
    // As a controller's pod is after ServiceAccount admission, which this apiserver lacks.
    pod["metadata"]["generateName"] = "pod-".into();
    pod["spec"]["serviceAccountName"] = "default".into();
    pod["spec"]["volumes"] = json!([{"name": TOKEN_VOLUME, "projected": {"sources": [
        {"serviceAccountToken": {"path": "token"}},
        {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
    ]}}]);
    pod["spec"]["containers"][0]["volumeMounts"] = json!([{"name": TOKEN_VOLUME, "mountPath": "/var/run/secrets/kubernetes.io/serviceaccount"}]);
    let start = Instant::now();
    let pods = format!("/api/v1/namespaces/{NAME}/pods?dryRun=All");
    let reply = admin.exchange(Method::POST, &pods, Encoding::Json, Some(&pod));
    let (reply, time) = (succeeded(&pods, reply.await?)?, start.elapsed());
    ensure!(
        String::from_utf8_lossy(reply.body()).contains(trace) == (path != NO_WEBHOOK),
        "/{path} left the wrong pod, with the warnings {:?}",
        Vec::from_iter(reply.headers().get_all(WARNING))
    );
    Ok(time)
}

async fn measure(admin: &mut Connection, path: &str, trace: &str, time: Duration) -> Result<f64> {
    // The apiserver takes a moment to learn of a webhook.
    let start = Instant::now();
    while let Err(error) = create(admin, path, trace).await {
        ensure!(start.elapsed() < Duration::from_secs(30), error);
    }
    let pairs = Pairs::collect(time, async || {
        Ok([
            create(admin, NO_WEBHOOK, trace).await?,
            create(admin, path, trace).await?,
        ])
    });
    Ok(pairs.await?.added_milliseconds())
}
