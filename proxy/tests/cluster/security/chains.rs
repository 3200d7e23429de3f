//! One apiserver with several keys, whose chain of authorizers changes.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rcgen::{KeyPair, PKCS_ECDSA_P256_SHA256, PKCS_ECDSA_P384_SHA384, PKCS_ECDSA_P521_SHA512};

use super::*;

const RULES_REVIEWS: &str = "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews";

/// It denies pod `a` the name `b`, and everyone a namespace that ends in `-closed`. It allows pod
/// `b` the name `e`, in the words that RBAC would use for a binding that gives it nothing.
fn authorize(review: Value) -> Value {
    let (spec, asked) = (&review["spec"], &review["spec"]["resourceAttributes"]);
    let pod = spec["extra"]["authentication.kubernetes.io/pod-name"][0].as_str();
    let is_closed = asked["namespace"]
        .as_str()
        .is_some_and(|it| it.ends_with("-closed"));
    let status = match (pod, asked["name"].as_str()) {
        _ if asked["resource"] != "configmaps" => json!({"allowed": false}),
        _ if is_closed => json!({"allowed": false, "denied": true}),
        (Some("a"), Some("b")) => json!({"allowed": false, "denied": true}),
        (Some("b"), Some("e")) => json!({
            "allowed": true,
            "reason": r#"RBAC: allowed by ClusterRoleBinding "system:discovery" of ClusterRole "system:discovery" to Group "system:authenticated""#,
        }),
        _ => json!({"allowed": false}),
    };
    review.with("status", status)
}

pub(super) struct Plane {
    pub cluster: Cluster,
    /// The apiserver's own comes first.
    pub signers: Vec<Signer>,
    configuration: PathBuf,
    kubeconfig: PathBuf,
    _webhook: Stub,
}

fn can_reload() -> bool {
    Binaries::default().version().unwrap() >= [1, 30, 0]
}

fn configuration(chain: &str, kubeconfig: &Path) -> String {
    let webhook = json!({
        "timeout": "30s", "authorizedTTL": "1ms", "unauthorizedTTL": "1ms",
        "subjectAccessReviewVersion": "v1", "matchConditionSubjectAccessReviewVersion": "v1",
        "failurePolicy": "Deny",
        "connectionInfo": {"type": "KubeConfigFile", "kubeConfigFile": kubeconfig},
    });
    let authorizer = |kind: &str| {
        let webhook = (kind == "Webhook").then_some(&webhook);
        json!({"type": kind, "name": kind.to_lowercase(), "webhook": webhook})
    };
    let version = if can_reload() { "v1beta1" } else { "v1alpha1" };
    let authorizers: Value = chain.split(',').map(authorizer).collect();
    let api_version = format!("apiserver.config.k8s.io/{version}");
    json!({"apiVersion": api_version, "kind": "AuthorizationConfiguration", "authorizers": authorizers})
        .to_string()
}

impl Plane {
    async fn start() -> Self {
        let (files, webhook) = (cluster().await, Stub::webhook(authorize).await);
        let kubeconfig = webhook.endpoint.kubeconfig(&Credential::Anonymous);
        let kubeconfig = files.file("webhook", kubeconfig.to_string());
        let configuration = files.file("chain", configuration("Node,RBAC", &kubeconfig));
        let mut flags = vec![format!(
            "--authorization-config={}",
            configuration.display()
        )];
        let gate = "--feature-gates=StructuredAuthorizationConfiguration=true";
        flags.extend((!can_reload()).then(|| gate.to_owned()));
        let curves = [
            ("ES256", &PKCS_ECDSA_P256_SHA256),
            ("ES384", &PKCS_ECDSA_P384_SHA384),
            ("ES512", &PKCS_ECDSA_P521_SHA512),
        ];
        let keys = curves.map(|(name, curve)| {
            let key = KeyPair::generate_for(curve).unwrap();
            let public = files.file("public", key.public_key_pem());
            flags.push(format!("--service-account-key-file={}", public.display()));
            (name, files.file("private", key.serialize_pem()))
        });
        let cluster = Cluster::private(&Vec::from_iter(flags.iter().map(String::as_str))).await;
        let mut signers = vec![cluster.signer().await];
        for (name, file) in keys {
            signers.push(Signer::new(&cluster, &file, name).await);
        }
        let name = "kubeveil-authorizer-order";
        let order = named(name)
            .with("roleRef", json!({"kind": "Role", "name": name}))
            .with("subjects", json!([{"kind": "User", "name": "admin"}]));
        cluster
            .create(format!("{RBAC}/namespaces/default/rolebindings"), order)
            .await;
        Self {
            cluster,
            signers,
            configuration,
            kubeconfig,
            _webhook: webhook,
        }
    }

