//! The proxy takes kubeconfigs in the forms that people have.

mod certificates;
mod gateways;
mod renewal;
mod tunnels;

use std::fmt::Display;
use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use kubeveil_local::Certificate;
use tokio::net::TcpListener;

use crate::clients::saved_files::utf_16;
use crate::support::*;

/// The apiserver's kubeconfig with this `user` section.
fn kubeconfig_with(cluster: &Cluster, user: Value) -> Value {
    let mut kubeconfig = cluster
        .plane
        .apiserver()
        .endpoint()
        .kubeconfig(&Credential::Anonymous);
    kubeconfig["users"][0]["user"] = user;
    kubeconfig
}

fn using(cluster: &Cluster, kubeconfig: &impl Display) -> ProxyOptions {
    let kubeconfig = Some(cluster.file("kubeconfig", kubeconfig.to_string()));
    ProxyOptions {
        kubeconfig,
        ..ProxyOptions::default()
    }
}

fn own_certificate(cluster: &Cluster) -> Certificate {
    let authority = cluster.plane.authority();
    authority.client("proxy", &["system:masters"]).unwrap()
}

fn file_name(path: PathBuf) -> String {
    path.file_name().unwrap().display().to_string()
}

/// The proxy's own credential fills a store, and is not lent to a caller who has none.
async fn assert_serves(cluster: &Cluster, options: ProxyOptions) {
    let (proxy, ns) = (cluster.proxy_with(options).await, cluster.namespace().await);
    proxy.create(ns.config_maps(), config_map("a")).await;
    let list = Request::get(ns.config_maps()).at("0");
    proxy.lists(&list, Hit, &["a"]).await;
    let anonymous = proxy.called_by(&Credential::Anonymous);
    for read in [list, Request::get(ns.path("secrets"))] {
        assert_eq!(anonymous.agree(read, Either).await.status, 403);
    }
}

async fn assert_serves_as(cluster: &Cluster, user: Value) {
    assert_serves(cluster, using(cluster, &kubeconfig_with(cluster, user))).await;
}

/// kubectl's view of who it is, or `None` if it is refused.
async fn whoami(kubectl: &Kubectl) -> Option<Value> {
    let output = kubectl
        .run("auth whoami -o jsonpath={.status.userInfo}")
        .await;
    output
        .success
        .then(|| serde_json::from_str(&output.stdout).unwrap())
}

/// A proxy with `kubeconfig`, and kubectl as that proxy's own identity.
async fn laptop<'a>(cluster: &'a Cluster, kubeconfig: &impl Display) -> (Veil<'a>, Kubectl) {
    let written = cluster.plane.scratch().unique("written");
    let args = vec![format!("--write-kubeconfig={}", written.display())];
    let proxy = cluster
        .proxy_with(ProxyOptions {
            args,
            ..using(cluster, kubeconfig)
        })
        .await;
    (proxy, cluster.kubectl_with(written))
}

/// The proxy is to the apiserver who kubectl is with the same file.
async fn assert_works_as_with_kubectl(cluster: &Cluster, kubeconfig: &impl Display) {
    let direct = cluster.kubectl_with(cluster.file("kubeconfig", kubeconfig.to_string()));
    let expected = whoami(&direct).await;
    assert!(expected.is_some(), "kubectl refuses {kubeconfig}");
    let (_proxy, kubectl) = laptop(cluster, kubeconfig).await;
    assert_eq!(whoami(&kubectl).await, expected, "{kubeconfig}");
}

#[tokio::test]
async fn fields_in_unusual_forms_mean_what_they_do_to_kubectl() {
    let cluster = cluster().await;
    let (token, own) = (cluster.plane.token("admin"), own_certificate(cluster));
    let plain = kubeconfig_with(cluster, json!({"token": token}));
    let wrapped = |text: &str| {
        let encoded = BASE64_STANDARD.encode(text).into_bytes();
        String::from_utf8(encoded.chunks(76).collect::<Vec<_>>().join(&b'\n')).unwrap() + "\n"
    };

    let failing = json!({"apiVersion": "client.authentication.k8s.io/v1", "command": "false", "interactiveMode": "Never"});
    for (of_cluster, user) in [
        (
            json!({"certificate-authority-data": wrapped(&cluster.plane.authority().pem())}),
            json!({"client-certificate-data": wrapped(&own.cert_pem), "client-key-data": wrapped(&own.key_pem)}),
        ),
        (
            json!({"certificate-authority": "", "tls-server-name": "", "proxy-url": ""}),
            json!({"token": token, "tokenFile": "", "client-certificate": "", "client-key-data": "", "username": "", "as": ""}),
        ),
        (
            json!({"tls-server-name": "localhost", "disable-compression": true}),
            json!({"token": token, "exec": failing}),
        ),
        (
            json!({"certificate-authority-data": "", "insecure-skip-tls-verify": true}),
            json!({"token": token, "as": "zoe", "as-uid": "7", "as-groups": ["system:masters"], "as-user-extra": {"example.com/a": ["b", "c"]}}),
        ),
    ] {
        let mut kubeconfig = plain.clone();
        kubeconfig["users"][0]["user"] = user;
        let fields = kubeconfig["clusters"][0]["cluster"]
            .as_object_mut()
            .unwrap();
        fields.extend(of_cluster.as_object().unwrap().clone());
        assert_works_as_with_kubectl(cluster, &kubeconfig).await;
    }
}

