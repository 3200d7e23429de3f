//! A caller has its own rights through the proxy, on the cached path and the forwarded one.

use std::os::unix::fs::PermissionsExt;

use crate::support::*;

fn who_am_i() -> Request {
    Request::post(
        "/apis/authentication.k8s.io/v1/selfsubjectreviews",
        &json!({}),
    )
}

async fn user_info(api: &Api, request: Request) -> Value {
    api.json(request).await["status"]["userInfo"].take()
}

/// A new namespace, and a list of its one pod that `proxy` holds in its cache.
async fn cached_pod(cluster: &Cluster, proxy: &Pair) -> (Namespace, Request) {
    let ns = cluster.namespace().await;
    cluster.create(ns.pods(), pod("a")).await;
    let list = Request::get(ns.pods()).at("0");
    proxy.lists(&list, Hit, &["a"]).await;
    (ns, list)
}

#[tokio::test]
async fn cached_data_is_refused_to_callers_without_rights() {
    let (cluster, proxy) = shared().await;
    let (ns, list) = cached_pod(cluster, proxy).await;
    let callers = [
        (Credential::Token("not-a-token".into()), 401),
        (Credential::Anonymous, 403),
        (cluster.user().credential, 403),
    ];
    for (credential, status) in callers {
        let caller = proxy.called_by(&credential);
        for read in [
            list.clone(),
            list.clone().watching(),
            Request::get(ns.path("pods/a")).at("0"),
        ] {
            assert_eq!(caller.agree(read, Either).await.status, status);
        }
        let write = Request::post(ns.pods(), &pod("b"));
        assert_eq!(caller.agree(write, Either).await.status, status);
    }
}

#[tokio::test]
async fn a_token_gets_hits_for_just_what_it_may_read() {
    let (cluster, proxy) = shared().await;
    let (ns, list) = cached_pod(cluster, proxy).await;
    let (_, elsewhere) = cached_pod(cluster, proxy).await;
    let user = cluster.user_with(Some(&ns), &[rule("list", "pods")]).await;
    let caller = proxy.called_by(&user.credential);

    assert_eq!(names(&caller.agree(&list, Hit).await), ["a"]);
    let get = Request::get(ns.path("pods/a")).at("0");
    for read in [
        elsewhere,
        Request::get("/api/v1/pods").at("0"),
        list.watching(),
        get,
    ] {
        assert_eq!(caller.agree(read, Either).await.status, 403);
    }
    assert_eq!(
        user_info(&caller, who_am_i()).await,
        user_info(&caller.direct, who_am_i()).await
    );
}

#[tokio::test]
async fn a_client_certificate_gives_its_user_and_groups() {
    let cluster = cluster().await;
    let proxy = cluster
        .proxy_with(ProxyOptions {
            client_certificates: true,
            ..ProxyOptions::default()
        })
        .await;
    let (ns, list) = cached_pod(cluster, &proxy).await;
    let group = unique("readers");
    cluster
        .grant("Group", &group, Some(&ns), &[rule("list", "pods")])
        .await;

    let member = proxy.called_by(
        &cluster
            .plane
            .certificate("carol", &["one", "two", &group])
            .unwrap(),
    );
    assert_eq!(names(&member.agree(&list, Hit).await), ["a"]);
    let (direct, proxied) = (
        user_info(&member.direct, who_am_i()).await,
        user_info(&member, who_am_i()).await,
    );
    assert_eq!(
        (&proxied["username"], &proxied["groups"]),
        (&direct["username"], &direct["groups"])
    );

    let outsider = proxy.called_by(&cluster.plane.certificate("carol", &["one"]).unwrap());
    assert_eq!(outsider.agree(&list, Either).await.status, 403);
    let posing = list
        .header("impersonate-user", "admin")
        .header("impersonate-group", "system:masters");
    assert_eq!(outsider.send(posing).await.status, 403);
}

#[tokio::test]
async fn a_certificate_counts_only_if_the_proxy_trusts_its_authority() {
    let (cluster, without_client_ca) = shared().await;
    let with_client_ca = cluster
        .proxy_with(ProxyOptions {
            client_certificates: true,
            ..ProxyOptions::default()
        })
        .await;
    let foreign = kubeveil_local::Authority::new("foreign", cluster.plane.scratch()).unwrap();
    for (proxy, authority) in [
        (without_client_ca, cluster.plane.authority()),
        (&with_client_ca, &foreign),
    ] {
        let (_, list) = cached_pod(cluster, proxy).await;
        let certificate =
            Credential::Certificate(authority.client("root", &["system:masters"]).unwrap());
        // A failed handshake is a refusal too.
        let outcome = proxy
            .called_by(&certificate)
            .client
            .send(list)
            .await
            .map(|reply| reply.status.as_u16());
        assert!(matches!(outcome, Err(_) | Ok(401 | 403)), "{outcome:?}");
    }
}

