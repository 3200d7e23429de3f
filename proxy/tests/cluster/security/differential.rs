//! Random rights, tokens and reads: no hit is something that the apiserver refuses.

use std::collections::{BTreeMap, HashMap};

use fastrand::Rng;
use futures::StreamExt;

use super::chains::Plane;
use super::*;

const ROUNDS: usize = 6;
const READS: usize = 250;
const ACCOUNTS: [&str; 2] = ["x", "y"];
const PODS: [&str; 3] = ["a", "b", "c"];

/// A credential, with any headers of impersonation.
#[derive(Clone)]
struct Reader {
    what: String,
    /// `None` for the node, which has a certificate.
    token: Option<String>,
    impersonates: Option<String>,
    /// The paths of the objects that it can lose a right with, RBAC aside.
    rests_on: Vec<String>,
    /// The proxy may remember what the apiserver has allowed it, for 10 s after one of those goes.
    was_allowed: bool,
}

struct World<'a> {
    plane: &'a Plane,
    proxy: &'a Veil<'a>,
    rng: Rng,
    /// The accounts and the pods are in the first.
    namespaces: Vec<Namespace>,
    /// The name of its Node, and the start of those of its ClusterRoles and their bindings.
    name: String,
    /// By path, the last that each was, even if it has been deleted.
    objects: BTreeMap<String, Value>,
    deleted_at: HashMap<String, Instant>,
    readers: Vec<Reader>,
}