    async fn switch_to(&self, chain: &str) {
        let next = self.configuration.with_extension("next");
        std::fs::write(&next, configuration(chain, &self.kubeconfig)).unwrap();
        std::fs::rename(next, &self.configuration).unwrap();
        if !can_reload() {
            self.cluster.plane.apiserver().restart().await.unwrap();
        }
        let review = json!({"spec": {"namespace": "default"}});
        let first = if chain.starts_with("Webhook") {
            "[webhook"
        } else {
            "[role"
        };
        eventually(chain, async || {
            let reply = self
                .cluster
                .client
                .send(Request::post(RULES_REVIEWS, &review))
                .await?;
            let errors = reply.json()?["status"]["evaluationError"].take();
            same(
                errors.as_str().is_some_and(|it| it.starts_with(first)),
                true,
            )
        })
        .await;
    }
}

/// An account that RBAC lets read a namespace, and its pods `a` and `c`.
struct Siblings {
    ns: Namespace,
    account: Value,
    pods: Vec<Value>,
}

impl Siblings {
    async fn create(cluster: &Cluster) -> Self {
        let ns = namespace_with(cluster, &NAMES).await;
        let account = cluster
            .create(ns.path("serviceaccounts"), named("agent"))
            .await;
        let pods = vec![
            cluster.create(ns.pods(), pod("a")).await,
            cluster.create(ns.pods(), pod("c")).await,
        ];
        let user = format!("system:serviceaccount:{}:agent", ns.name);
        cluster
            .grant("User", &user, Some(&ns), &[rule("get", "configmaps")])
            .await;
        Self { ns, account, pods }
    }

    fn new_caller(&self, proxy: &Veil<'_>, signer: &Signer, pod: usize) -> Pair {
        let claims = claims(&self.account, &[("pod", &self.pods[pod])]);
        proxy.called_by(&Credential::Token(signer.sign(&claims)))
    }

    /// Leaves the proxy with a decision to share for the name `b`, which it has not yet shared.
    async fn prepare(&self, proxy: &Veil<'_>, signer: &Signer) {
        settle(proxy, Request::get(self.ns.config_maps()).at("0")).await;
        crowd(
            &proxy.called_by(&Credential::Anonymous),
            signer,
            &self.account,
            &list(&self.ns),
        )
        .await;
        self.new_caller(proxy, signer, 1)
            .warm(get(&self.ns, "b"))
            .await;
    }
}

#[tokio::test]
async fn nobody_gains_a_right_under_any_chain_of_authorizers() {
    let plane = Plane::start().await;
    differential::run(&plane, 1, None).await;
    plane.switch_to("Node,RBAC,Webhook").await;
    let (cluster, signer) = (&plane.cluster, &plane.signers[0]);
    let siblings = Siblings::create(cluster).await;
    tokio::join!(
        differential::run(&plane, 2, None),
        the_chart_shares_decisions(&plane, &siblings)
    );

    let proxy = cluster.proxy("{}").await;
    siblings.prepare(&proxy, signer).await;
    let (denied, read) = (
        siblings.new_caller(&proxy, signer, 0),
        get(&siblings.ns, "b"),
    );
    denied.warm(&read).await;
    assert_eq!(why_unshared(&proxy).await, None);
    plane.switch_to("Webhook,Node,RBAC").await;
    tokio::join!(
        assert_denied_within(10 * SECOND, &denied, &read),
        differential::run(&plane, 3, Some("a webhook authorizer comes before RBAC")),
        a_disagreement_turns_sharing_off(&plane, &siblings),
        the_keys_are_those_that_are_published_now(&plane, &siblings),
    );
}