#[tokio::test]
async fn what_cannot_work_is_refused_at_the_start_by_name_and_once() {
    let cluster = cluster().await;
    let (own, other) = (own_certificate(cluster), own_certificate(cluster));
    let plugin = |command: &str, mode: &str| json!({"exec": {"command": command, "interactiveMode": mode, "installHint": "ask for it"}});
    for (user, words) in [
        (
            json!({"auth-provider": {"name": "azure"}}),
            "use an exec plugin",
        ),
        (
            json!({"auth-provider": {"name": "gcp"}}),
            "use an exec plugin",
        ),
        (
            json!({"auth-provider": {"name": "oidc"}}),
            "it has no refresh-token",
        ),
        (
            plugin("no-such-plugin", "Never"),
            "is not installed. ask for it",
        ),
        (plugin("true", "Always"), "standard input is no terminal"),
        (
            json!({"tokenFile": cluster.file("token", "\n")}),
            "is empty",
        ),
        (json!({"token": "two\nlines"}), "its token has a line break"),
        (
            json!({"client-certificate-data": "!"}),
            "client-certificate-data is not base64",
        ),
        (
            json!({"client-certificate": own.cert_file}),
            "needs a client-key",
        ),
        (
            json!({"client-certificate": own.cert_file, "client-key": other.key_file}),
            "not that of the certificate",
        ),
    ] {
        let file = cluster.file("kubeconfig", kubeconfig_with(cluster, user).to_string());
        let message = kubeveil(&["pending", "--kubeconfig", file.to_str().unwrap()])
            .await
            .failed();
        assert_eq!(message.matches(words).count(), 1, "{message}");
    }
}

#[tokio::test]
async fn a_token_inline_or_in_a_file() {
    let cluster = cluster().await;
    let token = cluster.plane.token("admin");
    let line = format!("{token}\n");
    let contents = [
        line.clone().into_bytes(),
        format!("\u{feff}{line}").into(),
        utf_16(&line),
    ];
    let files = contents.map(|it| json!({"tokenFile": cluster.file("token", it)}));
    // A YAML block ends in a line break.
    for user in [json!({"token": token}), json!({"token": line})]
        .into_iter()
        .chain(files)
    {
        assert_serves_as(cluster, user).await;
    }
}

#[tokio::test]
async fn the_last_of_a_repeated_key_counts_and_a_name_need_not_be_ascii() {
    let cluster = cluster().await;
    let user = json!({"token": cluster.plane.token("admin"), "as": "Zoë", "as-groups": ["system:masters"]});
    let text = serde_saphyr::to_string(&kubeconfig_with(cluster, user)).unwrap();
    assert_works_as_with_kubectl(cluster, &format!("current-context: gone\n{text}")).await;
}

#[tokio::test]
async fn a_token_file_is_read_again_when_it_changes() {
    let cluster = cluster().await;
    let (ns, file) = (
        cluster.namespace().await,
        cluster.file("token", "expired\n"),
    );
    let kubeconfig = kubeconfig_with(cluster, json!({"tokenFile": file}));
    let proxy = cluster.spawn_proxy(using(cluster, &kubeconfig));
    let list = Request::get(ns.config_maps()).at("0");
    Forwarded
        .check(proxy.answers(&list, 200).await.header("cache-status"))
        .unwrap();

    std::fs::write(file, cluster.plane.token("admin") + "\r\n").unwrap();
    proxy.warm(list).await;
}

