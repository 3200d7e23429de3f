//! The latency that each admission webhook adds to the create of a pod, as its creator sees it.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::Method;
use kubeveil_local::{Authority, Scratch};
use serde_json::{Value, json};

use super::{delay::Pairs, scenario::Scenario};
use crate::{
    client::Connection,
    dataset,
    report::{Goal, Server},
    servers::{Launch, free_address},
    session::Session,
};

const NAME: &str = "kubeveil-bench-webhooks";
const CONFIGURATIONS: &str = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations";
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
        "route": {"server": "https://kubeveil.kubeveil.svc", "caFile": authority.file()},
        "initializers": [{"name": "bench.example.com", "resources": ["pods"], "namespaceSelector": NAME}],
    });
    let launch = Launch {
        configuration: Some(configuration),
        webhooks: Some(address),
        ..Launch::default()
    };
    let proxy = session.launch(Server::KUBEVEIL, launch).await?;
    let ca = proxy
        .running
        .as_ref()
        .and_then(|it| it.listener.ca_pem.as_ref())
        .context("the proxy has no CA")?;
    let webhooks = PATHS.map(|(path, _)| json!({
        "name": format!("{path}.kubeveil.io"), "admissionReviewVersions": ["v1"], "sideEffects": "None",
        "clientConfig": {"url": format!("https://{address}/{path}"), "caBundle": BASE64_STANDARD.encode(ca)},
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

/// How long a dry run takes, and whether the pod got `trace`.
async fn create(admin: &mut Connection, path: &str, trace: &str) -> Result<(Duration, bool)> {
    let mut pod: Value = dataset::pod(0, None);
    pod["metadata"]["namespace"] = NAME.into();
    pod["metadata"]["labels"][NAME] = path.into();
    let start = Instant::now();
    let created = admin
        .call(
            Method::POST,
            &format!("/api/v1/namespaces/{NAME}/pods?dryRun=All"),
            Some(&pod),
        )
        .await?;
    Ok((start.elapsed(), created.to_string().contains(trace)))
}

async fn measure(admin: &mut Connection, path: &str, trace: &str, time: Duration) -> Result<f64> {
    let start = Instant::now();
    while !create(admin, path, trace).await?.1 {
        ensure!(
            start.elapsed() < Duration::from_secs(30),
            "/{path} changes no pod"
        );
    }
    let pairs = Pairs::collect(time, async || {
        let (without, with) = (
            create(admin, "none", trace).await?,
            create(admin, path, trace).await?,
        );
        ensure!(with.1 && !without.1, "/{path} changed the wrong pods");
        Ok([without.0, with.0])
    });
    Ok(pairs.await?.added_milliseconds())
}
