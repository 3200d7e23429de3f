//! A change of RBAC ends the decisions that it can affect, and no others.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};

use super::*;

/// The paths of a role and of a binding to it.
struct Grant {
    role: String,
    binding: String,
}

fn collection(ns: Option<&Namespace>, plural: &str) -> String {
    match ns {
        Some(ns) => format!("{RBAC}/namespaces/{}/{plural}", ns.name),
        None => format!("{RBAC}/cluster{plural}"),
    }
}

fn subject(kind: &str, name: &str) -> Value {
    json!({"kind": kind, "name": name})
}

fn reading(resource: &str) -> Value {
    json!({"rules": [rule("get list", resource)]})
}

async fn create(cluster: &Cluster, collection: String, object: Value) -> String {
    let name = unique("rbac");
    cluster
        .create(&collection, object.with("metadata.name", &*name))
        .await;
    format!("{collection}/{name}")
}

async fn bind(cluster: &Cluster, ns: Option<&Namespace>, role: &str, subject: &Value) -> String {
    let kind = if role.contains("/clusterroles/") {
        "ClusterRole"
    } else {
        "Role"
    };
    let role = json!({"kind": kind, "name": role.rsplit('/').next()});
    let binding = json!({"roleRef": role, "subjects": [subject]});
    create(cluster, collection(ns, "rolebindings"), binding).await
}

/// Lets `subject` read `resource`. The role and the binding are each in a namespace, or in none.
async fn grant(
    cluster: &Cluster,
    [role_in, binding_in]: [Option<&Namespace>; 2],
    subject: &Value,
    resource: &str,
) -> Grant {
    let role = create(cluster, collection(role_in, "roles"), reading(resource)).await;
    let binding = bind(cluster, binding_in, &role, subject).await;
    Grant { role, binding }
}

/// Gets, which come to share a wide decision, and a list, which keeps an exact one.
fn reads(ns: &Namespace) -> Vec<Request> {
    NAMES
        .iter()
        .map(|name| get(ns, name))
        .chain([list(ns)])
        .collect()
}

async fn warm(caller: &Api, ns: &Namespace) {
    for read in reads(ns) {
        caller.warm(read).await;
    }
}

async fn assert_revoked(proxy: &Veil<'_>, caller: &Pair, ns: &Namespace, changed: &str) {
    // The second counts from when the news has arrived, so a busy machine fails nothing.
    arrival(proxy, changed).await;
    caller.direct.answers(list(ns), 403).await;
    let reads = reads(ns);
    let denials = reads
        .iter()
        .map(|read| assert_denied_within(SECOND, caller, read));
    futures::future::join_all(denials).await;
}

#[tokio::test]
async fn a_change_that_takes_nothing_from_a_caller_costs_no_access_review() {
    let cluster = cluster().await;
    let ns = namespace_with(cluster, &NAMES).await;
    let tap = Tap::on(
        "selfsubjectaccessreviews",
        cluster.plane.apiserver().endpoint(),
    )
    .await;
    let proxy = cluster
        .proxy_via(tap.endpoint(), ProxyOptions::default())
        .await;
    let (user, here) = (cluster.user(), Some(&ns));
    let (us, them) = (
        subject("User", &user.name),
        subject("User", &cluster.user().name),
    );
    let ours = grant(cluster, [None, here], &us, "configmaps").await;
    let caller = proxy.called_by(&user.credential);

    // A decision may run out during one attempt, but one that these changes end fails them all.
    eventually("changes without a review", async || {
        warm(&caller, &ns).await;
        let before = tap.requests("POST").len();
        let mut changed = vec![ours.role.clone(), ours.binding.clone()];
        for path in &changed {
            cluster
                .patch(path, json!({}).labelled("round", unique("round")))
                .await;
        }
        let mut doomed = Vec::new();
        for scope in [here, None] {
            doomed.push(bind(cluster, scope, &ours.role, &them).await);
            let theirs = grant(cluster, [scope, scope], &them, "configmaps").await;
            let unrelated = grant(cluster, [scope, scope], &us, "pods").await;
            doomed.extend([theirs.role, theirs.binding, unrelated.role]);
        }
        for path in &doomed {
            cluster.delete(path).await;
        }
        changed.extend(doomed);
        let others = tap.requests("POST").len();
        for path in &changed {
            arrival(&proxy, path).await;
        }
        // Those were the reviews of `arrival` itself.
        let before = before + tap.requests("POST").len() - others;
        outlast_brief_decisions(&caller, &reads(&ns)).await;
        same(tap.requests("POST").len(), before)
    })
    .await;
}

