//! Watching RBAC, to learn which rights each change takes from whom.
//!
//! Nothing is allowed here. A revocation only ends kept decisions, so it may cover too much but
//! must not cover too little.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::api::rbac::v1::{PolicyRule, RoleRef, Subject};
use kubeveil_cache::selector::Selector;
use kubeveil_cache::{Event, Object};
use parking_lot::{Mutex, RwLock};
use serde::Deserialize;

use super::Attributes;
use super::authorizer::KEEP;
use crate::base::request::Resource;
use crate::cacher::{Cacher, StoreKey};

/// How long the apiserver's authorizer may take to act on a change that the proxy has seen.
const AUTHORIZER_LAG: Duration = Duration::from_secs(2);
/// Beyond this many, one revocation of everything stands for them all.
const MAX_REVOCATIONS: usize = 256;
const ROLES: usize = 0;
const CLUSTER_ROLES: usize = 1;
const BINDINGS: usize = 2;
const CLUSTER_BINDINGS: usize = 3;
const PLURALS: [&str; 4] = [
    "roles",
    "clusterroles",
    "rolebindings",
    "clusterrolebindings",
];

#[derive(Deserialize)]
pub(super) struct User {
    pub username: String,
    #[serde(default)]
    pub groups: Vec<String>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Grantee {
    User(String),
    Group(String),
}

/// Rights that a change took away. `None` stands for all.
pub(super) struct Revocation {
    pub at: Instant,
    namespace: Option<String>,
    grantees: Option<HashSet<Grantee>>,
    rules: Option<Vec<PolicyRule>>,
}

impl Revocation {
    fn of_everything() -> Self {
        Self {
            at: Instant::now(),
            namespace: None,
            grantees: None,
            rules: None,
        }
    }

    pub fn concerns(&self, attributes: &Attributes<'_>) -> bool {
        (self.namespace.as_ref()).is_none_or(|it| it == attributes.namespace)
            && (self.rules.as_ref())
                .is_none_or(|all| all.iter().any(|it| may_grant(it, attributes)))
    }

    pub fn is_for_everyone(&self) -> bool {
        self.grantees.is_none()
    }

    pub fn is_for(&self, user: &User) -> bool {
        let groups = user.groups.iter().cloned().map(Grantee::Group);
        let mut names = groups.chain([Grantee::User(user.username.clone())]);
        (self.grantees.as_ref()).is_none_or(|all| names.any(|it| all.contains(&it)))
    }
}

fn may_grant(rule: &PolicyRule, attributes: &Attributes<'_>) -> bool {
    let has = |list: &[String], value: &str| list.iter().any(|it| it == "*" || it == value);
    let list = |list: &Option<Vec<String>>| list.clone().unwrap_or_default();
    if !attributes.path.is_empty() {
        return !list(&rule.non_resource_urls).is_empty();
    }
    // A wide decision about gets rests on the right to list too.
    let is_wide_get = attributes.verb == "get" && attributes.name.is_empty();
    let mut resources = rule.resources.iter().flatten();
    let names = list(&rule.resource_names);
    (has(&rule.verbs, attributes.verb) || (is_wide_get && has(&rule.verbs, "list")))
        && has(&list(&rule.api_groups), attributes.group)
        && resources
            .any(|it| it.starts_with('*') || it.split('/').next() == Some(attributes.resource))
        && (names.is_empty() || names.iter().any(|it| it == attributes.name))
}

/// A role or a binding.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    rules: Option<Vec<PolicyRule>>,
    subjects: Option<Vec<Subject>>,
    role_ref: RoleRef,
}

impl Spec {
    fn of(object: &Object) -> Option<Self> {
        serde_json::from_slice(object.document().bytes).ok()
    }

    /// `namespace` is the binding's.
    fn grantees(&self, namespace: &str) -> HashSet<Grantee> {
        let grantee = |it: &Subject| match it.kind.as_str() {
            "Group" => Grantee::Group(it.name.clone()),
            "ServiceAccount" => {
                let home = it.namespace.as_deref().filter(|it| !it.is_empty());
                Grantee::User(format!(
                    "system:serviceaccount:{}:{}",
                    home.unwrap_or(namespace),
                    it.name
                ))
            }
            _ => Grantee::User(it.name.clone()),
        };
        self.subjects.iter().flatten().map(grantee).collect()
    }
}

/// The objects of the four resources, as of the events that have been judged. The stores run
/// ahead, and a role and its binding that go together would each find the other gone there.
#[derive(Default)]
struct Objects([BTreeMap<Arc<str>, Arc<Object>>; 4]);