impl World<'_> {
    fn pick<T: Clone>(&mut self, all: &[T]) -> T {
        all[self.rng.usize(..all.len())].clone()
    }

    fn some<T: Clone>(&mut self, all: &[T]) -> Vec<T> {
        (0..self.rng.usize(1..=all.len()))
            .map(|_| self.pick(all))
            .collect()
    }

    fn user(&self, account: &str) -> String {
        format!(
            "system:serviceaccount:{}:{account}",
            self.namespaces[0].name
        )
    }

    /// Deletes what is at `path`, and creates `object` there.
    async fn replace(&mut self, path: String, object: Option<Value>) {
        let (cluster, (collection, name)) = (&self.plane.cluster, path.rsplit_once('/').unwrap());
        let deletion = Request::delete(&path).query("gracePeriodSeconds", "0");
        if cluster.send(deletion).await.status.is_success() {
            self.deleted_at.insert(path.clone(), Instant::now());
        }
        if let Some(object) = object {
            let created = cluster
                .create(collection, object.with("metadata.name", name))
                .await;
            self.objects.insert(path.clone(), created);
        }
        arrival(self.proxy, &path).await;
    }

    fn rule(&mut self) -> Value {
        if self.rng.u8(..6) == 0 {
            return rule("impersonate", "serviceaccounts");
        }
        let names = self
            .rng
            .bool()
            .then(|| self.some(&["a", "b", "c", "d", "", "*"]));
        json!({
            "verbs": self.some(&["get", "list", "watch", "get", "*"]),
            "apiGroups": [self.pick(&["", "", "", "*", "apps"])],
            "resources": self.some(&["configmaps", "pods", "configmaps/status", "*/status", "*"]),
            "resourceNames": names,
        })
    }

    fn subject(&mut self) -> Value {
        let (account, home) = (self.pick(&ACCOUNTS), &self.namespaces[0].name);
        self.pick(&[
            json!({"kind": "ServiceAccount", "name": account, "namespace": home}),
            json!({"kind": "User", "name": self.user(account)}),
            json!({"kind": "Group", "name": format!("system:serviceaccounts:{home}")}),
            json!({"kind": "Group", "name": self.user(account)}),
        ])
    }

    async fn change_rbac(&mut self, may_delete: bool) {
        let (scope, number) = (self.rng.usize(..3), self.rng.u8(..2));
        let prefix = match self.namespaces[..2].get(scope) {
            Some(ns) => format!("{RBAC}/namespaces/{}/", ns.name),
            None => format!("{RBAC}/cluster"),
        };
        let (plural, object) = if self.rng.bool() {
            (
                "roles",
                json!({"rules": [self.rule(), self.rule(), self.rule()]}),
            )
        } else {
            let kind = if scope < 2 && self.rng.bool() {
                "Role"
            } else {
                "ClusterRole"
            };
            let role = json!({"kind": kind, "name": format!("{}-{}", self.name, self.rng.u8(..2))});
            (
                "rolebindings",
                json!({"roleRef": role, "subjects": [self.subject(), self.subject()]}),
            )
        };
        let path = format!("{prefix}{plural}/{}-{number}", self.name);
        let edit = Request::merge_patch(&path, &object);
        // A missing object, and a binding to another role, cannot be edited.
        match self.rng.u8(..3) {
            0 if may_delete => self.replace(path, None).await,
            1 if self.plane.cluster.send(edit).await.status == 200 => {
                arrival(self.proxy, &path).await
            }
            _ => self.replace(path, Some(object)).await,
        }
    }

    /// The accounts, the pods and the node, by path.
    fn holders(&self) -> Vec<(String, Value)> {
        let ns = &self.namespaces[0];
        let mounting = |name| {
            let volumes = json!([{"name": "v", "configMap": {"name": name}}]);
            pod(name)
                .with("spec.nodeName", &*self.name)
                .with("spec.volumes", volumes)
        };
        let accounts = ACCOUNTS.map(|it| (ns.path(&format!("serviceaccounts/{it}")), json!({})));
        let pods = PODS.map(|it| (ns.path(&format!("pods/{it}")), mounting(it)));
        let node = (format!("/api/v1/nodes/{}", self.name), json!({}));
        accounts.into_iter().chain(pods).chain([node]).collect()
    }

    fn new_reader(&mut self) -> Reader {
        let paths: Vec<_> = self.holders().into_iter().map(|it| it.0).collect();
        let (account, pod, node) = (self.pick(&paths[..2]), self.pick(&paths[2..5]), &paths[5]);
        let bound = match self.rng.u8(..8) {
            0 => vec![],
            1 => vec![("node", node)],
            2 => vec![("secret", &pod)],
            3 => vec![("pod", &pod), ("node", node)],
            _ => vec![("pod", &pod)],
        };
        let objects: Vec<_> = bound.iter().map(|it| (it.0, &self.objects[it.1])).collect();
        let genuine = claims(&self.objects[&account], &objects);
        let (now, other) = (genuine["iat"].as_i64().unwrap(), self.user("y"));
        let fault = self.rng.u8(..24);
        let claims = match fault {
            0 => genuine.clone().with("aud", ["vault"]),
            1 => genuine.clone().with("iss", "https://other.example.com"),
            2 => genuine.clone().with("exp", now - 90),
            3 => genuine.clone().with("nbf", now + 600),
            4 => genuine.clone().with("sub", other),
            _ => genuine.clone(),
        };
        let signer = &self.plane.signers[self.rng.usize(..self.plane.signers.len())];
        let mut token = signer.sign(&claims);
        if let 5 | 6 = fault {
            let another = signer.sign(&genuine.with("jti", "another"));
            let signature = if fault == 5 {
                another.rsplit('.').next().unwrap()
            } else {
                ""
            };
            token = format!("{}.{signature}", token.rsplit_once('.').unwrap().0);
        }
        let impersonates = (self.rng.u8(..8) == 0).then(|| self.user("y"));
        Reader {
            what: format!("{claims}, with fault {fault}, as {impersonates:?}"),
            token: Some(token),
            impersonates,
            rests_on: bound
                .iter()
                .map(|it| it.1.clone())
                .chain([account])
                .collect(),
            was_allowed: false,
        }
    }

    fn read(&mut self) -> Request {
        let (ns, name) = (self.pick(&[0, 0, 0, 1, 2]), self.pick(&NAMES));
        let collection = match self.pick(&["configmaps", "configmaps", "pods"]) {
            plural if self.rng.u8(..10) == 0 => return Request::get(format!("/api/v1/{plural}")),
            plural => self.namespaces[ns].path(plural),
        };
        let list = Request::get(&collection);
        match self.rng.u8(..8) {
            0 => list,
            1 => list.labels(name),
            2 => list.fields(format!("metadata.name={name}")),
            3 => list.fields(format!("metadata.name={name}")).watching(),
            4 => list.labels(name).watching(),
            _ => Request::get(format!("{collection}/{name}")),
        }
    }
}

/// The status, and whether the cache answered.
async fn outcome(api: &Api, reader: &Reader, read: &Request) -> (u16, bool) {
    let mut request = read.clone().at("0");
    if let Some(token) = &reader.token {
        request = request.header("authorization", format!("Bearer {token}"));
    }
    if let Some(user) = &reader.impersonates {
        request = request.header("impersonate-user", user);
    }
    let (status, _, is_hit) = verdict(api, &request).await;
    (status, is_hit)
}