#[tokio::test]
async fn every_loss_of_a_right_ends_wide_and_exact_decisions_within_a_second() {
    let cluster = cluster().await;
    let proxy = cluster.proxy_with(with_certificates()).await;
    settle(&proxy, list(&cluster.namespace().await)).await;
    let losses: [fn(&Grant) -> Request; _] = [
        |it| Request::delete(&it.binding),
        |it| {
            Request::merge_patch(
                &it.binding,
                &json!({"subjects": [subject("User", "other")]}),
            )
        },
        |it| Request::delete(&it.role),
        |it| Request::merge_patch(&it.role, &reading("pods")),
    ];
    for (number, lose) in losses.iter().cycle().take(3 * losses.len()).enumerate() {
        let ns = namespace_with(cluster, &NAMES).await;
        let (here, round) = (Some(&ns), number / losses.len());
        let (user, group) = (cluster.user(), unique("group"));
        let (account, token) = cluster.service_account(&ns).await;
        // Each loss meets each kind of role and binding, and each round all kinds of subject.
        let scopes = [[here, here], [None, here], [None, None]][round];
        let (subject, credential) = match (number + round) % 4 {
            0 => (subject("User", &user.name), user.credential),
            1 => (
                subject("Group", &group),
                cluster.plane.certificate("carol", &[&group]).unwrap(),
            ),
            2 => (
                subject("Group", &format!("system:serviceaccounts:{}", ns.name)),
                Credential::Token(token),
            ),
            _ => (
                subject("ServiceAccount", account.rsplit(':').next().unwrap())
                    .with("namespace", scopes[1].is_none().then_some(&*ns.name)),
                Credential::Token(token),
            ),
        };
        let loss = lose(&grant(cluster, scopes, &subject, "configmaps").await);
        let caller = proxy.called_by(&credential);
        warm(&caller, &ns).await;
        eprintln!("{loss} for {subject}");
        cluster.json(&loss).await;
        assert_revoked(&proxy, &caller, &ns, &loss.target).await;
    }
}

#[tokio::test]
async fn a_loss_that_overtakes_the_grant_still_ends_decisions() {
    let cluster = cluster().await;
    for late in ["rolebindings", "roles"] {
        let ns = namespace_with(cluster, &NAMES).await;
        let tap = Tap::on(late, cluster.plane.apiserver().endpoint()).await;
        let proxy = cluster
            .proxy_via(tap.endpoint(), ProxyOptions::default())
            .await;
        let role = create(cluster, collection(Some(&ns), "roles"), reading("pods")).await;
        arrival(&proxy, &role).await;
        settle(&proxy, list(&ns)).await;

        tap.delay(2 * SECOND);
        let user = cluster.user();
        cluster.patch(&role, reading("configmaps")).await;
        let binding = bind(cluster, Some(&ns), &role, &subject("User", &user.name)).await;
        let caller = proxy.called_by(&user.credential);
        warm(&caller, &ns).await;
        let (lost, delayed) = if late == "roles" {
            (binding, role)
        } else {
            (role, binding)
        };
        cluster.delete(&lost).await;
        arrival(&proxy, &lost).await;
        assert_revoked(&proxy, &caller, &ns, &delayed).await;
    }
}

#[tokio::test]
async fn a_token_is_revoked_by_the_name_that_the_apiserver_gives_it() {
    let cluster = cluster().await;
    let (ns, user) = (namespace_with(cluster, &NAMES).await, cluster.user());
    // An apiserver can accept another cluster's ServiceAccounts, under names of its own.
    let claims = json!({"sub": "system:serviceaccount:far:away"}).to_string();
    let foreign = Credential::Token(format!("e30.{}.e30", BASE64_URL_SAFE_NO_PAD.encode(claims)));
    let (from, to) = (bearer(&foreign), bearer(&user.credential));
    let upstream = Stub::in_front_of(cluster.plane.apiserver().endpoint(), move |request| {
        for (_, token) in request.headers.iter_mut().filter(|(_, it)| *it == from) {
            token.clone_from(&to);
        }
    })
    .await;
    let proxy = cluster
        .proxy_via(&upstream.endpoint, ProxyOptions::default())
        .await;
    let us = subject("User", &user.name);
    let binding = grant(cluster, [Some(&ns); 2], &us, "configmaps")
        .await
        .binding;
    settle(&proxy, list(&ns)).await;
    let caller = Pair {
        direct: Api::speaking(Protocol::Http1, &upstream.endpoint, &foreign),
        proxied: Api::new(proxy.endpoint(), &foreign),
    };
    warm(&caller, &ns).await;

    cluster.delete(&binding).await;
    assert_revoked(&proxy, &caller, &ns, &binding).await;
}