#[tokio::test]
async fn impersonation_has_the_rights_of_its_target_and_needs_its_own() {
    let (cluster, proxy) = shared().await;
    let (ns, list) = cached_pod(cluster, proxy).await;
    let reader = cluster.user_with(Some(&ns), &[rule("list", "pods")]).await;
    let unprivileged = cluster.user();
    let posing_as = |user: &Caller| list.clone().header("impersonate-user", &user.name);

    assert_eq!(names(&proxy.agree(posing_as(&reader), Hit).await), ["a"]);
    assert_eq!(
        proxy.agree(posing_as(&unprivileged), Either).await.status,
        403
    );
    assert_eq!(
        proxy
            .called_by(&unprivileged.credential)
            .agree(posing_as(&reader), Either)
            .await
            .status,
        403
    );

    let kubectl = proxy.kubectl();
    let get_as = |user: &Caller| {
        kubectl.run(format!(
            "get pods -o name -n {} --as {}",
            ns.name, user.name
        ))
    };
    assert_eq!(get_as(&reader).await.ok(), "pod/a\n");
    assert!(get_as(&unprivileged).await.failed().contains("Forbidden"));
}

#[tokio::test]
async fn a_written_kubeconfig_acts_as_the_proxy_and_lends_nothing_to_others() {
    let cluster = cluster().await;
    let own = cluster.user_with(None, &[rule("list watch", "pods")]).await;
    let written = cluster.plane.scratch().unique("written");
    let proxy = cluster
        .proxy_with(ProxyOptions {
            kubeconfig: Some(cluster.kubeconfig(&own.credential)),
            args: vec![format!("--write-kubeconfig={}", written.display())],
            ..ProxyOptions::default()
        })
        .await;
    let (ns, list) = cached_pod(cluster, &proxy).await;
    assert_eq!(
        written.metadata().unwrap().permissions().mode() & 0o777,
        0o600
    );

    let kubectl = cluster.kubectl_with(written);
    assert_eq!(
        kubectl
            .run("auth whoami -o jsonpath={.status.userInfo.username}")
            .await
            .ok(),
        own.name
    );
    assert_eq!(
        kubectl
            .run(format!("get pods -o name -n {}", ns.name))
            .await
            .ok(),
        "pod/a\n"
    );
    assert!(
        kubectl
            .run("get secrets")
            .await
            .failed()
            .contains("Forbidden")
    );

    let token = Credential::Token(
        kubectl
            .run("config view --raw -o jsonpath={.users[0].user.token}")
            .await
            .ok(),
    );
    proxy.called_by(&token).lists(&list, Hit, &["a"]).await;
    assert_eq!(cluster.called_by(&token).send(&list).await.status, 401);
    assert_eq!(
        proxy
            .called_by(&Credential::Anonymous)
            .agree(&list, Either)
            .await
            .status,
        403
    );
}

#[tokio::test]
async fn a_proxy_with_rights_in_one_namespace_serves_that_one() {
    let cluster = cluster().await;
    let ns = cluster.namespace().await;
    let developer = cluster
        .user_with(Some(&ns), &[rule("get list watch create", "pods")])
        .await;
    let kubeconfig = Some(cluster.kubeconfig(&developer.credential));
    let proxy = cluster
        .proxy_with(ProxyOptions {
            kubeconfig,
            ..ProxyOptions::default()
        })
        .await;
    let caller = proxy.called_by(&developer.credential);

    caller.create(ns.pods(), pod("a")).await;
    let list = Request::get(ns.pods()).at("0");
    caller.lists(&list, Hit, &["a"]).await;
    let start = decode(&caller.agree(&list, Hit).await);
    let mut events = caller
        .watch(Request::get(ns.pods()).at(start.version()))
        .await
        .served(Hit);
    caller.create(ns.pods(), pod("b")).await;
    events.expect("ADDED", "b").await;

    assert_eq!(
        caller
            .agree(Request::get("/api/v1/pods").at("0"), Either)
            .await
            .status,
        403
    );
    let beyond_the_proxys_rights = Request::get(cluster.namespace().await.config_maps()).at("0");
    assert_eq!(
        proxy
            .agree(beyond_the_proxys_rights, Forwarded)
            .await
            .status,
        200
    );
}

#[tokio::test]
async fn the_written_token_counts_as_a_websocket_protocol_too() {
    use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};

    let cluster = cluster().await;
    let (ns, written) = (
        cluster.namespace().await,
        cluster.plane.scratch().unique("written"),
    );
    let args = vec![format!("--write-kubeconfig={}", written.display())];
    let proxy = cluster
        .proxy_with(ProxyOptions {
            args,
            ..ProxyOptions::default()
        })
        .await;
    let written: Value = serde_saphyr::from_slice(&std::fs::read(written).unwrap()).unwrap();
    let own = written["users"][0]["user"]["token"].as_str().unwrap();
    let browser = Api::speaking(Protocol::Http1, proxy.endpoint(), &Credential::Anonymous);
    for (token, status) in [
        (own, 101),
        (&cluster.plane.token("admin"), 101),
        ("kubeveil-other", 401),
    ] {
        let token = BASE64_URL_SAFE_NO_PAD.encode(token);
        let watch = Request::get(ns.config_maps())
            .at("0")
            .watching()
            .header("connection", "Upgrade")
            .header("upgrade", "websocket")
            .header("origin", "https://localhost")
            .header("sec-websocket-version", "13")
            .header("sec-websocket-key", "AAAAAAAAAAAAAAAAAAAAAA==")
            .header(
                "sec-websocket-protocol",
                format!("base64url.bearer.authorization.k8s.io.{token}, base64.binary.k8s.io"),
            );
        assert_eq!(browser.client.open(watch).await.unwrap().status(), status);
    }
}
