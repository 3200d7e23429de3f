//! Credentials that expire are renewed once, in time, and for all requests.

use std::sync::{Arc, Mutex};

use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use futures::future::join_all;
use jiff::{SignedDuration, Timestamp};

use super::*;

/// A plugin that prints the status in a file, and keeps what it is told on each run.
struct Plugin {
    output: PathBuf,
    runs: PathBuf,
}

impl Plugin {
    fn new(cluster: &Cluster, status: Value) -> Self {
        let plugin = Self {
            output: cluster.file("output", ""),
            runs: cluster.file("runs", ""),
        };
        plugin.gives(status);
        plugin
    }

    fn gives(&self, status: Value) {
        let credential = json!({"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": status});
        std::fs::write(&self.output, credential.to_string()).unwrap();
    }

    fn kubeconfig(&self, cluster: &Cluster) -> Value {
        kubeconfig_with(
            cluster,
            json!({"exec": {
                "apiVersion": "client.authentication.k8s.io/v1", "interactiveMode": "IfAvailable", "provideClusterInfo": true,
                "command": "sh", "args": ["-c", r#"printenv KUBERNETES_EXEC_INFO >>"$0"; cat "$1""#, self.runs, self.output],
            }}),
        )
    }

    fn runs(&self) -> Vec<Value> {
        let runs = std::fs::read_to_string(&self.runs).unwrap();
        runs.lines()
            .filter(|it| !it.is_empty())
            .map(|it| serde_json::from_str(it).unwrap())
            .collect()
    }
}

fn in_seconds(seconds: i64) -> String {
    format!(
        "{:.0}",
        Timestamp::now() + SignedDuration::from_secs(seconds)
    )
}

fn client_of(proxy: &Veil<'_>, kubectl: &Kubectl) -> Api {
    let written: Value =
        serde_saphyr::from_slice(&std::fs::read(&kubectl.kubeconfig).unwrap()).unwrap();
    let token = written["users"][0]["user"]["token"].as_str().unwrap();
    Api::new(proxy.endpoint(), &Credential::Token(token.to_owned()))
}

async fn user_name(api: &Api) -> Value {
    let review = api
        .create(
            "/apis/authentication.k8s.io/v1/selfsubjectreviews",
            json!({}),
        )
        .await;
    review["status"]["userInfo"]["username"].clone()
}

#[tokio::test]
async fn a_plugin_runs_once_and_is_told_what_kubectl_tells_it() {
    let cluster = cluster().await;
    let plugin = Plugin::new(
        cluster,
        json!({"token": cluster.plane.token("admin"), "expirationTimestamp": in_seconds(59)}),
    );
    let (proxy, kubectl) = laptop(cluster, &plugin.kubeconfig(cluster)).await;
    let api = client_of(&proxy, &kubectl);
    join_all((0..20).map(|_| user_name(&api))).await;
    assert_eq!(plugin.runs().len(), 1);

    let direct =
        cluster.kubectl_with(cluster.file("kubeconfig", plugin.kubeconfig(cluster).to_string()));
    direct.run("get --raw /version").await.ok();
    assert_eq!(plugin.runs()[0], plugin.runs()[1]);
}

#[tokio::test]
async fn a_certificate_is_renewed_before_it_expires_with_no_request_to_prompt_it() {
    let cluster = cluster().await;
    let status = |name: &str, seconds| {
        let own = cluster
            .plane
            .authority()
            .client(name, &["system:masters"])
            .unwrap();
        json!({"clientCertificateData": own.cert_pem, "clientKeyData": own.key_pem, "expirationTimestamp": in_seconds(seconds)})
    };
    let plugin = Plugin::new(cluster, status("first", 12));
    let (proxy, kubectl) = laptop(cluster, &plugin.kubeconfig(cluster)).await;
    plugin.gives(status("second", 3600));
    let runs = plugin.runs().len();
    eventually("another run", async || {
        same(plugin.runs().len() > runs, true)
    })
    .await;
    let api = client_of(&proxy, &kubectl);
    eventually("the new certificate", async || {
        same(user_name(&api).await, "second")
    })
    .await;
}

#[tokio::test]
async fn a_token_that_is_revoked_early_is_replaced_before_any_caller_sees_a_401() {
    let cluster = cluster().await;
    let ns = cluster.namespace().await;
    let (name, token) = cluster.service_account(&ns).await;
    let plugin = Plugin::new(cluster, json!({"token": token}));
    let (proxy, kubectl) = laptop(cluster, &plugin.kubeconfig(cluster)).await;
    plugin.gives(json!({"token": cluster.plane.token("admin")}));
    cluster
        .delete(ns.path(&format!(
            "serviceaccounts/{}",
            name.rsplit(':').next().unwrap()
        )))
        .await;
    let api = client_of(&proxy, &kubectl);
    eventually("the new token", async || {
        same(
            join_all((0..8).map(|_| user_name(&api))).await,
            vec![json!("admin"); 8],
        )
    })
    .await;
    assert_eq!(plugin.runs().len(), 2);
}

#[tokio::test]
async fn an_expired_id_token_is_renewed_and_kubectl_can_go_on_with_the_file() {
    tokio::join!(renews_id_token(|text| text.into()), renews_id_token(utf_16));
}

async fn renews_id_token(save: fn(&str) -> Vec<u8>) {
    let cluster = cluster().await;
    let (name, id_token) = cluster.service_account(&cluster.namespace().await).await;
    let (url, renewals) = (Arc::new(Mutex::new(String::new())), Arc::new(Mutex::new(0)));
    let (own_url, count) = (url.clone(), renewals.clone());
    // It takes the client's login in the form only, and each refresh token once.
    let issuer = Stub::with_tls(cluster, move |request| {
        let (form, mut count) = (String::from_utf8_lossy(&request.body), count.lock().unwrap());
        let has = |field: &str| form.split('&').any(|it| it == field);
        if request.target == "/.well-known/openid-configuration" {
            return (200, json!({"token_endpoint": format!("{}/token", own_url.lock().unwrap())}));
        }
        if !has("client_secret=a%26b") || !has(&format!("refresh_token=r{count}")) {
            return (400, json!({"error": "invalid_grant"}));
        }
        *count += 1;
        (200, json!({"access_token": "a", "id_token": id_token, "refresh_token": format!("r{count}")}))
    }).await;
    *url.lock().unwrap() = issuer.endpoint.url();
    let expired = format!("e30.{}.e30", BASE64_URL_SAFE_NO_PAD.encode(r#"{"exp":1}"#));
    let kubeconfig = kubeconfig_with(
        cluster,
        json!({"auth-provider": {"name": "oidc", "config": {
            "id-token": expired, "refresh-token": "r0", "client-id": "1234", "client-secret": "a&b",
            "idp-issuer-url": issuer.endpoint.url(),
            "idp-certificate-authority-data": BASE64_STANDARD.encode(cluster.plane.authority().pem()),
        }}}),
    );
    let (file, written) = (
        cluster.file("kubeconfig", save(&kubeconfig.to_string())),
        cluster.plane.scratch().unique("written"),
    );
    let args = vec![format!("--write-kubeconfig={}", written.display())];
    let _proxy = cluster
        .proxy_with(ProxyOptions {
            kubeconfig: Some(file.clone()),
            args,
            ..ProxyOptions::default()
        })
        .await;
    assert_eq!(
        whoami(&cluster.kubectl_with(written)).await.unwrap()["username"],
        name
    );

    let kubectl = cluster.kubectl_with(file);
    assert_eq!(whoami(&kubectl).await.unwrap()["username"], name);
    assert_eq!(*renewals.lock().unwrap(), 1);
    kubectl
        .run(format!(
            "config set-credentials local --auth-provider-arg=id-token={expired}"
        ))
        .await
        .ok();
    eventually("a renewal with the stored refresh token", async || {
        same(*renewals.lock().unwrap(), 2)
    })
    .await;
}

#[tokio::test]
async fn a_plugin_is_run_again_after_its_kubeconfig_has_gone() {
    let cluster = cluster().await;
    let status = |seconds| json!({"token": cluster.plane.token("admin"), "expirationTimestamp": in_seconds(seconds)});
    let plugin = Plugin::new(cluster, status(12));
    let file = cluster.file("kubeconfig", plugin.kubeconfig(cluster).to_string());
    let _proxy = cluster
        .proxy_with(ProxyOptions {
            kubeconfig: Some(file.clone()),
            ..ProxyOptions::default()
        })
        .await;
    std::fs::remove_file(file).unwrap();
    let before = plugin.runs().len();
    eventually("another run", async || {
        same(plugin.runs().len() > before, true)
    })
    .await;
}

#[tokio::test]
async fn a_kubeconfig_that_changes_during_the_start_is_read_again() {
    let cluster = cluster().await;
    let (name, token) = cluster.service_account(&cluster.namespace().await).await;
    let plugin = Plugin::new(cluster, json!({"token": cluster.plane.token("admin")}));
    let next = cluster.file(
        "next",
        kubeconfig_with(cluster, json!({"token": token})).to_string(),
    );
    let (file, written) = (
        cluster.file("kubeconfig", ""),
        cluster.plane.scratch().unique("written"),
    );
    // The plugin runs after the file was read, and before the start is over.
    let mut first = plugin.kubeconfig(cluster);
    first["users"][0]["user"]["exec"]["args"] =
        json!(["-c", r#"cp "$0" "$1"; cat "$2""#, next, file, plugin.output]);
    std::fs::write(&file, first.to_string()).unwrap();
    let options = ProxyOptions {
        kubeconfig: Some(file),
        args: vec![format!("--write-kubeconfig={}", written.display())],
        ..ProxyOptions::default()
    };
    let proxy = cluster.proxy_with(options).await;
    let api = client_of(&proxy, &cluster.kubectl_with(written));
    eventually("the new identity", async || {
        same(user_name(&api).await, &*name)
    })
    .await;
}