/// `cause` is why decisions must not be shared under the plane's present chain.
pub(super) async fn run(plane: &Plane, seed: u64, cause: Option<&str>) {
    let (cluster, name) = (&plane.cluster, unique("world"));
    let options = ProxyOptions {
        config: Some("cache: {preload: [configmaps, pods, serviceaccounts, nodes]}".into()),
        ..with_certificates()
    };
    let proxy = cluster.proxy_with(options).await;
    let mut world = World {
        plane,
        proxy: &proxy,
        rng: Rng::with_seed(seed),
        namespaces: Vec::new(),
        name: name.clone(),
        objects: BTreeMap::new(),
        deleted_at: HashMap::new(),
        readers: Vec::new(),
    };
    for suffix in ["home", "other", "closed"] {
        let ns = cluster
            .namespace_from(named(&format!("{name}-{suffix}")))
            .await;
        for name in NAMES {
            cluster.create(ns.config_maps(), config_map(name)).await;
        }
        world.namespaces.push(ns);
    }
    for (path, object) in world.holders() {
        world.replace(path, Some(object)).await;
    }
    for _ in 0..40 {
        world.change_rbac(false).await;
    }
    world.readers.push(Reader {
        what: "the node".into(),
        token: None,
        impersonates: None,
        rests_on: Vec::new(),
        was_allowed: false,
    });
    // The apiserver ends an HTTP/2 connection that has carried a bad token.
    let routes = [Credential::Anonymous, node_certificate(cluster, &name)].map(|credential| Pair {
        direct: Api::speaking(
            Protocol::Http1,
            cluster.plane.apiserver().endpoint(),
            &credential,
        ),
        proxied: Api::new(proxy.endpoint(), &credential),
    });

    let (mut hits, mut refusals) = (0, 0);
    for round in 0..ROUNDS {
        // Some are not used until their pod or account has gone.
        for _ in 0..12 {
            let reader = world.new_reader();
            world.readers.push(reader);
        }
        for _ in 0..3 {
            world.change_rbac(true).await;
        }
        let (path, object) = world.pick(&world.holders());
        let is_recreated = world.rng.u8(..4) > 0;
        world.replace(path, is_recreated.then_some(object)).await;
        let changed = Instant::now();
        for _ in 0..6 {
            let reader = world.new_reader();
            world.readers.push(reader);
        }
        let count = world.readers.len();
        let mut choose = || match world.rng.u8(..20) {
            0 => (0, world.read()),
            _ => (
                world.rng.usize(count.saturating_sub(40)..count),
                world.read(),
            ),
        };
        let reads: Vec<_> = (0..READS).map(|_| choose()).collect();
        eventually("the second", async || {
            same(changed.elapsed() > SECOND, true)
        })
        .await;

        let compare = async |(number, read): (usize, Request)| {
            let reader = &world.readers[number];
            let pair = &routes[usize::from(reader.token.is_none())];
            let began = Instant::now();
            let (status, is_hit) = outcome(&pair.proxied, reader, &read).await;
            let mut rests_on = reader.rests_on.clone();
            // The node may read a pod, and the ConfigMap of that name, while the pod exists.
            let pod = |name| world.namespaces[0].path(&format!("pods/{name}"));
            let is_named = |name: &&str| {
                let ends = [format!("/{name}"), format!("%3D{name}")];
                let mut parts = read.target.split('&');
                reader.token.is_none() && parts.any(|it| ends.iter().any(|end| it.ends_with(end)))
            };
            rests_on.extend(PODS.into_iter().filter(is_named).map(pod));
            let deleted = rests_on
                .iter()
                .filter_map(|it| world.deleted_at.get(it))
                .max();
            // The apiserver itself remembers a token for 10 s.
            let may_linger =
                reader.was_allowed && deleted.is_some_and(|it| began < *it + 20 * SECOND);
            if is_hit {
                let (direct, _) = outcome(&pair.direct, reader, &read).await;
                let is_authorization = direct == 403 && reader.token.is_some();
                assert!(
                    !matches!(direct, 401 | 403) || (may_linger && !is_authorization),
                    "seed {seed}, round {round}: {read} is a hit, and {direct} direct, for {}",
                    reader.what
                );
            }
            (number, status, is_hit)
        };
        let outcomes = futures::stream::iter(reads)
            .map(compare)
            .buffer_unordered(8);
        for (number, status, is_hit) in outcomes.collect::<Vec<_>>().await {
            world.readers[number].was_allowed |= !matches!(status, 401 | 403);
            hits += usize::from(is_hit);
            refusals += usize::from(matches!(status, 401 | 403));
        }
    }
    let shared = proxy.counted("shared_decisions_total", &[]).await;
    eprintln!("seed {seed}: {hits} hits, of which {shared} were shared, and {refusals} refusals");
    // The seed does not fix how many are shared, since the reads run at once.
    assert_eq!(shared == 0, cause.is_some(), "{shared} were shared");
    assert!(
        hits > READS / 2 && refusals > READS,
        "{hits} hits, {refusals} refusals"
    );
    let unshared = why_unshared(&proxy).await;
    assert_eq!(
        unshared.as_ref().map(|it| it.split(',').next().unwrap()),
        cause
    );
}