#[tokio::test]
async fn a_client_certificate_inline_or_in_files_beside_the_kubeconfig() {
    let cluster = cluster().await;
    let own = own_certificate(cluster);
    let users = [
        json!({
            "client-certificate-data": BASE64_STANDARD.encode(own.cert_pem),
            "client-key-data": BASE64_STANDARD.encode(own.key_pem),
        }),
        json!({"client-certificate": file_name(own.cert_file), "client-key": file_name(own.key_file)}),
    ];
    for user in users {
        assert_serves_as(cluster, user).await;
    }
}

#[tokio::test]
async fn an_exec_plugin_that_gives_a_token_or_a_certificate() {
    let cluster = cluster().await;
    let own = own_certificate(cluster);
    let api_version = "client.authentication.k8s.io/v1";
    let statuses = [
        json!({"token": cluster.plane.token("admin")}),
        json!({"clientCertificateData": own.cert_pem, "clientKeyData": own.key_pem}),
    ];
    for status in statuses {
        let credential =
            json!({"apiVersion": api_version, "kind": "ExecCredential", "status": status});
        let user = json!({"exec": {
            "apiVersion": api_version, "interactiveMode": "Never",
            "command": "printenv", "args": ["CREDENTIAL"],
            "env": [{"name": "CREDENTIAL", "value": credential.to_string()}],
        }});
        assert_serves_as(cluster, user).await;
    }
}

#[tokio::test]
async fn several_files_merge_and_the_first_wins() {
    let cluster = cluster().await;
    let admin = kubeconfig_with(cluster, json!({"token": cluster.plane.token("admin")}));
    let first = json!({"apiVersion": "v1", "kind": "Config", "current-context": "", "users": admin["users"]});
    let second = kubeconfig_with(cluster, json!({"token": "overridden"}));
    let files = [
        cluster.file("first", first.to_string()),
        cluster.plane.scratch().unique("absent"),
        cluster.file("second", second.to_string()),
    ];
    let env = vec![(
        "KUBECONFIG".to_owned(),
        std::env::join_paths(files).unwrap(),
    )];
    assert_serves(
        cluster,
        ProxyOptions {
            env,
            ..ProxyOptions::default()
        },
    )
    .await;
}

#[tokio::test]
async fn a_context_other_than_the_current_one() {
    let cluster = cluster().await;
    let admin = kubeconfig_with(cluster, json!({"token": cluster.plane.token("admin")}));
    let options = using(cluster, &admin.with("current-context", "gone"));
    assert_serves(
        cluster,
        ProxyOptions {
            args: vec!["--context=local".into()],
            ..options
        },
    )
    .await;
}

#[tokio::test]
async fn a_server_url_with_a_path_prefix() {
    const PREFIX: &str = "/k8s/clusters/c-1";
    let cluster = cluster().await;
    let gateway = gateway(cluster, PREFIX).await;
    for slash in ["", "/"] {
        let mut kubeconfig = gateway.kubeconfig(&cluster.plane.admin());
        kubeconfig["clusters"][0]["cluster"]["server"] =
            format!("{}{PREFIX}{slash}", gateway.url()).into();
        assert_serves(cluster, using(cluster, &kubeconfig)).await;
    }
}

/// Serves the apiserver under `prefix` and nowhere else, as a cluster manager's gateway does.
/// Like many of those, it offers no HTTP/2.
async fn gateway(cluster: &Cluster, prefix: &'static str) -> Endpoint {
    let acceptor = cluster.acceptor();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let endpoint = cluster
        .plane
        .apiserver()
        .endpoint()
        .via(listener.local_addr().unwrap());

    let apiserver = cluster.called_by(&Credential::Anonymous).client;
    let service =
        hyper::service::service_fn(move |request| pass_on(apiserver.clone(), prefix, request));
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let (handshake, service) = (acceptor.accept(stream), service.clone());
            tokio::spawn(async move {
                let stream = TokioIo::new(handshake.await.ok()?);
                hyper::server::conn::http1::Builder::new()
                    .serve_connection(stream, service)
                    .await
                    .ok()
            });
        }
    });
    endpoint
}

async fn pass_on(
    apiserver: Client,
    prefix: &str,
    request: http::Request<Incoming>,
) -> anyhow::Result<http::Response<Incoming>> {
    let (head, body) = request.into_parts();
    let target = head
        .uri
        .path_and_query()
        .unwrap()
        .as_str()
        .strip_prefix(prefix)
        .expect("the prefix");
    let mut request = Request::new(head.method, target);
    request.body = body.collect().await?.to_bytes();
    for (name, value) in head.headers.iter().filter(|(name, _)| *name != "host") {
        request = request.header(name.as_str(), value.to_str()?);
    }
    apiserver.open(request).await
}
