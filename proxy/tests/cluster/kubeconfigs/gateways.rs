//! No credential travels in clear text, and no identity that a gateway lends is passed on.

use std::sync::Arc;

use parking_lot::Mutex;

use super::*;

const SECRETS: &str = "/api/v1/namespaces/default/secrets";

fn authorization(request: &Request) -> Option<&str> {
    let header = request.headers.iter().find(|it| it.0 == "authorization");
    header.map(|it| &*it.1)
}

#[tokio::test]
async fn an_http_server_gets_no_token_and_serves_only_the_proxys_owner() {
    let cluster = cluster().await;
    let (admin, tokens) = (
        cluster.plane.token("admin"),
        Arc::new(Mutex::new(Vec::new())),
    );
    let seen = tokens.clone();
    let like_kubectl_proxy = Stub::gateway(
        false,
        cluster.plane.apiserver().endpoint(),
        move |request| {
            seen.lock()
                .extend(authorization(request).map(str::to_owned));
            request
                .headers
                .push(("authorization".into(), format!("Bearer {admin}")));
        },
    )
    .await;
    let kubeconfig = like_kubectl_proxy
        .endpoint
        .kubeconfig(&cluster.plane.admin());
    let (proxy, kubectl) = laptop(cluster, &kubeconfig).await;
    assert_eq!(whoami(&kubectl).await.unwrap()["username"], "admin");
    for caller in [Credential::Anonymous, cluster.user().credential] {
        let reply = proxy.called_by(&caller).send(SECRETS).await;
        assert!(
            reply.status == 401 && reply.text().contains("http://"),
            "{reply:?}"
        );
    }
    assert_eq!(*tokens.lock(), [""; 0]);
}

#[tokio::test]
async fn a_server_that_would_expose_the_credentials_is_refused() {
    let cluster = cluster().await;
    for (key, value, words) in [
        // No resolver knows this name, so nothing could leave the machine.
        (
            "server",
            json!("http://apiserver.invalid"),
            "must begin with https://",
        ),
        (
            "insecure-skip-tls-verify",
            json!(true),
            "contradicts its certificate-authority",
        ),
    ] {
        let mut kubeconfig = kubeconfig_with(cluster, json!({"token": "t"}));
        kubeconfig["clusters"][0]["cluster"][key] = value;
        let file = cluster.file("kubeconfig", kubeconfig.to_string());
        let message = kubeveil(&["pending", "--kubeconfig", file.to_str().unwrap()])
            .await
            .failed();
        assert!(message.contains(words), "{message}");
    }
}

#[tokio::test]
async fn an_identity_that_the_upstream_lends_is_passed_on_to_nobody() {
    let cluster = cluster().await;
    let (user, ns) = (cluster.user(), cluster.namespace().await);
    for (replaces_tokens, of_user) in [(false, 403), (true, 401)] {
        let admin = format!("Bearer {}", cluster.plane.token("admin"));
        let gateway = Stub::in_front_of(cluster.plane.apiserver().endpoint(), move |request| {
            if replaces_tokens || authorization(request).is_none() {
                request.headers.retain(|it| it.0 != "authorization");
                request
                    .headers
                    .push(("authorization".into(), admin.clone()));
            }
        })
        .await;
        let (proxy, owner) = laptop(
            cluster,
            &gateway.endpoint.kubeconfig(&cluster.plane.admin()),
        )
        .await;
        owner.run("get secrets").await.ok();
        for (caller, status) in [(&Credential::Anonymous, 401), (&user.credential, of_user)] {
            for request in [
                Request::get(SECRETS),
                Request::get(ns.config_maps()).at("0"),
                Request::post(ns.config_maps(), &config_map("a")),
            ] {
                let reply = proxy.called_by(caller).send(&request).await;
                assert_eq!(reply.status, status, "{request}: {reply:?}");
            }
        }
    }
}