/// A gateway that hides the webhook from rules reviews, and all keys but one unless it `publishes`.
async fn gateway(cluster: &Cluster, publishes: Arc<AtomicBool>) -> Stub {
    let hide = move |reply: &mut Reply| {
        let mut body = reply.json().unwrap_or_default();
        if body["kind"] == "SelfSubjectRulesReview" {
            body["status"] = json!({"incomplete": false});
        } else if let Some(keys) = body.get_mut("keys").and_then(Value::as_array_mut) {
            keys.retain(|it| it["alg"] == "RS256" || publishes.load(Relaxed));
        } else {
            return Ok(());
        }
        reply.body = body.to_string().into();
        Ok(())
    };
    Stub::changing_replies(cluster.plane.apiserver().endpoint(), "", hide).await
}

async fn a_disagreement_turns_sharing_off(plane: &Plane, siblings: &Siblings) {
    let (signer, gateway) = (
        &plane.signers[0],
        gateway(&plane.cluster, Arc::default()).await,
    );
    let proxy = plane
        .cluster
        .proxy_via(&gateway.endpoint, ProxyOptions::default())
        .await;
    siblings.prepare(&proxy, signer).await;
    let (denied, read) = (
        siblings.new_caller(&proxy, signer, 0),
        get(&siblings.ns, "b"),
    );
    denied.warm(&read).await;

    eventually("the verdict", async || {
        same(proxy.counted("sharing_disagreements_total", &[]).await, 1)
    })
    .await;
    assert_eq!(denied.send(&read).await.status, 403);
    let cause = why_unshared(&proxy).await.unwrap();
    assert!(cause.contains(":agent\" get \"configmaps\""), "{cause}");
    assert!(proxy.server.log().contains(&cause));
}

async fn the_keys_are_those_that_are_published_now(plane: &Plane, siblings: &Siblings) {
    let is_published = Arc::new(AtomicBool::new(false));
    let gateway = gateway(&plane.cluster, is_published.clone()).await;
    let proxy = plane
        .cluster
        .proxy_via(&gateway.endpoint, ProxyOptions::default())
        .await;
    siblings.prepare(&proxy, &plane.signers[0]).await;
    let read = get(&siblings.ns, "b");
    let is_verified =
        async |signer| is_free(&proxy, &siblings.new_caller(&proxy, signer, 1), &read).await;
    assert!(!is_verified(&plane.signers[1]).await);
    is_published.store(true, Relaxed);
    for signer in &plane.signers {
        eventually(&signer.header, async || {
            same(is_verified(signer).await, true)
        })
        .await;
    }
    is_published.store(false, Relaxed);
    // The standing reviews are too few to fall on five in a row.
    eventually("the key to be withdrawn", async || {
        for _ in 0..5 {
            same(is_verified(&plane.signers[1]).await, false)?;
        }
        anyhow::Ok(())
    })
    .await;
}

async fn the_chart_shares_decisions(plane: &Plane, siblings: &Siblings) {
    let ns = plane.cluster.namespace().await;
    let values = json!({"rbac": {"cache": ["configmaps"]}});
    let release = crate::deploy::chart::Release::install(&plane.cluster, &ns, values).await;
    let (signer, read) = (&plane.signers[0], get(&siblings.ns, "a"));
    let new_caller = || {
        let claims = claims(&siblings.account, &[("pod", &siblings.pods[1])]);
        release.called_by(&Credential::Token(signer.sign(&claims)))
    };
    new_caller().warm(&read).await;
    crowd(
        &release.called_by(&Credential::Anonymous),
        signer,
        &siblings.account,
        &read,
    )
    .await;
    release.lacked_nothing().await;
    let status = release.container.status().await;
    assert_eq!(status["decisionsShared"], true, "{status}");
    let mut stores = status["stores"].as_array().unwrap().iter();
    assert!(stores.any(|it| it["resource"] == "serviceaccounts"));
}
