//! Certificates, CAs and the proxy's own credentials rotate without a restart.

use std::fs;

use kubeveil_local::Authority;

use super::with_certificates;
use crate::support::*;

fn new_authority(cluster: &Cluster) -> Authority {
    Authority::new(&unique("authority"), cluster.plane.scratch()).unwrap()
}

#[tokio::test]
async fn a_new_serving_certificate_is_served_once_its_key_is_there_too() {
    let cluster = cluster().await;
    let (proxy, ns) = (cluster.proxy("").await, cluster.namespace().await);
    let mut events = proxy.watch(Request::get(ns.config_maps()).at("0")).await;
    let authority = new_authority(cluster);
    let (old, new) = (proxy.server.certificate(), authority.serving(&[]).unwrap());

    fs::write(&old.cert_file, new.cert_pem).unwrap();
    let has_noticed = async || same(proxy.server.log().contains("keeping the old"), true);
    eventually("the mismatch to be logged", has_noticed).await;
    proxy
        .called_by(&cluster.plane.admin())
        .json("/version")
        .await;

    fs::write(&old.key_file, new.key_pem).unwrap();
    let mut renewed = proxy.endpoint().clone();
    renewed.ca_pem = Some(authority.pem());
    Api::new(&renewed, &cluster.plane.admin())
        .answers("/version", 200)
        .await;
    cluster.create(ns.config_maps(), config_map("later")).await;
    events.expect("ADDED", "later").await;
}

#[tokio::test]
async fn a_replaced_client_ca_locks_out_open_connections_too() {
    let cluster = cluster().await;
    let (old, new) = (new_authority(cluster), new_authority(cluster));
    let args = vec![format!("--client-ca-file={}", old.file().display())];
    let proxy = cluster
        .proxy_with(ProxyOptions {
            args,
            ..ProxyOptions::default()
        })
        .await;
    let holder = |authority: &Authority| {
        let certificate = authority.client("root", &["system:masters"]).unwrap();
        proxy.called_by(&Credential::Certificate(certificate))
    };
    let (of_old, of_new) = (holder(&old), holder(&new));
    let list = Request::get("/api/v1/namespaces/default/podtemplates").at("0");
    of_old.warm(&list).await;
    assert_eq!(of_new.send(&list).await.status, 401);

    fs::write(old.file(), new.pem()).unwrap();
    of_old.answers(&list, 401).await;
    of_new.answers(&list, 200).await;
}

#[tokio::test]
async fn the_proxys_own_token_certificate_and_ca_are_read_again() {
    let cluster = cluster().await;
    let rights = [rule("*", "*").with("apiGroups", ["*"])];
    let (first, second) = (cluster.user(), cluster.user());
    let first_binding = cluster.grant("User", &first.name, None, &rights).await;
    let second_binding = cluster.grant("User", &second.name, None, &rights).await;
    let token_file = cluster.file("token", cluster.plane.token(&first.name));
    let ca_file = cluster.file("ca.crt", new_authority(cluster).pem());
    let apiserver = cluster.plane.apiserver().endpoint();
    let kubeconfig_of = |user: Value| {
        let mut kubeconfig = apiserver.kubeconfig(&Credential::Anonymous);
        kubeconfig["users"][0]["user"] = user;
        kubeconfig["clusters"][0]["cluster"] =
            json!({"server": apiserver.url(), "certificate-authority": ca_file});
        kubeconfig.to_string()
    };
    let file = cluster.file(
        "kubeconfig",
        kubeconfig_of(json!({"tokenFile": token_file})),
    );
    let kubeconfig = Some(file.clone());
    let proxy = cluster.spawn_proxy(ProxyOptions {
        kubeconfig,
        ..with_certificates()
    });
    // A certificate's requests go upstream with the proxy's own credentials.
    let caller = proxy.called_by(
        &cluster
            .plane
            .certificate("root", &["system:masters"])
            .unwrap(),
    );
    let read = "/api/v1/namespaces/default/secrets";

    caller.answers(read, 503).await;
    fs::write(&ca_file, cluster.plane.authority().pem()).unwrap();
    caller.answers(read, 200).await;

    cluster.delete(first_binding).await;
    caller.answers(read, 403).await;
    fs::write(token_file, cluster.plane.token(&second.name) + "\n").unwrap();
    caller.answers(read, 200).await;

    cluster.delete(second_binding).await;
    caller.answers(read, 403).await;
    let authority = cluster.plane.authority();
    let old = authority.client("proxy", &["system:masters"]).unwrap();
    let user = json!({"client-certificate": old.cert_file, "client-key": old.key_file});
    fs::write(file, kubeconfig_of(user)).unwrap();
    caller.answers(read, 200).await;

    let new = authority.client("proxy", &[]).unwrap();
    fs::write(old.cert_file, new.cert_pem).unwrap();
    fs::write(old.key_file, new.key_pem).unwrap();
    caller.answers(read, 403).await;
}