impl Objects {
    /// Applies a change, and returns what it revokes.
    fn apply(&mut self, kind: usize, event: &Event) -> Option<Revocation> {
        let before = match (&event.before, &event.after) {
            (_, Some(after)) => self.0[kind].insert(after.key().clone(), after.clone()),
            (before, None) => self.0[kind].remove(before.as_ref()?.key()),
        }?;
        let after = event
            .after
            .as_deref()
            .map_or(Some(Spec::default()), Spec::of);
        let (Some(old), Some(new)) = (Spec::of(&before), after) else {
            return Some(Revocation::of_everything());
        };
        let namespace = before.namespace();
        let (grantees, rules) = if kind == ROLES || kind == CLUSTER_ROLES {
            let mut lost = old.rules?;
            lost.retain(|rule| !new.rules.iter().flatten().any(|it| it == rule));
            lost.first()?;
            (self.bound_to(&before), Some(lost))
        } else {
            let kept = (new.role_ref == old.role_ref).then(|| new.grantees(namespace));
            let lost = &old.grantees(namespace) - &kept.unwrap_or_default();
            (lost, self.rules_of(&old.role_ref, namespace))
        };
        (!grantees.is_empty()).then(|| Revocation {
            at: Instant::now(),
            namespace: (!namespace.is_empty()).then(|| namespace.to_owned()),
            grantees: Some(grantees),
            rules,
        })
    }

    /// `None` if the role is not known, which may be only because its event is still to come.
    fn rules_of(&self, role: &RoleRef, namespace: &str) -> Option<Vec<PolicyRule>> {
        let role = match role.kind.as_str() {
            "Role" => self.0[ROLES].get(&*format!("{namespace}/{}", role.name)),
            _ => self.0[CLUSTER_ROLES].get(&*role.name),
        };
        Some(Spec::of(role?)?.rules.unwrap_or_default())
    }

    fn bound_to(&self, role: &Object) -> HashSet<Grantee> {
        let is_cluster_role = role.namespace().is_empty();
        let all = self.0[BINDINGS]
            .values()
            .chain(self.0[CLUSTER_BINDINGS].values());
        let in_scope = all.filter(|it| is_cluster_role || it.namespace() == role.namespace());
        let grantees = in_scope.filter_map(|binding| {
            let spec = Spec::of(binding).filter(|it| it.role_ref.name == role.name())?;
            ((spec.role_ref.kind == "Role") != is_cluster_role)
                .then(|| spec.grantees(binding.namespace()))
        });
        grantees.flatten().collect()
    }
}

pub struct Rbac {
    cacher: Arc<Cacher>,
    keys: [StoreKey; 4],
    objects: Mutex<Objects>,
    /// Oldest first.
    revocations: RwLock<VecDeque<Arc<Revocation>>>,
}

impl Rbac {
    pub fn new(cacher: Arc<Cacher>) -> Arc<Self> {
        let key = |plural| StoreKey::json(Resource::new("rbac.authorization.k8s.io", "v1", plural));
        let (keys, (objects, revocations)) = (PLURALS.map(key), Default::default());
        Arc::new(Self {
            cacher,
            keys,
            objects,
            revocations,
        })
    }

    /// Whether a change would be noticed now.
    pub(super) fn is_watched(&self) -> bool {
        let is_live = |key| self.cacher.serving(key).is_some_and(|it| it.is_live());
        self.keys.iter().all(is_live)
    }

    /// Those that the apiserver's authorizer may not have known of at `time`.
    pub(super) fn revocations_that_may_postdate(&self, time: Instant) -> Vec<Arc<Revocation>> {
        let revocations = self.revocations.read();
        let newest_first = revocations.iter().rev();
        (newest_first
            .take_while(|it| it.at + AUTHORIZER_LAG >= time)
            .cloned())
        .collect()
    }

    fn revoke(&self, mut revocation: Revocation) {
        let mut revocations = self.revocations.write();
        revocations.retain(|it| it.at.elapsed() < KEEP + AUTHORIZER_LAG);
        if revocations.len() == MAX_REVOCATIONS {
            (*revocations, revocation) = (VecDeque::new(), Revocation::of_everything());
        }
        revocation.at = Instant::now();
        revocations.push_back(Arc::new(revocation));
    }

    /// Runs for ever.
    pub async fn watch(self: Arc<Self>) {
        let kinds = [ROLES, CLUSTER_ROLES, BINDINGS, CLUSTER_BINDINGS];
        futures::future::join_all(kinds.map(|kind| self.watch_kind(kind))).await;
    }

    async fn watch_kind(&self, kind: usize) {
        let entry = self.cacher.pin(&self.keys[kind]);
        loop {
            let store = entry.filled().await.store.clone();
            let snapshot = store.snapshot();
            let watcher = store.watch(Selector::default(), snapshot.version());
            self.objects.lock().0[kind] =
                (snapshot.iter().map(|it| (it.key().clone(), it.clone()))).collect();
            drop(snapshot);
            // Anything may have changed while there was no watch.
            self.revoke(Revocation::of_everything());
            while let Ok(watcher) = &watcher
                && let Ok(notice) = watcher.next().await
            {
                let revocation = self.objects.lock().apply(kind, &notice.event);
                revocation.into_iter().for_each(|it| self.revoke(it));
            }
            tokio::task::yield_now().await;
        }
    }
}
